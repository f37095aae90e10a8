"""Asks the kernel which interface each RDMA port has: sysfs does not say so for representors."""

import os
import struct
from typing import Final

from tiled.host.netlink import HEADER, Netlink, attribute, attributes

# From the kernel's rdma/rdma_netlink.h.
NETLINK_RDMA: Final = 20
RDMA_NLDEV_CMD_GET: Final = 5 << 10 | 1
RDMA_NLDEV_CMD_PORT_GET: Final = 5 << 10 | 5
ATTR_DEV_INDEX: Final = 1
ATTR_DEV_NAME: Final = 2
ATTR_PORT_INDEX: Final = 3
ATTR_NDEV_NAME: Final = 51


def _dump(kernel: Netlink, command: int, body: bytes = b"") -> list[dict[int, bytes]]:
    return [attributes(message[HEADER.size :]) for message in kernel.dump(command, body)]


def _text(value: bytes) -> str:
    return os.fsdecode(value.rstrip(b"\0"))


def ask(kernel: Netlink) -> dict[tuple[str, int], str]:
    interfaces = {}
    for device in _dump(kernel, RDMA_NLDEV_CMD_GET):
        which = attribute(ATTR_DEV_INDEX, device[ATTR_DEV_INDEX])
        for port in _dump(kernel, RDMA_NLDEV_CMD_PORT_GET, which):
            if ATTR_NDEV_NAME in port:
                (number,) = struct.unpack("=I", port[ATTR_PORT_INDEX])
                interfaces[_text(device[ATTR_DEV_NAME]), number] = _text(port[ATTR_NDEV_NAME])
    return interfaces


def port_interfaces() -> dict[tuple[str, int], str]:
    """Interfaces by device and port. Empty where the kernel has no RDMA netlink."""
    try:
        with Netlink(NETLINK_RDMA) as kernel:
            return ask(kernel)
    except OSError:
        return {}
