"""The config: its schema, and reading it from TOML."""

from tiled.config.reader import channel_from, from_dict, load
from tiled.config.schema import (
    ChannelConfig,
    Config,
    DaemonConfig,
    Group,
    InterfaceConfig,
    PayloadField,
    Rate,
)

__all__ = [
    "ChannelConfig",
    "Config",
    "DaemonConfig",
    "Group",
    "InterfaceConfig",
    "PayloadField",
    "Rate",
    "channel_from",
    "from_dict",
    "load",
]
