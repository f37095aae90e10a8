"""A number in a packet's header: how users name its place, and how compiled code is told."""

import operator
from typing import Final, Literal

from tiled.errors import ConfigError
from tiled.jit.layout import I64, Layout

Order = Literal["big", "little"]
Span = tuple[int, int]  # an offset and a number of bytes

LONGEST: Final = 0xFFFF
_HIGHEST: Final = (1 << 62) - 1


def whole_number(name: str, value: int, low: int, high: int = _HIGHEST) -> int:
    if not low <= (value := operator.index(value)) <= high:
        limits = f"at least {low}" if high == _HIGHEST and value < low else f"from {low} to {high}"
        raise ConfigError(f"{name} must be {limits}, not {value}.")
    return value


def end_of(name: str, span: Span | None, widest: int = 8) -> int:
    if span is None:
        return 0
    if not isinstance(span, tuple | list) or len(span) != 2:
        raise ConfigError(f"{name} must be (offset, bytes), not {span!r}.")
    offset = whole_number(f"the offset of {name}", span[0], 0, LONGEST)
    return offset + whole_number(f"the bytes of {name}", span[1], 1, widest)


def check_order(order: str) -> None:
    if order not in ("big", "little"):
        raise ConfigError(f'order must be "big" or "little", not {order!r}.')


class Field(Layout):
    offset: I64
    bits: I64  # 0 if the format has no such field
    is_big: I64


def field_of(span: Span | None, order: Order) -> Field:
    return Field(span[0], 8 * span[1], order == "big") if span else Field()
