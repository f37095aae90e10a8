"""Asks for a feed's pending gaps, and gives them up when no answer comes.

This runs on the wall clock, and not on the packets' time: a server takes as long for a backlog
as for a live line.
"""

import math
import select
import socket
import struct
import time
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from tiled.errors import BadAddress
from tiled.feeds.layout import Hole, Island
from tiled.formats.requests import MoldRequests
from tiled.port import Buffer

Recover = Callable[..., Iterable[Buffer] | None]

AT_ONCE: Final = 64  # gaps of one stream that are asked for at a time
POLL_SECONDS: Final = 0.001  # how soon the lines and other threads' fills are noticed
_MOST_ANSWERS: Final = 256  # that one turn reads, so that a flood cannot keep the lines waiting
_BURST_SECONDS: Final = 0.01  # of the rate, which may be sent at once


@dataclass
class _Request:
    first: int  # of what was missing when it was last looked at
    end: int
    deadline: float = 0.0
    tries: int = 0


class Recovery:
    """Calls the user's function once for each gap, and waits `patience` after each progress."""

    tries = 1
    asks_for_the_rest = False

    def __init__(self, recover: Recover | None, patience: float, has_streams: bool) -> None:
        self._recover, self._patience, self._has_streams = recover, patience, has_streams
        self._requests: dict[tuple[int, int, int], _Request] = {}
        self.request_count = 0

    def _may_ask(self) -> bool:
        return True

    def _ask(self, hole: Hole, fill: Callable[[Buffer], None]) -> None:
        if self._recover:
            self.request_count += 1
            named = {"stream": hole.stream % (1 << 64)} if self._has_streams else {}
            answer = self._recover(hole.first, hole.count, **named) or ()
            for packet in [answer] if isinstance(answer, bytes | bytearray) else answer:
                fill(packet)

    def answers(self) -> Iterator[bytes]:
        """The packets that have come for earlier requests."""
        return iter(())

    def wait(self, seconds: float) -> None:
        time.sleep(seconds)

    def close(self) -> None:
        """Free what requests need."""

    def _request_for(self, hole: Hole) -> _Request:
        """A part of a gap that was asked for is not a new gap."""
        end = hole.first + hole.count
        if known := self._requests.get((hole.stream, hole.run, end)):
            return known
        for (stream, run, _), wider in self._requests.items():
            if (stream, run) == (hole.stream, hole.run) and wider.first < end <= wider.end:
                return _Request(wider.first, end, wider.deadline, wider.tries)
        return _Request(hole.first, end)

    def pursue(self, holes: list[Hole], fill: Callable[[Buffer], None]) -> bool:
        """Ask for the gaps that are due. Returns whether any was given up."""
        due = [(hole, self._request_for(hole)) for hole in holes if hole.is_due]
        self._requests = {(hole.stream, hole.run, each.end): each for hole, each in due}
        has_given_up, now = False, time.monotonic()
        for hole, request in due:
            if hole.first != request.first:
                request.first, request.deadline = hole.first, now + self._patience
                if self.asks_for_the_rest:
                    request.tries, request.deadline = 0, now
            if hole.can_be_asked and now < request.deadline:
                continue
            if not hole.can_be_asked or request.tries == self.tries:
                Island.at(hole.island).is_given_up = has_given_up = True
            elif self._may_ask():
                request.tries += 1
                try:
                    self._ask(hole, fill)
                finally:
                    request.deadline = time.monotonic() + self._patience
        return has_given_up


class MoldRecovery(Recovery):
    """MoldUDP64's re-requests. A server answers each with one packet, of as many as fit."""

    asks_for_the_rest = True

    def __init__(self, settings: MoldRequests) -> None:
        super().__init__(None, settings.timeout, has_streams=False)
        self.tries, self._interval, self._next_slot = settings.tries, 1 / settings.rate, -math.inf
        try:
            family, *_, address = socket.getaddrinfo(*settings.server, type=socket.SOCK_DGRAM)[0]
            self._socket = socket.socket(family, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
            self._close = weakref.finalize(self, self._socket.close)
            self._socket.connect(address)  # so that nobody else's packets are taken for answers
        except OSError as error:
            raise BadAddress(
                f"cannot reach the re-request server {settings.server!r}: {error.strerror}. "
                "Check its address, and the route to it."
            ) from error
        self._poll = select.poll()
        self._poll.register(self._socket, select.POLLIN)

    def _may_ask(self) -> bool:
        now = time.monotonic()
        if now < self._next_slot:
            return False
        self._next_slot = max(self._next_slot, now - _BURST_SECONDS) + self._interval
        return True

    def _ask(self, hole: Hole, fill: Callable[[Buffer], None]) -> None:
        self.request_count += 1
        session = struct.pack("<qH", hole.session_high, hole.session_low)  # as it lay in memory
        with suppress(OSError):  # as if it were lost on the way
            self._socket.send(session + struct.pack(">qH", hole.first, min(hole.count, 0xFFFE)))

    def answers(self) -> Iterator[bytes]:
        for _ in range(_MOST_ANSWERS):
            try:
                yield self._socket.recv(0xFFFF)
            except OSError:  # nothing waits, or an ICMP error came for an earlier request
                return

    def wait(self, seconds: float) -> None:
        self._poll.poll(1000 * seconds)

    def close(self) -> None:
        self._close()
