"""Writes pcapng's blocks other than packets, as draft-ietf-opsawg-pcapng has them."""

import struct
import time
from collections.abc import Iterable
from typing import Final

from tiled.captures import layout as c
from tiled.version import __version__

_NANOSECONDS: Final = b"\x09"


def _block(kind: int, body: bytes, options: dict[int, bytes]) -> bytes:
    for code, value in (*options.items(), (0, b"")):
        body += struct.pack("<HH", code, len(value)) + value + bytes(-len(value) % 4)
    length = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", kind) + length + body + length


def start(names: Iterable[str]) -> bytes:
    """A section, with an Ethernet interface for each name."""
    program = {c.SHB_USERAPPL: f"tiled {__version__}".encode()}
    section = _block(c.SECTION, struct.pack("<IHHq", c.BYTE_ORDER, 1, 0, -1), program)
    link = struct.pack("<HHI", c.ETHERNET, 0, 0)
    return section + b"".join(
        _block(c.INTERFACE, link, {c.IF_NAME: name.encode(), c.IF_TSRESOL: _NANOSECONDS})
        for name in names
    )


def statistics(interface: int, began: int, written: int, ring_full: int, overwritten: int) -> bytes:
    """The counts are since `began`, which is in nanoseconds since the epoch."""
    total = written + ring_full + overwritten
    counts = {c.ISB_IFRECV: total, c.ISB_IFDROP: ring_full, c.ISB_OSDROP: overwritten}
    options = {c.ISB_STARTTIME: struct.pack("<II", *divmod(began, 1 << 32))}
    options |= {code: struct.pack("<Q", count) for code, count in counts.items()}
    when = divmod(time.time_ns(), 1 << 32)
    return _block(c.STATISTICS, struct.pack("<III", interface, *when), options)


def whole_blocks(data: memoryview) -> tuple[int, int]:
    """How many bytes of our own blocks are whole in what may be cut short, and how many packets."""
    end = packets = 0
    while end + 8 <= len(data):
        kind, length = struct.unpack_from("<II", data, end)
        if end + length > len(data):
            break
        end, packets = end + length, packets + (kind == c.PACKET)
    return end, packets
