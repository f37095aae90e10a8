"""recvmmsg and sendmmsg, from compiled code."""

import socket
from typing import Final, NamedTuple

from tiled.abi import mmsg as m
from tiled.abi.formats import Words
from tiled.abi.mmsg import Control, Inbox, Landing, Message, Name, Outbox, Vector
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.jit.machine import syscall_number
from tiled.wire.addresses import is_ipv4, is_multicast, mapped, unmapped

SYS_RECVMMSG: Final = syscall_number("recvmmsg")
SYS_SENDMMSG: Final = syscall_number("sendmmsg")
SYS_RECVMSG: Final = syscall_number("recvmsg")
SYS_GETSOCKOPT: Final = syscall_number("getsockopt")
AF_INET, AF_INET6 = int(socket.AF_INET), int(socket.AF_INET6)
DONTWAIT, ERRQUEUE = int(socket.MSG_DONTWAIT), int(socket.MSG_ERRQUEUE)
TRUNC: Final = int(socket.MSG_TRUNC)

_memory_info = raw.stack(m.MemoryInfo.SIZE + 4)


class Ancillary(NamedTuple):
    """What the kernel says of a message."""

    destination: Words
    interface: int
    to_many: int
    segment: int  # the size of its datagrams; 0 if it is one
    tos: int
    drops: int  # the socket's count when it came


@inline
def overflow_of(inbox: Inbox, index: int) -> int:
    """Where a message would start if it were all in its overflow area."""
    return inbox.overflows + index * m.OVERFLOW_STRIDE + m.HEADROOM


@routine
def _arrange(inbox: Inbox, parts: int, piece: int, is_plain: int) -> None:
    inbox.parts, inbox.piece, inbox.is_plain = parts, piece, is_plain
    inbox.limit = inbox.chunks // parts if parts else min(inbox.chunks, m.WHOLE_MESSAGES)
    inbox.limit = inbox.limit if is_plain else min(inbox.limit, inbox.overflow_count)
    for index in range(inbox.chunks):
        inbox.landings[index].vector = address_of(inbox.unused_vector)
    for index in range(inbox.limit):
        message = Message.at(inbox.messages, index)
        vectors = address_of(inbox.vectors[index * (parts + 1)])
        message.vectors, message.vector_count = vectors, parts + 1 - is_plain
        for part in range(parts):
            landing, vector = inbox.landings[index * parts + part], Vector.at(vectors, part)
            vector.base, vector.length, landing.vector = landing.payload, piece, address_of(vector)
        rest = Vector.at(vectors, parts)
        rest.base, rest.length = (
            overflow_of(inbox, index) + parts * piece,
            m.LARGEST - parts * piece,
        )


@inline
def arrange(inbox: Inbox, parts: int, piece: int, is_plain: int) -> None:
    """`piece` is at most the capacity, and `parts` of them fit both the chunks and a message."""
    if raw.unlikely(parts != inbox.parts or piece != inbox.piece or is_plain != inbox.is_plain):
        _arrange(inbox, parts, piece, is_plain)


@inline
def receive_messages(inbox: Inbox, fd: int, most: int) -> int:
    """A message that is cut short has its true length."""
    limit = min(inbox.limit, most)
    return max(0, raw.syscall(SYS_RECVMMSG, fd, inbox.messages, limit, DONTWAIT | TRUNC, 0))


@inline
def receive_error(into: m.ErrorMessage, fd: int) -> int:
    """The address of the next `ExtendedError`; 0 for another report; below 0 if there is none."""
    message = into.message
    message.name, message.name_length = address_of(into.name), Name.SIZE
    message.control, message.control_length = address_of(into.control), 2 * m.CONTROL_SIZE
    message.vectors = message.vector_count = 0
    if raw.syscall(SYS_RECVMSG, fd, address_of(message), ERRQUEUE | DONTWAIT) < 0:
        return -1
    at = message.control
    while at < message.control + message.control_length:
        control = Control.at(at)
        if control.kind == (m.IPV6_RECVERR if control.level == m.SOL_IPV6 else m.IP_RECVERR):
            return at + Control.SIZE
        at += (control.length + 7) & ~7
    return 0


@routine
def send_buffer_of(fd: int) -> tuple[int, int]:
    """The bytes that are in it, and its size."""
    at = _memory_info()
    info, length = m.MemoryInfo.at(at), at + m.MemoryInfo.SIZE
    info.queued = info.send_buffer = 0
    raw.store32(length, m.MemoryInfo.SIZE)
    raw.syscall(SYS_GETSOCKOPT, fd, m.SOL_SOCKET, m.SO_MEMINFO, at, length)
    return info.queued, info.send_buffer


@routine
def join_pieces(inbox: Inbox, index: int, length: int) -> None:
    """Make a message whole in its overflow area."""
    piece, start = inbox.piece, overflow_of(inbox, index)
    for part in range(min(inbox.parts, (length + piece - 1) // max(piece, 1))):
        payload = inbox.landings[index * inbox.parts + part].payload
        raw.copy(start + part * piece, payload, min(piece, length - part * piece))


@inline
def replace_chunk(landing: Landing, chunk: int) -> None:
    landing.payload = Vector.at(landing.vector).base = chunk + m.HEADROOM
    raw.prefetch_for_write(chunk)  # it has been out of use for a whole lap of its ring
    raw.prefetch_for_write(chunk + m.HEADROOM)


@inline
def sender_of(name: Name, six: bool) -> Words:
    return (name.high, name.low) if six else (0, mapped(name.ipv4))


@inline
def read_control(message: Message, destination: Words, interface: int) -> Ancillary:
    """The destination and the interface are as given if the kernel says nothing of them.

    Readies the message for the next call.
    """
    at, end = message.control, message.control + message.control_length
    message.name_length, message.control_length = Name.SIZE, m.CONTROL_SIZE
    to_many, segment, tos, drops = is_multicast(destination[0], destination[1]), 0, 0, 0
    while at < end:
        control, body = Control.at(at), at + Control.SIZE
        if control.level == m.SOL_IP and control.kind == m.IP_PKTINFO:
            info = m.PacketInfo4.at(body)
            destination, interface = (0, mapped(info.destination)), info.interface
            to_many = info.destination != info.local
        elif control.level == m.SOL_IPV6 and control.kind == m.IPV6_PKTINFO:
            info6 = m.PacketInfo6.at(body)
            destination, interface = (info6.high, info6.low), info6.interface
            to_many = is_multicast(info6.high, info6.low)
        elif control.level == m.SOL_UDP:
            segment = raw.load32(body)
        elif control.level == m.SOL_SOCKET:
            drops = raw.load32(body)
        else:
            tos = raw.load8(body)  # a byte for IPv4, and an int for IPv6
        at += (control.length + 7) & ~7
    return Ancillary(destination, interface, int(to_many), segment, tos, drops)


@inline
def _add_control(message: Message, level: int, kind: int, length: int) -> int:
    at = message.control + message.control_length
    control = Control.at(at)
    control.length, control.level, control.kind = Control.SIZE + length, level, kind
    message.control_length += (control.length + 7) & ~7
    return at + Control.SIZE


@inline
def _add_payload(outbox: Outbox, index: int, payload: int, length: int) -> None:
    vector = outbox.vectors[outbox.used_vectors]
    vector.base, vector.length = payload, length
    outbox.used_vectors += 1
    outbox.messages[index].vector_count += 1
    outbox.outgoing[index].bytes += length


@inline
def add_message(
    outbox: Outbox, payload: int, length: int, to: Words, port: int, source: Words, scope: int
) -> None:
    index = outbox.count
    outbox.count += 1
    message, outgoing = outbox.messages[index], outbox.outgoing[index]
    message.name, message.control = address_of(outgoing.name), address_of(outgoing.control)
    message.vectors = address_of(outbox.vectors[outbox.used_vectors])
    message.vector_count = message.control_length = outgoing.bytes = 0
    _add_payload(outbox, index, payload, length)

    name = outgoing.name
    name.port, name.high, name.low, name.scope = port, to[0], to[1], scope
    if is_ipv4(to[0], to[1]):
        name.family, name.ipv4, message.name_length = AF_INET, unmapped(to[1]), 16
        if source[1] | scope:
            info = m.PacketInfo4.at(_add_control(message, m.SOL_IP, m.IP_PKTINFO, 12))
            info.interface, info.local, info.destination = scope, unmapped(source[1]), 0
    else:
        name.family, name.ipv4, message.name_length = AF_INET6, 0, 28
        if source[0] | source[1] | scope:
            info6 = m.PacketInfo6.at(_add_control(message, m.SOL_IPV6, m.IPV6_PKTINFO, 20))
            info6.high, info6.low, info6.interface = source[0], source[1], scope


@inline
def set_tos_of_last(outbox: Outbox, six: bool, tos: int) -> None:
    level, kind = (m.SOL_IPV6, m.IPV6_TCLASS) if six else (m.SOL_IP, m.IP_TOS)
    raw.store32(_add_control(outbox.messages[outbox.count - 1], level, kind, 4), tos)


@inline
def merge_into_last(outbox: Outbox, payload: int, length: int, largest: int) -> bool:
    """Make this one more segment of the last message, which the caller knows is of its flow."""
    index = outbox.count - 1
    message, so_far = outbox.messages[index], outbox.outgoing[index].bytes
    segment = Vector.at(message.vectors).length
    if not 0 < length <= segment <= largest or so_far != segment * message.vector_count:
        return False
    if message.vector_count == m.MAX_SEGMENTS or so_far + length > m.MAX_MERGED_BYTES:
        return False
    if message.vector_count == 1:
        raw.store16(_add_control(message, m.SOL_UDP, m.UDP_SEGMENT, 2), segment)
    _add_payload(outbox, index, payload, length)
    return True


@inline
def send_messages(outbox: Outbox, first: int) -> int:
    """How many the kernel took from `first` on, or minus the errno of that one."""
    start = address_of(outbox.messages[first])
    return raw.syscall(SYS_SENDMMSG, outbox.fd, start, outbox.count - first, DONTWAIT)
