"""Channels that a program opens at run time, with `tiled.bind`."""

import os
from contextlib import ExitStack
from typing import Any

from msgspec.structs import replace

from tiled.config import channel_from
from tiled.config.consistency import check_channels
from tiled.config.values import Invalid
from tiled.errors import InUse
from tiled.providers.socket.ports import free_port
from tiled.supervisor.consumers import Consumers
from tiled.supervisor.state.access import Peer
from tiled.supervisor.state.channel import Channel
from tiled.supervisor.state.lanes import LeftLanes
from tiled.supervisor.state.plan import copy_lane_size


def bind(
    consumers: Consumers, keys: dict[str, Any], peer: Peer, left: LeftLanes | None = None
) -> tuple[Channel, dict[str, Any]]:
    """Returns the channel, and keys that would open the very same one again."""
    channels, limits = consumers.channels, consumers.access.config
    written = channel_from({"name": "unnamed", **keys})
    consumers.access.check_bind(peer, written.ports)
    running = list(channels.by_name.values())
    if (
        not peer.is_admin
        and sum(each.owner == peer.uid for each in running) >= limits.user_channels
    ):
        raise InUse(
            f"user {peer.uid} has {limits.user_channels} channels, which is user_channels. "
            "Close one, or raise that limit in [daemon]."
        )

    ports = tuple(port or free_port() for port in written.ports)
    name = keys.get("name") or f"port-{ports[0]}"
    if "name" not in keys and name in channels.by_name:
        name += f"-{os.urandom(3).hex()}"
    if name in channels.by_name:
        raise InUse(f"there is a channel named {name!r} already. Choose another name.")
    for other in running:
        # A more specific channel on another user's port would take that user's packets.
        shared = set(ports).intersection(other.config.ports)
        if shared and other.owner != peer.uid and not peer.is_admin:
            raise InUse(
                f"port {min(shared)} is in the channel {other.config.name!r}. Pick another."
            )
    (config,) = channels.settle(
        [replace(written, name=name, ports=ports)], consumers.memory_left(peer) / 2
    )
    try:
        check_channels([*(each.config for each in running), config], len(channels.interfaces))
    except Invalid as error:
        raise InUse(str(error)) from None
    consumers.check_memory(peer, config.shards * copy_lane_size(channels.plans, config))

    with ExitStack() as undo:
        channel = channels.prepare(config, undo, left)
        undo.pop_all()
    channel.owner = peer.uid
    channels.commit([channel])
    settled = {"name": name, "ports": list(ports), "depth": config.depth}
    return channel, {**keys, **settled, "max_datagram": config.max_datagram}
