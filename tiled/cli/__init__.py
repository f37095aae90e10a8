"""The `tiled` command. Each subcommand is the function `main` of the module with its name."""

import importlib
import io
import os
import signal
import sys
from typing import TYPE_CHECKING, Final, Literal

from tiled.errors import BadAddress, ConfigError, TiledError
from tiled.version import __version__

if TYPE_CHECKING:
    from cyclopts import App

COMMANDS: Final = (
    "run",
    "demo",
    "check",
    "status",
    "top",
    "recv",
    "send",
    "capture",
    "record",
    "replay",
    "exec",
    "sockets",
    "route",
    "firewall",
    "doctor",
    "devices",
    "selftest",
    "reload",
    "clean",
    "compile",
    "template",
    "include-dir",
)
DONE, FAILED, BAD_USAGE = 0, 1, 2


def _app(wanted: str) -> "App":
    """Only the command that is asked for is imported."""
    from cyclopts import App

    app = App(
        "tiled", help="UDP packets from a network card into your program.", version=__version__
    )
    for order, name in enumerate([wanted] if wanted in COMMANDS else COMMANDS):
        module = importlib.import_module(f"tiled.cli.{name.replace('-', '_')}")
        app.command(module.main, name=name, sort_key=order)
    return app


def completion(shell: Literal["bash", "zsh", "fish"]) -> str:
    """The script with which that shell completes commands and options."""
    return _app("").generate_completion(shell=shell)


def _run(arguments: list[str]) -> int:
    from cyclopts import CycloptsError  # an install for consumers alone lacks it

    try:
        app = _app(arguments[0] if arguments else "")
        command, bound, _ = app.parse_args(arguments, exit_on_error=False)
        result = command(*bound.args, **bound.kwargs)
        print(end="", flush=True)  # there may be no standard output
        return result if isinstance(result, int) else DONE
    except CycloptsError:  # it has printed why
        return BAD_USAGE
    except BrokenPipeError:  # as in `tiled recv quotes | head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return DONE
    except (TiledError, OSError) as error:
        print(f"tiled: {error}", file=sys.stderr)
        return BAD_USAGE if isinstance(error, ConfigError | BadAddress) else FAILED
    except KeyboardInterrupt:
        return 128 + signal.SIGINT


def main() -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):  # a name may be outside the locale's characters
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        sys.exit(_run(sys.argv[1:]))
    except ModuleNotFoundError as error:
        sys.exit(
            f"tiled: this command needs the Python module {error.name}, which is not installed. "
            "Install tiled again, without --no-deps."
        )
