"""Keeps a channel attached: waits for packets and for room, and comes back after an outage."""

import logging
import math
import os
import select
import socket
import threading
import time
import weakref
from collections import Counter
from contextlib import suppress
from typing import Final

from msgspec.structs import replace

from tiled.abi.protocol import Attach, Bind
from tiled.client import control
from tiled.client.address import received_address
from tiled.client.calls import Builtins
from tiled.client.request import RETRY_SECONDS, SLOW_SECONDS, Request, first_view
from tiled.client.view import View
from tiled.errors import (
    AccessDenied,
    ChannelClosed,
    DaemonGone,
    InUse,
    NoDaemon,
    ResourceError,
    TiledError,
    Timeout,
    UnknownChannel,
)

log = logging.getLogger("tiled")

LONGEST_WAIT: Final = 1.0  # a backstop only: every event has its wake-up
SHORTEST_POLL, LONGEST_POLL = 20e-6, 0.005  # for what no tile tells us of
STALLED_SECONDS: Final = 10.0
PROMPT_SECONDS: Final = 0.05  # for a daemon's answer

_live: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0, not {timeout!r}")
    return time.monotonic() + timeout


def _poll_pause(since: float, deadline: float) -> float:
    now = time.monotonic()
    return max(0.0, min(SHORTEST_POLL + (now - since) / 8, LONGEST_POLL, deadline - now))


class Connection:
    def __init__(
        self,
        run_dir: control.RunDir,
        request: Attach | Bind,
        timeout: float | None,
        reconnect: float | None,
    ) -> None:
        self.calls = Builtins(received_address)
        self.session = self.calls.session
        self.outages = 0
        self.down_since: float | None = None
        self.ended: TiledError | None = None  # what every call raises from now on
        self.lock = threading.RLock()  # for changes of state
        self._waiting = threading.Lock()  # one thread waits for the doorbells at a time
        self._returning = threading.Lock()
        self.retired: View | None = None  # an earlier one, which a compiled batch may look into
        self._retired_at = 0  # that batch's generation
        self._request = request
        self._asking: Request | None = None  # a request to come back, not yet answered
        self._reconnect = math.inf if reconnect is None else reconnect
        self._lost, self._send_drops = 0, Counter[str]()
        self._next_try, self._last_refusal = 0.0, ""
        deadline_after(timeout), deadline_after(reconnect)
        self.view, self._run_dir = first_view(run_dir, request, timeout)
        if isinstance(request, Bind):  # after an outage it must be the same channel
            same = {"name": self.view.reply.channel, "ports": self.view.reply.ports}
            self._request = Bind(request.keys | same)
        self.view.install(self.calls)
        _live.add(self)

    @property
    def lost(self) -> int:
        with self.lock:
            return self._lost + self.session.overwritten + (0 if self.ended else self.view.lost())

    @property
    def send_drops(self) -> Counter[str]:
        with self.lock:
            return self._send_drops + (Counter() if self.ended else self.view.send_drops())

    def check_open(self) -> None:
        if self.ended:
            raise type(self.ended)(*self.ended.args)

    def notice_outage(self) -> bool:
        """Whether the daemon is away."""
        with self.lock:
            if self.down_since is None and not self.ended and self.view.is_cut_off():
                self.down_since, self._next_try = time.monotonic(), 0.0
                self.outages += 1
            return self.down_since is not None

    def share(self) -> None:
        """From now on a user's compiled code may use the session, without the interpreter lock."""
        with self.lock:
            if not self.session.is_shared:
                self.view.keep_range()
                self.session.is_shared = 1

    def try_to_return(self) -> bool:
        """Whether we are attached. Raises DaemonGone once the outage has lasted too long."""
        self.check_open()
        if (down_since := self.down_since) is None:
            return True
        if not self._returning.acquire(blocking=False):
            return False
        try:
            is_late = time.monotonic() - down_since >= self._reconnect
            if time.monotonic() >= self._next_try or is_late:
                self._attach_again(SLOW_SECONDS if is_late else 0.0)
        finally:
            self._returning.release()
        self.check_open()
        if is_late and self.down_since == down_since:
            raise DaemonGone(
                f"the daemon went away and was not back within {self._reconnect:g} s: "
                f"{self._last_refusal}"
            )
        return self.down_since is None

    def _attach_again(self, patience: float) -> None:
        """One step. A daemon may take long to answer, and the caller has a time-out to keep."""
        try:
            with self.lock:
                if self.ended or self.down_since is None:
                    return
                if self._asking is None:
                    request = replace(self._request, resume=self.view.reply.account)
                    self._asking = Request(self._run_dir, request, [self.view.control.fileno()])
                    patience = max(patience, PROMPT_SECONDS)
                asking = self._asking
            until = time.monotonic() + patience
            while True:
                with self.lock:
                    if self.ended:
                        return
                    self._asking = None
                    if view := asking.poll():
                        self._move_to(view)
                        return
                    self._asking = asking
                if time.monotonic() >= until:
                    self._last_refusal = "it does not answer yet"
                    return
                asking.wait(until - time.monotonic())
        except (NoDaemon, Timeout, InUse, ResourceError, ChannelClosed) as error:
            self._next_try, self._last_refusal = time.monotonic() + RETRY_SECONDS, str(error)
        except TiledError as error:
            is_removed = isinstance(error, UnknownChannel)
            reason = ChannelClosed(f"the channel was removed: {error}") if is_removed else error
            with self.lock:
                if not self.ended:
                    self._end(reason)

    def _move_to(self, new: View) -> None:
        old = self.view
        old.uninstall(self.calls)
        if self.session.is_shared and self._retired_at != self.session.generation:
            self.retired, self._retired_at = old, self.session.generation
        if new.reply.resumed:
            new.carry_on_from(old)
        else:
            self._lost += old.lost() + old.unread()
            self._send_drops += old.send_drops()
            old.give_up_place()
        self.view, self.down_since = new, None
        new.install(self.calls)
        new.ring_doorbells()  # a send since the daemon's answer has rung only the old ones
        for payload, header in () if new.reply.resumed else old.unsent():
            self._send_drops["restart"] += self.calls.send_one(payload, header) < 0
        old.close_descriptors()

    def wait_for_packets(self, deadline: float, since: float) -> bool:
        """Wait a while, having found none since `since`. False once the deadline has passed."""
        self.check_open()
        if not self.view.sources:
            raise AccessDenied("this channel was attached with send_only=True, and cannot receive.")
        left = deadline - time.monotonic()
        if self.down_since is not None:
            if self.try_to_return():
                return True
            time.sleep(max(0.0, min(RETRY_SECONDS, left)))
        elif left <= 0 or self.view.scratch:  # no tile wakes an observer
            if self.notice_outage():
                return True
            if left > 0:
                time.sleep(_poll_pause(since, deadline))
        elif self._waiting.acquire(timeout=min(left, LONGEST_WAIT)):
            try:
                self._sleep(deadline)
            finally:
                self._waiting.release()
        return left > 0

    def _sleep(self, deadline: float) -> None:
        view = self.view
        if self.calls.may_sleep() and not self.ended:
            events = view.waiter.poll(
                1000 * max(0.0, min(deadline - time.monotonic(), LONGEST_WAIT))
            )
            view.drain_doorbells()
            is_odd = any(event != select.POLLIN or fd == view.link.fileno() for fd, event in events)
            if is_odd and not self.notice_outage():  # the daemon closes doorbells first
                time.sleep(0.001)

    def wait_for_room(self, deadline: float, since: float) -> bool:
        """Wait a while, having found a send ring full since `since`."""
        self.check_open()
        if not self.view.sinks:
            raise AccessDenied("an observer cannot send. Attach without observe=True.")
        if self.notice_outage() and self.try_to_return():
            return True
        if time.monotonic() >= deadline:
            return False
        time.sleep(_poll_pause(since, deadline))
        return True

    def mind_the_doorbell(self) -> None:
        """After a send that nobody heard. What was accepted waits for the next daemon."""
        if self.notice_outage():
            with suppress(DaemonGone):  # the next send raises it, before it accepts more
                self.try_to_return()

    def flush(self, deadline: float, stalled: float = math.inf) -> bool:
        """Wait until the tiles have taken all that was sent, or for `stalled` with no progress."""
        since, before = time.monotonic(), 0
        while unsent := self.view.unsent_bytes():
            if unsent != before or self.down_since is not None:
                since, before = time.monotonic(), unsent
            if not self.wait_for_room(min(deadline, since + stalled), since):
                return False
        return True

    def close(self, *, flush: bool = True) -> None:
        if self.ended:
            return
        try:
            if flush:
                with suppress(TiledError):
                    self.flush(math.inf, STALLED_SECONDS)
                if self.view.unsent_bytes():
                    log.warning(
                        "channel %r closed with datagrams that no daemon took",
                        self.view.reply.channel,
                    )
        finally:
            with self.lock:
                if not self.ended:
                    self.calls.next_batch(0)  # releases what we were last given
                    self._end(ChannelClosed("the channel is closed. Attach again."), patient=flush)

    def _end(self, reason: TiledError, *, patient: bool = False) -> None:
        view = self.view
        view.uninstall(self.calls)
        self._lost += view.lost()
        self._send_drops += view.send_drops()
        self.ended = reason
        if self._asking:
            self._asking.link.close()
        view.give_up_place()
        try:
            with suppress(OSError):
                view.link.shutdown(socket.SHUT_WR)
                if patient:  # once it hangs up too, the name and the ports are free
                    view.link.settimeout(2.0)
                    view.link.recv(1)
            with suppress(OSError):
                view.link.shutdown(socket.SHUT_RD)  # wakes a thread that waits
        finally:
            view.close_descriptors()

    def disown(self) -> None:
        """In the child of a fork: leave everything as it is for the parent."""
        self.lock = threading.RLock()
        self._waiting, self._returning = threading.Lock(), threading.Lock()
        self.session.serving.store(self.session.tickets.load())  # its holder was not forked
        if not self.ended:
            self.view.uninstall(self.calls)
            self.session.generation += 1
            self.ended = ChannelClosed(
                "the channel belongs to the parent process. Attach after the fork."
            )
            self.view.close_descriptors()
            if self._asking:
                self._asking.link.close()


def _disown_all() -> None:
    for connection in _live:
        connection.disown()


os.register_at_fork(after_in_child=_disown_all)
