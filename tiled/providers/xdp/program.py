"""The XDP program: redirect a datagram that a rule names to its queue's socket, and pass the rest.

Passing is always safe, since the daemon's kernel socket then gets the datagram.

The program moves its packet pointer only by constants. The verifier allows more only with
CAP_PERFMON, which would let the daemon read the kernel's memory.
"""

import socket
from dataclasses import dataclass
from typing import Final, NamedTuple

from tiled.abi.formats import (
    ETHERNET,
    GRE,
    GRE_HAS_KEY,
    IPV4,
    IPV4_PLAIN,
    IPV4_SOURCE,
    IPV6,
    IPV6_SOURCE,
    IS_FRAGMENT,
    TYPE_IPV4,
    TYPE_IPV6,
    TYPE_VLAN,
    UDP,
    VLAN_TAG,
)
from tiled.providers.base import TALLY_STRIDE
from tiled.providers.xdp import rules
from tiled.providers.xdp.assembler import Assembler, Label, Register
from tiled.providers.xdp.layout import TIMESTAMP
from tiled.providers.xdp.rules import RuleMaps, Shape

R0, R1, R2, R3 = Register.R0, Register.R1, Register.R2, Register.R3
MAC: Final = Register.R4  # this and VLAN last until the first call
VLAN: Final = Register.R5
CONTEXT: Final = Register.R6
HEADER: Final = Register.R7  # the header being read
END: Final = Register.R8  # in a copy of the headers, the number of bytes from HEADER on
IP: Final = Register.R9  # the IP header in front of the UDP header

XDP_PASS, XDP_REDIRECT = 2, 4
TALLY_SLOTS: Final = 1024  # for each device: one for each queue
MAP_LOOKUP_ELEM, REDIRECT_MAP, XDP_ADJUST_META = 1, 51, 54  # helpers
XDP_GET_BUFF_LEN, XDP_LOAD_BYTES = 188, 189
HEADERS_COPY: Final = 128  # bytes: more than the longest headers that the program reads
SHORTEST_BUFFER: Final = ETHERNET + VLAN_TAG
DATA, DATA_END, DATA_META, INGRESS_IFINDEX, RX_QUEUE_INDEX = range(0, 20, 4)  # in struct xdp_md

GRE_KEY: Final = 4  # its size
SOURCE_AT: Final = {4: IPV4_SOURCE, 16: IPV6_SOURCE}  # by address size; the destination follows

# Where the key is built on the stack. A long key starts with the source, below the tunnel.
SHORT_KEY: Final = -32
TUNNEL: Final = SHORT_KEY - rules.TUNNEL_BYTES


@dataclass(frozen=True)
class Limits:
    max_frame: int
    mtu: int  # a longer packet is several datagrams, merged by the sender's offload
    pass_unfinished: bool  # leave to the kernel a checksum that is only the pseudo-header's sum
    only_device: int = 0  # leave to the kernel the frames of any other that runs the program
    timestamp_function: int = 0  # put what this gives in front of each frame for a tile
    vlan_function: int = 0  # leave to the kernel a frame for which this gives a VLAN
    copies: int = 0  # a map with HEADERS_COPY bytes for each CPU, if sockets take frames in pieces


class Tally(NamedTuple):
    """Where a device's program counts the frames that it redirects."""

    fd: int
    offset: int
    is_atomic: bool  # a driver runs each queue on one CPU at a time, and generic mode does not


class _Program(Assembler):
    def __init__(self, rule_maps: RuleMaps, sockets: int, tally: Tally, limits: Limits) -> None:
        super().__init__()
        self.rule_maps, self.limits = rule_maps, limits
        self.to_kernel, self.to_tile = Label(), Label()
        self.reads_copy, in_pieces = False, Label() if limits.copies else self.to_kernel

        self.find_frame(in_pieces)
        self.ethernet()
        self.ip(tunnelled=False)
        if limits.copies:
            self.place(in_pieces)
            self.copy_headers()
            self.reads_copy = True
            self.ethernet()
            self.ip(tunnelled=False)
            self.reads_copy = False

        self.place(self.to_tile)
        if limits.vlan_function:
            self.pass_if_tag_was_stripped()
        if limits.timestamp_function:
            self.stamp()
        self.load_map(R1, sockets)
        self.load(R2, 4, CONTEXT, RX_QUEUE_INDEX)
        self.do(R3, "=", XDP_PASS)  # the verdict for a queue that has no socket
        self.call(REDIRECT_MAP)
        with self.when(R0, "==", XDP_REDIRECT):
            self.count(tally)
        self.exit()

        self.place(self.to_kernel)
        self.do(R0, "=", XDP_PASS)
        self.exit()

    def count(self, tally: Tally) -> None:
        self.load(R1, 4, CONTEXT, RX_QUEUE_INDEX)
        self.do(R1, "&=", TALLY_SLOTS - 1)
        self.do(R1, "<<=", TALLY_STRIDE.bit_length() - 1)
        self.point_into_array(R2, tally.fd)
        self.do(R2, "+=", tally.offset)
        self.do(R2, "+=", R1)
        if tally.is_atomic:
            self.do(R1, "=", 1)
            self.add_atomically(R2, 0, R1)
        else:
            self.load(R1, 8, R2, 0)
            self.do(R1, "+=", 1)
            self.store(R2, 0, R1)

    def need(self, length: int) -> None:
        if self.reads_copy:
            self.jump_if(END, "signed <", length, self.to_kernel)
        else:
            self.point(R1, HEADER, length)
            self.jump_if(R1, ">", END, self.to_kernel)

    def advance(self, length: int) -> None:
        self.do(HEADER, "+=", length)
        if self.reads_copy:
            self.do(END, "+=", -length)

    def find_frame(self, in_pieces: Label) -> None:
        self.do(CONTEXT, "=", R1)
        if self.limits.only_device:
            self.load(R1, 4, CONTEXT, INGRESS_IFINDEX)
            self.jump_if(R1, "!=", self.limits.only_device, self.to_kernel)
        self.load(HEADER, 4, CONTEXT, DATA)
        self.load(END, 4, CONTEXT, DATA_END)
        self.point(R1, HEADER, self.limits.max_frame + 1)
        self.jump_if(R1, "<=", END, self.to_kernel)
        self.point(R1, HEADER, SHORTEST_BUFFER)
        self.jump_if(R1, ">", END, in_pieces)

    def copy_headers(self) -> None:
        """At a large MTU mlx5e leaves the first buffer empty, and has the whole frame in others."""
        self.push(SHORT_KEY, 0)
        self.load_map(R1, self.limits.copies)
        self.point(R2, Register.FRAME_POINTER, SHORT_KEY)
        self.call(MAP_LOOKUP_ELEM)
        self.jump_if(R0, "==", 0, self.to_kernel)
        self.do(HEADER, "=", R0)
        self.do(R1, "=", CONTEXT)
        self.call(XDP_GET_BUFF_LEN)
        self.jump_if(R0, "<=", ETHERNET + VLAN_TAG, self.to_kernel)
        self.do(END, "=", R0)
        with self.when(R0, ">", HEADERS_COPY):
            self.do(R0, "=", HEADERS_COPY)
        self.do(R1, "=", CONTEXT)
        self.do(R2, "=", 0)
        self.do(R3, "=", HEADER)
        self.do(Register.R4, "=", R0)
        self.call(XDP_LOAD_BYTES)
        self.jump_if(R0, "!=", 0, self.to_kernel)

    def ethernet(self) -> None:
        """Leaves the type of what follows in R2."""
        self.load(MAC, 8, HEADER, 0)
        self.do(MAC, "<<=", 16)
        self.do(MAC, ">>=", 16)
        self.do(VLAN, "=", rules.UNTAGGED)
        self.load_be16(R2, HEADER, 12)
        with self.when(R2, "==", TYPE_VLAN):
            self.load_be16(VLAN, HEADER, 14)
            self.do(VLAN, "&=", 0xFFF)
            self.load_be16(R2, HEADER, 16)
            self.advance(VLAN_TAG)
        self.advance(ETHERNET)

    def ip(self, *, tunnelled: bool) -> None:
        # A frame in several buffers shows only its first, so its length is taken from IP.
        longest = min(self.limits.mtu, self.limits.max_frame - ETHERNET - VLAN_TAG)
        self.do(IP, "=", HEADER)
        with self.when(R2, "==", TYPE_IPV4):
            self.need(IPV4)
            self.load_be16(R1, HEADER, 2)
            self.jump_if(R1, ">", longest, self.to_kernel)
            self.load_be16(R1, HEADER, 6)
            self.do(R1, "&=", IS_FRAGMENT)
            self.jump_if(R1, "!=", 0, self.to_kernel)
            self.load(R2, 1, HEADER, 0)
            self.load(R3, 1, HEADER, 9)
            with self.when(R3, "==", socket.IPPROTO_UDP):
                self.skip_ipv4_header()
                self.udp(4, tunnelled=tunnelled)
            if tunnelled:
                self.jump(self.to_kernel)
            else:
                self.jump_if(R3, "!=", socket.IPPROTO_GRE, self.to_kernel)
                self.jump_if(R2, "!=", IPV4_PLAIN, self.to_kernel)
                self.gre()
                self.ip(tunnelled=True)

        self.jump_if(R2, "!=", TYPE_IPV6, self.to_kernel)
        self.need(IPV6)
        self.load_be16(R1, HEADER, 4)
        self.jump_if(R1, ">", longest - IPV6, self.to_kernel)
        self.load(R1, 1, HEADER, 6)
        self.jump_if(R1, "!=", socket.IPPROTO_UDP, self.to_kernel)
        self.advance(IPV6)
        self.udp(16, tunnelled=tunnelled)

    def skip_ipv4_header(self) -> None:
        """R2 holds its first byte: the version, and the length in words."""
        done = Label()
        for words in range(5, 16):
            with self.when(R2, "==", 0x40 | words):
                self.advance(4 * words)
                self.jump(done)
        self.jump(self.to_kernel)
        self.place(done)

    def gre(self) -> None:
        """Puts the tunnel into the key, and leaves the type of what follows in R2."""
        self.need(IPV4 + GRE + GRE_KEY)
        self.load(R1, 8, HEADER, SOURCE_AT[4])
        self.push(TUNNEL, R1)
        self.load_be16(R1, HEADER, IPV4)
        self.load_be16(R2, HEADER, IPV4 + 2)
        self.do(R3, "=", rules.TUNNEL_WITHOUT_KEY)
        self.do(R0, "=", 0)
        with self.when(R1, "!=", 0):
            # The kernel checks a tunnel's checksums and sequence numbers.
            self.jump_if(R1, "!=", GRE_HAS_KEY, self.to_kernel)
            self.do(R3, "=", rules.TUNNEL_WITH_KEY)
            self.load(R0, 4, HEADER, IPV4 + GRE)
            self.advance(GRE_KEY)
        self.do(R3, "<<=", 32)
        self.do(R3, "|=", R0)
        self.push(TUNNEL + 8, R3)
        self.advance(IPV4 + GRE)

    def udp(self, address_bytes: int, *, tunnelled: bool) -> None:
        self.need(UDP)
        if self.limits.pass_unfinished:
            self.pass_if_unfinished(address_bytes)
        self.build_short_key(address_bytes, tunnelled=tunnelled)
        long = Shape(address_bytes, long=True)
        long_key = TUNNEL - long.source_bytes
        words = range(0, long.source_bytes, 8)
        if tunnelled:
            for word in words:
                self.push(long_key + word, 0)
            self.look_up(long, long_key)
        else:
            self.look_up(Shape(address_bytes, long=False), SHORT_KEY)
            self.push(TUNNEL, 0)
            self.push(TUNNEL + 8, 0)
        # No rule takes it from any sender, but one may from this sender.
        for word in words:
            self.load(R1, 4 if address_bytes == 4 else 8, IP, SOURCE_AT[address_bytes] + word)
            self.push(long_key + word, R1)
        self.look_up(long, long_key)
        self.jump(self.to_kernel)

    def build_short_key(self, address_bytes: int, *, tunnelled: bool) -> None:
        # In whole words: without CAP_PERFMON, each first store to the stack costs a barrier.
        destination = SOURCE_AT[address_bytes] + address_bytes
        self.load(R1, 2, HEADER, 2)
        self.do(R1, "<<=", 48)
        self.do(MAC, "|=", R1)
        if address_bytes == 4:
            self.load(R1, 4, IP, destination)
            self.do(R1, "<<=", 32)
            self.do(VLAN, "|=", R1)
            if not tunnelled:
                self.try_shortcut()
        else:
            for word in (0, 8):
                self.load(R1, 8, IP, destination + word)
                self.push(SHORT_KEY + 16 + word, R1)
        self.push(SHORT_KEY, MAC)
        self.push(SHORT_KEY + 8, VLAN)

    def try_shortcut(self) -> None:
        """MAC and VLAN hold the two words of the key."""
        self.load(R1, 1, HEADER, 3)
        self.load(R2, 1, IP, SOURCE_AT[4] + 7)
        self.do(R1, "+=", R2)
        self.do(R1, "&=", rules.SHORTCUTS - 1)
        self.do(R1, "<<=", 4)
        self.point_into_array(R2, self.rule_maps.shortcuts.fd)
        self.do(R2, "+=", R1)
        self.load(R1, 8, R2, 0)
        self.load(R2, 8, R2, 8)
        with self.when(R1, "==", MAC):
            self.jump_if(R2, "==", VLAN, self.to_tile)

    def look_up(self, shape: Shape, key: int) -> None:
        self.load_map(R1, self.rule_maps.maps[shape].fd)
        self.point(R2, Register.FRAME_POINTER, key)
        self.call(MAP_LOOKUP_ELEM)
        self.jump_if(R0, "!=", 0, self.to_tile)

    def pass_if_tag_was_stripped(self) -> None:
        """A tag with only a priority names no VLAN. The driver fails if there was no tag."""
        self.push(SHORT_KEY, 0)
        self.do(R1, "=", CONTEXT)
        self.point(R2, Register.FRAME_POINTER, SHORT_KEY)  # for its protocol
        self.point(R3, Register.FRAME_POINTER, SHORT_KEY + 4)
        self.call_kernel(self.limits.vlan_function)
        self.do(R0, "<<=", 32)  # it is an int
        with self.when(R0, "==", 0):
            self.load(R1, 2, Register.FRAME_POINTER, SHORT_KEY + 4)
            self.do(R1, "&=", 0xFFF)
            self.jump_if(R1, "!=", 0, self.to_kernel)

    def read_time(self) -> None:
        """Onto the stack, where the key was. The driver leaves the 0 if it has no time."""
        self.push(SHORT_KEY, 0)
        self.do(R1, "=", CONTEXT)
        self.point(R2, Register.FRAME_POINTER, SHORT_KEY)
        self.call_kernel(self.limits.timestamp_function)

    def stamp(self) -> None:
        """No frame reaches a tile without the word, since nothing else says that it is there."""
        self.read_time()
        self.do(R1, "=", CONTEXT)
        self.do(R2, "=", -TIMESTAMP)
        self.call(XDP_ADJUST_META)
        self.load(HEADER, 4, CONTEXT, DATA_META)
        self.load(END, 4, CONTEXT, DATA)
        self.need(TIMESTAMP)
        self.load(R1, 8, Register.FRAME_POINTER, SHORT_KEY)
        self.store(HEADER, 0, R1)

    def pass_if_unfinished(self, address_bytes: int) -> None:
        self.load(R2, 2, HEADER, 4)
        self.do(R2, "+=", socket.htons(socket.IPPROTO_UDP))
        for word in range(0, 2 * address_bytes, 4):
            self.load(R1, 4, IP, SOURCE_AT[address_bytes] + word)
            self.do(R2, "+=", R1)
        for _ in range(3):  # enough to fold 36 bits to 16
            self.do(R1, "=", R2)
            self.do(R1, ">>=", 16)
            self.do(R2, "&=", 0xFFFF)
            self.do(R2, "+=", R1)
        self.load(R1, 2, HEADER, 6)
        self.jump_if(R1, "==", R2, self.to_kernel)


def assemble(rule_maps: RuleMaps, sockets: int, tally: Tally, limits: Limits) -> bytes:
    """The program for one device. `sockets` is the descriptor of its map of them."""
    return _Program(rule_maps, sockets, tally, limits).finish()
