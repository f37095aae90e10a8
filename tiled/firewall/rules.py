"""A ruleset in one form, whether nft, iptables-nft or iptables-legacy wrote it.

A rule is a sequence of steps: tests of a packet's fields, and actions. A field's value is the
number that its bytes spell in big-endian order, which is how nftables compares them.
"""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Final, Literal, NamedTuple, Protocol, cast

from tiled.firewall import ranges
from tiled.firewall.ranges import Ranges

MAX_RULES: Final = 100_000
JOINED_FROM: Final = 64  # rules in a row that differ only in an address

Hook = Literal["ingress", "prerouting", "input", "output", "postrouting", "egress"]
Kind = Literal[
    "accept",
    "drop",
    "reject",
    "return",
    "jump",
    "goto",
    "notrack",
    "note",  # has an effect that only the kernel can have, and the packet goes on
    "limit",  # the same, but the rest of the rule may not apply
    "dnat",
    "snat",
    "opaque",  # anything may become of the packet
]

# Fields. One that has no value in a walk's facts is unknown, and is followed both ways.
UNKNOWN: Final = "unknown"
SOURCE, DESTINATION, SOURCE_PORT, DESTINATION_PORT = "saddr", "daddr", "sport", "dport"
FRAGMENT, MARK, PACKET_TYPE = "frag-off", "mark", "pkttype"
CT_STATE, CT_STATUS, CT_DIRECTION, CT_OTHER = "ct state", "ct status", "ct direction", "ct"
CT_FIELDS: Final = frozenset((CT_STATE, CT_STATUS, CT_DIRECTION, CT_OTHER))
NAME_BYTES: Final = 16  # of "iifname" and "oifname". There are also "iif", "iiftype" and so on.
ESTABLISHED, RELATED, NEW, UNTRACKED = 2, 4, 8, 64  # bits of CT_STATE


class Fib(NamedTuple):
    """The field that a route look-up gives."""

    result: Literal["type", "oif", "exists"]
    address: str  # SOURCE or DESTINATION
    on_link: bool  # only the packet's own interface counts


class Constant(NamedTuple):
    """A field of a set's key that is the same for all `Packets`."""

    value: int


Field = str | Fib | Constant


class Unreadable(Exception):
    """The rules cannot be known. The message says why, as a clause."""


def native(value: int, size: int = 4) -> int:
    """A number that the kernel keeps in the host's byte order, as a field's value."""
    return int.from_bytes(value.to_bytes(size, sys.byteorder))


class Test(NamedTuple):
    field: Field
    values: Ranges
    mask: int = -1  # applied to the field first


class Load(NamedTuple):
    """`size` bytes of a field that is `bits` wide: `field >> shift & mask`."""

    field: Field
    size: int
    bits: int
    shift: int
    mask: int

    @classmethod
    def whole(cls, field: Field, size: int) -> "Load":
        return cls(field, size, 8 * size, 0, (1 << 8 * size) - 1)

    def test(self, values: Ranges) -> Test:
        """That what is loaded is among these values."""
        mask = self.mask << self.shift
        spare = (1 << self.bits) - 1 - mask
        if not spare:
            return Test(self.field, values)
        shifted = [min(each << self.shift, ranges.TOP) for each in values]
        if spare & spare + 1:
            return Test(self.field, shifted, mask)
        # The mask is a prefix, so the field's own values form ranges too.
        rounded = [each + spare & ~spare for each in shifted]
        return Test(self.field, ranges.merged(p for p in ranges.pairs(rounded) if p[0] < p[1]))


class Action(NamedTuple):
    kind: Kind
    detail: str = ""  # the chain to go to; else what the rule does, as in "logs them"


class Lookup(NamedTuple):
    key: tuple[Load, ...]
    set_name: str
    inverted: bool = False
    gives_verdict: bool = False


Step = Test | Lookup | Action

MAYBE: Final = Test(UNKNOWN, ranges.EVERYTHING)
NEVER: Final = Test(UNKNOWN, [])
ACCEPT, DROP = Action("accept", "accepts them"), Action("drop", "drops them")
REJECT, RETURN = Action("reject", "rejects them"), Action("return")
CONTINUE: Final = Action("return", "continue")  # in a map of verdicts: as if there were none
NOTRACK, LOG = Action("notrack"), Action("note", "logs them")
LIMIT: Final = Action("limit", "counts them against a limit")
DNAT, SNAT = Action("dnat", "translates their destination"), Action("snat", "translates them")
CHANGE: Final = Action("opaque", "marks or changes them")


def not_understood(what: str) -> Action:
    return Action("opaque", f"has {what}, which tiled does not model")


class Packets(NamedTuple):
    """What rules are decoded for. A rule for other packets is left out."""

    size: int  # of an address
    protocol: int


class Rule(NamedTuple):
    steps: tuple[Step, ...]
    position: int  # in its chain, from 1
    handle: int = 0


def steps_until_never(steps: Iterable[Step]) -> tuple[Step, ...]:
    """Those that can be reached, or none if no action can."""
    found, end = [], 0
    for step in steps:
        if step is NEVER:
            break
        found.append(step)
        if type(step) is not Test:
            end = len(found)
    return tuple(found[:end])


def _without_address(rule: Rule) -> object:
    """Equal for rules that accept, or that drop, and differ in one address alone."""
    steps, found = rule.steps, -1
    for at, step in enumerate(steps[:-1]):
        if type(step) is not Test:
            return rule
        if found < 0 and step.field in (SOURCE, DESTINATION) and step.mask < 0:
            found = at
    if found < 0 or steps[-1] not in (ACCEPT, DROP):
        return rule
    return found, steps[found][0], steps[:found], steps[found + 1 :]


def _with_lists_joined(listed: list[Rule]) -> Iterator[Rule]:
    """A long list of addresses, with a rule for each, becomes its first rule with them all."""
    for key, group in itertools.groupby(listed, _without_address):
        first, *others = alike = list(group)
        if len(others) < JOINED_FROM:
            yield from alike
            continue
        at, steps = cast("tuple[int, ...]", key)[0], first.steps
        tests = cast("list[Test]", [each.steps[at] for each in alike])
        joined = tests[0]._replace(values=ranges.union(each.values for each in tests))
        yield first._replace(steps=(*steps[:at], joined, *steps[at + 1 :]))


class Elements(Protocol):
    """A set or a map."""

    @property
    def is_known(self) -> bool:
        """False if packets add to it, or it is too large to read."""

    @property
    def has_limits(self) -> bool: ...

    @property
    def key_size(self) -> int: ...

    def by_verdict(self) -> Mapping[Action | None, Ranges]:
        """For a key of one field. The verdict is None unless the set is a map of verdicts."""

    def rows(self, sizes: tuple[int, ...]) -> list[tuple[Action | None, tuple[Ranges, ...]]]:
        """For a key of several fields. A row with no fields is the catch-all element."""


@dataclass(eq=False)
class Table:
    family: str  # as nft names it
    name: str
    is_legacy: bool = False
    chains: dict[str, "Chain"] = field(default_factory=dict)
    sets: dict[str, Elements] = field(default_factory=dict)


@dataclass(eq=False)
class Chain:
    table: Table
    name: str
    decode: Callable[[Packets], list[Rule]]  # called only if a packet can reach it
    hook: Hook | None = None
    priority: int = 0
    policy: Action = ACCEPT
    is_nat: bool = False
    devices: tuple[str, ...] = ()  # for ingress and egress. A name that ends in * is a prefix.
    _decoded: dict[Packets, list[Rule]] = field(default_factory=dict)

    def rules_for(self, packets: Packets) -> list[Rule]:
        if packets not in self._decoded:
            self._decoded[packets] = list(_with_lists_joined(self.decode(packets)))
        return self._decoded[packets]


@dataclass(frozen=True)
class Ruleset:
    hooked: tuple[Chain, ...] = ()  # those with a rule, or that drop
    is_stateful: bool = False  # some rule may ask conntrack
    has_helpers: bool = False  # so a flow may be `related`
    asks_routes: bool = False

    @classmethod
    def of(cls, tables: Iterable[Table], mentions: Callable[[bytes], bool]) -> "Ruleset":
        """`mentions` says whether a word may be the name of any rule's match or statement."""
        hooked = tuple(chain for table in tables for chain in table.chains.values() if chain.hook)
        return cls(
            hooked,
            any(each.is_nat for each in hooked)
            or any(map(mentions, (b"ct", b"conntrack", b"state"))),
            any(map(mentions, (b"objref", b"CT"))),
            any(map(mentions, (b"fib", b"rpfilter"))),
        )

    def __or__(self, other: "Ruleset") -> "Ruleset":
        return Ruleset(
            self.hooked + other.hooked,
            self.is_stateful or other.is_stateful,
            self.has_helpers or other.has_helpers,
            self.asks_routes or other.asks_routes,
        )
