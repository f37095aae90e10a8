"""Whether AF_XDP can serve an interface, and what it needs to."""

import errno
import socket
from typing import Final

from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.providers.base import Link, Needs
from tiled.providers.xdp import bpf
from tiled.providers.xdp.device import KERNEL, Device, devices_of, occupied, read_losses
from tiled.providers.xdp.layout import AF_XDP, EVENTS, HEADROOM

SMALL_CHUNK, LARGE_CHUNK = 2048, 4096  # the only sizes that AF_XDP takes
FRAMING: Final = 26  # what drivers allow around the MTU: Ethernet, two tags and the CRC

# The first kernels that have:
XDP_LINKS_AND_SHARED_UMEM: Final = (5, 10)
MAP_UPDATES_WITHOUT_CAP_BPF: Final = (5, 19)
REDIRECT_OF_SEVERAL_BUFFERS: Final = (6, 6)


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
    # An older kernel drops a redirected frame that the driver spread over two buffers, as
    # drivers do from about 3,000 bytes. With small chunks, such frames are never redirected.
    large = link.mtu + FRAMING > SMALL_CHUNK - HEADROOM and KERNEL >= REDIRECT_OF_SEVERAL_BUFFERS
    stride = LARGE_CHUNK if large else SMALL_CHUNK
    sockets = sum(-(-device.queues.receive // settings.tiles) for device in devices)
    return Needs(
        stride=stride,
        max_frame=stride - HEADROOM,
        rx_chunks=settings.rx_depth * sockets,
        tx_chunks=settings.tx_depth,
        takes_any_pool=True,  # the sockets share the chunks, and longer frames go to the kernel
        setup_capabilities=("net_raw", "net_admin", "bpf"),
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
