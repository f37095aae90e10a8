"""The guest's RAM, as QEMU shares it, at one offset in the model's own address space."""

import ctypes
import mmap
import os

from tests.card import layout
from tests.card.layout import Window
from tiled.shm.mapping import MAP_FIXED, Mapping

SPACE = 1 << 36

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class AccessError(Exception):
    pass


def _place(address, size, fd, offset):
    access = mmap.PROT_READ | mmap.PROT_WRITE
    if libc.mmap(address, size, access, mmap.MAP_SHARED | MAP_FIXED, fd, offset) == -1:
        raise OSError(ctypes.get_errno(), "cannot map the guest's RAM")


class GuestMemory:
    def __init__(self, card):
        self._card, self._space = card, Mapping(SPACE, writable=False)
        self._windows = {}  # the size, a descriptor and the offset in it, by the guest's address
        card.physical = self._space.address

    def map(self, address, size, fd, offset):
        _place(self._space.address + address, size, fd, offset)
        self._windows[address] = size, os.dup(fd), offset
        self._tell_engine()

    def unmap(self, address, size):
        for start in [start for start in self._windows if address <= start < address + size]:
            os.close(self._windows.pop(start)[1])
        self._tell_engine()

    def _tell_engine(self):
        spans = [Window(start, start + size) for start, (size, _, _) in self._windows.items()]
        self._card.windows[:] = spans + [Window()] * (layout.MAX_WINDOWS - len(spans))

    def _file_of(self, address, count):
        for start, (size, fd, offset) in self._windows.items():
            if start <= address and address + count <= start + size:
                return fd, offset + address - start
        raise AccessError(f"{count} bytes at {address:#x} are not in the guest's RAM")

    def local(self, address, count):
        self._file_of(address, count)
        return self._space.address + address

    def read(self, address, count):
        return ctypes.string_at(self.local(address, count), count)

    def write(self, address, data):
        ctypes.memmove(self.local(address, len(data)), bytes(data), len(data))

    def in_a_row(self, pages, log_page_size, page_offset, size):
        """The pages that a command lists, side by side. Its `start` is the buffer's first byte."""
        page_size = 4096 << log_page_size
        skipped = page_offset * page_size // 64
        if len(pages) * page_size < skipped + size:
            raise AccessError(f"{len(pages)} pages do not hold {size} bytes")
        mapping = Mapping(skipped + size + mmap.PAGESIZE)
        for offset, page in zip(range(0, skipped + size, page_size), pages, strict=False):
            part = min(page_size, skipped + size - offset)
            _place(mapping.address + offset, part, *self._file_of(page, part))
        mapping.start = mapping.address + skipped
        return mapping
