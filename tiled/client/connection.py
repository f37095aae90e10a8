"""Keeps a channel attached, and brings it back after an outage.

    ATTACHED -> OUTAGE      the control socket is cut off: `notice_outage`
    OUTAGE -> RESUMING      a daemon has taken the request: `try_to_return`
    RESUMING -> ATTACHED    it accepts
    RESUMING -> OUTAGE      it goes away too, or refuses for a reason that may pass
    any -> ENDED            `end`, a fork, or a refusal for good

Whoever waits for the channel, in a thread or an event loop, makes these steps.
"""

import enum
import math
import os
import socket
import threading
import time
import weakref
from collections import Counter
from contextlib import suppress
from typing import Any, Final

from msgspec.structs import replace

from tiled.abi.protocol import Attach, Bind, Membership
from tiled.client import control
from tiled.client.address import received_address
from tiled.client.calls import Builtins
from tiled.client.request import RETRY_SECONDS, SLOW_SECONDS, Request, first_view
from tiled.client.view import View
from tiled.errors import (
    ChannelClosed,
    DaemonGone,
    InUse,
    NoDaemon,
    ResourceError,
    TiledError,
    Timeout,
    UnknownChannel,
)

PROMPT_SECONDS: Final = 0.05  # for a daemon's answer

_live: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0, not {timeout!r}")
    return time.monotonic() + timeout


class State(enum.Enum):
    ATTACHED, OUTAGE, RESUMING, ENDED = range(4)


class Connection:
    def __init__(
        self,
        run_dir: control.RunDir,
        request: Attach | Bind,
        timeout: float | None,
        reconnect: float | None,
        view: View | None = None,
    ) -> None:
        """With a `view`, no daemon is asked."""
        self.calls = Builtins(received_address)
        self.session = self.calls.session
        self.outages = 0
        self.state = State.ATTACHED
        self.failure: TiledError | None = None  # why it ended, or why its outage is past waiting
        self._down_since = 0.0
        self.lock = threading.RLock()  # for changes of state
        self.waiting = threading.Lock()  # one thread waits for the doorbells at a time
        self._returning, self._regrouping = threading.Lock(), threading.Lock()
        self.retired: View | None = None  # an earlier one, which a compiled batch may look into
        self._retired_at = 0  # that batch's generation
        self._request = request
        self._asking: Request | None = None  # while RESUMING
        self._reconnect = math.inf if reconnect is None else reconnect
        self._lost, self._send_drops = 0, Counter[str]()
        self._upstream_lost = 0
        self._next_try, self._last_refusal = 0.0, ""
        deadline_after(timeout), deadline_after(reconnect)
        self.view, self._run_dir = (view, None) if view else first_view(run_dir, request, timeout)
        if isinstance(request, Bind):  # after an outage it must be the same channel
            same = {"name": self.view.reply.channel, "ports": self.view.reply.ports}
            self._request = Bind(self.view.reply.keys or request.keys | same)
        self.view.install(self.calls)
        _live.add(self)

    @property
    def ended(self) -> bool:
        return self.state is State.ENDED

    @property
    def is_down(self) -> bool:
        return self.state in (State.OUTAGE, State.RESUMING)

    @property
    def lost(self) -> int:
        with self.lock:
            return self._lost + self.session.overwritten + (0 if self.ended else self.view.lost())

    @property
    def upstream_lost(self) -> int:
        with self.lock:
            return self._upstream_lost + self.view.status.upstream_lost

    @property
    def send_drops(self) -> Counter[str]:
        with self.lock:
            return self._send_drops + (Counter() if self.ended else self.view.send_drops())

    def check_open(self) -> None:
        if self.failure and self.ended:
            raise type(self.failure)(*self.failure.args)

    def notice_outage(self) -> bool:
        """Whether the daemon is away."""
        with self.lock:
            if self.state is State.ATTACHED and self.view.is_cut_off():
                self._down_since, self._next_try = time.monotonic(), 0.0
                self.state = State.OUTAGE
                self.outages += 1
            return self.is_down

    def change_groups(self, groups: Any, *, join: bool) -> None:
        """In an outage it waits for the daemon."""
        while self.notice_outage() and not self.try_to_return():
            time.sleep(RETRY_SECONDS)
        self.check_open()
        with self._regrouping:  # so that the keys that we keep are the last ones
            report = control.report(self._run_dir, Membership(self.view.reply.id, join, groups))
            with self.lock:
                self._request = Bind(report["keys"])
                self.view.reply = replace(self.view.reply, ports=report["ports"])

    def share(self) -> None:
        """From now on a user's compiled code may use the session, without the interpreter lock."""
        with self.lock:
            if not self.session.is_shared:
                self.view.keep_range()
                self.session.is_shared = 1

    def try_to_return(self) -> bool:
        """Whether we are attached. Raises DaemonGone once the outage has lasted too long."""
        self.check_open()
        if not self.is_down:
            return True
        if not self._returning.acquire(blocking=False):
            return False
        try:
            outage = self.outages
            is_late = time.monotonic() - self._down_since >= self._reconnect
            if time.monotonic() >= self._next_try or is_late:
                self._attach_again(SLOW_SECONDS if is_late else 0.0)
            with self.lock:
                self.check_open()
                if is_late and self.is_down and self.outages == outage:
                    message = (
                        f"the daemon went away and was not back within {self._reconnect:g} s: "
                        f"{self._last_refusal}"
                    )
                    self.failure = DaemonGone(message)
                    raise DaemonGone(message)
        finally:
            self._returning.release()
        return not self.is_down

    def _attach_again(self, patience: float) -> None:
        """One step. A daemon may take long to answer, and the caller has a time-out to keep."""
        try:
            with self.lock:
                if self.state is State.OUTAGE:
                    request = replace(self._request, resume=self.view.reply.id)
                    self._asking = Request(self._run_dir, request, [self.view.control.fileno()])
                    self.state, patience = State.RESUMING, max(patience, PROMPT_SECONDS)
            until = time.monotonic() + patience
            while True:
                with self.lock:
                    if (asking := self._asking) is None:
                        return
                    self.state, self._asking = State.OUTAGE, None  # if `poll` raises
                    if view := asking.poll():
                        self._move_to(view)
                        return
                    self.state, self._asking = State.RESUMING, asking
                if time.monotonic() >= until:
                    self._last_refusal = "it does not answer yet"
                    return
                asking.wait(until - time.monotonic())
        except (NoDaemon, Timeout, InUse, ResourceError, ChannelClosed) as error:
            self._next_try, self._last_refusal = time.monotonic() + RETRY_SECONDS, str(error)
        except TiledError as error:
            is_removed = isinstance(error, UnknownChannel)
            self.end(ChannelClosed(f"the channel was removed: {error}") if is_removed else error)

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
            self._upstream_lost += old.status.upstream_lost
            for source in new.sources if old.unread() else ():
                source.after_loss = 1
            old.give_up_place()
        self.view, self.state, self.failure = new, State.ATTACHED, None
        new.install(self.calls)
        new.ring_doorbells()  # a send since the daemon's answer has rung only the old ones
        for payload, header in () if new.reply.resumed else old.unsent():
            self._send_drops["restart"] += self.calls.send_one(payload, header) < 0
        old.close_descriptors()

    def end(self, reason: TiledError, *, patient: bool = False) -> None:
        """If `patient`, wait for the daemon to free the name and the ports."""
        with self.lock:
            if not self.ended:
                self._end(reason, patient)

    def _end(self, reason: TiledError, patient: bool) -> None:
        view = self.view
        view.uninstall(self.calls)
        self._lost += view.lost()
        self._send_drops += view.send_drops()
        self._note_end(reason)
        view.give_up_place()
        try:
            with suppress(OSError):
                view.link.shutdown(socket.SHUT_WR)
                if patient:
                    view.link.settimeout(2.0)
                    view.link.recv(1)
            with suppress(OSError):
                view.link.shutdown(socket.SHUT_RD)  # wakes a thread that waits
        finally:
            view.close_descriptors()

    def _note_end(self, reason: TiledError) -> None:
        self.failure, self.state = reason, State.ENDED
        if self._asking:
            self._asking.link.close()
        self._asking = None

    def disown(self) -> None:
        """In the child of a fork: leave everything as it is for the parent."""
        self.lock = threading.RLock()
        self.waiting, self._returning = threading.Lock(), threading.Lock()
        self.session.serving.store(self.session.tickets.load())  # its holder was not forked
        if not self.ended:
            self.view.uninstall(self.calls)
            self.session.generation += 1
            message = "the channel belongs to the parent process. Attach after the fork."
            self._note_end(ChannelClosed(message))
            self.view.close_descriptors()


def _disown_all() -> None:
    for connection in _live:
        connection.disown()


os.register_at_fork(after_in_child=_disown_all)
