"""Named shared memory. The names let a restarted daemon adopt it, and `tiled clean` remove it."""

import ctypes
import errno
import fcntl
import hashlib
import os
import signal
import stat
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from io import FileIO
from pathlib import Path
from typing import Final
from weakref import WeakValueDictionary

import posix_ipc

from tiled import libc
from tiled.abi.layout import KINDS, PAGE, Header
from tiled.errors import InUse, ResourceError, VersionMismatch
from tiled.jit.layout import round_up
from tiled.jit.machine import syscall_number
from tiled.shm.descriptor import Descriptor
from tiled.shm.mapping import Mapping, mib, prefer_huge_pages, read_header, write_header

SHM: Final = Path("/dev/shm")
CGROUP: Final = Path("/sys/fs/cgroup")  # in a container, its own
PROCESS_BYTES: Final = 512 << 20  # of a container's memory, kept for the daemon's processes
MPOL_PREFERRED: Final = 1
DYING_SECONDS: Final = 2.0
_libc = ctypes.CDLL(None, use_errno=True)


class NoSpace(ResourceError):
    """/dev/shm is too small."""


def _lock(file: Descriptor[FileIO] | FileIO, command: int, kind: int) -> int:
    """One byte-range lock over the whole file. These are apart from the readers' `flock`s."""
    answer = fcntl.fcntl(file, command, struct.pack("hhqqi4x", kind, os.SEEK_SET, 0, 0, 0))
    return int(struct.unpack_from("h", answer)[0])


@dataclass(eq=False)
class ShmSegment:
    """It stays usable if its name is removed. While it is open, a lock shows that it is live."""

    path: Path
    label: bytes
    memory: Mapping
    descriptor: Descriptor[FileIO]

    def __post_init__(self) -> None:
        with suppress(BlockingIOError):  # a reader's lock. Some segments have no readers.
            _lock(self.descriptor, libc.F_OFD_SETLK, fcntl.F_WRLCK)

    @property
    def address(self) -> int:
        return self.memory.address

    @property
    def is_huge(self) -> bool:
        return self.path.parent != SHM

    def open(self, *, writable: bool = False) -> FileIO:
        """Anew, with locks of its own."""
        return FileIO(f"/proc/self/fd/{self.descriptor.fileno()}", "r+" if writable else "r")

    def relabel(self, label: bytes, used: int) -> None:
        """The file grows if it must. Its first `used` bytes stay mapped as they are."""
        header, fd = Header.at(self.address), self.descriptor.fileno()
        size = max(header.size, round_up(used + len(label), PAGE))
        os.posix_fallocate(fd, 0, size)
        os.pwrite(fd, label, size - len(label))
        header.size, header.label_length, self.label = size, len(label), label

    def is_held(self) -> bool:
        """Whether a consumer has it. A descriptor is locked when it is handed out, and that lock
        lasts as long as any mapping of it, with or without a daemon."""
        try:
            fcntl.flock(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        fcntl.flock(self.descriptor, fcntl.LOCK_UN)
        return False

    def is_open_elsewhere(self) -> bool:
        """Whether any process has it open or mapped. The kernel then grants no lease.

        A consumer can drop its lock and yet keep the memory, but it cannot hide from this.
        """
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETSIG, signal.SIGURG)  # which ends no process
            fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_WRLCK)
        except OSError as error:
            return isinstance(error, BlockingIOError) or self.is_held()  # with leases turned off
        fcntl.fcntl(self.descriptor, fcntl.F_SETLEASE, fcntl.F_UNLCK)
        return False

    def close(self) -> None:
        self.memory.close()
        self.descriptor.close()

    def unlink(self) -> None:
        """No later daemon adopts it. Whoever has it open or mapped keeps it."""
        with suppress(OSError):
            self.path.unlink()

    def remove(self) -> None:
        self.unlink()
        self.close()


def huge_page_folders() -> list[Path]:
    """Where hugetlbfs is mounted with pages of at most 2 MiB, for this user to write."""
    with open("/proc/self/mounts") as mounts:
        folders = [Path(line.split()[1]) for line in mounts if line.split()[2] == "hugetlbfs"]
    usable = [folder for folder in folders if os.access(folder, os.W_OK)]
    return [folder for folder in usable if os.statvfs(folder).f_bsize <= 2 << 20]


def _within_container(total: int, free: int) -> tuple[int, int]:
    """A container that mounts its host's /dev/shm is killed at its own limit, and not refused."""
    try:
        limit = int((CGROUP / "memory.max").read_text())
        used = dict(line.split() for line in (CGROUP / "memory.stat").read_text().splitlines())
    except (OSError, ValueError):  # no container, or "max"
        return total, free
    if total <= limit:
        return total, free
    share = limit - min(limit // 2, PROCESS_BYTES)
    return share, min(free, max(0, share - int(used["shmem"])))


def space() -> tuple[int, int]:
    """The size of /dev/shm, and how much of that is free, as far as this process may use it."""
    facts = os.statvfs(SHM)
    total, free = facts.f_blocks * facts.f_frsize, facts.f_bavail * facts.f_frsize
    if not total:  # mounted with no limit
        total = free = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return _within_container(total, free)


def no_space(what: str, size: int) -> NoSpace:
    total, free = space()
    return NoSpace(
        f"too little shared memory for {what}: it needs {mib(size)}, and {SHM} has {mib(free)} "
        f"free of {mib(total)}. Lower a channel's depth, or enlarge it (mount -o remount,size=... "
        f"{SHM}; --shm-size and the memory limit for a container)."
    )


def _prefer_node(memory: Mapping, node: int) -> None:
    """Only a wish: a host without NUMA refuses it, and nothing is lost."""
    mask = (ctypes.c_ulong * 16)()
    mask[node // 64] = 1 << node % 64
    words = syscall_number("mbind"), memory.address, memory.size, MPOL_PREFERRED
    _libc.syscall(*map(ctypes.c_long, words), mask, ctypes.c_long(1024), ctypes.c_long(0))


class Store:
    """The segments of the daemon in one run directory."""

    def __init__(self, run_dir: Path) -> None:
        digest = hashlib.sha256(os.fsencode(os.path.realpath(run_dir))).hexdigest()
        self.prefix = f"tiled-{digest[:12]}-"
        self._open: WeakValueDictionary[Path, ShmSegment] = WeakValueDictionary()

    def _reserve(
        self, folder: Path, kind: int, size: int, node: int | None, huge: bool
    ) -> ShmSegment:
        # A random name, so that no other user can take it first.
        path = folder / f"{self.prefix}{KINDS[kind]}-{os.urandom(6).hex()}"
        if folder == SHM:
            fd = posix_ipc.SharedMemory(f"/{path.name}", posix_ipc.O_CREX, 0o600).fd
        else:
            fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        with ExitStack() as undo:
            undo.callback(path.unlink, missing_ok=True)
            descriptor = Descriptor(FileIO(fd, "r+"))
            undo.callback(descriptor.close)
            size = round_up(size, max(PAGE, os.statvfs(fd).f_bsize))
            os.ftruncate(fd, size)
            memory = Mapping(size, fd)
            undo.callback(memory.close)
            if node is not None:
                _prefer_node(memory, node)
            if huge and folder == SHM:
                prefer_huge_pages(memory, fd)
            os.posix_fallocate(fd, 0, size)  # or a full file system would be a SIGBUS later
            undo.pop_all()
        segment = self._open[path] = ShmSegment(path, b"", memory, descriptor)
        return segment

    @contextmanager
    def create(
        self, kind: int, size: int, label: bytes, *, node: int | None = None, huge: bool = False
    ) -> Iterator[ShmSegment]:
        """Make a segment for the caller to fill in. It is valid once the block has ended."""
        size += len(label)
        segment = None
        for folder in huge_page_folders() if huge else ():
            with suppress(OSError):
                segment = segment or self._reserve(folder, kind, size, node, huge)
        try:
            segment = segment or self._reserve(SHM, kind, size, node, huge)
        except ResourceError:
            raise
        except (OSError, posix_ipc.Error) as error:
            if getattr(error, "errno", None) in (errno.ENOSPC, errno.ENOMEM):
                raise no_space(f"a {KINDS[kind]}", size) from error
            raise ResourceError(
                f"cannot make shared memory in {SHM}: {error}. Run `tiled doctor`."
            ) from error
        segment.label = label
        try:
            yield segment
        except BaseException:
            segment.remove()
            raise
        write_header(segment.address, kind, segment.memory.size, label)

    def paths(self) -> list[Path]:
        folders = SHM, *huge_page_folders()
        return sorted(path for folder in folders for path in folder.glob(self.prefix + "*"))

    @staticmethod
    def _is_live(path: Path, owner: int | None) -> bool:
        with suppress(OSError), FileIO(os.open(path, os.O_NOFOLLOW | os.O_NONBLOCK)) as file:
            is_locked = _lock(file, libc.F_OFD_GETLK, fcntl.F_RDLCK) != fcntl.F_UNLCK
            return is_locked and owner in (None, os.fstat(file.fileno()).st_uid)
        return False

    def check_unused(self, owner: int | None = None) -> None:
        """The run directory's lock does not say so, since that directory can be removed.

        Anyone can make a file with our prefix, so a daemon that starts heeds only its `owner`'s.
        """
        deadline = time.monotonic() + DYING_SECONDS  # a worker ends a moment after its daemon
        while live := next((each for each in self.paths() if self._is_live(each, owner)), None):
            if time.monotonic() > deadline:
                raise InUse(
                    f"a daemon is already running with this run directory: it uses {live}. "
                    "Stop it first, or use another run_dir."
                )
            time.sleep(0.02)

    def opened(self) -> list[ShmSegment]:
        return [each for each in self._open.values() if each.memory.close.alive]

    def unlock(self) -> None:
        for segment in self.opened():
            _lock(segment.descriptor, libc.F_OFD_SETLK, fcntl.F_UNLCK)

    def adopt(self) -> list[ShmSegment]:
        """What an earlier daemon of this user left. Whatever cannot be used is removed."""
        found = []
        for path in self.paths():
            status = path.lstat()
            if status.st_uid != os.geteuid() or status.st_mode != stat.S_IFREG | 0o600:
                continue
            fd = (descriptor := Descriptor(FileIO(path, "r+"))).fileno()
            try:
                header = read_header(fd, KINDS.index(path.name.split("-")[2]))
            except (ValueError, VersionMismatch):
                path.unlink()
                descriptor.close()
                continue
            label = os.pread(fd, header.label_length, header.size - header.label_length)
            self._open[path] = segment = ShmSegment(
                path, label, Mapping(header.size, fd), descriptor
            )
            found.append(segment)
        return found
