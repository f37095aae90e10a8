"""Steps over what comes before an IP header in a captured frame, one header at a time."""

from typing import Final

from tiled.abi import formats as f
from tiled.captures import layout as c
from tiled.captures.layout import BY_VERSION, NFLOG_ATTRIBUTE, WIFI_FRAME
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine

# What comes next is a type as `layout` has them. `~type` says that the search ends at that header.
PPP, BRIDGED = 0x880B, 0x6558
LONGEST_LLC, JUMBO_LLC = 1500, 0x8870
TAGS: Final = (f.TYPE_VLAN, 0x88A8, 0x9100, 0x9200, 0x9300)
TAGS_OF_4: Final = (0x8926, 0x892F, 0xF1C1)  # Cisco's VN-Tag, HSR, 802.1CB
TAGS_OF_6: Final = (0x893F, 0x8909, 0xDADA)  # 802.1BR, Cisco's metadata, Marvell's EDSA
ARISTA, BACKBONE, FABRIC_PATH, TRILL = 0xD28B, 0x88E7, 0x8903, 0x22F3
MPLS: Final = (0x8847, 0x8848)
PPPOE, ERSPAN_2, ERSPAN_3, NSH, MACSEC = 0x8864, 0x88BE, 0x22EB, 0x894F, 0x88E5
NFLOG_PAYLOAD: Final = 9
GRE_HAS_CHECKSUM, GRE_HAS_SEQUENCE, GRE_HAS_ACK, GRE_VERSION = 0x8000, 0x1000, 0x80, 7
VXLAN: Final = (4789, 8472)  # IANA's port, and Linux's
VXLAN_GPE, GENEVE = 4790, 6081
TUNNEL_PORTS: Final = (*VXLAN, VXLAN_GPE, GENEVE)


@inline
def after_link(link: int, frame: int) -> tuple[int, int]:
    """What follows the link's header, and where; the search ends at a link that we do not know."""
    if link in (c.ETHERNET, c.MARVELL_EDSA):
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
        return WIFI_FRAME, frame + raw.load16(frame + 2) * (link == c.RADIOTAP)
    if link in c.SWITCH_TAGGED:
        return BRIDGED, frame + 4
    if link == c.PPP_ETHER:
        return PPPOE, frame
    if link in (c.RAW_IPV4, c.RAW_IPV6):
        return f.TYPE_IPV4 if link == c.RAW_IPV4 else f.TYPE_IPV6, frame
    is_cisco = raw.load8(frame) & 0x7F == 0x0F
    if link == c.CISCO_HDLC or (link == c.PPP_HDLC and is_cisco):
        return raw.load_be16(frame + 2), frame + 4
    if link in (c.PPP, c.PPP_HDLC):
        return PPP, frame
    return BY_VERSION if link in c.RAW_IP else ~(c.LINK_TYPE + (link & 0xFFFF)), frame


@inline
def _after_rare_header(kind: int, at: int) -> tuple[int, int]:
    first, second = raw.load8(at), raw.load8(at + 1)
    if kind == WIFI_FRAME:  # data that is not encrypted has an LLC header
        length = 24 + 6 * (second & 3 == 3) + (first >> 7) * (2 + 4 * (second >> 7))
        if first & 0x4F != 0x08:
            return ~c.WIFI_OTHER, at
        return ~c.WIFI_ENCRYPTED if second & 0x40 else LONGEST_LLC, at + length
    if kind == NFLOG_ATTRIBUTE:  # in its host's byte order, and the type is below 256
        is_big = raw.load8(at + 2) == 0
        length = raw.load_be16(at) if is_big else raw.load16(at)
        if raw.load8(at + 2 + is_big) == NFLOG_PAYLOAD:
            return BY_VERSION, at + 4
        return kind, at + max(length + 3 & ~3, 4)
    if kind == NSH:
        inner = raw.load8(at + 3)
        kind = BY_VERSION if inner in (1, 2) else BRIDGED if inner == 3 else ~NSH
        return kind, at + max(4 * (second & 0x3F), 8)
    if kind == ARISTA:  # a timestamp of 8 or 6 bytes, after a subtype and a version
        form = raw.load8(at + 3) >> 4
        at += 12 if form == 1 else 10
        return raw.load_be16(at) if (first, second) == (0, 1) and 1 <= form <= 2 else ~kind, at + 2
    if kind == TRILL:
        return BRIDGED, at + 6 + 4 * (raw.load_be16(at) >> 6 & 0x1F)
    at += 6 + 8 * (first >> 5 & 1)  # MACsec, which we can read if it only signs
    return ~MACSEC if first & 0x0C else raw.load_be16(at), at + 2


@routine
def after_header(kind: int, at: int) -> tuple[int, int]:
    """One step towards an IP header."""
    if kind in TAGS:
        return raw.load_be16(at + 2), at + f.VLAN_TAG
    if kind in TAGS_OF_4 or kind in TAGS_OF_6:
        at += 4 if kind in TAGS_OF_4 else 6
        return raw.load_be16(at), at + 2
    if kind in (BACKBONE, FABRIC_PATH):
        return BRIDGED, at + (4 if kind == BACKBONE else 2)
    if kind == c.UNDER_MPLS and raw.load8(at) >> 4 == 0:  # a pseudowire's control word
        return BRIDGED, at + 4
    if kind in (BY_VERSION, c.UNDER_MPLS):
        version = raw.load8(at) >> 4
        return f.TYPE_IPV4 if version == 4 else f.TYPE_IPV6 if version == 6 else ~kind, at
    if kind == BRIDGED:
        return raw.load_be16(at + f.ETHERNET_TYPE), at + f.ETHERNET
    if kind in MPLS:
        return c.UNDER_MPLS if raw.load8(at + 2) & 1 else kind, at + 4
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
        kind = MPLS[0] if protocol == 0x281 else ~(c.PPP_PROTOCOL + protocol)
        kind = BY_VERSION if protocol in (0x21, 0x57) else kind
        return kind, at + 2 - is_short
    if kind in (WIFI_FRAME, NFLOG_ATTRIBUTE, NSH, MACSEC, ARISTA, TRILL):
        return _after_rare_header(kind, at)
    if kind > LONGEST_LLC and kind != JUMBO_LLC:
        return ~kind, at
    is_snap = raw.load_be64(at) >> 16 == (0xAAAA03 << 24) - (1 << 48)
    return raw.load_be16(at + 6) if is_snap else ~c.LLC, at + 8


@inline
def after_gre(gre: int) -> tuple[int, int]:
    flags, kind = raw.load_be16(gre), raw.load_be16(gre + 2)
    fields = GRE_HAS_CHECKSUM | f.GRE_HAS_KEY | GRE_HAS_SEQUENCE | GRE_HAS_ACK * (flags & 1)
    if kind == ERSPAN_2 and not flags & GRE_HAS_SEQUENCE:  # type 1, which has no header
        kind = BRIDGED
    if flags & GRE_VERSION > 1:  # version 1 is PPTP's
        kind = ~(c.IP_PROTOCOL + f.PROTOCOL_GRE)
    return kind, gre + f.GRE + 4 * raw.count_ones(flags & fields)


@routine
def inside_udp(port: int, at: int, end: int) -> tuple[int, int]:
    """What a datagram to one of TUNNEL_PORTS holds, and where; -1 if it has no tunnel's header."""
    flags, kind = raw.load8(at), -1
    if port == GENEVE:
        inner, at = raw.load_be16(at + 2), at + 4 * (flags & 0x3F)
        kind = inner if flags >> 6 == 0 and inner in (BRIDGED, f.TYPE_IPV4, f.TYPE_IPV6) else -1
    elif flags & 0x08 and raw.load8(at + 7) == 0:
        inner = raw.load8(at + 3) if port == VXLAN_GPE and flags & 0x04 else 3
        kind = BY_VERSION if inner in (1, 2) else BRIDGED if inner == 3 else -1
        kind = NSH if inner == 4 else kind
    return kind if at + 8 + f.ETHERNET <= end else -1, at + 8
