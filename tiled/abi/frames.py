"""What the loop and a provider's compiled queues pass to each other. See `tiled.providers.base`."""

from typing import Final

from tiled.jit.layout import I64, U32, Atomic, Layout

MAX_BATCH: Final = 256
CHUNK_SLACK: Final = 128  # the loop may read this far beyond a frame's end, or write beyond a send

# Frame.flags, when receiving. With no CHECKSUM flag, the loop verifies both checksums itself.
HARDWARE_TIME: Final = 1
CHECKSUM_GOOD: Final = 1 << 8  # the card verified the outermost IP and UDP checksums
CHECKSUM_MAY_BE_UNFINISHED: Final = 1 << 9  # the driver may leave only the pseudo-header's sum
FRAME_TOO_LONG: Final = 1 << 10  # it did not fit the chunk; only `chunk` is set
FRAME_ERROR: Final = 1 << 11  # the card reported an error; only `chunk` is set
BORROWED: Final = 1 << 12  # `chunk` is 0: the frame lies in the provider's memory until `refill`

# Frame.flags, when sending.
SEND_CHECKSUM: Final = 1  # the IPv4 and UDP checksum fields are zero, for the card to fill in
SEND_LENT: Final = 2  # the buffer has only the headers. The payload is at `chunk`, in a send ring.
SEND_HEADERS_SHIFT: Final = 8  # with SEND_LENT, the byte from this bit on is their length
HAS_KEY: Final = 1 << 32  # above the card's own key for a send ring, which may be 0
SEND_HASH_SHIFT: Final = 16  # the flow's hash is above this bit, for a bond to pick a member


class Frame(Layout, size=32):
    chunk: I64  # the address of the chunk that it owns; 0 if it owns none, and must be copied
    start: I64  # the address of the Ethernet header
    length: U32
    flags: U32
    timestamp: I64  # nanoseconds since the epoch, with HARDWARE_TIME. With SEND_LENT, the key.


class QueueState(Layout):
    offloads_checksum: I64  # the card honours SEND_CHECKSUM
    fault: Atomic  # not 0: the queues are unusable. The loop stops; `Card.explain` says why.
    unsent: I64  # frames that were flushed, and that the last `complete` still found queued
    submitted: I64  # frames; kept only by a card that has `pins`
    finished: I64  # of those, the first so many, which the card has finished reading
