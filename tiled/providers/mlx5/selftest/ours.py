"""The provider, driven by hand instead of by the loop."""

import ctypes
import mmap
import os
import select
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, Final, NamedTuple

from tiled import jit
from tiled.abi.frames import FRAME_ERROR, FRAME_TOO_LONG, MAX_BATCH, Frame
from tiled.abi.layout import PAGE
from tiled.config.schema import InterfaceConfig
from tiled.jit.layout import address_of
from tiled.libc import memfd_create
from tiled.providers.base import CardFault, Link, Needs, Rule, Steering, TileMemory
from tiled.providers.mlx5.card import Mlx5Card, open_card
from tiled.providers.mlx5.layout import BLOCK, EVENTS, MAX_INLINE_BLOCKS, SEGMENT, Queues
from tiled.providers.mlx5.probe import probe
from tiled.shm.mapping import Mapping
from tiled.shm.rings import pool_size

NAP: Final = 0.0002


class Received(NamedTuple):
    data: bytes
    flags: int
    timestamp: int
    tile: int


def request_at(ring: int, count: int, index: int) -> bytes:
    """A send request, as long as its own segment count says. It may run round the ring's end."""
    slots = range(index, index + MAX_INLINE_BLOCKS + 1)
    blocks = b"".join(ctypes.string_at(ring + BLOCK * (slot % count), BLOCK) for slot in slots)
    return blocks[: SEGMENT * blocks[7]]


class Pool:
    def __init__(self, needs: Needs) -> None:
        chunks = needs.tx_chunks + needs.rx_chunks + 1
        size = pool_size(chunks, needs.stride)
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        start = address_of(ctypes.c_char.from_buffer(self._mapping))
        addresses = range(start + PAGE, start + size, needs.stride)
        self.counters = (ctypes.c_int64 * len(EVENTS))()
        self.spare = addresses[chunks - 1]  # so that every refill is a swap, as in the loop
        given = addresses[needs.tx_chunks : chunks - 1]
        self.memory = TileMemory(start, size, given, addresses[0], address_of(self.counters))


class OurQueues:
    def __init__(self, card: Mlx5Card, pools: Sequence[Pool]) -> None:
        self.card, self.pools = card, pools
        self.queues = [Queues.at(tile.address) for tile in card.tiles]
        self._code = jit.load("tiled.providers.mlx5.native.selftest")
        self._frames = ctypes.create_string_buffer(Frame.SIZE * MAX_BATCH)
        self._ring_file = open(memfd_create("send-ring"), "r+b")  # noqa: SIM115
        self._ring_file.truncate(1 << 16)
        self._ring = Mapping(1 << 16, self._ring_file.fileno(), writable=False)
        self._addresses = [tile.address for tile in card.tiles]

    def close(self) -> None:
        self._ring_file.close()

    def steer(self, rules: Sequence[Rule]) -> None:
        self.card.steer(Steering(tuple(rules)))

    def check(self) -> None:
        self.card.check()
        self._raise_fault()

    def _raise_fault(self) -> None:
        for number, queues in enumerate(self.queues):
            if queues.state.fault.load():
                raise CardFault(self.card.explain(number))

    def events(self) -> dict[str, int]:
        totals = (sum(pool.counters[index] for pool in self.pools) for index in range(len(EVENTS)))
        return {name: total for name, total in zip(EVENTS, totals, strict=True) if total}

    def post(self, frames: Sequence[bytes], flags: int | Sequence[int] = 0, tile: int = 0) -> int:
        """Send one batch. Return how many of the frames the queue took."""
        frames, step = frames[:MAX_BATCH], 8 + max(map(len, frames), default=0)
        pairs = zip(
            frames, len(frames) * [flags] if isinstance(flags, int) else flags, strict=False
        )
        rows = ((struct.pack("=II", len(each), own) + each).ljust(step) for each, own in pairs)
        data, taken, more = ctypes.create_string_buffer(b"".join(rows)), 0, 1
        while more and taken < len(frames):
            rest = address_of(data) + taken * step, step, len(frames) - taken
            more = self._code.submit_many(self._addresses[tile], address_of(self._frames), *rest)
            taken += more
        self._code.flush(self._addresses[tile])
        return taken

    def lend(self, frames: Sequence[bytes], headers: int, timeout: float = 2.0) -> None:
        """Send each with its payload in memory of its own, as from a consumer's send ring."""
        assert self.card.pins
        start, key = self._ring.address, self.card.pins.pin("", self._ring)
        if not key:
            raise CardFault("the card would not pin a send ring.")
        try:
            for frame in frames:
                os.pwrite(self._ring_file.fileno(), frame, 0)
                self._code.lend(self._addresses[0], start, len(frame), headers, key)
                self._code.flush(self._addresses[0])
                self.send([], timeout=timeout)
        finally:
            self.card.pins.unpin("")

    def send(
        self, frames: Sequence[bytes], flags: int = 0, tile: int = 0, timeout: float = 2.0
    ) -> None:
        """Send them all, in batches, and wait until the card has done so."""
        deadline = time.monotonic() + timeout
        while self._code.complete(self._addresses[tile]) or frames:
            self._raise_fault()
            if time.monotonic() > deadline:
                raise CardFault(f"the card did not complete a send within {timeout} s.")
            if taken := self.post(frames[:64], flags, tile):
                frames = frames[taken:]
            else:
                time.sleep(NAP)
        self._raise_fault()

    def last_wqe(self) -> bytes:
        queues = self.queues[0]
        return request_at(queues.send_ring, queues.send_mask + 1, queues.last_wqe)

    def _take(self, tile: int, limit: int) -> list[Received]:
        address, frames, pool = self._addresses[tile], address_of(self._frames), self.pools[tile]
        found = []
        for index in range(self._code.receive(address, frames, limit)):
            frame = Frame.at(frames, index)
            whole = not frame.flags & (FRAME_TOO_LONG | FRAME_ERROR)
            data = ctypes.string_at(frame.start, frame.length) if whole else b""
            found.append(Received(data, frame.flags, frame.timestamp, tile))
            if frame.chunk:
                frame.chunk, pool.spare = pool.spare, frame.chunk
        if found:
            self._code.refill(address, frames, len(found))
        return found

    def receive(self, count: int, timeout: float = 2.0) -> list[Received]:
        """The next `count` frames of any tile, or as many as came in time."""
        found: list[Received] = []
        deadline = time.monotonic() + timeout
        while True:
            before = len(found)
            for tile in range(len(self.queues)):
                found += self._take(tile, min(count - len(found), MAX_BATCH))
            self._raise_fault()
            if len(found) == count or (len(found) == before and time.monotonic() > deadline):
                return found
            if len(found) == before:
                time.sleep(NAP)

    def arm(self) -> bool:
        return all([self._code.arm(address) for address in self._addresses])  # noqa: C419

    def wait(self, timeout: float) -> bool:
        """Follows `arm`. Return whether the card woke us."""
        ready = select.select([tile.wait_fds[0] for tile in self.card.tiles], [], [], timeout)[0]
        for address in self._addresses:
            self._code.disarm(address)
        return bool(ready)

    def pump(self, receiver: "OurQueues", frame: bytes, count: int, timeout: float) -> int:
        data = ctypes.create_string_buffer(frame)
        ends = self._addresses[0], receiver._addresses[0], address_of(self._frames)
        deadline = time.monotonic_ns() + int(timeout * 1e9)
        return self._code.pump(*ends, address_of(data), len(frame), count, deadline)


@contextmanager
def open_ours(link: Link, tiles: int = 1, depth: int = 512, **keys: Any) -> Iterator[OurQueues]:
    settings = InterfaceConfig(link.name, "mlx5", tiles, rx_depth=depth, tx_depth=depth, **keys)
    needs = probe(link, settings)
    pools = [Pool(needs) for _ in range(tiles)]
    with open_card(link, settings, needs, [pool.memory for pool in pools]) as card:
        with closing(OurQueues(card, pools)) as ours:
            yield ours
