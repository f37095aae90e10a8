"""The card's receive timestamps: whether they can be had, and the clock that they are from.

tiled never tells a card to stamp frames: there is one setting for the whole host, and PTP needs it.
"""

import functools
import os
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Final

from tiled.providers.base import Advice
from tiled.providers.clock import CardClock
from tiled.providers.xdp.btf import KERNEL_TYPES
from tiled.providers.xdp.device import Device

NANOSECOND_KHZ: Final = 1_000_000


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
