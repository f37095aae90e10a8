"""A block of an assembled stream, and the buffers that blocks live in."""

import mmap
import threading
from collections.abc import Iterable
from itertools import pairwise
from typing import Any, Final, Self

import numpy as np
from numpy.typing import NDArray

from tiled.errors import ConfigError, ResourceError
from tiled.formats.fields import whole_number
from tiled.shm.mapping import HUGE_PAGE

Buffer = tuple[Any, NDArray[np.uint8]]  # as the user gave it, and as rows
SPARE: Final = 2  # buffers beyond the window, unless the user says


def _allocated(packets: int, payload: int) -> Buffer:
    size = packets * payload
    align = HUGE_PAGE if size >= HUGE_PAGE else mmap.PAGESIZE
    memory = np.empty(size + align, np.uint8)  # NumPy asks for huge pages under large arrays
    start = -memory.ctypes.data % align
    rows = memory[start : start + size].reshape(packets, payload)
    return rows, rows


def _adopted(given: Any, packets: int, payload: int) -> Buffer:
    is_foreign = hasattr(given, "__dlpack__") and not isinstance(given, np.ndarray)
    array = np.from_dlpack(given) if is_foreign else np.asarray(memoryview(given))
    if array.dtype.hasobject or not (array.flags.c_contiguous and array.flags.writeable):
        raise ConfigError("each of buffers must be writable and contiguous, and hold numbers.")
    if array.nbytes != packets * payload:
        raise ConfigError(
            f"a buffer has {array.nbytes} bytes, and a block has {packets} x {payload} = "
            f"{packets * payload}. Make them the same."
        )
    return given, array.reshape(-1).view(np.uint8).reshape(packets, payload)


class Buffers:
    """The one that was given back last is used first, since it is most likely in the cache."""

    def __init__(
        self, given: int | Iterable[Any] | None, packets: int, payload: int, window: int
    ) -> None:
        if isinstance(given, Iterable):
            self._free = [_adopted(each, packets, payload) for each in given]
        else:
            count = window + SPARE if given is None else whole_number("buffers", given, 0)
            self._free = [_allocated(packets, payload) for _ in range(count)]
        if len(self._free) < window:
            raise ConfigError(f"a window of {window} needs as many buffers, not {len(self._free)}.")
        starts = sorted(rows.ctypes.data for _, rows in self._free)
        if any(after - before < packets * payload for before, after in pairwise(starts)):
            raise ConfigError("two of the buffers share memory. Give each its own.")
        self._count, self._changed = len(self._free), threading.Condition()

    def take(self, patience: float) -> Buffer:
        with self._changed:
            if not self._free and not self._changed.wait_for(lambda: self._free, patience):
                raise ResourceError(
                    f"every buffer ({self._count} in all) is in the window or kept, "
                    "and none was released "
                    f"within {patience:g} s. Call block.release(), or give more with buffers=."
                )
            return self._free.pop()

    def give_back(self, buffer: Buffer) -> None:
        with self._changed:
            self._free.append(buffer)
            self._changed.notify()


class Block:
    """Yours until the next one is asked for; after `keep`, until `release`."""

    def __init__(
        self, index: int, run: int, buffer: Buffer, present: NDArray[np.bool_], home: Buffers
    ) -> None:
        self.index, self.run, self.present = index, run, present
        self.buffer, self.data = buffer
        self.is_kept = False
        self._home, self._loan = home, [buffer]

    def __repr__(self) -> str:
        return f"<tiled.Block {self.index}, with {self.present.sum()} of {len(self.present)} rows>"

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
