"""Checks that involve more than one key."""

import ipaddress
from collections import Counter
from collections.abc import Iterable, Iterator

from tiled.config import schema
from tiled.config.schema import ChannelConfig, Config, InterfaceConfig, PayloadField
from tiled.config.values import Invalid
from tiled.words import counted

EVERY_ADDRESS = ("0.0.0.0", "::")


def check_interface(interface: InterfaceConfig) -> InterfaceConfig:
    if interface.cpus and len(interface.cpus) != interface.tiles:
        raise Invalid(
            f"it has {counted(len(interface.cpus), 'CPU')} for {counted(interface.tiles, 'tile')}. "
            "Give one for each tile.",
            "cpus",
        )
    return interface


def _check_sources(channel: ChannelConfig, sources: tuple[str, ...]) -> None:
    if not sources:
        raise Invalid("the list is empty, so nothing could arrive. Remove the key.", "sources")
    networks = [each for each in map(ipaddress.ip_network, sources) if not each.is_multicast]
    if not networks:
        raise Invalid("no datagram comes from a group. Move those to 'groups'.", "sources")
    anyone = [*unicast_addresses(channel), *(g.group for g in channel.groups if not g.source)]
    versions = {ipaddress.ip_address(each).version for each in anyone}
    named = [ipaddress.ip_address(each.source) for each in channel.groups if each.source]
    if (versions or named) and not any(
        each.version in versions or any(one in each for one in named) for each in networks
    ):
        takes = [*(f"IPv{version}" for version in sorted(versions)), *map(str, named[:3])]
        raise Invalid(
            f"none of them can match: the channel takes datagrams only from {', '.join(takes)}. "
            "Add such a network, or change its 'address' or 'groups'.",
            "sources",
        )


def check_channel(channel: ChannelConfig) -> ChannelConfig:
    ports, interfaces = len(channel.ports), len(channel.interfaces) or 1
    most = sum(
        (1 if g.port else ports) * (1 if g.interface else interfaces) for g in channel.groups
    )
    # Repeats are left out of the true count, but a join can be written in only four ways.
    check_totals(1, most if most > 4 * schema.MAX_PORTS else ports_counted(channel))
    if not channel.ports and (channel.takes_unicast or not all(g.port for g in channel.groups)):
        cure = ", or give each group its port" * (not channel.takes_unicast)
        raise Invalid(f"the key 'ports' is missing. Add it{cure}.")
    if channel.address and not channel.takes_unicast:
        raise Invalid("it is false, and yet there is an 'address'. Remove one.", "unicast")
    from_anyone = {each for each in channel.subscriptions if not each.source}
    for each in channel.subscriptions:
        if each.source and each._replace(source=None) in from_anyone:
            raise Invalid(f"{each.group} is there with and without a source. Keep one.", "groups")
    for group in channel.groups:
        if channel.interfaces and group.interface not in (None, *channel.interfaces):
            raise Invalid(f"{group.interface!r} is not in the channel's 'interface'.", "groups")
        if group.source and (":" in group.source) != (":" in group.group):
            raise Invalid(f"{group.group} and {group.source} are of different families.", "groups")
    address = ipaddress.ip_address(channel.address or "::")
    if address.version == 6 and address.is_link_local and not channel.interface:
        raise Invalid(f"{address} is link-local. Add the key 'interface'.", "address")
    field = channel.shard_by
    if isinstance(field, PayloadField) and field.shift >= 8 * field.bytes:
        raise Invalid(f"a shift of {field.shift} leaves none of {field.bytes} bytes.", "shard_by")
    if channel.sources is not None:
        _check_sources(channel, channel.sources)
    return channel


def unicast_addresses(channel: ChannelConfig) -> tuple[str, ...]:
    if not channel.takes_unicast:
        return ()
    return (channel.address,) if channel.address else EVERY_ADDRESS


def _claims(channel: ChannelConfig) -> Iterator[tuple[tuple[int, str], str | None, str | None]]:
    """Each port and destination that the channel takes, from which source, and where."""
    for address in unicast_addresses(channel):
        for port in channel.ports:
            for name in channel.interfaces or [None]:
                yield (port, address), None, name
    for group, source, port, name in channel.subscriptions:
        yield (port, group), source, name


def ports_counted(channel: ChannelConfig) -> int:
    unicast = len(channel.ports) * channel.takes_unicast * (len(channel.interfaces) or 1)
    return unicast + len(channel.subscriptions)


def check_totals(channels: int, ports: int) -> None:
    if ports > schema.MAX_PORTS or channels > schema.MAX_CHANNELS:
        raise Invalid(
            f"{counted(channels, 'channel has', 'channels have')} {counted(ports, 'port')}, "
            "counted once for each group. "
            f"The limits are {schema.MAX_CHANNELS} channels and {schema.MAX_PORTS} ports."
        )


def check_channels(channels: Iterable[ChannelConfig], interfaces: int) -> None:
    """No two have one name or would take one datagram, and together they are within limits."""
    channels = list(channels)
    for name, count in Counter(channel.name for channel in channels).items():
        if count > 1:
            raise Invalid(f"there are {count} channels named {name!r}. Rename all but one.")
    check_totals(len(channels), sum(map(ports_counted, channels)))
    taken: dict[tuple[int, str], list[tuple[ChannelConfig, str | None, str | None]]] = {}
    for channel in channels:
        if interfaces > 1 and not all(each.interface for each in channel.subscriptions):
            raise Invalid(f"{channel.name!r} has groups. Add 'interface' to say where to join.")
        for key, source, where in _claims(channel):
            for other, other_source, elsewhere in taken.setdefault(key, []):
                is_group = key[1] not in unicast_addresses(channel)
                anywhere = is_group and None in (where, elsewhere)
                same_source = source == other_source or None in (source, other_source)
                if same_source and (where == elsewhere or anywhere):
                    raise Invalid(
                        f"port {key[0]} is in both {other.name!r} and {channel.name!r}. Take it "
                        "out of one, or give them different addresses, interfaces or groups."
                    )
            taken[key].append((channel, source, where))


def check_config(config: Config) -> Config:
    for name, count in Counter(interface.name for interface in config.interface).items():
        if count > 1:
            raise Invalid(f"{name!r} is there {count} times. Keep one.", "interface")
    tiles = sum(interface.tiles for interface in config.interface)
    if tiles > schema.MAX_TILES:
        raise Invalid(f"there are {tiles} tiles, and the limit is {schema.MAX_TILES}.", "interface")
    try:
        check_channels(config.channel, len(config.interface))
    except Invalid as error:
        raise Invalid(error.cause, "channel") from None
    return config
