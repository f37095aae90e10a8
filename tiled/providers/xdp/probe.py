"""Whether AF_XDP can serve an interface, and what it needs to."""

import errno
import socket
from collections.abc import Sequence
from typing import Final

from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.host.links import read_losses
from tiled.providers.base import Link, Needs
from tiled.providers.xdp import bpf, geometry
from tiled.providers.xdp.advice import NO_ROOM, advise, on_vlans
from tiled.providers.xdp.device import KERNEL, Device, devices_of, occupied
from tiled.providers.xdp.layout import AF_XDP, EVENTS
from tiled.providers.xdp.modes import expected_mode
from tiled.providers.xdp.permission import setup_capabilities

# The first kernels that have:
XDP_LINKS_AND_SHARED_UMEM: Final = (5, 10)
MAP_UPDATES_WITHOUT_CAP_BPF: Final = (5, 19)


def check_kernel() -> None:
    if KERNEL < XDP_LINKS_AND_SHARED_UMEM:
        raise ResourceError(
            f"the xdp provider needs Linux 5.10, and this is {KERNEL[0]}.{KERNEL[1]}. "
            'Upgrade the kernel, or set provider = "socket".'
        )
    try:
        socket.socket(AF_XDP, socket.SOCK_RAW).close()
    except OSError as error:
        if error.errno == errno.EAFNOSUPPORT:  # a lack of privilege is for the caller to explain
            raise ResourceError(
                "AF_XDP sockets are not available: the kernel lacks CONFIG_XDP_SOCKETS, or a "
                'sandbox forbids them. Use another kernel, or set provider = "socket".'
            ) from error


def check_device(device: Device, tiles: int) -> None:
    if not device.is_ethernet:
        raise ResourceError(
            f'{device.name} is not Ethernet, which the xdp provider needs. Set provider = "socket".'
        )
    queues = device.queues
    if tiles > (usable := min(queues.receive, queues.send)):
        cure = (
            f"Run `{device.with_queues(tiles)}`, or set tiles = {usable}."
            if tiles <= queues.most
            else f"It can have at most {queues.most}: set tiles = {usable}."
        )
        raise ResourceError(
            f"{tiles} tiles need a queue each, and {device.name} has {usable}. {cure}"
        )


def probe(link: Link, settings: InterfaceConfig) -> Needs:
    check_kernel()
    devices = devices_of(link)
    for device in devices:
        check_device(device, settings.tiles)
        # One that may be ours may be a worker's that is about to end: `open_card` waits for that.
        if device.program and bpf.program_name(device.program) not in (bpf.NAME, None):
            raise occupied(device)
    return needs_of(devices, settings)


def leaner(link: Link, settings: InterfaceConfig, needs: Needs) -> Needs | None:
    if needs.mode == "zero-copy" and settings.xdp_mode == "auto":
        return needs_of(devices_of(link), settings, is_lean=True)
    return None


def needs_of(devices: Sequence[Device], settings: InterfaceConfig, is_lean: bool = False) -> Needs:
    mode = "copy" if is_lean else expected_mode(devices, settings)
    stride = geometry.stride_for(devices, mode)
    framing = geometry.framing_for(devices, mode, stride)
    attached = [geometry.once_attached(device, mode) for device in devices]
    chunks = geometry.chunks_for(attached, mode, settings)
    return Needs(
        stride=stride,
        max_frame=framing.max_frame,
        rx_chunks=chunks.shared,
        tx_chunks=chunks.private + settings.tx_depth * framing.send_buffer(stride),
        queue_chunks=chunks.private,
        takes_any_pool=True,  # the sockets share out the chunks, and frames may take several
        keeps_pool_private=mode == "zero-copy" and settings.xdp_mode == "auto",
        kernel_memory=geometry.kernel_memory(attached, mode, stride, settings),
        mode=mode,
        advice=(
            *advise(devices, settings, mode, framing, NO_ROOM * is_lean),
            *(
                each
                for device in devices
                for each in on_vlans(device, sees_tags=device.tells_of_tags(mode))
            ),
        ),
        is_lean=is_lean,
        setup_capabilities=setup_capabilities(),
        steering_capabilities=() if KERNEL >= MAP_UPDATES_WITHOUT_CAP_BPF else ("bpf",),
        system_calls=("bpf",),
        events=EVENTS,
    )


def upstream(link: Link) -> dict[str, int]:
    losses = [read_losses(index) for index in link.members or (link.index,)]
    return {
        "card_no_buffer": sum(missed for missed, _ in losses),
        "card_error": sum(errors for _, errors in losses),
    }
