"""Writes a recording from a thread of its own, so that a disk that stalls holds up no ring."""

import ctypes
import mmap
import signal
import threading
from queue import LifoQueue, SimpleQueue
from typing import Final, NamedTuple

from tiled.captures.files import CaptureFiles
from tiled.captures.layout import CHUNK

BUFFER: Final = 256 << 20
BACKLOG: Final = 32  # chunks. Beyond that the disk is too slow, and the page cache helps.


class Chunk:
    """Room for blocks. Its pages cost nothing until they are used."""

    def __init__(self) -> None:
        self.memory = mmap.mmap(-1, CHUNK, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self.address = ctypes.addressof(ctypes.c_char.from_buffer(self.memory))


class _Job(NamedTuple):
    data: memoryview
    packets: int = 0
    chunk: Chunk | None = None
    begins_file: bool = False


class Writer:
    """After a failed write it drops all that follows, and its next call raises that error."""

    def __init__(self, files: CaptureFiles, buffer: int = BUFFER) -> None:
        self.written = self.dropped = 0  # packets
        self._files, self._unmade = files, max(buffer // CHUNK, 2)
        self._backlog = min(BACKLOG, self._unmade // 2)
        self._free: LifoQueue[Chunk] = LifoQueue()  # the last one used is still in the cache
        self._jobs: SimpleQueue[_Job | None] = SimpleQueue()
        self._error: Exception | None = None
        self._thread = threading.Thread(target=self._work, name="tiled-writer", daemon=True)
        self._thread.start()

    def _work(self) -> None:
        signal.pthread_sigmask(signal.SIG_BLOCK, {signal.SIGINT, signal.SIGTERM, signal.SIGHUP})
        while job := self._jobs.get():
            written = 0
            try:
                if not self._error:
                    if job.begins_file:
                        self._files.open_next()
                    self._files.write(job.data, may_wait=self._jobs.qsize() < self._backlog)
                    written = job.packets
            except Exception as error:
                self._error, written = error, self._files.salvaged
            self.written, self.dropped = (
                self.written + written,
                self.dropped + job.packets - written,
            )
            if job.chunk:
                self._free.put(job.chunk)

    def check(self) -> None:
        if self._error:
            raise self._error

    def new_chunk(self) -> Chunk:
        """Waits if the whole buffer is yet to be written."""
        if self._free.empty() and self._unmade:
            self._unmade -= 1
            return Chunk()
        return self._free.get()

    def write_chunk(self, chunk: Chunk, start: int, end: int, packets: int) -> None:
        self._jobs.put(_Job(memoryview(chunk.memory)[start:end], packets, chunk))

    def write(self, data: bytes, *, begins_file: bool = False) -> None:
        self._jobs.put(_Job(memoryview(data), begins_file=begins_file))

    def finish(self) -> None:
        """Wait until all is written."""
        self._jobs.put(None)
        self._thread.join()
