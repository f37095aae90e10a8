"""Decides on channels coming, changing and going: by `bind`, and by a reload.

Each decision returns a `Change` or raises a refusal, and leaves the state as it is.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from tiled.config import Config
from tiled.config.consistency import check_channels, check_totals, ports_counted
from tiled.config.values import Invalid
from tiled.errors import ConfigError, InUse
from tiled.handlers.compiling import CompiledHandler
from tiled.supervisor.state import consumers, programs
from tiled.supervisor.state.access import Access, Credentials
from tiled.supervisor.state.handover import HandOver
from tiled.supervisor.state.model import Change, ChannelHandler, Consumer, Lane, OpenChannel, State
from tiled.words import counted
from tiled.worker.commands import OWN_SOCKETS


def first_lanes(channel: OpenChannel) -> list[Lane]:
    return [Lane(channel, "first", shard) for shard in range(channel.config.shards)]


def with_handler(
    channel: OpenChannel, compiled: Mapping[str, CompiledHandler], access: Access
) -> OpenChannel:
    """The one that its config names, if any."""
    if not channel.config.handler:
        return channel
    writers = access.trusted if channel.allowed is None else channel.allowed
    return replace(channel, handler=ChannelHandler(compiled[channel.config.handler], writers))


def switch_off_handler(channel: OpenChannel, why: str) -> Change:
    assert channel.handler
    return Change([replace(channel, handler=replace(channel.handler, off_because=why))])


def names_an_interface(keys: dict[str, Any]) -> bool:
    """Of `bind`'s keys, before they are read."""
    listed = keys.get("groups")
    tables = [keys, *(listed if isinstance(listed, list) else [listed])]
    return any(isinstance(each, dict) and each.get("interface") for each in tables)


def check_bound(state: State, channel: OpenChannel, user: Credentials) -> None:
    """Whether `user` may open this channel beside the others."""
    config, limit = channel.config, state.access.config.user_channels
    try:
        check_channels([config], len(state.interfaces))
    except Invalid as error:
        raise ConfigError(f"bind: {error}") from None
    if state.channel_counts[user.uid] >= limit and not user.is_admin:
        raise InUse(
            f"user {user.uid} has {counted(limit, 'channel')}, which is user_channels. "
            "Close one, or raise that limit in [daemon]."
        )
    if config.name in state.channels:
        raise InUse(f"there is a channel named {config.name!r} already. Choose another name.")
    check_ports(state, channel, user, 0)


def check_ports(state: State, channel: OpenChannel, user: Credentials, had: int) -> None:
    """`had` is how many ports count for it already."""
    config, neighbours = channel.config, {}
    for port in config.every_port:
        for other in (each for each in state.on_port.of(port) if each.id != channel.id):
            # A more specific channel on another user's port would take that user's packets.
            if other.owner != user.uid and not user.is_admin:
                raise InUse(f"port {port} is in the channel {other.config.name!r}. Pick another.")
            neighbours[other.id] = other.config
    try:
        count = len(state.channels) + (config.name not in state.channels)
        check_totals(count, state.port_count - had + ports_counted(config))
        check_channels([*neighbours.values(), config], len(state.interfaces))
    except Invalid as error:
        raise InUse(str(error)) from None


def bind(
    state: State,
    channel: OpenChannel,
    keys: dict[str, Any],
    user: Credentials,
    now: int,
) -> Change:
    config = channel.config
    check_bound(state, channel, user)
    settled = {"name": config.name, "ports": list(config.ports) or None, "depth": config.depth}
    again = keys | settled | {"max_datagram": config.max_datagram}  # opens the very same one
    lanes = first_lanes(channel)
    owner = Consumer(channel, "consumer", user, (lanes[0],), now, bound=again)
    change = Change([channel], lanes, [owner])
    consumers.check_quotas(state, change)
    return change


def _needing_restart(old: Config, new: Config) -> Iterator[str]:
    for key in "run_dir", "user", "sandbox":
        if getattr(old.daemon, key) != getattr(new.daemon, key):
            yield f"daemon.{key}"
    if old.metrics != new.metrics:
        yield "metrics.listen"
    if [each.name for each in old.interface] != [each.name for each in new.interface]:
        yield "the list of interfaces"
        return
    for before, after in zip(old.interface, new.interface, strict=True):
        for key in before.__struct_fields__:
            if getattr(before, key) != getattr(after, key):
                yield f"interface.{before.name!r}.{key}"


def check_reloadable(old: Config, new: Config) -> None:
    if keys := list(_needing_restart(old, new)):
        raise ConfigError(
            f"a change of {', '.join(keys)} needs a restart, so nothing was reloaded. "
            "Restart the daemon, or undo that change."
        )


def _shape(channel: OpenChannel) -> object:
    """A channel whose shape changes gets new rings."""
    config = channel.config
    return config.shards, config.depth, config.max_datagram, channel.tiles


def reload(state: State, wanted: Sequence[OpenChannel], access: Access) -> Change:
    """`wanted` takes the place of every channel that has no owner."""
    bound = [each for each in state.channels.values() if each.owner is not None]
    try:
        check_channels([each.config for each in (*wanted, *bound)], len(state.interfaces))
    except Invalid as error:
        raise ConfigError(f"channel: {error}") from None

    change, staying = Change(access=access), {each.id: each for each in bound}
    staying[OWN_SOCKETS] = programs.own_channel(state)
    for new in wanted:
        old = state.channels.get(new.config.name)
        if old and _shape(old) == _shape(new):
            new = staying[old.id] = replace(new, id=old.id)
        else:
            change.lanes += (lanes := first_lanes(new))
            hand_over = HandOver(state, access, change, new, lanes)
            for consumer in state.consumers_of_channel.of(old.id) if old else ():
                hand_over.add(consumer)
        if new != old:
            change.channels.append(new)
    revoked = [
        each
        for each in state.consumers.values()
        if each.channel.id not in staying
        or not consumers.may_stay(state, access, staying[each.channel.id], each)
        or (each.bound and not access.may_bind(each.user))
        or (
            each.bound
            and not access.may_choose(each.user, staying[each.channel.id].config.fast_path)
        )
    ]
    ended = [each for each in state.channels.values() if each.id not in staying]
    return consumers.drop(state, change, revoked, ended)
