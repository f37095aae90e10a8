"""The formats of `tiled.feed`: how a packet is numbered, and how it holds messages."""

from dataclasses import dataclass
from typing import Final, Literal

from tiled.errors import ConfigError
from tiled.formats.fields import LONGEST, Order, Span, check_order, end_of, whole_number


@dataclass(frozen=True, kw_only=True)
class Sequenced:
    """A header with a sequence number, and then messages. Each field is `(offset, bytes)`."""

    sequence: Span
    header: int
    order: Order = "big"
    session: Span | None = None
    count: Span | None = None  # of the packet's messages; without it they go on to its end
    length: Span | None = None  # from a message's start; without it a packet is one message
    length_includes_itself: bool = False
    numbers: Literal["messages", "packets"] = "packets"
    end_count: int | None = None  # a count that marks the session's end, and has no messages
    first: int | None = None  # where a sender starts; None if anywhere
    reorder: int = 100  # numbers, by which one line may be out of order

    def __post_init__(self) -> None:
        check_order(self.order)
        ends = end_of("count", self.count), end_of("session", self.session, 16)
        whole_number("header", self.header, max(end_of("sequence", self.sequence), *ends), LONGEST)
        end_of("length", self.length)
        whole_number("reorder", self.reorder, 1, (1 << min(8 * self.sequence[1], 63) - 1) - 1)
        for name in "first", "end_count":
            whole_number(name, getattr(self, name) or 0, 0)
        if self.numbers not in ("messages", "packets"):
            raise ConfigError(f'numbers must be "messages" or "packets", not {self.numbers!r}.')
        if self.numbers == "messages" and not self.count:
            raise ConfigError('numbers="messages" needs count, to tell how many a packet takes.')
        if self.count and not self.length:
            raise ConfigError("count needs length, to tell where each message ends.")


class Rtp(Sequenced):
    """Its header has a length of its own, and padding may follow its one message."""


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
RTP: Final = Rtp(sequence=(2, 2), session=(8, 4), header=12)
