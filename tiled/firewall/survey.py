"""Gathers the verdicts that the channels need, and makes the tiles' tables of them."""

import functools
import re
import socket
from bisect import bisect_right, insort
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Final, NamedTuple

from tiled.abi.peers import DENIED, REDIRECTED, SLOW_IN, SLOW_OUT, Listing, TableBuilder
from tiled.firewall import ranges
from tiled.firewall.judge import GRE, Judge, NotPlain, Site, Snapshot, Verdict
from tiled.firewall.ranges import PORTS, Ranges
from tiled.firewall.walk import Basis, Cause, Outcome, TooLarge
from tiled.host.links import LinkInfo
from tiled.routing.host import Host, is_multicast
from tiled.routing.layout import LOOPBACK_INDEX

SIZES: Final = (4, 16)
EVERY_PORT: Final = (1 << (1 << 16)) - 1
LOOPBACK_ADDRESSES: Final = (b"\x7f\0\0\1", bytes(15) + b"\1")
# If the other peers need the kernel, a card can still pick a few out by their addresses.
MOST_NAMED_PEERS: Final = 256
MOST_NAMED_PAIRS: Final = 2048  # of a peer and a port, over all links and addresses
MOST_BOXES: Final = 8
TOO_MUCH_WORK: Final = Cause("the rules take too long to evaluate for so many ports and addresses")
AWAITS_REPLY: Final = "translates the destination of datagrams that were sent from this port"

Place = tuple[int, bytes]  # a link and a local address; zeros for any


def port_runs(ports: int) -> Iterator[tuple[int, int]]:
    """The first and the last of each run, in a number that has a bit for each port."""
    return ((run.start(), run.end() - 1) for run in re.finditer("1+", f"{ports:b}"[::-1]))


def _mask(first: int, end: int) -> int:
    return (1 << end) - (1 << first)


def _lowest(ports: int) -> int:
    return (ports & -ports).bit_length() - 1


@dataclass(frozen=True)
class Request:
    """What the channels that obey the firewall need judged. Ports are bits of a number."""

    host: Host = field(default_factory=Host)
    cards: tuple[str, ...] = ()  # the interfaces that have a fast path
    ports: int = 0
    groups: Mapping[tuple[bytes, str | None], int] = field(default_factory=dict)  # and where joined
    redirecting: int = 0  # they have sent to a destination that NAT may replace

    def _with_lower(self, link: LinkInfo) -> tuple[LinkInfo, ...]:
        carrier = self.host.carrier_of(link) or link
        members = (self.host.links[index] for index in carrier.members)
        return tuple(dict.fromkeys((link, carrier, *members)))

    def stacks(self) -> list[tuple[LinkInfo, ...]]:
        """Each link that a fast or local datagram can use, with the links under it."""
        host = self.host
        loopback = host.links.get(LOOPBACK_INDEX) or LinkInfo(
            socket.if_indextoname(LOOPBACK_INDEX), LOOPBACK_INDEX, 0, b"", True, True
        )
        cards = [card for name in self.cards if (card := host.named(name))]
        served = (
            link
            for link in host.links.values()
            if host.carrier_of(link) in cards or (cards and link.tunnel and link.tunnel.plain)
        )
        return [(loopback,), *map(self._with_lower, served)]

    def is_card(self, link: LinkInfo) -> bool:
        return link in map(self.host.named, self.cards)

    def addresses_on(self, link: LinkInfo) -> list[bytes]:
        host = self.host
        if link.index == LOOPBACK_INDEX:
            found = [*LOOPBACK_ADDRESSES, *(each.address for each in host.addresses)]
        else:
            under = (stack[0] for stack in (self.stacks()[1:] if link.tunnel else ()))
            found = host.expected_on(link, *under)
        return list(dict.fromkeys(found))

    def groups_on(self, link: LinkInfo) -> Iterator[tuple[bytes, int]]:
        is_card = self.is_card(link)
        for (group, name), ports in self.groups.items():
            if name == link.name or (name is None and is_card):
                yield group, ports


class Span(NamedTuple):
    """Some local ports that fare alike."""

    first: int
    end: int
    verdict: Verdict
    named_peers: tuple[bytes, ...] = ()  # those that stay fast though others need the kernel


def obstructed(cause: Cause, size: int) -> Verdict:
    """Everything takes the kernel path."""
    everyone = [0, 1 << 8 * size]
    slow = (Outcome("opaque", everyone, PORTS, cause),)
    return Verdict(everyone, slow, slow, reachable=everyone)


DEPENDS_ON_ADDRESS: Final = obstructed(Cause("each address is judged by itself"), 4)


def _span_with(spans: list[Span], port: int) -> Span | None:
    at = bisect_right(spans, port, key=lambda span: span.first)
    return spans[at - 1] if at and port < spans[at - 1].end else None


@dataclass(frozen=True, eq=False)
class Verdicts:
    """What has no span takes the kernel path, for the reason in `otherwise`."""

    otherwise: Cause
    request: Request = field(default_factory=Request)
    spans: dict[Place, list[Span]] = field(default_factory=dict)
    plain: dict[tuple[int, int], int] = field(default_factory=dict)  # ports, by link and size
    inbound_table: bytes | None = None  # None: the last one stays, for frames on their way
    outbound_table: bytes = TableBuilder().table_of([])
    is_open: bool = False  # all is fast for any port and address, so a new channel need not ask
    has_nat: bool = True  # or it is not known
    ports_with_nat: int = 0
    edition: object = None  # the same for as long as the rules and the links are

    @functools.cached_property
    def _unknown(self) -> dict[int, Verdict]:
        return {size: obstructed(self.otherwise, size) for size in SIZES}

    def at(self, link: int, address: bytes, port: int) -> Span:
        for place in (link, bytes(len(address))), (link, address):
            if found := _span_with(self.spans.get(place, []), port):
                return found
        return Span(port, port + 1 if self.spans else 1 << 16, self._unknown[len(address)])

    def steerable(self, link: int, address: bytes, ports: int) -> Iterator[tuple[bytes, int]]:
        """Those of the ports that a card may hand to the tiles, by source; empty for any."""
        if not ports:
            return
        plain = ports & self.plain.get((link, len(address)), 0)
        yield b"", plain
        for span in self.spans.get((link, address), ()) if ports != plain else ():
            if some := ports & _mask(span.first, span.end):
                sources = span.named_peers if span.verdict.needs_kernel else (b"",)
                yield from ((source, some) for source in sources)


def _boxes(outcomes: Iterable[Outcome]) -> list[tuple[Ranges, Ranges]]:
    """They cover at least these outcomes' peers."""
    by_ports: defaultdict[tuple[int, ...], list[Ranges]] = defaultdict(list)
    for each in outcomes:
        by_ports[tuple(each.ports)].append(each.addresses)
    if len(by_ports) > MOST_BOXES:
        few = [ports for ports in by_ports if list(ports) != PORTS]
        addresses = [each for ports in few for each in by_ports.pop(ports)]
        by_ports[tuple(ranges.union(map(list, few)))] += addresses
    return [(list(ports), ranges.union(parts)) for ports, parts in by_ports.items()]


class Surveyor:
    """For one snapshot and one state of the links. A later request costs only what is new in it."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._judge, self._builder = Judge(snapshot), TableBuilder()
        self._has_nat = any(each.is_nat for each in snapshot.ruleset.hooked)
        self._edition = object()
        self._known: defaultdict[Place, list[Span]] = defaultdict(list)
        self._boxes: dict[tuple[Verdict, bool], list[tuple[Ranges, Ranges]]] = {}

    def _spans(
        self, place: Place, ports: int, judge: Callable[[int, Basis], Verdict]
    ) -> Iterator[Span]:
        """Those that cover the ports, until the work runs out."""
        known = self._known[place]
        while ports:
            if not (span := _span_with(known, port := _lowest(ports))):
                try:
                    verdict = judge(port, basis := Basis())
                except TooLarge:
                    return
                except NotPlain:
                    verdict = DEPENDS_ON_ADDRESS
                at = bisect_right(known, port, key=lambda each: each.first)
                first = max(basis.first, known[at - 1].end if at else 0)
                span = Span(
                    first, min([basis.end, *(each.first for each in known[at : at + 1])]), verdict
                )
                insort(known, span, key=lambda each: each.first)
            yield span
            ports = ports >> span.end << span.end

    def _outer_obstacle(self, request: Request, link: LinkInfo) -> Cause | None:
        """A tunnel is fast only if nothing touches its own packets, on any link that it may use."""
        assert link.tunnel is not None
        remote = int.from_bytes(link.tunnel.remote)
        for stack in (each for each in request.stacks()[1:] if not each[0].tunnel):
            ends = [each for each in request.addresses_on(stack[0]) if len(each) == 4]
            for end in [link.tunnel.local] if any(link.tunnel.local) else ends:
                try:
                    outer = self._judge.verdict(
                        Site(stack, 4, int.from_bytes(end)), 0, Basis(), GRE
                    )
                except TooLarge:
                    return TOO_MUCH_WORK
                for each in outer.slow_in + outer.slow_out:
                    if ranges.contains(each.addresses, remote):
                        return each.cause._replace(is_outer=True)
        return None

    def _survey_link(
        self, request: Request, stack: tuple[LinkInfo, ...], kept: int
    ) -> Iterator[tuple[Place, list[Span]]]:
        """`kept` are ports whose verdicts must be for single addresses."""
        link = stack[0]
        is_numbered = any(
            each.link == link.index and len(each.address) == 4 for each in request.host.addresses
        )
        outer = self._outer_obstacle(request, link) if link.tunnel else None

        def spans(address: bytes, ports: int) -> Iterator[Span]:
            if outer:
                return iter([Span(0, 1 << 16, obstructed(outer, len(address)))])
            site = Site(stack, len(address), int.from_bytes(address) or None, is_numbered)
            return self._spans(
                (link.index, address),
                ports,
                lambda port, basis: self._judge.verdict(site, port, basis),
            )

        plain = {}
        for size in SIZES:
            for_any = [
                each for each in spans(bytes(size), request.ports | 1) if each.verdict.is_plain
            ]
            for_any = list(_restricted(for_any, ~kept)) if kept else for_any
            plain[size] = sum(_mask(each.first, each.end) for each in for_any)
            yield (link.index, bytes(size)), for_any
        wanted = dict.fromkeys(request.addresses_on(link), request.ports)
        for group, ports in request.groups_on(link):
            wanted[group] = wanted.get(group, 0) | ports
        for address, ports in wanted.items():
            if ports := ports & ~plain[len(address)]:
                yield (link.index, address), list(spans(address, ports))

    def _redirects(self, request: Request, size: int) -> list[Span]:
        """Spans whose `slow_out` has the destinations that NAT may replace."""

        def judge(port: int, basis: Basis) -> Verdict:
            return Verdict(slow_out=self._judge.redirected(size, port, basis))

        return list(self._spans((0, bytes(size)), request.ports | 1, judge))

    def _listing(self, question: int, place: Place, span: Span) -> Listing:
        verdict, inbound = span.verdict, question == SLOW_IN
        if (verdict, inbound) not in self._boxes:
            self._boxes[verdict, inbound] = _boxes(verdict.slow_in if inbound else verdict.slow_out)
        return Listing(question, *place, span.first, span.end, self._boxes[verdict, inbound])

    def _tables(
        self, spans: dict[Place, list[Span]], held: dict[Place, list[Span]]
    ) -> tuple[bytes, bytes]:
        inbound, outbound = [], []
        for place, some in spans.items():
            for span in some:
                outbound.append(self._listing(SLOW_OUT, place, span))
                # Frames that are on their way as a port goes to the kernel are checked too.
                dropped = span.verdict.shut if span.verdict.needs_kernel else span.verdict.denied
                if place[0] == LOOPBACK_INDEX:
                    outbound.append(self._listing(SLOW_IN, place, span))
                elif dropped:
                    inbound.append(
                        Listing(DENIED, *place, span.first, span.end, [(PORTS, dropped)])
                    )
        outbound += (
            self._listing(REDIRECTED, place, span) for place, some in held.items() for span in some
        )
        return self._builder.table_of(inbound) if inbound else b"", self._builder.table_of(outbound)

    def survey(self, request: Request) -> Verdicts:
        self._judge.start_over()
        redirects = {(0, bytes(size)): self._redirects(request, size) for size in SIZES}
        with_nat = [span for some in redirects.values() for span in some if span.verdict.slow_out]
        ports_with_nat = 0
        for span in with_nat:
            ports_with_nat |= _mask(span.first, span.end)
        redirecting = request.redirecting & request.ports & ports_with_nat

        spans: dict[Place, list[Span]] = {}
        for stack in request.stacks():
            spans.update(self._survey_link(request, stack, redirecting))
        if redirecting:
            cause = with_nat[0].verdict.slow_out[0].cause._replace(effect=AWAITS_REPLY)
            for place in (each for each in spans if any(each[1])):
                spans[place] = _receiving_by_kernel(spans[place], redirecting, cause, place[1])
        _name_peers(spans, request.ports)

        plain = {
            (link, len(address)): sum(_mask(each.first, each.end) for each in some)
            for (link, address), some in spans.items()
            if not any(address)
        }
        held = {
            place: list(_restricted((each for each in some if each.verdict.slow_out), ~redirecting))
            for place, some in redirects.items()
        }
        is_open = not self._has_nat and all(each == EVERY_PORT for each in plain.values())
        tables = self._tables(spans, held)
        return Verdicts(
            TOO_MUCH_WORK,
            request,
            spans,
            plain,
            *tables,
            is_open,
            self._has_nat,
            ports_with_nat,
            self._edition,
        )


def _restricted(spans: Iterable[Span], ports: int) -> Iterator[Span]:
    for span in spans:
        whole = _mask(span.first, span.end)
        if ports & whole == whole:
            yield span
        elif ports & whole:
            runs = port_runs(ports & whole)
            yield from (span._replace(first=first, end=last + 1) for first, last in runs)


def _receiving_by_kernel(spans: list[Span], ports: int, cause: Cause, address: bytes) -> list[Span]:
    if is_multicast(address):
        return spans
    slow = obstructed(cause, len(address)).slow_in
    changed = (
        each._replace(verdict=replace(each.verdict, slow_in=slow, denied=[]))
        for each in _restricted(spans, ports)
    )
    return sorted([*changed, *_restricted(spans, ~ports)], key=lambda each: each.first)


def _name_peers(spans: dict[Place, list[Span]], ports: int) -> None:
    """Fill in `named_peers`, only for ports that are in use, so that their number is bounded."""
    room = MOST_NAMED_PAIRS
    for (link, address), some in spans.items():
        found: list[Span] = []
        for span in some:
            verdict, in_use = span.verdict, (ports & _mask(span.first, span.end)).bit_count()
            is_worth_a_look = link != LOOPBACK_INDEX and verdict.needs_kernel
            welcome = ranges.difference(verdict.peers, verdict.unwelcome) if is_worth_a_look else []
            welcome = ranges.intersection(welcome, verdict.reachable)  # none of our own
            count = ranges.size(welcome)
            if not 0 < count <= MOST_NAMED_PEERS or count * in_use > room:
                found.append(span)
                continue
            room -= count * in_use
            numbers = (each for pair in ranges.pairs(welcome) for each in range(*pair))
            named = tuple(each.to_bytes(len(address)) for each in numbers)
            found += _restricted([span._replace(named_peers=named)], ports)
        some[:] = found
