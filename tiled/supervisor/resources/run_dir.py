"""The run directory, and the lock that keeps it to one daemon."""

import fcntl
import os
import socket
import stat
from contextlib import ExitStack, closing, suppress
from pathlib import Path
from typing import Final

from tiled.abi import protocol
from tiled.errors import InUse, ResourceError
from tiled.shm.segment import Store

LOCK_NAME: Final = "lock"


def choose(given: str | os.PathLike[str] | None) -> Path:
    return protocol.given_run_dir(given) or protocol.own_run_dir()


def make(path: Path, owner: int | None) -> None:
    """Others may enter, to reach the control socket, unless it is a user's private folder."""
    private = path == protocol.private_run_dir()
    try:
        with suppress(FileExistsError):
            path.mkdir(parents=True, mode=0o700)
            path.chmod(0o700 if private else 0o755)
        if owner is not None and os.geteuid() == 0 and not os.listdir(path):
            os.chown(path, owner, -1)
        if private and path.lstat().st_uid != os.geteuid():
            raise PermissionError(0, "it belongs to another user")
    except OSError as error:
        raise _unusable(path, error) from error


def _unusable(path: Path, error: OSError) -> ResourceError:
    return ResourceError(
        f"cannot use {path} as the run directory: {error.strerror}. "
        f"Set run_dir in [daemon], or TILED_RUN_DIR, to a folder that user {os.geteuid()} owns."
    )


class RunDirectory:
    """Locked from its making until `close`."""

    def __init__(self, path: Path) -> None:
        self.path, self._stack = path, ExitStack()
        self._socket_inode = 0
        self._lock()

    def _lock(self) -> None:
        with ExitStack() as stack:
            try:
                folder = os.open(self.path, os.O_PATH | os.O_DIRECTORY)
                stack.callback(os.close, folder)
                while True:
                    flags = os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW
                    stack.callback(
                        os.close, lock := os.open(LOCK_NAME, flags, 0o600, dir_fd=folder)
                    )
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    if os.fstat(lock).st_nlink:  # else its last holder removed it as we opened it
                        break
            except BlockingIOError:
                pid = os.read(lock, 20).decode() or "?"
                raise InUse(
                    f"a daemon is already running in {self.path} (pid {pid}). "
                    "Stop it first, or use another run_dir."
                ) from None
            except OSError as error:
                raise _unusable(self.path, error) from error
            os.ftruncate(lock, 0)
            os.write(lock, str(os.getpid()).encode())
            self._stack.close()
            self._stack, self._folder, self._lock_file = stack.pop_all(), folder, lock

    def _inode_of(self, name: str) -> int:
        with suppress(OSError):
            return (self.path / name).lstat().st_ino
        return -1

    def _is_locked(self) -> bool:
        return self._inode_of(LOCK_NAME) == os.fstat(self._lock_file).st_ino

    def is_intact(self) -> bool:
        return self._is_locked() and self._inode_of(protocol.SOCKET_NAME) == self._socket_inode

    def remove_socket(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(protocol.SOCKET_NAME, dir_fd=self._folder)

    def listen(self) -> socket.socket:
        """Make the control socket, and whatever else has been removed."""
        if not self._is_locked():
            make(self.path, None)
            self._lock()
        self.remove_socket()
        with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
            listener.bind(protocol.socket_path(self._folder))
            os.chmod(protocol.SOCKET_NAME, 0o666, dir_fd=self._folder)  # each request is checked
            listener.listen(1024)
            self._socket_inode = self._inode_of(protocol.SOCKET_NAME)
            return listener.dup()

    def abstract_name(self) -> str | None:
        """None unless every user may enter the folder, since any user can reach such a name."""
        is_public = os.fstat(self._folder).st_mode & stat.S_IXOTH
        return protocol.abstract_name(self.path) if is_public else None

    def close(self) -> None:
        if self._is_locked():
            os.unlink(LOCK_NAME, dir_fd=self._folder)
        self._stack.close()


def clean(path: Path) -> tuple[int, int]:
    """Remove what a stopped daemon kept. Returns how many segments, and how many bytes."""
    with ExitStack() as stack:
        if path.exists():
            stack.enter_context(closing(RunDirectory(path))).remove_socket()
        store = Store(path)
        store.check_unused()
        segments = store.paths()
        size = sum(segment.lstat().st_size for segment in segments)
        try:
            for segment in segments:
                segment.unlink()
        except PermissionError as error:
            raise ResourceError(f"{error.filename} is another user's. Use sudo.") from error
        return len(segments), size
