"""The state of a capture file's reader, and of a recorder."""

from typing import Final

from tiled.jit.layout import I64, U8, Array, Layout, array
from tiled.port.layout import Input

SECTION, INTERFACE, OLD_PACKET, SIMPLE_PACKET, STATISTICS, PACKET = 0x0A0D0D0A, 1, 2, 3, 5, 6
BYTE_ORDER: Final = 0x1A2B3C4D
SHB_USERAPPL: Final = 4
IF_NAME, IF_TSRESOL, IF_TSOFFSET = 2, 9, 14
EPB_FLAGS, EPB_DROPCOUNT = 2, 4
ISB_STARTTIME, ISB_IFRECV, ISB_IFDROP, ISB_OSDROP = 2, 4, 5, 7
UNMARKED, INBOUND, OUTBOUND = range(3)

# From tcpdump.org's list of link types.
NULL, ETHERNET, PPP, PPP_HDLC, CISCO_HDLC, LOOP, COOKED, COOKED_2 = 0, 1, 9, 50, 104, 108, 113, 276
RAW_IP: Final = (12, 14, 101)
RAW_IPV4, RAW_IPV6 = 228, 229
PPP_ETHER, WIFI, RADIOTAP, PPI, NFLOG = 51, 105, 127, 192, 239
PKTAP: Final = (149, 258)
SWITCH_TAGGED: Final = (281, 282, 284)  # Broadcom's, the same before the MACs, and Marvell's
MARVELL_EDSA: Final = 285
LINKS: Final = (
    *(NULL, ETHERNET, PPP, PPP_HDLC, CISCO_HDLC, LOOP, COOKED, COOKED_2, PPP_ETHER, PPI),
    *(WIFI, RADIOTAP, NFLOG, MARVELL_EDSA, RAW_IPV4, RAW_IPV6, *PKTAP, *RAW_IP, *SWITCH_TAGGED),
)

# The type of a header: an EtherType, one of these, or one of these bases plus a number.
BY_VERSION, WIFI_FRAME, NFLOG_ATTRIBUTE, WIFI_ENCRYPTED, WIFI_OTHER, LLC, UNDER_MPLS = range(
    0x10000, 0x10007
)
IP_PROTOCOL, LINK_TYPE, PPP_PROTOCOL, TYPES = 0x10100, 0x20000, 0x30000, 0x40000

FILE_ROOM: Final = 1 << 20  # what is read at once, and the longest record
SPILL_ROOM: Final = 1 << 20  # for datagrams that were in fragments
LONGEST_DATAGRAM: Final = 1 << 16
SLOTS: Final = 1 << 15  # above the datagrams that fit in FILE_ROOM
MAX_INTERFACES: Final = 1024
REASSEMBLIES: Final = 1024
SIGHTINGS: Final = 4096  # the last so many packets of a capture on `any` are remembered
NAME_BYTES: Final = 128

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
    "other_direction",
    "copies",
    "bad_checksum",
    "incomplete",  # not of a frame: a datagram that lacks fragments
)
DATAGRAM, FILTERED, NOT_UDP, FRAGMENT, TRUNCATED, MALFORMED, UNKNOWN_LINK = range(7)
OTHER_DIRECTION, COPY, BAD_CHECKSUM, INCOMPLETE = range(7, 11)


class Interface(Layout):
    link: I64
    resolution: I64  # as pcapng's if_tsresol
    seconds: I64  # to add
    snap_length: I64
    name_key: I64  # a hash of its name; 0 if it has none
    name: Array[int] = array(U8, NAME_BYTES)
    packets: I64  # this and what follows go on from one section or file to the next
    packets_before: I64  # this section
    told: I64  # by packets' drop counts
    lost: I64  # by those or by statistics, whichever say more
    lost_before: I64  # this section
    base: I64  # `lost`, when the statistics' counters were zero
    started: I64  # the time that they gave for that


class Wanted(Layout):
    high: I64
    low: I64
    port: I64  # 0: those of `Reader.ports`
    source_high: I64  # both words 0: any
    source_low: I64
    name_key: I64  # of its interface; 0 for any


class Reassembly(Layout):
    """One datagram's fragments. Its bytes lie apart, so that a search reads little memory."""

    key: Array[int] = array(I64, 5)  # both addresses; the identification and protocol
    began: I64
    order: I64  # 0 while it is free
    patience: I64
    distance: I64  # fragments from its source since its own last one
    units: I64  # of 8 bytes, that have come
    length: I64  # 0 until the last fragment has come
    reach: I64  # the end of the furthest fragment
    protocol: I64
    ecn: I64  # a bit for each value that its fragments had


class Fragments(Layout):
    header: Array[int] = array(U8, 40)
    has_unit: Array[int] = array(U8, LONGEST_DATAGRAM // 8)
    content: Array[int] = array(U8, LONGEST_DATAGRAM)


class Sighting(Layout):
    key: I64
    older: I64  # the serial number of the next in its hash chain
    time: I64
    place: I64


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
    is_ours: I64  # tiled wrote this section
    record_header: I64
    interface_count: I64
    timestamp: I64  # this and the next four are of the frame at hand
    direction: I64
    name_key: I64
    place: I64  # on `any`, what tells its interface from others; else 0
    is_place_exact: I64
    first_timestamp: I64  # of this file
    after_loss: I64
    wanted_direction: I64  # UNMARKED for both
    wanted_name: I64  # 0 for any
    wanted_number: I64  # plus 1; 0 for any
    has_found_number: I64
    unmarked: I64  # frames that do not say which way they went
    possible_copies: I64
    has_ports: I64
    networks: I64  # a `NetworkTable` of the sources that are wanted; 0 for all
    reassemblies_begun: I64
    reassemblies_used: I64
    sighting_count: I64
    groups: I64  # an array of `Wanted`
    group_count: I64
    counts: Array[int] = array(I64, len(VERDICTS))
    ports: Array[int] = array(U8, 1 << 16)
    interfaces: Array[Interface] = array(Interface, MAX_INTERFACES)
    passed_over: Array[int] = array(I64, TYPES)  # frames, by the header at which we stopped
    chains: Array[int] = array(I64, 2 * SIGHTINGS)
    sightings: Array[Sighting] = array(Sighting, SIGHTINGS)
    reassemblies: Array[Reassembly] = array(Reassembly, REASSEMBLIES)
    fragments: Array[Fragments] = array(Fragments, REASSEMBLIES)


CHUNK: Final = 1 << 20  # of a recording, that is written at once
LONGEST_BLOCK: Final = 1 << 17


class Source(Layout):
    input: Input
    interface: I64  # its number in the file
    lost: I64  # what no packet's drop count has told yet
    is_after_loss: I64  # its next packet tells it, whatever its flags


class Recorder(Layout):
    sources: I64
    source_count: I64
    packets_left: I64
    room: I64  # in this file
    file_packets: I64
    is_file_full: I64
    cursor: I64  # where the next block goes
    last: I64  # no block starts beyond this
