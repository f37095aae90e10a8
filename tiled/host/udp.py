"""What the kernel says of other processes' UDP sockets."""

import ctypes
import functools
import select
import socket
import struct
import sys
from collections.abc import Container, Iterator
from ipaddress import IPv6Address, ip_address
from pathlib import Path
from typing import Final, NamedTuple

from tiled.host import proc

MCAST_MSFILTER, MCAST_INCLUDE = 48, 1
MOST_SOURCES: Final = 256  # of one group; the kernel's own limit is lower unless it is raised
ADDRESS_SIZE: Final = 128  # struct sockaddr_storage
_FILTER: Final = struct.Struct(f"=I4x{ADDRESS_SIZE}sII")  # struct group_filter, up to its sources

_libc = ctypes.CDLL(None)


class Row(NamedTuple):
    """One bound socket of this network namespace."""

    inode: int
    address: str
    port: int
    queued_bytes: int
    drops: int


@functools.lru_cache(4096)
def plain_address(address: str | bytes) -> str:
    """Without a scope, and a mapped IPv4 address as itself."""
    found = ip_address(address.partition("%")[0] if isinstance(address, str) else address)
    return str((isinstance(found, IPv6Address) and found.ipv4_mapped) or found)


def _unpacked(text: bytes) -> bytes:
    words = (int(text[at : at + 8], 16) for at in range(0, len(text), 8))
    return b"".join(word.to_bytes(4, sys.byteorder) for word in words)


def bound_sockets(ports: Container[int] | None = None) -> list[Row]:
    """Those on these ports, or on any."""
    rows = []
    for line in (*proc.lines("udp")[1:], *proc.lines("udp6")[1:]):
        _, local, rest = line.split(maxsplit=2)
        port = int(local[-4:], 16)
        if ports is None or port in ports:
            fields, address = rest.split(), plain_address(_unpacked(local[:-5]))
            queued = int(fields[2].partition(b":")[2], 16)
            rows.append(Row(int(fields[7]), address, port, queued, int(fields[10])))
    return rows


def is_bound_here(inode: int, port: int) -> bool:
    """A list that changes while it is read may leave a socket out, so it is read twice."""
    return any(row.inode == inode for _ in range(2) for row in bound_sockets({port}))


def memberships(shown: socket.socket) -> Iterator[tuple[str, int, bool, tuple[str, ...]]]:
    """Each group, its device, whether its sources are the only ones to hear, and those.

    The kernel has no call that lists them, so it is asked about each group of the host.
    """
    buffer = ctypes.create_string_buffer(_FILTER.size + MOST_SOURCES * ADDRESS_SIZE)
    for device, group in proc.joined_groups():
        is_six = len(group) == 16
        level, family = (
            (socket.IPPROTO_IPV6, socket.AF_INET6) if is_six else (socket.SOL_IP, socket.AF_INET)
        )
        start = struct.pack("=H6x" if is_six else "=H2x", family)
        _FILTER.pack_into(buffer, 0, device, start + group, 0, MOST_SOURCES)
        length = ctypes.c_uint(len(buffer))
        if _libc.getsockopt(shown.fileno(), level, MCAST_MSFILTER, buffer, ctypes.byref(length)):
            continue
        _, _, mode, count = _FILTER.unpack_from(buffer)
        places = range(_FILTER.size + len(start), len(buffer), ADDRESS_SIZE)[:count]
        sources = (plain_address(ctypes.string_at(buffer, at + len(group))[at:]) for at in places)
        yield plain_address(group), device, mode == MCAST_INCLUDE, tuple(sources)


class Lifetimes:
    """Tells which sockets are still open in any process, without keeping them open.

    An epoll set forgets a file only when its last descriptor anywhere is closed.
    """

    def __init__(self) -> None:
        self._set: select.epoll | None = None

    def watch(self, fd: int) -> None:
        self._set = self._set or select.epoll()
        self._set.register(fd, 0)

    def open_inodes(self) -> set[int]:
        if not self._set:
            return set()
        words = Path(f"/proc/self/fdinfo/{self._set.fileno()}").read_bytes().split()
        return {int(word[4:], 16) for word in words if word.startswith(b"ino:") and word[4:]}
