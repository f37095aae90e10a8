"""Writes pcapng, as draft-ietf-opsawg-pcapng has it: one section, with one Ethernet interface."""

import struct
import time
from typing import Final

from tiled import __version__

_SECTION, _INTERFACE, _STATISTICS, _PACKET = 0x0A0D0D0A, 1, 5, 6
_BYTE_ORDER: Final = 0x1A2B3C4D
_ETHERNET: Final = 1
_SHB_USERAPPL: Final = 4
_IF_NAME, _IF_TSRESOL = 2, 9
_EPB_FLAGS, _EPB_DROPCOUNT = 2, 4
_ISB_IFRECV, _ISB_IFDROP, _ISB_OSDROP = 4, 5, 7
_INBOUND, _OUTBOUND = 1, 2
_NANOSECONDS: Final = b"\x09"


def _padded(data: bytes | bytearray) -> bytes:
    return bytes(data) + bytes(-len(data) % 4)


def _block(kind: int, body: bytes, options: dict[int, bytes]) -> bytes:
    for code, value in (*options.items(), (0, b"")):
        body += struct.pack("<HH", code, len(value)) + _padded(value)
    length = struct.pack("<I", len(body) + 12)
    return struct.pack("<I", kind) + length + body + length


def _time(nanoseconds: int) -> bytes:
    """After the number of the interface."""
    return struct.pack("<III", 0, nanoseconds >> 32 & 0xFFFFFFFF, nanoseconds & 0xFFFFFFFF)


def start(name: str) -> bytes:
    program = {_SHB_USERAPPL: f"tiled {__version__}".encode()}
    section = _block(_SECTION, struct.pack("<IHHq", _BYTE_ORDER, 1, 0, -1), program)
    options = {_IF_NAME: name.encode(), _IF_TSRESOL: _NANOSECONDS}
    return section + _block(_INTERFACE, struct.pack("<HHI", _ETHERNET, 0, 0), options)


def packet(frame: bytes | bytearray, nanoseconds: int, was_sent: bool, lost_before: int) -> bytes:
    options = {_EPB_FLAGS: struct.pack("<I", _OUTBOUND if was_sent else _INBOUND)}
    if lost_before:
        options[_EPB_DROPCOUNT] = struct.pack("<Q", lost_before)
    lengths = struct.pack("<II", len(frame), len(frame))
    return _block(_PACKET, _time(nanoseconds) + lengths + _padded(frame), options)


def statistics(written: int, ring_full: int, overwritten: int) -> bytes:
    total = written + ring_full + overwritten
    counts = {_ISB_IFRECV: total, _ISB_IFDROP: ring_full, _ISB_OSDROP: overwritten}
    options = {code: struct.pack("<Q", count) for code, count in counts.items()}
    return _block(_STATISTICS, _time(time.time_ns()), options)
