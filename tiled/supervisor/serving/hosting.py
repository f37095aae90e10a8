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

from tiled.abi.protocol import Amend, Attach, Attached, Bind, Membership
from tiled.config import channel_from
from tiled.errors import InUse, ProtocolError
from tiled.supervisor.links import ready, reply
from tiled.supervisor.resources.attachments import Connection, identity_of
from tiled.supervisor.service import InForce, Service
from tiled.supervisor.state import channels, consumers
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


def those_gone(service: Service, among: Iterable[Consumer]) -> list[Consumer]:
    """They have hung up, and their own tasks have yet to see them off."""
    connections = ((each, _connection_of(service, each)) for each in among)
    linked = {held.link: each for each, held in connections if held and held.link}
    hung_up = _polled(linked, select.POLLIN)
    return [each for link, each in linked.items() if link.fileno() in hung_up]


async def _see_off(service: Service, consumer: Consumer, *, keeps_place: bool = True) -> InForce:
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
            service.release_the_dead(holders)
            for gone in those_gone(service, holders):
                await _see_off(service, gone)
        return lambda: consumers.attach(state, request, user, time.monotonic_ns())

    state.access.check_bind(user)
    keys, written = request.keys, channel_from({"name": "unnamed", **request.keys})
    allowed = None if written.allow is None else await asyncio.to_thread(allowed_on, written)
    program = request.program or None
    return lambda: channels.bind(
        state, service.resolve_keys(keys, allowed, user), keys, user, time.monotonic_ns(), program
    )


def _resuming(service: Service, id: str, user: Credentials, fds: list[int]) -> Change | None:
    if not fds:
        raise ProtocolError("a request to resume must bring its control block")
    earlier = service.state.returning.get(id)
    # Servers bind as root, and then become another user.
    if earlier is None or (earlier.user.uid != user.uid and not earlier.program):
        return None
    is_its_own = service.holdings.attachments[id].control_identity == identity_of(fds[0])
    return consumers.resume(earlier) if is_its_own else None


async def _decide(service: Service, request: Attach | Bind, user: Credentials) -> Change:
    decide = await _decider(service, request, user)
    with suppress(InUse):  # perhaps by a consumer that is gone
        return decide()
    for gone in those_gone(service, service.state.consumers.values()):
        await _see_off(service, gone)
    service.release_the_dead()
    return decide()


async def change_keys(
    service: Service, request: Membership | Amend, user: Credentials
) -> dict[str, Any]:
    state = service.state
    owner = channels.owner_of(state, request.id, user)
    if isinstance(request, Amend):
        keys = channels.amended(owner, request.keys)
    else:
        keys = channels.keys_after(state, owner, request.groups, join=request.join)
    new = service.resolve_keys(keys, owner.channel.allowed, owner.user)
    await service.apply(channels.regroup(state, owner, new, keys))()
    return {"keys": keys, "ports": new.config.every_port}


async def host(
    service: Service, link: socket.socket, request: Attach | Bind, user: Credentials, fds: list[int]
) -> None:
    """Hand over the descriptors once the running tiles are ready, and stay until it leaves.

    Closes `fds` as soon as it can, and takes them out of the list.
    """
    connection, resumed = None, request.resume and _resuming(service, request.resume, user, fds)
    while not connection:  # a reload may remove the consumer while it waits
        if _polled([link], select.POLLHUP):  # it gave up while we were busy
            return
        change = resumed or await _decide(service, request, user)
        in_force, (consumer,) = service.apply(change, fds[0] if resumed else None), change.consumers
        while fds:
            os.close(fds.pop())
        await in_force()
        if not (connection := _connection_of(service, consumer)):
            resumed = None

    has_answer = True
    config = service.state.channels[consumer.channel.config.name].config
    answer = Attached(consumer.id, config.name, [*config.every_port], config.address, bool(resumed))
    answer.keys = consumer.bound or UNSET
    connection.link, descriptors, connection.for_reply = link, connection.for_reply, []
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
    had_a_place = bool(has_answer or resumed or consumer.succeeds)
    in_force = await _see_off(service, consumer, keeps_place=had_a_place)
    await in_force()
