"""A channel as an `asyncio.DatagramTransport`, on asyncio's own loop or on uvloop."""

import asyncio
import errno
import socket
from collections import Counter, deque
from collections.abc import Callable
from typing import Any, Final, TypeVar

from tiled.abi.layout import ICMP_ERRORS
from tiled.abi.session import FULL, TOO_LARGE
from tiled.client.channel import Channel, attach, port_of
from tiled.client.port import STALLED_SECONDS
from tiled.client.sending import with_tos
from tiled.client.socket_methods import Buffer, Place
from tiled.errors import ResourceError, TiledError
from tiled.words import counted

__all__ = ["create_datagram_endpoint"]

Protocol = TypeVar("Protocol", bound=asyncio.BaseProtocol)

_READS_AT_ONCE: Final = 256  # and then the loop's other work has a turn
_HIGH_WATER: Final = 64 << 10
_ENTRY_BYTES: Final = 8  # a waiting datagram counts with its UDP header, so an empty one counts too
_SOON, _LATER = 0.001, 0.05  # seconds; no tile tells us that it has made room
_LAST_LOOK: Final = 4.0  # nor of an ICMP error, which may come this long after the last send
_ERRNO_OF_DROP: Final = {
    "no_route": errno.ENETUNREACH,
    "too_large": errno.EMSGSIZE,
    "bad_source": errno.EADDRNOTAVAIL,
    "kernel_refused": errno.EPERM,
    "firewall_denied": errno.EPERM,
    "port_unreachable": errno.ECONNREFUSED,
    "path_mtu": errno.EMSGSIZE,
    "unreachable": errno.EHOSTUNREACH,
}


class _Transport(asyncio.DatagramTransport):
    """Nothing here waits. The thread behind `Channel.fileno` deals with outages."""

    def __init__(
        self, channel: Channel, protocol: Any, remote: Place | None, extra: dict[str, Any]
    ) -> None:
        self._loop, self._channel, self._protocol = asyncio.get_running_loop(), channel, protocol
        self._port = port = port_of(channel)
        self._connection, self._calls = port.connection, port.calls
        self._remote = remote and port.current_headers().normalise(remote)
        places = {"sockname": channel.getsockname(), "peername": self._remote}
        super().__init__({"channel": channel, **places, **extra})
        self._files = port.watchable().duplicate()  # someone may close the channel under us
        self._backlog: deque[tuple[bytes, bytes]] = deque()
        self._backlog_bytes, self._low, self._high = 0, _HIGH_WATER // 4, _HIGH_WATER
        self._timer: asyncio.TimerHandle | None = None
        self._pause = _LATER  # before the next look for errors, with nothing left to send
        self._drops: Counter[str] = self._port.send_drops
        self._is_reading = self._is_writing_paused = self._is_closing = self._has_ended = False

    def start(self) -> None:
        self.resume_reading()  # first, so that `connection_made` can pause it
        self._protocol.connection_made(self)

    def get_protocol(self) -> Any:
        return self._protocol

    def set_protocol(self, protocol: asyncio.BaseProtocol) -> None:
        self._protocol = protocol

    def is_closing(self) -> bool:
        return self._is_closing

    def is_reading(self) -> bool:
        return self._is_reading

    def pause_reading(self) -> None:
        """Packets wait in the ring meanwhile."""
        if self._is_reading:
            self._is_reading = False
            self._loop.remove_reader(self._files[0].fileno())

    def resume_reading(self) -> None:
        if not (self._is_reading or self._is_closing):
            self._is_reading = True
            self._loop.add_reader(self._files[0].fileno(), self._read)

    def _read(self) -> None:
        next_datagram, remote = self._calls.next_datagram, self._remote
        try:
            for _ in range(_READS_AT_ONCE):
                if not self._is_reading:
                    break
                if not (found := next_datagram(True)):
                    if not self._has_failed() and self._port.is_offline:
                        self._read_capture()
                    break
                if remote is None or found[1] == remote:
                    self._protocol.datagram_received(*found)
        finally:
            self._calls.update_readiness()

    def _read_capture(self) -> None:
        try:
            self._port.wait_for_packets(0.0, 0.0)
        except TiledError as error:
            self._end(None if isinstance(error, EOFError) else error)

    def _has_failed(self) -> bool:
        if error := self._connection.failure:
            self._end(error)
        return self._has_ended

    def sendto(self, data: Buffer, addr: Any = None, *, tos: int | None = None) -> None:
        """Never waits: what the send ring has no room for is kept, in order."""
        if not isinstance(data, bytes | bytearray | memoryview):
            raise TypeError(f"data must be a bytes-like object, not {type(data).__name__!r}")
        if self._is_closing:
            return
        if addr is None and (addr := self._remote) is None:
            raise ValueError("give an address, or create the endpoint with remote_addr")
        try:
            headers = self._port.current_headers()
            if self._remote not in (None, addr) and headers.normalise(addr) != self._remote:
                raise ValueError(f"the address must be None or {self._remote}")
            header = headers.get(addr)
            if tos is not None:
                header = with_tos(header, tos, 1)
            result = FULL if self._backlog else self._calls.send_one(data, header)
            if result < 0:
                self._buffer(bytes(data), header)
        except TiledError as error:
            self._protocol.error_received(error)
        if self._timer is None or self._pause > _LATER:
            self._pause = _LATER
            self._drain_in(_SOON if self._backlog else _LATER)

    def _buffer(self, data: bytes, header: bytes) -> None:
        self._port.check_can_send()
        if len(data) > self._channel.max_datagram:
            self._port.refuse(len(data))
        if not self._backlog:
            self._drain_in(_SOON)
        self._backlog.append((data, header))
        self._backlog_bytes += len(data) + _ENTRY_BYTES
        self._update_flow_control()

    def get_write_buffer_size(self) -> int:
        return self._backlog_bytes

    def get_write_buffer_limits(self) -> tuple[int, int]:
        return self._low, self._high

    def set_write_buffer_limits(self, high: int | None = None, low: int | None = None) -> None:
        if high is None:
            high = _HIGH_WATER if low is None else 4 * low
        low = high // 4 if low is None else low
        if not high >= low >= 0:
            raise ValueError(f"high ({high!r}) must be >= low ({low!r}) must be >= 0")
        self._low, self._high = low, high
        self._update_flow_control()

    def _update_flow_control(self) -> None:
        is_paused = self._backlog_bytes > (self._low if self._is_writing_paused else self._high)
        if is_paused != self._is_writing_paused and not self._has_ended:
            self._is_writing_paused = is_paused
            self._call_protocol("pause_writing" if is_paused else "resume_writing")

    def _call_protocol(self, method: str, *arguments: Any) -> None:
        """A protocol that raises must not stop what is left from being sent."""
        try:
            getattr(self._protocol, method)(*arguments)
        except Exception as error:
            facts = {"exception": error, "transport": self, "protocol": self._protocol}
            self._loop.call_exception_handler({"message": f"protocol.{method}() failed", **facts})

    def _drain_in(self, seconds: float) -> None:
        if self._timer:
            self._timer.cancel()
        self._timer = None if self._has_ended else self._loop.call_later(seconds, self._drain)

    def _drain(self) -> None:
        """Runs for as long as anything that was accepted has not left, or may draw an error."""
        self._timer = None
        if self._has_failed():
            return
        self._send_backlog()
        unsent = self._port.unsent_bytes() + self._backlog_bytes
        self._report_drops()  # after that look: a tile counts a drop before it makes room
        if self._is_closing and (
            not unsent or self._port.seconds_stalled(unsent) > STALLED_SECONDS
        ):
            if unsent:
                self._port.warn_of_unsent()
            self._end(None)
        elif unsent:
            is_urgent = (self._backlog or self._is_closing) and not self._connection.is_down
            self._drain_in(_SOON if is_urgent else _LATER)
        elif self._pause < _LAST_LOOK:
            self._drain_in(self._pause)
            self._pause *= 2
        self._update_flow_control()

    def _send_backlog(self) -> None:
        while self._backlog and (result := self._calls.send_one(*self._backlog[0])) != FULL:
            data, _ = self._backlog.popleft()
            self._backlog_bytes -= len(data) + _ENTRY_BYTES
            if result == TOO_LARGE:  # for the daemon that came after an outage
                self._drops["too_large"] -= 1

    def _report_drops(self) -> None:
        before, self._drops = self._drops, self._port.send_drops
        for reason, count in (self._drops - before).items():
            code = _ERRNO_OF_DROP.get(reason, errno.EIO)
            datagrams = counted(count, "datagram")
            if reason in ICMP_ERRORS:  # of the class that a socket's would have
                error = OSError(code, f"ICMP reports {datagrams} as lost: {reason}.")
            else:
                message = f"{datagrams} could not be sent: {reason}. `tiled route` may say why."
                error = ResourceError(code, message)
            self._call_protocol("error_received", error)

    def close(self) -> None:
        """Stop reading, send what was accepted, and then call `connection_lost`."""
        if not self._is_closing:
            self.pause_reading()
            self._is_closing = True
            self._port.seconds_stalled(0)
            self._drain_in(0)

    def abort(self) -> None:
        self._end(None)

    def _end(self, error: TiledError | None) -> None:
        if self._has_ended:
            return
        self.pause_reading()
        self._is_closing = self._has_ended = True
        self._drain_in(0)
        self._backlog.clear()
        self._backlog_bytes = 0
        for file in self._files:
            file.close()
        self._port.close(flush=False)
        self._loop.call_soon(self._protocol.connection_lost, error)


def _close_when_attached(attaching: "asyncio.Future[Channel]") -> None:
    if not attaching.cancelled() and not attaching.exception():
        port_of(attaching.result()).close(flush=False)


def _closed_socket(channel: Channel) -> socket.socket:
    """It has a family, and every call on it raises OSError."""
    family = socket.AF_INET6 if ":" in channel.getsockname()[0] else socket.AF_INET
    with socket.socket(family, socket.SOCK_DGRAM) as made:
        return made


async def create_datagram_endpoint(
    protocol_factory: Callable[[], Protocol],
    channel: str | Channel,
    *,
    remote_addr: Place | None = None,
    closed_socket: bool = False,
    **options: Any,
) -> tuple[asyncio.DatagramTransport, Protocol]:
    """As the loop's method of this name, on a channel. `options` are those of `tiled.attach`.

    A `Channel` belongs to the transport from then on, and is closed with it.
    `closed_socket` is for a protocol that cannot do without `get_extra_info("socket")`.
    """
    if not isinstance(channel, Channel):
        attaching = asyncio.ensure_future(asyncio.to_thread(attach, channel, **options))
        try:
            channel = await asyncio.shield(attaching)
        except asyncio.CancelledError:
            attaching.add_done_callback(_close_when_attached)
            raise
    elif options:
        raise TypeError(f"{', '.join(options)} cannot be given for a channel that is attached")
    transport = None
    try:
        protocol = protocol_factory()
        extra = {"socket": _closed_socket(channel)} if closed_socket else {}
        transport = _Transport(channel, protocol, remote_addr, extra)
        transport.start()
    except BaseException:
        if transport:
            transport.abort()
        port_of(channel).close(flush=False)
        raise
    return transport, protocol
