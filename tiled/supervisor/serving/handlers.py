"""Gives a handler's state and table to whoever may use its channel."""

import socket
from contextlib import closing
from typing import Any

from tiled.abi.protocol import Shared
from tiled.errors import ConfigError
from tiled.supervisor.links import reply
from tiled.supervisor.service import Service
from tiled.supervisor.state import consumers
from tiled.supervisor.state.access import Credentials
from tiled.supervisor.state.model import OpenChannel


async def share(service: Service, link: socket.socket, name: str, user: Credentials) -> None:
    if not consumers.usable_channel(service.state, name, user).handler:
        raise ConfigError(f"the channel {name!r} has no handler. Name one in its config.")
    held = service.holdings.handlers.held[name]
    generation, table = held.generation.load(), held.table
    answer = Shared(held.shape, generation, generation - 1 if table.is_inherited else None)
    with held.segment.open() as segment, closing(table.descriptor.share()) as writable:
        table.is_inherited = False
        await reply(link, answer, [segment.fileno(), writable.fileno()])


def status_of(service: Service, channel: OpenChannel) -> dict[str, Any] | None:
    if not channel.handler:
        return None
    return {
        "name": channel.config.handler,
        "off_because": channel.handler.off_because,
        "verdicts": service.holdings.handlers.held[channel.config.name].counts(),
    }
