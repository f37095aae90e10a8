"""What will take a slower way on these devices than the user would think, with the cure."""

from collections.abc import Iterator, Sequence
from typing import Final

from tiled.abi.formats import ETHERNET, IPV4, UDP, VLAN_TAG
from tiled.config.schema import InterfaceConfig
from tiled.providers.base import Advice
from tiled.providers.xdp import timestamps
from tiled.providers.xdp.device import Device
from tiled.providers.xdp.drivers import dotted
from tiled.providers.xdp.geometry import (
    MULTI_BUFFER,
    SHARING_QUEUES,
    Framing,
    mode_of_queue,
    once_attached,
    shares_the_pool,
)
from tiled.providers.xdp.modes import Mode, why_not_better
from tiled.words import counted

NO_ROOM: Final = (
    "the pools that zero copy needs do not fit /dev/shm (enlarge that, or give the card fewer "
    "queues with `ethtool -L`)"
)


def on_vlans(device: Device, *, sees_tags: bool) -> Iterator[Advice]:
    """`sees_tags` says whether the program can ask the driver for them."""
    text, cure = (
        f"{device.name} strips VLAN tags before XDP sees them",
        f"ethtool -K {device.quoted} rxvlan off",
    )
    if device.admits_stripped_frames and not sees_tags:
        peer = " If its peer has VLANs, turn `txvlan` off there too." * (device.driver == "veth")
        consequence = (
            "another VLAN's frames would pass as untagged. So it receives by the kernel path"
        )
        yield Advice(f"{text}, and {consequence}.{peer}", cure)
    elif device.tagging.has_vlans:
        yield Advice(f"{text}, so tagged packets take the kernel path.", cure)


def _on_long_frames(device: Device, framing: Framing) -> Iterator[Advice]:
    fast_mtu = framing.max_frame - ETHERNET - VLAN_TAG
    if fast_mtu < device.mtu:
        cure = (
            f"Linux {dotted(MULTI_BUFFER)} takes them on the fast path"
            if device.kernel < MULTI_BUFFER
            else "Send smaller ones"
        )
        yield Advice(
            f"on {device.name}, datagrams above {fast_mtu - IPV4 - UDP} bytes take the kernel "
            f"path. {cure}."
        )


def _on_queues(device: Device, mode: Mode, tiles: int) -> Iterator[Advice]:
    device = once_attached(device, mode)
    count = device.queues.receive
    if mode_of_queue(device, count - 1, mode) != mode:
        yield Advice(
            f"{device.driver} adds {counted(device.added_queues, 'queue')} to {device.name} "
            "for XDP, and "
            "their frames are copied, since zero copy there would crash the kernel.",
            device.with_queues(device.queues.most),
        )
    elif not shares_the_pool(device, count - 1, mode, tiles):
        yield Advice(
            f"{device.name} has {count} receive queues, and frames from all but the first "
            f"{max(SHARING_QUEUES, tiles)} are copied into the rings, to save kernel memory.",
            device.with_queues(tiles),
        )


def advise(
    devices: Sequence[Device],
    settings: InterfaceConfig,
    mode: Mode,
    framing: Framing,
    refused: str = "",
) -> Iterator[Advice]:
    """`refused` says what went wrong with the next better mode, if that was tried."""
    for device in devices:
        if settings.xdp_mode == "auto":
            yield from why_not_better(device, mode, refused)
        if device.known.passes_program_on and mode != "generic":
            yield Advice(
                f"frames that reach {device.name} through a VF take the kernel path. "
                'With one, set xdp_mode = "auto".'
            )
        yield from _on_long_frames(device, framing)
        yield from _on_queues(device, mode, settings.tiles)
        if mode != "generic":
            yield from timestamps.obstacles(device)
