"""Follows the sockets that programs under `tiled exec` have shown: whether each is still open,
whether the cards may steer its datagrams, and what it has lost."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from ipaddress import ip_address
from typing import TYPE_CHECKING, Any, Final, Protocol

from tiled.abi.protocol import ProgramSocket
from tiled.config import ChannelConfig
from tiled.config.schema import Group
from tiled.errors import InUse
from tiled.host import udp
from tiled.routing.host import Host, packed
from tiled.shm.descriptor import AnyDescriptor
from tiled.supervisor.firewall import Firewall
from tiled.supervisor.groups import Groups
from tiled.supervisor.resources.holdings import Holdings
from tiled.supervisor.state import consumers, programs
from tiled.supervisor.state.access import Credentials
from tiled.supervisor.state.arrangement import Arrangement
from tiled.supervisor.state.model import Change, Consumer, OpenChannel, State
from tiled.supervisor.workers.interface import Interface

if TYPE_CHECKING:
    from tiled.routing.mirror import Mirror

LOST_REASONS: Final = ("ring_full", "socket_full", "unread", "unsent")
MOST_SOCKETS: Final = 4096  # of one user
MOST_NAMES: Final = 256  # that get series of their own
OTHER_PROGRAMS: Final = "(others)"
PATIENCE_TICKS: Final = 4  # with a ring that nothing reads, or that no process has

NO_CARD: Final = "no interface has a fast path"
LOOPBACK: Final = "it is bound to loopback"
NO_RING: Final = "it has no ring"
AWAITED: Final = "its program has yet to come back to this daemon"
STALLED: Final = "nothing has read its ring for 2 s"
RIVALLED: Final = "it shares its port with a socket that is with the kernel"
MTU_GREW: Final = "the MTU has grown beyond its ring's chunks"
NO_RULE: Final = "no interface with a fast path has its address or groups"


class Service(Protocol):
    state: State
    holdings: Holdings
    firewall: Firewall
    groups: Groups
    interfaces: dict[str, Interface]
    mirror: "Mirror | None"

    def apply(self, change: Change) -> object: ...
    def look_at_groups(self) -> bool: ...
    def ask_firewall(self) -> None: ...


@dataclass(eq=False)
class Shown:
    socket: ProgramSocket
    user: Credentials  # who showed it first
    held_back: str | None = None  # why its library wants no steering
    refusal: str | None = None  # why it has no ring
    why_not_steered: str | None = None
    shared: list[AnyDescriptor] = field(default_factory=list)  # for the next process that has it
    is_watched: bool = False
    links: int = 0  # the connections of the processes that have it
    queued_bytes: int = 0  # in the kernel
    drops: int = 0
    cursors: list[int] = field(default_factory=list)
    still_ticks: int = 0
    lonely_ticks: int = 0


class Programs:
    def __init__(self, service: Service) -> None:
        self._service, self._state, self._holdings = service, service.state, service.holdings
        self.shown: dict[int, Shown] = {}  # by inode
        self._lifetimes = udp.Lifetimes()
        self._lost_before: defaultdict[str, Counter[str]] = defaultdict(Counter)  # by name

    def note(self, socket: ProgramSocket, user: Credentials) -> Shown:
        """The record of a socket, which is made if it is new."""
        if socket.inode not in self.shown:
            count = sum(each.user.uid == user.uid for each in self.shown.values())
            if count >= MOST_SOCKETS and not user.is_admin:
                raise InUse(f"user {user.uid} has shown {count} sockets. Close some.")
            if earlier := self._state.sockets.get(socket.inode):
                socket, user = earlier.program or socket, earlier.user
            self.shown[socket.inode] = Shown(socket, user)
        return self.shown[socket.inode]

    def watch(self, shown: Shown, fd: int) -> None:
        if not shown.is_watched:
            self._lifetimes.watch(fd)
            shown.is_watched = True

    def _consumer(self, shown: Shown) -> Consumer | None:
        return self._state.sockets.get(shown.socket.inode)

    def _host(self) -> Host:
        return self._service.mirror.host if self._service.mirror else Host()

    def _lost(self, shown: Shown) -> Counter[str]:
        lost = Counter(socket_full=shown.drops)
        lost += self._holdings.lost_by_sockets.get(shown.socket.inode, Counter())
        if consumer := self._consumer(shown):
            lost += self._holdings.attachments[consumer.id].lost_by_socket()
        return lost

    def _label(self, name: str) -> str:
        is_known = name in self._lost_before or len(self._lost_before) < MOST_NAMES
        return name if is_known else OTHER_PROGRAMS

    def _retire(self, shown: Shown) -> None:
        """Its ring goes, and what waits there is counted."""
        if consumer := self._consumer(shown):
            self._service.apply(consumers.leave(self._state, consumer))

    def _forget(self, shown: Shown) -> None:
        self._retire(shown)
        self._lost_before[self._label(shown.socket.name)] += self._lost(shown)
        self._holdings.lost_by_sockets.pop(shown.socket.inode, None)
        for descriptor in shown.shared:
            descriptor.close()
        del self.shown[shown.socket.inode]

    def _is_sending(self, shown: Shown) -> bool:
        """The tiles get a moment for what a socket sent just before it was closed."""
        consumer = self._consumer(shown)
        is_patient = consumer and shown.lonely_ticks < PATIENCE_TICKS
        return bool(
            is_patient and consumer and self._holdings.attachments[consumer.id].has_unsent()
        )

    def are_sending(self) -> bool:
        """Whether a socket that is closed still has datagrams to send."""
        watched = [each for each in self.shown.values() if each.is_watched]
        still_open = self._lifetimes.open_inodes() if watched else set()
        return any(self._is_sending(one) for one in watched if one.socket.inode not in still_open)

    def look(self) -> None:
        """Ask the kernel about every socket, steer accordingly, and forget those that are gone."""
        for consumer in self._state.sockets.values():  # those of an earlier daemon
            if consumer.program and consumer.program.inode not in self.shown:
                self.shown[consumer.program.inode] = Shown(consumer.program, consumer.user)
        if not self.shown:
            return
        still_open = self._lifetimes.open_inodes()
        ports = {each.socket.port for each in self.shown.values() if not each.socket.is_configured}
        rows = {row.inode: row for row in udp.bound_sockets(ports)} if ports else {}
        gone, live = list[Shown](), list[Shown]()
        for inode, each in self.shown.items():
            if (row := rows.get(inode)) and not each.socket.is_configured:
                each.queued_bytes, each.drops = row.queued_bytes, row.drops
            is_open = inode in still_open if each.is_watched else row or self._consumer(each)
            (live if is_open or self._is_sending(each) else gone).append(each)
        self._steer(live, list(rows.values()))
        for each in gone:
            self._forget(each)

    def _obstacle(self, shown: Shown, mtu: int) -> str | None:
        if (consumer := self._consumer(shown)) is None:
            return shown.refusal or shown.held_back or NO_RING
        if consumer.state != "attached":
            return AWAITED
        largest = min(mtu - programs.IP_AND_UDP, shown.socket.max_datagram)
        if largest > (consumer.channel.config.max_datagram or 0):
            return MTU_GREW
        return shown.held_back or (STALLED if shown.still_ticks >= PATIENCE_TICKS else None)

    def _steer(self, live: list[Shown], rows: list[udp.Row]) -> None:
        service, host = self._service, self._host()
        cards = (name for name, each in self._state.interfaces.items() if each.provider != "socket")
        mtu = max((link.mtu for link in map(host.named, cards) if link), default=0)
        own = [each for each in live if not each.socket.is_configured]
        for each in own:
            each.why_not_steered = self._obstacle(each, min(mtu, 0xFFFF))
        for inode in programs.rivalled((e.socket for e in own if not e.why_not_steered), rows):
            self.shown[inode].why_not_steered = RIVALLED
        names = {index: link.name for index, link in host.links.items()}
        claims = programs.claims_of((e.socket for e in own if not e.why_not_steered), names)
        joins = Counter(
            (one.device, packed(one.group)) for each in live for one in each.socket.memberships
        )
        if (claims, joins) != (self._state.socket_claims, service.groups.program_joins):
            self._state.socket_claims, service.groups.program_joins = claims, joins
            service.look_at_groups()
            service.ask_firewall()
            for interface in service.interfaces.values():
                interface.host_changed()

    def tick(self) -> None:
        """A program that reads round the library leaves its ring alone, and so gets the kernel."""
        for each in list(self.shown.values()):
            each.lonely_ticks = 0 if each.links else each.lonely_ticks + 1
            if (consumer := self._consumer(each)) and consumer.state == "attached":
                attachment = self._holdings.attachments[consumer.id]
                before, each.cursors = each.cursors, attachment.cursors()
                is_still = before == each.cursors and any(n for n, _ in attachment.unread())
                each.still_ticks = each.still_ticks + 1 if is_still else 0
                is_abandoned = each.why_not_steered and each.lonely_ticks >= PATIENCE_TICKS
                if is_abandoned:
                    self._retire(each)
        self.look()

    def _firewall_reason(self, socket: ProgramSocket) -> str | None:
        is_group = ip_address(socket.address).is_multicast
        is_dual = socket.address == "::" and not socket.v6only
        config = ChannelConfig(
            socket.name,
            (socket.port,),
            None if is_group or is_dual else socket.address,
            groups=tuple(Group(each.group) for each in socket.memberships),
            unicast=not is_group,
        )
        channel, firewall = OpenChannel(config, (), None, Arrangement()), self._service.firewall
        decisions = firewall.slow_decisions(channel)
        firewall.forget([channel])
        inbound = (e for e in decisions if e.direction == "in" and e.interface != "lo")
        return next((f"the firewall: {each}" for each in inbound), None)

    def why_with_kernel(self, shown: Shown) -> str | None:
        """None for a socket on a configured channel, or one that a card has a rule for."""
        socket = shown.socket
        if socket.is_configured or shown.why_not_steered:
            return shown.why_not_steered
        for interface in self._service.interfaces.values():
            for rule in interface.steering.rules if not interface.trouble else ():
                is_its_port = rule.first_port <= socket.port <= rule.last_port
                if is_its_port and socket.covers(udp.plain_address(rule.address)):
                    return None
        shared = self._service.groups.shared
        for each in socket.memberships:
            if why := shared.get((each.device, packed(each.group))):
                return f"the group {each.group} takes the kernel path while {why}"
        troubles = (each.trouble for each in self._service.interfaces.values() if each.trouble)
        return next(troubles, None) or self._firewall_reason(socket) or NO_RULE

    def _row(self, shown: Shown) -> dict[str, Any]:
        socket, consumer, lost = shown.socket, self._consumer(shown), self._lost(shown)
        unread = self._holdings.attachments[consumer.id].unread() if consumer else []
        why = self.why_with_kernel(shown)
        return {
            "program": socket.name,
            "pid": shown.user.pid,
            "uid": shown.user.uid,
            "inode": socket.inode,
            "address": socket.address,
            "port": socket.port,
            "peer": socket.peer,
            "peer_port": socket.peer_port or None,
            "groups": sorted({each.group for each in socket.memberships}),
            "path": "channel" if socket.is_configured else "kernel" if why else "fast",
            "channel": consumer.channel.config.name if consumer and socket.is_configured else None,
            "reason": why,
            "depth": consumer and consumer.lanes[0].channel.config.depth,
            "queued_packets": sum(waiting for waiting, _ in unread),
            "kernel_queued_bytes": shown.queued_bytes,
            "lost": {reason: lost[reason] for reason in LOST_REASONS},
        }

    def report(self) -> dict[str, Any]:
        """Each socket, and for each program's name what all its sockets have ever lost."""
        self.look()
        rows = [self._row(each) for each in self.shown.values()]
        totals = {name: lost.copy() for name, lost in self._lost_before.items()}
        for row in rows:
            name = self._label(row["program"])
            self._lost_before[name] += Counter()  # so that it keeps its series
            totals.setdefault(name, Counter()).update(row["lost"])
        programs = [
            {"name": name, "lost": {reason: lost[reason] for reason in LOST_REASONS}}
            for name, lost in totals.items()
        ]
        return {"sockets": rows, "programs": programs}
