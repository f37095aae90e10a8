"""Reads a number whose place, width and byte order are data."""

from tiled.formats.fields import Field
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline


@inline
def read(field: Field, start: int) -> int:
    """Reads up to seven bytes past it."""
    word = raw.load64(start + field.offset)
    word = (raw.swap64(word) if field.is_big else word) << (field.above & 63)
    return raw.shift_right(word, (64 - field.bits) & 63) if field.bits else 0


@inline
def unwrapped(value: int, bits: int, near: int) -> int:
    """The number with those low bits that is closest to `near`."""
    return near + ((value - near) << (64 - bits) >> (64 - bits))
