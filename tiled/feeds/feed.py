"""`feed`: the messages of several lines, in order and each once."""

import math
import time
from collections import deque
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Final, Self

import numpy as np

from tiled.abi.session import Packet
from tiled.errors import BadCapture, ConfigError, EndOfCapture
from tiled.feeds import layout as k
from tiled.feeds.library import library
from tiled.feeds.messages import Messages
from tiled.feeds.recovery import AT_ONCE, POLL_SECONDS, MoldRecovery, Recover, Recovery
from tiled.feeds.state import State
from tiled.formats.fields import LONGEST, whole_number
from tiled.formats.requests import MoldRequests
from tiled.formats.sequenced import MOLDUDP64, Sequenced
from tiled.jit.layout import address_of
from tiled.port import (
    Batch,
    Buffer,
    Channel,
    Port,
    deadline_after,
    place_of,
    port_of,
    sleep_on,
    stale_batch,
)
from tiled.port.inputs import refill

BATCH: Final = 4096  # packets from each line
KEPT_GAPS: Final = 1 << 16
LEAST_MEMORY: Final = 1 << 19
LONGEST_HOLD: Final = 86400
PATIENCE: Final = 1.0


class Gap(tuple[int, int]):
    """`(first, count)` of missing numbers. `stream` and `run` say where they are missing."""

    stream: int
    run: int

    @classmethod
    def of(cls, found: k.Gap | k.Hole) -> Self:
        gap = cls((found.first, found.count))
        gap.stream, gap.run = found.stream % (1 << 64), found.run
        return gap


class Feed:
    """One thread uses it at a time, but any may `fill`. Nothing else receives from its channels."""

    def __init__(self, channels: list[Channel], state: State, recovery: Recovery | None) -> None:
        self.gaps: list[Gap] = []
        self._channels, self._ports = channels, [*map(port_of, channels)]
        self._memory, self._state, self._recovery = state, state.feed, recovery
        self._address = address_of(state.feed)
        self._arbitrate = library().holding_lock("arbitrate")
        self._list_holes = library().holding_lock("list_holes")
        *self._inputs, self._fill_input = (line.input for line in state.lines)
        self._batches: list[Batch | None] = [None] * len(channels)
        self._endings: dict[int, Exception] = {}  # of the lines that are captures
        self._empty_pipes: list[Port] = []
        self._fills: deque[tuple[int, bytes]] = deque()
        self._fill_memory: object = None
        self._generation = self._gap_count = self._missing = 0
        self._idle_at, self._idle_since = -1, 0.0  # the packets' time, and the clock's then
        self._has_put_off = False
        state.feed.recovers = recovery is not None
        state.feed.can_stall = recovery is not None and all(each.is_offline for each in self._ports)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the socket of `MoldRequests`. The channels stay open."""
        if self._recovery:
            self._recovery.close()

    def _check(self, generation: int, batches: list[Batch | None]) -> None:
        if generation != self._generation:
            raise stale_batch()
        for batch in filter(None, batches):
            place_of(batch)

    def _read_lines(self) -> bool:
        """Refill the lines that are used up. Returns whether any line has packets."""
        has_packets, self._empty_pipes = False, []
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
                port = self._ports[index]
                refill(given, batch, has_more=len(batch) == BATCH or port.is_offline)
                if port.is_offline and not batch:
                    self._empty_pipes.append(port)
            has_packets |= given.packet < given.end
        return has_packets

    def fill(self, packet: Buffer) -> None:
        """Offer a whole packet of the feed's format. What it has of a pending gap is delivered."""
        if (size := memoryview(packet).nbytes) > LONGEST:
            raise ValueError(
                f"a packet has at most {LONGEST} bytes, not {size}. Fill one at a time."
            )
        self._fills.append((time.time_ns(), bytes(packet)))

    def _has_fills(self) -> bool:
        return bool(self._fills) or self._fill_input.packet < self._fill_input.end

    def _read_fills(self) -> None:
        """Lay the waiting fills out as a batch of the line after the last."""
        given = self._fill_input
        if given.packet < given.end:
            return
        count = min(len(self._fills), BATCH)
        times, payloads = zip(*(self._fills.popleft() for _ in range(count)), strict=True)
        packets = np.zeros(count, np.dtype(Packet))
        packets["timestamp"], packets["length"] = times, [*map(len, payloads)]
        packets["offset"][1:] = np.cumsum(packets["length"][:-1])
        content = np.frombuffer(b"".join([*payloads, bytes(8)]), np.uint8)  # fields read ahead
        self._fill_memory = packets, content
        given.packet, given.origin = packets.ctypes.data, content.ctypes.data
        given.end = given.packet + packets.nbytes

    def _holes(self, limit: int) -> list[k.Hole]:
        state = self._state
        room = min(state.island_count, limit * state.stream_count)
        holes = (k.Hole * (1 << room.bit_length()))()  # ctypes keeps a type for each length
        found: list[k.Hole] = holes[: self._list_holes(self._address, address_of(holes), limit)]
        return found

    @property
    def pending(self) -> list[Gap]:
        """The gaps that later messages are waiting for now."""
        return [*map(Gap.of, self._holes(self._state.island_count))]

    def _recover(self, recovery: Recovery) -> None:
        for answer in recovery.answers():
            self.fill(answer)
        # Fills count before a deadline does, but a flood of useless ones must not put it off.
        self._has_put_off = self._has_fills() and not self._has_put_off
        if not self._has_put_off and recovery.pursue(self._holes(AT_ONCE), self.fill):
            self._state.due = self._state.now

    def _note_gaps(self) -> None:
        found = [Gap.of(self._state.gaps[index]) for index in range(self._state.gap_count)]
        self.gaps += found
        del self.gaps[:-KEPT_GAPS]
        self._gap_count += len(found)
        self._missing += sum(count for _, count in found)

    def _due_by_the_clock(self) -> float:
        """When the next wait ends, if no packet comes to tell the time."""
        state = self._state
        if state.due == k.NEVER:
            return math.inf
        if self._idle_at != state.now:
            self._idle_at, self._idle_since = state.now, time.monotonic()
        return self._idle_since + (state.due - state.now) / 1e9

    def _let_time_pass(self, now: float) -> None:
        """The lines were empty after `now`."""
        if now >= (due := self._due_by_the_clock()):
            state = self._state
            self._idle_at = state.now = state.looked = max(state.now, state.due)
            self._idle_since = max(self._idle_since, due)

    def _sleep(self, deadline: float, since: float) -> None:
        state = self._state
        if self._recovery and state.held and self._holes(1):
            wake = min(self._due_by_the_clock(), deadline)
            self._recovery.wait(max(0.0, min(POLL_SECONDS, wake - time.monotonic())))
        elif not state.has_ended and not state.is_stalled:
            live = [port for port in self._ports if not port.is_offline]
            sleep_on(live, min(self._due_by_the_clock(), deadline), since)

    def _go_on(self) -> int:
        """Add the next batch of a line that none of the messages so far lie in."""
        is_read = False
        with suppress(Exception):  # the next receive raises it, and these messages are not lost
            self._read_lines()
            is_read = not self._empty_pipes
        if is_read:
            self._arbitrate(self._address)
        self._state.goes_on = 0
        return self._state.message_count

    def recv_messages(self, timeout: float | None = None) -> Messages:
        """As soon as there is a message or a new gap. On time-out there may be neither."""
        state, deadline, since = self._state, deadline_after(timeout), time.monotonic()
        self._generation += 1
        in_time = True
        while True:
            now = time.monotonic()
            has_packets, count = self._read_lines(), 0
            if self._empty_pipes:  # a capture's time is its own, so the others wait for it
                if sleep_on(self._empty_pipes, deadline, since):
                    continue
                break
            if self._recovery and state.held:
                self._recover(self._recovery)
            if self._fills:
                self._read_fills()
            if not has_packets:
                self._let_time_pass(now)
            count = self._arbitrate(self._address)
            if state.goes_on:
                count = self._go_on()
            if state.gap_count:
                self._note_gaps()
            if count or state.gap_count:
                break
            if state.has_ended and not state.held and not self._has_fills():
                self._raise_ending()
            if now >= deadline and not in_time:
                break
            in_time = now < deadline  # one more turn, for what a first one held back
            if in_time and (not has_packets or state.is_stalled) and not self._has_fills():
                self._sleep(deadline, since)
        check = partial(self._check, self._generation, self._batches)
        rows, streams = self._memory.messages[:count], self._memory.streams
        return Messages(rows, state.resets, self._ports[0].calls, check, streams)

    def _raise_ending(self) -> None:
        worst = max(self._endings.values(), key=lambda each: isinstance(each, BadCapture))
        raise type(worst)(*worst.args)

    def stats(self) -> dict[str, Any]:
        """`lines` counts each one's packets by what became of them, and `fills` the recovered."""
        state = self._state
        *lines, fills = (dict(zip(k.COUNTS, e.counts, strict=True)) for e in self._memory.lines)
        return {
            "lines": lines,
            "fills": fills,
            "requests": self._recovery.request_count if self._recovery else 0,
            "resets": state.resets,
            "gaps": self._gap_count,
            "missing": self._missing,
            "overflows": state.overflows,
            "held": state.held,
            "streams": state.stream_count,
            "refused": state.refused,
            "unnumbered": state.unnumbered,
        }


def _seconds(name: str, value: float) -> float:
    if not 0 <= value <= LONGEST_HOLD:
        raise ConfigError(f"{name} must be from 0 to {LONGEST_HOLD} seconds, not {value}.")
    return value


def _recovery(
    given: Sequenced, recover: MoldRequests | Recover | None, patience: float | None
) -> Recovery | None:
    if isinstance(recover, MoldRequests):
        if (given.session, given.sequence) != (MOLDUDP64.session, MOLDUDP64.sequence):
            raise ConfigError("MoldRequests is for MOLDUDP64. Give a function f(first, count).")
        if patience is not None:
            raise ConfigError("MoldRequests has its own timeout and tries. Leave patience out.")
        return MoldRecovery(recover)
    if recover is not None and not callable(recover):
        raise TypeError(f"recover must be MoldRequests or f(first, count), not {recover!r:.60}")
    if recover is None and patience is None:
        return None
    patience = _seconds("patience", PATIENCE if patience is None else patience)
    return Recovery(recover, patience, given.stream is not None)


def feed(
    channels: Channel | Iterable[Channel],
    format: Sequenced,
    hold: float = 0.002,
    *,
    memory: int = 16 << 20,
    recover: MoldRequests | Recover | None = None,
    patience: float | None = None,
    start: int | Mapping[int, int] | None = None,
    streams: int = 256,
) -> Feed:
    """Arbitrate between lines that carry the same messages, each on a channel of its own.

    What comes early waits `hold` seconds, in `memory` bytes, for a line to bring what is missing.
    Then `recover` is asked, and the wait goes on for `patience` seconds after each fill. `start`
    is the first number that is wanted, or one for each stream. At most `streams` are followed.
    """
    lines = [channels] if isinstance(channels, Channel) else list(channels)
    for line in lines:
        port_of(line).check_can_receive()
    if not lines or len(set(lines)) < len(lines):
        raise ConfigError("give at least one channel, and each only once.")
    if not isinstance(format, Sequenced):
        raise TypeError(f"give a format such as tiled.formats.MOLDUDP64, not {format!r:.60}")
    memory = whole_number("memory", memory, LEAST_MEMORY, 1 << 40) & -k.HELD_ALIGN
    streams = whole_number("streams", streams, 1, 1 << 16)
    state = State(format, len(lines), _seconds("hold", hold), memory, streams)
    if isinstance(start, Mapping):
        if not format.stream:
            raise ConfigError("this format has one stream, so start must be one number.")
        state.start_at({key: whole_number("start", start[key], 0) for key in start})
    elif start is not None:
        state.start_at(whole_number("start", start, 0))
    return Feed(lines, state, _recovery(format, recover, patience))
