"""The formats of `tiled.feed`: how a packet is numbered, and how it holds messages."""

from dataclasses import dataclass
from typing import Final, Literal

from tiled.errors import ConfigError
from tiled.formats.fields import LONGEST, Order, Span, bits_of, check_order, end_of, whole_number

MOST_KINDS: Final = 8  # in `heartbeats` and `retransmissions` together
HEARTBEAT_NUMBERS: Final = ("next", "last", "own")


@dataclass(frozen=True, kw_only=True)
class Sequenced:
    """A header with a sequence number, and then messages.

    Each field is `(offset, bytes)` or `Bits`.
    """

    sequence: Span
    header: int
    order: Order = "big"
    session: Span | None = None
    stream: Span | None = None  # tells apart streams that share a line, each with its own numbers
    count: Span | None = None  # of the packet's messages; without it they go on to its end
    length: Span | None = None  # from a message's start; without it a packet is one message
    length_includes_itself: bool = False
    numbers: Literal["messages", "packets"] = "packets"
    end_count: int | None = None  # a count that marks the session's end, and has no messages
    first: int | None = None  # where a sender starts; None if anywhere
    reorder: int = 100  # numbers, by which one line may be out of order
    kind: Span | None = None  # the packet's type
    heartbeats: tuple[int, ...] = ()  # the kinds that have no messages
    retransmissions: tuple[int, ...] = ()  # the kinds that only fill gaps
    heartbeat_number: Literal["next", "last", "own"] = "next"
    unnumbered: int | None = None  # a number that stands for none
    clock: Span | None = None  # the sender's, which tells the laps of a short counter apart

    def __post_init__(self) -> None:
        check_order(self.order)
        ends = [end_of(name, getattr(self, name)) for name in ("stream", "count", "kind", "clock")]
        ends += end_of("sequence", self.sequence), end_of("session", self.session, 16)
        whole_number("header", self.header, max(ends), LONGEST)
        end_of("length", self.length)
        whole_number("reorder", self.reorder, 1, (1 << min(bits_of(self.sequence), 61) - 1) - 1)
        for name in "first", "end_count":
            whole_number(name, getattr(self, name) or 0, 0)
        whole_number("unnumbered", self.unnumbered or 0, 0, (1 << bits_of(self.sequence)) - 1)
        if self.numbers not in ("messages", "packets"):
            raise ConfigError(f'numbers must be "messages" or "packets", not {self.numbers!r}.')
        if self.numbers == "messages" and not self.count and not isinstance(self, Mach):
            raise ConfigError('numbers="messages" needs count, to tell how many a packet takes.')
        if self.count and not self.length:
            raise ConfigError("count needs length, to tell where each message ends.")
        self._check_heartbeats()

    @property
    def period(self) -> int:
        """The numbers in one lap of the counter. If 0 stands for none, it rolls over to 1."""
        bits = bits_of(self.sequence)
        return (1 << bits) - (self.unnumbered == 0 and bits <= 32)

    def _check_heartbeats(self) -> None:
        if self.heartbeat_number not in HEARTBEAT_NUMBERS:
            raise ConfigError(
                f"heartbeat_number must be one of {HEARTBEAT_NUMBERS}, "
                f"not {self.heartbeat_number!r}."
            )
        kinds = [*self.heartbeats, *self.retransmissions]
        if kinds and not self.kind:
            raise ConfigError("heartbeats and retransmissions are values of kind. Give that field.")
        if len(kinds) > MOST_KINDS or len(set(kinds)) < len(kinds):
            raise ConfigError(
                f"heartbeats and retransmissions take {MOST_KINDS} kinds at most, each only once."
            )
        for each in kinds:
            whole_number("a kind", each, 0, (1 << min(bits_of(self.kind or (0, 1)), 62)) - 1)


class Rtp(Sequenced):
    """RTP's header has a length of its own, and padding may follow its one message."""


class Mach(Sequenced):
    """In MIAX's MACH every message has a whole header, and a datagram bundles several."""


MOLDUDP64: Final = Sequenced(
    session=(0, 10),
    sequence=(10, 8),
    count=(18, 2),
    header=20,
    length=(0, 2),
    numbers="messages",
    end_count=0xFFFF,
    first=1,
    reorder=1000,
)
IEX_TP: Final = Sequenced(
    order="little",
    session=(8, 4),
    count=(14, 2),
    sequence=(24, 8),
    header=40,
    length=(0, 2),
    numbers="messages",
    first=1,
    reorder=1000,
)
MDP3: Final = Sequenced(
    order="little", sequence=(0, 4), header=12, length=(0, 2), length_includes_itself=True, first=1
)
RTP: Final = Rtp(sequence=(2, 2), clock=(4, 4), stream=(8, 4), header=12)
PITCH: Final = Sequenced(
    order="little",
    count=(2, 1),
    stream=(3, 1),
    sequence=(4, 4),
    header=8,
    length=(0, 1),
    length_includes_itself=True,
    numbers="messages",
    first=1,
    unnumbered=0,
    reorder=1000,
)
PILLAR: Final = Sequenced(
    order="little",
    kind=(2, 1),  # the delivery flag
    heartbeats=(1,),
    retransmissions=(13, 15),
    count=(3, 1),
    sequence=(4, 4),
    header=16,
    length=(0, 2),
    length_includes_itself=True,
    numbers="messages",
    first=1,
    reorder=1000,
)
EOBI: Final = Sequenced(
    order="little", sequence=(8, 4), header=32, length=(0, 2), length_includes_itself=True, first=1
)
MEMX: Final = Sequenced(
    kind=(0, 1),
    heartbeats=(0, 1),  # and the end of a session
    heartbeat_number="last",
    session=(2, 8),
    sequence=(10, 8),
    count=(18, 2),
    header=20,
    length=(0, 2),
    numbers="messages",
    first=1,
    reorder=1000,
)
MIAX: Final = Mach(
    order="little",
    sequence=(0, 8),
    session=(11, 1),
    header=12,
    numbers="messages",
    heartbeat_number="last",
    first=1,
    reorder=1000,
)
