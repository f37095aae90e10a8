"""Gives a consumer its send ring back. The card may still be reading payloads that were lent."""

from tiled.abi.frames import QueueState
from tiled.abi.layout import TileStatus
from tiled.abi.tile import Sender, Tile
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine


@routine
def _release_lent(tile: Tile, sender: Sender) -> None:
    """Up to a mark that was set earlier, and then sets the next."""
    finished, tail = QueueState.at(tile.queues).finished, TileStatus.at(sender.status).send_tail
    if finished >= sender.lent_until:
        sender.lent_until = sender.next_tail_at = 0
        tail.release(sender.tail)
    elif finished >= sender.next_tail_at:
        if sender.next_tail_at:
            tail.release(sender.next_tail)
        sender.next_tail, sender.next_tail_at = sender.tail, sender.lent_until


@inline
def release(tile: Tile, sender: Sender) -> None:
    if raw.unlikely(sender.lent_until != 0):
        _release_lent(tile, sender)
    else:
        TileStatus.at(sender.status).send_tail.release(sender.tail)
