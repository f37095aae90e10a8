"""tiled record"""

import itertools
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Annotated

from cyclopts import Parameter, validators

import tiled
from tiled.captures.files import CaptureFiles
from tiled.captures.library import library
from tiled.cli.options import Count, RunDir, Seconds
from tiled.cli.recording import Write, record, refuse_a_terminal
from tiled.config import values


def _shards(name: str, run_dir: RunDir) -> Iterator[tiled.Channel]:
    for shard in itertools.count():
        try:
            channel = tiled.attach(name, run_dir=run_dir, shard=shard)
        except tiled.UnknownChannel:
            if not shard:
                raise
            return
        yield channel


def _files(write: str, rotate: str | None, keep: int | None) -> CaptureFiles:
    if keep and not rotate:
        raise tiled.ConfigError("--keep counts the files of --rotate. Give that too.")
    if rotate and write == "-":
        raise tiled.ConfigError("standard output cannot be rotated. Give -w FILE.")
    try:
        size = None if rotate is None else values.size(rotate)
    except values.Invalid as error:
        raise tiled.ConfigError(f"--rotate: {error}") from None
    if size == 0:
        raise tiled.ConfigError('--rotate must be above 0, such as "1 GiB".')
    return CaptureFiles(write, size, keep)


def main(
    channel: str,
    /,
    *more: str,
    write: Write,
    rotate: str | None = None,
    keep: Annotated[int | None, Parameter(validator=validators.Number(gt=0))] = None,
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
        The file, or - for standard output.
    rotate
        Begin a new numbered file before one exceeds this size, such as "1 GiB".
    keep
        Remove all but the last so many of this recording's files.
    count
        Stop after this many packets.
    seconds
        Stop after this long.
    """
    refuse_a_terminal(write)
    files = _files(write, rotate, keep)
    library()  # now, and not while packets wait
    with ExitStack() as stack:
        channels = [
            stack.enter_context(shard)
            for name in dict.fromkeys([channel, *more])
            for shard in _shards(name, run_dir)
        ]
        record("record", channels, files, count, seconds)
