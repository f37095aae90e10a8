"""What the author of a handler writes. Importing this loads no compiler."""

import enum
import inspect
import struct
from collections.abc import Callable
from types import FunctionType
from typing import Any, Final, NamedTuple, overload

import numpy as np

from tiled.abi import handlers as h
from tiled.abi.addresses import host_text, parse_address
from tiled.abi.handlers import Shape
from tiled.errors import ConfigError

_HOST: Final = struct.Struct("=qq")


class Verdict(enum.IntEnum):
    """What a handler returns."""

    PASS = h.PASSED
    DROP = h.DROPPED
    REPLY = h.REPLIED
    FORWARD = h.FORWARDED


PASS: Final = Verdict.PASS
"""The packet goes to the channel's rings."""
DROP: Final = Verdict.DROP
"""The packet ends here."""
REPLY: Final = Verdict.REPLY
"""The packet goes back to its source."""
FORWARD: Final = Verdict.FORWARD
"""The packet goes to its `destination`."""


class Endpoint(NamedTuple):
    """An address and a port, as a handler has them. The address is its 16 bytes, as two words."""

    high: int
    low: int
    port: int
    scope: int

    @property
    def address(self) -> tuple[str, int]:
        """As `(host, port)`, in Python."""
        return host_text(_HOST.pack(self.high, self.low), self.scope), self.port


ENDPOINT: Final = np.dtype([(name, "i8") for name in Endpoint._fields])  # for a table's field


def endpoint(address: tuple[Any, ...]) -> Endpoint:
    """Check `(host, port)` as `sendto` would, and prepare it for a handler."""
    host, port, scope = parse_address(address)
    high, low = _HOST.unpack(host)
    return Endpoint(high, low, port, scope)


def _is_plain(kind: np.dtype[Any]) -> bool:
    if kind.base.names is not None:
        return all(_is_plain(kind.base[name]) for name in kind.base.names)
    return kind.base.kind in "biufc" and kind.base.isnative


def _record_type(name: str, given: Any) -> np.dtype[Any] | None:
    if given is None:
        return None
    kind: np.dtype[Any] = np.dtype(given)
    if not kind.names or not _is_plain(kind):
        raise ConfigError(
            f"{name}= must be a record of numbers in native byte order, or of arrays and records "
            f"of them, such as np.dtype([('seen', 'u8')]). It is {kind!s:.80}."
        )
    if not 0 < kind.itemsize <= h.MAX_RECORD_BYTES:
        raise ConfigError(
            f"{name}= has {kind.itemsize} bytes. Give it from 1 to {h.MAX_RECORD_BYTES}."
        )
    return kind


def _described(kind: np.dtype[Any] | None) -> tuple[str, int]:
    return ("", 0) if kind is None else (repr(np.lib.format.dtype_to_descr(kind)), kind.itemsize)


class Handler:
    """What `@tiled.handler` makes of a function."""

    def __init__(self, function: Callable[..., Any], state: Any, table: Any) -> None:
        function = getattr(function, "py_func", function)
        if not isinstance(function, FunctionType):
            raise TypeError(f"@tiled.handler goes on a function, not on {function!r:.60}")
        self.function: FunctionType = function
        self.state, self.table = _record_type("state", state), _record_type("table", table)
        wanted = ["packet", *["state"] * (state is not None), *["table"] * (table is not None)]
        try:
            inspect.signature(self.function).bind(*wanted)
            fits = self.function.__code__.co_argcount == len(wanted)
        except TypeError:
            fits = False
        if not fits:
            raise ConfigError(
                f"{self.function.__name__} must take ({', '.join(wanted)}): the packet, and those "
                "of state and table that its @tiled.handler declares."
            )

    def __repr__(self) -> str:
        return f"<tiled.Handler {self.function.__qualname__}>"

    @property
    def shape(self) -> Shape:
        return Shape(*_described(self.state), *_described(self.table))


@overload
def handler(function: Callable[..., Any], /) -> Handler: ...
@overload
def handler(*, state: Any = None, table: Any = None) -> Callable[[Callable[..., Any]], Handler]: ...
def handler(
    function: Callable[..., Any] | None = None, /, *, state: Any = None, table: Any = None
) -> Any:
    """Mark a function `f(packet, state, table)` that a channel's `handler` key may name.

    It returns PASS, DROP, REPLY or FORWARD. `state` and `table` are NumPy record types, and the
    function takes only those that are given. Each tile has a state, which consumers read as
    `channel.state`. The channel has one table, which consumers write as `channel.table`.
    """
    if function is not None:
        return Handler(function, state, table)
    return lambda function: Handler(function, state, table)
