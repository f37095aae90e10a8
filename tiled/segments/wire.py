"""The requests of tiled.segments. docs/segments.md describes them; a change needs a new VERSION."""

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
