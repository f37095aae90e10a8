"""The run directory, and the lock that keeps it to one daemon."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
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


@contextmanager
def locked(path: Path) -> Iterator[int]:
    """Yields a descriptor of the folder."""
    with ExitStack() as stack:
        try:
            folder = os.open(path, os.O_PATH | os.O_DIRECTORY)
            stack.callback(os.close, folder)
            while True:
                lock = os.open(
                    LOCK_NAME, os.O_RDWR | os.O_CREAT | os.O_NOFOLLOW, 0o600, dir_fd=folder
                )
                stack.callback(os.close, lock)
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                if os.fstat(lock).st_nlink:  # else its last holder removed it as we opened it
                    break
        except BlockingIOError:
            raise InUse(
                f"a daemon is already running in {path} (pid {os.read(lock, 20).decode() or '?'}). "
                "Stop it first, or use another run_dir."
            ) from None
        except OSError as error:
            raise _unusable(path, error) from error
        os.ftruncate(lock, 0)
        os.write(lock, str(os.getpid()).encode())
        try:
            yield folder
        finally:
            with suppress(OSError):
                os.unlink(LOCK_NAME, dir_fd=folder)


def clean(path: Path) -> tuple[int, int]:
    """Remove what a stopped daemon kept. Returns how many segments, and how many bytes."""
    with ExitStack() as stack:
        if path.exists():
            folder = stack.enter_context(locked(path))
            with suppress(FileNotFoundError):
                os.unlink(protocol.SOCKET_NAME, dir_fd=folder)
        segments = Store(path).paths()
        size = sum(segment.lstat().st_size for segment in segments)
        try:
            for segment in segments:
                segment.unlink()
        except PermissionError as error:
            raise ResourceError(f"{error.filename} is another user's. Use sudo.") from error
        return len(segments), size
