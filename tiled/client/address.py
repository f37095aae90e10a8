"""Addresses as users write them, and as the header of a `Send` holds them."""

import operator
import socket
import struct
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Final

from tiled.abi.formats import V4_PREFIX, pack_address
from tiled.abi.layout import TO_MANY
from tiled.abi.session import HEADER_BYTES
from tiled.errors import BadAddress

HEADER: Final = struct.Struct("=16s16sHHI")
NOWHERE: Final = bytes(16)
_UNSPECIFIED: Final = (NOWHERE, V4_PREFIX + bytes(4))


def _is_link_local(packed: bytes) -> bool:
    return packed[0] == 0xFE and packed[1] & 0xC0 == 0x80


def _host(packed: bytes, scope: int) -> str:
    if packed.startswith(V4_PREFIX):
        return socket.inet_ntoa(packed[12:])
    host = socket.inet_ntop(socket.AF_INET6, packed)
    if not (scope and _is_link_local(packed)):
        return host
    try:
        return f"{host}%{socket.if_indextoname(scope)}"
    except OSError:  # a consumer in another network namespace
        return f"{host}%{scope}"


class Address(tuple[str, int]):
    """Where a packet came from, as `(host, port)`. Sending to it answers from `local`."""

    _key = b""  # the header of a reply to it; empty if it was not received

    @property
    def local(self) -> tuple[str, int]:
        """Where the packet came to."""
        if not self._key:
            raise AttributeError("only an address that was received has `local`")
        _, host, _, port, scope = HEADER.unpack_from(self._key)
        return _host(host, scope), port

    def __reduce__(self) -> tuple[Any, ...]:
        return (received_address, (self._key,)) if self._key else (Address, (tuple(self),))


def received_address(key: bytes) -> Address:
    host, _, port, _, scope = HEADER.unpack_from(key)
    address = Address((_host(host, scope), port))
    address._key = key
    return address


def _parse(address: Any, *, is_source: bool = False) -> tuple[bytes, int, int]:
    """The host, the port and the scope."""
    try:
        if not isinstance(address, tuple | list) or len(address) not in (2, 4):
            raise TypeError
        port = operator.index(address[1] or 0)
        host, _, zone = (address[0] or "").partition("%")
        if is_source and not host:
            packed = NOWHERE
        else:
            packed = pack_address(
                {"localhost": "127.0.0.1", "<broadcast>": "255.255.255.255"}.get(host, host)
            )
        scope = operator.index(address[3]) if len(address) == 4 else 0
        scope = (int(zone) if zone.isdecimal() else socket.if_nametoindex(zone)) if zone else scope
        if not (0 if is_source else 1) <= port <= 0xFFFF or not 0 <= scope < 1 << 31:
            raise ValueError
        if packed in _UNSPECIFIED and not is_source:
            raise ValueError
    except (TypeError, ValueError, AttributeError, OSError):
        raise BadAddress(
            f"{address!r:.80} is not an address. Give (host, port) with a numeric host and a port "
            "from 1 to 65535, such as ('192.0.2.1', 9000) or ('fe80::1%eth0', 9000). "
            "socket.getaddrinfo resolves a name."
        ) from None
    return NOWHERE if packed in _UNSPECIFIED else packed, port, scope


class Headers:
    """Makes headers for one channel, and refuses those that its tiles would drop."""

    CACHED: Final = 1 << 14

    def __init__(self, ports: Collection[int], address: str | None) -> None:
        self._ports = frozenset(ports)
        self._only = pack_address(address) if address else None
        self._cache: dict[Any, bytes] = {}

    def get(self, address: Any, source: Any = None) -> bytes:
        key = (address._key or address) if type(address) is Address else address
        if source is not None:
            key = key, source, None
        try:
            return self._cache[key]
        except (KeyError, TypeError):
            header = self._make(address, source)
        if len(self._cache) >= self.CACHED:
            self._cache.clear()
        with suppress(TypeError):  # a list
            self._cache[key] = header
        return header

    def normalise(self, address: Any) -> tuple[str, int]:
        """The address in the form that a packet from it would have."""
        host, _, port, _, scope = HEADER.unpack(self.get(address))
        return _host(host, scope), port

    def _is_ours(self, host: bytes) -> bool:
        return host == NOWHERE or self._only in (None, host, *_UNSPECIFIED)

    def parse_source(self, source: Any) -> tuple[bytes, int, int]:
        """`(host, port)` with either left empty, or a host alone."""
        host, port, scope = _parse(
            (source, 0) if isinstance(source, str) else source, is_source=True
        )
        if (port and port not in self._ports) or not self._is_ours(host):
            raise BadAddress(f"{source!r} is not an address and port of this channel.")
        return host, port, scope

    def _make(self, address: Any, source: Any) -> bytes:
        local, local_port = NOWHERE, 0
        if type(address) is Address and address._key:
            host, came_to, port, came_to_port, scope = HEADER.unpack_from(address._key)
            if came_to_port in self._ports:  # else another channel received it: no local end
                local_port = came_to_port
                if not address._key[HEADER_BYTES] & TO_MANY and self._is_ours(came_to):
                    local = came_to
        else:
            host, port, scope = _parse(address)
        if source is not None:
            local, local_port, local_scope = self.parse_source(source)
            scope = scope or local_scope
        ours = self._only if local == NOWHERE else local
        if ours and ours.startswith(V4_PREFIX) != host.startswith(V4_PREFIX):
            raise BadAddress(f"cannot reach {address!r} from {_host(ours, 0)}: use one IP version.")
        return HEADER.pack(host, local, port, local_port, scope)
