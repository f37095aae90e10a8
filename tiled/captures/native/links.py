"""Steps over what comes before an IP header in a captured frame, one header at a time."""

from typing import Final

from tiled.abi import formats as f
from tiled.captures import layout as c
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine

# What comes next: an EtherType, or one of these.
BY_VERSION, PPP, BRIDGED = 0x10000, 0x880B, 0x6558
LONGEST_LLC: Final = 1500
TAGS: Final = (f.TYPE_VLAN, 0x88A8, 0x9100)
MPLS: Final = (0x8847, 0x8848)
PPPOE, ERSPAN_2, ERSPAN_3 = 0x8864, 0x88BE, 0x22EB
WIFI, NFLOG_ATTRIBUTE, NSH, MACSEC = 0x10001, 0x10002, 0x894F, 0x88E5
NFLOG_PAYLOAD: Final = 9
GRE_HAS_CHECKSUM, GRE_HAS_SEQUENCE, GRE_VERSION = 0x8000, 0x1000, 7


@inline
def after_link(link: int, frame: int) -> tuple[int, int]:
    """What follows the link's header, and where; -1 for a link that we do not know."""
    if link == c.ETHERNET:
        return raw.load_be16(frame + f.ETHERNET_TYPE), frame + f.ETHERNET
    if link == c.COOKED:
        return raw.load_be16(frame + 14), frame + 16
    if link == c.COOKED_2:
        return raw.load_be16(frame), frame + 20
    if link in (c.NULL, c.LOOP):
        return BY_VERSION, frame + 4
    if link == c.NFLOG:
        return NFLOG_ATTRIBUTE, frame + 4
    if link in (c.WIFI, c.RADIOTAP):
        return WIFI, frame + raw.load16(frame + 2) * (link == c.RADIOTAP)
    is_cisco = raw.load8(frame) & 0x7F == 0x0F
    if link == c.CISCO_HDLC or (link == c.PPP_HDLC and is_cisco):
        return raw.load_be16(frame + 2), frame + 4
    if link in (c.PPP, c.PPP_HDLC):
        return PPP, frame
    return BY_VERSION if link in c.RAW_IP else -1, frame


@inline
def _after_rare_header(kind: int, at: int) -> tuple[int, int]:
    first, second = raw.load8(at), raw.load8(at + 1)
    if kind == WIFI:  # data that is not encrypted has an LLC header
        has_qos, is_plain_data = first >> 7, first & 0x4F == 0x08 and not second & 0x40
        length = 24 + 6 * (second & 3 == 3) + has_qos * (2 + 4 * (second >> 7))
        return LONGEST_LLC if is_plain_data else -1, at + length
    if kind == NFLOG_ATTRIBUTE:  # in its host's byte order, and the type is below 256
        is_big = raw.load8(at + 2) == 0
        length = raw.load_be16(at) if is_big else raw.load16(at)
        if raw.load8(at + 2 + is_big) == NFLOG_PAYLOAD:
            return BY_VERSION, at + 4
        return kind, at + max(length + 3 & ~3, 4)
    if kind == NSH:
        inner = raw.load8(at + 3)
        kind = BY_VERSION if inner in (1, 2) else BRIDGED if inner == 3 else -1
        return kind, at + max(4 * (second & 0x3F), 8)
    at += 6 + 8 * (first >> 5 & 1)  # MACsec, which we can read if it only signs
    return -1 if first & 0x0C else raw.load_be16(at), at + 2


@routine
def after_header(kind: int, at: int) -> tuple[int, int]:
    """One step towards an IP header; -1 if there is none."""
    if kind in TAGS:
        return raw.load_be16(at + 2), at + f.VLAN_TAG
    if kind == BY_VERSION:
        version = raw.load8(at) >> 4
        return f.TYPE_IPV4 if version == 4 else f.TYPE_IPV6 if version == 6 else -1, at
    if kind == BRIDGED:
        return raw.load_be16(at + f.ETHERNET_TYPE), at + f.ETHERNET
    if kind in MPLS:
        return BY_VERSION if raw.load8(at + 2) & 1 else kind, at + 4
    if kind == PPPOE:
        return PPP, at + 6
    if kind == ERSPAN_2:
        return BRIDGED, at + 8
    if kind == ERSPAN_3:
        return BRIDGED, at + 12 + 8 * (raw.load8(at + 11) & 1)
    if kind == PPP:
        at += 2 * (raw.load_be16(at) == 0xFF03)
        is_short = raw.load8(at) & 1
        protocol = raw.load8(at) if is_short else raw.load_be16(at)
        kind = BY_VERSION if protocol in (0x21, 0x57) else MPLS[0] if protocol == 0x281 else -1
        return kind, at + 2 - is_short
    if kind in (WIFI, NFLOG_ATTRIBUTE, NSH, MACSEC):
        return _after_rare_header(kind, at)
    if kind <= LONGEST_LLC and raw.load_be64(at) >> 16 == (0xAAAA03 << 24) - (1 << 48):  # SNAP
        return raw.load_be16(at + 6), at + 8
    return -1, at


@inline
def after_gre(gre: int) -> tuple[int, int]:
    flags, kind = raw.load_be16(gre), raw.load_be16(gre + 2)
    words = raw.count_ones(flags & (GRE_HAS_CHECKSUM | f.GRE_HAS_KEY | GRE_HAS_SEQUENCE))
    if kind == ERSPAN_2 and not flags & GRE_HAS_SEQUENCE:  # type 1, which has no header
        kind = BRIDGED
    return -1 if flags & GRE_VERSION else kind, gre + f.GRE + 4 * words
