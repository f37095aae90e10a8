"""Decides for programs under `tiled exec`, which name addresses and know nothing of channels."""

from tiled.abi.protocol import Find, Program
from tiled.config.consistency import EVERY_ADDRESS, unicast_addresses
from tiled.errors import InUse
from tiled.supervisor.state.model import OpenChannel, State


def _takes(channel: OpenChannel, port: int) -> set[str]:
    """The destinations that it takes on this port."""
    config = channel.config
    unicast = unicast_addresses(config) if port in config.ports else ()
    return {*unicast, *(each.group for each in config.subscriptions if each.port == port)}


def find(state: State, request: Find) -> OpenChannel | None:
    """The configured channel for a socket that binds there, or joins that group."""
    port, address = request.port, request.address
    on_port = [(each, _takes(each, port)) for each in state.on_port.of(port) if each.owner is None]
    wildcards = {each for each in EVERY_ADDRESS if not address or (":" in each) == (":" in address)}
    if not address or address in wildcards:
        found = [each for each, taken in on_port if taken & wildcards] or [
            each
            for each, taken in on_port
            if not address or any((":" in one) == (":" in address) for one in taken)
        ]
    else:
        found = [each for each, taken in on_port if address in taken] or [
            each for each, taken in on_port if taken & wildcards and not request.is_group
        ]
    if len(found) > 1:
        names = " and ".join(repr(each.config.name) for each in found)
        raise InUse(
            f"port {port} is in the channels {names}, and a socket can read only one. "
            "Have the program bind one address, or make one channel of them."
        )
    return found[0] if found else None


def shard_for(state: State, channel: OpenChannel, new: Program) -> int:
    """Its shard. As with sockets, no two programs get the same unicast datagram."""
    config = channel.config
    others = [
        (each.lanes[0].shard, each.program, each.user.pid)
        for each in state.consumers_of_channel.of(channel.id)
        if each.program and each.program.port == new.port and each.holds_lane
    ]
    for _, other, pid in others:
        if not (other.shares and new.shares):
            raise InUse(f"{other.name} (process {pid}) has port {new.port} of {config.name!r}.")
    if config.shards > 1 and not new.shares:
        raise InUse(
            f"the channel {config.name!r} has {config.shards} shards, and this socket would read "
            "only one. Set shards = 1, or run a program that sets SO_REUSEPORT for each."
        )
    free = set(range(config.shards)) - {shard for shard, _, _ in others}
    if not free and not (config.groups and config.shards == 1):
        raise InUse(
            f"each shard of the channel {config.name!r} has a program. Raise its 'shards' to the "
            "number of programs that share the port."
        )
    return min(free, default=0)
