"""UDP packets from a network card into your program, through shared memory.

with tiled.attach("quotes") as channel:
    data, address = channel.recvfrom()
    channel.sendto(data, address)
"""

import importlib
from typing import TYPE_CHECKING, Any

from tiled.errors import (
    AccessDenied,
    BadAddress,
    ChannelClosed,
    ConfigError,
    DaemonGone,
    InUse,
    NoDaemon,
    PayloadTooLarge,
    ProtocolError,
    ResourceError,
    ShortPacket,
    StaleBatch,
    TiledError,
    Timeout,
    UnknownChannel,
    VersionMismatch,
)

if TYPE_CHECKING:
    from tiled.client.address import Address
    from tiled.client.batch import AFTER_LOSS, HARDWARE_TIME, KERNEL_PATH, Batch
    from tiled.client.channel import Channel, attach, bind
    from tiled.client.embedded import Embedded, embedded

__version__ = "0.1.0"
__all__ = [
    "AFTER_LOSS",
    "HARDWARE_TIME",
    "KERNEL_PATH",
    "AccessDenied",
    "Address",
    "BadAddress",
    "Batch",
    "Channel",
    "ChannelClosed",
    "ConfigError",
    "DaemonGone",
    "Embedded",
    "InUse",
    "NoDaemon",
    "PayloadTooLarge",
    "ProtocolError",
    "ResourceError",
    "ShortPacket",
    "StaleBatch",
    "TiledError",
    "Timeout",
    "UnknownChannel",
    "VersionMismatch",
    "attach",
    "bind",
    "embedded",
]

# Loaded on first use, so that the daemon's processes do without NumPy.
_HOMES = {
    "Address": "address",
    **dict.fromkeys(("Batch", "AFTER_LOSS", "HARDWARE_TIME", "KERNEL_PATH"), "batch"),
    **dict.fromkeys(("Channel", "attach", "bind"), "channel"),
    **dict.fromkeys(("Embedded", "embedded"), "embedded"),
}
_MODULES = ("aio", "compiled", "rpc", "segments")


def _load(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"tiled.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tiled' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"tiled.client.{_HOMES[name]}"), name)
    return globals()[name]


if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
