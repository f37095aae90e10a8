"""The provider, driven by hand instead of by the loop."""

import ctypes
import mmap
import select
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Final, NamedTuple

from tiled import jit
from tiled.abi.layout import PAGE
from tiled.config.schema import InterfaceConfig
from tiled.jit.layout import address_of
from tiled.providers import base
from tiled.providers.base import CardFault, Frame, Link, Needs, Rule, Steering, TileMemory
from tiled.providers.mlx5.card import Mlx5Card, open_card
from tiled.providers.mlx5.layout import BLOCK, EVENTS, MAX_INLINE_BLOCKS, SEGMENT, Queues
from tiled.providers.mlx5.probe import probe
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
        chunks = needs.rx_chunks + 1 + needs.tx_chunks
        size = pool_size(chunks, needs.stride)
        self._mapping = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
        start = address_of(ctypes.c_char.from_buffer(self._mapping))
        addresses = range(start + PAGE, start + size, needs.stride)
        self.counters = (ctypes.c_int64 * len(EVENTS))()
        self.spare = addresses[needs.rx_chunks]  # so that every refill is a swap, as in the loop
        given, tx_area = addresses[: needs.rx_chunks], addresses[needs.rx_chunks + 1]
        self.memory = TileMemory(start, size, given, tx_area, address_of(self.counters))


class OurQueues:
    def __init__(self, card: Mlx5Card, pools: Sequence[Pool]) -> None:
        self.card, self.pools = card, pools
        self.queues = [Queues.at(tile.address) for tile in card.tiles]
        self._code = jit.load("tiled.providers.mlx5.native.selftest")
        self._frames = ctypes.create_string_buffer(Frame.SIZE * base.MAX_BATCH)
        self._addresses = [tile.address for tile in card.tiles]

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

    def post(self, frames: Sequence[bytes], flags: int = 0, tile: int = 0) -> int:
        """Send one batch. Return how many of the frames the queue took."""
        taken = 0
        for frame in frames:
            data = ctypes.create_string_buffer(frame)
            if not self._code.submit(self._addresses[tile], address_of(data), len(frame), flags):
                break
            taken += 1
        self._code.flush(self._addresses[tile])
        return taken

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
        index = (queues.last_wqe - queues.send_ring) // BLOCK
        return request_at(queues.send_ring, queues.send_mask + 1, index)

    def _take(self, tile: int, limit: int) -> list[Received]:
        address, frames, pool = self._addresses[tile], address_of(self._frames), self.pools[tile]
        found = []
        for index in range(self._code.receive(address, frames, limit)):
            frame = Frame.at(frames, index)
            whole = not frame.flags & (base.FRAME_TOO_LONG | base.FRAME_ERROR)
            data = ctypes.string_at(frame.start, frame.length) if whole else b""
            found.append(Received(data, frame.flags, frame.timestamp, tile))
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
                found += self._take(tile, min(count - len(found), base.MAX_BATCH))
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
def open_ours(link: Link, tiles: int = 1, depth: int = 512) -> Iterator[OurQueues]:
    settings = InterfaceConfig(link.name, "mlx5", tiles, rx_depth=depth, tx_depth=depth)
    needs = probe(link, settings)
    pools = [Pool(needs) for _ in range(tiles)]
    with open_card(link, settings, needs, [pool.memory for pool in pools]) as card:
        yield OurQueues(card, pools)
