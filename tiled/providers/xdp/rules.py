"""The steering rules, as keys of the hash maps that the XDP program looks a datagram up in.

A key names one port, and only its presence matters, so a change is atomic for each port and
leaves the others alone. Most rules need only the *short* key, which is quicker to hash:

    short, IPv4   MAC (6), port (2), VLAN (4), address (4)
    short, IPv6   MAC (6), port (2), VLAN (4), zero (4), address (16)
    long          source (4 and 4 of zero, or 16), the tunnel (16), then the short key
    tunnel        remote (4), local (4), key (4), kind (4); all zero without one

VLAN and kind are in the host's byte order, and the rest as on the wire.
"""

import errno
import struct
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Final, NamedTuple

from tiled.providers.base import Rule
from tiled.providers.xdp import bpf

UNTAGGED: Final = 0xFFFF
TUNNEL_BYTES: Final = 16
TUNNEL_WITHOUT_KEY: Final = 1
TUNNEL_WITH_KEY: Final = 2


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


def _keys(rule: Rule) -> Iterator[tuple[Shape, bytes]]:
    shape = Shape(len(rule.address), bool(rule.source or rule.tunnel_local))
    tunnel = bytes(TUNNEL_BYTES)
    if rule.tunnel_local:
        kind = TUNNEL_WITHOUT_KEY if rule.tunnel_key < 0 else TUNNEL_WITH_KEY
        key = max(rule.tunnel_key, 0).to_bytes(4)
        tunnel = rule.tunnel_remote + rule.tunnel_local + key + struct.pack("=I", kind)
    head = rule.source.ljust(shape.source_bytes, b"\0") + tunnel if shape.long else b""
    vlan = UNTAGGED if rule.vlan < 0 else rule.vlan
    tail = struct.pack("=I" if shape.address_bytes == 4 else "=Q", vlan) + rule.address
    for port in range(rule.first_port, rule.last_port + 1):
        yield shape, head + rule.mac + port.to_bytes(2) + tail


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
        self._present: set[tuple[Shape, bytes]] = set()

    def replace(self, rules: Iterable[Rule]) -> int:
        """Make these the rules. Return how many keys found no room, and stay with the kernel."""
        wanted = {key for rule in rules for key in _keys(rule)}
        for shape, key in self._present - wanted:
            self.maps[shape].delete(key)
            self._present.remove((shape, key))
        for shape, key in wanted - self._present:
            try:
                self.maps[shape].put(key, 1)
            except OSError as error:
                if error.errno not in (errno.E2BIG, errno.ENOMEM):
                    raise
            else:
                self._present.add((shape, key))
        return len(wanted) - len(self._present)


def without_vlan_twins(rules: Iterable[Rule]) -> list[Rule]:
    """For a card that strips tags, whose frames all look untagged.

    An untagged rule would then also catch the same group and port on a VLAN, so it is left out.
    """
    rules = list(rules)
    tagged: dict[bytes, list[Rule]] = {}
    for rule in rules:
        if rule.vlan >= 0:
            tagged.setdefault(rule.address, []).append(rule)
    return [
        rule
        for rule in rules
        if rule.vlan >= 0
        or not any(
            twin.first_port <= rule.last_port and rule.first_port <= twin.last_port
            for twin in tagged.get(rule.address, ())
        )
    ]
