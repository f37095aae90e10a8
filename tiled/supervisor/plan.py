"""From a config and this host to a provider for each interface and a size for each ring."""

import importlib
import os
import resource
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Protocol

from msgspec.structs import replace

from tiled.abi.counters import Counters
from tiled.abi.frames import CHUNK_SLACK
from tiled.abi.layout import PAGE, Slot
from tiled.config import ChannelConfig, Config, InterfaceConfig
from tiled.config.consistency import check_channels
from tiled.config.schema import MAX_DATAGRAM, MAX_DEPTH
from tiled.config.values import Invalid
from tiled.errors import ConfigError, ResourceError
from tiled.host import capabilities, numa_node, resolve_interface
from tiled.host.links import LinkInfo
from tiled.providers.base import Link, Needs
from tiled.shm import rings, segment
from tiled.shm.mapping import mib
from tiled.supervisor.state.interfaces import InterfacePlan, copy_lane_size, ring_size, serving

NO_INTERFACE: Final = InterfaceConfig("any", provider="socket")
FAST_PROVIDERS: Final = ("mlx5", "xdp")
ETHERNET_MTU: Final = 1500
IP_AND_UDP: Final = 28
LARGEST_SOCKET_CHUNK: Final = 9216  # a channel with larger datagrams gets copy rings
DEFAULT_DEPTHS: Final = tuple(1 << bits for bits in range(14, 5, -1))
ROOMY_DEPTH: Final = 1024  # below this, a default depth no longer leaves room for every consumer
DEFAULT_MEMORY: Final = 1 << 30


@dataclass
class Plan:
    interfaces: list[InterfacePlan]
    channels: list[ChannelConfig]  # with interface, depth and max_datagram settled
    memory_now: int
    memory_at_worst: int  # with every consumer that the config allows


class Links(Protocol):
    """The routing mirror, or a snapshot of the host."""

    def link(self, name: str) -> LinkInfo | None: ...


def probe_of(provider: str) -> Any:
    return importlib.import_module(f"tiled.providers.{provider}.probe")


def link_of(mirror: Links | None, name: str) -> Link | None:
    found = mirror.link(name) if mirror else None
    return Link(found.name, found.index, found.mtu, found.mac, found.members) if found else None


def _find_link(mirror: Links | None, name: str) -> Link:
    if link := link_of(mirror, resolve_interface(name)):
        return link
    raise ResourceError(f"the interface {name!r} has gone. `tiled devices` lists the others.")


def _socket_needs(channels: Sequence[ChannelConfig]) -> Needs:
    sizes = [channel.max_datagram or 0 for channel in channels]
    fitting = [size for size in sizes if size <= LARGEST_SOCKET_CHUNK]
    largest = max(fitting, default=ETHERNET_MTU - IP_AND_UDP)
    return Needs(rings.odd_stride(largest + CHUNK_SLACK), 0, 0, 0, pins_memory=False)


def choose_provider(
    settings: InterfaceConfig, link: Link, failed: Mapping[str, str], check_privilege: bool
) -> tuple[str, Needs | None, dict[str, str]]:
    passed_over = dict(failed)
    for provider in FAST_PROVIDERS:
        if settings.provider not in ("auto", provider) or provider in failed:
            continue
        try:
            needs: Needs = probe_of(provider).probe(link, settings)
            if check_privilege and capabilities.missing(needs.setup_capabilities):
                cure = capabilities.cure(needs.setup_capabilities)
                raise ResourceError(f"the {provider} provider lacks a capability. {cure}")
            return provider, needs, passed_over
        except ResourceError as error:
            if settings.provider != "auto":
                raise ResourceError(f"cannot use {provider} on {link.name}: {error}") from error
            passed_over[provider] = str(error)
    return "socket", None, passed_over


def _check_cpus(settings: InterfaceConfig) -> None:
    allowed = sorted(os.sched_getaffinity(0))
    if outside := [cpu for cpu in settings.cpus if cpu not in allowed]:
        # An isolated CPU is outside the default affinity, and yet may be used.
        for cpu in outside:
            try:
                os.sched_setaffinity(0, {cpu})
            except OSError:
                raise ResourceError(
                    f"{settings.name}: CPU {cpu} is not among those allowed to this process "
                    f"({', '.join(map(str, allowed))}). Change 'cpus', or allow it: "
                    f"`systemctl set-property tiled AllowedCPUs={cpu}` beside the others, or "
                    "--cpuset-cpus for a container. `lscpu -e` lists the host's CPUs."
                ) from None
            finally:
                os.sched_setaffinity(0, allowed)


def settle_channel(
    channel: ChannelConfig, links: Sequence[Link], mirror: Links | None
) -> ChannelConfig:
    """Fill in the interface's real name and the largest datagram."""
    named = {name: _find_link(mirror, name) for name in channel.every_interface}
    if channel.interface:
        links = list(dict.fromkeys(named[name] for name in channel.interfaces))
    if channel.interface or (len(links) == 1 and not channel.takes_unicast):
        names = tuple(link.name for link in links)
        channel = replace(channel, interface=names if len(names) > 1 else names[0])
    groups = (replace(g, interface=g.interface and named[g.interface].name) for g in channel.groups)
    channel = replace(channel, groups=tuple(groups))
    mtu = max((link.mtu for link in links), default=ETHERNET_MTU)
    return replace(
        channel, max_datagram=channel.max_datagram or min(mtu - IP_AND_UDP, MAX_DATAGRAM)
    )


def settle_ring_memory(channel: ChannelConfig, plans: Iterable[InterfacePlan]) -> ChannelConfig:
    """The greatest depth at which no ring of the channel takes more than it was given."""
    if channel.ring_memory is None:
        return channel
    strides = (each.needs.stride for each in serving(plans, channel) if each.swaps(channel))
    packet = Slot.SIZE + max([rings.copy_stride(channel.max_datagram or 0), *strides])
    if channel.ring_memory < packet:
        raise ConfigError(
            f"channel.{channel.name!r}.depth: one packet takes {packet} bytes. Give at least that."
        )
    depth = min(1 << (channel.ring_memory // packet).bit_length() - 1, MAX_DEPTH)
    return replace(channel, depth=depth, ring_memory=None)


def _measure(interfaces: list[InterfacePlan], channels: list[ChannelConfig]) -> Plan:
    now = later = 0
    for interface in interfaces:
        interface.ring_chunks = 0
    for channel in channels:
        for interface in serving(interfaces, channel):
            swaps = interface.swaps(channel)
            interface.ring_chunks += swaps * channel.shards * (channel.depth or 0)
            now += interface.settings.tiles * channel.shards * ring_size(channel, swaps=swaps)
        # Users who are not trusted get only copies: one each, and one for their observers.
        copies = channel.max_consumers + (1 if channel.allow else -1)
        later += copies * channel.shards * copy_lane_size(interfaces, channel)
    now += sum(
        each.settings.tiles * (each.pool.size + Counters.SIZE + 2 * PAGE) for each in interfaces
    )
    return Plan(interfaces, channels, now, now + later)


def pinned_size(interfaces: Sequence[InterfacePlan]) -> int:
    return sum(
        each.settings.tiles * (each.pool.size + each.needs.private_memory)
        for each in interfaces
        if each.needs.pins_memory
    )


def pin_limit() -> float:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[1]
    unlimited = limit == resource.RLIM_INFINITY or not capabilities.missing(["ipc_lock"])
    return float("inf") if unlimited else limit


def _fit(interfaces: list[InterfacePlan], channels: list[ChannelConfig], free: int) -> Plan:
    queues = sum(
        each.settings.tiles * each.pool.own_chunks * each.pool.stride for each in interfaces
    )
    for depth in DEFAULT_DEPTHS:
        plan = _measure(interfaces, [replace(each, depth=each.depth or depth) for each in channels])
        roomy = plan.memory_at_worst <= 0.9 * free or depth <= ROOMY_DEPTH
        pinnable = pinned_size(interfaces) <= 0.9 * pin_limit()
        if roomy and pinnable and plan.memory_now <= min(free // 2, DEFAULT_MEMORY + queues):
            break
    return plan


def _step_down(interface: InterfacePlan, channels: Sequence[ChannelConfig], free: int) -> bool:
    """Where `auto` has the choice, take a slower way whose pools are smaller."""
    provider, link, settings = interface.provider, interface.link, interface.settings
    if provider == "socket" or link is None:
        return False
    if needs := probe_of(provider).leaner(link, settings, interface.needs):
        interface.needs = needs
    elif settings.provider == "auto":
        interface.passed_over[provider] = (
            f"its pools need {mib(settings.tiles * interface.pool.size)}, and {segment.SHM} has "
            f"{mib(free)} free. Enlarge that, or lower rx_depth."
        )
        interface.provider, interface.needs = "socket", _socket_needs(channels)
    return bool(needs) or interface.provider == "socket"


def make_plan(
    config: Config,
    mirror: Links | None,
    *,
    failed: Mapping[str, Mapping[str, str]] | None = None,
    reclaimable: int = 0,
    to_run: bool = True,
) -> Plan:
    """`failed` names, for each interface, the providers that `auto` has tried in vain.

    `reclaimable` is shared memory that an earlier daemon left. Unless `to_run`, the plan is for
    someone else to run, and this process's privileges and limits are not held against it.
    """
    links = [_find_link(mirror, each.name) for each in config.interface]
    channels = [settle_channel(each, links, mirror) for each in config.channel]
    try:
        if len({link.name for link in links}) < len(links):
            raise Invalid("two [[interface]]s name the same one. Keep one of them.")
        check_channels(channels, len(links))
    except Invalid as error:
        raise ConfigError(str(error)) from None

    interfaces = []
    for written, link in zip(config.interface, links, strict=True):
        settings = replace(written, name=link.name)
        _check_cpus(settings)
        strict = to_run or settings.provider == "auto"
        provider, needs, why = choose_provider(
            settings, link, (failed or {}).get(link.name, {}), strict
        )
        needs = needs or _socket_needs(channels)
        interfaces.append(InterfacePlan(settings, link, provider, needs, why, numa_node(link.name)))
    interfaces = interfaces or [
        InterfacePlan(NO_INTERFACE, None, "socket", _socket_needs(channels))
    ]

    free = segment.space()[1] + reclaimable
    sizes = []
    while True:
        plan = _fit(interfaces, [settle_ring_memory(each, interfaces) for each in channels], free)
        if plan.memory_now <= free or segment.huge_page_folders():
            return plan
        sizes.append(plan.memory_now)
        largest_first = sorted(interfaces, key=lambda each: -each.settings.tiles * each.pool.size)
        if not any(_step_down(each, channels, free) for each in largest_first):
            raise segment.no_space("this config", sizes[0])


def check_pinning(interface: InterfacePlan) -> None:
    needed = pinned_size([interface])
    if needed > pin_limit():
        raise ResourceError(
            f"cannot pin the pools of {interface.settings.name}: they need {mib(needed)}, but the "
            f"locked-memory limit is {mib(int(pin_limit()))}. Raise LimitMEMLOCK in the systemd "
            "unit (`ulimit -l unlimited` in root's shell), or lower a channel's depth or rx_depth."
        )
