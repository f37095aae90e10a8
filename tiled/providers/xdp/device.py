"""Facts about a network device, from netlink and ethtool: /sys may show another namespace."""

import ctypes
import errno
import fcntl
import os
import re
import shlex
import socket
import struct
from dataclasses import dataclass
from typing import Final

from tiled.devices.links import interface_at
from tiled.errors import ResourceError
from tiled.netlink import attributes
from tiled.providers.base import Link
from tiled.providers.xdp import bpf

SIOCETHTOOL: Final = 0x8946
ETHTOOL_GDRVINFO, ETHTOOL_GFLAGS, ETHTOOL_GCHANNELS = 0x03, 0x25, 0x3C
ETH_FLAG_RXVLAN: Final = 1 << 8
_DRVINFO_BYTES: Final = 196

IFLA_STATS64, IFLA_XDP = 23, 43
IFLA_XDP_DRV_PROG_ID, IFLA_XDP_SKB_PROG_ID = 5, 6
_RX_ERRORS, _RX_MISSED_ERRORS = 4, 15  # in struct rtnl_link_stats64

KERNEL: Final = tuple(int(part) for part in re.findall(r"\d+", os.uname().release)[:2])


@dataclass(frozen=True)
class Queues:
    receive: int = 1
    send: int = 1
    most: int = 1  # that `ethtool -L` could give
    combined: bool = False


@dataclass(frozen=True)
class Device:
    name: str
    index: int
    is_ethernet: bool
    is_virtual: bool  # made by software: veth, macvlan, a bridge and the like
    driver: str
    queues: Queues
    strips_vlan_tags: bool
    program: int  # the id of the XDP program on it, or 0

    @property
    def quoted(self) -> str:
        """The name, for a command that the user may paste."""
        return shlex.quote(self.name)

    def with_queues(self, count: int) -> str:
        """The command that gives it so many."""
        counts = f"combined {count}" if self.queues.combined else f"rx {count} tx {count}"
        return f"ethtool -L {self.quoted} {counts}"


def _ethtool(control: socket.socket, name: str, command: int, size: int) -> bytes:
    """The answer, or zeros if the driver has none."""
    answer = ctypes.create_string_buffer(struct.pack("=I", command), size)
    request = struct.pack("16sP16x", os.fsencode(name), ctypes.addressof(answer))
    try:
        fcntl.ioctl(control, SIOCETHTOOL, request)
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise
    return answer.raw


def read_queues(control: socket.socket, name: str) -> Queues:
    """`control` is any socket of the device's network namespace."""
    channels = struct.unpack("=9I", _ethtool(control, name, ETHTOOL_GCHANNELS, 36))
    _, most_receive, _, _, most_combined, receive, send, _, combined = channels
    counts = receive + combined, send + combined, most_combined or most_receive
    return Queues(max(counts[0], 1), max(counts[1], 1), max(counts[2], 1), most_combined > 0)


def read_losses(index: int) -> tuple[int, int]:
    """How many frames the card missed for lack of a buffer, and how many were bad."""
    counters = struct.unpack_from("=16Q", interface_at(index).attributes[IFLA_STATS64])
    return counters[_RX_MISSED_ERRORS], counters[_RX_ERRORS]


def describe(index: int) -> Device:
    interface = interface_at(index)
    name = interface.name
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as control:
        driver = _ethtool(control, name, ETHTOOL_GDRVINFO, _DRVINFO_BYTES)[4:36]
        _, flags = struct.unpack("=2I", _ethtool(control, name, ETHTOOL_GFLAGS, 8))
        queues = read_queues(control, name)
    xdp = attributes(interface.attributes.get(IFLA_XDP, b""))
    program = xdp.get(IFLA_XDP_DRV_PROG_ID) or xdp.get(IFLA_XDP_SKB_PROG_ID) or bytes(4)
    return Device(
        name=name,
        index=index,
        is_ethernet=bool(interface.mac),
        is_virtual=bool(interface.kind),
        driver=driver.partition(b"\0")[0].decode(errors="replace"),
        queues=queues,
        strips_vlan_tags=bool(flags & ETH_FLAG_RXVLAN),
        program=struct.unpack("=I", program)[0],
    )


def devices_of(link: Link) -> list[Device]:
    """The devices that have the queues: a bond's members, or else the interface itself."""
    try:
        return [describe(index) for index in link.members or (link.index,)]
    except OSError as error:
        raise ResourceError(f"cannot read the state of {link.name}: {error.strerror}.") from error


def occupied(device: Device) -> ResourceError:
    """The error for a device that has someone else's program."""
    name = bpf.program_name(device.program)
    program = f"{name!r} (id {device.program})" if name else f"with id {device.program}"
    if name == bpf.NAME:
        cure = "Another tiled daemon serves the interface: stop it"
    else:
        cure = (
            f"`bpftool prog show id {device.program}` shows whose it is. Stop its owner or "
            f"remove it (`xdp-loader unload --all {device.quoted}`)"
        )
    return ResourceError(
        f"{device.name} already has the XDP program {program}, and tiled leaves it in place. "
        f'{cure}, or set provider = "socket".'
    )
