"""Turns `(host, port)`, as users write it, into the 16 bytes that shared memory holds, and back."""

import operator
import socket
from typing import Any, Final

from tiled.abi.formats import V4_PREFIX, pack_address
from tiled.errors import BadAddress

NOWHERE: Final = bytes(16)
UNSPECIFIED: Final = (NOWHERE, V4_PREFIX + bytes(4))


def _is_link_local(packed: bytes) -> bool:
    return packed[0] == 0xFE and packed[1] & 0xC0 == 0x80


def host_text(packed: bytes, scope: int) -> str:
    if packed.startswith(V4_PREFIX):
        return socket.inet_ntoa(packed[12:])
    host = socket.inet_ntop(socket.AF_INET6, packed)
    if not (scope and _is_link_local(packed)):
        return host
    try:
        return f"{host}%{socket.if_indextoname(scope)}"
    except OSError:  # a consumer in another network namespace
        return f"{host}%{scope}"


def parse_address(address: Any, *, is_source: bool = False) -> tuple[bytes, int, int]:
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
        if packed in UNSPECIFIED and not is_source:
            raise ValueError
    except (TypeError, ValueError, AttributeError, OSError):
        raise BadAddress(
            f"{address!r:.80} is not an address. Give (host, port) with a numeric host and a port "
            "from 1 to 65535, such as ('192.0.2.1', 9000) or ('fe80::1%eth0', 9000). "
            "socket.getaddrinfo resolves a name."
        ) from None
    return NOWHERE if packed in UNSPECIFIED else packed, port, scope
