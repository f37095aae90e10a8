"""Packets that came before their turn: copies in a ring of bytes, and a heap that orders them."""

from tiled.feeds.layout import HELD_ALIGN, Arrival, Feed
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of


@inline
def held_at(feed: Feed, position: int) -> Arrival:
    """One may run past the ring's end, where there is room for it."""
    return Arrival.at(feed.store + position % feed.store_size)


@inline
def lowest(feed: Feed) -> Arrival:
    return Arrival.at(raw.load64(feed.heap))


@inline
def _is_before(one: int, other: int) -> bool:
    left, right = Arrival.at(one), Arrival.at(other)
    if left.run != right.run:
        return left.run < right.run
    ahead = right.sequence - left.sequence
    return ahead > 0 or (ahead == 0 and left.next < right.next)


@routine
def hold(feed: Feed, packet: Arrival) -> None:
    kept = held_at(feed, feed.store_head)
    at = address_of(kept)
    raw.copy(at, address_of(packet), Arrival.SIZE)
    raw.copy(at + Arrival.SIZE, packet.payload, packet.length)
    feed.store_head += (Arrival.SIZE + packet.length + HELD_ALIGN - 1) & -HELD_ALIGN
    kept.payload, kept.since = at + Arrival.SIZE, feed.now
    kept.next, kept.is_done = feed.store_head, 0
    index = feed.held
    feed.held += 1
    while index and _is_before(at, raw.load64(feed.heap + 8 * ((index - 1) >> 1))):
        raw.store64(feed.heap + 8 * index, raw.load64(feed.heap + 8 * ((index - 1) >> 1)))
        index = (index - 1) >> 1
    raw.store64(feed.heap + 8 * index, at)


@routine
def drop_lowest(feed: Feed) -> None:
    """Its bytes stay until the next call of `arbitrate`."""
    lowest(feed).is_done = 1
    while feed.oldest < feed.store_head and held_at(feed, feed.oldest).is_done:
        feed.oldest = held_at(feed, feed.oldest).next
    feed.held -= 1
    last, index, child = raw.load64(feed.heap + 8 * feed.held), 0, 1
    while child < feed.held:
        left = raw.load64(feed.heap + 8 * child)
        if child + 1 < feed.held and _is_before(raw.load64(feed.heap + 8 * child + 8), left):
            child += 1
        if not _is_before(raw.load64(feed.heap + 8 * child), last):
            break
        raw.store64(feed.heap + 8 * index, raw.load64(feed.heap + 8 * child))
        index, child = child, 2 * child + 1
    raw.store64(feed.heap + 8 * index, last)
