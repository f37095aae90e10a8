"""Items and their byte order, and `RemoteArray`."""

import math
import operator
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tiled.segments import ranges
from tiled.segments.memory import bytes_in

if TYPE_CHECKING:
    from tiled.segments.remote import RemoteSegment


def item_type(dtype: DTypeLike) -> np.dtype[Any]:
    stored = np.dtype(dtype)
    if stored.hasobject or stored.subdtype or not stored.itemsize:
        raise TypeError(
            f"items are numbers or records of a fixed size, such as '>u4', not {stored}"
        )
    return stored


def to_native(items: NDArray[Any]) -> NDArray[Any]:
    return items.astype(items.dtype.newbyteorder("="), copy=False)


class RemoteArray:
    """A C-ordered array in a segment. Reading a slice is a get, and assigning to one a put."""

    def __init__(
        self,
        remote: "RemoteSegment",
        dtype: DTypeLike,
        shape: int | tuple[int, ...] | None,
        offset: int,
    ) -> None:
        self._remote, self._offset, self.dtype = remote, operator.index(offset), item_type(dtype)
        if shape is None:
            shape = max(0, remote.size - offset) // self.dtype.itemsize
        self.shape = tuple(map(operator.index, shape if np.iterable(shape) else [shape]))
        if any(extent < 0 for extent in self.shape):
            raise ValueError(f"a shape has no negative extents, and this is {self.shape}")
        ranges.one(offset, math.prod(self.shape) * self.dtype.itemsize, remote.size)

    def __repr__(self) -> str:
        return f"<tiled.segments.RemoteArray {self.shape} of {self.dtype}>"

    def __len__(self) -> int:
        return self.shape[0]

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a remote array can only be copied")
        return np.asarray(self[...], dtype)

    def __getitem__(self, index: Any) -> Any:
        wanted, shape = ranges.of_index(index, self.shape, self.dtype.itemsize, self._offset)
        items = np.empty(shape, self.dtype)
        self._remote._read(wanted, bytes_in(items))
        return to_native(items)[()]

    def __setitem__(self, index: Any, values: Any) -> None:
        wanted, shape = ranges.of_index(index, self.shape, self.dtype.itemsize, self._offset)
        items = np.empty(shape, self.dtype)
        items[...] = values
        self._remote._write(wanted, bytes_in(items))
