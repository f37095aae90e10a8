"""The arguments of recvmmsg and sendmmsg, as a 64-bit Linux lays them out."""

from typing import Final

from tiled.abi.frames import MAX_BATCH
from tiled.abi.layout import PAGE
from tiled.jit.layout import BE16, I32, I64, U8, U16, U32, Array, Layout, array

HEADROOM: Final = 64  # in front of a payload, for the headers that the tile writes
LARGEST: Final = 1 << 16  # what one call can return, merged datagrams included
OVERFLOW_STRIDE: Final = LARGEST + PAGE
OVERFLOWS_IN_A_WORKER: Final = 512  # merged datagrams touch them all, so this bounds its memory
WHOLE_MESSAGES: Final = 4  # in one call, so that they are still in the cache when we cut them
MAX_SEGMENTS: Final = 64  # UDP_MAX_SEGMENTS on the oldest kernel that we run on
MAX_MERGED_BYTES: Final = 65000

UNUSED: Final = 0xFFFFFFFF  # as the length of a message that the kernel has not filled

SOL_SOCKET, SO_RXQ_OVFL, SO_MEMINFO = 1, 40, 55
SOL_IP, IP_TOS, IP_PKTINFO, IP_RECVERR = 0, 1, 8, 11
SOL_IPV6, IPV6_RECVERR, IPV6_PKTINFO, IPV6_TCLASS = 41, 25, 50, 67
SOL_UDP, UDP_SEGMENT, UDP_GRO = 17, 103, 104


class Vector(Layout):  # struct iovec
    base: I64
    length: I64


class Message(Layout, size=64):  # struct mmsghdr
    name: I64
    name_length: I64
    vectors: I64
    vector_count: I64
    control: I64
    control_length: I64
    flags: I64
    length: U32


class Name(Layout, size=32, packed=True):  # struct sockaddr_in6, and sockaddr_in over it
    family: U16
    port: BE16
    ipv4: U32  # or the flow label
    high: I64
    low: I64
    scope: U32


class Control(Layout):  # struct cmsghdr
    length: I64
    level: I32
    kind: I32


class PacketInfo4(Layout):  # struct in_pktinfo
    interface: U32
    local: U32
    destination: U32


class PacketInfo6(Layout):  # struct in6_pktinfo
    high: I64
    low: I64
    interface: U32


class MemoryInfo(Layout):  # what SO_MEMINFO gives
    received: U32
    receive_buffer: U32
    queued: U32
    send_buffer: U32
    others: Array[int] = array(U32, 4)
    drops: U32


class ExtendedError(Layout):  # struct sock_extended_err
    errno: U32
    origin: U8
    info: U32  # for a datagram that was too long, the MTU


CONTROL_SIZE: Final = 128  # a PacketInfo6, a segment size, a TOS and a count, each after a Control


class Incoming(Layout, size=192):
    name: Name
    control: Array[int] = array(U8, CONTROL_SIZE)


class ErrorMessage(Layout):
    message: Message
    name: Name  # where the datagram was going
    control: Array[int] = array(U8, 2 * CONTROL_SIZE)


class Landing(Layout):
    """A chunk that waits for a datagram."""

    payload: I64  # HEADROOM into the chunk
    vector: I64  # the address of the Vector that points there


class Outgoing(Layout):
    """One datagram, or several of one size and flow that the kernel will cut apart."""

    name: Name
    control: Array[int] = array(U8, CONTROL_SIZE)
    bytes: I64
    note: Array[int] = array(I64, 8)  # the caller's


class Inbox(Layout):
    """Each message lands in `parts` chunks, `piece` bytes in each, and goes on in an overflow area.

    So large merged datagrams each get a chunk with no copy of ours. Small ones land in one piece,
    with no parts. A plain socket's messages need no overflow, and the kernel likes one vector best.
    """

    messages: I64  # MAX_BATCH of them, in memory that outlives the tile
    incoming: Array[Incoming] = array(Incoming, MAX_BATCH)
    landings: Array[Landing] = array(Landing, MAX_BATCH)
    vectors: Array[Vector] = array(Vector, 2 * MAX_BATCH)
    capacity: I64  # of a chunk, after its headroom
    chunks: I64
    overflows: I64  # the address of the first area
    overflow_count: I64
    parts: I64
    piece: I64
    is_plain: I64
    unused_vector: Vector  # for a landing that no message points to
    limit: I64  # messages in one call


class Outbox(Layout):
    count: I64
    used_vectors: I64
    fd: I64
    messages: Array[Message] = array(Message, MAX_BATCH)
    outgoing: Array[Outgoing] = array(Outgoing, MAX_BATCH)
    vectors: Array[Vector] = array(Vector, MAX_BATCH)
