"""The model's end of the shim's socket, and the program's memory."""

import ctypes
import errno
import mmap
import os
import socket
import struct
from contextlib import suppress
from pathlib import Path

from tiled.libc import memfd_create

DONE, DONE_WITH_DESCRIPTOR, SHARE, LEND = range(4)  # as in shim.c
REPLY = struct.Struct("=IIQQ")
CAP_NET_RAW, CAP_IPC_LOCK = 13, 14
MAP_FIXED = 0x10

libc = ctypes.CDLL(None, use_errno=True)
libc.mmap.restype = ctypes.c_ssize_t
libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]
libc.munmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t]


class Refused(Exception):
    """The command fails with this errno."""


def require(condition, error=errno.EINVAL):
    if not condition:
        raise Refused(error)


class Mapping:
    """Address space that is given back when the last reference goes."""

    def __init__(self, size, fd=-1):
        self.size = size
        flags = mmap.MAP_SHARED if fd >= 0 else mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS
        self.address = self.start = libc.mmap(None, size, 3, flags, fd, 0)

    def __del__(self):
        libc.munmap(self.start, self.size)


def shared_pages(count):
    fd = memfd_create("virtual-nic-registers")
    os.ftruncate(fd, count * mmap.PAGESIZE)
    return fd, Mapping(count * mmap.PAGESIZE, fd)


class Connection:
    def __init__(self, accepted):
        self.socket = accepted
        credentials = accepted.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        self.pid = self.thread = struct.unpack("3i", credentials)[0]
        self._by_ioctl, self._opened_as = False, None

    def next_command(self):
        message = self.socket.recv(1 << 16)
        if not message:
            raise ConnectionResetError
        self.thread, self._by_ioctl = struct.unpack_from("=II", message)
        self._opened_as = self._opened_as or self._credentials()
        return message[8:]

    def _credentials(self):
        return [self._line("status", name) for name in ("Uid:", "CapEff:", "CapPrm:")]

    def may_write(self):
        """The kernel takes `write` only with the credentials that opened the device."""
        return self._by_ioctl or self._credentials() == self._opened_as

    def give(self, fd):
        socket.send_fds(self.socket, [b"f"], [fd])

    def answer(self, error=0, address=0, data=b"", fd=None):
        kind = DONE if fd is None else DONE_WITH_DESCRIPTOR
        self.socket.send(REPLY.pack(kind, error, address, len(data)) + data)
        if fd is not None:
            self.give(fd)

    def _shared_by_shim(self, address, length):
        self.socket.send(REPLY.pack(SHARE, 0, address, length))
        piece, fds, _, _ = socket.recv_fds(self.socket, 24, 1)
        require(fds, errno.EFAULT)
        return fds[0], *struct.unpack("=3Q", piece)[1:]

    def _shared_file(self, address, length, for_writing):
        """A worker pins send rings from its sandbox, where the shim can open nothing."""
        process = Path(f"/proc/{self.pid}")
        with suppress(OSError):
            for line in (process / "maps").read_text().splitlines():
                span, access, offset, _, inode = line.split()[:5]
                start, end = (int(each, 16) for each in span.split("-"))
                if start <= address < end and access[3] == "s":
                    require(access[1] == "w" or not for_writing, errno.EFAULT)
                    for file in process / "map_files" / span, *(process / "fd").iterdir():
                        if os.path.exists(file) and file.stat().st_ino == int(inode):
                            part = min(length, end - address)
                            return os.open(file, os.O_RDWR), part, int(offset, 16) + address - start
        return None

    def map(self, address, length, for_writing):
        """The program's memory from `address` on, as the returned mapping's `address`."""
        first = address & -mmap.PAGESIZE
        size = (address + length - first + mmap.PAGESIZE - 1) & -mmap.PAGESIZE
        huge = 2 << 20  # a file of huge pages maps only at its own alignment
        mapping = Mapping(size + huge)
        base, done = mapping.start + (first - mapping.start) % huge, 0
        while done < size:
            piece = first + done, size - done
            fd, part, offset = self._shared_file(*piece, for_writing) or self._shared_by_shim(
                *piece
            )
            mapped = libc.mmap(base + done, part, 3, mmap.MAP_SHARED | MAP_FIXED, fd, offset)
            os.close(fd)
            require(mapped != -1, errno.EFAULT)
            done += part
        mapping.address = base + address - first
        return mapping

    def which(self, fd, channels):
        """The completion channel that the program knows as `fd`."""
        self.socket.send(REPLY.pack(LEND, 0, fd, 0))
        _, fds, _, _ = socket.recv_fds(self.socket, 24, 1)
        require(fds, errno.EBADF)
        with open(fds[0], "rb"):
            found = [channel for channel in channels if os.path.sameopenfile(channel.fd, fds[0])]
        require(found, errno.EBADF)
        return found[0]

    def _line(self, file, name):
        text = Path(f"/proc/{self.pid}/task/{self.thread}/{file}").read_text()
        return text.partition(name)[2].split()[0]

    def is_capable(self, capability):
        return int(self._line("status", "CapEff:"), 16) >> capability & 1

    def may_lock(self, size):
        limit = self._line("limits", "Max locked memory")
        return self.is_capable(CAP_IPC_LOCK) or limit == "unlimited" or size <= int(limit)


class Events:
    """A completion channel, or a context's asynchronous events. Each starts with a handle."""

    def __init__(self, size):
        self.size = size
        self.for_program, writer = os.pipe()
        # Opened anew, so that the program's choice of blocking is not ours.
        self.fd = os.open(f"/proc/self/fd/{writer}", os.O_RDWR | os.O_NONBLOCK)
        os.close(writer)

    def withdraw(self, handle):
        """Take back an object's unread events, as the kernel does when it is destroyed."""
        try:
            unread = os.read(self.fd, 1 << 16)
        except BlockingIOError:
            return 0
        events = [unread[at : at + self.size] for at in range(0, len(unread), self.size)]
        kept = [event for event in events if event[:8] != struct.pack("=Q", handle)]
        os.write(self.fd, b"".join(kept))
        return len(events) - len(kept)

    def close(self):
        os.close(self.fd)
        os.close(self.for_program)
