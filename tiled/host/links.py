"""Facts about an interface, asked over netlink: /sys/class/net may show another namespace."""

import os
import socket
import struct
from typing import Final, NamedTuple

from tiled.errors import ResourceError
from tiled.host.netlink import HEADER, Netlink, attribute, attributes

# From linux/rtnetlink.h and linux/if_link.h.
RTM_GETLINK: Final = 18
LINK_HEAD: Final = struct.Struct("=2xHiI4x")  # struct ifinfomsg: hardware type, index, flags
IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_LINK, IFLA_MASTER, IFLA_LINKINFO = 1, 3, 4, 5, 10, 18
IFLA_INFO_KIND: Final = 1
IFF_RUNNING: Final = 0x40
ARPHRD_ETHER: Final = 1


class Interface(NamedTuple):
    name: str
    number: int  # its index
    mtu: int
    mac: bytes  # empty unless it is Ethernet
    has_link: bool
    kind: str  # "veth", "bond" and the like; empty unless software made it
    members: tuple[int, ...]  # the indexes of a bond's members
    attributes: dict[int, bytes]  # all that the kernel said, by IFLA number


def members_of(kernel: Netlink, bond: int) -> tuple[int, ...]:
    request = LINK_HEAD.pack(0, 0, 0) + attribute(IFLA_MASTER, struct.pack("=I", bond))
    links = kernel.dump(RTM_GETLINK, request)
    return tuple(sorted(LINK_HEAD.unpack_from(link, HEADER.size)[1] for link in links))


def _kind(found: dict[int, bytes]) -> bytes:
    return attributes(found.get(IFLA_LINKINFO, b"")).get(IFLA_INFO_KIND, b"").rstrip(b"\0")


def has_vlans(index: int) -> bool:
    with Netlink() as kernel:
        links = kernel.dump(RTM_GETLINK, LINK_HEAD.pack(0, 0, 0))
    every = (attributes(link[HEADER.size + LINK_HEAD.size :]) for link in links)
    lower = struct.pack("=I", index)
    return any(_kind(each) == b"vlan" and each.get(IFLA_LINK) == lower for each in every)


def interface_at(index: int) -> Interface:
    """Raises OSError as the kernel says."""
    with Netlink() as kernel:
        (message,) = kernel.request(RTM_GETLINK, LINK_HEAD.pack(0, index, 0))
        hardware, _, flags = LINK_HEAD.unpack_from(message, HEADER.size)
        found = attributes(message[HEADER.size + LINK_HEAD.size :])
        kind = _kind(found)
        return Interface(
            name=os.fsdecode(found[IFLA_IFNAME].rstrip(b"\0")),
            number=index,
            mtu=struct.unpack("=I", found[IFLA_MTU])[0],
            mac=found[IFLA_ADDRESS] if hardware == ARPHRD_ETHER else b"",
            has_link=bool(flags & IFF_RUNNING),
            kind=kind.decode(),
            members=members_of(kernel, index) if kind == b"bond" else (),
            attributes=found,
        )


def describe_interface(name: str) -> Interface:
    try:
        return interface_at(socket.if_nametoindex(name))
    except OSError as error:
        raise ResourceError(f"cannot ask about the interface {name}: {error}.") from error
