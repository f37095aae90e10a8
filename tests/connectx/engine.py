"""The compiled half. Doorbells come as messages, so Python says when there is work."""

from tests.card.completions import SENT, stage
from tests.card.layout import Card, WorkQueue
from tests.card.port import from_wire, tick
from tests.card.queues import serve_queues
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export

__all__ = ["complete_late", "serve", "tick"]


@export
def serve(card: Card) -> int:
    """Return how many frames and requests moved."""
    tick(card)
    moved = from_wire(card)
    return moved + serve_queues(card)


@export
def complete_late(card: Card, queue: WorkQueue, index: int) -> None:
    """A completion for a request that has gone already."""
    raw.store_be16(stage(card, queue, SENT, 0) + 60, index)
