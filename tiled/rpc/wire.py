"""The wire format of tiled.rpc, version 1. A change needs a new VERSION.

Every number is little-endian. Each UDP payload starts with 16 bytes, read as one 128-bit number.

| bits | field |
|---|---|
| 0-7 | request type |
| 8-31 | message length |
| 32-63 | destination session: the receiver's number for it |
| 64-125 | request index |
| 126-127 | packet type: 0 small request, 1 large request, 2 small response, 3 large response |

Clients send types 0 and 1, and servers 2 and 3. A message that fits in the session's packet size
with this header is *small* and follows it, as in this request of type 0x7f:

```
7f 030000 0d0c0b0a 007c665544332211 616263
```

A packet of a large type is a control message. Eight bytes follow its header: `step` (1), `detail`
(3) and `value` (4). Fields that the table does not name are 0.

| step | from | index | detail | value | then |
|---|---|---|---|---|---|
| 1 HELLO | client | nonce | version | client's session | cookie (8), window (2), packet size (2), features (4) |
| 2 CHALLENGE | server | nonce | version | | cookie (8) |
| 3 WELCOME | server | nonce | version | server's session | first index (8), window (2), packet size (2), session time-out in ms (4) |
| 4 REFUSED | server | nonce | version | 1 other version, 2 full, 5 no RDMA | |
| 5 PING | client | floor | attempt | client's session | |
| 6 PONG | server | the PING's | the PING's | | |
| 7 RESET | server | the PING's, or the floor | | 3 unknown session, 4 closed, 6 a read failed | |
| 8 CLOSE | client | its last | | | |
| 9 OFFER | sender of a message | the call's | | | |
| 10 PULL | its receiver | the call's | attempt | first piece | a bit for each of 64 pieces from there (8) |
| 11 PIECE | its sender | the call's | the PULL's | piece | its bytes |
| 12 DONE | client | the call's | | | |
| 13 FAILED | server | the call's | 1 raised, 2 no handler, 3 not pinned, 16 to 127 a library's | | UTF-8 text, cut to fit one packet |

OFFER, PULL and PIECE have the call's request type and the message's length in their header. FAILED
has the request type and the text's length.

**Handshake.** HELLO goes to session 0, first with a cookie of zeros. The server keeps nothing, and
answers with a cookie: a keyed hash of the addresses, the nonce, the client's session and the time.
A HELLO with that cookie makes the session, on the smaller of each side's window and packet size (at
least 128). The first 24 bytes of HELLO and REFUSED will be the same in every version. Outside a
session, only HELLO and PING are answered, and never with more bytes than they had.

**Features.** HELLO names them: 1 is packing, which every session must have, and 2 asks for RDMA.
CHALLENGE and WELCOME have those that the server grants in their request type.

- With packing, a datagram may hold several small messages of one session and type, each with its
  header and no padding. If their lengths do not add up to the datagram's, none is taken.
- With RDMA, the HELLO that has the cookie and the WELCOME each end with the address of a reliable
  queue pair: GID (16), number (4), first PSN (4), LID (2), MTU code (1), reads at once (1), flags
  (1), zeros (3). An OFFER's value is then a key, and its detail the message's address under that
  key. If both ends set flag 1, the address also has the low 32 bits of the call's index, from bit
  31 up, so that a late read cannot reach a later call's memory. There is no PULL or PIECE.

**Indices.** A session's *stride* is 1024, or for a larger window the smallest power of two that
holds it. The first index is random, and a multiple of the stride. Each call takes the next multiple
plus the number of a free slot, which is below the window. The server keeps each slot's last index
and response. A higher index is a new call, the same one gets that response again, and a lower one
is stale. So is one that is more than 2**22 strides above the highest so far.

**Large messages.** The sender offers, and the receiver pulls. A piece has the packet size less 24
bytes, rounded down to a multiple of 8; the last has the rest. The receiver never has more pieces
outstanding than its credits, or than make 2 MiB. Sessions that pull at once share them, and a time-
out halves a session's part, down to 16; each piece that comes gives one back. DONE says that the
client has a large response, or has given the call up.

**Loss.** The client repeats its request or offer, and a receiver its pull for what is missing: at
once if the last piece that it awaits has come, and else after the time-out. The time-out is the
smoothed round trip plus four deviations, that margin being at least 5 ms. After four repeats, which
chance loss seldom outlasts, it doubles with each, up to 1 s or an eighth of `peer_timeout`, and
stays so until the round trip is measured again. A repeated PING or PULL has a new *attempt*, any
number that its sender chooses, so its answer is such a measurement. While the server says nothing
at all, only 8 calls are repeated at a time. A server repeats the offer of a response that nobody
pulls.

**Liveness.** A client sends PING when a call is overdue, four times in each session time-out, and
when it has been idle for 0.1 s. Its floor says that it wants nothing more of any call up to that
index, so the server can free the slots. A server that does not know the session answers RESET.
"""  # noqa: E501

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
