"""The keys of `bind`, and the group of `join`."""

import itertools
import operator
from collections.abc import Iterable, Sized
from typing import Any

import msgspec

from tiled.config.schema import MAX_ENTRIES
from tiled.errors import ConfigError


def plain_group(group: Any, port: Any, source: Any, interface: Any) -> dict[str, Any]:
    keys = {"group": group, "port": port, "source": source, "interface": interface}
    return {key: str(value) for key, value in keys.items() if value is not None}


def plain_keys(port: int | str | Iterable[int | str], keys: dict[str, Any]) -> dict[str, Any]:
    """As they go into a request. A list of ports is cut short where the daemon refuses it."""
    try:
        is_many = isinstance(port, Iterable) and not isinstance(port, str)
        ports = list(itertools.islice(port, MAX_ENTRIES + 1)) if is_many else port  # type: ignore[arg-type]
        for key, value in keys.items():
            if isinstance(value, Sized) and not isinstance(value, str) and len(value) > MAX_ENTRIES:
                raise ConfigError(
                    f"bind: {key}: the list is above the limit of {MAX_ENTRIES} entries."
                )
        plain = msgspec.to_builtins({"ports": ports, **keys}, enc_hook=operator.index)
    except TypeError as error:
        raise ConfigError(f"bind: keys take numbers, text, lists and dicts: {error}") from None
    return {key: value for key, value in plain.items() if value is not None}
