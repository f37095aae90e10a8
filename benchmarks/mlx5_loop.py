"""Times the loop's own receive and send, and the mlx5 queues alone. Each returns nanoseconds."""

import time

from tiled.abi.frames import SEND_CHECKSUM
from tiled.abi.tile import Tile
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export
from tiled.jit.layout import address_of
from tiled.tile import provider
from tiled.tile.delivery import bucket_of
from tiled.tile.mailbox import apply_edits, edits_are_applied, mark_chunks, post_edits
from tiled.tile.receive import receive_fast
from tiled.tile.send import send

__all__ = ["apply_edits", "bucket_of", "edits_are_applied", "mark_chunks", "post_edits"]


@export
def receive_to_ring(tile: Tile) -> int:
    began = raw.clock_ns(time.CLOCK_MONOTONIC)
    while receive_fast(tile):
        pass
    return raw.clock_ns(time.CLOCK_MONOTONIC) - began


@export
def echo(tile: Tile, count: int) -> int:
    began = raw.clock_ns(time.CLOCK_MONOTONIC)
    for _ in range(count // tile.batch):
        receive_fast(tile)
        send(tile, False)
    return raw.clock_ns(time.CLOCK_MONOTONIC) - began


@export
def ring_to_send(tile: Tile) -> int:
    began = raw.clock_ns(time.CLOCK_MONOTONIC)
    while send(tile, False):
        pass
    return raw.clock_ns(time.CLOCK_MONOTONIC) - began


@export
def receive_only(tile: Tile, spare_cell: int, wanted: int) -> int:
    began, total, spare = raw.clock_ns(time.CLOCK_MONOTONIC), 0, raw.load64(spare_cell)
    while True:
        count = provider.receive(tile.queues, address_of(tile.frames), tile.batch)
        if not count:
            raw.store64(spare_cell, spare)
            return raw.clock_ns(time.CLOCK_MONOTONIC) - began if total and not wanted else -1
        wanted -= count
        for index in range(count):
            frame = tile.frames[index]
            total += frame.length
            if frame.chunk:
                frame.chunk, spare = spare, frame.chunk
        provider.refill(tile.queues, address_of(tile.frames), count)


@export
def send_only(tile: Tile, length: int, count: int) -> int:
    began, queues = raw.clock_ns(time.CLOCK_MONOTONIC), tile.queues
    for _ in range(count // tile.batch):
        if provider.reserve(queues, address_of(tile.frames), tile.batch) != tile.batch:
            return -1
        for index in range(tile.batch):
            tile.frames[index].length, tile.frames[index].flags = length, SEND_CHECKSUM
        provider.submit(queues, address_of(tile.frames), tile.batch)
        provider.flush(queues)
        provider.complete(queues)
    return raw.clock_ns(time.CLOCK_MONOTONIC) - began


@export
def complete_sends(tile: Tile) -> int:
    began = raw.clock_ns(time.CLOCK_MONOTONIC)
    tile.outstanding = provider.complete(tile.queues)
    return -1 if tile.outstanding else raw.clock_ns(time.CLOCK_MONOTONIC) - began
