"""Decides on the joins and leaves of a channel from `bind`.

Groups of different addresses never clash. So a join or a leave is usually decided, and carried out,
on the `Part` of the channel that has its addresses, at a cost that hardly grows with the rest.
"""

from collections.abc import Container, Sequence
from dataclasses import replace
from typing import Any, Final

from msgspec import structs

from tiled.config import ChannelConfig
from tiled.config.consistency import check_channel, check_channels, check_totals, ports_counted
from tiled.config.groups import groups
from tiled.config.schema import Group
from tiled.config.values import Invalid
from tiled.errors import ChannelClosed, ConfigError
from tiled.routing.host import packed
from tiled.supervisor.state.access import Credentials
from tiled.supervisor.state.arrangement import arrange_part, with_part_replaced
from tiled.supervisor.state.channels import check_ports
from tiled.supervisor.state.model import Change, Consumer, OpenChannel, Part, State

LARGEST_PART: Final = 64  # addresses


def owner_of(state: State, id: str, user: Credentials) -> Consumer:
    consumer = state.consumers.get(id)
    if consumer is None or consumer.user.uid != user.uid:
        raise ChannelClosed("the daemon has no such attachment of this user. Try again.")
    if not consumer.bound:
        raise ConfigError(
            "only a channel from `bind` can join and leave. For one in the config, change its "
            "'groups' and run `tiled reload`."
        )
    return consumer


def _read(written: Any, *, join: bool) -> tuple[Group, ...]:
    try:
        return groups(written)
    except Invalid as error:
        raise ConfigError(f"{'join' if join else 'leave'}: {error}") from None


def _table(group: Group) -> dict[str, Any]:
    return {key: value for key, value in structs.asdict(group).items() if value}


def _groups_after(before: Sequence[Group], named: Sequence[Group], *, join: bool) -> list[Group]:
    if join:
        return list(dict.fromkeys((*before, *named)))
    left, by_address = dict.fromkeys(before), dict[str, list[Group]]()
    for each in left:
        by_address.setdefault(each.group, []).append(each)
    for gone in named:
        wanted, candidates = _table(gone).items(), by_address.get(gone.group, ())
        matching = [each for each in candidates if each in left and wanted <= _table(each).items()]
        if not matching:
            raise ConfigError(f"leave: the channel has not joined {gone.group} in that way.")
        for each in matching:
            del left[each]
    return list(left)


def keys_after(state: State, owner: Consumer, written: Any, *, join: bool) -> dict[str, Any]:
    """The keys that open the owner's channel with these groups, or without them."""
    keys = owner.bound or {}
    before, named = (_read(each, join=join) for each in (keys.get("groups") or [], written))
    tables = [_table(each) for each in _groups_after(before, named, join=join)]
    unicast = state.channels[owner.channel.config.name].config.takes_unicast
    return keys | {"groups": tables, "unicast": unicast}


def regroup(state: State, owner: Consumer, new: OpenChannel, keys: dict[str, Any]) -> Change:
    """Decides on the whole channel."""
    old = state.channels[new.config.name]
    new = replace(
        new,
        id=old.id,
        keys_list_groups=keys.get("groups") == [*map(_table, new.config.groups)]
        and "unicast" in keys,
    )
    check_ports(state, new, owner.user, ports_counted(old.config))
    return Change([new], relabelled=[replace(owner, bound=keys)])


def _with_only(config: ChannelConfig, addresses: Container[str]) -> ChannelConfig:
    some = tuple([each for each in config.groups if each.group in addresses])
    return structs.replace(config, groups=some, unicast=False, address=None, sources=None)


def _fits(state: State, old: OpenChannel, before: ChannelConfig, after: ChannelConfig) -> bool:
    addresses = {each.group for each in after.groups}
    neighbours = {each.id: each for port in after.every_port for each in state.on_port.of(port)}
    others = [_with_only(each.config, addresses) for id, each in neighbours.items() if id != old.id]
    try:
        check_totals(0, state.port_count - ports_counted(before) + ports_counted(after))
        check_channels([*others, check_channel(after)] if addresses else [], len(state.interfaces))
    except Invalid:
        return False
    return True


def regroup_part(state: State, owner: Consumer, written: Any, *, join: bool) -> Change | None:
    """None if more than that part would change, or if `regroup` has a refusal to word."""
    old, named = state.channels[owner.channel.config.name], _read(written, join=join)
    addresses, whole, keys = {each.group for each in named}, old.arrangement, owner.bound or {}
    is_known = all(each.interface in whole.indexes for each in named if each.interface)
    if not (old.keys_list_groups and is_known and len(addresses) <= LARGEST_PART):
        return None
    before = _with_only(old.config, addresses)
    wanted = _groups_after(before.groups, named, join=join)
    after = structs.replace(before, groups=tuple(wanted))
    if (old.config.sources and not join) or not _fits(state, old, before, after):
        return None
    every, tables = list(old.config.groups), list(keys["groups"])
    for each in set(before.groups).difference(wanted):
        del tables[place := every.index(each)], every[place]
    every += wanted[len(before.groups) :]
    tables += map(_table, wanted[len(before.groups) :])
    config = structs.replace(old.config, groups=tuple(every))
    parts = [arrange_part(whole, each) for each in (before, after)]
    arrangement = with_part_replaced(whole, *parts)
    if not arrangement or (ports := config.every_port) != old.config.every_port:
        return None
    part = Part(
        frozenset(map(packed, addresses)),
        replace(old, config=before, arrangement=parts[0]),
        replace(old, config=after, arrangement=parts[1]),
        ports,
    )
    new = replace(old, config=config, arrangement=arrangement)
    return Change([new], relabelled=[replace(owner, bound=keys | {"groups": tables})], part=part)
