"""What a handler's code, its tiles, the supervisor and its consumers agree on."""

from typing import Final

from msgspec import Struct

from tiled.abi.frames import MAX_BATCH
from tiled.abi.layout import HEADER_ROOM, SEND_OVERRUN, SEND_RING_SIZE, Header, TileStatus
from tiled.jit.layout import CACHE_LINE, I64, U8, Array, Atomic, Layout, array, new_line, round_up

MAX_RECORD_BYTES: Final = 16 << 20  # of a state, and of a table

# What becomes of a packet. The first four are what a handler returns.
OUTCOMES: Final = ("pass", "drop", "reply", "forward", "error", "backlog", "off")
PASSED, DROPPED, REPLIED, FORWARDED, FAILED, NO_ROOM, SWITCHED_OFF = range(len(OUTCOMES))

# Hook.routes. Above these, a route is FIRST_SHARD plus the shard that the handler chose.
USUAL_SHARD, NO_RING, FIRST_SHARD = range(3)


class HandlerHeader(Layout, size=128):
    """The start of a handler's segment. `Shape` says what follows."""

    header: Header
    generation: Atomic  # changes when consumers must ask for the state and the table again


class HandlerTile(Layout):
    """One tile's counts, and the send ring of its answers. Both outlive the tile."""

    counts: Array[int] = array(I64, len(OUTCOMES))
    send_head: Atomic
    status: TileStatus = new_line()
    ring: Array[int] = array(U8, SEND_RING_SIZE + SEND_OVERRUN)


class Shape(Struct, frozen=True):
    """A handler's segment: its header, a `HandlerTile` and a state for each tile, and the last
    copy of the table. A type is NumPy's description of it as text, and empty for none."""

    state_type: str
    state_bytes: int
    table_type: str
    table_bytes: int
    tiles: int = 1

    @property
    def state_stride(self) -> int:
        return round_up(self.state_bytes, CACHE_LINE)

    def tile_at(self, index: int) -> int:
        return HandlerHeader.SIZE + index * HandlerTile.SIZE

    def state_at(self, index: int) -> int:
        return self.tile_at(self.tiles) + index * self.state_stride

    @property
    def saved_table_at(self) -> int:
        return self.state_at(self.tiles)

    @property
    def size(self) -> int:
        return self.saved_table_at + self.table_bytes


class Hook(Layout):
    """One channel's handler on one tile, in private memory. Its code is called as

        handle(hook, frames, count, shape, interface, now)

    for a run of frames, and returns how many it has seen. It stops after one that is to be passed
    with another length, whose payload it leaves at RESIZED in `scratch`.
    """

    code: I64  # 0 while it is switched off
    number: I64
    shared: I64  # its HandlerTile
    state: I64
    table: I64
    sender: I64
    max_datagram: I64  # this and the next are set for each call
    shards: I64
    taken: I64  # what the last call did: the packets that are for no ring
    failed: I64  # those of them that are lost, for each of two reasons
    unsent: I64
    is_routed: I64  # any route is not USUAL_SHARD
    resized: I64  # the last packet's new length; else -1
    routes: Array[int] = array(U8, MAX_BATCH)
    scratch: Array[int] = array(U8, HEADER_ROOM + (1 << 16) + 256, new_line=True)


RESIZED: Final = HEADER_ROOM
