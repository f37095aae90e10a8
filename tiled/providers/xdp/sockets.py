"""One queue's AF_XDP socket and rings. The names follow linux/if_xdp.h."""

import ctypes
import mmap
import os
import socket
import struct
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Final, NamedTuple

from tiled.jit.layout import address_of
from tiled.providers.xdp.layout import AF_XDP, OFFSET_SHIFT, Descriptor, Ring, SendMetadata, Socket

SOL_XDP: Final = 283
MMAP_OFFSETS, RX_RING, TX_RING, UMEM_REG, FILL_RING, COMPLETION_RING = range(1, 7)
STATISTICS, MAX_TX_SKB_BUDGET = 7, 9
SHARED_UMEM, COPY, ZEROCOPY, USE_SG = 1, 2, 4, 16  # flags of bind
UNALIGNED_CHUNKS, TX_METADATA_LEN = 1, 4  # flags of UMEM_REG

SO_SNDBUFFORCE, SO_BUSY_POLL, SO_INCOMING_NAPI_ID = 32, 46, 56
SO_PREFER_BUSY_POLL, SO_BUSY_POLL_BUDGET = 69, 70
BUSY_POLL_MICROSECONDS: Final = 20  # any but 0 turns it on: our calls never block
SEND_BUFFER_PER_PIECE: Final = 8192

_libc = ctypes.CDLL(None, use_errno=True)


class RingKind(NamedTuple):
    order: int  # in struct xdp_mmap_offsets
    option: int
    page: int  # XDP_PGOFF_RX_RING and the like
    entry_size: int


RECEIVE: Final = RingKind(0, RX_RING, 0, Descriptor.SIZE)
SEND: Final = RingKind(1, TX_RING, 0x80000000, Descriptor.SIZE)
FILL: Final = RingKind(2, FILL_RING, 0x100000000, 8)
COMPLETION: Final = RingKind(3, COMPLETION_RING, 0x180000000, 8)


def _bind(xsk: socket.socket, flags: int, interface: int, queue: int, shared: int) -> None:
    address = struct.pack("=HH3I", AF_XDP, flags, interface, queue, shared)
    if _libc.bind(xsk.fileno(), address, len(address)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


class XdpSocket:
    """`record` is what the compiled half sees of it."""

    def __init__(self, stack: ExitStack, record: Socket) -> None:
        self._stack, self.record = stack, record
        self._socket = stack.enter_context(socket.socket(AF_XDP, socket.SOCK_RAW))
        self._sender: socket.socket | None = None
        self._wants_busy_poll = False
        record.fd = self._socket.fileno()

    def register(self, size: int, stride: int, flags: int) -> None:
        """Pin the memory from `record.base` on."""
        metadata = SendMetadata.SIZE if flags & TX_METADATA_LEN else 0
        request = struct.pack("=2QI4x2I", self.record.base, size, stride, flags, metadata)
        self._socket.setsockopt(SOL_XDP, UMEM_REG, request)

    def make_rings(self, receive_chunks: Sequence[int], waiting: int, send_chunks: int) -> None:
        """At most `waiting` chunks can wait for the tile.

        A queue that does not send must have a completion ring all the same.
        """
        record, receiving = self.record, len(receive_chunks)
        self._make_ring(self._socket, record.receive, RECEIVE, waiting)
        self._make_ring(self._socket, record.fill, FILL, receiving)
        self._make_ring(self._socket, record.completion, COMPLETION, max(send_chunks, 1))
        # Before binding, since a zero-copy driver fills its queue as it binds.
        self._fill_ring()[:receiving] = [chunk - record.base for chunk in receive_chunks]
        record.fill.position = ctypes.c_uint32.from_address(record.fill.producer).value = receiving

    def _make_ring(self, xsk: socket.socket, ring: Ring, kind: RingKind, count: int) -> None:
        size = 1 << max(count - 1, 0).bit_length()
        xsk.setsockopt(SOL_XDP, kind.option, size)
        offsets = xsk.getsockopt(SOL_XDP, MMAP_OFFSETS, 128)
        producer, consumer, entries = struct.unpack_from("=3Q", offsets, 32 * kind.order)
        length, how = entries + size * kind.entry_size, mmap.MAP_SHARED | mmap.MAP_POPULATE
        memory = self._stack.enter_context(mmap.mmap(xsk.fileno(), length, how, offset=kind.page))
        base = address_of(ctypes.c_char.from_buffer(memory))
        ring.producer, ring.consumer = base + producer, base + consumer
        ring.entries, ring.mask = base + entries, size - 1

    def _fill_ring(self) -> ctypes.Array[ctypes.c_int64]:
        return (ctypes.c_int64 * (self.record.fill.mask + 1)).from_address(self.record.fill.entries)

    def bind(self, interface: int, queue: int, flags: int, owner: "XdpSocket | None") -> None:
        """`owner` registered the memory, if this socket did not, and then its flags hold.

        Never with XDP_USE_NEED_WAKEUP: Intel's drivers would then stop the whole queue, with the
        host's traffic in it, whenever the receive ring is full.
        """
        flags, shared = (SHARED_UMEM, owner.record.fd) if owner else (flags, 0)
        _bind(self._socket, flags, interface, queue, shared)

    def add_sender(self, interface: int, queue: int, send_chunks: int) -> None:
        """A second socket on the queue, which nobody waits on.

        In copy mode, each frame that is sent runs the wake-up of whoever watches its socket.
        """
        sender = self._stack.enter_context(socket.socket(AF_XDP, socket.SOCK_RAW))
        self._make_ring(sender, self.record.send, SEND, send_chunks)
        _bind(sender, SHARED_UMEM, interface, queue, self.record.fd)
        self.record.send_fd = sender.fileno()
        self._sender = sender
        size = self.record.send.mask + 1
        with suppress(OSError):  # from Linux 6.17, copy mode can send a whole ring in one call
            sender.setsockopt(SOL_XDP, MAX_TX_SKB_BUDGET, size)
        with suppress(OSError):
            room = min(size * SEND_BUFFER_PER_PIECE, 1 << 29)
            sender.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, room)

    def prefer_busy_polling(self, budget: int, *, to_send: bool) -> None:
        """A socket that prefers it never wakes the driver, which may then never send."""
        with suppress(OSError):  # from Linux 5.11, with CONFIG_NET_RX_BUSY_POLL
            for xsk in [self._socket, self._sender] if to_send and self._sender else [self._socket]:
                xsk.setsockopt(socket.SOL_SOCKET, SO_PREFER_BUSY_POLL, 1)
                xsk.setsockopt(socket.SOL_SOCKET, SO_BUSY_POLL_BUDGET, budget)
                xsk.setsockopt(socket.SOL_SOCKET, SO_BUSY_POLL, BUSY_POLL_MICROSECONDS)
            self._wants_busy_poll = True
        self.notice_driver_queue()

    def notice_driver_queue(self) -> None:
        """Poll only once the kernel has tied the socket to a queue, which may take a packet."""
        if self._wants_busy_poll:
            queue = self._socket.getsockopt(socket.SOL_SOCKET, SO_INCOMING_NAPI_ID)
            self.record.busy_polls.store(queue != 0)

    def lost_device(self) -> bool:
        """True once, after the device was removed."""
        return self._socket.getsockopt(socket.SOL_SOCKET, socket.SO_ERROR) != 0

    def dropped(self) -> int:
        """Redirected frames that found no chunk, or no room in the receive ring."""
        counters = struct.unpack("=6Q", self._socket.getsockopt(SOL_XDP, STATISTICS, 48))
        no_chunk, _, _, ring_full, _, _ = counters
        return int(no_chunk + ring_full)

    def chunks_in_rings(self, stride: int) -> list[int]:
        """In copy mode, where the kernel's nth frame is in the nth chunk that it was given."""
        receive, fill, given = self.record.receive, self.record.fill, self._fill_ring()
        produced = ctypes.c_uint32.from_address(receive.producer).value
        filled = receive.position + (produced - receive.position) % (1 << 32)
        chunk_bits = (1 << OFFSET_SHIFT) - stride
        offsets = [
            Descriptor.at(receive.entries, position & receive.mask).offset & chunk_bits
            for position in range(receive.position, filled)
        ]
        offsets += [given[position & fill.mask] for position in range(filled, fill.position)]
        return [self.record.base + offset for offset in offsets]
