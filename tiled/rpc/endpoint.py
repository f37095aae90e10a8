"""What the server and the clients of one channel share: the engine, and the wait for it.

Any thread may run a turn of the engine. Those that wait sleep on the channel, and a thread that
ends a job or queues a request wakes them.
"""

import ctypes
import itertools
import mmap
import operator
import os
import secrets
import struct
import threading
import time
import weakref
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, Final, Protocol

from tiled import jit
from tiled.abi.session import HEADER_BYTES, Packet
from tiled.errors import AccessDenied, ConfigError, InUse, TiledError
from tiled.jit.layout import address_of
from tiled.port import Channel, port_of
from tiled.rpc import layout, wire
from tiled.rpc.layout import LONGEST_DATAGRAM, MAX_LINKS, Counters, Engine, Link

KEEPER_SECONDS: Final = 0.05
SPIN_SECONDS: Final = 100e-6
CREDITS: Final = 1024
IPV6_EXTRA: Final = 20  # its header is this much longer, and max_datagram allows for IPv4's
_MAP_NORESERVE: Final = 0x4000

_endpoints: "weakref.WeakValueDictionary[int, Endpoint]" = weakref.WeakValueDictionary()
_making = threading.RLock()


def _renew_lock() -> None:
    global _making
    _making = threading.RLock()


os.register_at_fork(after_in_child=_renew_lock)


class _Exports:
    def __getattr__(self, name: str) -> Callable[..., int]:
        function = jit.load("tiled.rpc.native.engine").holding_lock(name)
        setattr(self, name, function)
        return function


compiled: Final = _Exports()


class Memory:
    """Zeroed, and free of cost until it is touched."""

    def __init__(self, size: int) -> None:
        self._mapping = mmap.mmap(-1, size, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._mapping))


def whole(name: str, value: int, lowest: int, highest: int) -> int:
    if not lowest <= operator.index(value) <= highest:
        raise ConfigError(f"{name} must be from {lowest} to {highest}, not {value}.")
    return operator.index(value)


def nanoseconds(name: str, seconds: float, lowest: float, highest: float) -> int:
    if not lowest <= seconds <= highest:
        raise ConfigError(f"{name} must be from {lowest:g} to {highest:g} s, not {seconds!r}.")
    return round(seconds * 1e9)


class SessionListener(Protocol):
    def on_hello(self, route: bytes, packet: bytes) -> None: ...
    def on_close(self, session: int) -> None: ...


class Endpoint:
    def __init__(self, channel: Channel) -> None:
        self.channel, self.port = channel, port_of(channel)
        if not self.port.is_duplex:
            raise AccessDenied(
                "calls need a channel that sends and receives. "
                "Attach without observe and without send_only."
            )
        if channel.max_datagram < wire.SMALLEST_PACKET:
            raise ConfigError(
                f"calls need datagrams of {wire.SMALLEST_PACKET} bytes, and {channel.name!r} "
                f"takes {channel.max_datagram}. Raise its max_datagram."
            )
        self.engine = engine = Engine(next_due=layout.NEVER, bytes_type=id(bytes))
        self.address = address_of(engine)
        engine.port = self.port.address
        sizes = layout.BATCH * Packet.SIZE, MAX_LINKS * Link.SIZE, MAX_LINKS * 8, LONGEST_DATAGRAM
        self._memory = [Memory(size) for size in sizes]
        engine.packets, engine.links, engine.dues, engine.pack = (
            each.address for each in self._memory
        )

        # What the engine leaves for Python.
        self._hellos: list[bytes] = []
        self._ended: list[int] = []
        self._finished: list[Callable[[], None]] = []
        self._pairings: list[bytes] = []
        engine.hellos, engine.ended = id(self._hellos), id(self._ended)
        engine.finished, engine.pairings = id(self._finished), id(self._pairings)
        self.on_pairing: dict[int, Callable[[int, bytes], None]] = {}  # by a client's session
        self.listener: SessionListener | None = None
        self.event_lock = threading.RLock()

        self.jobs: set[object] = set()  # all that the engine may point to
        self.drivers: dict[object, Any] = {}  # by event loop
        self._fresh_numbers, self._free_numbers = itertools.count(), list[int]()
        keeper = threading.Thread(target=_keep_alive, args=[weakref.ref(self)], name="tiled-rpc")
        keeper.daemon = True
        keeper.start()

    @staticmethod
    def of(channel: Channel) -> "Endpoint":
        port_of(channel).check_open()
        jit.load("tiled.rpc.native.engine")  # it may compile, so not under the lock
        with _making:
            if (endpoint := _endpoints.get(id(channel))) is None:
                endpoint = _endpoints[id(channel)] = Endpoint(channel)
            return endpoint

    def packet_size(self, route: bytes) -> int:
        is_ipv4 = route.startswith(bytes(10) + b"\xff\xff")
        return max(wire.SMALLEST_PACKET, self.channel.max_datagram - (0 if is_ipv4 else IPV6_EXTRA))

    def link(self, session: int) -> Link:
        return Link.at(self.engine.links, session % MAX_LINKS)

    def new_link(self, route: bytes, credits: int) -> Link:
        """The engine ignores the link until its `state` is set."""
        try:
            number = self._free_numbers.pop()
        except IndexError:
            number = next(self._fresh_numbers)
        if number >= MAX_LINKS:
            raise InUse(f"a channel has at most {MAX_LINKS} sessions. Close some, or use another.")
        link = self.link(number)
        ctypes.memset(address_of(link), 0, Link.SIZE)
        ctypes.memmove(address_of(link.route), route, HEADER_BYTES)
        link.session = number + MAX_LINKS * (1 + secrets.randbelow((1 << 32) // MAX_LINKS - 1))
        link.credits, link.longest_timeout = credits, layout.LONGEST_TIMEOUT
        ctypes.c_int64.from_address(self.engine.dues + 8 * number).value = layout.NEVER
        compiled.count_link(self.address, number)
        return link

    def free_link(self, session: int) -> None:
        self._free_numbers.append(session % MAX_LINKS)

    def counters(self) -> dict[str, int]:
        return {name: getattr(self.engine.counters, name) for name in Counters.FIELDS}

    def turn(self) -> None:
        if compiled.turn(self.address) or self._hellos or self._ended:
            self.notify()
        self.port.after_compiled_use()

    def notify(self) -> None:
        """Wake the waiting threads, and run the callbacks of ended jobs and sessions."""
        self.port.interrupt_waits()
        if self._hellos or self._ended or self._finished or self._pairings:
            with self.event_lock:
                for session in _drain(self._ended):
                    if self.listener:
                        self.listener.on_close(session)
                    self.free_link(session)
                for hello in _drain(self._hellos):
                    if self.listener:
                        self.listener.on_hello(hello[:HEADER_BYTES], hello[HEADER_BYTES:])
                for note in _drain(self._pairings):
                    session, nonce = struct.unpack_from("qq", note)
                    if step := self.on_pairing.get(session):
                        step(nonce, note[16:])
                for callback in _drain(self._finished):
                    callback()

    def wait(self, is_done: Callable[[], object], deadline: float, spin: int) -> bool:
        """Turn the engine until `is_done()`. False if the deadline comes first."""
        port = self.port
        while True:
            self.turn()
            interrupts = port.interrupts  # whoever changes `is_done` from now on adds to these
            if is_done():
                return True
            port.check_open()
            if time.monotonic() >= deadline:
                return False
            memory = port.memory
            if not (spin and not port.has_sleepers and compiled.spin(self.address, spin)):
                port.wait_for_packets(min(deadline, self.engine.next_due / 1e9), 0.0, 1, interrupts)
            del memory


def _drain(items: list[Any]) -> Iterator[Any]:
    """In order, while the engine may append more."""
    while items:
        yield items.pop(0)


def _keep_alive(reference: "weakref.ref[Endpoint]") -> None:
    """Keeps sessions alive while the program is busy elsewhere, or in a slow handler."""
    while (endpoint := reference()) and not endpoint.port.is_closed:
        with suppress(TiledError):  # the next call raises it
            endpoint.turn()
            endpoint.port.after_sending()
        del endpoint
        time.sleep(KEEPER_SECONDS)
