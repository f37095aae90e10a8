"""What a consumer had in a channel that was remade, kept until its process has finished with it.

The process reads those rings to their end, moves its unsent datagrams, and unlocks the old status
block. Whatever is left by then is counted here, since nobody else can.
"""

from collections.abc import Sequence
from dataclasses import dataclass

from tiled.abi import layout
from tiled.abi.layout import Ring, Send, TileControl
from tiled.jit.layout import address_of, round_up
from tiled.shm.mapping import Mapping
from tiled.shm.segment import ShmSegment
from tiled.supervisor.resources.attachments import cursors_in, tile_controls, tile_statuses
from tiled.supervisor.state.access import Credentials


def _count_records(control: TileControl, position: int) -> int:
    """In a send ring, from that position on. The consumer wrote them, so each step is bounded."""
    ring, count = address_of(control) + TileControl.SIZE, 0
    head = min(control.send_head.load(), position + layout.SEND_RING_SIZE)
    while position < head:
        length = Send.at(ring + position % layout.SEND_RING_SIZE).length
        position += round_up(Send.SIZE + max(length, 0), layout.SEND_ALIGN)
        count += 1
    return count


@dataclass(eq=False)
class Remnant:
    id: str  # of the consumer that it was
    user: Credentials
    status: ShmSegment
    control_identity: tuple[int, int]
    rings: Sequence[Mapping]  # of the lane that it held, if it did
    control: Mapping | None = None
    was_read: bool = True  # False for a place whose process never saw it
    is_final: bool = False  # no tile writes its rings or takes its sends any more

    def unread(self) -> int:
        """The packets that these rings were offered, and that no process has read or counted."""
        held, statuses = [Ring.at(each.address) for each in self.rings], tile_statuses(self.status)
        cursors = cursors_in(held, statuses, tile_controls(self.status, self.control))
        total = 0
        for ring, mine, cursor in zip(held, statuses, cursors, strict=False):
            total += ring.head.load() - cursor if cursor >= 0 else 0
            if not self.was_read:
                total += ring.dropped.load() - mine.dropped_before + mine.overwritten
        return total

    def unsent(self) -> int:
        """The datagrams that no tile took, and that its process has not moved."""
        controls, statuses = tile_controls(self.status, self.control), tile_statuses(self.status)
        pairs = zip(controls, statuses, strict=False)
        return sum(_count_records(control, mine.send_taken) for control, mine in pairs)
