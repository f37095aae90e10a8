"""tiled capture"""

import bisect
import math
import signal
import sys
import time
from collections.abc import Iterator
from contextlib import nullcontext
from operator import attrgetter
from typing import Annotated, BinaryIO, Final, NamedTuple

import numpy as np
from cyclopts import Parameter

from tiled.abi import formats as f
from tiled.abi.layout import IPV6, KERNEL_PATH, SENT
from tiled.abi.protocol import Attach
from tiled.cli.options import Count, RunDir, Seconds
from tiled.client import pcapng
from tiled.client.batch import PACKET, Batch
from tiled.client.channel import Channel, port_of
from tiled.client.connection import Connection
from tiled.errors import ConfigError

BATCH: Final = 8192
PAUSE_SECONDS: Final = 0.05
RECONNECT_SECONDS: Final = 30.0
_WHEN: Final = attrgetter("timestamp")


class Frame(NamedTuple):
    timestamp: int
    content: bytearray
    was_sent: bool
    lost_before: int


def _set_checksum(frame: bytearray, field: int, start: int, end: int, extra: int = 0) -> None:
    """A ones' complement sum of 16-bit words is the remainder of one long number."""
    frame[field : field + 2] = bytes(2)
    total = extra + (int.from_bytes(frame[start:end]) << 8 * ((end - start) % 2))
    frame[field : field + 2] = (0xFFFF - total % 0xFFFF).to_bytes(2)


def _finish(frame: bytearray, ip: int, udp: int, six: bool) -> None:
    """Set the checksums that were left to the card, or that the kernel did not show us."""
    addresses = frame[ip + (f.IPV6_SOURCE if six else f.IPV4_SOURCE) : udp]
    pseudo_header = int.from_bytes(addresses) + f.PROTOCOL_UDP + len(frame) - udp
    _set_checksum(frame, udp + f.UDP_CHECKSUM, udp, len(frame), pseudo_header)
    if not six:
        _set_checksum(frame, ip + f.IPV4_CHECKSUM, ip, udp)
        if frame[ip + f.IPV4_CHECKSUM : ip + f.IPV4_CHECKSUM + 2] == b"\xff\xff":
            frame[ip + f.IPV4_CHECKSUM : ip + f.IPV4_CHECKSUM + 2] = bytes(2)  # UDP's rule only


def _frames_of(batch: Batch, lost: int) -> Iterator[Frame]:
    pool, fields = batch.pool.data, ["offset", "length", "frame_back", "ip_back", "flags"]
    rows = np.frombuffer(batch._packets, PACKET)[[*fields, "timestamp"]].tolist()
    for offset, length, frame_back, ip_back, flags, timestamp in rows:
        frame = bytearray(pool[offset - frame_back : offset + length])
        if flags & (SENT | KERNEL_PATH) or not any(frame[: f.ETHERNET_TYPE]):  # or a local one
            _finish(frame, frame_back - ip_back, frame_back - f.UDP, bool(flags & IPV6))
        yield Frame(timestamp, frame, bool(flags & SENT), lost)
        lost = 0


class Capture:
    def __init__(self, channel: Channel, file: BinaryIO, count: float) -> None:
        self.channel, self.file, self.count = channel, file, count
        self.written, self.is_stopping = 0, False
        self._held: list[Frame] = []
        self._lost = 0

    def _write(self, how_many: int) -> None:
        frames = self._held[: int(min(how_many, self.count - self.written))]
        del self._held[:how_many]
        for timestamp, content, was_sent, lost_before in frames:
            self.file.write(pcapng.packet(content, timestamp, was_sent, lost_before))
        self.file.flush()
        self.written += len(frames)

    def _round(self, timeout: float) -> int:
        """The rings are read in turn, so a frame waits one round for those that came before it."""
        batch, held = self.channel.recv_batch(BATCH, timeout), self._held
        settled = held[-1].timestamp if held else -1
        if len(batch):
            before, self._lost = self._lost, self.channel.lost
            held.extend(_frames_of(batch, self._lost - before))
            held.sort(key=_WHEN)
        self._write(bisect.bisect(held, settled, key=_WHEN))
        return len(batch)

    def run(self, deadline: float) -> None:
        try:
            while self.written < self.count and time.monotonic() < deadline:
                if self.is_stopping:
                    self._round(0)  # what came before the signal
                    break
                self._round(PAUSE_SECONDS)
        finally:
            self._write(len(self._held))
            overwritten = port_of(self.channel).session.overwritten
            ring_full = self.channel.lost - overwritten
            self.file.write(pcapng.statistics(self.written, ring_full, overwritten))
            self.file.flush()


def main(
    channel: str,
    /,
    *,
    write: Annotated[str, Parameter(["--write", "-w"], allow_leading_hyphen=True)],
    count: Count = None,
    seconds: Seconds = None,
    run_dir: RunDir = None,
) -> None:
    """Record what a channel receives and sends, as pcapng. It never holds the channel back.

    Parameters
    ----------
    write
        The file, or - for standard output.
    count
        Stop after this many packets.
    seconds
        Stop after this long.
    """
    if write == "-" and sys.stdout.isatty():
        raise ConfigError("pcapng is not for a terminal. Add `| tshark -r -`, or give -w FILE.")
    with (
        Channel(Connection(run_dir, Attach(channel, "capture"), 0, RECONNECT_SECONDS)) as source,
        nullcontext(sys.stdout.buffer) if write == "-" else open(write, "wb") as file,
    ):
        capture = Capture(source, file, math.inf if count is None else count)

        def stop_once(number: int, _: object) -> None:
            """The first lets it finish the file. A second ends even a write that is stuck."""
            capture.is_stopping = True
            signal.signal(number, signal.SIG_DFL)

        for number in signal.SIGINT, signal.SIGTERM:
            signal.signal(number, stop_once)
        file.write(pcapng.start(channel))
        file.flush()
        print(f"capturing {channel!r}", file=sys.stderr, flush=True)
        capture.run(math.inf if seconds is None else time.monotonic() + seconds)
        print(f"{capture.written} packets captured, {source.lost} lost", file=sys.stderr)
