"""The body of a large message in a session with RDMA: its receiver reads it from the sender."""

from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import routine
from tiled.jit.layout import address_of
from tiled.rdma import verbs
from tiled.rdma.verbs import IbvMr, IbvSendWr, IbvSge, IbvWc
from tiled.rpc.layout import NEVER, PULLING, Engine, Link, Reader, Slot
from tiled.rpc.native import links
from tiled.rpc.native.packets import Arrival
from tiled.rpc.native.regions import pin, place_in_page, range_of

INT: Final = 0xFFFFFFFF  # of a result that is a C int


_request = raw.stack(IbvSendWr.SIZE)
_piece = raw.stack(IbvSge.SIZE)
_refused = raw.stack(8)
_completion = raw.stack(IbvWc.SIZE)


@routine
def start_read(engine: Engine, link: Link, slot: Slot, offer: Arrival, target: int) -> bool:
    """False if the target cannot be pinned."""
    if not pin(link, slot, target, offer.length, verbs.ACCESS_LOCAL_WRITE):
        return False
    slot.state, slot.size, slot.due = PULLING, offer.length, NEVER
    reader, request, piece = Reader.at(link.reader), IbvSendWr.at(_request()), IbvSge.at(_piece())
    piece.addr, piece.length = range_of(link, slot) + place_in_page(target), offer.length
    piece.lkey = IbvMr.at(slot.region).lkey
    raw.fill(address_of(request), 0, IbvSendWr.SIZE)
    request.wr_id, request.sg_list, request.num_sge = slot.index, address_of(piece), 1
    request.opcode, request.send_flags = verbs.WR_RDMA_READ, verbs.SEND_SIGNALED
    request.remote_addr, request.rkey = range_of(link, slot) + offer.detail, offer.value
    if raw.call_pointer(reader.post_send, reader.pair, address_of(request), _refused()) & INT:
        reader.is_broken = 1
    reader.reads += 1
    engine.reads += 1
    links.wake_at(engine, link, engine.now)
    return True


@routine
def next_read(engine: Engine, link: Link) -> int:
    """The address of a slot whose message has come whole, or 0. It may find the pair broken."""
    reader, completion = Reader.at(link.reader), IbvWc.at(_completion())
    while reader.reads and not reader.is_broken:
        count = (
            raw.call_pointer(reader.poll_cq, reader.completions, 1, address_of(completion)) & INT
        )
        if not count:
            break
        reader.reads -= 1
        engine.reads -= 1
        number = links.slot_number(link, completion.wr_id)
        slot = Slot.at(link.slots, number)
        if count != 1 or completion.status:
            reader.is_broken = 1
        elif number < link.capacity and slot.index == completion.wr_id and slot.state == PULLING:
            engine.counters.rdma_reads += 1
            return address_of(slot)
    return 0


@routine
def forget_reads(engine: Engine, link: Link) -> None:
    """When the session ends."""
    if link.reader:
        reader = Reader.at(link.reader)
        engine.reads -= reader.reads
        reader.reads = reader.is_broken = 0
