"""Has a handler compiled, or finds its code in the cache. This process imports none of it."""

import hashlib
import pickle
import sys
import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Final

import msgspec

from tiled import jit
from tiled.abi.handlers import Shape
from tiled.config import ChannelConfig
from tiled.errors import ConfigError, ResourceError
from tiled.handlers.trust import check_file
from tiled.jit.arena import link_at
from tiled.jit.folder import INSTALLED, NotInstalled, cache_folder

MODULE: Final = "tiled.handlers.native.exports"
EXPORT: Final = "handle"
STAGED: Final = ".handler"  # ends the name of a file that holds a pickled one


@dataclass(frozen=True)
class CompiledHandler:
    code: bytes = field(repr=False)  # an object file
    shape: Shape


def compile_handler(name: str) -> CompiledHandler:
    """`name` is as the config has it. Raises ConfigError, with the file and the line."""
    if name.startswith("/"):
        check_file(name.rpartition(":")[0])
    try:
        build = jit.warm(MODULE, handler=name)
    except NotInstalled:
        raise ConfigError(
            f"{name} is not compiled as it is now, and this daemon runs only what root has "
            "compiled. Use `systemctl reload`, or run `sudo tiled compile -c CONFIG` first. "
            f"Either says what is wrong with it, and must be able to write {INSTALLED}."
        ) from None
    for path in build.notes["checked"]:
        check_file(path)
    try:
        link_at(build.code, 0)
    except ResourceError as error:
        raise ConfigError(
            f"{build.notes['place']}: this cannot run in a tile, since {error}. A handler cannot "
            "allocate, print, draw random numbers or call the interpreter."
        ) from None
    return CompiledHandler(build.code, msgspec.convert(build.notes["shape"], Shape))


def compile_handlers(channels: Iterable[ChannelConfig]) -> dict[str, CompiledHandler]:
    """Those that the channels name, by that name."""
    found = {}
    for channel in channels:
        if channel.handler and channel.handler not in found:
            try:
                found[channel.handler] = compile_handler(channel.handler)
            except ConfigError as error:
                raise ConfigError(f"channel.{channel.name!r}.handler: {error}") from None
    return found


def name_for_compiler(handler: Any) -> str:
    """A name for the compile child, of a `Handler` that only this process may know."""
    from numba import cloudpickle

    from tiled.handlers.declaration import Handler

    if not isinstance(handler, Handler):
        raise TypeError(f"a handler is a function under @tiled.handler, not {handler!r:.60}")
    try:
        content = pickle.dumps((sys.path, cloudpickle.dumps(handler)))
    except (pickle.PicklingError, TypeError) as error:
        code = handler.function.__code__
        raise ConfigError(
            f"{code.co_filename}:{code.co_firstlineno}: the handler uses a Python object "
            f"({error}). Let it use only numbers, tuples, arrays and functions."
        ) from None
    path = cache_folder() / f"{hashlib.sha256(content).hexdigest()[:32]}{STAGED}"
    with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as file:
        file.write(content)
    Path(file.name).replace(path)
    return f"{path}:{handler.function.__name__}"
