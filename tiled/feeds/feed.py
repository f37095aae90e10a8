"""`feed`: the messages of several lines, in order and each once."""

import math
import time
from collections.abc import Iterable
from functools import partial
from typing import Any, Final

import numpy as np

from tiled.errors import BadCapture, ConfigError, EndOfCapture
from tiled.feeds import layout as k
from tiled.feeds.layout import Arrival, Line, Protocol
from tiled.feeds.layout import Feed as State
from tiled.feeds.library import library
from tiled.feeds.messages import MESSAGE, Messages
from tiled.formats.fields import field_of, whole_number
from tiled.formats.sequenced import Rtp, Sequenced
from tiled.jit.layout import address_of
from tiled.port import Batch, Channel, deadline_after, place_of, port_of, sleep_on, stale_batch
from tiled.port.inputs import refill
from tiled.shm.mapping import Mapping

BATCH: Final = 4096  # packets from each line
MESSAGES: Final = 1 << 14  # after which a receive takes no further packet
KEPT_GAPS: Final = 1 << 16
LEAST_MEMORY: Final = 1 << 19
LONGEST_HOLD: Final = 86400


def _protocol(given: Sequenced) -> Protocol:
    made = Protocol(header=given.header, reorder=given.reorder, is_rtp=isinstance(given, Rtp))
    for name in "sequence", "count", "length":
        setattr(made, name, field_of(getattr(given, name), given.order))
    if given.session:
        offset, width = given.session
        made.session_high = field_of((offset, min(width, 8)), "big")
        made.session_low = field_of((offset + 8, width - 8) if width > 8 else None, "big")
    made.length_covers = sum(given.length or ()) * given.length_includes_itself
    made.end_count = -1 if given.end_count is None else given.end_count
    made.first = -1 if given.first is None else given.first
    made.numbers_messages = given.numbers == "messages"
    return made


class Feed:
    """One thread uses it at a time, and nothing else receives from its channels."""

    def __init__(self, channels: list[Channel], given: Sequenced, hold: float, memory: int) -> None:
        self.gaps: list[tuple[int, int]] = []
        self._channels, self._ports = channels, [*map(port_of, channels)]
        self._arbitrate = library().holding_lock("arbitrate")
        self._lines = (Line * len(channels))()
        self._inputs = [line.input for line in self._lines]
        self._batches: list[Batch | None] = [None] * len(channels)
        self._endings: dict[int, Exception] = {}  # of the lines that are captures
        self._messages = np.empty(MESSAGES + 2 * k.LONGEST_PACKET, MESSAGE)
        overrun = 2 * (Arrival.SIZE + k.LONGEST_PACKET)
        self._store = Mapping(memory + overrun), Mapping(8 * memory // k.HELD_ALIGN)
        self._state = state = State(protocol=_protocol(given), limit=MESSAGES, store_size=memory)
        state.lines, state.line_count = address_of(self._lines), len(channels)
        state.store, state.heap = (each.address for each in self._store)
        state.messages, state.hold = self._messages.ctypes.data, int(hold * 1e9)
        self._address = address_of(state)
        self._generation = self._gap_count = self._missing = 0
        self._waiting_for, self._waiting_since = -1, 0.0

    def _check(self, generation: int, batches: list[Batch | None]) -> None:
        if generation != self._generation:
            raise stale_batch()
        for batch in filter(None, batches):
            place_of(batch)

    def _read_lines(self) -> bool:
        """Those that are used up. Returns whether any line has packets."""
        has_packets = False
        for index, given in enumerate(self._inputs):
            if given.packet < given.end:
                place_of(self._batches[index])  # type: ignore[arg-type]  # raises if it is stale
            elif index not in self._endings:
                try:
                    self._batches[index] = batch = self._channels[index].recv_batch(BATCH, 0)
                except (EndOfCapture, BadCapture) as error:
                    self._endings[index], self._batches[index], given.has_more = error, None, 0
                    self._state.has_ended = len(self._endings) == len(self._inputs)
                    continue
                refill(given, batch, has_more=len(batch) == BATCH or self._ports[index].is_offline)
            has_packets |= given.packet < given.end
        return has_packets

    def _note_gaps(self) -> None:
        found = self._state.gaps[: 2 * self._state.gap_count]  # type: ignore[index]
        self.gaps += zip(found[::2], found[1::2], strict=True)  # type: ignore[index]
        del self.gaps[:-KEPT_GAPS]
        self._gap_count += self._state.gap_count
        self._missing += sum(found[1::2])  # type: ignore[index]

    def _let_time_pass(self, now: float) -> float:
        """The lines were empty after `now`, so no packet tells the time. Returns when to look."""
        state = self._state
        if not state.held:
            return math.inf
        since = Arrival.at(state.store + state.oldest % state.store_size).since
        if self._waiting_for != state.now:
            self._waiting_for, self._waiting_since = state.now, time.monotonic()
        due = self._waiting_since + (since + state.hold - state.now) / 1e9
        if now >= due or state.has_ended:
            state.now = state.looked = max(state.now, since + state.hold)
            return now
        return due

    def recv_messages(self, timeout: float | None = None) -> Messages:
        """As soon as there is a message or a new gap. On time-out there may be neither."""
        state, deadline, since = self._state, deadline_after(timeout), time.monotonic()
        self._generation += 1
        in_time = True
        while True:
            now = time.monotonic()
            has_packets = self._read_lines()
            wake = now if has_packets else self._let_time_pass(now)
            count = self._arbitrate(self._address)
            if state.gap_count:
                self._note_gaps()
            if count or state.gap_count:
                break
            if state.has_ended and not state.held:
                self._raise_ending()
            if now >= deadline and not in_time:
                break
            in_time = now < deadline  # one more turn, for what a first one held back
            if wake > now and in_time and not state.has_ended:
                live = [port for port in self._ports if not port.is_offline]
                sleep_on(live, min(wake, deadline), since)
        check = partial(self._check, self._generation, self._batches)
        return Messages(self._messages[:count], max(state.run - 1, 0), self._ports[0].calls, check)

    def _raise_ending(self) -> None:
        worst = max(self._endings.values(), key=lambda each: isinstance(each, BadCapture))
        raise type(worst)(*worst.args)

    def stats(self) -> dict[str, Any]:
        """`lines` counts each one's packets by what became of them."""
        return {
            "lines": [dict(zip(k.COUNTS, line.counts, strict=True)) for line in self._lines],
            "resets": max(self._state.run - 1, 0),
            "gaps": self._gap_count,
            "missing": self._missing,
            "overflows": self._state.overflows,
        }


def feed(
    channels: Channel | Iterable[Channel],
    format: Sequenced,
    hold: float = 0.002,
    *,
    memory: int = 16 << 20,
) -> Feed:
    """Arbitrate between lines that carry the same messages, each on a channel of its own.

    What comes early waits `hold` seconds, in `memory` bytes, for a line to bring what is missing.
    """
    lines = [channels] if isinstance(channels, Channel) else list(channels)
    for line in lines:
        port_of(line).check_can_receive()
    if not lines or len(set(lines)) < len(lines):
        raise ConfigError("give at least one channel, and each only once.")
    if not isinstance(format, Sequenced):
        raise TypeError(f"give a format such as tiled.formats.MOLDUDP64, not {format!r:.60}")
    if not 0 <= hold <= LONGEST_HOLD:
        raise ConfigError(f"hold must be from 0 to {LONGEST_HOLD} seconds, not {hold}.")
    memory = whole_number("memory", memory, LEAST_MEMORY, 1 << 40) & -k.HELD_ALIGN
    return Feed(lines, format, hold, memory)
