"""Ranges: checking them, making them from NumPy indices, and cutting them into requests."""

import math
import operator
from collections.abc import Iterator
from typing import Any, Final

import numpy as np
from numpy.typing import NDArray

from tiled.rpc.wire import MAX_MESSAGE
from tiled.segments import wire
from tiled.segments.errors import OutOfRange
from tiled.words import counted

Ranges = NDArray[np.int64]  # a row of offset and length for each

MOST_RANGES: Final = 1 << 15  # in one request
MOST_BYTES: Final = (MAX_MESSAGE - wire.ACCESS.size - MOST_RANGES * wire.RANGE.size) & -8


def checked(ranges: Any, size: int) -> Ranges:
    given = np.asarray(ranges if isinstance(ranges, np.ndarray) else list(ranges))
    if not given.size:
        return np.empty((0, 2), np.int64)
    if given.ndim != 2 or given.shape[1] != 2:
        raise TypeError("ranges are pairs of integers: (offset, length)")
    if given.dtype.kind not in "iu":  # floats, or integers that are too large for NumPy
        for offset, length in ranges if isinstance(ranges, list | tuple) else given:
            one(offset, length, size)
    rows = given.astype(np.int64)
    offsets, lengths = rows.T
    is_outside = (offsets < 0) | (lengths < 0) | (lengths > size - offsets)
    if is_outside.any():
        offset, length = given[is_outside.argmax()]
        one(offset, length, size)
    return rows


def one(offset: int, length: int, size: int) -> Ranges:
    offset, length = operator.index(offset), operator.index(length)
    if not 0 <= offset <= offset + length <= size:
        raise OutOfRange(f"{length} bytes at {offset} are outside a segment of {size}.")
    return np.array([[offset, length]], np.int64)


def portions(ranges: Ranges) -> Iterator[tuple[Ranges, int, int]]:
    """The ranges of each request, and where its bytes start and end among those of all."""
    if len(ranges) == 1 and (length := int(ranges[0, 1])) <= MOST_BYTES:
        yield ranges, 0, length
        return
    ends = np.cumsum(ranges[:, 1])
    start, total = 0, int(ends[-1]) if len(ends) else 0
    if not total:
        yield ranges[:0], 0, 0
    while start < total:
        first = int(np.searchsorted(ends, start, "right"))
        end = min(start + MOST_BYTES, int(ends[min(first + MOST_RANGES, len(ends)) - 1]))
        last = int(np.searchsorted(ends, end, "left"))
        some = ranges[first : last + 1].copy()
        sent = start - (ends[first] - ranges[first, 1])
        some[0] += sent, -sent
        some[-1, 1] -= ends[last] - end
        yield some, start, end
        start = end


def _spelled_out(index: Any, dimensions: int) -> list[Any]:
    parts = list(index) if isinstance(index, tuple) else [index]
    dots = [place for place, part in enumerate(parts) if part is Ellipsis]
    missing = dimensions - sum(part is not None and part is not Ellipsis for part in parts)
    if missing < 0 or len(dots) > 1:
        raise IndexError(f"too many indices for an array of {counted(dimensions, 'dimension')}")
    place = dots[0] if dots else len(parts)
    parts[place : place + 1] = [slice(None)] * missing
    return parts


def of_index(
    index: Any, shape: tuple[int, ...], item_size: int, offset: int
) -> tuple[Ranges, tuple[int, ...]]:
    """The ranges that a basic index selects from a C-ordered array, and the shape of that."""
    strides = [item_size * math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    axes, steps, selected = iter(zip(shape, strides, strict=True)), [], []
    for part in _spelled_out(index, len(shape)):
        if part is None:
            selected.append(1)
            continue
        extent, stride = next(axes)
        if isinstance(part, slice):
            chosen = range(extent)[part]
            offset += chosen.start * stride
            selected.append(len(chosen))
            if len(chosen) > 1:
                steps.append((len(chosen), chosen.step * stride))
        elif isinstance(part, bool) or not isinstance(part, int | np.integer):
            raise TypeError("index with integers, slices, ... and None. For more, use getv.")
        elif -extent <= part < extent:
            offset += int(part) % extent * stride
        else:
            raise OutOfRange(f"index {part} is outside an axis of {extent}.")
    if 0 in selected:
        return np.empty((0, 2), np.int64), tuple(selected)
    length = item_size
    while steps and steps[-1][1] == length:  # what lies side by side is one range
        length *= steps.pop()[0]
    offsets = np.array([offset], np.int64)
    for count, step in steps:
        offsets = (offsets[:, None] + np.arange(count) * step).reshape(-1)
    return np.stack([offsets, np.full_like(offsets, length)], axis=1), tuple(selected)
