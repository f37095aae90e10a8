"""The keys of `bind`."""

import operator
from collections.abc import Iterable
from typing import Any

import msgspec

from tiled.abi.protocol import Status
from tiled.client import control
from tiled.errors import ConfigError, TiledError


def plain_keys(port: int | str | Iterable[int | str], keys: dict[str, Any]) -> dict[str, Any]:
    """As they go into a request."""
    try:
        ports = list(port) if isinstance(port, Iterable) and not isinstance(port, str) else port
        plain = msgspec.to_builtins({"ports": ports, **keys}, enc_hook=operator.index)
    except TypeError as error:
        raise ConfigError(f"bind: keys take numbers, text, lists and dicts: {error}") from None
    return {key: value for key, value in plain.items() if value is not None}


def are_wrong_alone(keys: dict[str, Any], run_dir: control.RunDir) -> bool:
    """Whether the daemon would refuse these keys even if it had no other channel.

    Control protocol 1 names that refusal InUse, as it does a clash with another channel.
    """
    from tiled.config import channel_from, consistency, values  # only a refusal pays for these

    try:
        channel = channel_from({"name": "unnamed", **keys})
        # Only a channel with groups depends on the daemon's interfaces.
        interfaces = control.report(run_dir, Status())["interfaces"] if channel.groups else ()
        consistency.check_channels([channel], len(interfaces))
    except (values.Invalid, ConfigError):
        return True
    except TiledError:  # the daemon has gone, and its refusal stands as it was
        pass
    return False
