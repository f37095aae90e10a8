"""Writes pcapng's blocks other than packets, as draft-ietf-opsawg-pcapng has them."""

import struct
import time
from collections.abc import Iterable
from typing import Final

from tiled.captures import layout as c
from tiled.version import __version__

_SHB_USERAPPL: Final = 4
_ISB_IFRECV, _ISB_IFDROP, _ISB_OSDROP = 4, 5, 7
_NANOSECONDS: Final = b"\x09"


def _block(kind: int, body: bytes, options: dict[int, bytes]) -> bytes:
    for code, value in (*options.items(), (0, b"")):
        body += struct.pack("<HH", code, len(value)) + value + bytes(-len(value) % 4)
    length = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", kind) + length + body + length


def start(names: Iterable[str]) -> bytes:
    """A section, with an Ethernet interface for each name."""
    program = {_SHB_USERAPPL: f"tiled {__version__}".encode()}
    section = _block(c.SECTION, struct.pack("<IHHq", c.BYTE_ORDER, 1, 0, -1), program)
    link = struct.pack("<HHI", c.ETHERNET, 0, 0)
    return section + b"".join(
        _block(c.INTERFACE, link, {c.IF_NAME: name.encode(), c.IF_TSRESOL: _NANOSECONDS})
        for name in names
    )


def statistics(interface: int, written: int, ring_full: int, overwritten: int) -> bytes:
    total = written + ring_full + overwritten
    counts = {_ISB_IFRECV: total, _ISB_IFDROP: ring_full, _ISB_OSDROP: overwritten}
    options = {code: struct.pack("<Q", count) for code, count in counts.items()}
    when = divmod(time.time_ns(), 1 << 32)
    return _block(c.STATISTICS, struct.pack("<III", interface, *when), options)
