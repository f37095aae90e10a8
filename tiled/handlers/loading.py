"""Imports a handler in the compile child. Each file that this reads is checked, and noted."""

import importlib
import os
import pickle
import signal
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType
from typing import Any, Final

from tiled.config.values import nearest
from tiled.errors import ConfigError
from tiled.handlers.compiling import STAGED
from tiled.handlers.declaration import Handler
from tiled.handlers.trust import check_file, is_installed
from tiled.jit.artifact import digest_of

IMPORT_SECONDS: Final = 60
_MODULE: Final = "handler_file"
_NO_FILES: Final = ("/proc/", "/sys/", "/dev/")


class _Watch:
    """Sees each file before Python opens it. Its content ends up in the code, as a constant."""

    def __init__(self, *, checks: bool) -> None:
        self.is_on, self._checks = True, checks
        self.digests: dict[str, str] = {}
        self.checked: list[str] = []
        self.refusal: ConfigError | None = None

    def __call__(self, event: str, arguments: tuple[Any, ...]) -> None:
        if event != "open" or not self.is_on or isinstance(arguments[0], int):
            return
        path = os.path.abspath(os.fsdecode(arguments[0]))
        if arguments[2] & os.O_ACCMODE or path.startswith(_NO_FILES):
            return
        self.is_on = False
        try:
            if os.path.isfile(path):
                if self._checks and not is_installed(path):
                    check_file(path)
                    self.checked.append(path)
                self.digests[path] = digest_of(path)
        except ConfigError as error:
            self.refusal = error
            raise
        finally:
            self.is_on = True


def _too_slow(*_: object) -> None:
    raise TimeoutError(f"importing it takes more than {IMPORT_SECONDS} s")


def _namespace(home: str, attribute: str) -> dict[str, Any]:
    if home.endswith(STAGED):
        paths, content = pickle.loads(Path(home).read_bytes())
        sys.path += paths
        return {attribute: pickle.loads(content)}
    if not home.startswith("/"):
        return vars(importlib.import_module(home))
    sys.path.append(os.path.dirname(home))
    module = sys.modules[_MODULE] = ModuleType(_MODULE)
    module.__file__ = home
    SourceFileLoader(_MODULE, home).exec_module(module)
    return vars(module)


def _explain(home: str, error: BaseException) -> ConfigError:
    if isinstance(error, SyntaxError) and error.filename:
        return ConfigError(f"{error.filename}:{error.lineno or 1}: {error.msg}.")
    frames = traceback.extract_tb(error.__traceback__)
    own = [each for each in frames if each.filename[0] == "/" and not is_installed(each.filename)]
    place = f"{own[-1].filename}:{own[-1].lineno}" if own else home
    if isinstance(error, ConfigError):
        return ConfigError(f"{place}: {error}")
    return ConfigError(f"{place}: importing it raised {type(error).__name__}: {error}")


def load(name: str) -> tuple[Handler, dict[str, str], list[str]]:
    """With the digests of the files that it was made from, and those that had to be checked."""
    home, _, attribute = name.rpartition(":")
    sys.addaudithook(watch := _Watch(checks=not home.endswith(STAGED)))
    # Bytecode on disk would be read in place of the source that was checked.
    sys.pycache_prefix, sys.dont_write_bytecode = os.devnull, True
    signal.signal(signal.SIGALRM, _too_slow)
    signal.alarm(IMPORT_SECONDS)
    try:
        namespace = _namespace(home, attribute)
    except BaseException as error:
        watch.is_on = False
        raise watch.refusal or _explain(home, error) from None
    finally:
        signal.alarm(0)
        watch.is_on, sys.pycache_prefix = False, None
    if isinstance(found := namespace.get(attribute), Handler):
        return found, watch.digests, watch.checked
    if found is not None:
        raise ConfigError(f"{home}: {attribute} is no handler. Put @tiled.handler above it.")
    known = (key for key, value in namespace.items() if isinstance(value, Handler))
    raise ConfigError(f"{home} has no handler {attribute!r}. {nearest(attribute, known)}")
