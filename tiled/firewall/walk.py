"""Runs a chain for all peers at once.

The local end of the packets is given, and their peer's address and port are left open. A test of
those narrows the set of peers. A test of what is unknown is followed both ways, so the outcomes
say what *may* become of each peer's packets, and they can overlap.
"""

from bisect import bisect_right
from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Final, NamedTuple

from tiled.firewall import ranges, rules
from tiled.firewall.ranges import PORTS, Ranges, complement, difference, intersection, union
from tiled.firewall.rules import Action, Chain, Field, Kind, Lookup, Packets, Rule, Test

MAX_DEPTH: Final = 32  # of jumps. nftables allows 16.
MAX_STEPS: Final = 2_000_000  # rules and elements that one `Walker` looks at
MOST_OUTCOMES: Final = 64  # of one chain. Beyond that, those of a kind are joined.
REMEMBERED: Final = 24  # walks of each chain
INDEXED_FROM: Final = 32  # rules
LONG: Final = 1024  # boundaries
GOES_ON: Final = frozenset(("note", "limit", "notrack"))


class Role(Enum):
    PEER_ADDRESS, PEER_PORT, LOCAL_PORT = range(3)


class Partial(NamedTuple):
    """A value of which only some bits are known."""

    value: int
    known: int


class ByPeer(NamedTuple):
    """For each set of peers, the values that a field may have; None for any."""

    classes: tuple[tuple[Ranges, tuple[int, ...] | None], ...]


Value = int | Role | Partial | ByPeer | None


class Cause(NamedTuple):
    effect: str  # as in "drops them"; a whole clause if there is no chain
    chain: Chain | None = None
    rule: Rule | None = None  # None for the chain's policy
    base: Chain | None = None  # the hooked chain that leads there
    cure: str | None = None  # a command, for what is no rule
    is_reverse: bool = False  # it acts on the other direction, and needs conntrack to see this one
    is_outer: bool = False  # it acts on the packets of a tunnel


class Outcome(NamedTuple):
    kind: Kind
    addresses: Ranges
    ports: Ranges  # of the peer
    cause: Cause


class Match(NamedTuple):
    """The peers for which tests may hold, and those for which they must. None is all."""

    may: Ranges | None = None
    must: Ranges | None = None
    ports: Ranges = PORTS

    def __and__(self, other: "Match") -> "Match":
        if self is ALWAYS:
            return other
        may = _both(self.may, other.may)
        is_exact = self.may is self.must and other.may is other.must
        ports = self.ports if other.ports is PORTS else intersection(self.ports, other.ports)
        return Match(may if ports else [], may if is_exact else _both(self.must, other.must), ports)


ALWAYS, PERHAPS, NO = Match(), Match(None, []), Match([], [])


def _both(one: Ranges | None, other: Ranges | None) -> Ranges | None:
    return other if one is None else one if other is None else intersection(one, other)


class TooLarge(Exception):
    pass


@dataclass
class Basis:
    """What a walk's outcomes rest on: the facts that it read, and a span of local ports."""

    facts: dict[Field, Value] = field(default_factory=dict)
    first: int = 0
    end: int = 1 << 16

    def narrow(self, bounds: list[int], port: int) -> int:
        """To the ports between the same two bounds. Returns how many bounds are below them."""
        at = bisect_right(bounds, port)
        if at and bounds[at - 1] > self.first:
            self.first = bounds[at - 1]
        if at < len(bounds) and bounds[at] < self.end:
            self.end = bounds[at]
        return at

    def include(self, other: "Basis") -> None:
        self.facts.update(other.facts)
        self.first, self.end = max(self.first, other.first), min(self.end, other.end)


class Facts(dict[Field, Value]):
    """What is known of some packets. `ask_routes` gives the fields that need a look-up."""

    def __init__(
        self, known: Mapping[Field, Value], port: int, ask_routes: Callable[[rules.Fib], Value]
    ) -> None:
        super().__init__(known)
        self.port, self._ask_routes = port, ask_routes

    def __missing__(self, name: Field) -> Value:
        if isinstance(name, rules.Constant):
            return name.value
        value = self[name] = self._ask_routes(name) if isinstance(name, rules.Fib) else None
        return value


class _PortIndex:
    """Finds the few rules of a long chain that a port need look at."""

    def __init__(self, listed: list[Rule], port_field: str) -> None:
        self._by_port: defaultdict[int, list[Rule]] = defaultdict(list)
        self._others: list[Rule] = []
        for rule in listed:
            found = self._others
            for step in rule.steps:
                if type(step) is not Test:
                    break
                values = step.values
                if step.field == port_field and step.mask < 0 and len(values) == 2:
                    if values[1] - values[0] == 1:
                        found = self._by_port[values[0]]
                    break
            found.append(rule)
        self._bounds = sorted({*self._by_port, *(port + 1 for port in self._by_port)})

    def rules_for(self, port: int, basis: Basis) -> list[Rule]:
        basis.narrow(self._bounds, port)
        if port not in self._by_port:
            return self._others
        return sorted(self._others + self._by_port[port], key=lambda rule: rule.position)


def _joined(outcomes: list[Outcome]) -> list[Outcome]:
    """Fewer outcomes that cover at least the same peers."""
    groups: defaultdict[object, list[Outcome]] = defaultdict(list)
    for each in outcomes:
        groups[each.kind, each.ports is PORTS].append(each)
    return [
        Outcome(
            some[0].kind,
            union(each.addresses for each in some),
            PORTS if some[0].ports is PORTS else union(each.ports for each in some),
            some[0].cause,
        )
        for some in groups.values()
    ]


class Walker:
    """For one kind of packet. It remembers each walk, and reuses it while its basis holds."""

    def __init__(self, packets: Packets) -> None:
        self._packets = packets
        self.everyone: Ranges = [0, 1 << 8 * packets.size]
        self.steps = 0
        self._indexes: dict[tuple[Chain, str], _PortIndex] = {}
        self._walks: defaultdict[Chain, deque[tuple[Basis, list[Outcome]]]] = defaultdict(
            lambda: deque(maxlen=REMEMBERED)
        )
        self._calling: list[Chain] = []
        self._long: list[Ranges] = []

    def run(self, base: Chain, facts: Facts, basis: Basis) -> Iterator[Outcome]:
        """The outcomes of a hooked chain. Raises TooLarge."""
        self._calling.clear()
        for each in self._call(base, facts, basis):
            if each.kind == "return":
                cause = Cause(base.policy.detail, base, None, base)
                yield each._replace(kind=base.policy.kind, cause=cause)
            else:
                yield each._replace(cause=each.cause._replace(base=base))

    def _call(self, chain: Chain, facts: Facts, outer: Basis) -> list[Outcome]:
        for basis, outcomes in self._walks[chain]:
            if basis.first <= facts.port < basis.end and all(
                facts[name] == value for name, value in basis.facts.items()
            ):
                outer.include(basis)
                return outcomes
        if chain in self._calling or len(self._calling) > MAX_DEPTH:
            why = "is in a loop of jumps" if chain in self._calling else "is behind too many jumps"
            return [Outcome("opaque", self.everyone, PORTS, Cause(why, chain))]
        self._calling.append(chain)
        basis = Basis()
        outcomes = self._walk(chain, facts, basis)
        outcomes = [each._replace(addresses=self.shared(each.addresses)) for each in outcomes]
        self._calling.pop()
        self._walks[chain].appendleft((basis, outcomes))
        outer.include(basis)
        return outcomes

    def shared(self, addresses: Ranges) -> Ranges:
        """An equal list that is kept already, if it is long. Raises TooLarge."""
        if len(addresses) < LONG:
            return addresses
        self._spend(len(addresses) // 100)
        if addresses not in self._long:
            self._long.append(addresses)
        return self._long[self._long.index(addresses)]

    def _spend(self, steps: int) -> None:
        self.steps += steps
        if self.steps > MAX_STEPS:
            raise TooLarge

    def _rules_of(self, chain: Chain, facts: Facts, basis: Basis) -> list[Rule]:
        listed = chain.rules_for(self._packets)
        for name in (rules.SOURCE_PORT, rules.DESTINATION_PORT) * (len(listed) >= INDEXED_FROM):
            if facts[name] is Role.LOCAL_PORT:
                if (chain, name) not in self._indexes:
                    self._indexes[chain, name] = _PortIndex(listed, name)
                basis.facts[name] = Role.LOCAL_PORT
                return self._indexes[chain, name].rules_for(facts.port, basis)
        return listed

    def _walk(self, chain: Chain, facts: Facts, basis: Basis) -> list[Outcome]:
        outcomes: list[Outcome] = []
        left, listed = self.everyone[:], self._rules_of(chain, facts, basis)
        self._spend(len(listed))

        def act(action: Action, match: Match, rule: Rule) -> Ranges | None:
            """Returns the peers that surely do not come to the next rule."""
            reached = left[:] if match.may is None else intersection(left, match.may)
            if not reached:
                return []
            if action.kind not in ("jump", "goto"):
                outcomes.append(
                    Outcome(action.kind, reached, match.ports, Cause(action.detail, chain, rule))
                )
                return [] if action.kind in GOES_ON else match.must
            if (callee := chain.table.chains.get(action.detail)) is None:
                return act(rules.not_understood("a jump into the middle of a chain"), match, rule)
            returning, here = [], Match(reached, reached, match.ports)
            for each in self._call(callee, facts, basis):
                if each.kind == "return" and action.kind == "jump":
                    returning.append(each.addresses)
                elif (both := here & Match(each.addresses, each.addresses, each.ports)).may:
                    outcomes.append(Outcome(each.kind, both.may, both.ports, each.cause))
            return difference(reached if match.must is None else match.must, union(returning))

        for rule in listed:
            match, gone = ALWAYS, []
            for step in rule.steps:
                if type(step) is Test:
                    if (tested := self._test(step, facts, basis)) is ALWAYS:
                        continue
                    match &= tested
                elif type(step) is Action:
                    gone.append(act(step, match, rule))
                    if step.kind not in GOES_ON:
                        break
                    if step.kind == "limit":
                        match &= PERHAPS
                else:
                    assert type(step) is Lookup
                    elements = chain.table.sets.get(step.set_name)
                    if elements and elements.has_limits:
                        act(rules.LIMIT, match, rule)
                    going_on = []
                    for verdict, found in self._look_up(step, elements, facts, basis):
                        if verdict and verdict != rules.CONTINUE:
                            gone.append(act(verdict, match & found, rule))
                        else:
                            going_on.append(found)
                    match &= _either(going_on)
                if match.may == []:
                    break
            for each in gone:
                if each is None:
                    left.clear()
                elif each:
                    ranges.remove(left, each)
            if not left:
                break
        if left:
            outcomes.append(Outcome("return", left, PORTS, Cause("", chain)))
        return _joined(outcomes) if len(outcomes) > MOST_OUTCOMES else outcomes

    def _test(self, test: Test, facts: Facts, basis: Basis) -> Match:
        name, values, mask = test
        value = basis.facts[name] = facts[name]
        if type(value) is int:
            return ALWAYS if bisect_right(values, value & mask) & 1 else NO
        if value is Role.LOCAL_PORT:
            if mask < 0:
                return ALWAYS if basis.narrow(values, facts.port) & 1 else NO
            basis.narrow([facts.port, facts.port + 1], facts.port)
            return ALWAYS if ranges.contains(values, facts.port & mask) else NO
        if value is Role.PEER_ADDRESS and mask < 0:
            return Match(values, values)
        if value is Role.PEER_PORT and mask < 0:
            ports = intersection(values, PORTS)
            return ALWAYS if ports == PORTS else Match(None, [], ports) if ports else NO
        if type(value) is Partial and mask >= 0 and not mask & ~value.known:
            return ALWAYS if ranges.contains(values, value.value & mask) else NO
        if type(value) is ByPeer:
            may, must = [], []
            for peers, candidates in value.classes:
                holds = [ranges.contains(values, each & mask) for each in candidates or ()]
                may += [peers] * (candidates is None or any(holds))
                must += [peers] * (candidates is not None and all(holds))
            return Match(union(may), union(must))
        return PERHAPS

    def _look_up(
        self, lookup: Lookup, elements: rules.Elements | None, facts: Facts, basis: Basis
    ) -> Iterable[tuple[Action | None, Match]]:
        """For which peers the look-up succeeds, by the verdict that it gives."""
        key = _key_of(lookup, elements.key_size) if elements else []
        if not elements or not key or not elements.is_known or elements.has_limits:
            if any(each.field in rules.CT_FIELDS for each in lookup.key):
                basis.facts[rules.CT_OTHER] = None
            unknown = rules.not_understood("a map of verdicts that cannot be followed")
            return [(unknown if lookup.gives_verdict else None, PERHAPS)]
        if len(key) == 1:
            return [
                (
                    verdict,
                    self._test(
                        key[0].test(complement(values) if lookup.inverted else values), facts, basis
                    ),
                )
                for verdict, values in (elements.by_verdict() or {None: []}).items()
            ]
        rows = elements.rows(tuple(each.size for each in key))
        self._spend(len(rows))
        found: defaultdict[Action | None, list[Match]] = defaultdict(list)
        for verdict, fields in rows:
            match = ALWAYS if fields else PERHAPS  # the catch-all holds where no other does
            for load, values in zip(key, fields, strict=False):
                if (match := match & self._test(load.test(values), facts, basis)).may == []:
                    break
            else:
                found[verdict].append(match)
        if lookup.inverted:
            may, must, _ = _either(found[None])
            return [
                (
                    None,
                    Match(
                        [] if must is None else complement(must),
                        [] if may is None else complement(may),
                    ),
                )
            ]
        return [(verdict, _either(some)) for verdict, some in found.items()]


def _key_of(lookup: Lookup, key_size: int) -> list[rules.Load]:
    """The fields that make up a key of that size; none if they do not."""
    size = 0
    for count, load in enumerate(lookup.key, 1):
        size += load.size + 3 & ~3
        if (load.size if count == 1 else size) == key_size:
            return list(lookup.key[:count])
    return []


def _either(matches: list[Match]) -> Match:
    if len(matches) < 2:
        return matches[0] if matches else NO

    def joined(sets: list[Ranges | None]) -> Ranges | None:
        return None if None in sets else union(each or [] for each in sets)

    ports = union(each.ports for each in matches)
    may, must = joined([each.may for each in matches]), joined([each.must for each in matches])
    return Match(may, must, PORTS if ports == PORTS else ports)
