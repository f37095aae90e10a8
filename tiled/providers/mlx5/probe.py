"""Whether the mlx5 provider can serve an interface, and what it needs to. Opens nothing."""

import socket
from typing import Final

from tiled.abi.formats import ETHERNET, VLAN_TAG
from tiled.abi.frames import CHUNK_SLACK
from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.host import Device, Port, port_of, sysfs
from tiled.host.links import describe_interface, read_losses
from tiled.providers.base import Link, Needs
from tiled.providers.mlx5 import backlog
from tiled.providers.mlx5 import layout as mlx5
from tiled.rdma import verbs
from tiled.shm.rings import odd_stride

TAGGED_HEADER: Final = ETHERNET + VLAN_TAG


def is_mlx5(device: Device) -> bool:
    return (device.driver or "").startswith("mlx5_core")  # a subfunction's is mlx5_core.sf


def link_named(name: str) -> Link:
    """For a command that has no mirror of the host."""
    found = describe_interface(name)
    return Link(name, found.index, found.mtu, found.mac, found.members)


def find_port(link: Link) -> Port:
    try:
        members = [socket.if_indextoname(index) for index in link.members]
    except OSError as error:
        raise ResourceError(f"a member of {link.name} has just gone. Try again.") from error
    device, port = port_of(link.name, members)
    if not is_mlx5(device):
        what = f"whose driver is {device.driver}" if device.driver else "a device in software"
        raise ResourceError(
            f"{link.name} belongs to {device.name}, {what}; "
            'the mlx5 provider needs a ConnectX-4 or later. Set provider = "xdp".'
        )
    return port


def probe(link: Link, settings: InterfaceConfig) -> Needs:
    find_port(link)
    verbs.library("mlx5dv")
    stride = odd_stride(link.mtu + TAGGED_HEADER + CHUNK_SLACK)
    requests = mlx5.striding_requests(settings.rx_depth, stride) * settings.wants_strides
    completions = backlog.room_for(max(settings.rx_depth, requests << mlx5.STRIDES_SHIFT))
    for_completions = -(-completions // stride)
    return Needs(
        stride=stride,
        max_frame=stride - CHUNK_SLACK,  # all of it: the pool outlives a small rise of the MTU
        rx_chunks=settings.rx_depth,
        tx_chunks=for_completions + settings.tx_depth,
        queue_chunks=for_completions,
        private_memory=(requests * mlx5.STRIDE << mlx5.STRIDES_SHIFT) + completions,
        needs_trial=True,
        setup_capabilities=("net_raw",),
        steering_capabilities=("net_raw", "ipc_lock"),  # the second, if it has that, for send rings
        system_calls=("ioctl",),
        events=mlx5.EVENTS,
    )


def upstream(link: Link) -> dict[str, int]:
    """The card counts for the whole port, so another program's queues are included."""
    try:
        port = find_port(link)
    except ResourceError:
        return {}
    losses = {"card_error": sum(read_losses(index)[1] for index in link.members or (link.index,))}
    text = sysfs.read(sysfs.port_folder(port) / "hw_counters/out_of_buffer")
    return losses | ({"card_no_buffer": int(text)} if text.isdecimal() else {})


def leaner(link: Link, settings: InterfaceConfig, needs: Needs) -> None:
    """Its pools are as small as the settings allow."""
