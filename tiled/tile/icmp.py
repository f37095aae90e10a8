"""ICMP errors for what we sent, by either path. The kernel queues them on the port's socket."""

import errno
from typing import Final

from tiled.abi import counters as c
from tiled.abi.counters import Counters
from tiled.abi.formats import Words
from tiled.abi.layout import TX_DROPS, TileStatus
from tiled.abi.mmsg import ErrorMessage, ExtendedError
from tiled.abi.tile import LAST_SENDERS, RxSocket, Sender, Tile, TileChannel
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.providers.socket.native.calls import receive_error, sender_of
from tiled.ring.doorbell import ring_doorbell
from tiled.routing.native.hints import note_narrow_path
from tiled.wire.addresses import flow_hash

MOST_AT_ONCE: Final = 1024  # more than a turn can cause: they take the socket's receive buffer
FIRST_ICMP_DROP: Final = len(TX_DROPS)
FROM_ICMP, FROM_ICMP6 = 2, 3  # SO_EE_ORIGIN_*

_message = raw.stack(ErrorMessage.SIZE)


@inline
def _last_sender(tile: Tile, to: Words, ports: int) -> tuple[int, int]:
    """The address of the flow's word, and the bits of that word that tell flows apart."""
    hashed = flow_hash(to[0], to[1], ports)
    return tile.last_senders + 8 * (hashed & (LAST_SENDERS - 1)), hashed >> 16


@inline
def note_sender(tile: Tile, sender: Sender, to: Words, ports: int) -> None:
    """For whichever tile reads an error about this flow. `ports` is ours above the peer's."""
    word, check = _last_sender(tile, to, ports)
    raw.store64_once(word, sender.number << 16 | check)


@inline
def _sender_of_flow(tile: Tile, channel: TileChannel, to: Words, ports: int) -> int:
    """The last one that sent to it, or else the channel's only one; 0 for neither."""
    word, check = _last_sender(tile, to, ports)
    noted, address = raw.load64_once(word), channel.senders
    if noted & 0xFFFF != check:
        return address if address and not Sender.at(address).next_of_channel else 0
    while address and Sender.at(address).number != noted >> 16:
        address = Sender.at(address).next_of_channel
    return address


@routine
def read_errors(tile: Tile, rx_socket: RxSocket) -> None:
    message, binding = ErrorMessage.at(_message()), rx_socket.binding
    for _ in range(MOST_AT_ONCE):
        found = receive_error(message, rx_socket.fd)
        if found < 0:
            return
        error = ExtendedError.at(found)
        if not found or (error.origin != FROM_ICMP and error.origin != FROM_ICMP6):
            continue  # one that the sending call has reported
        to, reason = sender_of(message.name, rx_socket.six != 0), c.ICMP_UNREACHABLE
        if error.errno == errno.ECONNREFUSED:
            reason = c.ICMP_PORT_UNREACHABLE
        elif error.errno == errno.EMSGSIZE:
            reason = c.ICMP_PATH_MTU
            if tile.tables:
                note_narrow_path(tile.tables, to, error.info, tile.now)
        Counters.at(tile.counters).icmp_errors[reason] += 1
        ports = binding.port << 16 | message.name.port
        sender = _sender_of_flow(tile, TileChannel.at(binding.channel), to, ports)
        if sender:
            TileStatus.at(Sender.at(sender).status).send_dropped[FIRST_ICMP_DROP + reason] += 1
            ring_doorbell(Sender.at(sender).doorbell)  # it may be waiting for an answer
