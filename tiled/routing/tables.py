"""The mirror's handle on the shared tables. One thread writes; any may ask."""

import ctypes
import fcntl
import mmap
import os
from collections.abc import Iterator
from typing import Final

from tiled import libc
from tiled.abi.routes import MIRROR_BEHIND
from tiled.host.netlink import HEADER
from tiled.jit import load
from tiled.jit.layout import address_of
from tiled.routing.host import WORD
from tiled.routing.layout import (
    ARENAS,
    BUFFER_BYTES,
    FILE_BYTES,
    IPV4,
    IPV6,
    LOADING,
    MAX_TABLES,
    RECORDS,
    UNSURE,
    Arena,
    Editor,
    Family,
    Header,
    Root,
)

MODULE: Final = "tiled.routing.native.editing"

Records = dict[tuple[int, int], bytes]  # content, by number and address


class Tables:
    def __init__(self, route_bytes: int | None = None) -> None:
        """`route_bytes` lowers the room for each family's routes."""
        self.code = load(MODULE)
        self.fd = libc.memfd_create("tiled-routes", libc.MFD_CLOEXEC | libc.MFD_ALLOW_SEALING)
        os.ftruncate(self.fd, FILE_BYTES)
        fcntl.fcntl(self.fd, libc.F_ADD_SEALS, libc.F_SEAL_SHRINK | libc.F_SEAL_GROW)
        self._memory = mmap.mmap(self.fd, FILE_BYTES)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))
        self.header = Header.at(self.address)
        self.header.hints.round.store(1)
        self.header.hints.oldest_round.store(1)
        self._buffer = ctypes.create_string_buffer(BUFFER_BYTES)
        self.editor = Editor(tables=self.address, buffer=ctypes.addressof(self._buffer))
        self._editor = address_of(self.editor)
        self._route_bytes = route_bytes or FILE_BYTES
        self.editor.arenas[RECORDS] = Arena(*ARENAS[RECORDS])
        self._records: dict[int, Records] = {}
        self.unplaced: set[tuple[int, int, int]] = set()  # records for which there was no room
        for family in (IPV4, IPV6):
            self.editor.families[family].state = UNSURE
            self.set_doubt(family, MIRROR_BEHIND)

    def close(self) -> None:
        """Tiles that still have the tables get KERNEL. Our mapping goes with the last reference."""
        for family in (IPV4, IPV6):
            self.set_doubt(family, MIRROR_BEHIND)
        os.close(self.fd)

    def set_doubt(self, family: int, reason: int) -> None:
        if self.header.doubt[family] != reason:
            self.code.set_doubt(self._editor, family, reason)

    def put(self, kind: int, number: int, address: int, content: bytes | None) -> None:
        """Set one record, or remove it."""
        records, name = self._records.setdefault(kind, {}), (kind, number, address)
        if records.get((number, address)) == content and name not in self.unplaced:
            return
        data = ctypes.create_string_buffer(content or b"")
        size = -1 if content is None else len(content)
        key = number << 8 | kind, address >> 64, address & WORD
        placed = self.code.put_record(self._editor, *key, ctypes.addressof(data), size)
        (self.unplaced.discard if placed else self.unplaced.add)(name)
        if content is None:
            del records[number, address]
        else:
            records[number, address] = content

    def replace(self, kind: int, records: Records) -> None:
        """Make these the only records of their kind."""
        before = self._records.get(kind, {})
        for key, content in records.items():
            if self.unplaced or before.get(key) != content:
                self.put(kind, *key, content)
        for key in before.keys() - records.keys():
            self.put(kind, *key, None)

    def count(self, kind: int) -> int:
        return len(self._records.get(kind, ()))

    def start_loading(self, family: int) -> None:
        """Forget a family's routes, and give their memory back."""
        self.set_doubt(family, MIRROR_BEHIND)
        start, end = ARENAS[family]
        self._memory.madvise(mmap.MADV_REMOVE, start, end - start)
        ctypes.memset(address_of(self.header.roots[family * MAX_TABLES]), 0, MAX_TABLES * Root.SIZE)
        self.editor.arenas[family] = Arena(start, min(end, start + self._route_bytes))
        self.editor.families[family] = Family(state=LOADING)

    def pump(self, fd: int, *, dumping: bool, datagrams: int) -> int:
        return self.code.pump(self._editor, fd, dumping, datagrams)

    def take_message(self) -> bytes:
        """The message at which `pump` stopped."""
        start = self.editor.buffer + self.editor.position
        size: int = HEADER.unpack(ctypes.string_at(start, HEADER.size))[0]
        self.editor.position += size + 3 & ~3
        return ctypes.string_at(start, size)

    def skip_datagram(self) -> None:
        self.editor.position = self.editor.filled

    def depends_on(
        self, family: int, *, link: int = 0, dead_only: bool = False, nexthop: int = 0
    ) -> bool:
        return bool(self.code.depends_on(self._editor, family, link, dead_only, nexthop))

    def take_wanted(self) -> Iterator[tuple[int, int, bool]]:
        """Each neighbour that tiles asked for: its link and address, and whether to resolve it."""
        if not self.header.any_wanted.load():
            return
        self.header.any_wanted.store(0)
        for slot in self.header.wanted:
            if check := slot.check:
                high, low, link, resolve = slot.high, slot.low, slot.link, slot.resolve
                slot.check = 0
                if (high + low + link + resolve - check) & WORD == 0:
                    yield link, (high & WORD) << 64 | low & WORD, bool(resolve)

    def recent_flows(self) -> list[tuple[bytes, bytes]]:
        """The source and destination of some IPv4 flows that took the fast path."""
        words = ((word & WORD).to_bytes(8, "big") for word in self.header.recent if word)
        return [(word[:4], word[4:]) for word in words]

    def bytes_used(self) -> int:
        return os.fstat(self.fd).st_blocks * 512
