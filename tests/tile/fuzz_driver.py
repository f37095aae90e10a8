from tiled.abi.tile import Tile
from tiled.jit.compiled import export
from tiled.tile.delivery import bucket_of
from tiled.tile.mailbox import apply_edits, edits_are_applied, mark_chunks, post_edits
from tiled.tile.receive import receive_fast
from tiled.tile.send import send

__all__ = ["apply_edits", "bucket_of", "edits_are_applied", "mark_chunks", "post_edits"]


@export
def receive_batch(tile: Tile) -> int:
    return receive_fast(tile)


@export
def send_batch(tile: Tile) -> int:
    return send(tile, False)
