"""Turns a TOML file or a dict into a `Config`, or into one error with file, key and cause."""

import codecs
import os
import re
import tomllib
from collections.abc import Mapping
from typing import Any, get_args

from msgspec.structs import replace

from tiled.config import schema, values
from tiled.config.consistency import (
    check_channel,
    check_config,
    check_interface,
    check_totals,
    ports_counted,
)
from tiled.config.groups import groups
from tiled.config.schema import ChannelConfig, Config, InterfaceConfig, PayloadField
from tiled.config.values import Invalid, Reader, Value, choice, integer, several, table
from tiled.errors import ConfigError

_payload_field = table(
    PayloadField,
    {
        "offset": integer(0, schema.MAX_DATAGRAM - 1),
        "bytes": integer(1, 8),
        "order": choice("big", "little"),
        "shift": integer(0, 63),
    },
)


def _interfaces(value: Any) -> str | tuple[str, ...]:
    names = tuple(dict.fromkeys(several(values.name)(value)))
    if not 0 < len(names) <= schema.MAX_INTERFACES:
        raise Invalid(f"give from 1 to {schema.MAX_INTERFACES} names.")
    return names if len(names) > 1 else names[0]


def _shard_by(value: Any) -> PayloadField | str:
    return _payload_field(value) if isinstance(value, Mapping) else choice("flow", "port")(value)


class _Bytes(int):
    """A depth that is given as memory."""


def _depth(value: Any) -> int:
    """A ring's length is a power of two, so any other number of packets is rounded up."""
    if isinstance(value, str) and re.search(r"[0-9]\s*[kmgt]?i?b\s*$", value, re.IGNORECASE):
        return _Bytes(values.size(value))
    return 1 << (integer(1, schema.MAX_DEPTH)(value) - 1).bit_length()


_CHANNEL: dict[str, Reader[Any]] = {
    "name": values.name,
    "ports": values.ports,
    "address": values.unicast,
    "interface": _interfaces,
    "groups": groups,
    "depth": _depth,
    "max_consumers": integer(1, schema.MAX_CONSUMERS),
    "shards": integer(1, schema.MAX_SHARDS),
    "shard_by": _shard_by,
    "max_datagram": integer(1, schema.MAX_DATAGRAM),
    "allow": several(values.principal),
    "ttl": integer(1, 255),
    "multicast_ttl": integer(1, 255),
    "multicast_loop": values.boolean,
    "dscp": integer(0, 63),
    "send_rate": values.rate,
    "sources": values.networks,
    "fast_path": values.boolean_or_auto,
    "unicast": values.boolean,
    "send_burst": values.duration,
    "handler": values.handler,
}
_INTERFACE: dict[str, Reader[Any]] = {
    "name": values.name,
    "provider": choice(*get_args(schema.ProviderName)),
    "tiles": integer(1, schema.MAX_TILES),
    "cpus": several(integer(0, 8191)),
    "wait": choice(*get_args(schema.Wait)),
    "spin_us": integer(0, 1_000_000),
    "max_delay": values.delay,
    "xdp_mode": choice(*get_args(schema.XdpMode)),
    "busy_poll": values.boolean,
    "rx_depth": values.power_of_two(64, 32768),
    "tx_depth": values.power_of_two(64, 32768),
    "batch": integer(1, 256),
    "huge_pages": values.boolean,
    "gro": values.boolean,
    "tune": choice(*get_args(schema.Tune)),
    "striding": values.boolean,
}
_DAEMON: dict[str, Reader[Any]] = {
    "run_dir": values.text,
    "user": values.principal,
    "trusted": several(values.principal),
    "bind_allow": several(values.principal),
    "sandbox": values.boolean,
    "user_channels": integer(0, schema.MAX_CHANNELS),
    "user_consumers": integer(0, 65536),
    "user_memory": values.size,
}


def _interface(value: Any) -> InterfaceConfig:
    cpus = value.get("cpus") if isinstance(value, Mapping) else None
    if isinstance(cpus, list | tuple) and value.get("tiles") is None:
        value = {**value, "tiles": len(cpus) or 1}
    return check_interface(table(InterfaceConfig, _INTERFACE)(value))


def _tables(read: Reader[Value], limit: int) -> Reader[tuple[Value, ...]]:
    """`[[key]]`, or `[key]` for just one. An error says which one it is in."""

    def read_all(value: Any) -> tuple[Value, ...]:
        items = value if isinstance(value, list | tuple) else [value]
        if len(items) > limit:
            raise Invalid(f"there are {len(items)}, and the limit is {limit}.")
        found = []
        for number, item in enumerate(items, 1):
            try:
                found.append(read(item))
            except Invalid as error:
                name = item.get("name") if isinstance(item, Mapping) else None
                which = values.shown(name) if isinstance(name, str) else f"#{number}"
                raise Invalid(error.cause, which, *error.keys) from None
        return tuple(found)

    return read_all


def _channel(value: Any, readers: Mapping[str, Reader[Any]] = _CHANNEL) -> ChannelConfig:
    channel = table(ChannelConfig, readers)(value)
    if isinstance(channel.depth, _Bytes):
        channel = replace(channel, depth=None, ring_memory=int(channel.depth) or 1)
    return check_channel(channel)


def _channels(value: Any) -> tuple[ChannelConfig, ...]:
    """The reading ends at the first channel that takes them past the limit."""
    count = ports = 0

    def read(item: Any) -> ChannelConfig:
        nonlocal count, ports
        channel = _channel(item)
        count, ports = count + 1, ports + ports_counted(channel)
        check_totals(count, ports)
        return channel

    return _tables(read, schema.MAX_CHANNELS)(value)


_config = table(
    Config,
    {
        "daemon": table(schema.DaemonConfig, _DAEMON),
        "metrics": table(schema.MetricsConfig, {"listen": values.listen}),
        "interface": _tables(_interface, schema.MAX_INTERFACES),
        "channel": _channels,
    },
)


def from_dict(content: Mapping[str, Any], origin: str = "config") -> Config:
    try:
        return check_config(_config(content))
    except Invalid as error:
        raise ConfigError(f"{origin}: {error}") from None


def _no_handler(_: Any) -> None:
    raise Invalid("a handler runs with the daemon's rights, so only its config can name one.")


def channel_from(keys: Mapping[str, Any]) -> ChannelConfig:
    """A channel opened at run time. Port 0 stands for any free port."""
    readers = {"ports": lambda value: values.ports(value, 0), "handler": _no_handler}
    try:
        return _channel(keys, _CHANNEL | readers)
    except Invalid as error:
        raise ConfigError(f"bind: {error}") from None


def read_toml(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        with open(path, "rb") as file:
            content = file.read(schema.MAX_FILE_BYTES + 1)
    except OSError as error:
        raise ConfigError(
            f"{path}: {error.strerror}. Give the path of a TOML file that this user can read."
        ) from None
    if len(content) > schema.MAX_FILE_BYTES:
        raise ConfigError(f"{path}: the file is above the limit of {schema.MAX_FILE_BYTES} bytes.")
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    try:
        return tomllib.loads(content.decode("utf-16" if wide else "utf-8-sig"))
    except UnicodeDecodeError as error:
        line = content.count(b"\n", 0, error.start) + 1
        raise ConfigError(f"{path}: line {line} is not UTF-8. Save the file as UTF-8.") from None
    except RecursionError:
        raise ConfigError(f"{path}: not valid TOML: it is nested too deeply.") from None
    except ValueError as error:
        raise ConfigError(f"{path}: not valid TOML: {error}.") from None


def load(path: str | os.PathLike[str]) -> Config:
    return from_dict(read_toml(path), os.fspath(path))
