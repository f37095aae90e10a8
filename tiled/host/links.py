"""The one parser of the kernel's link messages. /sys/class/net may show another namespace.

It is not pyroute2's, since workers use it too, and that import would slow each one's start.
"""

import os
import struct
from contextlib import suppress
from typing import Any, Final

from msgspec import Struct, structs

from tiled.errors import ResourceError
from tiled.host.netlink import HEADER, Netlink, attribute, attributes

# From linux/rtnetlink.h, linux/if_link.h and linux/if_tunnel.h.
RTM_GETLINK: Final = 18
LINK_HEAD: Final = struct.Struct("=2xHiI4x")  # struct ifinfomsg: hardware type, index, flags
IFLA_ADDRESS, IFLA_IFNAME, IFLA_MTU, IFLA_LINK, IFLA_MASTER, IFLA_LINKINFO = 1, 3, 4, 5, 10, 18
IFLA_LINK_NETNSID, IFLA_CARRIER_DOWN_COUNT, IFLA_ALT_IFNAME = 37, 48, 53
IFLA_STATS64, _RX_ERRORS, _RX_MISSED_ERRORS = 23, 4, 15  # the last two in struct rtnl_link_stats64
INFO_KIND, INFO_DATA, INFO_SLAVE_KIND, INFO_SLAVE_DATA = 1, 2, 4, 5
VLAN_ID, VLAN_EGRESS_QOS, VLAN_PROTOCOL = 1, 3, 5
GRE_LINK, GRE_IFLAGS, GRE_OFLAGS, GRE_IKEY, GRE_OKEY, GRE_LOCAL, GRE_REMOTE = range(1, 8)
GRE_TTL, GRE_TOS, GRE_PMTUDISC, GRE_ENCAP_TYPE, GRE_IGNORE_DF, GRE_FWMARK = 8, 9, 10, 14, 19, 20
BOND_MODE, BOND_ACTIVE_SLAVE, BOND_SLAVE_STATE, BOND_SLAVE_MII_STATUS = 1, 2, 1, 2
IFF_UP, IFF_RUNNING, IFF_LOWER_UP = 0x1, 0x40, 0x10000
ARPHRD_ETHER: Final = 1
ETH_P_8021Q: Final = b"\x81\x00"
GRE_KEY: Final = 0x2000
TOS_INHERIT: Final = 1
# The other modes rewrite MACs, or do not keep a flow on one member.
BOND_ACTIVE_BACKUP, BOND_XOR, BOND_8023AD = 1, 2, 4
BOND_STATE_ACTIVE = BOND_LINK_UP = 0

Attributes = dict[int, bytes]


class Tunnel(Struct, frozen=True):
    """GRE in IPv4."""

    local: bytes  # zeros: any
    remote: bytes
    in_key: int  # -1 for none
    out_key: int
    link: int
    ttl: int
    tos: int  # -1: inherit
    discovers_mtu: bool
    ignores_df: bool
    plain: bool  # to one peer, with no checksum, sequence number, mark or further wrapping


class LinkInfo(Struct, frozen=True):
    name: str
    index: int
    mtu: int
    mac: bytes
    up: bool  # administratively
    running: bool  # it has a carrier
    kind: str = ""
    state: int = 0  # the flags whose change makes the kernel change routes
    master: int = 0
    in_vrf: bool = False
    parent: int = 0  # of a VLAN that we can tag for
    vlan: int = -1
    tunnel: Tunnel | None = None
    bond_mode: int = -1
    active_member: int = 0  # as an active-backup bond names it
    carries: bool = False  # as a member of a bond
    members: tuple[int, ...] = ()
    active_members: tuple[int, ...] = ()

    @property
    def is_ethernet(self) -> bool:
        """Whether a frame with its MAC, put on its wire, is what the kernel would have sent."""
        plain_bond = self.bond_mode in (-1, BOND_ACTIVE_BACKUP, BOND_XOR, BOND_8023AD)
        return bool(self.mac) and plain_bond and not self.in_vrf and self.kind != "vlan"


def _number(found: Attributes, kind: int) -> int:
    return int.from_bytes(found.get(kind, b""), "little")


def _text(found: Attributes, kind: int) -> str:
    return os.fsdecode(found.get(kind, b"").rstrip(b"\0"))


def _tunnel(data: Attributes, elsewhere: bool) -> Tunnel:
    in_flags, out_flags, in_key, out_key = (
        int.from_bytes(data.get(kind, b"")) for kind in (GRE_IFLAGS, GRE_OFLAGS, GRE_IKEY, GRE_OKEY)
    )
    remote, tos = data.get(GRE_REMOTE, bytes(4)), _number(data, GRE_TOS)
    wraps_or_marks = _number(data, GRE_ENCAP_TYPE) or _number(data, GRE_FWMARK)
    extras = (in_flags | out_flags) & ~GRE_KEY or wraps_or_marks
    return Tunnel(
        local=data.get(GRE_LOCAL, bytes(4)),
        remote=remote,
        in_key=in_key if in_flags & GRE_KEY else -1,
        out_key=out_key if out_flags & GRE_KEY else -1,
        link=_number(data, GRE_LINK),
        ttl=_number(data, GRE_TTL),
        tos=-1 if tos & TOS_INHERIT else tos,
        discovers_mtu=bool(_number(data, GRE_PMTUDISC)),
        ignores_df=bool(_number(data, GRE_IGNORE_DF)),
        plain=any(remote) and not (remote[0] >> 4 == 0xE or extras or elsewhere),
    )


def attributes_of(message: bytes) -> Attributes:
    return attributes(message[HEADER.size + LINK_HEAD.size :])


def parse_link(message: bytes) -> LinkInfo | None:
    """None for a message that is about a link without describing it, as wireless events are."""
    hardware, index, flags = LINK_HEAD.unpack_from(message, HEADER.size)
    if IFLA_MTU not in (found := attributes_of(message)):
        return None
    info = attributes(found.get(IFLA_LINKINFO, b""))
    kind, member_of = _text(info, INFO_KIND), _text(info, INFO_SLAVE_KIND)
    data, elsewhere = attributes(info.get(INFO_DATA, b"")), IFLA_LINK_NETNSID in found
    details: dict[str, Any] = {}
    if kind == "vlan" and not elsewhere:
        if data.get(VLAN_PROTOCOL) == ETH_P_8021Q and VLAN_EGRESS_QOS not in data:
            details.update(parent=_number(found, IFLA_LINK), vlan=_number(data, VLAN_ID))
    elif kind == "gre":
        details.update(tunnel=_tunnel(data, elsewhere))
    elif kind == "bond":
        active = _number(data, BOND_ACTIVE_SLAVE)
        details.update(bond_mode=_number(data, BOND_MODE), active_member=active)
    if member_of == "bond":
        member = attributes(info[INFO_SLAVE_DATA])
        states = _number(member, BOND_SLAVE_STATE), _number(member, BOND_SLAVE_MII_STATUS)
        details.update(carries=states == (BOND_STATE_ACTIVE, BOND_LINK_UP))
    return LinkInfo(
        name=_text(found, IFLA_IFNAME),
        index=index,
        mtu=_number(found, IFLA_MTU),
        mac=found.get(IFLA_ADDRESS, b"") if hardware == ARPHRD_ETHER else b"",
        up=bool(flags & IFF_UP),
        running=bool(flags & IFF_RUNNING),
        kind=kind,
        state=flags & (IFF_UP | IFF_RUNNING | IFF_LOWER_UP),
        master=_number(found, IFLA_MASTER),
        in_vrf="vrf" in (kind, member_of),
        **details,
    )


def _bond_with_members(bond: LinkInfo, links: dict[int, LinkInfo]) -> LinkInfo:
    members = [link for _, link in sorted(links.items()) if link.master == bond.index]
    if bond.bond_mode == BOND_ACTIVE_BACKUP:
        active = [link for link in members if link.index == bond.active_member]
    else:
        active = [link for link in members if link.carries and bond.is_ethernet]
    return structs.replace(
        bond,
        members=tuple(link.index for link in members),
        active_members=tuple(link.index for link in active if link.running),
    )


def with_members(links: dict[int, LinkInfo]) -> dict[int, LinkInfo]:
    """A bond's own message does not name them."""
    return {
        index: _bond_with_members(link, links) if link.kind == "bond" else link
        for index, link in links.items()
    }


def message_of(index: int) -> bytes:
    """Raises OSError as the kernel says."""
    with Netlink() as kernel:
        return kernel.request(RTM_GETLINK, LINK_HEAD.pack(0, index, 0))[0]


def real_name(alternative: str) -> str | None:
    """The name of the interface that has this alternative name, if one has."""
    asked = LINK_HEAD.pack(0, 0, 0) + attribute(IFLA_ALT_IFNAME, os.fsencode(alternative) + b"\0")
    with suppress(OSError), Netlink() as kernel:
        return _text(attributes_of(kernel.request(RTM_GETLINK, asked)[0]), IFLA_IFNAME)
    return None


def carrier_losses(kernel: Netlink, index: int) -> int:
    """How often the link has lost its carrier, as it does in a reset too."""
    (message,) = kernel.request(RTM_GETLINK, LINK_HEAD.pack(0, index, 0))
    return _number(attributes_of(message), IFLA_CARRIER_DOWN_COUNT)


class HostLinks:
    """A snapshot, for whoever has no routing mirror."""

    def __init__(self) -> None:
        with Netlink() as kernel:
            found = map(parse_link, kernel.dump(RTM_GETLINK, LINK_HEAD.pack(0, 0, 0)))
        self.all = list(with_members({link.index: link for link in found if link}).values())

    def link(self, name: str) -> LinkInfo | None:
        return next((link for link in self.all if link.name == name), None)


def describe_interface(name: str) -> LinkInfo:
    if link := HostLinks().link(name):
        return link
    raise ResourceError(f"cannot ask about the interface {name}: there is none of that name.")


def read_losses(index: int) -> tuple[int, int]:
    """How many frames the card missed for lack of a buffer, and how many were bad."""
    counters = struct.unpack_from("=16Q", attributes_of(message_of(index))[IFLA_STATS64])
    return counters[_RX_MISSED_ERRORS], counters[_RX_ERRORS]
