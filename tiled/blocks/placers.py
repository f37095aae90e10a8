"""Makes one kind of call from a built-in format or a user's function."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any, Final

from tiled.blocks import layout as b
from tiled.blocks.layout import Format
from tiled.blocks.library import library
from tiled.formats.fields import Field, field_of
from tiled.formats.rows import Counter, Rows, Spead, Vdif, Vita49
from tiled.shm.mapping import Mapping


def _describe_vita49(shape: Format, place: Vita49) -> None:
    whole, fraction = divmod(place.packets_per_second or 0, 1)
    shape.frames_per_second, shape.rate_fraction = int(whole), int(fraction * 2**52)
    shape.samples_per_kilosecond = round(1000 * (place.sample_rate or 0))
    shape.header, shape.takes_any_stream = place.offset, place.streams is None
    shape.counter = Field(bits=64 if place.packets_per_second else 4)
    by_id = sorted((stream, source) for source, stream in enumerate(place.streams or ()))
    for index, (stream, source) in enumerate(by_id):
        shape.clocks[index].id, shape.clock_sources[index] = stream, source


def _describe(shape: Format, place: Rows) -> Callable[..., int]:
    """Write a built-in format as data, and return the compiled function that reads it."""
    shape.sources, shape.first_source = place.sources, place.first_source
    shape.source_step = place.source_step
    if isinstance(place, Counter):
        shape.counter = field_of(place.counter, place.order)
        shape.source, shape.header = field_of(place.source, place.order), place.header
        return library().place_counted
    if isinstance(place, Spead):
        shape.time_item, shape.source_item = place.time, place.source or -1
        shape.data_item = place.data or -1
        return library().place_spead
    if isinstance(place, Vita49):
        _describe_vita49(shape, place)
        return library().place_vita49
    assert isinstance(place, Vdif)
    shape.frames_per_second, shape.header = place.frames_per_second, place.offset
    for position, thread in enumerate(place.threads, 1):
        shape.threads[thread] = position
    return library().place_vdif


KINDS: Final = {Counter: b.COUNTED, Spead: b.SPEAD, Vdif: b.VDIF, Vita49: b.VITA49}


class Placer:
    """`run` takes packets, their count, their origin and room for as many `Placement`s."""

    def __init__(self, place: Any, packets: int, payload: int | None, state: Any) -> None:
        self._memory = Mapping(Format.SIZE)
        self.shape = Format.at(self._memory.address)
        self.shape.payload = payload or 0
        self.is_users = hasattr(place, "py_func")
        self.format: Rows = Rows() if self.is_users else place
        if self.is_users:
            user = importlib.import_module("tiled.blocks.native.user")
            self.run: Callable[..., object] = user.wrap(place, packets, state)
        elif not isinstance(place, Counter | Spead | Vdif | Vita49):
            raise TypeError(
                "place must be an @numba.njit function, or what tiled.formats.spead(), vdif(), "
                f"vita49() or counter() returns, not {place!r:.60}"
            )
        elif state is not None:
            raise TypeError("state= goes with a place function of your own.")
        else:
            self.run = partial(_describe(self.shape, place), self._memory.address)

    @property
    def bits(self) -> int:
        """The width of the counter, or 64 if it never wraps. SPEAD's packets tell their own."""
        bits = self.shape.counter.bits
        return bits if 0 < bits < 62 else 64
