"""Makes one kind of call from a built-in format or a user's function."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

from tiled.blocks.layout import Format
from tiled.blocks.library import library
from tiled.errors import ConfigError
from tiled.formats.fields import field_of
from tiled.formats.rows import Counter, Spead, Vdif
from tiled.jit.layout import address_of

Placer = Callable[[int, int, int, int], object]  # packets, their count, their origin, placements


def _call(function: Callable[..., int], shape: Format, *arguments: int) -> None:
    function(address_of(shape), *arguments)


def placer_of(place: Any, packets: int, payload: int) -> Placer:
    if not isinstance(place, Spead) and payload > 0xFFFF:
        raise ConfigError(f"payload is the data of one packet, and {payload} bytes fit in none.")
    if hasattr(place, "py_func"):
        placer: Placer = importlib.import_module("tiled.blocks.native.user").wrap(place, payload)
        return placer
    if not isinstance(place, Counter | Spead | Vdif):
        raise TypeError(
            "place must be an @numba.njit function, or what tiled.formats.spead(), vdif() or "
            f"counter() returns, not {place!r:.60}"
        )
    shape = Format(packets=packets, payload=payload, latest=-1)
    for name in "first", "step", "sources", "first_source", "source_step":
        setattr(shape, name, getattr(place, name))
    if isinstance(place, Counter):
        shape.counter = field_of(place.counter, place.order)
        shape.source, shape.header = field_of(place.source, place.order), place.header
        return partial(_call, library().place_counted, shape)
    if isinstance(place, Spead):
        shape.time_item, shape.source_item = place.time, place.source or -1
        shape.data_item = place.data or -1
        return partial(_call, library().place_spead, shape)
    shape.frames_per_second, shape.header = place.frames_per_second, place.offset
    for position, thread in enumerate(place.threads, 1):
        shape.threads[thread] = position
    return partial(_call, library().place_vdif, shape)
