"""UDP packets from a network card into your program, through shared memory.

with tiled.attach("quotes") as channel:
    data, address = channel.recvfrom()
    channel.sendto(data, address)
"""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from tiled.errors import (
    AccessDenied,
    BadAddress,
    BadCapture,
    ChannelClosed,
    ConfigError,
    DaemonGone,
    EndOfCapture,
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
    WouldBlock,
)
from tiled.version import __version__ as __version__

if TYPE_CHECKING:
    from tiled.blocks.assembly import assemble
    from tiled.blocks.block import Block
    from tiled.captures.offline import open_pcap
    from tiled.client.address import Address
    from tiled.client.batch import AFTER_LOSS, HARDWARE_TIME, KERNEL_PATH, Batch
    from tiled.client.channel import Channel, attach, bind
    from tiled.client.embedded import Embedded, embedded
    from tiled.client.waiting import wait
    from tiled.feeds.feed import Feed, feed
    from tiled.feeds.messages import Messages
    from tiled.handlers.declaration import (
        DROP,
        ENDPOINT,
        FORWARD,
        PASS,
        REPLY,
        Endpoint,
        Handler,
        endpoint,
        handler,
    )

if "t" in getattr(sys, "abiflags", ""):
    raise ImportError(
        "tiled cannot run on a free-threaded Python: its compiled code relies on the interpreter "
        "lock and on the usual layout of objects, and would corrupt memory, even with "
        "PYTHON_GIL=1. Use a standard build of CPython (python3.14, not python3.14t)."
    )

__all__ = [
    "AFTER_LOSS",
    "DROP",
    "ENDPOINT",
    "FORWARD",
    "HARDWARE_TIME",
    "KERNEL_PATH",
    "PASS",
    "REPLY",
    "AccessDenied",
    "Address",
    "BadAddress",
    "BadCapture",
    "Batch",
    "Block",
    "Channel",
    "ChannelClosed",
    "ConfigError",
    "DaemonGone",
    "Embedded",
    "EndOfCapture",
    "Endpoint",
    "Feed",
    "Handler",
    "InUse",
    "Messages",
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
    "WouldBlock",
    "assemble",
    "attach",
    "bind",
    "embedded",
    "endpoint",
    "feed",
    "handler",
    "open_pcap",
    "wait",
]

# Loaded on first use, so that the daemon's processes do without NumPy.
_HOMES = {
    "Address": "client.address",
    **dict.fromkeys(("Batch", "AFTER_LOSS", "HARDWARE_TIME", "KERNEL_PATH"), "client.batch"),
    **dict.fromkeys(("Channel", "attach", "bind"), "client.channel"),
    **dict.fromkeys(("Embedded", "embedded"), "client.embedded"),
    "wait": "client.waiting",
    "assemble": "blocks.assembly",
    "Block": "blocks.block",
    **dict.fromkeys(("Feed", "feed"), "feeds.feed"),
    "Messages": "feeds.messages",
    "open_pcap": "captures.offline",
    **dict.fromkeys(("Handler", "handler", "Endpoint", "endpoint"), "handlers.declaration"),
    **dict.fromkeys(("PASS", "DROP", "REPLY", "FORWARD", "ENDPOINT"), "handlers.declaration"),
}
_MODULES = ("aio", "compiled", "formats", "rpc", "segments")


def _load(name: str) -> Any:
    if name in _MODULES:
        return importlib.import_module(f"tiled.{name}")
    if name not in _HOMES:
        raise AttributeError(f"module 'tiled' has no attribute {name!r}")
    globals()[name] = getattr(importlib.import_module(f"tiled.{_HOMES[name]}"), name)
    return globals()[name]


if not TYPE_CHECKING:
    __getattr__ = _load


def __dir__() -> list[str]:
    return sorted([*__all__, *_MODULES])
