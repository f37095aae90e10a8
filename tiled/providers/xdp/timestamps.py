"""The card's receive timestamps: the kernel function that gives them, and the clock they are from.

tiled never tells a card to stamp frames: there is one setting for the whole host, and PTP needs it.
"""

import functools
import os
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Final

from tiled.providers.base import Advice
from tiled.providers.clock import CardClock
from tiled.providers.xdp.device import Device

KERNEL_TYPES: Final = Path("/sys/kernel/btf/vmlinux")
FUNCTION: Final = b"bpf_xdp_metadata_rx_timestamp\0"
NANOSECOND_KHZ: Final = 1_000_000

# From linux/btf.h.
BTF_HEADER: Final = struct.Struct("=4x5I")  # its size; the offset and size of types, and of names
BTF_TYPE: Final = struct.Struct("=IHxB4x")  # name, number of members, kind
BTF_KIND_FUNC: Final = 12
_AFTER_TYPE: Final = {1: 4, 3: 12, 14: 4, 17: 4}  # bytes, by kind
_PER_MEMBER: Final = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}


@functools.cache
def function_id() -> int:
    """By which a program calls the driver for a frame's time."""
    data = KERNEL_TYPES.read_bytes()
    header, types, size, names, _ = BTF_HEADER.unpack_from(data)
    at, number = header + types, 1
    while at < header + types + size:
        name, members, kind = BTF_TYPE.unpack_from(data, at)
        kind &= 0x1F
        if kind == BTF_KIND_FUNC and data.startswith(FUNCTION, header + names + name):
            return number
        at += BTF_TYPE.size + _AFTER_TYPE.get(kind, 0) + members * _PER_MEMBER.get(kind, 0)
        number += 1
    raise FileNotFoundError(f"{KERNEL_TYPES} does not name {FUNCTION[:-1].decode()}")


def _clock_file(device: Device) -> str:
    return f"/dev/ptp{device.clock}"


def from_the_host(device: Device, cause: str, cure: str | None = None) -> Advice:
    return Advice(f"timestamps on {device.name} are the host's, since {cause}.", cure)


def obstacles(device: Device) -> Iterator[Advice]:
    """Why frames get the host's time, although the driver offers the card's."""
    if device.clock < 0:
        return
    if not KERNEL_TYPES.exists():
        yield from_the_host(device, "the kernel was built without CONFIG_DEBUG_INFO_BTF")
    elif not device.stamps_all:
        cure = f"hwstamp_ctl -i {device.quoted} -r 1"
        yield from_the_host(device, "the card has not been told to stamp every frame", cure)
    elif not os.access(path := _clock_file(device), os.R_OK, effective_ids=True):
        yield from_the_host(device, "this user cannot read the card's clock", f"chmod a+r {path}")


def open_clock(stack: ExitStack, device: Device) -> CardClock | None:
    if device.clock < 0 or any(obstacles(device)):
        return None
    fd = os.open(_clock_file(device), os.O_RDONLY)
    stack.callback(os.close, fd)
    clock_id = ~fd << 3 | 3  # FD_TO_CLOCKID
    time.clock_gettime_ns(clock_id)  # gve has a clock that cannot be read
    return CardClock(functools.partial(time.clock_gettime_ns, clock_id), NANOSECOND_KHZ)
