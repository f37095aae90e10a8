"""Names the frames of a capture that gave no datagram."""

from typing import Any, Final, cast

import numpy as np

from tiled.captures import layout as c
from tiled.captures.layout import Reader
from tiled.words import counted

MOST_NAMED: Final = 8

_ETHER_TYPES_WITHOUT_UDP: Final = {
    0x0806: "ARP",
    0x0842: "Wake-on-LAN",
    0x2000: "CDP",  # this and the next two are what Cisco puts in SNAP
    0x2003: "VTP",
    0x2004: "DTP",
    0x8035: "RARP",
    0x8808: "Ethernet flow control",
    0x8809: "LACP",
    0x8863: "PPPoE discovery",
    0x888E: "EAPOL",
    0x88CC: "LLDP",
    0x88F7: "PTP",
    0x8902: "CFM",
    0x9000: "Ethernet loopback",
    c.LLC: "LLC",
    c.WIFI_OTHER: "802.11 control and management",
}
_PROTOCOLS_WITHOUT_UDP: Final = {
    1: "ICMP",
    2: "IGMP",
    6: "TCP",
    33: "DCCP",
    46: "RSVP",
    58: "ICMPv6",
    59: "empty IPv6",
    88: "EIGRP",
    89: "OSPF",
    103: "PIM",
    112: "VRRP",
    132: "SCTP",
}
_WITHOUT_UDP: Final = _ETHER_TYPES_WITHOUT_UDP | {
    c.IP_PROTOCOL + number: name for number, name in _PROTOCOLS_WITHOUT_UDP.items()
}
_OPAQUE: Final = {
    0x88E5: "encrypted MACsec",
    c.IP_PROTOCOL + 50: "IPsec ESP",
    c.WIFI_ENCRYPTED: "encrypted 802.11",
    c.BY_VERSION: "an unknown IP version",
    c.UNDER_MPLS: "an unknown MPLS payload",
}
_UNREADABLE: Final = {
    "truncated": ("frame", "cut short by the capture's snap length"),
    "malformed": ("frame", "with impossible headers"),
    "incomplete": ("datagram", "that lack fragments"),
    "bad_checksum": ("datagram", "with a wrong checksum over their fragments"),
}


def _name(kind: int) -> str:
    if name := _WITHOUT_UDP.get(kind) or _OPAQUE.get(kind):
        return name
    if kind >= c.PPP_PROTOCOL:
        return f"PPP protocol {kind - c.PPP_PROTOCOL:#06x}"
    if kind >= c.LINK_TYPE:
        return f"link type {kind - c.LINK_TYPE}"
    return (
        f"IP protocol {kind - c.IP_PROTOCOL}" if kind >= c.IP_PROTOCOL else f"EtherType {kind:#06x}"
    )


def _may_hide_udp(kind: int) -> bool:
    return kind not in _WITHOUT_UDP and kind < c.PPP_PROTOCOL + 0x8000  # above are PPP's own


def by_type(reader: Reader, *, only_opaque: bool = False) -> dict[str, int]:
    """Frames by the header at which the search for UDP ended, the commonest first."""
    if not reader.counts[c.NOT_UDP] + reader.counts[c.UNKNOWN_LINK]:
        return {}
    counts = np.frombuffer(cast(Any, reader.passed_over), np.int64)
    kinds = sorted(np.flatnonzero(counts).tolist(), key=lambda kind: -counts[kind])
    return {
        _name(kind): int(counts[kind]) for kind in kinds if _may_hide_udp(kind) or not only_opaque
    }


def listed(counts: dict[str, int]) -> str:
    named = [f"{counted(count, 'frame')} of {name}" for name, count in counts.items()]
    return ", ".join(named[:MOST_NAMED]) + ", and others" * (len(named) > MOST_NAMED)


def remarks(reader: Reader) -> list[str]:
    """What a user should know of a capture that was read: a sentence for each."""
    counts, found = dict(zip(c.VERDICTS, reader.counts, strict=True)), []
    skipped = [
        f"{counted(counts[key], noun)} {why}"
        for key, (noun, why) in _UNREADABLE.items()
        if counts[key]
    ]
    if skipped:
        found.append(f"skipped {', and '.join(skipped)}")
    if opaque := by_type(reader, only_opaque=True):
        found.append(f"cannot look into {listed(opaque)}")
    if reader.possible_copies:
        found.append(
            f"gave {counted(reader.possible_copies, 'repeated packet')} that may be copies from "
            "another interface. A capture made with `-y LINUX_SLL2` tells"
        )
    if reader.wanted_direction == c.OUTBOUND and reader.unmarked:
        found.append(f"left out {counted(reader.unmarked, 'frame')} with no direction")
    elif not counts["datagrams"] and counts["other_direction"]:
        frames = counted(counts["other_direction"], "frame")
        found.append(f'left out {frames} that went the other way. Ask for direction="both"')
    if not (counts["datagrams"] or counts["filtered"] or found) and counts["not_udp"]:
        found.append(f"found no UDP, only {listed(by_type(reader))}")
    return found
