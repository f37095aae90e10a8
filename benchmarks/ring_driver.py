"""The two ends of the ring benchmark: the loop's own receive, and the client's own take."""

from tiled.abi.session import Packet, Session
from tiled.abi.tile import RingProducer, Tile
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export
from tiled.ring.publishing import read_cursor
from tiled.ring.reading import take
from tiled.tile.delivery import bucket_of
from tiled.tile.mailbox import apply_edits, edits_are_applied, mark_chunks, post_edits
from tiled.tile.receive import receive_fast

__all__ = ["apply_edits", "bucket_of", "edits_are_applied", "mark_chunks", "post_edits"]

LIMIT, PREFETCH = 256, 16
scratch = raw.stack(LIMIT * Packet.SIZE)


@export
def produce(tile: Tile, producer: RingProducer, batches: int) -> None:
    """Unlike a tile it waits for room, so that this is the rate with no loss."""
    for _ in range(batches):
        while producer.limit - producer.head < tile.batch:
            raw.pause()
            read_cursor(producer)
        receive_fast(tile)


@export
def consume(session: Session, first: int, count: int) -> int:
    """Reads each packet's number. Returns how many were the one that was due."""
    packets, due, right = scratch(), first, 0
    while due < first + count:
        taken = take(session, packets, LIMIT)
        for index in range(taken):
            raw.prefetch(
                session.origin + Packet.at(packets, min(index + PREFETCH, taken - 1)).offset
            )
            right += raw.load64(session.origin + Packet.at(packets, index).offset) == due + index
        due += taken
        if not taken:
            raw.pause()
    take(session, packets, 0)
    return right
