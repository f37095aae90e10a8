"""Addresses as users write them, and as the header of a `Send` holds them."""

import struct
from collections.abc import Collection
from contextlib import suppress
from typing import Any, Final

from tiled.abi.addresses import NOWHERE, UNSPECIFIED, host_text, parse_address
from tiled.abi.formats import V4_PREFIX, pack_address
from tiled.abi.layout import TO_MANY
from tiled.abi.session import HEADER_BYTES
from tiled.errors import BadAddress

HEADER: Final = struct.Struct("=16s16sHHI")


class Address(tuple[str, int]):
    """Where a packet came from, as `(host, port)`. Sending to it answers from `local`."""

    _key = b""  # the header of a reply to it; empty if it was not received

    @property
    def local(self) -> tuple[str, int]:
        """Where the packet came to."""
        if not self._key:
            raise AttributeError("only an address that was received has `local`")
        _, host, _, port, scope = HEADER.unpack_from(self._key)
        return host_text(host, scope), port

    def __reduce__(self) -> tuple[Any, ...]:
        return (received_address, (self._key,)) if self._key else (Address, (tuple(self),))


def received_address(key: bytes) -> Address:
    host, _, port, _, scope = HEADER.unpack_from(key)
    address = Address((host_text(host, scope), port))
    address._key = key
    return address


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
        return host_text(host, scope), port

    def _is_ours(self, host: bytes) -> bool:
        return host == NOWHERE or self._only in (None, host, *UNSPECIFIED)

    def parse_source(self, source: Any) -> tuple[bytes, int, int]:
        """`(host, port)` with either left empty, or a host alone."""
        host, port, scope = parse_address(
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
            host, port, scope = parse_address(address)
        if source is not None:
            local, local_port, local_scope = self.parse_source(source)
            scope = scope or local_scope
        ours = self._only if local == NOWHERE else local
        if ours and ours.startswith(V4_PREFIX) != host.startswith(V4_PREFIX):
            raise BadAddress(
                f"cannot reach {address!r} from {host_text(ours, 0)}: use one IP version."
            )
        return HEADER.pack(host, local, port, local_port, scope)
