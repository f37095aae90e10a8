"""tiled replay"""

import itertools
import math
import os
import signal
import sys
from contextlib import suppress
from typing import Annotated, Literal

from cyclopts import Parameter, validators

import tiled
from tiled.captures.inputs import series_of
from tiled.captures.replay import Replayer
from tiled.cli.options import Flag, RunDir
from tiled.cli.send import finish, split_address
from tiled.words import counted


def _speed(written: str) -> float:
    with suppress(ValueError):
        if (speed := math.inf if written == "max" else float(written)) >= 1e-6:
            return speed
    raise tiled.ConfigError(f"--speed must be a number above 0, or max, not {written!r}.")


def _split(words: tuple[str, ...], keeps_destinations: bool) -> tuple[list[str], str, str | None]:
    """The files, the channel and the address."""
    if unknown := [word for word in words if word.startswith("-") and word != "-"]:
        raise tiled.ConfigError(f"replay has no option {unknown[0]}. See `tiled replay --help`.")
    has_address = len(words) > 2 and ":" in words[-1]
    if has_address and keeps_destinations and not os.path.exists(words[-2]):
        raise tiled.ConfigError("give HOST:PORT or --original-destinations, not both.")
    if keeps_destinations and len(words) > 1:
        return [*words[:-1]], words[-1], None
    if not has_address:
        raise tiled.ConfigError(
            "write it as `tiled replay FILE... CHANNEL HOST:PORT`. To send each packet to where it "
            "once went, which may be in production, give --original-destinations for HOST:PORT."
        )
    return [*words[:-2]], words[-2], words[-1]


def _can_be_read_again(files: list[str]) -> bool:
    return all(isinstance(each, str) and os.path.isfile(each) for each in series_of(files))


def main(
    *words: Annotated[str, Parameter("FILE... CHANNEL HOST:PORT", allow_leading_hyphen=True)],
    original_destinations: Flag = False,
    speed: str = "1.0",
    loop: Annotated[int, Parameter(validator=validators.Number(gte=0))] = 1,
    port: Annotated[list[str] | None, Parameter(negative=())] = None,
    source: Annotated[list[str] | None, Parameter(negative=())] = None,
    interface: str | None = None,
    direction: Literal["in", "out", "both"] = "in",
    run_dir: RunDir = None,
) -> None:
    """Send the UDP payloads of captures from a channel.

    Parameters
    ----------
    words
        The captures, in order, or - for standard input; the channel; and where to send them.
    original_destinations
        In place of HOST:PORT, send each to the destination that it had.
    speed
        Times the capture's own pace, or max.
    loop
        How many times, or 0 for ever.
    port
        Only those that went to this port or range. It may be given more than once.
    source
        Only those from this address or network. It may be given more than once.
    interface
        Only those of this interface, by its name or number in the capture.
    direction
        Those that the capturing host received, sent, or both.
    """
    files, channel, address = _split(words, original_destinations)
    pace, to = _speed(speed), split_address(address) if address else None
    if loop != 1 and not _can_be_read_again(files):
        raise tiled.ConfigError("a pipe can be read only once. Save it to a file for --loop.")
    chosen = int(interface) if interface and interface.isdecimal() else interface
    with tiled.attach(channel, run_dir=run_dir, send_only=True) as sink:
        sink.send_batch([], to or [])  # checks the address before the file is read
        replayer = Replayer(sink, to, pace)
        signal.signal(signal.SIGINT, replayer.interrupt)
        try:
            for _ in range(loop) if loop else itertools.count():
                with tiled.open_pcap(
                    files, ports=port, sources=source, interface=chosen, direction=direction
                ) as capture:
                    replayer.play(capture)
                if not replayer.sent:
                    break
        finally:
            skipped = f", {replayer.skipped} had no destination" * bool(replayer.skipped)
            print(f"{counted(replayer.sent, 'packet')} sent{skipped}", file=sys.stderr)
        finish(sink, to[0] if to else "ADDRESS")
