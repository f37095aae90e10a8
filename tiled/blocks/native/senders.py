"""Keeps track of senders, so that a stop heap ends only the sender that it came from."""

from typing import Final

from tiled.blocks.layout import SENDERS, Assembly, Placement, Sender, Source
from tiled.blocks.native.claims import is_pause
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of

PROBES: Final = 32
STRAGGLERS: Final = 64  # packets that may come after their sender's stop, and not undo it


@routine
def find_sender(assembly: Assembly, key: int) -> int:
    """The index of its record. In a crowded table it takes that of the longest silent."""
    idlest = key >> 1 & (SENDERS - 1)
    for probe in range(PROBES):
        index = ((key >> 1) + probe) & (SENDERS - 1)
        sender = assembly.senders[index]
        if sender.key == key:
            return index
        if not sender.key or sender.heard < assembly.senders[idlest].heard:
            idlest = index
        if not sender.key:
            break
    sender = assembly.senders[idlest]
    raw.fill(address_of(sender), 0, Sender.SIZE)
    sender.key = key
    return idlest


@inline
def note_data(assembly: Assembly, source: Source, packet: Placement) -> None:
    if raw.unlikely(source.sender_key != packet.sender):
        source.sender, source.sender_key = find_sender(assembly, packet.sender), packet.sender
    sender = assembly.senders[source.sender]
    sender.heard = packet.timestamp
    if raw.unlikely(sender.stops >= max(sender.sources, 1)):
        sender.since_stop += 1
        if sender.since_stop > STRAGGLERS or is_pause(packet.timestamp, sender.stopped_at):
            sender.stops = 0


@inline
def _count_sources(assembly: Assembly) -> None:
    for index in range(SENDERS):
        assembly.senders[index].sources = 0
    for index in range(assembly.sources):
        source = Source.at(assembly.source_states, index)
        assembly.senders[source.sender].sources += source.sender_key != 0


@routine
def note_stop(assembly: Assembly, packet: Placement) -> None:
    """A sender has stopped once it has sent a stop for each source that it carries."""
    sender = assembly.senders[find_sender(assembly, packet.sender)]
    _count_sources(assembly)
    sender.stops = min(sender.stops + 1, max(sender.sources, 1))
    sender.stopped_at, sender.since_stop = packet.timestamp, 0
    assembly.stop_count += 1
    if not assembly.stops_by_sender:
        assembly.has_stopped = assembly.stop_count == assembly.stops
        return
    total = 0
    for index in range(SENDERS):
        other = assembly.senders[index]
        is_sending = other.heard != 0 and not is_pause(packet.timestamp, other.heard)
        if other.stops < max(other.sources, is_sending):
            return
        total += other.stops
    assembly.has_stopped = total >= assembly.sources


@routine
def note_quiet(assembly: Assembly) -> None:
    """In quiet it is enough that the sender of every source has sent one stop."""
    for index in range(assembly.sources):
        source = Source.at(assembly.source_states, index)
        if not source.sender_key or not assembly.senders[source.sender].stops:
            return
    assembly.has_stopped |= assembly.stops_by_sender
