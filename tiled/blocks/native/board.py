"""The consumer's side of a board: where a placed packet's data is, and who may write a row.

The tiles count the pieces that they put in each row, and the assembly those that it has dealt with.
A row is the assembly's once it is closed and the two counts agree.
"""

from tiled.abi import formats as f
from tiled.abi.layout import PLACED
from tiled.abi.placing import Hole
from tiled.abi.session import Packet
from tiled.blocks import layout as b
from tiled.blocks.layout import Assembly, Board, Placement
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline


@export
def find_placed(assembly: Assembly, packets: int, count: int, origin: int) -> None:
    """Point the batch's placements at the data that is on the board."""
    for index in range(count):
        packet, into = Packet.at(packets, index), assembly.placements[index]
        if not packet.flags & PLACED:
            continue
        if not assembly.board:  # a tile stood still for seconds, in the middle of this packet
            into.verdict = b.CONFLICT
            continue
        geometry = Board.at(assembly.board).geometry
        payload = origin + packet.offset
        start = payload + raw.load16(payload - f.UDP + f.UDP_LENGTH)
        hole = Hole.at(start)
        buffer, within = divmod(hole.offset - geometry.buffers_at, geometry.stride)
        into.on_board = buffer * geometry.packets + within // geometry.payload + 1
        if start <= into.data and into.data + into.length <= start + hole.length:
            into.data += assembly.board + hole.offset - start
        elif into.verdict == b.PLACED:  # the tile took it for a piece of another heap
            into.verdict = b.CONFLICT


@inline
def note_taken(assembly: Assembly, packet: Placement) -> None:
    at = assembly.taken + 8 * (packet.on_board - 1)
    raw.store64(at, raw.load64(at) + b.PIECE)


@inline
def close_row(assembly: Assembly, number: int, in_hand: bool) -> bool:
    """Whether it is ours now. `in_hand` says that the packet at hand is one of its pieces."""
    at = assembly.board + Board.SIZE + 8 * number
    word = raw.load64_once(at)
    while not word & b.CLOSED:
        was = raw.compare_and_swap(at, word, word | b.CLOSED)
        word = word | b.CLOSED if was == word else was
    return word & b.PIECES == raw.load64(assembly.taken + 8 * number) + in_hand * b.PIECE


@export
def close_buffer(assembly: Assembly, buffer: int) -> bool:
    """Whether all of its rows are ours now."""
    are_ours = True
    for number in range(buffer * assembly.packets, (buffer + 1) * assembly.packets):
        are_ours &= close_row(assembly, number, False)
    return are_ours


@export
def offer_buffer(assembly: Assembly, buffer: int, index: int) -> None:
    """One whose rows are all ours, for the block with that index."""
    raw.fence_release()  # a tile that claims a row writes it after all that we read there
    for number in range(buffer * assembly.packets, (buffer + 1) * assembly.packets):
        raw.store64(assembly.taken + 8 * number, 0)
        raw.store64_once(assembly.board + Board.SIZE + 8 * number, 0)
    offers = Board.at(assembly.board).offers
    offers[index & (b.OFFERS - 1)].release((index + 1) << b.OFFER_SHIFT | buffer)


@export
def publish_description(board: Board) -> None:
    board.is_described.release(1)
