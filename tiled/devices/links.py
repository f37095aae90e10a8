"""Facts about an interface, asked of the kernel: /sys/class/net may show another namespace."""

import fcntl
import os
import socket
import struct
from typing import Final, NamedTuple

from tiled.devices.sysfs import read, root
from tiled.errors import ResourceError

SIOCGIFFLAGS: Final = 0x8913
SIOCGIFMTU: Final = 0x8921
SIOCGIFHWADDR: Final = 0x8927
IFF_RUNNING: Final = 0x40
_NAME_SIZE: Final = 16


class Interface(NamedTuple):
    name: str
    number: int  # its index
    mtu: int
    mac: bytes
    has_link: bool
    members: tuple[int, ...]  # the indexes of a bond's members


def describe_interface(name: str) -> Interface:
    request = os.fsencode(name).ljust(40, b"\0")
    try:
        with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as kernel:
            flags, mtu, address = (
                fcntl.ioctl(kernel, question, request)[_NAME_SIZE:]
                for question in (SIOCGIFFLAGS, SIOCGIFMTU, SIOCGIFHWADDR)
            )
        members = read(root() / "class/net" / name / "bonding/slaves").split()
        return Interface(
            name=name,
            number=socket.if_nametoindex(name),
            mtu=struct.unpack_from("i", mtu)[0],
            mac=address[2:8],
            has_link=bool(struct.unpack_from("H", flags)[0] & IFF_RUNNING),
            members=tuple(map(socket.if_nametoindex, members)),
        )
    except OSError as error:
        raise ResourceError(f"cannot ask about the interface {name}: {error}.") from error
