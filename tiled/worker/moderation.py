"""How long a worker's tiles may nap: `max_delay`, unless a buffer could overflow in that time.

A nap may fill half of each buffer, so that the rest holds what comes while the tile catches up.
"""

import socket
from collections import Counter
from collections.abc import Iterator
from typing import Final, NamedTuple

from tiled.config import InterfaceConfig

SHORTEST_NAP_NS: Final = 20_000  # a shorter one costs more than it saves
SMALLEST_FRAME_BITS: Final = 8 * 84  # with its preamble and gap
KERNEL_PACKETS: Final = 2_000_000  # a second: about what a core of the kernel can deliver
KERNEL_BYTES: Final = 2_500_000_000  # a second, as a socket's buffer is charged for them


class Nap(NamedTuple):
    nanoseconds: int
    why_shorter: str | None = None  # than `max_delay`, and the cure


class Moderation:
    def __init__(self, settings: InterfaceConfig) -> None:
        self._settings = settings
        self.line_rate = 0  # in bits a second; 0 where no wire sets it
        self.has_queues = False
        self._socket_buffer = 0
        self._depths: dict[str, int] = {}  # by lane
        self._lanes_of_depth: Counter[int] = Counter()

    def add_lane(self, lane: str, depth: int) -> None:
        self._depths[lane] = depth
        self._lanes_of_depth[depth] += 1

    def drop_lane(self, lane: str) -> None:
        self._lanes_of_depth -= Counter([self._depths.pop(lane)])

    def add_socket(self, fd: int) -> None:
        """All of a daemon's have the same buffer."""
        if not self._socket_buffer:
            borrowed = socket.socket(socket.AF_INET, socket.SOCK_DGRAM, 0, fd)
            self._socket_buffer = borrowed.getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
            borrowed.detach()

    def _bounds(self) -> Iterator[Nap]:
        packets, stream = KERNEL_PACKETS, f"{KERNEL_PACKETS:,} packets a second"
        if self.line_rate and self.has_queues:
            packets = max(1, self.line_rate // SMALLEST_FRAME_BITS)
            stream = f"small frames at {self.line_rate / 1e9:g} Gbit/s"
        if self.has_queues:
            why = f"{stream} would fill half of rx_depth. Raise rx_depth"
            yield Nap(self._settings.rx_depth * 10**9 // (2 * packets), why)
        if depth := min(self._lanes_of_depth, default=0):
            why = f"{stream} would fill half of a channel's depth of {depth}. Raise that depth"
            yield Nap(depth * 10**9 // (2 * packets), why)
        if self._socket_buffer:
            why = "a socket's buffer could fill by half. Raise net.core.rmem_max"
            charged = max(KERNEL_BYTES, self.line_rate // 4)  # twice the payload
            yield Nap(self._socket_buffer * 10**9 // (2 * charged), why)

    def nap(self) -> Nap:
        wanted = 0 if self._settings.wait == "spin" else self._settings.max_delay
        bound = min(self._bounds(), default=Nap(wanted))
        if wanted <= bound.nanoseconds:
            return Nap(wanted)
        micros = bound.nanoseconds // 1000
        outcome = f"is bounded to {micros} us" if micros * 1000 >= SHORTEST_NAP_NS else "is off"
        why = f"{self._settings.name}: max_delay {outcome}, since in {micros} us "
        return Nap(0 if outcome == "is off" else 1000 * micros, f"{why}{bound.why_shorter}.")
