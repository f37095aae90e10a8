"""Builds interfaces, channels and consumers from a plan, and from what an earlier daemon left."""

from contextlib import ExitStack, suppress

from msgspec.structs import replace

from tiled.config import Config, channel_from
from tiled.errors import TiledError
from tiled.supervisor.binding import bind
from tiled.supervisor.channels import Channels
from tiled.supervisor.consumers import Consumers
from tiled.supervisor.resources.labels import AccountLabel
from tiled.supervisor.state.access import Access
from tiled.supervisor.state.lanes import LeftLanes
from tiled.supervisor.state.plan import Plan
from tiled.supervisor.workers.interface import Host, Interface


def assemble(config: Config, plan: Plan, channels: Channels, host: Host) -> Consumers:
    """Fill `channels`, which is empty. No worker is started."""
    memory, sockets = channels.memory, channels.sockets
    consumers = Consumers(channels, Access(config.daemon))
    for each in plan.interfaces:
        memory.fit_to_older_pools(each)
        tiles = [memory.tile(each, number) for number in range(each.settings.tiles)]
        channels.interfaces.append(Interface(each, tiles, host))
    left = LeftLanes(memory)
    settled = [
        replace(planned, depth=written.depth or left.depth_of(planned.name) or planned.depth)
        for written, planned in zip(config.channel, plan.channels, strict=True)
    ]
    owners = [(label.bound, label.peer) for label, _ in memory.left(AccountLabel) if label.bound]
    expected = list(settled)
    for keys, _ in owners:
        with suppress(TiledError):
            expected += channels.settle([channel_from(keys)], 0)
    sockets.take_stored(key for each in expected for key in channels.arrangement_of(each).inlets)
    with ExitStack() as undo:
        channels.commit([channels.prepare(each, undo, left) for each in settled])
        undo.pop_all()
    for interface in channels.interfaces:
        for tile in interface.tiles:
            tile.unused = ()  # from now on they are the worker's
    for keys, owner in owners:
        with suppress(TiledError):  # its owner learns why when it comes back
            bind(consumers, keys, owner, left)
    consumers.adopt()
    sockets.keep_only(key for each in channels.by_name.values() for key in each.arrangement.inlets)
    channels.retire_leftovers()
    return consumers
