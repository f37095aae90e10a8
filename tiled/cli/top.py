"""tiled top"""

import os
import select
import signal
import sys
import termios
import time
import tty
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Annotated, Any, Final

from cyclopts import Parameter, validators
from rich.console import Console
from rich.live import Live

from tiled.abi.protocol import Status
from tiled.cli.options import ConfigFile, Flag, RunDir, run_dir_of
from tiled.cli.top_screen import Screen
from tiled.client import control
from tiled.errors import TiledError

QUIT_KEYS: Final = b"qQ\x04"
FIRST_SECONDS: Final = 0.25  # between the two reports behind the first screen
KEY_SECONDS: Final = 0.1  # how soon a new size of the terminal is noticed
NO_LIMIT: Final = 1 << 20
PATIENCE_SECONDS: Final = 2.0

Interval = Annotated[float, Parameter(validator=validators.Number(gte=0.1, lte=3600))]


@contextmanager
def _keyboard() -> Iterator[list[int]]:
    """Yields the descriptors to watch for keys, which come unechoed and at once."""
    if not sys.stdin.isatty():
        yield []
        return
    before = termios.tcgetattr(sys.stdin)
    tty.setcbreak(sys.stdin)
    try:
        yield [sys.stdin.fileno()]
    finally:
        with suppress(termios.error):  # the terminal may have gone
            termios.tcsetattr(sys.stdin, termios.TCSADRAIN, before)


def _asked_to_quit(keyboard: list[int]) -> bool:
    if not select.select(keyboard, [], [], KEY_SECONDS)[0]:
        return False
    keys = os.read(keyboard[0], 64)
    return not keys or any(key in QUIT_KEYS for key in keys)


def _watch(console: Console, screen: Screen, ask: Callable[[], Any], interval: float) -> None:
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the terminal is restored
    notice, due, drawn_for = "", time.monotonic() + interval, None
    with _keyboard() as keyboard, Live(console=console, screen=True, auto_refresh=False) as live:
        while True:
            if time.monotonic() >= due:
                due, drawn_for = time.monotonic() + interval, None
                try:
                    screen.add(ask())
                    notice = ""
                except TiledError as error:
                    notice = f"Waiting for the daemon; these figures are old: {error}"
            if drawn_for != console.size:
                drawn_for = console.size
                live.update(screen.draw(*drawn_for, notice), refresh=True)
            if _asked_to_quit(keyboard):
                return


def main(
    *,
    run_dir: RunDir = None,
    config: ConfigFile = None,
    interval: Interval = 1.0,
    once: Flag = False,
) -> None:
    """Watch rates, drops by reason and each consumer's lag. Press q to leave.

    Parameters
    ----------
    interval
        Seconds between screens.
    once
        Print one whole screen and leave, as it does when the output is no terminal.
    """
    folder, console = run_dir_of(run_dir, config), Console()
    once = once or not console.is_terminal or console.is_dumb_terminal
    screen = Screen(unicode=not console.options.ascii_only)

    def ask() -> Any:
        return control.report(folder, Status(), PATIENCE_SECONDS)

    screen.add(ask())
    time.sleep(interval if once else min(interval, FIRST_SECONDS))
    screen.add(ask())
    if once:
        console.print(screen.draw(console.width, NO_LIMIT))
    else:
        with suppress(KeyboardInterrupt):
            _watch(console, screen, ask, interval)
