"""The lab's cards. Each has a cable to a second card, which the guest gives to the peer."""

from typing import NamedTuple

from tests.card.profiles import LAB_PROFILES

VIRTIO = "virtio-net-pci,disable-legacy=on,iommu_platform=on"  # zero copy needs the DMA API
PEER_DEVICE = "e1000"
LARGEST_MTU = 9216


class Card(NamedTuple):
    driver: str
    device: str  # as QEMU's -device takes it; empty for a model of ours
    tap_queues: int = 0  # a hub has only one queue, so a card with more is plugged into a TAP
    peer_driver: str = "e1000"


CARDS = {
    "igb": Card("igb", "igb"),
    "virtio_net": Card("virtio_net", VIRTIO),
    "virtio_net_mq": Card("virtio_net", f"{VIRTIO},mq=on,vectors=10", tap_queues=4),
    "vmxnet3": Card("vmxnet3", "vmxnet3"),
    "e1000e": Card("e1000e", "e1000e"),
    **dict.fromkeys(LAB_PROFILES, Card("mlx5_core", "", peer_driver="virtio_net")),
}


def macs_of(name):
    """Of the card and of its peer. The guest finds them by these."""
    return [f"52:54:00:00:{list(CARDS).index(name):02x}:{end:02x}" for end in (1, 2)]


def plug_in_peer(name):
    """QEMU's arguments for the far end of a model's cable."""
    return ["-device", f"virtio-net-pci,netdev={name}_peer_cable,mac={macs_of(name)[1]},romfile="]


def plug_in(name, room):
    """QEMU's arguments. `room` is the network namespace that QEMU is to run in."""
    card, number = CARDS[name], list(CARDS).index(name)
    if card.tap_queues:
        room.ip(f"link add cable{number} up mtu {LARGEST_MTU} type bridge mcast_snooping 0")
    arguments = []
    ends = (name, card.device, card.tap_queues), (f"{name}_peer", PEER_DEVICE, 1)
    for end, ((label, device, queues), mac) in enumerate(zip(ends, macs_of(name), strict=True)):
        backend = f"hubport,hubid={number}"
        if card.tap_queues:
            tap = f"tap{number}-{end}"
            room.ip(
                f"tuntap add {tap} mode tap {'multi_queue' if queues > 1 else ''}",
                f"link set {tap} mtu {LARGEST_MTU} master cable{number} up",
            )
            backend = f"tap,ifname={tap},queues={queues},script=no,downscript=no"
        arguments += ["-netdev", f"{backend},id={label}_cable"]
        arguments += ["-device", f"{device},id={label},netdev={label}_cable,mac={mac},romfile="]
    return arguments
