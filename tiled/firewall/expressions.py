"""Turns the expressions of an nftables rule, which work on registers, into steps.

The numbers are from linux/netfilter/nf_tables.h.
"""

import os
import re
import socket
import struct
from collections.abc import Callable, Iterator
from functools import partial
from typing import Final, Literal

from tiled.firewall import ranges, rules, xtables
from tiled.firewall.ranges import Ranges
from tiled.firewall.rules import MAYBE, NEVER, UNKNOWN, Action, Fib, Load, Packets, Step
from tiled.host.netlink import attributes

Attributes = dict[int, bytes]
Registers = dict[int, tuple[Load, ...]]  # by their first word. A load may span several fields.
# What an expression does: it may change the registers, and gives some steps.
Effect = Callable[[Registers], tuple[Step, ...]]

LENGTH: Final = struct.Struct("=H")
COUNTER: Final = b"counter\0"
USUAL_CMP: Final = re.compile(  # its register, its operator, and its data with their size
    rb"\x08\0\x01\0cmp\0.\0\x02.\x08\0\x01\0\0\0\0(.)\x08\0\x02\0\0\0\0(.).\0\x03.(.)\0\x01\0(.{4,16})",
    re.DOTALL,
)
CACHED: Final = 4096
NETWORK_HEADER, TRANSPORT_HEADER = 1, 2
# Fields that are the same for all `Packets`.
VERSION, PROTOCOL, ETHERTYPE, FAMILY, ZERO = "version", "l4proto", "ethertype", "nfproto", "zero"
HEADERS: Final = {  # by the size of an address: each field's offset and size
    4: (
        (0, 1, VERSION),
        (6, 2, rules.FRAGMENT),
        (9, 1, PROTOCOL),
        (12, 4, rules.SOURCE),
        (16, 4, rules.DESTINATION),
    ),
    16: ((0, 1, VERSION), (6, 1, PROTOCOL), (8, 16, rules.SOURCE), (24, 16, rules.DESTINATION)),
}
UDP_HEADER: Final = ((0, 2, rules.SOURCE_PORT), (2, 2, rules.DESTINATION_PORT))
META: Final = {
    1: (ETHERTYPE, 2),
    3: (rules.MARK, 4),
    4: ("iif", 4),
    5: ("oif", 4),
    6: ("iifname", rules.NAME_BYTES),
    7: ("oifname", rules.NAME_BYTES),
    8: ("iiftype", 2),
    9: ("oiftype", 2),
    15: (FAMILY, 1),
    16: (PROTOCOL, 1),
    19: (rules.PACKET_TYPE, 1),
    25: (ZERO, 1),  # secpath: what IPsec touches is never on the fast path
}
CT: Final = {0: (rules.CT_STATE, 4), 1: (rules.CT_DIRECTION, 1), 2: (rules.CT_STATUS, 4)}
# They only load what we cannot know. The number is the attribute with their register.
UNPREDICTABLE: Final = {"byteorder": 2, "hash": 2, "osf": 1, "rt": 1, "socket": 2, "xfrm": 1}
STATEMENTS: Final = {
    "reject": rules.REJECT,
    "notrack": rules.NOTRACK,
    "log": rules.LOG,
    "masq": rules.SNAT,
    "redir": rules.DNAT,
    "queue": Action("opaque", "queues them for a program"),
    "dynset": Action("limit", "adds them to a set"),
    "numgen": Action("limit", "numbers them"),
    **dict.fromkeys(("limit", "quota", "connlimit"), rules.LIMIT),
}
VERDICTS: Final = {0: rules.DROP, 1: rules.ACCEPT, -5: rules.RETURN}
OBJECT_COUNTER: Final = 1


def text_of(content: bytes) -> str:
    return os.fsdecode(content.partition(b"\0")[0])


def number_of(found: Attributes, kind: int) -> int:
    return int.from_bytes(found.get(kind, b""))


def items_of(data: bytes) -> Iterator[bytes]:
    """The contents of a list's attributes."""
    at, end = 0, len(data)
    while at < end:
        size = max(LENGTH.unpack_from(data, at)[0], 4)
        yield data[at + 4 : at + size]
        at += size + 3 & ~3


def verdict_of(data: bytes) -> Action:
    found = attributes(data)
    code = int.from_bytes(found[1], signed=True)
    if code in (-3, -4):
        return Action("jump" if code == -3 else "goto", text_of(found[2]))
    if code == -1:
        return rules.CONTINUE
    return VERDICTS.get(code) or rules.not_understood(f"the verdict {code}")


def _word_of(register: int) -> int:
    """The first of its words of 4 bytes. The verdict's is 0."""
    return 4 * register if register < 8 else register - 4


def _register(found: Attributes, kind: int) -> int:
    return _word_of(int.from_bytes(found[kind]))


def _value(found: Attributes, kind: int) -> bytes:
    return found[kind][4 : LENGTH.unpack_from(found[kind])[0]]


def _store(word: int, loads: tuple[Load, ...], registers: Registers) -> tuple[()]:
    if len(registers) > (word in registers):  # forget those that it overlaps
        end = 4 * word + sum(each.size for each in loads)
        for other, held in list(registers.items()):
            if 4 * other < end and 4 * word < 4 * other + sum(each.size for each in held):
                del registers[other]
    registers[word] = loads
    return ()


def _loading(word: int, *loads: Load) -> Effect:
    return partial(_store, word, loads)


def _giving(*steps: Step) -> Effect:
    return lambda _: steps


def _unknown(word: int, field: str = UNKNOWN) -> Effect:
    """Its size is unknown too, so nothing that is read from there on is trusted."""
    return _loading(word, Load.whole(field, 64))


def _loads_from(header: tuple[tuple[int, int, str], ...], at: int, end: int) -> Iterator[Load]:
    for offset, size, field in header:
        first, stop = max(at, offset), min(end, offset + size)
        if first < stop:
            if at < first:
                yield Load.whole(UNKNOWN, first - at)
            mask = (1 << 8 * (stop - first)) - 1
            yield Load(field, stop - first, 8 * size, 8 * (offset + size - stop), mask)
            at = stop
    if at < end:
        yield Load.whole(UNKNOWN, end - at)


def _first_bytes(load: Load, size: int) -> Load:
    cut = 8 * (load.size - size)
    return Load(load.field, size, load.bits, load.shift + cut, load.mask >> cut) if cut else load


class Decoder:
    """For one kind of packet, in tables of one family. Most expressions recur, and are kept."""

    def __init__(self, packets: Packets, family: str) -> None:
        self._packets, six = packets, packets.size == 16
        self._constants: dict[rules.Field, int] = {
            PROTOCOL: packets.protocol,
            ETHERTYPE: 0x86DD if six else 0x0800,
            ZERO: 0,
        }
        if family != "netdev":
            self._constants[FAMILY] = 10 if six else 2
        self._effects: dict[bytes, Effect] = {}
        self._decoded: dict[bytes, tuple[Step, ...]] = {}
        self._inherited: dict[bytes, tuple[Step, ...]] = {}

    def inherit(self, earlier: "Decoder") -> None:
        """Most rules are as they were in the last reading."""
        self._inherited = earlier._decoded or earlier._inherited

    def steps_of(self, expressions: bytes) -> tuple[Step, ...]:
        if (steps := self._inherited.get(expressions)) is None:
            steps = self._run(expressions)
        self._decoded[expressions] = steps
        return steps

    def _run(self, expressions: bytes) -> tuple[Step, ...]:
        steps: list[Step] = []
        registers: Registers = {}
        effects, at, end = self._effects, 0, len(expressions)
        while at < end:  # as `items_of`, without its cost
            size = LENGTH.unpack_from(expressions, at)[0] or 4
            expression = expressions[at + 4 : at + size]
            at += size + 3 & ~3
            if (effect := effects.get(expression)) is None:
                if expression.startswith(COUNTER, 4):
                    continue
                if len(effects) > CACHED:
                    effects.clear()
                effect = effects[expression] = self._decode(expression)
            if given := effect(registers):
                steps += given
                if given[-1] is NEVER:
                    break
        return rules.steps_until_never(steps)

    def _decode(self, expression: bytes) -> Effect:
        if usual := USUAL_CMP.fullmatch(expression):  # in a long chain, each rule has a new one
            register, operator, size, data = usual.groups()
            return self._comparing(_word_of(register[0]), operator[0], data[: size[0] - 4])
        outer = attributes(expression)
        name, found = text_of(outer[1]), attributes(outer.get(2, b""))
        try:
            if decode := DECODERS.get(name):
                return decode(self, found)
            if name in UNPREDICTABLE:
                return _unknown(_register(found, UNPREDICTABLE[name]))
        except (KeyError, IndexError, ValueError, struct.error):
            return _giving(rules.not_understood(f"an unusual form of {name!r}"))
        return _giving(STATEMENTS.get(name) or rules.not_understood(f"the expression {name!r}"))

    def _test(self, load: Load, values: Ranges) -> tuple[Step, ...]:
        if load.field == VERSION and load.mask == 0xF0:
            constant: int | None = 0x60 if self._packets.size == 16 else 0x40
        elif (constant := self._constants.get(load.field)) is None:
            return (load.test(values),)
        assert constant is not None
        return () if ranges.contains(values, constant >> load.shift & load.mask) else (NEVER,)

    def _compare(
        self, word: int, size: int, values: Ranges, equal: bytes, registers: Registers
    ) -> tuple[Step, ...]:
        loads = registers.get(word)
        if loads and loads[0].size >= size:
            return self._test(_first_bytes(loads[0], size), values)
        if not loads or not equal or sum(each.size for each in loads) != size:
            return (MAYBE,)
        steps: list[Step] = []
        at = 0  # neighbouring fields are compared at once
        for load in loads:
            value = int.from_bytes(equal[at : (at := at + load.size)])
            steps += self._test(load, [value, value + 1])
        return tuple(steps)

    def _comparing(self, word: int, operator: int, data: bytes) -> Effect:
        value = int.from_bytes(data)
        if not operator:
            return partial(self._compare, word, len(data), [value, value + 1], data)
        if operator == 1:
            values = ranges.complement([value, value + 1])
        else:
            below = ranges.between(0, value - (operator in (2, 5)))  # for <, <=, > and >=
            values = xtables.inverted_if(operator > 3, below)
        return partial(self._compare, word, len(data), values, b"")

    def cmp(self, found: Attributes) -> Effect:
        return self._comparing(_register(found, 1), number_of(found, 2), _value(found, 3))

    def range(self, found: Attributes) -> Effect:
        first, last = _value(found, 3), _value(found, 4)
        inside = ranges.between(int.from_bytes(first), int.from_bytes(last))
        values = xtables.inverted_if(number_of(found, 2), inside)
        return partial(self._compare, _register(found, 1), len(first), values, b"")

    def bitwise(self, found: Attributes) -> Effect:
        source, word, size = _register(found, 1), _register(found, 2), number_of(found, 3)
        only_masks = not number_of(found, 6) and not any(_value(found, 5))
        mask = int.from_bytes(_value(found, 4)) if only_masks else 0

        def apply(registers: Registers) -> tuple[()]:
            load = registers.get(source, (Load.whole(UNKNOWN, size),))[0]
            if only_masks and load.size >= size:
                load = _first_bytes(load, size)
                return _store(word, (Load(*load[:4], load.mask & mask),), registers)
            field = rules.CT_OTHER if load.field in rules.CT_FIELDS else UNKNOWN
            return _store(word, (Load.whole(field, size),), registers)

        return apply

    def payload(self, found: Attributes) -> Effect:
        if 1 not in found:
            return _giving(rules.CHANGE)
        base, offset, size = (number_of(found, kind) for kind in (2, 3, 4))
        header = HEADERS[self._packets.size] if base == NETWORK_HEADER else ()
        if base == TRANSPORT_HEADER and self._packets.protocol == socket.IPPROTO_UDP:
            return _loading(_register(found, 1), *_loads_from(UDP_HEADER, offset, offset + size))
        return _loading(_register(found, 1), *_loads_from(header, offset, offset + size))

    def meta(self, found: Attributes) -> Effect:
        if 1 not in found:
            return _giving(rules.CHANGE)
        known, word = META.get(number_of(found, 2)), _register(found, 1)
        return _loading(word, Load.whole(*known)) if known else _unknown(word)

    def ct(self, found: Attributes) -> Effect:
        if 1 not in found:
            return _giving(rules.CHANGE)
        known, word = CT.get(number_of(found, 2)), _register(found, 1)
        return _loading(word, Load.whole(*known)) if known else _unknown(word, rules.CT_OTHER)

    def exthdr(self, found: Attributes) -> Effect:
        """The fast path has no IPv6 extension header, and nothing of TCP or SCTP."""
        if 1 not in found:
            return _giving(rules.CHANGE)
        kind, word = number_of(found, 6), _register(found, 1)
        if kind not in (1, 3) and (kind or self._packets.size == 4):
            return _unknown(word)
        return _loading(word, Load.whole(ZERO, 1)) if number_of(found, 5) & 1 else _giving(NEVER)

    def fib(self, found: Attributes) -> Effect:
        word, kind, flags = _register(found, 1), number_of(found, 2), number_of(found, 3)
        address = rules.DESTINATION if flags & 2 else rules.SOURCE
        result: Literal["type", "oif", "exists"] = (
            "type" if kind == 3 else "exists" if flags & 32 else "oif"
        )
        if flags & 16 or (kind == 2 and result == "oif"):  # by the way out, or for a name
            return _unknown(word)
        return _loading(word, Load.whole(Fib(result, address, bool(flags & 8)), 4))

    def immediate(self, found: Attributes) -> Effect:
        if word := _register(found, 1):
            return _loading(word, Load.whole(UNKNOWN, len(_value(found, 2))))
        verdict = verdict_of(attributes(found[2])[2])
        return _giving() if verdict is rules.CONTINUE else _giving(verdict)

    def lookup(self, found: Attributes) -> Effect:
        name, first = text_of(found[1]), _register(found, 2)
        result = _register(found, 3) if 3 in found else None

        def look_up(registers: Registers) -> tuple[Step, ...]:
            # All that lies in a row from there. The set knows how much of it is the key.
            key, word = [], first
            while len(loads := registers.get(word, ())) == 1:
                load = loads[0]
                if (constant := self._constants.get(load.field)) is not None:
                    load = load._replace(field=rules.Constant(constant))
                key.append(load)
                word += (load.size + 3) // 4
            if result:
                _unknown(result)(registers)
            return (rules.Lookup(tuple(key), name, bool(number_of(found, 5) & 1), result == 0),)

        return look_up

    def nat(self, found: Attributes) -> Effect:
        return _giving(rules.DNAT if number_of(found, 1) else rules.SNAT)

    def objref(self, found: Attributes) -> Effect:
        if number_of(found, 1) == OBJECT_COUNTER:
            return _giving()
        return _giving(rules.not_understood("a named limit, quota or helper"))

    def last(self, found: Attributes) -> Effect:
        return _giving()

    def match(self, found: Attributes) -> Effect:
        name, revision = text_of(found[1]), number_of(found, 2)
        return _giving(*xtables.match(name, revision, found[3], self._packets.size))

    def target(self, found: Attributes) -> Effect:
        return _giving(xtables.target(text_of(found[1]), found[3]))


DECODERS: Final[dict[str, Callable[[Decoder, Attributes], Effect]]] = {
    name: getattr(Decoder, name)
    for name in (
        *("cmp", "range", "bitwise", "payload", "meta", "ct", "exthdr", "fib", "immediate"),
        *("lookup", "nat", "objref", "last", "match", "target"),
    )
}
