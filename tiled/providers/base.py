"""What the loop and the daemon ask of a provider.

A provider `NAME` has three modules. (`socket` has no card, and so only the last.)

`tiled.providers.NAME.probe`, run by the supervisor, must be quick to import and change nothing:

    probe(link: Link, settings: InterfaceConfig) -> Needs    or ResourceError, saying why not
    leaner(link, settings, needs) -> Needs | None    a slower way with smaller pools, if it has one
    upstream(link: Link) -> dict[str, int]    losses that anyone may read, since the card came up

`tiled.providers.NAME.card`, run by the worker before its sandbox closes:

    open_card(link, settings, needs, tiles: list[TileMemory]) -> ContextManager[Card]

Leaving that context stops the card's use of the memory. A failure raises ResourceError. A provider
whose cards have no `tally` also has, for a worker to call before it opens anything:

    abandoned_frames(tx_area, received) -> int    what the queues held when the last worker ended

With `Needs.needs_trial`, `tiled.providers.NAME.trial` has `try_card(link, settings)`.

`tiled.providers.NAME.native.queues` is compiled, and the loop calls its functions. `queues` is
`TileQueues.address`: the provider's own record, whose first field is a `QueueState`.

    receive(queues, frames, limit) -> int    fill in up to `limit` of the `Frame`s, and prefetch
                                             their headers; how many
    refill(queues, frames, count)            follows every receive that found frames. Each
                                             `Frame.chunk` but 0 now names a chunk for the card,
                                             so the card always holds the same number.
    reserve(queues, frames, limit) -> int    set the `start` of up to `limit` of the `Frame`s to
                                             free buffers of `max_frame` bytes; how many
    submit(queues, frames, count)            queue the first `count` of those, at least one, now
                                             with `length` and `flags`. The rest stay free.
    flush(queues)                            hand over what was submitted
    complete(queues) -> int                  take back sent buffers, and set `QueueState.unsent`;
                                             0 if none is still out. Called after each flush, and
                                             until it returns 0.
    arm(queues) -> bool                      ask for a wake-up on `wait_fds`; False if a frame
                                             came meanwhile
    disarm(queues)                           follows every arm: consume the wake-up, if any
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Final, Literal, Protocol

from msgspec import Struct

from tiled.errors import ResourceError
from tiled.shm.mapping import Mapping

TALLY_STRIDE: Final = 64


class CardFault(ResourceError):
    """The card stopped working. The worker ends, and the supervisor starts another."""


class Link(Struct, frozen=True):
    """An interface. A change of index, MTU, MAC or members replaces the worker."""

    name: str
    index: int
    mtu: int
    mac: bytes
    members: tuple[int, ...] = ()  # the indexes of a bond's members


class Advice(Struct, frozen=True):
    """Some traffic takes a slower way than the user would think."""

    text: str  # which, and why; and the cure, unless that is a command
    cure: str | None = None  # a command for root's shell, while tiled is stopped

    def __str__(self) -> str:
        return self.text + (f" Run `{self.cure}` while tiled is stopped." if self.cure else "")


class Outcome(Struct, frozen=True):
    """Of one check of a self-test."""

    check: str
    result: Literal["ok", "FAILED", "skipped"]
    detail: str


class Needs(Struct, frozen=True):
    """What a provider needs of each tile's memory, and of the worker."""

    stride: int  # bytes from one chunk to the next: a multiple of 64
    max_frame: int  # the longest frame on the fast path, in either direction
    rx_chunks: int
    tx_chunks: int  # for the provider alone
    queue_chunks: int = 0  # the first of those, which its receive queues use
    keeps_pool_private: bool = False  # the card writes the host's other traffic there too
    kernel_memory: tuple[int, int] = (0, 0)  # bytes in all, and for each chunk beyond those
    private_memory: int = 0  # that each tile's queues pin, beyond its pool
    mode: str | None = None  # the one that the card is likely to have
    advice: tuple[Advice, ...] = ()  # as far as it can be known without opening the card
    pins_memory: bool = True  # the pool counts against the locked-memory limit
    is_lean: bool = False  # these came from `leaner`
    needs_trial: bool = False  # `auto` takes it only once the card has passed a check
    takes_any_pool: bool = False  # it can serve a changed link from the pools of an earlier probe
    setup_capabilities: tuple[str, ...] = ()  # "net_raw" and the like, for `open_card`
    steering_capabilities: tuple[str, ...] = ()  # what the methods of `Card` need afterwards
    system_calls: tuple[str, ...] = ()  # made after set-up, beyond those of any Python process
    events: tuple[str, ...] = ()  # names of the provider's own counters, for metrics


@dataclass(frozen=True)
class TileMemory:
    """A tile's pool: page aligned, a whole number of pages, and mapped shared.

    Every chunk starts at `pool + 4096 + n * stride`. Any of them may come back in `refill`.
    """

    pool: int
    size: int
    rx_chunks: Sequence[int]  # the addresses of the chunks to give to the card at first
    tx_area: int  # `Needs.tx_chunks` chunks in a row, for the provider alone
    events: int  # the address of one int64 counter for each of `Needs.events`, in shared memory
    received: int = 0  # frames that the tile has had from its earlier workers' queues


@dataclass(frozen=True)
class TileQueues:
    address: int  # passed to the compiled functions
    wait_fds: Sequence[int]  # one of them turns readable after `arm`, when a frame comes
    max_frame: int | None = None  # in place of `Needs.max_frame`, which an earlier probe gave


class Rule(Struct, frozen=True, order=True):
    """UDP datagrams that belong to the tiles. No two rules of a `Steering` overlap."""

    address: bytes  # the destination, 4 or 16 bytes: ours, or a group that we joined
    first_port: int
    last_port: int
    mac: bytes  # the destination MAC
    vlan: int = -1  # the 802.1Q id; -1 for untagged frames
    source: bytes = b""  # only from this sender, for a source-specific group
    # For UDP in IP in GRE in IPv4. `address`, the ports and `source` are then the inner ones.
    tunnel_local: bytes = b""
    tunnel_remote: bytes = b""
    tunnel_key: int = -1  # -1 for a tunnel without a key
    own_mac: bytes = b""  # for a group: what this host sends from there, unless that is the card's


class Steering(Struct, frozen=True):
    rules: tuple[Rule, ...] = ()
    active_members: tuple[int, ...] = ()  # the members of a bond that carry traffic now


class SendRingPins(Protocol):
    def pin(self, consumer: str, memory: Mapping) -> int:
        """The key for SEND_LENT frames; 0 if its payloads must be copied."""

    def unpin(self, consumer: str) -> None:
        """Once no tile serves it. Its memory stays until the card has finished with it."""


class Card(Protocol):
    """An opened interface. Only the worker's control thread calls its methods."""

    @property
    def mode(self) -> str:
        """One short word for `status`, such as "zero-copy"."""

    @property
    def offloads(self) -> Sequence[str]:
        """What the card or its driver does for the tiles, such as "send checksums"."""

    @property
    def advice(self) -> Sequence[Advice]:
        """It may change with `steer`."""

    @property
    def tiles(self) -> Sequence[TileQueues]: ...

    @property
    def event_fds(self) -> Sequence[int]:
        """When one turns readable, the worker calls `check`."""

    @property
    def tally(self) -> tuple[int, int] | None:
        """A descriptor and a size to map. Its words, TALLY_STRIDE apart, add up to the frames that
        were steered to the tiles, so the supervisor can count what a dead worker never read."""

    @property
    def pins(self) -> SendRingPins | None:
        """None if the card cannot read a send ring."""

    def steer(self, steering: Steering) -> None:
        """Make these the rules. Those that stay must lose no packet meanwhile."""

    def check(self) -> None:
        """Called each second too. Handle events, keep clocks current, or raise CardFault."""

    def upstream(self) -> dict[str, int]:
        """Losses before the tiles that only this process can read, since it opened the card."""

    def chunks_held(self, tile: int) -> list[int]:
        """The receive chunks that the card has, as its queues name them. The tile is paused."""

    def explain(self, tile: int) -> str:
        """Why that tile's `QueueState.fault` is set."""
