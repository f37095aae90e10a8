"""Facts about a network device, from netlink and ethtool: /sys may show another namespace."""

import os
import re
import shlex
import socket
import struct
from dataclasses import dataclass
from typing import Final

from tiled.errors import ResourceError
from tiled.host import sysfs
from tiled.host.ethtool import SIOCETHTOOL, ask_driver
from tiled.host.links import (
    IFLA_LINK,
    IFLA_LINKINFO,
    INFO_KIND,
    LINK_HEAD,
    RTM_GETLINK,
    attributes_of,
    message_of,
    parse_link,
)
from tiled.host.netlink import Netlink, attribute, attributes
from tiled.providers.base import Link
from tiled.providers.xdp import bpf
from tiled.providers.xdp.btf import KERNEL_TYPES
from tiled.providers.xdp.drivers import DRIVERS, UNKNOWN, Driver, Version
from tiled.providers.xdp.features import Features, read_features

SIOCGHWTSTAMP: Final = 0x89B1
ETHTOOL_GDRVINFO, ETHTOOL_GRINGPARAM, ETHTOOL_GFLAGS = 0x03, 0x10, 0x25
ETHTOOL_GCHANNELS, ETHTOOL_GET_TS_INFO = 0x3C, 0x41
ETHTOOL_GSTRINGS, ETHTOOL_GFEATURES, ETH_SS_FEATURES = 0x1B, 0x3A, 4
ETH_FLAG_RXVLAN, ETH_FLAG_LRO = 1 << 8, 1 << 15
HWTSTAMP_FILTER_ALL: Final = 1
VIRTIO_F_ACCESS_PLATFORM: Final = 33
_DRVINFO: Final = struct.Struct("=4x32s64x32s64x")  # the driver, and the address on its bus

IFLA_PROMISCUITY, IFLA_XDP = 30, 43
IFLA_XDP_DRV_PROG_ID, IFLA_XDP_SKB_PROG_ID = 5, 6

KERNEL: Final[Version] = tuple(int(part) for part in re.findall(r"\d+", os.uname().release)[:2])


@dataclass(frozen=True)
class Queues:
    receive: int = 1
    send: int = 1
    most: int = 1  # that `ethtool -L` could give
    combined: bool = False


@dataclass(frozen=True)
class Tagging:
    """What a card does with the frames of VLANs."""

    strips: bool = False  # before XDP sees them. The rest is not asked of a card that does not.
    has_vlans: bool = False
    has_filter_on: bool = False


@dataclass(frozen=True)
class Device:
    name: str
    index: int
    driver: str
    mtu: int = 1500
    queues: Queues = Queues()
    added_queues: int = 0  # the last of those, which the driver has only while it has our program
    kernel: Version = KERNEL
    reported: Features | None = None
    is_ethernet: bool = True
    is_virtual: bool = False  # made by software: veth, macvlan, a bridge and the like
    ring: int = 0  # the buffers in each of the card's own receive rings
    has_lro: bool = False
    has_hardware_gro: bool = False
    has_dma_api: bool = True
    tagging: Tagging = Tagging()
    clock: int = -1  # the number of its PTP clock
    stamps_all: bool = False  # the card has been told to put a time on every frame
    program: int = 0  # the id of the XDP program on it

    @property
    def known(self) -> Driver:
        return DRIVERS.get(self.driver, UNKNOWN)

    @property
    def features(self) -> Features:
        """The driver's own word where the kernel has it, since distributions backport."""
        known = self.known
        versions = known.native, known.multi_buffer, known.zero_copy
        redirects, multi_buffer, zero_copy = (self.kernel >= each for each in versions)
        return self.reported or Features(redirects, multi_buffer, zero_copy)

    def tells_of_tags(self, mode: str) -> bool:
        """Whether a program in that mode can ask the driver for a frame's stripped tag."""
        return mode != "generic" and self.features.vlan_tags and KERNEL_TYPES.exists()

    @property
    def admits_stripped_frames(self) -> bool:
        """Whether a frame of some VLAN may come in with no tag in it."""
        tagging = self.tagging
        refuses_all = self.known.filters_vlans and tagging.has_filter_on and not tagging.has_vlans
        return tagging.strips and not refuses_all

    @property
    def quoted(self) -> str:
        """The name, for a command that the user may paste."""
        return shlex.quote(self.name)

    def with_queues(self, count: int) -> str:
        """The command that gives it so many."""
        counts = f"combined {count}" if self.queues.combined else f"rx {count} tx {count}"
        return f"ethtool -L {self.quoted} {counts}"


def _ethtool(control: socket.socket, name: str, command: int, words: int) -> tuple[int, ...]:
    return struct.unpack(f"={words}i", ask_driver(control, name, SIOCETHTOOL, command, 4 * words))


def read_queues(control: socket.socket, name: str) -> Queues:
    """`control` is any socket of the device's network namespace."""
    channels = _ethtool(control, name, ETHTOOL_GCHANNELS, 9)
    _, most_receive, _, _, most_combined, receive, send, _, combined = channels
    counts = receive + combined, send + combined, most_combined or most_receive
    return Queues(max(counts[0], 1), max(counts[1], 1), max(counts[2], 1), most_combined > 0)


def _offers_access_platform(bus_address: str) -> bool:
    """A PCI function is the same in every namespace. Its feature bits are one digit each."""
    files = (sysfs.root() / "bus/pci/devices" / bus_address).glob("virtio*/features")
    return any(sysfs.read(file)[VIRTIO_F_ACCESS_PLATFORM:].startswith("1") for file in files)


def _stamps_all(control: socket.socket, name: str) -> bool:
    """ice answers EIO while its PTP is not ready, and idpf EPERM while the link is down."""
    try:
        _, _, receive_filter = struct.unpack("=3i", ask_driver(control, name, SIOCGHWTSTAMP, 0, 12))
    except OSError:
        return False
    return bool(receive_filter == HWTSTAMP_FILTER_ALL)


def _is_on(control: socket.socket, name: str, feature: bytes) -> bool:
    """Each kernel numbers its features anew, so their names are asked for too."""
    blocks = _ethtool(control, name, ETHTOOL_GFEATURES, 2)[1]
    head = struct.pack("=I", ETH_SS_FEATURES)
    texts = ask_driver(control, name, SIOCETHTOOL, ETHTOOL_GSTRINGS, 12 + 32 * 32 * blocks, head)
    names = [text.rstrip(b"\0") for (text,) in struct.iter_unpack("32s", texts[12:])]
    if feature not in names:
        return False
    block, bit = divmod(names.index(feature), 32)
    head = struct.pack("=I", blocks)
    states = ask_driver(control, name, SIOCETHTOOL, ETHTOOL_GFEATURES, 8 + 16 * blocks, head)
    return bool(struct.unpack_from("=8xI", states, 8 + 16 * block)[0] >> bit & 1)


def read_tagging(
    control: socket.socket, kernel: Netlink, name: str, index: int, upper: int
) -> Tagging:
    """It opens nothing, so a worker may ask again. `upper` is the device's bond, or itself."""
    if not _ethtool(control, name, ETHTOOL_GFLAGS, 2)[1] & ETH_FLAG_RXVLAN:
        return Tagging()
    only_vlans = attribute(IFLA_LINKINFO, attribute(INFO_KIND, b"vlan\0"))
    has_vlans = False
    for message in kernel.dump(RTM_GETLINK, LINK_HEAD.pack(0, 0, 0) + only_vlans):
        under = int.from_bytes(attributes_of(message).get(IFLA_LINK, b""), "little")
        has_vlans |= under == upper and bool((link := parse_link(message)) and link.kind == "vlan")
    (own,) = kernel.request(RTM_GETLINK, LINK_HEAD.pack(0, index, 0))
    is_promiscuous = any(attributes_of(own).get(IFLA_PROMISCUITY, b""))
    filters = _is_on(control, name, b"rx-vlan-filter") and not _is_on(control, name, b"rx-all")
    return Tagging(True, has_vlans, filters and not is_promiscuous)


def describe(index: int, upper: int = 0) -> Device:
    """`upper` is the bond that it is a member of."""
    message, reported = message_of(index), read_features(index)
    interface = parse_link(message)
    assert interface is not None
    name = interface.name
    xdp = attributes(attributes_of(message).get(IFLA_XDP, b""))
    program = xdp.get(IFLA_XDP_DRV_PROG_ID) or xdp.get(IFLA_XDP_SKB_PROG_ID) or b""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as control, Netlink() as kernel:
        about = _DRVINFO.unpack(
            ask_driver(control, name, SIOCETHTOOL, ETHTOOL_GDRVINFO, _DRVINFO.size)
        )
        driver, bus_address = (os.fsdecode(text.partition(b"\0")[0]) for text in about)
        flags = _ethtool(control, name, ETHTOOL_GFLAGS, 2)[1]
        known = DRIVERS.get(driver, UNKNOWN)
        has_clock = bool(reported and reported.timestamps and known.has_clock)
        return Device(
            name=name,
            index=index,
            driver=driver,
            mtu=interface.mtu,
            queues=read_queues(control, name),
            reported=reported,
            is_ethernet=bool(interface.mac),
            is_virtual=bool(interface.kind),
            ring=_ethtool(control, name, ETHTOOL_GRINGPARAM, 9)[5],
            has_lro=bool(flags & ETH_FLAG_LRO),
            has_hardware_gro=_is_on(control, name, b"rx-gro-hw"),
            has_dma_api=not known.needs_dma_api or _offers_access_platform(bus_address),
            tagging=read_tagging(control, kernel, name, index, upper or index),
            clock=_ethtool(control, name, ETHTOOL_GET_TS_INFO, 11)[2] if has_clock else -1,
            stamps_all=has_clock and _stamps_all(control, name),
            program=int.from_bytes(program, "little"),
        )


def devices_of(link: Link) -> list[Device]:
    """The devices that have the queues: a bond's members, or else the interface itself."""
    try:
        return [describe(index, link.index) for index in link.members or (link.index,)]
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
