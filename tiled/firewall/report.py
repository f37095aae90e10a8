"""Says which path a channel's datagrams take, which rule decided it, and what would change it."""

import ipaddress
import shlex
from collections import defaultdict
from collections.abc import Iterator
from typing import Final, Literal

from msgspec import Struct

from tiled.config import ChannelConfig
from tiled.firewall import ranges
from tiled.firewall.judge import NO_SOURCES, Verdict
from tiled.firewall.legacy import BUILT_IN, PRIORITIES
from tiled.firewall.ranges import PORTS
from tiled.firewall.rules import Chain
from tiled.firewall.survey import Request, Span, Verdicts, port_runs
from tiled.firewall.walk import Cause, Outcome
from tiled.host.links import LinkInfo
from tiled.routing.host import packed
from tiled.routing.layout import LOOPBACK_INDEX

Direction = Literal["in", "out"]
Path = Literal["fast", "partial", "kernel", "closed"]
Runs = list[tuple[int, int]]

INBOUND_HOOKS: Final = ("ingress", "prerouting", "input")
BUILT_IN_NAMES: Final = {name for name, _ in BUILT_IN}
MOST_RUNS: Final = 8  # of ports, in one cure


class RulePlace(Struct, frozen=True):
    tool: str  # nft, or one of the four of iptables, such as ip6tables-legacy
    family: str
    table: str
    chain: str
    position: int | None  # from 1; None for the chain's policy, or all of it
    handle: int | None  # of nftables

    def __str__(self) -> str:
        if self.tool == "nft":
            chain = f"nft chain {self.family} {self.table} {self.chain}"
            return (
                f"rule {self.position} (handle {self.handle}) of {chain}"
                if self.position
                else chain
            )
        chain = f"{self.tool} chain {self.chain} in {self.table}"
        return f"rule {self.position} of {chain}" if self.position else chain


class Decision(Struct, frozen=True):
    """For some of a channel's datagrams. On `lo`, "fast" is the local path."""

    direction: Direction
    interface: str
    addresses: tuple[str, ...]  # local ones, or groups
    ports: tuple[tuple[int, int], ...]  # the first and the last of each run
    path: Path
    reason: str
    rule: RulePlace | None = None
    cure: str | None = None  # a command for root's shell

    @property
    def summary(self) -> str:
        way = "from" if self.direction == "in" else "to"
        fate = {
            "fast": "take the fast path",
            "partial": f"take the fast path {way} some peers only",
            "kernel": "take the kernel path",
            "closed": "are all dropped",
        }[self.path]
        local = ", ".join(self.addresses[:2]) + ", ..." * (len(self.addresses) > 2)
        return f"datagrams {self.direction} on {self.interface} ({local}) {fate}: {self.reason}"

    def __str__(self) -> str:
        return f"{self.summary}." + (f" To make them fast, run `{self.cure}`." if self.cure else "")


def _printable(text: str) -> str:
    """Names come from the kernel as any bytes."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def _tool(base: Chain) -> str:
    table = base.table
    if table.is_legacy:
        return f"{table.family}tables-legacy"
    is_compatible = table.family in ("ip", "ip6") and table.name in PRIORITIES
    return f"{table.family}tables-nft" if is_compatible and base.name in BUILT_IN_NAMES else "nft"


def _place(cause: Cause) -> RulePlace | None:
    if cause.chain is None or cause.base is None:
        return None
    table, rule = cause.chain.table, cause.rule
    names = _printable(table.name), _printable(cause.chain.name)
    position, handle = (rule.position, rule.handle or None) if rule else (None, None)
    return RulePlace(_tool(cause.base), table.family, *names, position, handle)


def _reason(cause: Cause) -> str:
    place = _place(cause)
    is_policy = cause.base and not cause.rule and cause.effect == cause.base.policy.detail
    text = f"{'the policy of ' * bool(is_policy)}{place} {cause.effect}" if place else cause.effect
    if cause.is_reverse:
        text = f"conntrack must see them, since in the other direction {text}"
    return _printable(f"on their way through the tunnel, {text}" if cause.is_outer else text)


def _commands(base: Chain, kind: str, runs: Runs) -> Iterator[list[str]]:
    tool, table, is_inbound = _tool(base), base.table, base.hook in INBOUND_HOOKS
    option = "dport" if is_inbound else "sport"

    def each_run(joint: str) -> list[str]:
        return [f"{first}{joint}{last}" if first < last else f"{first}" for first, last in runs]

    if table.name == "firewalld" and base.hook == "input" and kind in ("drop", "reject"):
        yield ["firewall-cmd", *(f"--add-port={each}/udp" for each in each_run("-"))]
    elif tool == "nft":
        ports = each_run("-")[0] if len(runs) == 1 else f"{{ {', '.join(each_run('-'))} }}"
        yield [
            "nft",
            "insert",
            "rule",
            table.family,
            table.name,
            base.name,
            "udp",
            option,
            ports,
            "accept",
        ]
    elif table.name == "filter" and any(
        name.startswith(("ufw-", "ufw6-")) for name in table.chains
    ):
        for each in each_run(":"):
            which = (
                [f"{each}/udp"]
                if is_inbound
                else ["out", "proto", "udp", "from", "any", "port", each]
            )
            yield ["ufw", "prepend", "allow", *which]
    else:
        for each in each_run(":"):
            yield [
                tool,
                "-t",
                table.name,
                "-I",
                base.name,
                "-p",
                "udp",
                f"--{option}",
                each,
                "-j",
                "ACCEPT",
            ]


def _cure(obstacle: Outcome, runs: Runs) -> str | None:
    cause = obstacle.cause
    if cause.base is None or cause.is_outer or len(runs) > MOST_RUNS:
        return cause.cure and _printable(cause.cure)
    return _printable(" && ".join(map(shlex.join, _commands(cause.base, obstacle.kind, runs))))


def _weightiest(obstacles: list[Outcome]) -> Outcome:
    """The first of those that concern the most peers."""
    return max(obstacles, key=lambda each: (each.ports == PORTS, ranges.size(each.addresses)))


def _inbound(span: Span, is_local: bool) -> tuple[Path, Outcome | None, bool]:
    """The path, the obstacle that decided it, and whether to offer a rule that removes it."""
    verdict = span.verdict
    if not verdict.slow_in:
        return "fast", None, False
    is_shut = verdict.shut == verdict.peers
    refusals = [each for each in verdict.slow_in if each.kind in ("drop", "reject")]
    if not verdict.needs_kernel:
        return "closed" if is_shut else "partial", _weightiest(refusals), is_shut
    has_fast = ranges.difference(verdict.peers, verdict.unwelcome) if is_local else span.named_peers
    undenied = [
        each for each in verdict.slow_in if ranges.difference(each.addresses, verdict.denied)
    ]
    obstacle = _weightiest(refusals if is_shut and refusals else undenied)
    return ("partial", obstacle, False) if has_fast else ("kernel", obstacle, True)


def _outbound(verdict: Verdict, size: int) -> tuple[Path, Outcome | None, bool]:
    if not verdict.slow_out:
        return "fast", None, False
    slow = ranges.union(each.addresses for each in verdict.slow_out if each.ports == PORTS)
    unicast = ranges.difference(verdict.reachable, NO_SOURCES[size]) or verdict.reachable
    refusals = [each for each in verdict.slow_out if each.kind in ("drop", "reject")]
    if ranges.difference(unicast, slow):
        return "partial", _weightiest(list(verdict.slow_out)), False
    is_shut = verdict.shut == verdict.peers
    return "kernel", _weightiest(refusals if is_shut and refusals else list(verdict.slow_out)), True


def _ends(
    config: ChannelConfig, link: LinkInfo, addresses: list[bytes], is_card: bool
) -> Iterator[tuple[Direction, bytes, tuple[int, ...]]]:
    """The channel's own addresses and groups on that link, with their ports."""
    is_here = not config.interfaces or link.name in config.interfaces
    own = packed(config.address) if config.address else b""
    for address in addresses if is_here else ():
        if own in (b"", address, bytes(len(address))):
            if config.takes_unicast:
                yield "in", address, config.ports
            yield "out", address, config.every_port
    for group, _, port, name in config.subscriptions:
        if name == link.name or (name is None and is_card):
            yield "in", packed(group), (port,)


class Reporter:
    """For one set of verdicts."""

    def __init__(self, verdicts: Verdicts, request: Request) -> None:
        self._verdicts = verdicts
        self._links = [
            (stack[0], request.addresses_on(stack[0]), request.is_card(stack[0]))
            for stack in request.stacks()
        ]
        self._paths: dict[tuple[Verdict, Direction, bool], tuple[Path, Outcome | None, bool]] = {}

    def _decide(
        self, config: ChannelConfig, direction: Direction, link: int, address: bytes, span: Span
    ) -> tuple[Path, str, RulePlace | None, Outcome | None]:
        if config.fast_path != "auto":
            setting = f"the channel has fast_path = {str(config.fast_path).lower()}"
            return "fast" if config.fast_path else "kernel", setting, None, None
        verdict, is_inbound = span.verdict, direction == "in"
        if (key := (verdict, direction, bool(span.named_peers))) not in self._paths:
            self._paths[key] = (
                _inbound(span, link == LOOPBACK_INDEX)
                if is_inbound
                else _outbound(verdict, len(address))
            )
        path, obstacle, is_curable = self._paths[key]
        cause = obstacle.cause if obstacle else verdict.accepted_by[not is_inbound]
        if cause is None:
            return path, "no rule concerns them", None, None
        reason = _reason(cause)
        if is_inbound and path == "kernel" and verdict.shut == verdict.peers:
            reason += ", and at most replies come in"
        return path, reason, _place(cause), obstacle if is_curable else None

    def decisions(self, config: ChannelConfig) -> list[Decision]:
        addresses: defaultdict[tuple[object, ...], dict[bytes, None]] = defaultdict(dict)
        ports: defaultdict[tuple[object, ...], int] = defaultdict(int)
        decided = {}
        for link, own, is_card in self._links:
            for direction, address, some in _ends(config, link, own, is_card):
                left = sum(1 << port for port in some)
                while left:
                    span = self._verdicts.at(link.index, address, (left & -left).bit_length() - 1)
                    path, reason, place, obstacle = self._decide(
                        config, direction, link.index, address, span
                    )
                    key = link.name, direction, path, reason
                    decided[key] = place, obstacle
                    addresses[key][address] = None
                    ports[key] |= left & (1 << span.end) - 1
                    left = left >> span.end << span.end
        found = []
        for key, (place, obstacle) in decided.items():
            name, direction, path, reason = key
            texts, runs = (
                tuple(str(ipaddress.ip_address(each)) for each in addresses[key]),
                list(port_runs(ports[key])),
            )
            cure = _cure(obstacle, runs) if obstacle else None
            found.append(
                Decision(direction, _printable(name), texts, tuple(runs), path, reason, place, cure)
            )
        return sorted(
            found,
            key=lambda each: (
                each.interface == self._links[0][0].name,
                each.interface,
                each.direction,
            ),
        )
