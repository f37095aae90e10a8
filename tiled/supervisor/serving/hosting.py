"""A consumer's connection, from its request to its leaving."""

import asyncio
import os
import select
import socket
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, Final

from msgspec import UNSET

from tiled.abi.protocol import Attach, Attached, Bind, Membership
from tiled.config import channel_from
from tiled.errors import InUse, ProtocolError
from tiled.supervisor.links import ready, reply
from tiled.supervisor.resources.attachments import Connection, identity_of
from tiled.supervisor.service import InForce, Service
from tiled.supervisor.state import channels, consumers, regrouping
from tiled.supervisor.state.access import Credentials
from tiled.supervisor.state.model import Change, Consumer
from tiled.supervisor.users import allowed_on

DRAIN_SECONDS: Final = 1.0  # for the sends of a consumer that has left


def _connection_of(service: Service, consumer: Consumer) -> Connection | None:
    attachment = service.holdings.attachments.get(consumer.id)
    return attachment.connection if attachment else None


def _polled(links: Iterable[socket.socket], event: int) -> set[int]:
    waiter = select.poll()
    for link in links:
        waiter.register(link, event)
    return {fd for fd, _ in waiter.poll(0)}


def disconnected_clients(service: Service, among: Iterable[Consumer]) -> list[Consumer]:
    """The consumers that have hung up, and whose own tasks have yet to detach them."""
    connections = ((each, _connection_of(service, each)) for each in among)
    linked = {held.link: each for each, held in connections if held and held.link}
    hung_up = _polled(linked, select.POLLIN)
    return [each for link, each in linked.items() if link.fileno() in hung_up]


async def _detach(service: Service, consumer: Consumer, *, keeps_place: bool = True) -> InForce:
    with suppress(TimeoutError):
        async with asyncio.timeout(DRAIN_SECONDS):
            attachments = service.holdings.attachments
            while consumer.id in attachments and attachments[consumer.id].has_unsent():
                await asyncio.sleep(0.005)
    if not _connection_of(service, consumer):
        return service.apply(Change())
    return service.apply(consumers.leave(service.state, consumer, keeps_place=keeps_place))


async def _decider(
    service: Service, request: Attach | Bind, user: Credentials
) -> Callable[[], Change]:
    state = service.state
    if isinstance(request, Attach):
        if channel := state.channels.get(request.channel):
            # One that has just been killed may still hold the first lane.
            holders = state.holders.of((channel.id, request.shard or 0))
            service.reap_stale_consumers(holders)
            for gone in disconnected_clients(service, holders):
                await _detach(service, gone)
        await service.hand_overs_finished()  # so that a name learns all that it missed
        return lambda: consumers.attach(state, request, user, time.monotonic_ns())

    state.access.check_bind(user)
    keys, written = request.keys, channel_from({"name": "unnamed", **request.keys})
    allowed = None if written.allow is None else await asyncio.to_thread(allowed_on, written)
    return lambda: channels.bind(
        state, service.resolve_keys(keys, allowed, user), keys, user, time.monotonic_ns()
    )


def _resuming(
    service: Service, request: Attach | Bind, user: Credentials, fds: list[int]
) -> Change | None:
    """None if no place waits for this process."""
    if not request.resume:
        return None
    if not fds:
        raise ProtocolError("a request to resume must bring its control block")
    earlier = service.state.returning.get(request.resume)
    if earlier is None or earlier.user.uid != user.uid or earlier.program:
        return None
    is_its_own = service.holdings.attachments[earlier.id].control_identity == identity_of(fds[0])
    return consumers.resume(earlier, request, time.monotonic_ns()) if is_its_own else None


async def _decide(service: Service, request: Attach | Bind, user: Credentials) -> Change:
    decide = await _decider(service, request, user)
    with suppress(InUse):  # perhaps by a consumer that is gone
        return decide()
    for gone in disconnected_clients(service, service.state.consumers.values()):
        await _detach(service, gone)
    service.release_unused()
    return decide()


async def change_groups(service: Service, request: Membership, user: Credentials) -> dict[str, Any]:
    state = service.state
    owner = regrouping.owner_of(state, request.id, user)
    if change := regrouping.regroup_part(state, owner, request.groups, join=request.join):
        assert change.part
        await service.apply(change)()
        return {"keys": change.relabelled[0].bound, "ports": change.part.ports}
    keys = regrouping.keys_after(state, owner, request.groups, join=request.join)
    new = service.resolve_keys(keys, owner.channel.allowed, owner.user)
    await service.apply(regrouping.regroup(state, owner, new, keys))()
    return {"keys": keys, "ports": new.config.every_port}


async def _admit(
    service: Service, link: socket.socket, request: Attach | Bind, user: Credentials, fds: list[int]
) -> tuple[Consumer, Attached] | None:
    """A consumer that the running tiles serve, and its answer. None if it gave up meanwhile."""
    while not _polled([link], select.POLLHUP):
        await service.hand_overs_finished()
        returns = _resuming(service, request, user, fds)
        change = returns or await _decide(service, request, user)
        (consumer,) = change.consumers
        await service.apply(change, fds[0] if returns else None)()
        if not _connection_of(service, consumer):  # a reload has dropped or remade its channel
            continue
        config = service.state.channels[consumer.channel.config.name].config
        answer = Attached(consumer.id, config.name, [*config.every_port], config.address, False)
        answer.resumed = consumer.id == request.resume
        answer.handed_over = bool(returns) and not answer.resumed
        answer.shards, answer.keys = config.shards, consumer.bound or UNSET
        if answer.handed_over:
            service.apply(change := consumers.answered(consumer))
            (consumer,) = change.relabelled
        elif not (returns or consumer.succeeds):
            holdings, attachment = service.holdings, service.holdings.attachments[consumer.id]
            attachment.missed = holdings.absences.missed_by(consumer, attachment, request.resume)
        return consumer, answer
    return None


async def host(
    service: Service, link: socket.socket, request: Attach | Bind, user: Credentials, fds: list[int]
) -> None:
    """Hand over the descriptors once the running tiles are ready, and stay until it leaves.

    Closes `fds` as soon as it can, and takes them out of the list.
    """
    admitted = await _admit(service, link, request, user, fds)
    while fds:
        os.close(fds.pop())
    if not admitted:
        return
    consumer, answer = admitted
    connection = _connection_of(service, consumer)
    assert connection is not None
    connection.link, descriptors, connection.for_reply = link, connection.for_reply, []
    has_answer = True
    try:
        try:
            try:
                await reply(link, answer, [each.fileno() for each in descriptors])
            finally:
                while descriptors:
                    descriptors.pop().close()
            await ready(link)  # it has nothing more to say, so anything at all is goodbye
            link.recv(1, socket.MSG_DONTWAIT)  # fails if it left our answer unread
        except OSError:
            has_answer = False
        had_a_place = bool(has_answer or answer.resumed or consumer.succeeds)
        await (await _detach(service, consumer, keeps_place=had_a_place))()
        # One that we dropped must not come back while a tile still fills or empties its rings.
        for name in {tile.interface for tile in consumer.channel.tiles}:
            await service.interfaces[name].synced()
    finally:
        connection.hang_up()
