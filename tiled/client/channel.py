"""`attach`, `bind`, and the channel that they return."""

import importlib
import operator
import time
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, Self

from tiled.abi.protocol import Attach, Bind, Role
from tiled.abi.session import TOO_LARGE
from tiled.client.address import Address
from tiled.client.batch import Batch
from tiled.client.connection import Connection
from tiled.client.control import RunDir
from tiled.client.handler_memory import HandlerMemory, Records
from tiled.client.keys import plain_group, plain_keys
from tiled.client.port import Port
from tiled.client.sending import (
    NO_HEADS,
    Heads,
    Payloads,
    headers_of,
    heads_of,
    packets_of,
    payloads_of,
    with_tos,
)
from tiled.client.socket_methods import Buffer, Place, SocketMethods
from tiled.errors import ConfigError
from tiled.words import counted

MAX_BATCH = 1 << 20
STRANGERS_AT_ONCE = 1024  # that a connected channel skips before it looks at the time
RECONNECT = 30.0  # seconds


class Channel(SocketMethods):
    """An attachment to a channel. Any thread may use it, but not the child of a fork."""

    def __init__(self, port: Port) -> None:
        self._port, connection = port, port.connection
        self._connection, self._calls = connection, connection.calls
        self._session = connection.session
        self._next_datagram: Callable[[], Any] = self._calls.next_datagram
        self._await_datagram, self._await_batch = (
            self._calls.await_datagram,
            self._calls.await_batch,
        )
        self._send_one = self._calls.send_one
        self._daemon: object = None  # an embedded one
        self._reclaim: Callable[[], None] | None = None  # see `lend`

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        self._port.close(flush=not isinstance(error, KeyboardInterrupt))

    def __repr__(self) -> str:
        return f"<tiled.Channel {self.name!r}{', closed' if self.closed else ''}>"

    def __reduce__(self) -> NoReturn:
        raise TypeError("a channel cannot be copied or pickled. Attach again where you need it.")

    @property
    def _numba_type_(self) -> Any:
        """numba asks for this when a channel is passed to a compiled function."""
        return importlib.import_module("tiled.compiled").channel_type

    @property
    def name(self) -> str:
        """The channel's name."""
        return self._connection.reply.channel

    @property
    def ports(self) -> tuple[int, ...]:
        """Its ports, when this consumer last attached."""
        return tuple(self._connection.reply.ports)

    @property
    def shards(self) -> int:
        """How many shards the channel had when this consumer last attached."""
        return self._connection.reply.shards

    @property
    def max_datagram(self) -> int:
        return self._session.max_datagram

    @property
    def closed(self) -> bool:
        return self._connection.ended

    @property
    def lost(self) -> int:
        """Packets that this consumer missed."""
        return self._connection.lost

    @property
    def upstream_lost(self) -> int:
        """Packets lost before the tiles that serve it, since it attached. It may lag by 2 s."""
        return self._connection.counts.upstream_lost

    @property
    def outages(self) -> int:
        """How often it has found the daemon gone."""
        return self._connection.outages

    @property
    def send_drops(self) -> dict[str, int]:
        """Datagrams that were accepted and could not be sent, or drew an ICMP error, by reason."""
        return dict(self._port.send_drops)

    def _handler_memory(self) -> HandlerMemory:
        return self._connection.handler_memory()

    @property
    def state(self) -> Records:
        """The states of the channel's handler, to read: an array with a record for each tile."""
        return self._handler_memory().state

    @property
    def table(self) -> Records:
        """The table of the channel's handler: one record, whose fields steer it when written."""
        return self._handler_memory().table

    def getsockname(self) -> tuple[str, int]:
        """Its address, or "0.0.0.0" for every local one, and its first port."""
        reply = self._connection.reply
        return reply.address or "0.0.0.0", next(iter(reply.ports), 0)

    def fileno(self) -> int:
        """A descriptor that is readable while packets wait. It stays the same across outages."""
        return self._port.watchable().fileno()

    def connect(self, address: Place | None, /) -> None:
        """`send` goes there, and single receives skip what others send. None undoes it."""
        self._peer = peer = address and self._port.current_headers().normalise(address)
        if self._reclaim:
            self._reclaim()
        plain = self._calls.next_datagram

        def next_from_peer() -> Any:
            for _ in range(STRANGERS_AT_ONCE):
                if not (found := plain()) or found[1] == peer:
                    return found
            return None

        self._next_datagram = next_from_peer if peer else plain

    def join(
        self,
        group: str,
        port: int | None = None,
        source: str | None = None,
        interface: str | None = None,
    ) -> None:
        """Add a group or a range of them, to a channel from `bind`."""
        self._connection.change_groups(plain_group(group, port, source, interface), join=True)

    def leave(
        self,
        group: str,
        port: int | None = None,
        source: str | None = None,
        interface: str | None = None,
    ) -> None:
        """Undo each join of the group that has what is given here."""
        self._connection.change_groups(plain_group(group, port, source, interface), join=False)

    def recvfrom(
        self, bufsize: int = 0, /, *, timeout: float | None = None
    ) -> tuple[bytes, Address]:
        """The next payload, and where it came from. Raises TimeoutError.

        `bufsize` is there for code written for a socket. A payload is never cut short.
        """
        return self._next_datagram() or self._wait_for_datagram(bufsize, timeout)  # type: ignore[no-any-return]

    def _wait_for_datagram(self, bufsize: int, timeout: float | None) -> Any:
        if isinstance(bufsize, float):
            raise TypeError("recvfrom takes its time-out by name: recvfrom(timeout=...)")
        is_plain = timeout is None and self._timeout is None and not self._peer
        if is_plain:
            if found := self._await_datagram():
                return found
            self._port.wait_for_packets(0.0, 0.0)  # sees to whatever ended the sleep
        deadline, since = self._deadline(timeout), time.monotonic()
        while self._port.wait_for_packets(deadline, since):
            if found := self._next_datagram():
                return found
            if self._peer and time.monotonic() >= deadline:  # others may never stop sending
                break
        raise self._too_late(f"no packet came on {self.name!r}", timeout)

    def recv_batch(
        self, limit: int = 1024, timeout: float | None = None, minimum: int = 1
    ) -> Batch:
        """Up to `limit` packets, oldest first, as soon as there are `minimum`.

        On time-out the batch has what there is, which may be nothing.
        """
        if self._reclaim:
            self._reclaim()
        if type(limit) is not int or not 0 < limit <= MAX_BATCH:
            limit = min(operator.index(limit), MAX_BATCH)
            if limit < 1:
                raise ValueError(f"limit must be at least 1, not {limit}")
        port = self._port
        if minimum != 1:
            return self._gather(limit, timeout, min(operator.index(minimum), limit))
        if timeout is None and self._timeout is None and not port.is_offline:
            packets, frames, generation = self._await_batch(limit)
            if packets:
                return Batch(packets, frames, generation, self._calls)
            port.wait_for_packets(0.0, 0.0)  # sees to whatever ended the sleep
        if (batch := port.take(limit))._packets:
            return batch
        deadline, since = self._deadline(timeout), time.monotonic()
        while not batch._packets and port.wait_for_packets(deadline, since):
            batch = port.take(limit)
        return batch

    def _gather(self, limit: int, timeout: float | None, minimum: int) -> Batch:
        if minimum < 1:
            raise ValueError(f"minimum must be at least 1, not {minimum}")
        port = self._port
        if port.is_offline:
            return self.recv_batch(limit, timeout)
        if not port.is_ready(minimum):
            self._calls.next_batch(0)  # releases the last one, so that the ring has room
            deadline, since = self._deadline(timeout), time.monotonic()
            while port.wait_for_packets(deadline, since, minimum) and not port.is_ready(minimum):
                pass
        return port.take(limit)

    def sendto(
        self,
        data: Buffer,
        address: Place,
        timeout: float | None = None,
        source: Place | str | None = None,
        *,
        tos: int | None = None,
    ) -> int:
        """Send one datagram, and return its length. Waits while the send ring is full."""
        if self._session.doorbell_failed or self._connection.reply is not self._port.reply:
            self._port.before_sending()
        header = self._port.headers.get(address, source)
        if tos is not None:
            header = with_tos(header, tos, 1)
        result: int = self._send_one(data, header)
        if result < 0:
            deadline, since = self._deadline(timeout), time.monotonic()
            while (result := self._send_one(data, header)) < 0:
                if result == TOO_LARGE:
                    self._port.refuse(memoryview(data).nbytes)
                if not self._port.wait_for_room(deadline, since):
                    raise self._too_late(f"the send ring of {self.name!r} had no room", timeout)
        if self._session.doorbell_failed:
            self._port.after_sending()
        return result

    def _send_all(
        self, payloads: Payloads, headers: bytes, timeout: float | None, heads: Heads = NO_HEADS
    ) -> int:
        self._connection.check_open()
        if (longest := heads[1] + payloads.longest) > self._session.max_datagram:
            self._port.refuse(longest)
        deadline, since, sent = self._deadline(timeout), 0.0, 0
        while sent < payloads.count:
            before, sent = sent, payloads.send(headers, sent, heads)
            if sent == TOO_LARGE:
                self._port.refuse(longest)
            since = time.monotonic() if sent > before or not since else since
            if sent < payloads.count and not self._port.wait_for_room(deadline, since):
                error = self._too_late(
                    f"{self.name!r} took only {sent} of {payloads.count}", timeout
                )
                error.sent = sent
                raise error
        if self._session.doorbell_failed:
            self._port.after_sending()
        return sent

    def send_batch(
        self,
        payloads: Iterable[Buffer] | Batch,
        address: Any,
        timeout: float | None = None,
        source: Place | str | None = None,
        *,
        lengths: Any = None,
        tos: Any = None,
        headers: Any = None,
    ) -> int:
        """Send a list of buffers, an array's rows or a batch, to one address or to one each.

        `lengths` says how many bytes of each row, and `headers[i]` goes in front of payload `i`.
        Returns how many were sent; after a TimeoutError, that is its `sent`.
        """
        if self._session.doorbell_failed or self._connection.reply is not self._port.reply:
            self._port.before_sending()
        many = payloads_of(self._calls, payloads, lengths)
        heads, _kept = (NO_HEADS, None) if headers is None else heads_of(headers, many.count)
        to = headers_of(self._port.headers, address, source, many.count)
        return self._send_all(many, with_tos(to, tos, many.count), timeout, heads)

    def reply(
        self,
        batch: Batch,
        payloads: Iterable[Buffer] | None = None,
        timeout: float | None = None,
        *,
        lengths: Any = None,
        tos: Any = None,
    ) -> int:
        """Answer each packet of a batch, from where it came to: with `payloads`, or with itself."""
        calls = self._calls
        self._connection.check_open()
        if not isinstance(batch, Batch) or batch._calls is not calls:
            raise TypeError("reply takes a batch from this channel. For others, use send_batch.")
        if self._session.doorbell_failed:
            self._port.before_sending()
        if payloads is None and lengths is not None:
            raise TypeError("lengths goes with an array of payloads")
        if payloads is None:
            many = packets_of(calls, batch, 0)
        elif (many := payloads_of(calls, payloads, lengths)).count != len(batch):
            raise ValueError(f"got {counted(many.count, 'payload')} for a batch of {len(batch)}")
        headers = with_tos(calls.reply_headers(*batch._place()), tos, many.count)
        return self._send_all(many, headers, timeout)

    def flush(self, timeout: float | None = None) -> None:
        """Wait until the tiles have sent or dropped all that was accepted."""
        self._connection.check_open()
        if not self._port.flush(self._deadline(timeout)):
            raise self._too_late(f"{self.name!r} could not send all its datagrams", timeout)

    def close(self) -> None:
        """Send what was accepted, and detach."""
        self._port.close(flush=True)


def port_of(channel: Channel) -> Port:
    if not isinstance(channel, Channel):
        raise TypeError(f"give a channel from tiled.attach or tiled.bind, not {channel!r:.60}")
    if channel._reclaim:
        channel._reclaim()
    return channel._port


def lend(channel: Channel, reclaim: Callable[[], None] | None) -> None:
    """While a library alone can read its packets, every way to receive first calls `reclaim`."""
    plain = getattr(channel._next_datagram, "plain", channel._next_datagram)

    def after_reclaiming() -> Any:
        if reclaim:
            reclaim()
        return plain()

    after_reclaiming.plain = plain  # type: ignore[attr-defined]
    channel._reclaim, channel._next_datagram = reclaim, after_reclaiming if reclaim else plain


def attach(
    channel: str,
    *,
    run_dir: RunDir = None,
    name: str | None = None,
    shard: int | None = None,
    observe: bool = False,
    send_only: bool = False,
    copy: bool = False,
    timeout: float | None = 0,
    reconnect: float | None = RECONNECT,
) -> Channel:
    """Attach to a channel of the daemon in `run_dir`.

    A consumer with a `name` resumes where that name stopped. An observer never holds the channel
    back. With `copy`, it leaves the rings that need no copy to another consumer.
    `timeout` is how long to wait for a daemon now, and `reconnect` how long in an outage.
    """
    if observe and send_only:
        raise ConfigError("an observer cannot send. Give observe or send_only, not both.")
    if not isinstance(channel, str) or not isinstance(name, str | None):
        raise TypeError("the channel and the name must be strings")
    role: Role = "observer" if observe else "sender" if send_only else "consumer"
    request = Attach(channel, role, name, None if shard is None else operator.index(shard))
    request.copy = bool(copy)
    return Channel(Port(Connection(run_dir, request, timeout, reconnect)))


def bind(
    port: int | str | Iterable[int | str] = 0,
    *,
    run_dir: RunDir = None,
    timeout: float | None = 0,
    reconnect: float | None = RECONNECT,
    **keys: Any,
) -> Channel:
    """Open a channel of one's own, gone when it is closed. Port 0 picks a free one.

    `keys` are those of a `[[channel]]`.
    """
    return Channel(Port(Connection(run_dir, Bind(plain_keys(port, keys)), timeout, reconnect)))
