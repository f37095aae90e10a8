"""An address in the form that a user's compiled code takes."""

import struct
from typing import Final, NamedTuple

from tiled.client.address import Address, received_address
from tiled.client.channel import Channel, port_of
from tiled.client.socket_methods import Place

_PEER: Final = struct.Struct("=qqqqHHI")


class Peer(NamedTuple):
    """Where compiled code sends to, and from. An address is its 16 bytes, read as two words."""

    high: int
    low: int
    local_high: int
    local_low: int
    port: int
    local_port: int
    scope: int

    @property
    def address(self) -> Address:
        """As Python code has it."""
        return received_address(_PEER.pack(*self) + bytes(8))


def peer(channel: Channel, address: Place, source: Place | str | None = None) -> Peer:
    """Check an address as `channel.sendto` would, and prepare it for compiled code."""
    return Peer(*_PEER.unpack(port_of(channel).current_headers().get(address, source)))
