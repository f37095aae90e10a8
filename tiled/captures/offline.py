"""`open_pcap`: a channel whose ring is filled from a file."""

from collections.abc import Iterable
from functools import partial
from typing import Any, Literal, cast

from tiled.captures import handled
from tiled.captures.filters import Filters
from tiled.captures.inputs import Input, name_of, series_of
from tiled.captures.layout import SLOTS
from tiled.captures.reader import RING_SIZE, CaptureReader
from tiled.errors import ConfigError
from tiled.handlers.compiling import compile_handler, name_for_compiler
from tiled.port import Channel, HandlerMemory, OfflinePort, Sent, open_offline


class CaptureChannel(Channel):
    _port: OfflinePort

    def stats(self) -> dict[str, int]:
        """What has become of the frames that were read so far."""
        return cast(CaptureReader, self._port.reader).stats()

    @property
    def passed_over(self) -> dict[str, int]:
        """The frames so far that showed no UDP, by the type of the last header that was read."""
        return cast(CaptureReader, self._port.reader).passed_over()

    def join(self, *_: Any, **__: Any) -> None:
        raise ConfigError("a capture cannot join or leave. Give open_pcap its groups=.")

    leave = join

    def _handler_memory(self) -> HandlerMemory:
        raise ConfigError("this capture has no handler. Give open_pcap its handler=.")


class HandledChannel(CaptureChannel):
    def __init__(self, port: OfflinePort) -> None:
        super().__init__(port)
        self._handled = cast(handled.HandledReader, port.reader)
        self._source = cast(CaptureChannel, self._handled.source)

    def _handler_memory(self) -> HandlerMemory:
        return self._handled.memory

    def stats(self) -> dict[str, int]:
        """As without a handler, and its verdicts."""
        return self._source.stats() | self._handled.counts()

    @property
    def passed_over(self) -> dict[str, int]:
        return self._source.passed_over


def open_pcap(
    path: Input | Iterable[Input],
    *,
    ports: int | str | Iterable[int | str] | None = None,
    groups: Any = None,
    sources: Any = None,
    interface: str | int | None = None,
    direction: Literal["in", "out", "both"] = "in",
    sent: Sent | None = None,
    handler: Any = None,
    verdicts: handled.Verdicts | None = None,
) -> CaptureChannel:
    """A channel that gives a capture's UDP datagrams, and raises EOFError after the last.

    `path` is a name, a pattern, "-", a binary file, or a list of those to read as one stream.
    `ports` and `groups` choose by destination. What is sent on it is added to `sent`, or dropped.
    A `handler` sees each packet first, as in a tile. Its answers are added to `sent` too, and for
    each packet `verdicts` gets what became of it, and the shard that it chose.
    """
    compiled = None if handler is None else compile_handler(name_for_compiler(handler))
    filters, files = Filters(ports, groups, sources, interface, direction), series_of(path)
    own = dict.fromkeys([*filters.ports, *(each.port for each in filters.groups if each.port)])
    open_reader = partial(CaptureReader, files, filters=filters)
    name = name_of(files[0])
    channel = CaptureChannel(open_offline(name, [*own], SLOTS, RING_SIZE, open_reader, sent))
    if compiled is None:
        return channel
    open_handled = partial(handled.HandledReader, channel, compiled, sent, verdicts)
    sizes = handled.SLOTS, handled.RING_SIZE
    return HandledChannel(open_offline(name, [*own], *sizes, open_handled, sent))
