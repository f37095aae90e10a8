"""What a tile runs to put a packet's data on a consumer's board. See `tiled.abi.placing`.

It only guesses at the row. The consumer decides as it always does, and finds the data in place if
the guess was right. The consumer can write all of the board, so a checked copy is used.
"""

from typing import Final

from tiled.abi.placing import PLACER_BYTES, SHORTEST_HOLE, Placer
from tiled.abi.session import Packet
from tiled.blocks import layout as b
from tiled.blocks.layout import Board, Format, Geometry, Placement
from tiled.blocks.native import placing, spead, vita49
from tiled.formats.fields import LONGEST, Field
from tiled.formats.native.fields import unwrapped
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import I64, Layout, address_of, offset_of

UNREAD, SOUND, UNSOUND = range(3)
DESCRIPTION: Final = offset_of(Format, "chains")  # what follows is a reader's own
PACKET_SHAPE: Final = offset_of(Packet, "length")  # and the four fields after it, as one word
LONGEST_SIDE: Final = 1 << 30


class Private(Layout):
    placer: Placer
    state: I64
    geometry: Geometry
    packet: Packet
    placement: Placement
    format: Format


assert Private.SIZE <= PLACER_BYTES


@inline
def _is_sound_field(field: Field) -> bool:
    """It lies in a packet that has `offset` plus `size` bytes."""
    if not (raw.below(field.offset, LONGEST) and raw.below(field.size, 9)):
        return False
    if not (raw.below(field.bits, 65) and raw.below(field.above, 65 - field.bits)):
        return False
    reach = field.above + field.bits if field.is_big else 64 - field.above
    return field.bits == 0 or reach <= 8 * field.size


@inline
def _is_sound_format(shape: Format, kind: int) -> bool:
    if kind == b.COUNTED and not (_is_sound_field(shape.counter) and _is_sound_field(shape.source)):
        return False
    most = b.THREADS if kind == b.VITA49 else LONGEST_SIDE
    is_counted = raw.below(shape.sources - 1, most) and shape.source_step > 0
    return raw.below(kind, b.VITA49 + 1) and raw.below(shape.header, LONGEST) and is_counted


@inline
def _fits(geometry: Geometry, size: int) -> bool:
    for side in geometry.packets, geometry.payload, geometry.sources:
        if not raw.below(side - 1, LONGEST_SIDE):
            return False
    if not (raw.below(geometry.buffers, 1 << b.OFFER_SHIFT) and raw.below(geometry.bits - 1, 64)):
        return False
    claims_end = Board.SIZE + 8 * geometry.buffers * geometry.packets
    return (
        geometry.step > 0
        and geometry.packets * geometry.payload <= geometry.stride <= size
        and claims_end <= geometry.buffers_at <= size - geometry.buffers * geometry.stride
    )


@routine
def _read_description(own: Private) -> None:
    board, shape = Board.at(own.placer.board), own.format
    if own.placer.size < Board.SIZE:
        own.state = UNSOUND
    elif board.is_described.acquire():
        raw.copy(address_of(own.geometry), address_of(board.geometry), Geometry.SIZE)
        raw.copy(address_of(shape), address_of(board.format), DESCRIPTION)
        raw.fence_full()  # so that no check is made of the board in place of the copy
        shape.heap_count = shape.latest_clock = 0
        is_sound = _fits(own.geometry, own.placer.size)
        own.state = SOUND if is_sound and _is_sound_format(shape, own.geometry.kind) else UNSOUND


@inline
def _parse(own: Private) -> None:
    packet, into, kind = address_of(own.packet), address_of(own.placement), own.geometry.kind
    if kind == b.SPEAD:
        spead.place_spead(own.format, packet, 1, 0, into)
    elif kind == b.COUNTED:
        placing.place_counted(own.format, packet, 1, 0, into)
    elif kind == b.VDIF:
        placing.place_vdif(own.format, packet, 1, 0, into)
    else:
        vita49.place_vita49(own.format, packet, 1, 0, into)


@inline
def _offered_row(board: Board, geometry: Geometry, found: Placement) -> tuple[int, int]:
    """A buffer's number, or -1 if the packet's block is not on offer; and the row in it."""
    tick = unwrapped(found.counter, geometry.bits, board.latest.load()) - geometry.first
    if geometry.step != 1:
        tick //= geometry.step
    index, row = divmod(tick * geometry.sources + found.source, geometry.packets)
    offer = board.offers[index & (b.OFFERS - 1)].load()
    buffer = offer - ((index + 1) << b.OFFER_SHIFT)
    return buffer if offer != 0 and raw.below(buffer, geometry.buffers) else -1, row


@export
def place(placer: Placer, payload: int, shape: int, timestamp: int) -> int:
    own, length = Private.at(address_of(placer)), shape & 0xFFFF
    if raw.unlikely(own.state == UNREAD):
        _read_description(own)
    if own.state != SOUND:
        return 0
    own.packet.offset, own.packet.timestamp = payload, timestamp
    raw.store64(address_of(own.packet) + PACKET_SHAPE, shape)
    _parse(own)
    found, geometry = own.placement, own.geometry
    is_within = (
        raw.below(found.data - payload, length) and found.length <= payload + length - found.data
    )
    if found.verdict != b.PLACED or not is_within or found.length < SHORTEST_HOLE:
        return 0
    is_piece, end = found.length != found.size, found.offset + found.length
    if not raw.below(found.offset, geometry.payload) or end > geometry.payload:
        return 0
    buffer, row = _offered_row(Board.at(placer.board), geometry, found)
    if buffer < 0 or (is_piece and found.size != geometry.payload):
        return 0
    at = placer.board + Board.SIZE + 8 * (buffer * geometry.packets + row)
    word = raw.load64_once(at)
    if word & b.CLOSED or word >> b.FILLED_SHIFT > found.offset:
        return 0
    claimed = (end << b.FILLED_SHIFT) + (word & b.PIECES) + b.PIECE
    if raw.compare_and_swap(at, word, claimed) != word:
        return 0
    offset = geometry.buffers_at + buffer * geometry.stride + row * geometry.payload + found.offset
    raw.copy(placer.board + offset, found.data, found.length)
    placer.hole.offset, placer.hole.length = offset, found.length
    return found.data
