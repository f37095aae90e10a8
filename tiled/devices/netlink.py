"""Asks the kernel which interface each RDMA port has: sysfs does not say so for representors."""

import socket
import struct
from collections.abc import Iterator
from typing import Final

# From the kernel's rdma/rdma_netlink.h.
NETLINK_RDMA: Final = 20
RDMA_NLDEV_CMD_GET: Final = 5 << 10 | 1
RDMA_NLDEV_CMD_PORT_GET: Final = 5 << 10 | 5
ATTR_DEV_INDEX: Final = 1
ATTR_DEV_NAME: Final = 2
ATTR_PORT_INDEX: Final = 3
ATTR_NDEV_NAME: Final = 51

_DUMP_REQUEST: Final = 0x301
_ERROR, _DONE = 2, 3
_HEADER: Final = struct.Struct("=IHHII")
_ATTRIBUTE: Final = struct.Struct("=HH")


def _attributes(body: bytes) -> dict[int, bytes]:
    found = {}
    while len(body) >= _ATTRIBUTE.size:
        length, kind = _ATTRIBUTE.unpack_from(body)
        found[kind & 0x3FFF] = body[_ATTRIBUTE.size : length]
        body = body[max(length + 3 & ~3, _ATTRIBUTE.size) :]
    return found


def _dump(kernel: socket.socket, command: int, body: bytes = b"") -> Iterator[dict[int, bytes]]:
    kernel.send(_HEADER.pack(_HEADER.size + len(body), command, _DUMP_REQUEST, 0, 0) + body)
    while data := kernel.recv(1 << 16):
        while len(data) >= _HEADER.size:
            length, kind, *_ = _HEADER.unpack_from(data)
            if kind in (_ERROR, _DONE):
                return
            yield _attributes(data[_HEADER.size : length])
            data = data[max(length + 3 & ~3, _HEADER.size) :]


def _text(value: bytes) -> str:
    return value.rstrip(b"\0").decode(errors="surrogateescape")


def ask(kernel: socket.socket) -> dict[tuple[str, int], str]:
    interfaces = {}
    for device in list(_dump(kernel, RDMA_NLDEV_CMD_GET)):
        which = _ATTRIBUTE.pack(8, ATTR_DEV_INDEX) + device[ATTR_DEV_INDEX]
        for port in _dump(kernel, RDMA_NLDEV_CMD_PORT_GET, which):
            if ATTR_NDEV_NAME in port:
                (number,) = struct.unpack("=I", port[ATTR_PORT_INDEX])
                interfaces[_text(device[ATTR_DEV_NAME]), number] = _text(port[ATTR_NDEV_NAME])
    return interfaces


def port_interfaces() -> dict[tuple[str, int], str]:
    """Interfaces by device and port. Empty where the kernel has no RDMA netlink."""
    try:
        with socket.socket(socket.AF_NETLINK, socket.SOCK_RAW, NETLINK_RDMA) as kernel:
            kernel.settimeout(2)
            return ask(kernel)
    except OSError:
        return {}
