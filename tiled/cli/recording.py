"""What `tiled capture` and `tiled record` share."""

import math
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import closing
from typing import Annotated, Final

from cyclopts import Parameter

from tiled.captures.files import CaptureFiles
from tiled.captures.recorder import Recorder
from tiled.captures.shards import Shards
from tiled.captures.writer import BUFFER
from tiled.errors import ConfigError
from tiled.port import Channel
from tiled.words import counted

RECONNECT_SECONDS: Final = 30.0

Write = Annotated[str, Parameter(["--write", "-w"], allow_leading_hyphen=True)]


def refuse_a_terminal(write: str) -> None:
    if write == "-" and sys.stdout.isatty():
        raise ConfigError("pcapng is not for a terminal. Add `| tshark -r -`, or give -w FILE.")


def record(
    verb: str,
    channels: Sequence[Channel],
    files: CaptureFiles,
    count: int | None,
    seconds: float | None,
    shards: Shards | None = None,
    buffer: int = BUFFER,
) -> None:
    """`verb` is its stem, such as "captur"."""
    with closing(files):
        recorder = Recorder(channels, files, count, shards, buffer)

        def stop_once(number: int, _: object) -> None:
            """The first lets it finish the file. A second ends even a write that is stuck."""
            recorder.is_stopping = True
            signal.signal(number, signal.SIG_DFL)

        def begin_new_file(*_: object) -> None:
            recorder.wants_new_file = True

        if shards and recorder.can_rotate:
            signal.signal(signal.SIGHUP, begin_new_file)
        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, stop_once)
        names = ", ".join(dict.fromkeys(repr(channel.name) for channel in channels))
        print(f"{verb}ing {names}", file=sys.stderr, flush=True)
        try:
            recorder.run(math.inf if seconds is None else time.monotonic() + seconds)
        finally:
            packets = counted(recorder.written, "packet")
            print(f"{packets} {verb}ed, {recorder.lost} lost", file=sys.stderr)
