"""A number in a packet's header: how users name its place, and how compiled code is told."""

import operator
from typing import Any, Final, Literal, NamedTuple

from tiled.errors import ConfigError
from tiled.jit.layout import I64, Layout


class Bits(NamedTuple):
    """A field that is part of a word: `bits` of them, above the word's lowest `shift` bits.

    The word is the `bytes` bytes at `offset`, in the format's byte order. Without `bits`, the field
    takes the rest of the word.
    """

    offset: int
    bytes: int = 1
    shift: int = 0
    bits: int | None = None


Order = Literal["big", "little"]
Span = tuple[Any, ...]  # `(offset, bytes)`, or `Bits`

LONGEST: Final = 0xFFFF
_HIGHEST: Final = (1 << 62) - 1


def whole_number(name: str, value: int, low: int, high: int = _HIGHEST) -> int:
    if not low <= (value := operator.index(value)) <= high:
        limits = f"at least {low}" if high == _HIGHEST and value < low else f"from {low} to {high}"
        raise ConfigError(f"{name} must be {limits}, not {value}.")
    return value


def end_of(name: str, span: Span | None, widest: int = 8) -> int:
    """Check a field, and return the offset of the first byte after it; 0 for no field."""
    if span is None:
        return 0
    is_bits = isinstance(span, Bits)
    if not is_bits and (not isinstance(span, tuple | list) or len(span) != 2):
        raise ConfigError(f"{name} must be (offset, bytes) or tiled.formats.Bits, not {span!r}.")
    offset = whole_number(f"the offset of {name}", span[0], 0, LONGEST)
    size = whole_number(f"the bytes of {name}", span[1], 1, min(widest, 8) if is_bits else widest)
    if isinstance(span, Bits):
        shift = whole_number(f"the shift of {name}", span.shift, 0, 8 * size - 1)
        whole_number(f"the bits of {name}", bits_of(span), 1, 8 * size - shift)
    return offset + size


def bits_of(span: Span) -> int:
    """How many bits wide a field is."""
    if not isinstance(span, Bits):
        return 8 * operator.index(span[1])
    return 8 * span.bytes - span.shift if span.bits is None else span.bits


def check_order(order: str) -> None:
    if order not in ("big", "little"):
        raise ConfigError(f'order must be "big" or "little", not {order!r}.')


class Field(Layout):
    offset: I64
    bits: I64  # 0 if the format has no such field
    is_big: I64
    above: I64  # how many bits lie above it, in the 64-bit word that starts at `offset`
    size: I64  # the bytes from `offset` that a packet must have


def field_of(span: Span | None, order: Order) -> Field:
    if not span:
        return Field()
    bits, shift = bits_of(span), span.shift if isinstance(span, Bits) else 0
    above = (8 * span[1] if order == "big" else 64) - shift - bits
    return Field(span[0], bits, order == "big", above, span[1])
