"""Sets up the memory that a feed's compiled code works in."""

from collections.abc import Mapping as Table
from itertools import chain
from typing import Final

import numpy as np

from tiled.feeds import layout as k
from tiled.feeds import rules
from tiled.feeds.layout import Island, Line, Packet, Protocol, SessionField, Start, Stream, Track
from tiled.feeds.messages import MESSAGE
from tiled.formats.fields import bits_of, end_of, field_of
from tiled.formats.sequenced import HEARTBEAT_NUMBERS, Mach, Rtp, Sequenced
from tiled.jit.layout import address_of
from tiled.shm.mapping import Mapping

MESSAGES: Final = 1 << 14  # after which a receive takes no further packet


def _protocol(given: Sequenced) -> Protocol:
    made = Protocol(header=given.header, shortest=given.header, reorder=given.reorder)
    for name in "sequence", "count", "length", "stream", "kind", "clock":
        setattr(made, name, field_of(getattr(given, name), given.order))
    if given.session:
        offset, width = given.session[:2]
        ones = (1 << bits_of(given.session)) - 1 << getattr(given.session, "shift", 0)
        mask = int.from_bytes(ones.to_bytes(width, given.order), "little")
        made.session_high = SessionField(offset, mask % (1 << 64))
        made.session_low = SessionField(offset + 8 * (width > 8), mask >> 64)
    made.lap = given.period if given.period <= 1 << 32 else 0
    made.is_usual = given.length is not None and (*given.length,) == (0, 2)
    made.framing = {Rtp: k.RTP, Mach: k.MACH}.get(type(given), k.GENERIC)
    made.length_covers = end_of("length", given.length) * given.length_includes_itself
    made.end_count = -1 if given.end_count is None else given.end_count
    made.first = -1 if given.first is None else given.first
    made.numbers_messages = given.numbers == "messages"
    made.heartbeat_number = HEARTBEAT_NUMBERS.index(given.heartbeat_number)
    made.has_unnumbered, made.unnumbered = given.unnumbered is not None, given.unnumbered or 0
    for index, kind in enumerate([*given.heartbeats, *given.retransmissions]):
        made.kinds[index], made.kind_count = kind, index + 1
    made.heartbeat_kinds = len(given.heartbeats)
    if given.heartbeats:
        fields = given.sequence, given.session, given.stream, given.kind, given.clock
        made.shortest = max(end_of("a field", each, 16) for each in fields)
    extras = made.framing, given.stream, given.kind, given.clock, made.has_unnumbered
    made.is_simple = not any(extras)
    return made


class State:
    """A `layout.Feed`, and all that it points to. Memory costs nothing until it is used."""

    def __init__(
        self, given: Sequenced, lines: int, hold: float, memory: int, streams: int
    ) -> None:
        self.feed = feed = k.Feed(protocol=_protocol(given), limit=MESSAGES, store_size=memory)
        self.lines = (Line * (lines + 1))()
        self.messages = np.empty(MESSAGES + 2 * k.LONGEST_PACKET, MESSAGE)
        feed.lines, feed.line_count = address_of(self.lines), lines
        feed.messages, feed.due, feed.start = self.messages.ctypes.data, k.NEVER, -1
        feed.hold = int(hold * 1e9)
        feed.quiet, feed.brief = max(rules.QUIET_NS, 2 * feed.hold), max(rules.BRIEF_NS, feed.hold)
        feed.stream_size = Stream.SIZE + (lines + 1) * Track.SIZE
        feed.stream_limit = streams if given.stream else 1
        sizes = {
            "store": memory + 2 * (Packet.SIZE + k.LONGEST_PACKET),
            "islands": (memory // Packet.SIZE + 1) * Island.SIZE,
            "streams": feed.stream_limit * feed.stream_size,
            "recent": 16 * k.RECENT,
        }
        self._mappings = [Mapping(size) for size in sizes.values()]
        for name, mapping in zip(sizes, self._mappings, strict=True):
            setattr(feed, name, mapping.address)
        tables = (feed.packet_rules, rules.PACKET_RULES), (feed.doubt_rules, rules.DOUBT_RULES)
        for words, table in tables:
            for index, word in enumerate(chain(*table)):
                words[index] = word

    def start_at(self, start: int | Table[int, int]) -> None:
        if isinstance(start, int):
            self.feed.start = start
            return
        self._starts = (Start * len(start))(*(Start(key, start[key]) for key in start))
        self.feed.starts, self.feed.start_count = address_of(self._starts), len(start)

    def streams(self) -> list[Stream]:
        feed = self.feed
        return [Stream.at(feed.streams + n * feed.stream_size) for n in range(feed.stream_count)]
