"""What `Channel`, asyncio, numba and rpc all stand on: take, put, flush and wait.

Only `wait_for_packets`, `wait_for_room`, `flush` and `close` block. The compiled half is
`native.port`.
"""

import logging
import math
import select
import threading
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import IO, Any, Final, NoReturn

from tiled.client.address import Headers
from tiled.client.batch import Batch
from tiled.client.connection import Connection
from tiled.client.readiness import LONGEST_POLL, Readiness
from tiled.client.request import RETRY_SECONDS
from tiled.client.sending import too_large
from tiled.errors import AccessDenied, ChannelClosed, DaemonGone, TiledError
from tiled.jit.layout import address_of

log = logging.getLogger("tiled")

LONGEST_WAIT: Final = 1.0  # a backstop only: every event has its wake-up
SHORTEST_POLL: Final = 20e-6
STALLED_SECONDS: Final = 10.0


def _poll_interval(since: float) -> float:
    """For what no tile tells us of. The longer nothing has happened, the longer the pause."""
    return min(SHORTEST_POLL + (time.monotonic() - since) / 8, LONGEST_POLL)


def _pause(since: float, deadline: float) -> None:
    time.sleep(max(0.0, min(_poll_interval(since), deadline - time.monotonic())))


class Port:
    is_offline, readiness_kind = False, Readiness

    def __init__(self, connection: Connection) -> None:
        self.connection, self.calls, self.session = connection, connection.calls, connection.session
        self.address = address_of(self.session)
        self.readiness: Readiness | None = None  # once somebody has asked for it
        self.threads = threading.local()  # for each one's compiled code
        self.reply = connection.view.reply  # of the attachment that `headers` was made for
        self.headers = Headers(self.reply.ports, self.reply.address)
        self._unsent, self._unsent_since = 0, 0.0

    @property
    def memory(self) -> object:
        """The rings stay mapped for as long as this is held."""
        return self.connection.view

    @property
    def is_duplex(self) -> bool:
        return bool(self.connection.view.sources and self.connection.view.sinks)

    @property
    def lost(self) -> int:
        return self.connection.lost

    @property
    def overwritten(self) -> int:
        """Those of the channel's lost packets that an observer was too slow to copy."""
        return self.session.overwritten

    def unread(self) -> int:
        """How many packets wait in the rings."""
        return self.connection.view.unread()

    def watchable(self) -> Readiness:
        with self.connection.lock:
            self.connection.check_open()
            self.readiness = self.readiness or self.readiness_kind(self.connection)
            return self.readiness

    def check_can_receive(self) -> None:
        if not self.connection.view.sources:
            raise AccessDenied("this channel was attached with send_only=True, and cannot receive.")

    def check_can_send(self) -> None:
        if not self.connection.view.sinks:
            raise AccessDenied("an observer cannot send. Attach without observe=True.")

    def take(self, limit: int) -> Batch:
        """Release the last batch, and take what waits now."""
        connection = self.connection
        with connection.lock:  # so that the packets, the view and the generation belong together
            packets = self.calls.next_batch(limit)
            batch = Batch(packets, connection.view, self.calls, self.session.generation)
        if self.readiness:
            self.readiness.settle()
        return batch

    def after_taking(self) -> None:
        """For whoever takes packets by other means."""
        if self.readiness:
            self.readiness.settle()

    def wake_on(self, file: IO[Any]) -> None:
        """Until the next outage, `wait_for_packets` also returns while this is readable."""
        self.connection.view.waiter.register(file, select.POLLIN)

    def stop_waking_on(self, file: IO[Any]) -> None:
        with suppress(KeyError):
            self.connection.view.waiter.unregister(file)

    def is_ready(self, minimum: int = 1) -> bool:
        """Whether that many packets wait. In an outage any do, since the rings may change."""
        return bool(self.calls.has_unread(1 if self.connection.is_down else minimum))

    def wait_for_packets(self, deadline: float, since: float, minimum: int = 1) -> bool:
        """Wait a while, having found too few since `since`. False once the deadline has passed."""
        connection = self.connection
        connection.check_open()
        self.check_can_receive()
        left = deadline - time.monotonic()
        if connection.is_down:
            if connection.try_to_return():
                return True
            time.sleep(max(0.0, min(RETRY_SECONDS, left)))
        elif left <= 0 or connection.view.scratch:  # no tile wakes an observer
            if connection.notice_outage():
                return True
            if left > 0:
                _pause(since, deadline)
        elif (waiting := connection.waiting).acquire(timeout=min(left, LONGEST_WAIT)):
            try:
                self._sleep(deadline, minimum)
            finally:
                waiting.release()
        return left > 0

    def _sleep(self, deadline: float, minimum: int) -> None:
        view = self.connection.view
        if self.calls.may_sleep(minimum) and not self.connection.ended:
            left = max(0.0, min(deadline - time.monotonic(), LONGEST_WAIT))
            events = view.waiter.poll(1000 * left)
            view.drain_doorbells()
            is_odd = any(event != select.POLLIN or fd == view.link.fileno() for fd, event in events)
            if is_odd and not self.connection.notice_outage():  # the daemon closes doorbells first
                time.sleep(0.001)

    def arm(self, waiter: "select.poll", since: float, minimum: int) -> float:
        """For a wait on several channels. Returns how long that may last."""
        connection = self.connection
        connection.check_open()
        self.check_can_receive()
        if connection.is_down:
            return 0.0 if self.is_ready() or connection.try_to_return() else RETRY_SECONDS
        view = connection.view
        with suppress(ValueError):  # another thread is closing it
            for each in view.link, *view.doorbells:
                waiter.register(each, select.POLLIN)
        if not self.calls.may_sleep(minimum):
            return 0.0
        return _poll_interval(since) if view.scratch else math.inf

    def disarm(self, events: Mapping[int, int]) -> None:
        view = self.connection.view
        rung = [events[each.fileno()] for each in view.doorbells if each.fileno() in events]
        if rung:
            view.drain_doorbells()
            self.after_taking()
        is_odd = view.link.fileno() in events or any(event != select.POLLIN for event in rung)
        if is_odd and not self.connection.notice_outage():  # the daemon closes doorbells first
            time.sleep(0.001)

    def current_headers(self) -> Headers:
        if (reply := self.connection.view.reply) is not self.reply:
            self.reply, self.headers = reply, Headers(reply.ports, reply.address)
        return self.headers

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
        return self.connection.view.unsent_bytes()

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
            with connection.lock:
                if not connection.ended:
                    self.calls.next_batch(0)  # releases what we were last given
                connection.end(ChannelClosed("the channel is closed. Attach again."), patient=flush)
            if self.readiness:
                self.readiness.close()
