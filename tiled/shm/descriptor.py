"""Descriptors that are counted against an allowance, and shared without being duplicated."""

import math
from io import FileIO
from socket import socket
from typing import ClassVar, Generic, Self, TypeVar

from tiled.errors import ResourceError

File = TypeVar("File", FileIO, socket)


class Descriptor(Generic[File]):
    """Open until its owner, and everyone that it was shared with, has called `close`.

    The counts are the whole process's, as the kernel's limit is. Use them from one thread.
    """

    held: ClassVar[int] = 0
    allowance: ClassVar[float] = math.inf

    def __init__(self, file: File, *, beyond_allowance: float = 0) -> None:
        """Takes over `file`, and closes it if there is no room for it."""
        if Descriptor.held >= Descriptor.allowance + beyond_allowance:
            file.close()
            raise ResourceError(
                f"the daemon has used all {Descriptor.allowance} descriptors that its limit leaves "
                "for channels and consumers. Close some, or raise LimitNOFILE in the systemd unit "
                "(ulimit -n in a shell) and restart it."
            )
        self.file: File = file
        self._users = 1
        Descriptor.held += 1

    def fileno(self) -> int:
        return self.file.fileno()

    def share(self) -> Self:
        self._users += 1
        return self

    def close(self) -> None:
        self._users -= 1
        if not self._users:
            self.file.close()
            Descriptor.held -= 1


AnyDescriptor = Descriptor[FileIO] | Descriptor[socket]
