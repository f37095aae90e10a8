"""tiled recv"""

import math
import sys

import tiled
from tiled.cli.options import Count, Flag, Format, RunDir, Seconds
from tiled.client.channel import RECONNECT
from tiled.words import counted


def _joined(payloads: list[bytes], format: Format) -> bytes:
    if format == "hex":
        payloads = [payload.hex().encode() for payload in payloads]
    return (b"" if format == "raw" else b"\n").join([*payloads, b""])


def main(
    channel: str,
    /,
    *,
    count: Count = None,
    timeout: Seconds = None,
    format: Format = "raw",
    name: str | None = None,
    shard: int | None = None,
    observe: Flag = False,
    reconnect: Seconds = RECONNECT,
    run_dir: RunDir = None,
) -> None:
    """Write a channel's payloads to standard output.

    Parameters
    ----------
    count
        Stop after this many.
    timeout
        Stop after this many seconds with no packet. That is a failure if --count is not reached.
    format
        raw: the bytes alone. lines: a newline after each. hex: a line of digits for each.
    name
        Resume where this name stopped.
    shard
        Which shard of a sharded channel.
    observe
        Watch without ever holding the channel back.
    reconnect
        Seconds to wait for a daemon that has gone. inf is for ever.
    """
    left = math.inf if count is None else count
    with tiled.attach(
        channel, run_dir=run_dir, name=name, shard=shard, observe=observe, reconnect=reconnect
    ) as source:
        try:
            while left and len(batch := source.recv_batch(int(min(left, 1024)), timeout)):
                sys.stdout.buffer.write(_joined(batch.payloads(), format))
                sys.stdout.buffer.flush()
                left -= len(batch)
        finally:
            if source.lost:
                packets = counted(source.lost, "packet was", "packets were")
                print(f"tiled: {packets} lost", file=sys.stderr)
    if count and left:
        raise tiled.Timeout(f"only {count - left} of {count} came, then none for {timeout:g} s.")
