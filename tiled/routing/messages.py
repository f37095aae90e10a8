"""Routing messages, which pyroute2 encodes and decodes."""

import socket
from typing import Any, Final

from pyroute2.netlink import nlmsg

from tiled.host.netlink import HEADER

FAMILIES: Final = (socket.AF_INET, socket.AF_INET6)  # in the order of IPV4 and IPV6


def family_of(message: bytes) -> int:
    """Every routing message starts with its address family."""
    return message[HEADER.size] if len(message) > HEADER.size else -1


def decode(kind: type[nlmsg], message: bytes) -> Any:
    decoded = kind(message)
    decoded.decode()
    return decoded


def encode(kind: type[nlmsg], attributes: dict[str, Any] | None = None, **fields: int) -> bytes:
    """The body of a request."""
    message = kind()
    message.update(fields)
    message["attrs"] = list((attributes or {}).items())
    message.encode()
    return bytes(message.data[HEADER.size : message["header"]["length"]])
