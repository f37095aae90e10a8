"""The host's links and addresses, as plain values."""

import functools
import re
import socket
from dataclasses import dataclass, field
from typing import Final

from msgspec import Struct
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg

from tiled.host.links import LinkInfo, with_members
from tiled.routing.layout import LOOPBACK_INDEX, MAPPED, RT_SCOPE_LINK
from tiled.routing.messages import decode

WORD: Final = (1 << 64) - 1  # the tables hold an address as two of these
MAC_PATTERN: Final = re.compile(r"[0-9a-f]{2}(:[0-9a-f]{2}){5}")
IFA_F_SECONDARY = IFA_F_TEMPORARY = 0x1
IFA_F_OPTIMISTIC, IFA_F_DADFAILED, IFA_F_HOMEADDRESS = 0x4, 0x8, 0x10
IFA_F_DEPRECATED, IFA_F_TENTATIVE = 0x20, 0x40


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


@dataclass(frozen=True)
class Host:
    """A snapshot, safe to read from any thread."""

    links: dict[int, LinkInfo] = field(default_factory=dict)
    addresses: tuple[Address, ...] = ()  # those in use outside VRFs, each link's in its order

    @classmethod
    def of(cls, links: dict[int, LinkInfo], addresses: list[Address]) -> "Host":
        return cls(
            with_members(links),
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

    def expected_on(self, *links: LinkInfo) -> list[bytes]:
        """The unicast addresses that are expected on `links[0]`: its own, the wider ones of the
        other links, and service addresses, which belong to no wire."""
        others = {LOOPBACK_INDEX, *(link.index for link in links[1:])}
        others.update(
            each.index for each in self.links.values() if each.kind == "dummy" and each.up
        )
        own = [each for each in self.addresses if each.link == links[0].index]
        # A link without an address of some IP version may have that version turned off.
        sizes = {4} | {len(each.address) for each in own}
        wider = [
            each
            for each in self.addresses
            if each.link in others and each.scope < RT_SCOPE_LINK and len(each.address) in sizes
        ]
        found = (each.address for each in own + wider)
        return [each for each in found if each[0] != 127 or len(each) > 4]

    def receiving_tunnels(self) -> dict[tuple[bytes, bytes, int], LinkInfo | None]:
        """By (local, remote, key). None where we cannot unwrap exactly as the kernel would."""
        found: dict[tuple[bytes, bytes, int], LinkInfo | None] = {}
        for link in self.links.values():
            if (tunnel := link.tunnel) and link.up and any(tunnel.remote):
                key = tunnel.local, tunnel.remote, tunnel.in_key
                found[key] = link if tunnel.plain and not link.in_vrf and key not in found else None
        return found
