"""One turn of the card over all its queues."""

from tests.card.completions import notify, publish
from tests.card.layout import Card, CompletionQueue, WorkQueue
from tests.card.receive import flush_receives
from tests.card.send import serve_sends
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import routine


@routine
def serve_queues(card: Card) -> int:
    moved, slot = 0, card.send_queues
    while raw.load64(slot):
        moved += serve_sends(card, WorkQueue.at(raw.load64(slot)))
        slot += 8
    slot = card.receive_queues
    while raw.load64(slot):
        flush_receives(card, WorkQueue.at(raw.load64(slot)))
        slot += 8
    slot = card.completion_queues
    while raw.load64(slot):
        if publish(card, CompletionQueue.at(raw.load64(slot))):
            card.last_busy = card.now
        notify(card, CompletionQueue.at(raw.load64(slot)))
        slot += 8
    return moved
