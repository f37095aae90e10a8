"""What `Channel`, asyncio, numba and the libraries all stand on: take, put, flush and wait.

Only `wait_for_packets`, `wait_for_room`, `flush` and `close` block. The compiled half is
`tiled.port.native`.
"""

import logging
import math
import threading
import time
from collections import Counter
from contextlib import suppress
from typing import Final, NoReturn

from tiled.abi.session import ANY_COUNT
from tiled.client.address import Headers
from tiled.client.batch import Batch
from tiled.client.connection import Connection
from tiled.client.readiness import Readiness
from tiled.client.request import RETRY_SECONDS
from tiled.client.sending import too_large
from tiled.client.watcher import start_watcher
from tiled.errors import AccessDenied, DaemonGone, TiledError
from tiled.jit.layout import address_of

log = logging.getLogger("tiled")

SHORTEST_POLL, LONGEST_POLL = 20e-6, 0.005  # seconds between looks for what no tile tells us of
STALLED_SECONDS: Final = 10.0


def _poll_interval(since: float) -> float:
    """The longer nothing has happened, the longer the pause."""
    return min(SHORTEST_POLL + (time.monotonic() - since) / 8, LONGEST_POLL)


def _pause(since: float, deadline: float) -> None:
    time.sleep(max(0.0, min(_poll_interval(since), deadline - time.monotonic())))


class Port:
    is_offline = False

    def __init__(self, connection: Connection) -> None:
        self.connection, self.calls, self.session = connection, connection.calls, connection.session
        self.address = address_of(self.session)
        self.threads = threading.local()  # for each one's compiled code
        self.reply = connection.reply  # of the attachment that `headers` was made for
        self.headers = Headers(self.reply.ports, self.reply.address)
        self._unsent, self._unsent_since = 0, 0.0

    @property
    def memory(self) -> object:
        """The rings stay mapped for as long as this is held."""
        return self.connection.view, self.connection.backlog

    @property
    def is_duplex(self) -> bool:
        return self.connection.receives and self.connection.sends

    @property
    def is_closed(self) -> bool:
        return self.connection.ended

    @property
    def lost(self) -> int:
        return self.connection.lost

    @property
    def overwritten(self) -> int:
        """Those of the channel's lost packets that an observer was too slow to copy."""
        return self.session.overwritten

    @property
    def send_drops(self) -> Counter[str]:
        return self.connection.counts.send_drops

    @property
    def arrived(self) -> int:
        """The packets that its rings have taken or dropped since they were made."""
        view = self.connection.view
        return view.arrived() if view else 0

    def unread(self) -> int:
        """How many packets wait in the rings."""
        views = self.connection.view, self.connection.backlog
        return sum(view.unread() for view in views if view)

    def watchable(self) -> Readiness:
        return self.connection.make_readiness(start_watcher)

    def check_open(self) -> None:
        self.connection.check_open()

    def check_can_receive(self) -> None:
        if not self.connection.receives:
            raise AccessDenied("this channel was attached with send_only=True, and cannot receive.")

    def check_can_send(self) -> None:
        if not self.connection.sends:
            raise AccessDenied("an observer cannot send. Attach without observe=True.")

    def discard_unread(self) -> None:
        """Drop the packets that wait now, and count them as lost."""
        left = self.unread()
        while left > 0 and (count := len(self.take(left))):
            left, self.session.overwritten = left - count, self.session.overwritten + count

    def take(self, limit: int) -> Batch:
        """Release the last batch, and take what waits now."""
        packets, frames, generation = self.calls.next_batch(limit)
        return Batch(packets, frames, generation, self.calls)

    def after_compiled_use(self) -> None:
        """For a library whose compiled code has taken packets or sent datagrams."""
        if self.session.flag >= 0:
            self.calls.update_readiness()
        if self.session.doorbell_failed:
            self.after_sending()

    def is_ready(self, minimum: int = 1) -> bool:
        """Whether that many packets wait. In an outage any do, since the channel may end."""
        return bool(self.calls.has_unread(1 if self.connection.is_down else minimum))

    @property
    def interrupts(self) -> int:
        """How often `interrupt_waits` has been called."""
        return self.session.interrupts

    @property
    def has_sleepers(self) -> bool:
        return self.session.sleepers > 0

    def interrupt_waits(self) -> None:
        """End every thread's `wait_for_packets`."""
        self.calls.wake_sleepers()

    def wait_for_packets(
        self, deadline: float, since: float, minimum: int = 1, interrupts: int = ANY_COUNT
    ) -> bool:
        """Wait a while, having found too few since `since`. False once the deadline has passed.

        It does not sleep if `self.interrupts` has grown beyond the one that is given.
        """
        left = deadline - time.monotonic()
        if self.calls.sleep(minimum, int(min(max(left, 0.0), 1e6) * 1e9), interrupts):
            return True
        connection = self.connection
        connection.check_open()
        self.check_can_receive()
        if connection.notice_outage():
            if self.is_ready() or connection.try_to_return():
                return True
            time.sleep(max(0.0, min(RETRY_SECONDS, deadline - time.monotonic())))
        elif not self.session.control and left > 0:  # no tile wakes an observer
            _pause(since, deadline)
        return left > 0

    def longest_sleep(self, since: float) -> float:
        """For a wait on several channels: how long this one lets it last."""
        connection = self.connection
        connection.check_open()
        self.check_can_receive()
        if connection.is_down:
            return 0.0 if self.is_ready() or connection.try_to_return() else RETRY_SECONDS
        if self.session.leftovers_until >= 0:
            connection.notice_outage()
        return math.inf if self.session.control else _poll_interval(since)

    def try_to_return(self) -> None:
        """For an event loop: one step towards the end of an outage. It raises what ends it."""
        self.connection.try_to_return()

    def current_headers(self) -> Headers:
        if (reply := self.connection.reply) is not self.reply:
            self.headers, self.reply = Headers(reply.ports, reply.address), reply
        return self.headers

    def put(self, payload: bytes, header: bytes) -> bool:
        """Send one datagram if there is room now."""
        return bool(self.calls.send_one(payload, header) >= 0)

    def refuse(self, length: int) -> NoReturn:
        self.connection.check_open()
        raise too_large(
            f"a payload of {length} bytes is above the {self.session.max_datagram} that "
            f"{self.reply.channel!r} takes. Send less at once, or raise the channel's max_datagram."
        )

    def before_sending(self) -> None:
        """Needed once `session.doorbell_failed`, or `reply` is no longer the attachment's."""
        if self.connection.notice_outage():
            self.connection.try_to_return()
        self.current_headers()

    def after_sending(self) -> None:
        """Needed once `session.doorbell_failed`. What was accepted waits for the next daemon."""
        with suppress(DaemonGone):  # the next send raises it, before it accepts more
            self.before_sending()

    def wait_for_room(self, deadline: float, since: float) -> bool:
        """Wait a while, having found a send ring full since `since`."""
        self.connection.check_open()
        self.check_can_send()
        if self.connection.notice_outage() and self.connection.try_to_return():
            return True
        if time.monotonic() >= deadline:
            return False
        _pause(since, deadline)
        return True

    def unsent_bytes(self) -> int:
        view = self.connection.view
        return view.unsent_bytes() if view else 0

    def seconds_stalled(self, unsent: int) -> float:
        """How long a daemon has been there, and yet `unsent` has stayed the same."""
        if unsent != self._unsent or self.connection.is_down:
            self._unsent, self._unsent_since = unsent, time.monotonic()
        return time.monotonic() - self._unsent_since

    def flush(self, deadline: float, stalled: float = math.inf) -> bool:
        """Wait until the tiles have taken all that was sent, or for `stalled` with no progress."""
        self.seconds_stalled(0)
        while unsent := self.unsent_bytes():
            if self.seconds_stalled(unsent) >= stalled:
                return False
            if not self.wait_for_room(deadline, self._unsent_since):
                return False
        self.check_open()
        return True

    def warn_of_unsent(self) -> None:
        log.warning("channel %r closed with datagrams that no daemon took", self.reply.channel)

    def close(self, *, flush: bool) -> None:
        connection = self.connection
        try:
            if flush and not connection.ended:
                with suppress(TiledError):
                    self.flush(math.inf, STALLED_SECONDS)
                if self.unsent_bytes():
                    self.warn_of_unsent()
        finally:
            connection.close(patient=flush)
