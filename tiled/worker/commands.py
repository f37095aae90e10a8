"""What a supervisor tells a worker, and what it hears back.

Orders describe state, so a new worker is brought up to date by being sent all that still hold.
Where descriptors are "for each tile", that is each of this worker's.
"""

from tiled.abi.protocol import Message, Refused
from tiled.config import ChannelConfig, InterfaceConfig
from tiled.providers.base import Advice, Link, Needs, Steering
from tiled.providers.socket.ports import Place

TAP = -1  # in place of a shard: the lane that takes copies of sent frames


class Prepare(Message):
    """Descriptors: a pool and counters for each tile."""

    settings: InterfaceConfig
    needs: Needs
    chunks: list[int]  # in each pool


class SetTables(Message):
    """Descriptor: the route tables."""


class Steer(Message):
    steering: Steering


class AddLane(Message):
    """Descriptors: a ring for each tile."""

    lane: int
    channel: int
    shard: int


class DropLane(Message):
    lane: int


class SetChannel(Message):
    """Descriptors: sockets, which the lists name by position; then a pacer if it has a rate."""

    channel: int
    config: ChannelConfig
    interface: int  # 0 for any
    rx_sockets: list[list[tuple[int, Place, bool]]]  # for each tile; the flag: it takes broadcasts
    tx_sockets: list[list[tuple[int, int, int]]]  # for each tile: port, IPv4 and IPv6 socket or -1


class DropChannel(Message):
    channel: int


class SetRetired(Message):
    """Descriptors: the tile's swapping rings that have no channel, yet are still mapped by a
    reader. Their chunks must not be used for anything else."""

    tile: int


class SetConsumer(Message):
    """Descriptors: its status; then, unless it has yet to come back, its control and doorbells."""

    consumer: str
    channel: int
    lane: int | None  # None if it only sends
    first_tile: int  # where this worker's tiles start among the status's


class DropConsumer(Message):
    consumer: str


class Start(Message):
    """Open the card and run. With no link, or no way to open it, serve by the kernel path."""

    link: Link | None
    must_open: bool  # fail instead
    sandbox: bool


class Sync(Message):
    """Answered with `Synced` once all earlier orders are in force."""

    audit: bool = False


class Stop(Message):
    pass


class Hello(Message):
    """The worker has done its imports and loaded its loop."""


class Started(Message):
    mode: str | None  # None: it has only the kernel path
    trouble: str | None  # and why, if it tried for more
    offloads: list[str]


class Synced(Message):
    chunks: list[dict[str, int]]  # after an audit, for each tile, by owner


class Advised(Message):
    advice: list[Advice]  # all that holds now


class Upstream(Message):
    losses: dict[str, int]


Command = (
    Prepare
    | SetTables
    | Steer
    | AddLane
    | DropLane
    | SetChannel
    | DropChannel
    | SetRetired
    | SetConsumer
    | DropConsumer
    | Start
    | Sync
    | Stop
)
Reply = Hello | Started | Synced | Advised | Upstream | Refused
