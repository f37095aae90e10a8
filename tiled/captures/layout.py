"""The state of a capture file's reader, and of a recorder."""

from typing import Final

from tiled.jit.layout import I64, U8, Array, Layout, array
from tiled.port.layout import Input

SECTION, INTERFACE, OLD_PACKET, SIMPLE_PACKET, STATISTICS, PACKET = 0x0A0D0D0A, 1, 2, 3, 5, 6
BYTE_ORDER: Final = 0x1A2B3C4D
IF_NAME, IF_TSRESOL, IF_TSOFFSET = 2, 9, 14
EPB_FLAGS, EPB_DROPCOUNT = 2, 4
INBOUND, OUTBOUND = 1, 2

# From tcpdump.org's list of link types.
NULL, ETHERNET, PPP, PPP_HDLC, CISCO_HDLC, LOOP, COOKED, COOKED_2 = 0, 1, 9, 50, 104, 108, 113, 276
RAW_IP: Final = (12, 14, 101, 228, 229)
WIFI, RADIOTAP, NFLOG = 105, 127, 239
PKTAP: Final = (149, 258)
LINKS: Final = (
    *(NULL, ETHERNET, PPP, PPP_HDLC, CISCO_HDLC, LOOP, COOKED, COOKED_2),
    *(WIFI, RADIOTAP, NFLOG, *PKTAP, *RAW_IP),
)

FILE_ROOM: Final = 1 << 20  # what is read at once, and the longest record
SPILL_ROOM: Final = 1 << 20  # for datagrams that were in fragments
LONGEST_DATAGRAM: Final = 1 << 16
SLOTS: Final = 1 << 15  # above the datagrams that fit in FILE_ROOM
MAX_INTERFACES: Final = 1024
REASSEMBLIES: Final = 64

UNKNOWN, PCAP, PCAPNG = range(3)  # Reader.kind
WANTS_BYTES, IS_FULL, NO_CAPTURE, DAMAGED = range(4)  # what `read_capture` returns

# What becomes of a frame.
VERDICTS: Final = (
    "datagrams",
    "filtered",
    "not_udp",
    "fragments",
    "truncated",
    "malformed",
    "unknown_link",
    "incomplete",  # not of a frame: a datagram that lacks fragments
)
DATAGRAM, FILTERED, NOT_UDP, FRAGMENT, TRUNCATED, MALFORMED, UNKNOWN_LINK, INCOMPLETE = range(8)


class Interface(Layout):
    link: I64
    resolution: I64  # as pcapng's if_tsresol
    seconds: I64  # to add
    snap_length: I64


class Wanted(Layout):
    high: I64
    low: I64
    port: I64  # 0: those of `Reader.ports`


class Reassembly(Layout):
    key: Array[int] = array(I64, 5)  # both addresses; the identification and protocol
    began: I64
    order: I64  # 0 while it is free
    units: I64  # of 8 bytes, that have come
    length: I64  # 0 until the last fragment has come
    reach: I64  # the end of the furthest fragment
    protocol: I64
    header: Array[int] = array(U8, 40)
    has_unit: Array[int] = array(U8, LONGEST_DATAGRAM // 8)
    content: Array[int] = array(U8, LONGEST_DATAGRAM)


class Reader(Layout):
    cursor: I64
    end: I64
    skip: I64  # what is left of a block that does not matter
    spill: I64
    spill_end: I64
    ring: I64
    head: I64
    kind: I64
    is_big: I64
    record_header: I64
    interface_count: I64
    timestamp: I64
    unknown_link: I64
    reassemblies_begun: I64
    groups: I64  # an array of `Wanted`
    group_count: I64
    counts: Array[int] = array(I64, len(VERDICTS))
    ports: Array[int] = array(U8, 1 << 16)
    interfaces: Array[Interface] = array(Interface, MAX_INTERFACES)
    reassemblies: Array[Reassembly] = array(Reassembly, REASSEMBLIES)


STAGING: Final = 1 << 19
VECTORS: Final = 1024  # IOV_MAX


class Source(Layout):
    input: Input
    interface: I64  # its number in the file
    lost: I64  # what no packet's drop count has told yet


class Recorder(Layout):
    sources: I64
    source_count: I64
    packets_left: I64
    room: I64  # in this file
    file_packets: I64
    is_file_full: I64
    length: I64  # of what `vectors` hold
    vector_count: I64
    vectors: Array[int] = array(I64, 2 * VECTORS)
    staging: Array[int] = array(U8, STAGING)
