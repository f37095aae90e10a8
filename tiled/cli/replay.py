"""tiled replay"""

import math
import sys
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

import tiled
from tiled.captures.replay import Replayer
from tiled.cli.options import RunDir
from tiled.cli.send import finish, split_address
from tiled.words import counted


def _speed(written: str) -> float:
    with suppress(ValueError):
        if (speed := math.inf if written == "max" else float(written)) >= 1e-6:
            return speed
    raise tiled.ConfigError(f"--speed must be a number above 0, or max, not {written!r}.")


def main(
    file: Path,
    channel: str,
    address: str | None = None,
    /,
    *,
    speed: str = "1.0",
    loop: Annotated[int, Parameter(validator=validators.Number(gt=0))] = 1,
    port: Annotated[list[str] | None, Parameter(negative=())] = None,
    run_dir: RunDir = None,
) -> None:
    """Send a capture's UDP payloads from a channel.

    Parameters
    ----------
    address
        HOST:PORT for them all. Without it, each goes to the destination that it had.
    speed
        Times the capture's own pace, or max.
    loop
        How many times.
    port
        Only those that went to this port or range. It may be given more than once.
    """
    pace, to = _speed(speed), split_address(address) if address else None
    with tiled.attach(channel, run_dir=run_dir, send_only=True) as sink:
        sink.send_batch([], to or [])  # checks the address before the file is read
        replayer = Replayer(sink, to, pace)
        try:
            for _ in range(loop):
                with tiled.open_pcap(file, ports=port) as capture:
                    replayer.play(capture)
        finally:
            skipped = f", {replayer.skipped} had no destination" * bool(replayer.skipped)
            print(f"{counted(replayer.sent, 'packet')} sent{skipped}", file=sys.stderr)
        finish(sink, to[0] if to else "ADDRESS")
