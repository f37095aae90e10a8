"""`open_pcap`: a channel whose ring is filled from a file."""

import os
from collections.abc import Iterable
from functools import partial
from typing import Any, cast

from tiled.captures.layout import SLOTS
from tiled.captures.reader import RING_SIZE, CaptureReader
from tiled.config import values
from tiled.config.groups import groups as read_groups
from tiled.errors import ConfigError
from tiled.port import Channel, OfflinePort, Sent, open_offline


class CaptureChannel(Channel):
    _port: OfflinePort

    def stats(self) -> dict[str, int]:
        """What has become of the frames that were read so far."""
        return cast(CaptureReader, self._port.reader).stats()

    def join(self, *_: Any, **__: Any) -> None:
        raise ConfigError("a capture cannot join or leave. Give open_pcap its groups=.")

    leave = join


def open_pcap(
    path: str | os.PathLike[str],
    *,
    ports: int | str | Iterable[int | str] | None = None,
    groups: Any = None,
    sent: Sent | None = None,
) -> CaptureChannel:
    """A channel that gives a capture's UDP datagrams, and raises EOFError after the last.

    `ports` and `groups` choose by destination. What is sent on it is added to `sent`, or dropped.
    """
    name = os.fsdecode(path)
    try:
        is_many = isinstance(ports, Iterable) and not isinstance(ports, str)
        wanted = values.ports([*map(str, ports)] if is_many else str(ports)) if ports else ()  # type: ignore[arg-type]
        joined = read_groups(groups) if groups else ()
    except values.Invalid as error:
        raise ConfigError(f"open_pcap: {error}") from None
    own = dict.fromkeys([*wanted, *(each.port for each in joined if each.port)])
    open_reader = partial(CaptureReader, name, ports=wanted, groups=joined)
    return CaptureChannel(open_offline(name, [*own], SLOTS, RING_SIZE, open_reader, sent))
