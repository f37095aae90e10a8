"""Packets that came before their turn: copies in a ring of bytes, chained into islands."""

from typing import Final

from tiled.feeds.layout import HELD_ALIGN, LONGEST_PACKET, Feed, Island, Packet, Stream
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of

DONE: Final = -1
ROOM: Final = Packet.SIZE + LONGEST_PACKET + HELD_ALIGN


@inline
def held_at(feed: Feed, position: int) -> Packet:
    """A packet may run past the ring's end, where there is room for it."""
    return Packet.at(feed.store + position % feed.store_size)


@inline
def _size(packet: Packet) -> int:
    return (Packet.SIZE + packet.length + HELD_ALIGN - 1) & -HELD_ALIGN


@inline
def lacks_room(feed: Feed, kept_from: int) -> bool:
    """Whether one more packet may not fit, if the store is in use from that position on."""
    return feed.store_head - kept_from > feed.store_size - ROOM


@routine
def release(feed: Feed, packet: Packet) -> None:
    """Free a held packet. Its bytes stay until the next call of `arbitrate`."""
    packet.next = DONE
    feed.held -= 1
    while feed.oldest < feed.store_head and held_at(feed, feed.oldest).next == DONE:
        feed.oldest += _size(held_at(feed, feed.oldest))


@inline
def _join(stream: Stream, before: int, after: int) -> None:
    if before:
        Island.at(before).after = after
    else:
        stream.first_island = after
    if after:
        Island.at(after).before = before
    else:
        stream.last_island = before


@routine
def remove_island(feed: Feed, stream: Stream, island: Island) -> None:
    _join(stream, island.before, island.after)
    island.after, feed.free_island = feed.free_island, address_of(island)
    feed.island_count -= 1


@inline
def _is_after(at: int, run: int, sequence: int) -> bool:
    island = Island.at(at)
    return island.run > run or (island.run == run and island.first - sequence > 0)


@inline
def _add_island(feed: Feed, stream: Stream, before: int, run: int, packet: Packet) -> Island:
    at, after = feed.free_island, Island.at(before).after if before else stream.first_island
    if at:
        feed.free_island = Island.at(at).after
    else:
        at = feed.islands
        feed.islands += Island.SIZE
    feed.island_count += 1
    island = Island.at(at)
    island.run, island.first, island.head = run, packet.sequence, address_of(packet)
    island.origin, island.since, island.is_given_up = stream.doubt.origin, feed.now, 0
    if after and Island.at(after).run == run:  # it divides a hole
        later = Island.at(after)
        island.origin, island.since = later.origin, later.since
        island.is_given_up = later.is_given_up
    elif before and Island.at(before).run == run:
        island.origin = Island.at(before).origin
    _join(stream, before, at)
    _join(stream, at, after)
    return island


@routine
def chain(feed: Feed, stream: Stream, packet: Packet, run: int) -> bool:
    """Put a packet of the store in its place. False if other packets have all its numbers."""
    at = stream.last_island
    if at and _is_after(stream.first_island, run, packet.sequence):
        at = 0
    while at and _is_after(at, run, packet.sequence):
        at = Island.at(at).before
    if at and Island.at(at).run == run and Island.at(at).end - packet.sequence >= 0:
        island = Island.at(at)
        if packet.end - island.end <= 0:
            return False
        Packet.at(island.tail).next = address_of(packet)
    else:
        island = _add_island(feed, stream, at, run, packet)
    island.tail, island.end, packet.next = address_of(packet), packet.end, 0
    while island.after and not _is_after(island.after, run, island.end):
        later = Island.at(island.after)
        Packet.at(island.tail).next, island.tail = later.head, later.tail
        island.end += max(later.end - island.end, 0)
        remove_island(feed, stream, later)
    return True


@routine
def hold(feed: Feed, stream: Stream, packet: Packet, run: int) -> bool:
    """Keep a copy of a packet. False if other held packets have all its numbers."""
    kept = held_at(feed, feed.store_head)
    raw.copy(address_of(kept), address_of(packet), Packet.SIZE)
    kept.payload = address_of(kept) + Packet.SIZE
    if not chain(feed, stream, kept, run):
        return False
    raw.copy(kept.payload, packet.payload, packet.length)
    feed.store_head += _size(kept)
    feed.held += 1
    return True
