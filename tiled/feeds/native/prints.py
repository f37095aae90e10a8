"""Hashes of messages. The same number with other bytes is a restart, and no retransmission."""

from typing import Final

from tiled.feeds.layout import RECENT, Arrival, Feed, Message, Prints
from tiled.feeds.native.streams import line_index
from tiled.feeds.rules import COPY, DIFFERS, PRINTS
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine

_MIX: Final = 0x2545F4914F6CDD1D
_LOW: Final = 0xFFFFFFFF


@inline
def next_message(feed: Feed) -> int:
    """Where the next messages go. An arrival's lie there while the rules look at it."""
    return feed.messages + feed.message_count * Message.SIZE


@routine
def _hash(start: int, length: int, seed: int) -> int:
    value = (seed + length + 1) * _MIX
    for offset in range(0, length, 8):
        word = raw.load64(start + offset) << 8 * max(offset + 8 - length, 0)
        value = (value ^ word) * _MIX
        value = (value ^ raw.shift_right(value, 32)) * _MIX
    return value


@inline
def _print_of(feed: Feed, arrival: Arrival, index: int) -> int:
    """The upper half is of the messages under one number, and the lower of a packet's header."""
    messages = next_message(feed)
    if feed.protocol.numbers_messages:
        message = Message.at(messages, index)
        return _hash(message.offset, message.length, 0) & ~_LOW | 1
    value = 0
    for each in range(arrival.messages):
        value = _hash(Message.at(messages, each).offset, Message.at(messages, each).length, value)
    header = _hash(arrival.packet.payload, feed.protocol.header, 0)
    return value & ~_LOW | raw.shift_right(header, 32) | 1


@inline
def _numbers(arrival: Arrival) -> int:
    return arrival.packet.count if arrival.messages else 0


@routine
def remember(feed: Feed, prints: Prints, arrival: Arrival, sequence: int) -> None:
    for index in range(_numbers(arrival)):
        slot = sequence + index - prints.base
        if raw.below(slot, PRINTS) and not prints.hashes[slot]:
            prints.hashes[slot] = _print_of(feed, arrival, index)


@routine
def compare(feed: Feed, prints: Prints, arrival: Arrival, sequence: int) -> int:
    """COPY, DIFFERS, or 0 if the run had no such number, or only the headers differ."""
    found = 0
    for index in range(_numbers(arrival)):
        slot = sequence + index - prints.base
        if raw.below(slot, PRINTS) and prints.hashes[slot]:
            difference = prints.hashes[slot] ^ _print_of(feed, arrival, index)
            if difference & ~_LOW:
                return DIFFERS
            found |= 0 if difference else COPY
    return found


@routine
def is_on_another_line(feed: Feed, arrival: Arrival) -> bool:
    """Whether another line has just brought the same bytes. For a packet with no number."""
    packet = arrival.packet
    value = _hash(packet.payload, packet.length, 0)
    slot = feed.recent + 16 * (raw.shift_right(value, 32) % RECENT)
    mine = value & ~0xFFFF | line_index(packet)
    is_recent = feed.now - raw.load64(slot + 8) <= feed.quiet
    if is_recent and 0 < raw.load64(slot) ^ mine <= 0xFFFF:
        return True
    raw.store64(slot, mine)
    raw.store64(slot + 8, feed.now)
    return False
