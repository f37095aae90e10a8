"""The steering rules, as keys of the hash maps that the XDP program looks a datagram up in.

A key names one port, and only its presence matters, so a change is atomic for each port and
leaves the others alone. Most rules need only the *short* key, which is quicker to hash:

    short, IPv4   MAC (6), port (2), VLAN (4), address (4)
    short, IPv6   MAC (6), port (2), VLAN (4), zero (4), address (16)
    long          source (4 and 4 of zero, or 16), the tunnel (16), then the short key
    tunnel        remote (4), local (4), key (4), kind (4); all zero without one

VLAN and kind are in the host's byte order, and the rest as on the wire.

Some short IPv4 keys also stand in a table of *shortcuts*, which the program reads with no hash and
no call. A key's place there is the sum of the last bytes of its port and of its address.
"""

import errno
import struct
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import islice
from typing import Final, NamedTuple

from tiled.providers.base import Rule
from tiled.providers.xdp import bpf

UNTAGGED: Final = 0xFFFF
TUNNEL_BYTES: Final = 16
TUNNEL_WITHOUT_KEY: Final = 1
TUNNEL_WITH_KEY: Final = 2
SHORTCUTS: Final = 256
NO_SHORTCUT: Final = 16 * b"\xff"  # no frame has that VLAN


class Shape(NamedTuple):
    """Each shape of key has a map of its own."""

    address_bytes: int
    long: bool

    @property
    def source_bytes(self) -> int:
        return max(self.address_bytes, 8)

    @property
    def key_bytes(self) -> int:
        short = 16 if self.address_bytes == 4 else 32
        return short + (self.source_bytes + TUNNEL_BYTES if self.long else 0)

    @property
    def capacity(self) -> int:
        return 1 << 14 if self.long else 1 << 16


SHAPES: Final = tuple(Shape(size, long) for size in (4, 16) for long in (False, True))


class _Pattern(NamedTuple):
    """A key, but for its port."""

    shape: Shape
    head: bytes
    tail: bytes

    def key(self, port: int) -> bytes:
        return self.head + port.to_bytes(2) + self.tail


def _pattern(rule: Rule) -> _Pattern:
    shape = Shape(len(rule.address), bool(rule.source or rule.tunnel_local))
    tunnel = bytes(TUNNEL_BYTES)
    if rule.tunnel_local:
        kind = TUNNEL_WITHOUT_KEY if rule.tunnel_key < 0 else TUNNEL_WITH_KEY
        key = max(rule.tunnel_key, 0).to_bytes(4)
        tunnel = rule.tunnel_remote + rule.tunnel_local + key + struct.pack("=I", kind)
    head = rule.source.ljust(shape.source_bytes, b"\0") + tunnel if shape.long else b""
    vlan = UNTAGGED if rule.vlan < 0 else rule.vlan
    tail = struct.pack("=I" if shape.address_bytes == 4 else "=Q", vlan) + rule.address
    return _Pattern(shape, head + rule.mac, tail)


def _ports_in(bits: int) -> Iterator[int]:
    while bits:
        yield (bits & -bits).bit_length() - 1
        bits &= bits - 1


def _ports_of(rules: Iterable[Rule]) -> int:
    ports = 0
    for rule in rules:
        ports |= (2 << rule.last_port) - (1 << rule.first_port)
    return ports


class RuleMaps:
    def __init__(self, stack: ExitStack) -> None:
        self.maps = {
            shape: stack.enter_context(
                closing(
                    bpf.Map(bpf.MAP_TYPE_HASH, shape.key_bytes, shape.capacity, bpf.F_NO_PREALLOC)
                )
            )
            for shape in SHAPES
        }
        table = bpf.Map(bpf.MAP_TYPE_ARRAY, 4, 1, value_size=SHORTCUTS * len(NO_SHORTCUT))
        self.shortcuts = stack.enter_context(closing(table))
        # One bit for each port: a host with many addresses may want millions of keys.
        self._present: dict[_Pattern, int] = {}
        self._rules: set[Rule] = set()
        self._rules_of = defaultdict[_Pattern, set[Rule]](set)
        self._left_out: dict[_Pattern, int] = {}  # how many of its keys found no room
        self._write_shortcuts()

    def replace(self, rules: Iterable[Rule]) -> int:
        """Make these the rules. Return how many keys found no room, and stay with the kernel."""
        before, self._rules = self._rules, set(rules)
        changed = dict.fromkeys(self._left_out)
        for rule in sorted(before ^ self._rules):
            changed[pattern := _pattern(rule)] = None
            self._rules_of[pattern] ^= {rule}
        wanted = {pattern: _ports_of(self._rules_of[pattern]) for pattern in changed}
        for pattern, ports in wanted.items():
            present = self._present.get(pattern, 0)
            for port in _ports_in(present & ~ports):
                self.maps[pattern.shape].delete(pattern.key(port))
            self._present[pattern] = present & ports
        full: set[Shape] = set()
        self._left_out = {}
        for pattern, ports in wanted.items():
            if not ports:
                del self._present[pattern], self._rules_of[pattern]
            elif pattern.shape in full or not self._add(pattern, ports):
                full.add(pattern.shape)
                self._left_out[pattern] = (ports ^ self._present[pattern]).bit_count()
        self._write_shortcuts()
        return sum(self._left_out.values())

    def _write_shortcuts(self) -> None:
        """A key that loses its place to another, or is read half written, is still in its map."""
        keys = (
            pattern.key(port)
            for pattern, ports in self._present.items()
            if pattern.shape == Shape(4, long=False)
            for port in _ports_in(ports)
        )
        table = SHORTCUTS * [NO_SHORTCUT]
        for key in islice(keys, SHORTCUTS):
            table[(key[7] + key[15]) % SHORTCUTS] = key
        self.shortcuts.put(bytes(4), b"".join(table))

    def _add(self, pattern: _Pattern, ports: int) -> bool:
        """False if the map became full first."""
        for port in _ports_in(ports & ~self._present[pattern]):
            try:
                self.maps[pattern.shape].put(pattern.key(port), 1)
            except OSError as error:
                if error.errno not in (errno.E2BIG, errno.ENOMEM):
                    raise
                return False
            self._present[pattern] |= 1 << port
        return True
