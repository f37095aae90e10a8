"""Reads the tables of iptables-legacy, which announce no change. Needs CAP_NET_ADMIN.

The layouts are from linux/netfilter_ipv4/ip_tables.h and its twin for IPv6.
"""

import ctypes
import errno
import functools
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Final, NamedTuple

from tiled.firewall import ranges, rules, xtables
from tiled.firewall.expressions import text_of
from tiled.firewall.rules import MAX_RULES, NEVER, Action, Chain, Hook, Load, Packets, Rule, Step
from tiled.host import proc
from tiled.host.netlink import Interrupted

SO_GET_INFO, SO_GET_ENTRIES = 64, 65
TABLE_INFO: Final = struct.Struct("=32sI5I5III")  # hooks in use, their starts and policies, sizes
ENTRIES_HEAD: Final = struct.Struct("=32sI4x")
EXTENSION: Final = struct.Struct("=H29sB")  # a match or a target: its size, name and revision
OFFSETS: Final = struct.Struct("=HH")  # of an entry's target, and of the next entry
COUNTER_BYTES: Final = 16  # at the end of an entry's fixed part
BUILT_IN: Final[tuple[tuple[str, Hook | None], ...]] = (
    ("PREROUTING", "prerouting"),
    ("INPUT", "input"),
    ("FORWARD", None),
    ("OUTPUT", "output"),
    ("POSTROUTING", "postrouting"),
)
PRIORITIES: Final = {"raw": -300, "mangle": -150, "nat": -100, "filter": 0, "security": 50}
VERDICTS: Final = {-1: rules.DROP, -2: rules.ACCEPT, -5: rules.RETURN}


class Family(NamedTuple):
    name: str
    number: int
    level: int
    head: struct.Struct  # addresses, interfaces and their masks; protocol, flags, inversions
    offsets_at: int
    entry_size: int
    goto: int  # the flag


FAMILIES: Final = (
    Family("ip", socket.AF_INET, 0, struct.Struct("=4s4s4s4s16s16s16s16sHBB"), 88, 112, 2),
    Family("ip6", socket.AF_INET6, 41, struct.Struct("=16s16s16s16s16s16s16s16sHxBB"), 140, 168, 4),
)
_held_lists: dict[str, int] = {}  # descriptors, by family


class RawTable(NamedTuple):
    family: Family
    name: str
    starts: tuple[tuple[int, int], ...]  # each built-in chain's number and offset
    entries: bytes  # with their counters zeroed


def hold_table_lists() -> None:
    """Open the lists of tables, which only root may read, before the process gives that up."""
    for family in FAMILIES:
        with suppress(OSError):
            path = proc.NETWORK / f"{family.name}_tables_names"
            _held_lists[family.name] = os.open(path, os.O_RDONLY)


def _ask(asker: socket.socket, level: int, option: int, request: bytes) -> bytes:
    """Python's own getsockopt passes nothing in."""
    answer, size = ctypes.create_string_buffer(request), ctypes.c_int(len(request))
    getsockopt = ctypes.CDLL(None, use_errno=True).getsockopt
    if getsockopt(asker.fileno(), level, option, answer, ctypes.byref(size)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return answer.raw[: len(request)]


def _is_loaded(family: Family, name: bytes) -> bool:
    """Unlike SO_GET_INFO, this loads no module. It does make an empty table if one is loaded."""
    try:
        with socket.socket(family.number, socket.SOCK_DGRAM) as asker:
            _ask(asker, family.level, SO_GET_ENTRIES, ENTRIES_HEAD.pack(name, 0))
    except FileNotFoundError:
        return False
    except BlockingIOError:  # it has another size
        pass
    return True


def _names(family: Family) -> list[bytes]:
    if family.name in _held_lists:
        return os.pread(_held_lists[family.name], 4096, 0).split()
    try:
        return proc.lines(f"{family.name}_tables_names")
    except PermissionError:
        return [name for name in map(str.encode, PRIORITIES) if _is_loaded(family, name)]


def _offsets(family: Family, entries: bytes | bytearray) -> Iterator[tuple[int, int, int]]:
    """Where each entry starts, where its target does, and where it ends."""
    at = 0
    while at < len(entries):
        target, size = OFFSETS.unpack_from(entries, at + family.offsets_at)
        yield at, at + target, at + size
        at += size


def _read_table(family: Family, name: bytes) -> RawTable:
    with socket.socket(family.number, socket.SOCK_DGRAM) as asker:
        info = _ask(asker, family.level, SO_GET_INFO, name.ljust(TABLE_INFO.size, b"\0"))
        _, hooks, *offsets, count, size = TABLE_INFO.unpack(info)
        if count > MAX_RULES:
            raise rules.Unreadable(f"{family.name}tables-legacy has more than {MAX_RULES:,} rules")
        request = ENTRIES_HEAD.pack(name, size) + bytes(size)
        try:
            answer = _ask(asker, family.level, SO_GET_ENTRIES, request)
        except BlockingIOError:
            raise Interrupted(errno.EINTR, "a table changed while it was being read") from None
    entries, zeros = bytearray(answer[ENTRIES_HEAD.size :]), bytes(COUNTER_BYTES)
    for at, _, _ in _offsets(family, entries):
        entries[at + family.entry_size - COUNTER_BYTES : at + family.entry_size] = zeros
    starts = tuple((hook, start) for hook, start in enumerate(offsets[:5]) if hooks >> hook & 1)
    return RawTable(family, os.fsdecode(name), starts, bytes(entries))


def read_tables() -> tuple[RawTable, ...]:
    """They compare equal for as long as no rule changes."""
    return tuple(_read_table(family, name) for family in FAMILIES for name in _names(family))


def _head_steps(family: Family, entry: bytes, packets: Packets) -> Iterator[Step]:
    *fields, protocol, flags, invert = family.head.unpack_from(entry)
    if protocol and (protocol == packets.protocol) == bool(invert & 0x40):
        yield NEVER
    if family.name == "ip" and flags & 1 and not invert & 0x20:  # only later fragments
        yield NEVER
    for field, value, mask, bit in (
        (rules.SOURCE, fields[0], fields[2], 0x08),
        (rules.DESTINATION, fields[1], fields[3], 0x10),
        ("iifname", fields[4], fields[6], 0x01),
        ("oifname", fields[5], fields[7], 0x02),
    ):
        if (bits := int.from_bytes(mask)) or invert & bit:
            wanted = int.from_bytes(value) & bits
            values = xtables.inverted_if(invert & bit, ranges.between(wanted, wanted))
            yield Load(field, len(mask), 8 * len(mask), 0, bits).test(values)


class _Parser:
    def __init__(self, raw: RawTable) -> None:
        self._family, self._entries = raw.family, raw.entries
        self.table = rules.Table(raw.family.name, raw.name, is_legacy=True)
        self._names = {start: BUILT_IN[hook][0] for hook, start in raw.starts}  # by offset
        members: dict[str, list[tuple[int, int, int]]] = {}
        current: list[tuple[int, int, int]] = []
        for at, target, end in _offsets(raw.family, raw.entries):
            if at in self._names:
                current = members[self._names[at]] = []
            name, _, info = self._extension(target)
            if name == "ERROR":  # heads a user's chain, and ends the table
                self._names[end] = text_of(info)
            else:
                current.append((at, target, end))
        hooks = {BUILT_IN[hook][0]: BUILT_IN[hook][1] for hook, _ in raw.starts}
        for name, entries in members.items():
            if entries:  # the last is its policy
                decode = functools.partial(self._decode, entries[:-1])
                chain = Chain(self.table, name, decode)
                chain.policy = self._action(*entries[-1][:2]) or rules.ACCEPT
                if len(entries) > 1 or chain.policy == rules.DROP:
                    chain.hook, chain.is_nat = hooks.get(name), raw.name == "nat"
                    chain.priority = PRIORITIES.get(raw.name, 0)
                self.table.chains[name] = chain

    def _extension(self, at: int) -> tuple[str, int, bytes]:
        size, name, revision = EXTENSION.unpack_from(self._entries, at)
        return text_of(name), revision, self._entries[at + EXTENSION.size : at + size]

    def _action(self, at: int, target: int) -> Action | None:
        name, _, info = self._extension(target)
        if name:
            return xtables.target(name, info)
        (verdict,) = struct.unpack_from("=i", info)
        if verdict < 0:
            return VERDICTS.get(verdict) or rules.not_understood(f"the verdict {verdict}")
        if verdict == target + EXTENSION.size + len(info):  # on to the next rule
            return None
        goes_for_good = self._family.head.unpack_from(self._entries, at)[-2] & self._family.goto
        return Action("goto" if goes_for_good else "jump", self._names.get(verdict, ""))

    def _steps(self, start: int, target: int, packets: Packets) -> Iterator[Step]:
        yield from _head_steps(self._family, self._entries[start:target], packets)
        at = start + self._family.entry_size
        while at < target:
            name, revision, info = self._extension(at)
            yield from xtables.match(name, revision, info, packets.size)
            at += EXTENSION.size + len(info)
        if action := self._action(start, target):
            yield action

    def _decode(self, entries: list[tuple[int, int, int]], packets: Packets) -> list[Rule]:
        return [
            Rule(steps, position)
            for position, (start, target, _) in enumerate(entries, 1)
            if (steps := rules.steps_until_never(self._steps(start, target, packets)))
        ]


def ruleset_of(tables: tuple[RawTable, ...]) -> rules.Ruleset:
    return rules.Ruleset.of(
        [_Parser(each).table for each in tables],
        lambda name: any(name + b"\0" in each.entries for each in tables),
    )
