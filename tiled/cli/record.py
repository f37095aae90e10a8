"""tiled record"""

import re
from functools import partial
from typing import Annotated, Final

from cyclopts import Parameter, validators

import tiled
from tiled.captures.files import CaptureFiles, Rotation
from tiled.captures.library import library
from tiled.captures.shards import Shards
from tiled.cli.options import Count, RunDir, Seconds
from tiled.cli.recording import Write, record, refuse_a_terminal
from tiled.config import values

_SECONDS_IN: Final = {
    "s|secs?|seconds?": 1,
    "mins?|minutes?": 60,
    "h|hours?": 3600,
    "d|days?": 86400,
}


def _size(option: str, written: str, alternative: str = "") -> int:
    try:
        size = values.size(written)
    except values.Invalid as error:
        raise tiled.ConfigError(f"{option}: {error}{alternative}") from None
    if not size:
        raise tiled.ConfigError(f'{option} must be above 0, such as "1 GiB".')
    return size


def _seconds(written: str) -> float | None:
    """None if it is not written as a time."""
    for units, seconds in _SECONDS_IN.items():
        if parts := re.fullmatch(
            rf"([0-9]{{1,9}}(?:\.[0-9]+)?)\s*(?:{units})", written.strip().lower()
        ):
            if float(parts[1]) * seconds < 0.1:
                raise tiled.ConfigError('--rotate must be at least 0.1 s, such as "5 min".')
            return float(parts[1]) * seconds
    return None


def _files(write: str, rotate: list[str], keep: int | None) -> CaptureFiles:
    if keep and not rotate:
        raise tiled.ConfigError("--keep counts the files of --rotate. Give that too.")
    if rotate and write == "-":
        raise tiled.ConfigError("standard output cannot be rotated. Give -w FILE.")
    times = [seconds for each in rotate if (seconds := _seconds(each))]
    sizes = [
        _size("--rotate", each, ' A time is like "5 min".') for each in rotate if not _seconds(each)
    ]
    rotation = Rotation(min(sizes, default=None), min(times, default=None), keep)
    return CaptureFiles(write, rotation if rotate else None)


def main(
    channel: str,
    /,
    *more: str,
    write: Write,
    rotate: Annotated[list[str] | None, Parameter(negative=())] = None,
    keep: Annotated[int | None, Parameter(validator=validators.Number(gt=0))] = None,
    buffer: str = "256 MiB",
    count: Count = None,
    seconds: Seconds = None,
    run_dir: RunDir = None,
) -> None:
    """Record what channels receive, as pcapng, from rings of its own.

    Parameters
    ----------
    more
        Further channels, for the same file.
    write
        The file, or - for standard output. A name that ends in .zst is compressed.
    rotate
        Begin a new numbered file at a size or after a time, such as "1 GiB" or "5 min". Give it
        twice for both. SIGHUP begins one too.
    keep
        Remove all but the last so many of this recording's files.
    buffer
        The most memory that may hold packets while the disk is slow.
    count
        Stop after this many packets.
    seconds
        Stop after this long.
    """
    refuse_a_terminal(write)
    files, room = _files(write, rotate or [], keep), _size("--buffer", buffer)
    library()  # now, and not while packets wait
    with Shards(
        [*dict.fromkeys([channel, *more])], partial(tiled.attach, run_dir=run_dir)
    ) as shards:
        record("record", shards.channels, files, count, seconds, shards, room)
