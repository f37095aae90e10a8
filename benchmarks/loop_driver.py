"""Runs the loop's own code a number of times."""

import time

from tiled.abi.tile import Tile
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export
from tiled.tile.delivery import bucket_of
from tiled.tile.loop import turn
from tiled.tile.mailbox import apply_edits, edits_are_applied, mark_chunks, post_edits
from tiled.tile.receive import receive_fast

__all__ = ["apply_edits", "bucket_of", "edits_are_applied", "mark_chunks", "post_edits"]


@export
def receive_batches(tile: Tile, batches: int) -> None:
    for _ in range(batches):
        receive_fast(tile)


@export
def take_turns(tile: Tile, turns: int) -> None:
    for _ in range(turns):
        tile.now = raw.clock_ns(time.CLOCK_MONOTONIC)
        turn(tile)
