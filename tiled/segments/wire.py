"""The wire format of tiled.segments, version 1. A change needs a new VERSION.

Each is a call of tiled.rpc. Numbers are little-endian, with their size in bytes in brackets. Rights
are 1 to read and 2 to write. *Ranges* are a count (4), then an offset (8) and a length (8) for
each.

| type | request | response |
|---|---|---|
| 248 LIST | version (4) | for each: id (4), rights (2), needs a key (2), size (8) |
| 249 CONNECT | version (4), id (4), rights (4), proof (16) | ticket (20), rights (4), size (8) |
| 250 DISCONNECT | ticket | |
| 251 LOCATE | ticket, offset (8), length (8) | boot id (16), device (8), inode (8), offset (8), rights (4), the shared memory's name |
| 251, for RDMA | ticket, a queue pair's address as in rpc (32) | rights (4), its own (32), and for each part with memory: start (8), end (8), address (8), key (4), writable (4) |
| 252 SIGNAL | ticket, a number above the last signal's (8), payload | |
| 253 CHECK | ticket, ranges, one right (4) | |
| 253, an atomic | ticket, one range of 8 bytes, 4 to add or 5 to swap (4), operand (8), expected word (8) | the word as it was (8) |
| 254 GET | ticket, ranges | their bytes |
| 255 PUT | ticket, ranges, their bytes | |

The proof is the first 16 bytes of HMAC-SHA-256, under the segment's key, of `tiled.segments`, the
id (4) and the rights (1). A ticket is the connection's number (4) and 16 random bytes, and is good
only in the session that got it. A descriptor is `tiled-segment://HOST:PORT/ID/RIGHTS/PROOF`, with
the proof in hex.

A refusal is a FAILED with one of these statuses. Only 29 has a text.

| | | | |
|---|---|---|---|
| 16 malformed | 17 other version | 18 no such segment | 19 denied |
| 20 not connected | 21 out of range | 22 unbound | 23 read-only |
| 24 too many connections (4096 in a session) | 25 not shared memory | 26 no signals from there | 27 misaligned |
| 28 no RDMA | 29 RDMA cannot be set up | | |
"""  # noqa: E501

import struct
from typing import Final

from tiled.rpc.wire import FIRST_LIBRARY_STATUS

VERSION: Final = 1

# Request types. A server that exports segments leaves the rest to its program.
LIST, CONNECT, DISCONNECT, LOCATE, SIGNAL, CHECK, GET, PUT = range(248, 256)

# Why a request failed.
(
    MALFORMED,
    OTHER_VERSION,
    NO_SEGMENT,
    DENIED,
    NOT_CONNECTED,
    OUT_OF_RANGE,
    UNBOUND,
    READ_ONLY,
    TOO_MANY,
    NOT_SHARED,
    NO_SIGNALS,
    MISALIGNED,
    NO_RDMA,
    RDMA_FAILED,
) = range(FIRST_LIBRARY_STATUS, FIRST_LIBRARY_STATUS + 14)

READ, WRITE = 1, 2
FETCH_ADD, COMPARE_SWAP = 4, 5  # in a CHECK, in place of a right
RIGHTS: Final = ("", "r", "w", "rw")  # by their bits
KEY_BYTES: Final = 16  # the shortest key
PROOF_BYTES: Final = 16
MAX_ID: Final = (1 << 32) - 1
MAX_SIZE: Final = 1 << 62
MAX_SIGNAL: Final = 256

LIST_REQUEST: Final = struct.Struct("<I")  # version
LISTED: Final = struct.Struct("<IHHQ")  # id, rights, whether it needs a key, size
CONNECT_REQUEST: Final = struct.Struct("<III16s")  # version, id, the proof's rights, proof
TICKET: Final = struct.Struct("<Iqq")  # the connection's number, and a secret
CONNECTED: Final = struct.Struct("<20sIQ")  # ticket, rights, size
ACCESS: Final = struct.Struct("<20sI")  # ticket, and the count of the ranges that follow
RANGE: Final = struct.Struct("<QQ")  # offset, length
CHECK_FOR: Final = struct.Struct("<I")  # after CHECK's ranges: READ or WRITE
SIGNAL_REQUEST: Final = struct.Struct("<20sQ")  # ticket, sequence number; the payload follows
LOCATE_REQUEST: Final = struct.Struct("<20sQQ")  # ticket, offset, length
LOCATED: Final = struct.Struct("<16sQQQI")  # boot, device, inode, offset, rights; the name follows
ATOMIC: Final = struct.Struct("<IQQ")  # after CHECK's one range: its kind, operand, expected word
PAIR_REQUEST: Final = struct.Struct("<20s32s")  # a LOCATE for RDMA: ticket, queue pair's address
PAIRED: Final = struct.Struct(
    "<I32s"
)  # rights, queue pair's address; a KEYED for each part follows
KEYED: Final = struct.Struct("<QQQII")  # start, end, address, key, whether it is writable
