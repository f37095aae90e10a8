"""The host's links and addresses, as plain values."""

import functools
import os
import re
import socket
from dataclasses import dataclass, field
from typing import Any, Final

from msgspec import Struct, structs
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from tiled.routing.layout import MAPPED
from tiled.routing.messages import decode

WORD: Final = (1 << 64) - 1  # the tables hold an address as two of these
ARPHRD_ETHER: Final = 1
MAC_PATTERN: Final = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")
IFF_UP, IFF_RUNNING, IFF_LOWER_UP = 0x1, 0x40, 0x10000
IFA_F_SECONDARY = IFA_F_TEMPORARY = 0x1
IFA_F_OPTIMISTIC, IFA_F_DADFAILED, IFA_F_HOMEADDRESS = 0x4, 0x8, 0x10
IFA_F_DEPRECATED, IFA_F_TENTATIVE = 0x20, 0x40
ETH_P_8021Q: Final = 0x8100
GRE_KEY: Final = 0x2000
TOS_INHERIT: Final = 1
# The other modes rewrite MACs, or do not keep a flow on one member.
BOND_ACTIVE_BACKUP, BOND_XOR, BOND_8023AD = 1, 2, 4
BOND_STATE_ACTIVE = BOND_LINK_UP = 0


def packed(text: str) -> bytes:
    return socket.inet_pton(socket.AF_INET6 if ":" in text else socket.AF_INET, text)


def number(address: bytes) -> int:
    """An address as the tables hold it."""
    return int.from_bytes(address, "big") | (MAPPED if len(address) == 4 else 0)


def is_multicast(address: bytes) -> bool:
    return address[0] >> 4 == 0xE if len(address) == 4 else address[0] == 0xFF


def mac_bytes(text: object) -> bytes:
    """Empty unless it is an Ethernet address."""
    is_mac = isinstance(text, str) and MAC_PATTERN.fullmatch(text)
    return bytes.fromhex(str(text).replace(":", "")) if is_mac else b""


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


class Address(Struct, frozen=True):
    link: int
    address: bytes
    peer: bytes  # the same, unless the link is point to point
    length: int
    scope: int
    flags: int
    broadcast: bytes

    @property
    def usable(self) -> bool:
        untried = self.flags & IFA_F_TENTATIVE and not self.flags & IFA_F_OPTIMISTIC
        return not (untried or self.flags & IFA_F_DADFAILED or is_multicast(self.address))


def _tunnel(data: Any, elsewhere: bool) -> Tunnel:
    def get(name: str) -> Any:
        return data.get_attr(f"IFLA_GRE_{name}") or 0

    remote = packed(get("REMOTE") or "0.0.0.0")
    extras = (get("IFLAGS") | get("OFLAGS")) & ~GRE_KEY or get("ENCAP_TYPE") or get("FWMARK")
    return Tunnel(
        local=packed(get("LOCAL") or "0.0.0.0"),
        remote=remote,
        in_key=get("IKEY") if get("IFLAGS") & GRE_KEY else -1,
        out_key=get("OKEY") if get("OFLAGS") & GRE_KEY else -1,
        link=get("LINK"),
        ttl=get("TTL"),
        tos=-1 if get("TOS") & TOS_INHERIT else get("TOS"),
        discovers_mtu=bool(get("PMTUDISC")),
        ignores_df=bool(get("IGNORE_DF")),
        plain=any(remote) and not (is_multicast(remote) or extras or elsewhere),
    )


def parse_link(message: bytes) -> LinkInfo | None:
    """None for a message that is about a link without describing it, as wireless events are."""
    link = decode(ifinfmsg, message)
    if link.get_attr("IFLA_MTU") is None:
        return None
    info = link.get_attr("IFLA_LINKINFO")
    kind, data, member_of = (
        info and info.get_attr(f"IFLA_INFO_{name}") for name in ("KIND", "DATA", "SLAVE_KIND")
    )
    elsewhere = link.get_attr("IFLA_LINK_NETNSID") is not None
    details: dict[str, Any] = {}
    if kind == "vlan" and not elsewhere:
        plain = data.get_attr("IFLA_VLAN_PROTOCOL") == ETH_P_8021Q
        if plain and data.get_attr("IFLA_VLAN_EGRESS_QOS") is None:
            details.update(parent=link.get_attr("IFLA_LINK"), vlan=data.get_attr("IFLA_VLAN_ID"))
    elif kind == "gre":
        details.update(tunnel=_tunnel(data, elsewhere))
    elif kind == "bond":
        active = data.get_attr("IFLA_BOND_ACTIVE_SLAVE") or 0
        details.update(bond_mode=data.get_attr("IFLA_BOND_MODE"), active_member=active)
    if member_of == "bond":
        member = info.get_attr("IFLA_INFO_SLAVE_DATA")
        details.update(
            carries=member.get_attr("IFLA_BOND_SLAVE_STATE") == BOND_STATE_ACTIVE
            and member.get_attr("IFLA_BOND_SLAVE_MII_STATUS") == BOND_LINK_UP
        )
    return LinkInfo(
        name=os.fsdecode(link.get_attr("IFLA_IFNAME")),
        index=link["index"],
        mtu=link.get_attr("IFLA_MTU"),
        mac=mac_bytes(link.get_attr("IFLA_ADDRESS")) if link["ifi_type"] == ARPHRD_ETHER else b"",
        up=bool(link["flags"] & IFF_UP),
        running=bool(link["flags"] & IFF_RUNNING),
        kind=kind or "",
        state=link["flags"] & (IFF_UP | IFF_RUNNING | IFF_LOWER_UP),
        master=link.get_attr("IFLA_MASTER") or 0,
        in_vrf="vrf" in (kind, member_of),
        **details,
    )


@functools.lru_cache(maxsize=4096)  # each change dumps them all again, for their order
def parse_address(message: bytes) -> Address:
    address = decode(ifaddrmsg, message)
    peer, local, broadcast = (
        address.get_attr(f"IFA_{name}") for name in ("ADDRESS", "LOCAL", "BROADCAST")
    )
    return Address(
        link=address["index"],
        address=packed(local or peer),
        peer=packed(peer or local),
        length=address["prefixlen"],
        scope=address["scope"],
        flags=address.get_attr("IFA_FLAGS") or address["flags"],
        broadcast=packed(broadcast) if broadcast else b"",
    )


def _with_members(bond: LinkInfo, links: dict[int, LinkInfo]) -> LinkInfo:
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


@dataclass(frozen=True)
class Host:
    """A snapshot, safe to read from any thread."""

    links: dict[int, LinkInfo] = field(default_factory=dict)
    addresses: tuple[Address, ...] = ()  # those in use outside VRFs, each link's in its order

    @classmethod
    def of(cls, links: dict[int, LinkInfo], addresses: list[Address]) -> "Host":
        return cls(
            {
                index: _with_members(link, links) if link.kind == "bond" else link
                for index, link in links.items()
            },
            tuple(
                address
                for address in sorted(addresses, key=lambda address: address.link)
                if address.usable and address.link in links and not links[address.link].in_vrf
            ),
        )

    def named(self, name: str) -> LinkInfo | None:
        return next((link for link in self.links.values() if link.name == name), None)

    def carrier_of(self, link: LinkInfo) -> LinkInfo | None:
        """The Ethernet link that carries this one's frames: itself, or a VLAN's parent."""
        under = self.links.get(link.parent) if link.parent and not link.in_vrf else link
        return under if under and under.is_ethernet else None

    def receiving_tunnels(self) -> dict[tuple[bytes, bytes, int], LinkInfo | None]:
        """By (local, remote, key). None where we cannot unwrap exactly as the kernel would."""
        found: dict[tuple[bytes, bytes, int], LinkInfo | None] = {}
        for link in self.links.values():
            if (tunnel := link.tunnel) and link.up and any(tunnel.remote):
                key = tunnel.local, tunnel.remote, tunnel.in_key
                found[key] = link if tunnel.plain and not link.in_vrf and key not in found else None
        return found
