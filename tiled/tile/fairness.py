"""Keeps one channel's flood, or one consumer's dead peers, from holding up the others."""

from typing import Final

from tiled.abi.tile import Sender, Tile, TileChannel
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.providers.socket.native.calls import send_buffer_of

# How long a turn on the kernel path may take: with one channel at work, and with several.
LONG_TURN_NS, SHORT_TURN_NS = 250_000, 15_000
CROWDED_NS: Final = 1_000_000_000
NEIGHBOUR_NS: Final = 3_000_000_000  # the kernel holds datagrams this long for a silent neighbour
SKB_OVERHEAD: Final = 1024


@inline
def is_crowded(tile: Tile) -> bool:
    return tile.now < tile.crowded_until


@inline
def note_turn(tile: Tile, channel: int) -> None:
    """With 0 for a turn of the fast path."""
    if channel != tile.last_channel:
        tile.last_channel, tile.crowded_until = channel, tile.now + CROWDED_NS


@inline
def make_hot(tile: Tile, sender: Sender) -> None:
    """Give it turns, until it is parked again."""
    sender.last_active = tile.now
    if not sender.is_hot:
        sender.is_hot, sender.next_hot, tile.hot = 1, tile.hot, address_of(sender)


@inline
def turn_size(tile: Tile, cost_ns: int) -> int:
    """How many messages fit a turn, if each costs what those of the last turn did."""
    return 1 + (SHORT_TURN_NS if is_crowded(tile) else LONG_TURN_NS) // max(cost_ns, 1)


@inline
def congestion_before(tile: Tile, sender: Sender) -> int:
    """The bytes in the socket's send buffer, if that is filling up and others use it too; else 0.

    Datagrams for a neighbour that does not answer stay there for seconds.
    """
    first, outbox = TileChannel.at(sender.channel).senders, tile.outbox
    if not first or not Sender.at(first).next_of_channel:
        return 0
    for index in range(outbox.count):
        sender.unwatched -= 2 * outbox.outgoing[index].bytes + SKB_OVERHEAD
    if sender.unwatched > 0:
        return 0
    queued, size = send_buffer_of(outbox.fd)
    sender.unwatched = (size // 4 - queued) // 4
    return queued if queued > size // 4 else 0


@inline
def must_wait(tile: Tile, sender: Sender, congestion: int) -> bool:
    return congestion > sender.held_level and tile.now < sender.held_until


@routine
def hold_if_it_added(tile: Tile, sender: Sender, congestion: int) -> None:
    """It waits until the buffer is back where it was, or until it has paid for its bytes in time.

    At that price, an eighth of the buffer is all that it can keep filled.
    """
    queued, size = send_buffer_of(tile.outbox.fd)
    if queued > congestion:
        sender.held_level = congestion
        sender.held_until = tile.now + (queued - congestion) * NEIGHBOUR_NS // (size // 8 + 1)
