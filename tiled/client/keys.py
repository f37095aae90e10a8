"""The keys of `bind`, and the group of `join`."""

import operator
from collections.abc import Iterable
from typing import Any

import msgspec

from tiled.errors import ConfigError


def plain_group(group: Any, port: Any, source: Any, interface: Any) -> dict[str, Any]:
    keys = {"group": group, "port": port, "source": source, "interface": interface}
    return {key: str(value) for key, value in keys.items() if value is not None}


def plain_keys(port: int | str | Iterable[int | str], keys: dict[str, Any]) -> dict[str, Any]:
    """As they go into a request."""
    try:
        ports = list(port) if isinstance(port, Iterable) and not isinstance(port, str) else port
        plain = msgspec.to_builtins({"ports": ports, **keys}, enc_hook=operator.index)
    except TypeError as error:
        raise ConfigError(f"bind: keys take numbers, text, lists and dicts: {error}") from None
    return {key: value for key, value in plain.items() if value is not None}
