"""All that a library may use of the client: a channel's `Port`, and the types that go with it.

Feeds, blocks, captures, rpc and segments import nothing else of it. Their compiled code uses
`tiled.port.native`.
"""

from tiled.client.address import Address, received_address
from tiled.client.batch import Batch, Short, copy_records, place_of, stale_batch
from tiled.client.board import close_board, open_board
from tiled.client.calls import Builtins
from tiled.client.channel import Channel, lend, port_of
from tiled.client.connection import deadline_after
from tiled.client.handler_memory import HandlerMemory
from tiled.client.offline import OfflinePort, Sent, open_offline
from tiled.client.port import Port
from tiled.client.sending import are_complete, too_large
from tiled.client.socket_methods import Buffer, Place
from tiled.client.uninterrupted import uninterrupted
from tiled.client.waiting import sleep_on

__all__ = [
    "Address",
    "Batch",
    "Buffer",
    "Builtins",
    "Channel",
    "HandlerMemory",
    "OfflinePort",
    "Place",
    "Port",
    "Sent",
    "Short",
    "are_complete",
    "close_board",
    "copy_records",
    "deadline_after",
    "lend",
    "open_board",
    "open_offline",
    "place_of",
    "port_of",
    "received_address",
    "sleep_on",
    "stale_batch",
    "too_large",
    "uninterrupted",
]
