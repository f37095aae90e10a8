"""Questions to an interface's driver."""

import ctypes
import errno
import fcntl
import os
import socket
import struct
from contextlib import suppress
from typing import Final

from tiled.host.links import LinkInfo

SIOCETHTOOL, ETHTOOL_GSET = 0x8946, 1
SETTINGS: Final = struct.Struct("=12xH14xH14x")  # struct ethtool_cmd: the speed's two halves
SPEED_UNKNOWN: Final = 0xFFFFFFFF
WITHOUT_WIRE: Final = ("veth", "tun")  # these make their speed up


def ask_driver(
    control: socket.socket, name: str, request: int, command: int, size: int, rest: bytes = b""
) -> bytes:
    """The answer, or zeros if the driver has none."""
    answer = ctypes.create_string_buffer(struct.pack("=I", command) + rest, size)
    try:
        fcntl.ioctl(
            control, request, struct.pack("16sP16x", os.fsencode(name), ctypes.addressof(answer))
        )
    except OSError as error:
        if error.errno not in (errno.EOPNOTSUPP, errno.EINVAL):
            raise
    return answer.raw


def line_rate(link: LinkInfo) -> int:
    """In bits a second; 0 if it has none, or none yet."""
    if link.kind not in WITHOUT_WIRE:
        with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control:
            answer = ask_driver(control, link.name, SIOCETHTOOL, ETHTOOL_GSET, SETTINGS.size)
            low, high = SETTINGS.unpack(answer)
            megabits: int = high << 16 | low
            return 0 if megabits == SPEED_UNKNOWN else megabits * 10**6
    return 0
