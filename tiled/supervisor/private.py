"""The process behind `tiled.embedded`. It reads its config on standard input, answers on standard
output, and ends with all of its memory when its input closes."""

import sys
from contextlib import suppress
from pathlib import Path

import msgspec

from tiled.abi.protocol import Message, Refused, Report
from tiled.config import Config
from tiled.errors import InUse, TiledError
from tiled.logs import configure_logging
from tiled.supervisor.main import run
from tiled.supervisor.resources import run_dir


def _answer(message: Message) -> None:
    with suppress(BrokenPipeError):
        sys.stdout.buffer.write(msgspec.json.encode(message) + b"\n")
        sys.stdout.buffer.flush()


def main() -> None:
    configure_logging("warning")
    config, is_temporary = msgspec.json.decode(
        sys.stdin.buffer.readline(), type=tuple[Config, bool]
    )
    folder = Path(config.daemon.run_dir or "")
    try:
        run(config, on_ready=lambda: _answer(Report({})), until_readable=0)
    except TiledError as error:
        _answer(Refused.because(error))
    with suppress(InUse):  # another daemon's
        run_dir.clean(folder)
    if is_temporary:
        with suppress(OSError):
            folder.rmdir()
