"""tiled send"""

import os
import sys
from collections.abc import Iterator
from typing import Annotated, Final

from cyclopts import Parameter, validators

import tiled
from tiled.abi.layout import TX_DROPS
from tiled.cli.options import Count, Format, RunDir

READ_BYTES: Final = 1 << 16
LONGEST_LINE: Final = 1 << 18  # above any datagram, in hex too


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.rpartition(":")
    is_bracketed = host.startswith("[") and host.endswith("]")
    if not (host and port.isdecimal()) or (":" in host and not is_bracketed):
        raise tiled.BadAddress(
            f"{address!r} is not HOST:PORT. Write it as 192.0.2.1:9000 or [2001:db8::1]:9000."
        )
    return host[1:-1] if is_bracketed else host, int(port)


def _pieces(size: int | None, end: bytes) -> Iterator[list[bytes]]:
    """Lines that finish with `end`, or runs of `size` bytes, as soon as they have come."""
    rest = b""
    while more := os.read(sys.stdin.fileno(), READ_BYTES):
        data = rest + more
        if size:
            whole = len(data) - len(data) % size
            rest = data[whole:]
            yield [data[start : start + size] for start in range(0, whole, size)]
        else:
            *lines, rest = data.split(b"\n")
            yield [line + end for line in lines]
            if len(rest) > LONGEST_LINE:  # for the sender to refuse, before it fills memory
                break
    if rest:
        yield [rest]


def _decoded(line: bytes, number: int) -> bytes:
    try:
        return bytes.fromhex(line.decode())
    except ValueError:
        raise tiled.ConfigError(f"line {number} is not pairs of hexadecimal digits.") from None


def finish(sink: tiled.Channel, host: str) -> None:
    sink.flush()
    unsent = {why: number for why, number in sink.send_drops.items() if why in TX_DROPS}
    if drops := ", ".join(f"{number} {why}" for why, number in unsent.items()):
        raise tiled.ResourceError(f"not all were sent: {drops}. Try `tiled route {host}`.")


def main(
    channel: str,
    address: str,
    /,
    *,
    count: Count = None,
    format: Format = "raw",
    size: Annotated[int | None, Parameter(validator=validators.Number(gt=0))] = None,
    source: str | None = None,
    run_dir: RunDir = None,
) -> None:
    """Send standard input from a channel, one datagram for each line.

    Parameters
    ----------
    address
        HOST:PORT, or [HOST]:PORT for IPv6.
    count
        Stop after this many.
    format
        raw: a line with its newline. lines: without it. hex: the bytes that it spells.
    size
        Cut raw input into datagrams of this many bytes, and not at newlines.
    source
        HOST:PORT of the channel to send from. 0.0.0.0 or port 0 leave that part as it is.
    """
    if size and format != "raw":
        raise tiled.ConfigError("--size cuts raw input. Give it or --format, not both.")
    to, origin, sent = split_address(address), split_address(source) if source else None, 0
    with tiled.attach(channel, run_dir=run_dir, send_only=True) as sink:
        sink.send_batch([], to, source=origin)  # checks the addresses before any input is read
        for pieces in _pieces(size, b"\n" if format == "raw" else b"") if count != 0 else ():
            for piece in pieces[: None if count is None else count - sent]:
                sent += 1
                payload = _decoded(piece, sent) if format == "hex" else piece
                if len(payload) > sink.max_datagram:
                    raise tiled.PayloadTooLarge(
                        f"datagram {sent} is above the {sink.max_datagram} bytes that {channel!r} "
                        "takes. Cut the input with --size, or raise the channel's max_datagram."
                    )
                sink.sendto(payload, to, source=origin)
            if sent == count:
                break
        finish(sink, to[0])
