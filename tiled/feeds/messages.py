"""What one `recv_messages` found, with no Python object for each."""

from collections.abc import Callable
from typing import Any, Final

import numpy as np
from numpy.typing import DTypeLike, NDArray

from tiled.feeds.decoding import Tables, decode
from tiled.feeds.layout import Message, Stream
from tiled.formats.schema import Schema
from tiled.port import Builtins, Short, copy_records

MESSAGE: Final = np.dtype(Message)
_OPAQUE: Final = np.dtype(f"V{Message.SIZE}")  # which NumPy copies far faster


class Messages:
    """Valid until the feed's next receive. Arrays and bytes that you get from it are yours."""

    __slots__ = ("_calls", "_check", "_rows", "_streams", "run")

    def __init__(
        self,
        rows: NDArray[Any],
        run: int,
        calls: Builtins,
        check: Callable[[], None],
        streams: Callable[[], list[Stream]],
    ) -> None:
        """`check` raises once they are stale, and keeps their memory."""
        self._rows, self.run, self._calls, self._check = rows, run, calls, check
        self._streams = streams

    def __len__(self) -> int:
        return len(self._rows)

    def __repr__(self) -> str:
        return f"<tiled.Messages, {len(self)} of them>"

    def __getitem__(self, which: Any) -> "Messages":
        """Some of them, by a slice, a mask or an array of indexes."""
        some = self._fresh().view(_OPAQUE)[which]
        if np.ndim(some) != 1:
            raise TypeError("give a slice, a mask or an array. For each message, use payloads().")
        return Messages(some.view(MESSAGE), self.run, self._calls, self._check, self._streams)

    def _fresh(self) -> NDArray[Any]:
        if len(self._rows):
            self._check()
        return self._rows

    def _field(self, name: str) -> NDArray[np.int64]:
        values: NDArray[np.int64] = self._fresh()[name].astype(np.int64)
        return values

    @property
    def sequences(self) -> NDArray[np.int64]:
        """Each one's number, or its packet's. They go on rising where the wire's wrap around."""
        return self._field("sequence")

    @property
    def timestamps(self) -> NDArray[np.int64]:
        """When each one's packet arrived, in nanoseconds since the epoch."""
        return self._field("timestamp")

    @property
    def lengths(self) -> NDArray[np.int64]:
        return self._field("length")

    @property
    def lines(self) -> NDArray[np.int64]:
        """The index of the channel that had each one first; for a fill, the number of channels."""
        return self._field("line")

    @property
    def streams(self) -> NDArray[np.int64]:
        """The value of each one's `stream` field, such as a unit or an SSRC; else 0."""
        keys = np.array([each.key for each in self._streams()], np.int64)
        return keys[self._field("stream")]

    @property
    def runs(self) -> NDArray[np.int64]:
        """How many resets and new sessions each one's own stream has had."""
        runs = np.array([max(each.run - 1, 0) for each in self._streams()], np.int64)
        return runs[self._field("stream")]

    def decode(self, schema: Schema) -> Tables:
        """A table for each type of message, by `formats.ITCH50` or `formats.sbe(...)`."""
        return decode(np.ascontiguousarray(self._fresh().view(_OPAQUE)), schema)

    def payloads(self) -> list[bytes]:
        found: list[bytes] = self._calls.payloads(self._fresh().tobytes(), 0)
        return found

    def records(
        self,
        dtype: DTypeLike,
        offset: int = 0,
        out: NDArray[Any] | None = None,
        short: Short = "raise",
    ) -> NDArray[Any]:
        """As `Batch.records`."""
        return copy_records(self._calls, self._fresh().tobytes(), 0, dtype, offset, out, short)

    def headers(self, dtype: DTypeLike, offset: int = 0) -> NDArray[Any]:
        """One record from the start of each one's packet."""
        rows = self._fresh().view(_OPAQUE).copy().view(MESSAGE)
        rows["offset"] -= rows["back"]
        rows["length"] += rows["back"]
        return copy_records(self._calls, rows.tobytes(), 0, dtype, offset, None, "raise")
