"""Answers a program under `tiled exec` that shows a socket. Having the socket is its proof.

Every process that shows one socket gets the same ring, so forks and their children share it. The
daemon never keeps the socket itself open: that would keep its port.
"""

import asyncio
import fcntl
import os
import socket
import stat
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from io import FileIO
from typing import Any, Final

from msgspec import structs

from tiled.abi.protocol import Attached, GroupMembership, ProgramSocket, Report, Show
from tiled.errors import (
    AccessDenied,
    ChannelClosed,
    InUse,
    ProtocolError,
    ResourceError,
    TiledError,
    UnknownChannel,
)
from tiled.host import proc, udp
from tiled.providers.socket import ports
from tiled.shm import segment
from tiled.shm.descriptor import AnyDescriptor, Descriptor
from tiled.supervisor.links import ready, reply
from tiled.supervisor.programs import LOOPBACK, NO_CARD, Shown
from tiled.supervisor.resources.attachments import identity_of
from tiled.supervisor.service import Service
from tiled.supervisor.state import consumers, programs
from tiled.supervisor.state.access import Credentials
from tiled.supervisor.state.model import Change, Consumer, Lane, OpenChannel

F_GET_SEALS: Final = 1034
LARGEST_RECORD: Final = 1 << 16
LARGEST_LANE: Final = 1 << 30
EXIT_SECONDS: Final = 0.01  # a process that ends closes its descriptors in no known order
DRAIN_SECONDS: Final = 1.0


def _describe(shown: socket.socket, request: Show) -> ProgramSocket:
    """All but a configured port comes from the kernel."""
    option, is_ipv6 = shown.getsockopt, shown.family == socket.AF_INET6
    address, port = shown.getsockname()[:2]
    peer, peer_port = None, 0
    with suppress(OSError):
        peer, peer_port = shown.getpeername()[:2]
    hears = [option(socket.SOL_IP, ports.IP_MULTICAST_ALL), is_ipv6]
    if is_ipv6:
        hears[1] = option(socket.IPPROTO_IPV6, ports.IPV6_MULTICAST_ALL)
    if request.port and request.has_joined:  # or the daemon's own joins would undo each leave
        hears = [False, False]
    facts, joins = os.fstat(shown.fileno()), udp.memberships(shown) if request.has_joined else ()
    return ProgramSocket(
        name=request.name,
        inode=facts.st_ino,
        owner=facts.st_uid,
        address=udp.plain_address(address),
        port=request.port or port,
        is_configured=bool(request.port),
        is_ipv6=is_ipv6,
        v6only=is_ipv6 and bool(option(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY)),
        peer=peer and udp.plain_address(peer),
        peer_port=peer_port,
        device=option(socket.SOL_SOCKET, ports.SO_BINDTOIFINDEX),
        reuse_address=bool(option(socket.SOL_SOCKET, socket.SO_REUSEADDR)),
        reuse_port=bool(option(socket.SOL_SOCKET, socket.SO_REUSEPORT)),
        memberships=tuple(GroupMembership(*each) for each in joins),
        hears_other_groups=(bool(hears[0]), bool(hears[1])),
        receive_buffer=option(socket.SOL_SOCKET, socket.SO_RCVBUF),
        depth=request.depth,
        max_datagram=request.max_datagram,
        since=request.since,
    )


def _open_socket(fds: list[int]) -> socket.socket:
    if fds and stat.S_ISSOCK(os.fstat(fds[0]).st_mode):
        found = socket.socket(fileno=fds.pop(0))
        is_udp = (found.type, found.proto) == (socket.SOCK_DGRAM, socket.IPPROTO_UDP)
        if is_udp and found.family in (socket.AF_INET, socket.AF_INET6):
            return found
        found.close()
    raise ProtocolError("a request to show a socket must bring a UDP socket")


def _keep_shared(shown: Shown, fds: list[int]) -> None:
    """The library's record of the socket, and its flag. Neither is read here."""
    if shown.shared or len(fds) < 2:
        return
    try:
        fcntl.fcntl(fds[0], F_GET_SEALS)
        is_sound = os.readlink(f"/proc/self/fd/{fds[1]}") == "anon_inode:[eventfd]"
    except OSError:
        is_sound = False
    if not is_sound or os.fstat(fds[0]).st_size > LARGEST_RECORD:
        raise ProtocolError("a socket's record must be a small memfd, and its flag an eventfd")
    with ExitStack() as undo:
        kept: list[AnyDescriptor] = []
        for fd in fds[:2]:
            kept.append(Descriptor(FileIO(os.dup(fd))))
            undo.callback(kept[-1].close)
        undo.pop_all()
    shown.shared = kept


def _lane(service: Service, channel: OpenChannel, shown: Shown) -> Lane:
    room = min(consumers.memory_left(service.state, shown.user) / 2, segment.space()[1] / 4)
    return programs.lane_for(channel, shown.socket, min(room, LARGEST_LANE))


def _channel(service: Service, shown: Shown) -> OpenChannel:
    """Raises if the socket may not have a ring."""
    state, described, user = service.state, shown.socket, shown.user
    if not described.is_configured:
        if not (channel := programs.own_channel(state, described.max_datagram)).tiles:
            raise UnknownChannel(NO_CARD)
        if programs.is_loopback(described.address):
            raise UnknownChannel(LOOPBACK)
        if not state.access.may_bind(user):
            raise AccessDenied(f"user {user.uid} is not in bind_allow")
        if not udp.is_bound_here(described.inode, described.port):
            raise AccessDenied("it is in another network namespace")
        return channel
    if (found := programs.channel_for(state, described)) is None:
        raise UnknownChannel(f"no channel in the config has port {described.port} any more.")
    consumers.usable_channel(state, found.config.name, user)
    programs.check_sharing(state, described)
    return found


def _admit(service: Service, shown: Shown, fds: list[int]) -> None:
    channel = _channel(service, shown)
    if not shown.shared and len(fds) < 2:
        raise ChannelClosed("no process that had the socket before has shown it to this daemon.")
    lane = _lane(service, channel, shown)
    change = programs.admit(channel, lane, shown.socket, shown.user, time.monotonic_ns())
    try:
        consumers.check_quotas(service.state, change)
    except InUse as error:  # which the library would take for a port that is in use
        raise ResourceError(str(error)) from None
    _keep_shared(shown, fds)
    service.apply(change)


def _resume(service: Service, shown: Shown, consumer: Consumer, fds: list[int]) -> None:
    _keep_shared(shown, fds)
    control = fds[2] if len(fds) > 2 else None
    wanted = service.holdings.attachments[consumer.id].control_identity
    has_control = control is not None and identity_of(control) == wanted
    if not shown.shared or not (consumer.known_as or has_control):
        raise ChannelClosed("no process that had the socket before has shown it to this daemon.")
    change = consumers.resume(consumer, None, time.monotonic_ns())
    service.apply(change, control)
    if consumer.known_as:
        service.apply(consumers.answered(change.consumers[0]))


def _update(service: Service, shown: Shown, new: ProgramSocket, request: Show) -> None:
    state, old = service.state, shown.socket
    consumer = state.sockets.get(new.inode)
    if consumer and new.port * new.is_configured != old.port * old.is_configured:
        raise ProtocolError("a socket cannot move to or from a configured port")
    new = structs.replace(new, name=old.name, since=new.since or old.since)
    channel = consumer and state.channels.get(consumer.channel.config.name)
    has_joined = new.is_configured and request.has_just_joined
    if has_joined and (joined_on := channel or programs.channel_for(state, new)):
        programs.check_joins(joined_on, new)
    shown.socket, shown.held_back = new, request.held_back
    if consumer and consumer.program != new:
        service.apply(Change(relabelled=[consumer := replace(consumer, program=new)]))
    if consumer and consumer.state == "attached" and new.receive_buffer != old.receive_buffer:
        lane = _lane(service, channel or consumer.channel, shown)
        if lane.ring_bytes > consumer.lanes[0].ring_bytes:
            with suppress(TiledError):  # it keeps the ring that it has
                consumers.check_quotas(state, change := programs.move(consumer, lane))
                service.apply(change)


def _decide(service: Service, shown: Shown, fds: list[int]) -> None:
    """Gives it a ring, or the one that waits for it. Only a configured port makes that a must."""
    try:
        if (consumer := service.state.sockets.get(shown.socket.inode)) is None:
            _admit(service, shown, fds)
        elif consumer.state == "returning":
            _resume(service, shown, consumer, fds)
        shown.refusal = None
    except TiledError as error:
        if shown.socket.is_configured:
            raise
        shown.refusal = None if isinstance(error, ChannelClosed) else str(error)


async def _in_force(service: Service) -> None:
    await service.firewall.judged()
    for interface in list(service.interfaces.values()):
        await interface.synced()


async def sweep(service: Service) -> None:
    """Free the rings and the configured ports of the sockets that have been closed."""
    with suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            while service.programs.are_sending():
                await asyncio.sleep(0.002)
    service.programs.look()
    await _in_force(service)


def _facts(service: Service, shown: Shown, consumer: Consumer | None) -> dict[str, Any]:
    facts: dict[str, Any] = {"reason": service.programs.why_with_kernel(shown)}
    if consumer and (channel := service.state.channels.get(consumer.channel.config.name)):
        config = channel.config
        facts["ttl"] = config.ttl or proc.sysctl("ipv4/ip_default_ttl", 64)
        facts["multicast_ttl"] = config.multicast_ttl or config.ttl or 1
        facts["multicast_loop"] = int(config.multicast_loop)
    return facts | {"id": consumer and consumer.id}


async def _answer(service: Service, link: socket.socket, shown: Shown, request: Show) -> None:
    consumer = service.state.sockets.get(shown.socket.inode)
    facts = _facts(service, shown, consumer)
    connection = consumer and service.holdings.attachments[consumer.id].connection
    if not (consumer and connection and request.wants_ring):
        await reply(link, Report(facts))
        return
    name, described = consumer.channel.config.name, shown.socket
    answer = Attached(consumer.id, name, [described.port], described.address, False, socket=facts)
    with ExitStack() as stack:
        descriptors = [each.share() for each in (*connection.for_reply, *shown.shared)]
        for each in descriptors:
            stack.callback(each.close)
        await reply(link, answer, [each.fileno() for each in descriptors])


async def show(
    service: Service, link: socket.socket, request: Show, user: Credentials, fds: list[int]
) -> None:
    """Closes `fds` as soon as it can, and takes them out of the list."""
    with _open_socket(fds) as own:
        described = _describe(own, request)
        if described.is_configured and described.inode not in service.state.sockets:
            await sweep(service)  # one that was closed just now may have had the port
        shown = service.programs.note(described, user)
        _update(service, shown, described, request)
        if request.wants_ring:
            _decide(service, shown, fds)
        if described.inode in service.state.sockets:
            service.programs.watch(shown, own.fileno())
        if not described.is_configured:
            shown.drops = ports.drops_of(own)
    while fds:
        os.close(fds.pop())
    shown.links += 1
    try:
        service.programs.look()
        shares = described.reuse_port or described.reuse_address
        if shares or described.inode in service.state.sockets:
            await _in_force(service)
        await _answer(service, link, shown, request)
        await ready(link)  # it has nothing more to say, so anything at all is goodbye
    finally:
        shown.links -= 1
    if not shown.links and described.inode in service.state.sockets:
        await sweep(service)
        await asyncio.sleep(EXIT_SECONDS)
        await sweep(service)
