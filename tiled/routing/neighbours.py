"""Mirrors ARP and NDP entries, and keeps fresh the ones that only tiles use."""

import contextlib
import socket
from typing import Final, NamedTuple

from pyroute2.netlink import NLM_F_CREATE
from pyroute2.netlink.rtnl import RTM_DELNEIGH, RTM_GETNEIGH, RTM_NEWNEIGH
from pyroute2.netlink.rtnl.ndmsg import ndmsg

from tiled.host.netlink import Netlink, kind_of
from tiled.routing.host import mac_bytes, number, packed
from tiled.routing.layout import MAPPED, NEIGHBOUR
from tiled.routing.messages import FAMILIES, decode, encode, family_of
from tiled.routing.tables import Tables

NUD_REACHABLE, NUD_STALE, NUD_DELAY, NUD_PROBE, NUD_NOARP, NUD_PERMANENT = 2, 4, 8, 16, 64, 128
NUD_VALID: Final = NUD_REACHABLE | NUD_STALE | NUD_DELAY | NUD_PROBE | NUD_NOARP | NUD_PERMANENT
NTF_USE, NTF_PROXY, NTF_EXT_LEARNED = 0x1, 0x8, 0x10


class Neighbour(NamedTuple):
    link: int
    address: int
    record: bytes | None  # None: it has no MAC to use
    stale: bool
    flags: int


def parse_neighbour(message: bytes) -> Neighbour | None:
    if family_of(message) not in FAMILIES:
        return None
    entry = decode(ndmsg, message)
    if entry["flags"] & NTF_PROXY:
        return None
    mac = mac_bytes(entry.get_attr("NDA_LLADDR"))
    usable = mac and entry["state"] & NUD_VALID and kind_of(message) != RTM_DELNEIGH
    # The kernel itself refreshes an entry with the extended flag "managed".
    stale = entry["state"] == NUD_STALE and not entry.get_attr("NDA_FLAGS_EXT")
    address = number(packed(entry.get_attr("NDA_DST")))
    record = mac + bytes([stale]) if usable else None
    return Neighbour(entry["ifindex"], address, record, stale, entry["flags"])


class Neighbours:
    def __init__(self, tables: Tables, netlink: Netlink) -> None:
        self._tables, self._netlink = tables, netlink

    def load(self) -> None:
        dumps = (self._netlink.dump(RTM_GETNEIGH, encode(ndmsg, family=f)) for f in FAMILIES)
        entries = (parse_neighbour(message) for dump in dumps for message in dump)
        records = {
            (each.link, each.address): each.record for each in entries if each and each.record
        }
        self._tables.replace(NEIGHBOUR, records)

    def apply(self, message: bytes) -> Neighbour | None:
        if entry := parse_neighbour(message):
            self._tables.put(NEIGHBOUR, entry.link, entry.address, entry.record)
        return entry

    def refresh(self, link: int, address: int, resolve: bool) -> None:
        """Tell the kernel that a stale entry is in use, as its own packet would. It then probes."""
        if address >> 32 == MAPPED >> 32:
            family, size = socket.AF_INET, 4
        else:
            family, size = socket.AF_INET6, 16
        name = {"NDA_DST": socket.inet_ntop(family, address.to_bytes(16, "big")[-size:])}

        def request(kind: int, flags: int = 0, how: int = 0) -> list[bytes]:
            body = encode(ndmsg, name, family=family, ifindex=link, flags=flags)
            return self._netlink.request(kind, body, how)

        with contextlib.suppress(OSError):  # the link or the entry went meanwhile
            try:
                # Look first: NTF_USE would also strip an entry that has just become permanent.
                entry = self.apply(request(RTM_GETNEIGH)[0])
            except FileNotFoundError:
                if resolve:
                    request(RTM_NEWNEIGH, NTF_USE, NLM_F_CREATE)
                return
            if entry and entry.stale:
                request(RTM_NEWNEIGH, NTF_USE | entry.flags & NTF_EXT_LEARNED)
