"""A block of an assembled stream, and the buffers that blocks live in."""

import mmap
import threading
from collections.abc import Iterable
from functools import partial
from itertools import pairwise
from typing import Any, Final, Self

import numpy as np
from numpy.typing import NDArray

from tiled.errors import ConfigError, ResourceError
from tiled.formats.fields import whole_number
from tiled.shm.mapping import HUGE_PAGE

Buffer = tuple[Any, NDArray[np.uint8]]  # as the user gave it, and as rows
SPARE: Final = 2  # buffers beyond the window, unless the user says


class BoardBuffer(tuple[Any, NDArray[np.uint8]]):
    """A buffer on a board. Once nobody uses it, its `number` goes into `unused`."""

    number: int
    unused: list[int]


def _allocated(packets: int, payload: int) -> Buffer:
    size = packets * payload
    align = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    memory = np.empty(size + align, np.uint8)  # NumPy asks for huge pages under large arrays
    start = -memory.ctypes.data % align
    rows = memory[start : start + size].reshape(packets, payload)
    return rows, rows


def _array_of(given: Any) -> NDArray[Any]:
    is_foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
    return np.from_dlpack(given) if is_foreign else np.asarray(memoryview(given))


def _adopted(given: Any, packets: int, payload: int) -> Buffer:
    array = _array_of(given)
    if array.dtype.hasobject or not (array.flags.c_contiguous and array.flags.writeable):
        raise ConfigError("each of buffers must be writable and contiguous, and hold numbers.")
    if array.nbytes != packets * payload:
        raise ConfigError(
            f"a buffer has {array.nbytes} bytes, and a block has {packets} x {payload} = "
            f"{packets * payload}. Make them the same."
        )
    return given, array.reshape(-1).view(np.uint8).reshape(packets, payload)


class Buffers:
    """The one that was given back last is used first, since it is most likely in the cache.

    Our own are made when they are needed, and made anew when rows grow.
    """

    def __init__(
        self, given: int | Iterable[Any] | None, packets: int, payload: int | None, window: int
    ) -> None:
        self._packets, self._window, self._changed = packets, window, threading.Condition()
        self._free: list[Buffer] = []
        self._lent, self.payload = 0, payload or 0
        if isinstance(given, Iterable):
            given = list(given)
            self.payload = payload or max(
                sum(_array_of(each).nbytes for each in given[:1]) // packets, 1
            )
            self._free = [_adopted(each, packets, self.payload) for each in given]
            given = len(given)
        self._count = None if given is None else whole_number("buffers", given, 0)
        if self._count is not None and self._count < window:
            raise ConfigError(f"a window of {window} needs as many buffers, not {self._count}.")
        starts = sorted(rows.ctypes.data for _, rows in self._free)
        if any(after - before < packets * self.payload for before, after in pairwise(starts)):
            raise ConfigError("two of the buffers share memory. Give each its own.")

    def _limit(self, runs: int) -> int:
        return self._count or runs * self._window + SPARE

    def has_free(self, runs: int) -> bool:
        """`runs` is how many have open blocks: without a count from the user, each has a window."""
        return self._lent < self._limit(runs)

    def take(self, runs: int, patience: float, offered: Buffer | None = None) -> Buffer:
        with self._changed:
            is_free = partial(self.has_free, runs)
            if not is_free() and not self._changed.wait_for(is_free, patience):
                raise ResourceError(
                    f"every buffer ({self._limit(runs)} in all) is in the window or kept, "
                    "and none was released "
                    f"within {patience:g} s. Call block.release(), or give more with buffers=."
                )
            self._lent += 1
            return offered or self._spare()

    def _spare(self) -> Buffer:
        return self._free.pop() if self._free else _allocated(self._packets, self.payload)

    def copy_of(self, buffer: Buffer) -> Buffer:
        """In place of one that was taken."""
        with self._changed:
            own = self._spare()
        own[1][:] = buffer[1]
        return own

    def give_back(self, buffer: Buffer) -> None:
        with self._changed:
            self._lent -= 1
            if isinstance(buffer, BoardBuffer):
                buffer.unused.append(buffer.number)
            elif buffer[1].shape[1] == self.payload:
                self._free.append(buffer)
            self._changed.notify()

    def widen(self, payload: int) -> None:
        with self._changed:
            if payload != self.payload:
                self.payload, self._free = payload, []

    def widened(self, buffer: Buffer) -> Buffer:
        """An open block's buffer, with rows as wide as they are now."""
        width = buffer[1].shape[1]
        if width == self.payload:
            return buffer
        wider = _allocated(self._packets, self.payload)
        wider[1][:, :width], wider[1][:, width:] = buffer[1], 0
        return wider


class Notes:
    """What is known of each row of a block, laid out as `OpenBlock.notes` and `.pieces` say."""

    def __init__(self, packets: int, header: int, piece_stride: int) -> None:
        self.memory, self._packets = np.zeros(packets * (17 + header), np.uint8), packets
        self.pieces = np.zeros((packets, piece_stride), np.uint8) if piece_stride else None

    def part(self, start: int, stop: int | None) -> NDArray[np.uint8]:
        return self.memory[start * self._packets : stop and stop * self._packets]

    @property
    def headers(self) -> NDArray[np.uint8]:
        return self.part(17, None).reshape(self._packets, len(self.memory) // self._packets - 17)

    def widened(self, header: int, piece_stride: int) -> "Notes":
        wider = Notes(self._packets, header, piece_stride)
        wider.part(0, 17)[:] = self.part(0, 17)
        wider.headers[:, : self.headers.shape[1]] = self.headers
        if self.pieces is not None and wider.pieces is not None:
            wider.pieces[:, : self.pieces.shape[1]] = self.pieces
        return wider


class Block:
    """Yours until the next one is asked for; after `keep`, until `release`."""

    def __init__(self, index: int, run: int, buffer: Buffer, notes: Notes, home: Buffers) -> None:
        self.index, self.run, self.present = index, run, notes.part(16, 17).view(np.bool_)
        self.buffer, self.data = buffer
        self.is_kept = False
        self._home, self._loan, self._notes = home, [buffer], notes

    def __repr__(self) -> str:
        return f"<tiled.Block {self.index}, with {self.present.sum()} of {len(self.present)} rows>"

    @property
    def timestamps(self) -> NDArray[np.int64]:
        """When each row became whole, in nanoseconds since the epoch; 0 for a missing row."""
        return self._notes.part(0, 8).view(np.int64)

    @property
    def lengths(self) -> NDArray[np.int64]:
        """How many bytes of each row are data. The rest of the row is zero."""
        return self._notes.part(8, 16).view(np.int64)

    @property
    def headers(self) -> NDArray[np.uint8]:
        """For each row, what its packet had before the data, padded with zeros to the longest."""
        return self._notes.headers

    def keep(self) -> Self:
        if not self._loan:
            raise ValueError("this block was released. Call keep() before you ask for the next.")
        self.is_kept = True
        return self

    def release(self) -> None:
        """From any thread. Its `data` may then show a later block."""
        try:
            buffer = self._loan.pop()
        except IndexError:
            return
        self._home.give_back(buffer)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
        return np.asarray(self.data, dtype, copy=copy)

    def __dlpack__(self, **options: Any) -> Any:
        return self.data.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return self.data.__dlpack_device__()
