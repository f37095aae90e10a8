"""The sizes of pools, rings and control blocks, and their first contents."""

import ctypes
import fcntl
import os
from array import array
from collections.abc import Sequence
from typing import Final

from tiled import libc
from tiled.abi import layout
from tiled.abi.layout import CHUNK_SHIFT, PAGE, ConsumerControl, Ring, Slot, TileControl
from tiled.jit.layout import CACHE_LINE, address_of, offset_of, round_up
from tiled.jit.machine import syscall_number
from tiled.shm.mapping import Mapping, write_header

FUTEX_WAKE: Final = 1


def odd_stride(size: int) -> int:
    """Chunks an odd number of cache lines apart spread over all of the cache's sets."""
    return round_up(size, CACHE_LINE) | CACHE_LINE


def pool_size(chunks: int, stride: int) -> int:
    """A page for the header, the chunks, and a page that the loop may read past the last one."""
    return round_up(2 * PAGE + chunks * stride, PAGE)


def copy_stride(max_datagram: int) -> int:
    return odd_stride(max_datagram + layout.HEADER_ROOM)


def _own_chunks_start(depth: int) -> int:
    return round_up(Ring.SIZE + depth * Slot.SIZE, CACHE_LINE)


def ring_size(depth: int, stride: int = 0) -> int:
    return _own_chunks_start(depth) + depth * stride + layout.HEADER_ROOM


def chunk_ids(start: int, stride: int, count: int) -> range:
    """How slots name `count` chunks in a row, the first of them at the offset `start`."""
    first, step = start >> CHUNK_SHIFT, stride >> CHUNK_SHIFT
    return range(first, first + count * step, step)


def _slot_bytes(address: int) -> memoryview:
    slots = (ctypes.c_uint8 * (Ring.at(address).depth * Slot.SIZE)).from_address(
        address + Ring.SIZE
    )
    return memoryview(slots).cast("B")


def slot_chunks(address: int) -> memoryview:
    """The chunk that each slot of a ring names."""
    return _slot_bytes(address).cast("I")[offset_of(Slot, "chunk") // 4 :: Slot.SIZE // 4]


def fill_swap_ring(address: int, chunks: Sequence[int]) -> None:
    Ring.at(address).depth = len(chunks)
    _slot_bytes(address).cast("q")[:: Slot.SIZE // 8] = array("q", [layout.SLOT_BUSY]) * len(chunks)
    slot_chunks(address)[:] = array("I", chunks)


def fill_copy_ring(address: int, depth: int, stride: int) -> None:
    fill_swap_ring(address, chunk_ids(_own_chunks_start(depth), stride, depth))
    Ring.at(address).stride = stride


def control_stride(send_ring_size: int) -> int:
    return TileControl.SIZE + (send_ring_size and send_ring_size + layout.SEND_OVERRUN)


def control_size(tiles: int, send_ring_size: int) -> int:
    return round_up(
        ConsumerControl.SIZE + tiles * control_stride(send_ring_size), os.sysconf("SC_PAGE_SIZE")
    )


def make_sealed(name: str, size: int, start: bytes) -> int:
    """A memfd that nobody can shrink: a truncated mapping would kill the tile that reads it."""
    fd = libc.memfd_create(name, libc.MFD_CLOEXEC | libc.MFD_ALLOW_SEALING)
    try:
        os.ftruncate(fd, size)
        fcntl.fcntl(fd, libc.F_ADD_SEALS, libc.F_SEAL_SHRINK | libc.F_SEAL_GROW)
        fcntl.fcntl(fd, libc.F_ADD_SEALS, libc.F_SEAL_SEAL)
        os.pwrite(fd, start, 0)
    except OSError:
        os.close(fd)
        raise
    return fd


def make_control_block(size: int) -> int:
    header = layout.Header()
    write_header(address_of(header), layout.CONTROL, size)
    return make_sealed("tiled-control", size, bytes(header))


def wake_consumer(control: Mapping, word: int) -> None:
    """Store `word` in a control block's futex, and wake a thread that waits there."""
    futex = ConsumerControl.at(control.address).futex
    futex.store(word)
    libc.syscall(syscall_number("futex"), address_of(futex), FUTEX_WAKE, 1)
