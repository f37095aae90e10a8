"""Keeps a channel attached, and brings it back after an outage, by `tiled.abi.states`.

Whoever waits for the channel, in a thread or an event loop, makes the steps. Each is made under one
lock, and never on the main thread: see `uninterrupted`. What others read of it needs no lock.
"""

import math
import os
import socket
import threading
import time
import weakref
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, NamedTuple

from msgspec.structs import replace

from tiled.abi import states
from tiled.abi.protocol import Attach, Bind, Membership
from tiled.abi.states import Action, Event, State
from tiled.client import control
from tiled.client.address import received_address
from tiled.client.calls import Builtins
from tiled.client.handler_memory import HandlerMemory, fetch
from tiled.client.readiness import Readiness
from tiled.client.request import RETRY_SECONDS, SLOW_SECONDS, Answer, Request, first_answer
from tiled.client.uninterrupted import uninterrupted
from tiled.client.view import View
from tiled.errors import ChannelClosed, DaemonGone, TiledError, UnknownChannel
from tiled.jit.layout import address_of

PROMPT_SECONDS: Final = 0.05  # for a daemon's answer
GOODBYE_SECONDS: Final = 2.0

_live: "weakref.WeakSet[Connection]" = weakref.WeakSet()


def deadline_after(timeout: float | None) -> float:
    if timeout is None:
        return math.inf
    if not timeout >= 0:
        raise ValueError(f"timeout must be None or at least 0, not {timeout!r}")
    return time.monotonic() + timeout


class Counts(NamedTuple):
    """What earlier attachments counted, and the one that counts now. It is replaced whole."""

    view: View | None
    lost_before: int = 0
    upstream_lost_before: int = 0
    send_drops_before: Counter[str] = Counter()  # noqa: RUF012  (never changed)

    @property
    def lost(self) -> int:
        return self.lost_before + (self.view.lost() if self.view else 0)

    @property
    def upstream_lost(self) -> int:
        return self.upstream_lost_before + (self.view.status.upstream_lost if self.view else 0)

    @property
    def send_drops(self) -> Counter[str]:
        return self.send_drops_before + (self.view.send_drops() if self.view else Counter())

    def then(self, view: View | None, lost: int = 0, dropped: int = 0) -> "Counts":
        drops = self.send_drops + Counter(restart=dropped)
        return Counts(view, self.lost + lost, self.upstream_lost, drops)


class Connection:
    def __init__(
        self,
        run_dir: control.RunDir,
        request: Attach | Bind,
        timeout: float | None,
        reconnect: float | None,
        answer: Answer | None = None,
    ) -> None:
        """With an `answer`, no daemon is asked."""
        self.calls = Builtins(received_address)
        self.session = self.calls.session
        self.state, self.outages = State.ATTACHED, 0
        self.failure: TiledError | None = None  # why it ended, or why its outage is past waiting
        self.readiness: Readiness | None = None  # once somebody has asked for it
        self.backlog: View | None = None  # of a remade channel, while its packets are read
        self.handler: HandlerMemory | None = None  # once somebody has asked for it
        self._retired: list[View] = []  # earlier ones, which a compiled batch may look into
        self._retired_at = -1  # that batch's generation
        self._lock, self._regrouping = threading.RLock(), threading.Lock()
        self._asking: Request | None = None
        self._patience = math.inf if reconnect is None else reconnect
        self._down_since = self._next_try = 0.0
        self._last_refusal = ""
        deadline_after(timeout), deadline_after(reconnect)
        answer, self.run_dir = (answer, None) if answer else first_answer(run_dir, request, timeout)
        view, self.reply = answer.view, answer.reply
        assert view is not None
        self._request = Bind(self.reply.keys) if self.reply.keys else request  # the very same one
        self.receives, self.sends = bool(view.sources), bool(view.sinks)
        self.counts = Counts(view)
        self._use(view)
        self._listen(view)
        _live.add(self)

    @property
    def view(self) -> View | None:
        """None once it has ended."""
        return self.counts.view

    @property
    def ended(self) -> bool:
        return self.state is State.ENDED

    @property
    def is_down(self) -> bool:
        return self.state is State.OUTAGE or self.state is State.RESUMING

    @property
    def lost(self) -> int:
        return self.counts.lost + self.session.overwritten

    def check_open(self) -> None:
        if self.failure and self.ended:
            raise type(self.failure)(*self.failure.args)

    # What callers ask for.

    def notice_outage(self) -> bool:
        """Whether the daemon is away. It also lets go of rings that have been read out."""
        if 0 <= self.session.leftovers_until < self.session.generation:
            uninterrupted(self._release_leftovers)
        if self.state is State.ATTACHED and (view := self.view) and view.descriptors.is_cut_off():
            uninterrupted(self._confirm_outage)
        return self.is_down

    def try_to_return(self) -> bool:
        """Whether we are attached. Raises DaemonGone once the outage has lasted too long."""
        if self.is_down:
            now, outage = time.monotonic(), self.outages
            is_late = now - self._down_since >= self._patience
            if now >= self._next_try or is_late:
                uninterrupted(self._ask_again, SLOW_SECONDS if is_late else 0.0)
            if is_late and self.outages == outage:
                uninterrupted(self._step, Event.OVERDUE)
        self.check_open()
        return not self.is_down

    def _outlast_outage(self) -> None:
        while self.notice_outage() and not self.try_to_return():
            time.sleep(RETRY_SECONDS)
        self.check_open()

    def change_groups(self, groups: Any, *, join: bool) -> None:
        """In an outage it waits for the daemon."""
        self._outlast_outage()
        uninterrupted(self._regroup, groups, join)

    def handler_memory(self) -> HandlerMemory:
        """In an outage it waits for the daemon."""
        self._outlast_outage()
        if self.handler and not self.handler.is_stale:
            return self.handler
        return uninterrupted(self._fetch_handler)

    def share(self) -> None:
        """From now on a user's compiled code may use the session, without the interpreter lock."""
        if not self.session.is_shared:
            uninterrupted(self._share)

    def make_readiness(self, watch: Callable[["Connection"], None]) -> Readiness:
        """`watch` is called once, when it is made."""
        self.check_open()
        return self.readiness or uninterrupted(self._make_readiness, watch)

    def close(self, *, patient: bool = False) -> None:
        """If `patient`, wait for the daemon to free the name and the ports."""
        if not self.ended:
            reason = ChannelClosed("the channel is closed. Attach again.")
            uninterrupted(self._step, Event.CLOSED, reason, patient)
        if self.readiness:
            uninterrupted(self.readiness.close)

    def disown(self) -> None:
        """In the child of a fork, whose other threads are gone with whatever they held."""
        self._lock, self._regrouping = threading.RLock(), threading.Lock()
        session = self.session
        session.serving.store(session.tickets.load())
        session.sleepers = session.pollers = 0
        session.flag = -1  # the parent's
        if self.readiness:
            self.readiness.close()
        message = "the channel belongs to the parent process. Attach after the fork."
        self._step(Event.FORKED, ChannelClosed(message))

    # The rest runs uninterrupted.

    def _regroup(self, groups: Any, join: bool) -> None:
        with self._regrouping:  # so that the keys that we keep are the last ones
            report = control.report(self.run_dir, Membership(self.reply.id, join, groups))
            with self._lock:
                self._request = Bind(report["keys"])
                self.reply = replace(self.reply, ports=report["ports"])

    def _fetch_handler(self) -> HandlerMemory:
        with self._lock:
            self.handler = fetch(self.run_dir, self.reply.channel, self.handler)
            return self.handler

    def _share(self) -> None:
        with self._lock:
            for view in filter(None, (self.view, self.backlog)):
                view.region.keep_range()
            self.session.is_shared = 1

    def _make_readiness(self, watch: Callable[["Connection"], None]) -> Readiness:
        with self._lock:
            self.check_open()
            if not self.readiness:
                self.readiness = Readiness(self.calls)
                if self.view and self.state is State.ATTACHED:
                    self._listen(self.view)
                self.calls.update_readiness()
                watch(self)
            return self.readiness

    def _confirm_outage(self) -> None:
        with self._lock:
            if self.view and self.view.descriptors.is_cut_off():
                self._step(Event.CUT_OFF)

    def _release_leftovers(self) -> None:
        with self._lock:
            if 0 <= self.session.leftovers_until < self.session.generation:
                self.session.leftovers_until = -1
                self._retire_backlog()
                self._retired.clear()

    def _ask_again(self, patience: float) -> None:
        """A daemon may take long to answer, and the caller has a time-out to keep."""
        until = time.monotonic() + max(patience, PROMPT_SECONDS * (self.state is State.OUTAGE))
        while asking := self._poll_request():
            if time.monotonic() >= until:
                self._last_refusal = "it does not answer yet"
                return
            asking.wait(until - time.monotonic())

    def _poll_request(self) -> Request | None:
        """Returns it while it has no answer."""
        with self._lock:
            try:
                self._step(Event.RETRY_DUE)
                answer = self._asking.poll() if self._asking else None
            except TiledError as error:
                if type(error).__name__ in states.PASSING:
                    self._step(Event.REFUSED_FOR_NOW, error)
                elif isinstance(error, UnknownChannel):
                    removed = ChannelClosed(f"the channel was removed: {error}")
                    self._step(Event.REFUSED_FOR_GOOD, removed)
                else:
                    self._step(Event.REFUSED_FOR_GOOD, error)
                return None
            except BaseException as error:
                self._step(Event.REFUSED_FOR_NOW, error)
                raise
            if answer:
                new = Event.HANDED_OVER if answer.reply.handed_over else Event.ADMITTED
                self._step(Event.RESUMED if answer.reply.resumed else new, answer)
            return self._asking

    def _step(self, event: Event, *facts: Any) -> None:
        """`facts` go to the action. It shows as attached last, and as anything else first."""
        with self._lock:
            state, action = states.step(self.state, event)
            if action is Action.NOTHING:
                return
            if state is State.ENDED:
                self.failure = facts[0]
            if state is not State.ATTACHED:
                self.state = state
            if state is not State.RESUMING and (asking := self._asking):
                self._asking = None
                if state is not State.ATTACHED:
                    asking.link.close()
            getattr(self, f"_{action.name.lower()}")(self.view, *facts)
            self.state = state

    # The actions.

    def _begin_outage(self, view: View) -> None:
        self._down_since, self._next_try = time.monotonic(), 0.0
        self.outages += 1
        self.session.link = -1
        self.calls.wake_sleepers()
        if self.readiness:
            self.readiness.listen_to(())

    def _ask(self, view: View) -> None:
        request = replace(self._request, resume=self.reply.id)
        self._asking = Request(self.run_dir, request, [view.descriptors.control.fileno()])

    def _pause(self, view: View, error: BaseException) -> None:
        self._next_try, self._last_refusal = time.monotonic() + RETRY_SECONDS, str(error)

    def _fail_call(self, view: View) -> None:
        message = (
            f"the daemon went away and was not back within {self._patience:g} s: "
            f"{self._last_refusal}"
        )
        self.failure, self.session.never_waits = DaemonGone(message), 1
        self.calls.update_readiness()
        raise DaemonGone(message)

    def _reconnect(self, view: View, answer: Answer) -> None:
        earlier = view.reconnect(answer.descriptors)
        self.calls.wake_sleepers()  # after which no thread has an earlier doorbell in hand
        earlier.close()
        self._be_back(view, answer)

    def _take_over(self, old: View, answer: Answer) -> None:
        self._move(old, answer, reads_on=True)

    def _start_afresh(self, old: View, answer: Answer) -> None:
        self._move(old, answer, reads_on=False)

    def _give_up(self, view: View, reason: TiledError) -> None:
        self._detach(view, reason, False)
        self.counts = self.counts.then(None, view.unread())

    def _detach(self, view: View, reason: TiledError, patient: bool) -> None:
        self.calls.next_batch(0)  # releases what we were last given
        link = view.descriptors.link
        for each in self._stop(view):
            each.give_up_place()
            if each is not view:
                each.close()
        with suppress(OSError):
            link.shutdown(socket.SHUT_WR)
            if patient:
                link.settimeout(GOODBYE_SECONDS)
                link.recv(1)
        with suppress(OSError):
            link.shutdown(socket.SHUT_RD)  # wakes a thread that polls it
        view.close()

    def _disown(self, view: View, reason: TiledError) -> None:
        self.session.generation += 1
        for each in self._stop(view):
            each.disown()

    # What the actions share.

    def _use(self, view: View, old: View | None = None) -> int:
        """Returns how many of the old one's unsent datagrams it had no room for."""
        if self.session.is_shared:
            view.region.keep_range()
        records = (
            view.reading,
            view.sending,
            self.backlog and self.backlog.reading,
            old and old.sending,
        )
        reading, sending, backlog, unsent = (address_of(each) if each else 0 for each in records)
        dropped: int = self.calls.use_rings(reading, sending, view.control, backlog, unsent)
        return dropped

    def _listen(self, view: View) -> None:
        self.session.link, self.session.doorbell_failed = view.descriptors.link.fileno(), 0
        if self.readiness:
            self.readiness.listen_to(view.descriptors.doorbells)

    def _be_back(self, view: View, answer: Answer) -> None:
        self.reply, self.failure, self.session.never_waits = answer.reply, None, 0
        self._listen(view)
        view.descriptors.ring_doorbells()  # a send since the answer has rung only the old ones
        self.calls.update_readiness()
        if self.handler:
            with suppress(TiledError):  # the program learns why when it next asks
                self._fetch_handler()

    def _retire(self, view: View) -> int:
        """Returns how many packets are left unread in it."""
        unread = view.unread()
        view.release_all()
        view.give_up_place()
        view.close()
        self._retired.append(view)
        return unread

    def _retire_backlog(self) -> int:
        backlog, self.backlog = self.backlog, None
        return self._retire(backlog) if backlog else 0

    def _move(self, old: View, answer: Answer, *, reads_on: bool) -> None:
        new = answer.view
        assert new is not None
        self.calls.stop_rings()
        if self._retired_at != self.session.generation:  # no batch looks into those any more
            self._retired.clear()
        self._retired_at = self.session.generation
        if lost := self._retire_backlog():
            old.mark_loss()
        if reads_on and old.unread():
            self.backlog = old
            old.descriptors.close()
        elif lost := lost + self._retire(old):
            new.mark_loss()
        self.counts = self.counts.then(new, lost, self._use(new, old))
        self._be_back(new, answer)

    def _stop(self, view: View) -> list[View]:
        """Let go of all memory. Returns the views that still have their descriptors."""
        self.session.link, self.session.never_waits = -1, 1
        self.calls.stop_rings()
        self.calls.update_readiness()
        views, self.backlog = [*filter(None, (self.backlog, view))], None
        self.counts, self.session.leftovers_until = self.counts.then(None), -1
        self._retired.clear()
        self.handler = None
        return views


def _disown_all() -> None:
    for connection in _live:
        connection.disown()


os.register_at_fork(after_in_child=_disown_all)
