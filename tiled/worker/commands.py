"""What a supervisor tells a worker, and what it hears back.

Commands describe state, so a new worker is brought up to date by being sent all that still hold.
Where descriptors are "for each tile", that is each of this worker's.
"""

from typing import Annotated

from msgspec import Meta, field

from tiled.abi.handlers import Shape
from tiled.abi.protocol import Message, ProgramSocket, Refused
from tiled.config import ChannelConfig, InterfaceConfig
from tiled.providers.base import Advice, Link, Needs, Steering
from tiled.providers.socket.ports import Place
from tiled.worker.pool import Pool

TAP = -1  # in place of a shard: the lane that takes copies of sent frames
SOCKETS = -2  # likewise: the lane of one socket of a program under `tiled exec`
OWN_SOCKETS = "(sockets)"  # in place of a channel, for such sockets on ports of their own


class Prepare(Message):
    """Descriptors: a pool and counters for each tile."""

    settings: InterfaceConfig
    needs: Needs
    pools: list[Pool]


class SetTables(Message):
    """Descriptor: the route tables."""


class SetArena(Message):
    """Descriptor: the arena in which the code of handlers appears."""


class SetHandler(Message):
    """Descriptors: its segment and its table. It comes before the channel's `SetChannel`."""

    channel: str
    memory: str  # the same for as long as the segment is
    shape: Shape
    first_tile: int  # where this worker's tiles start among the segment's
    entry: int  # in the arena; 0 if it is switched off
    number: int  # for `Counters.in_handler`


class DropHandler(Message):
    channel: str


class Steer(Message):
    steering: Steering


class SetVerdicts(Message):
    """One of the firewall's two tables, as `tiled.abi.peers` lays them out; empty for none."""

    is_inbound: bool
    table: bytes


class AddLane(Message):
    """Descriptors: a ring for each tile."""

    lane: str
    channel: str
    shard: int


class DropLane(Message):
    lane: str


class SetChannel(Message):
    """Descriptors: the new sockets; then a pacer if it has a rate. Sockets go by number."""

    channel: str
    config: ChannelConfig
    interface: int  # to send by; 0 for any
    rx_sockets: list[list[tuple[int, Place, bool]]]  # for each tile; the flag: it takes broadcasts
    tx_sockets: list[list[tuple[int, int, int]]]  # for each tile: port, IPv4 and IPv6 socket or -1
    new_sockets: list[int]
    interfaces: list[int] = field(default_factory=list)  # to take unicast from; none for any
    groups: list[tuple[Place, int]] = field(default_factory=list)  # and where each is counted
    replaces: list[Place] | None = None  # if given, only the groups and their sockets count


class CloseSockets(Message):
    numbers: list[int]


class DropChannel(Message):
    channel: str


class SetRetired(Message):
    """Descriptors: the tile's swapping rings that have no channel, yet are still mapped by a
    reader. Their chunks must not be used for anything else."""

    tile: int


class SetConsumer(Message):
    """Descriptors: its status; then, unless it has yet to come back, its control and doorbells."""

    consumer: str
    channel: str
    lane: str | None  # None if it only sends
    first_tile: int  # where this worker's tiles start among the status's


class SetBoard(Message):
    """Descriptor: the board on which the tiles place the data of a consumer's packets."""

    consumer: str
    entry: int  # in the arena; 0 for a pause


class DropBoard(Message):
    consumer: str


class SetSocket(Message):
    """Which datagrams a lane of the shard SOCKETS gets, until it is dropped."""

    lane: str
    socket: ProgramSocket
    max_datagram: int


class DropConsumer(Message):
    consumer: str
    ends_lane: bool = False  # it may read on, so its rings must overwrite nothing
    keeps_unsent: bool = False  # it will move those datagrams to its next send rings


class NoteLoss(Message):
    """Packets were lost before the tiles, and nobody knows whose."""


class SetLineRate(Message):
    bits: int  # a second; 0 where no wire sets it


class Open(Message):
    """Open the card. With no link, or no way to open it, serve by the kernel path."""

    link: Link | None
    must_open: bool  # fail instead


class Start(Message):
    """Run the tiles. Until now the supervisor may write what is theirs to write."""

    sandbox: bool


class Sync(Message):
    """Answered with `Synced` once all earlier commands are in force."""

    audit: bool = False


class Stop(Message):
    pass


class Hello(Message):
    """The worker has done its imports and loaded its loop."""


class Opened(Message):
    mode: str | None  # None: it has only the kernel path
    trouble: str | None  # and why, if it tried for more
    offloads: list[str]


class Synced(Message):
    chunks: list[dict[str, int]]  # after an audit, for each tile, by owner


class Advised(Message):
    advice: list[Advice]  # all that holds now


class Redirecting(Message):
    """Datagrams from these ports wait, since NAT may send them elsewhere."""

    ports: list[Annotated[int, Meta(ge=0, le=0xFFFF)]]


class Tally(Message):
    """Descriptor: `Card.tally`."""

    size: int


class Upstream(Message):
    losses: dict[str, int]


Command = (
    Prepare
    | SetTables
    | SetArena
    | SetHandler
    | DropHandler
    | Steer
    | SetVerdicts
    | AddLane
    | DropLane
    | SetChannel
    | DropChannel
    | CloseSockets
    | SetRetired
    | SetConsumer
    | SetBoard
    | DropBoard
    | SetSocket
    | DropConsumer
    | NoteLoss
    | SetLineRate
    | Open
    | Start
    | Sync
    | Stop
)
Reply = Hello | Opened | Synced | Advised | Redirecting | Tally | Upstream | Refused
