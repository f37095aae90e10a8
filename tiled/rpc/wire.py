"""The wire format's numbers. docs/rpc.md describes it, and a change needs a new VERSION."""

import struct
from typing import Final, NamedTuple

VERSION: Final = 1

HEADER: Final = 16
CONTROL: Final = 24  # a header and a step word
CONTROL_WITH_WORD: Final = 32
GREETING: Final = 40  # HELLO and WELCOME
PAIR_ADDRESS: Final = 32  # follows each of them if the session has RDMA
SMALLEST_PACKET: Final = 128
MAX_MESSAGE: Final = (1 << 24) - 1
REQUEST_TYPES: Final = 256

SMALL_REQUEST, LARGE_REQUEST, SMALL_RESPONSE, LARGE_RESPONSE = range(4)
TYPE_SHIFT: Final = 62
INDEX_MASK: Final = (1 << TYPE_SHIFT) - 1

# An index is a multiple of the session's stride, plus the number of its slot. The stride is the
# smallest power of two that is below neither the window nor LEAST_STRIDE.
LEAST_STRIDE: Final = 1024
MAX_WINDOW: Final = 16384
MAX_RDMA_WINDOW: Final = 1024  # each call may have a read in the session's queue pair
INDEX_REACH: Final = 1 << 22  # an index that is more strides ahead than this is a guess
PULL_WIDTH: Final = 64  # pieces that one PULL can name
ATTEMPT_MASK: Final = (1 << 24) - 1  # PING and PULL carry an attempt, and their answers repeat it

# The features in a handshake. Every session has PACKING, and the two sides agree on RDMA.
PACKING, RDMA = 1, 2

# What a packet of a large type does.
HELLO, CHALLENGE, WELCOME, REFUSED, PING, PONG, RESET, CLOSE = range(1, 9)
OFFER, PULL, PIECE, DONE, FAILED = range(9, 14)

# Why a call failed: the detail of FAILED. Libraries number their own from FIRST_LIBRARY_STATUS.
OK, RAISED, NO_HANDLER, NOT_PINNED = range(4)
FIRST_LIBRARY_STATUS: Final = 16
LAST_STATUS: Final = 127

# Why a session was refused or ended: the value of REFUSED and RESET.
OTHER_VERSION, SERVER_FULL, FORGOTTEN, SERVER_CLOSED, NO_RDMA, READ_FAILED = range(1, 7)

_CONTROL: Final = struct.Struct("<QQQ")
# The cookie, window, packet size and features; or the first index, the two, and the lease in ms.
TERMS: Final = struct.Struct("<QHHI")


class Control(NamedTuple):
    """The start of a handshake packet."""

    session: int
    nonce: int
    step: int
    detail: int
    value: int

    @classmethod
    def parse(cls, packet: bytes) -> "Control":
        low, high, word = _CONTROL.unpack_from(packet)
        return cls(low >> 32, high & INDEX_MASK, word & 0xFF, word >> 8 & 0xFFFFFF, word >> 32)

    def to_client(self, features: int) -> bytes:
        word = self.step | self.detail << 8 | self.value << 32
        low = features | self.session << 32
        return _CONTROL.pack(low, self.nonce | LARGE_RESPONSE << TYPE_SHIFT, word)
