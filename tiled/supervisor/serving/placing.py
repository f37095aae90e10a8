"""Starts and stops the placing of a consumer's data on a board. See `tiled.abi.placing`."""

import asyncio
import socket
from contextlib import closing

from tiled import jit
from tiled.abi import placing
from tiled.abi.protocol import Place, Report
from tiled.supervisor.links import reply
from tiled.supervisor.service import Service
from tiled.supervisor.state import consumers
from tiled.supervisor.state.access import Credentials
from tiled.supervisor.state.model import Consumer


def _own_consumer(service: Service, request: Place, user: Credentials) -> Consumer | None:
    consumer = service.state.consumers.get(request.id)
    is_own = consumer and consumer.user.uid == user.uid and consumer.state == "attached"
    return consumer if is_own and consumer and consumer.holds_lane else None


def _why_not(service: Service, consumer: Consumer | None, size: int) -> str | None:
    if not consumer or consumer.id in service.holdings.boards.held:
        return "it is not the consumer of a ring"
    state, lane = service.state, consumer.lanes[0]
    interfaces = [service.interfaces[tile.interface] for tile in consumer.tiles]
    room = min(placing.LARGEST_BOARD, consumers.memory_left(state, consumer.user))
    reasons = {
        "its ring takes packets with no copy": len(lane.swaps) == len(consumer.tiles),
        "it has a name, whose next holder needs whole packets": consumer.name is not None,
        "an observer reads its ring too": len(state.readers.of(lane.id)) > 1,
        "its user is not trusted": consumer.user not in state.access.trusted,
        "its blocks need more than user_memory allows": not placing.BoardStart.SIZE <= size <= room,
        "the daemon has a limit on its address space": any(
            each.address_space.is_bounded for each in interfaces
        ),
    }
    return next((why for why, holds in reasons.items() if holds), None)


async def _stop(service: Service, consumer: Consumer | None) -> bool:
    if not consumer or consumer.id not in service.holdings.boards.held:
        return False
    service.holdings.boards.remove(consumer.id)
    told = service.tell_of_board(consumer)
    workers = [each.worker if each.mode else None for each in told]
    for interface in told:
        await interface.synced()
    return all(
        was and each.mode and was is each.worker for was, each in zip(workers, told, strict=True)
    )


async def place(service: Service, link: socket.socket, request: Place, user: Credentials) -> None:
    if not request.size:
        done = await _stop(service, _own_consumer(service, request, user))
        await reply(link, Report({"done": done}))
        return
    if not (why := _why_not(service, _own_consumer(service, request, user), request.size)):
        code = (await asyncio.to_thread(jit.warm, placing.MODULE)).code
        consumer = _own_consumer(service, request, user)
        why = _why_not(service, consumer, request.size)
    if why or not consumer:
        await reply(link, Report({"done": False, "why": why}))
        return
    entry = service.holdings.handlers.arena.add(code, placing.EXPORT)
    board = service.holdings.boards.add(consumer, request.size, entry)
    service.tell_of_board(consumer)
    with closing(board.descriptor.share()) as shared:
        await reply(link, Report({"done": True}), [shared.fileno()])
