"""Everything that the daemon counts, as plain data. It reads shared memory and disturbs no tile."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import Any, Final

import msgspec

from tiled.abi.counters import PATHS
from tiled.abi.layout import ICMP_ERRORS, RX_DROPS, TX_DROPS, Ring
from tiled.abi.routes import NO_ROUTE, REASONS
from tiled.config import DaemonConfig
from tiled.errors import UnknownChannel
from tiled.supervisor.resources.attachments import Attachment
from tiled.supervisor.resources.memory import TileSegments
from tiled.supervisor.service import Service
from tiled.supervisor.serving import handlers
from tiled.supervisor.state.interfaces import Tile
from tiled.supervisor.state.model import Consumer, OpenChannel
from tiled.supervisor.workers.interface import KERNEL_ONLY, Interface

UPSTREAM_REASONS: Final = (
    "card_no_buffer",
    "card_error",
    "xdp_ring_full",
    "socket_full",
    "restart",
)
LOST_REASONS: Final = ("ring_full", "overwritten")


def _named(names: Iterable[str], counts: Iterable[int]) -> dict[str, int]:
    return dict(zip(names, counts, strict=False))


def _tile(interface: Interface, tile: Tile, own: TileSegments, in_slots: int) -> dict[str, Any]:
    counters, plan = own.counters, interface.plan
    in_slots += sum(Ring.at(ring.address).depth for ring in own.retired)
    # The way out is read before the way in, so that no sum seems to exceed its source.
    out = {
        "published": counters.published,
        "handled": counters.handled,
        "rx_dropped": _named(RX_DROPS, counters.rx_dropped),
        "tx_packets": (sent := _named(PATHS, counters.tx_packets)),
        "tx_dropped": (dropped := _named(TX_DROPS, counters.tx_dropped)),
    }
    received = _named(PATHS, counters.rx_packets)
    dropped["consumer_gone"] += counters.abandoned_sends
    return out | {
        "interface": interface.name,
        "tile": tile.number,
        "provider": plan.provider,
        "mode": interface.mode or "down",
        "cpu": plan.settings.cpus[tile.number] if plan.settings.cpus else None,
        "received": sum(received.values()),
        "accepted": counters.accepted + counters.abandoned_sends,
        "sent": sum(sent.values()),
        "rx_packets": received,
        "rx_bytes": _named(PATHS, counters.rx_bytes),
        "tx_bytes": _named(PATHS, counters.tx_bytes),
        "kernel_path_reasons": _named(REASONS[1:NO_ROUTE], list(counters.kernel_reasons)[1:]),
        "icmp_errors": _named(ICMP_ERRORS, counters.icmp_errors),
        "tunnelled": {"rx": counters.rx_tunnelled, "tx": counters.tx_tunnelled},
        "unfinished_checksums": counters.unfinished_checksums,
        "events": _named(plan.needs.events, counters.events),
        "busy_seconds": counters.busy_ns / 1e9,
        "batches": list(counters.batches),
        "sleeps": counters.sleeps,
        "naps": counters.naps,
        "max_delay_seconds": counters.nap_ns / 1e9,
        "missed_wakeups": counters.missed_wakeups,
        "consumer_wakeups": counters.consumer_wakeups,
        "huge_pages": own.segment.is_huge,
        "chunks": own.pool.owners(in_slots, has_card=interface.mode not in (None, KERNEL_ONLY)),
    }


def _interface(interface: Interface, socket_drops: int, daemon: DaemonConfig) -> dict[str, Any]:
    losses = interface.losses.by_reason() + Counter(socket_full=socket_drops)
    advice = interface.plan.advice(daemon) + interface.advice + interface.host_advice
    return {
        "name": interface.name,
        "provider": interface.plan.provider,
        "mode": interface.mode or "down",
        "trouble": interface.trouble,
        "offloads": interface.offloads,
        "advice": msgspec.to_builtins(advice),
        "carrier": interface.has_carrier,
        "gro": interface.plan.settings.gro,
        "wait": interface.plan.settings.wait,
        "worker_pid": interface.worker.pid if interface.worker else None,
        "restarts": interface.counters[0].restarts,
        "outage_seconds": interface.outage_seconds(),
        "rules": len(interface.steering.rules),
        "upstream_dropped": dict.fromkeys(UPSTREAM_REASONS, 0) | losses,
    }


def _consumer(consumer: Consumer, attachment: Attachment) -> dict[str, Any]:
    lost, unread = attachment.lost(), attachment.unread()
    has_shard = consumer.role in ("consumer", "observer") and not consumer.program
    return {
        "name": consumer.name,
        "program": consumer.program and consumer.program.name,
        "discarded": attachment.lost_by_socket()["unread"] if consumer.program else 0,
        "role": consumer.role,
        "state": consumer.state,
        "shard": consumer.lanes[0].shard if has_shard else None,
        "pid": None if consumer.state == "away" else consumer.user.pid,
        "uid": consumer.user.uid,
        "zero_copy": any(lane.swaps for lane in consumer.lanes),
        "lag": sum(waiting for waiting, _ in unread),
        "ring_fill": max((waiting / depth for waiting, depth in unread), default=0.0),
        "lost": {reason: lost[reason] for reason in LOST_REASONS},
    }


def _consumers(service: Service, channel: OpenChannel) -> Iterator[dict[str, Any]]:
    """A newcomer is left out until every tile has placed it, since packets pass it by till then."""
    consumers = service.state.consumers_of_channel.of(channel.id)
    for consumer in sorted(consumers, key=lambda each: each.made):
        attachment = service.holdings.attachments[consumer.id]
        if consumer.state != "attached" or min(attachment.cursors(), default=0) >= 0:
            yield _consumer(consumer, attachment)


def _subscriptions(service: Service, channel: OpenChannel) -> Iterator[dict[str, Any]]:
    made, holdings = channel.arrangement, service.holdings
    names = {index: name for name, index in made.indexes.items()}
    for key in made.sockets if channel.config.groups else ():
        if (index := holdings.sockets[key].count_index) is not None:
            counts = [holdings.tiles[tile].counters.groups[index] for tile in channel.tiles]
            yield {
                "group": key.place.address,
                "source": key.place.source,
                "port": key.place.port,
                "interface": names.get(key.place.device),
                "packets": sum(each.packets for each in counts),
                "last_arrival": max(each.last_arrival for each in counts) / 1e9 or None,
            }


def _channel(service: Service, channel: OpenChannel) -> dict[str, Any]:
    config, state, holdings = channel.config, service.state, service.holdings
    lanes = (lane for lane in state.lanes_of_channel.of(channel.id) if lane.kind == "first")
    firsts = [ring for lane in lanes for ring in holdings.headers(lane)]
    handler = handlers.status_of(service, channel)
    kept_back = sum(handler["verdicts"].values()) - handler["verdicts"]["pass"] if handler else 0
    return {
        "name": config.name,
        "ports": config.every_port,
        "address": config.address,
        "interface": config.interface,
        "groups": [group.group for group in config.groups],
        "subscriptions": list(_subscriptions(service, channel)),
        "depth": config.depth,
        "shards": config.shards,
        "max_datagram": config.max_datagram,
        "fast_path": config.fast_path,
        "firewall": msgspec.to_builtins(service.firewall.slow_decisions(channel)),
        "sources": None if config.sources is None else len(config.sources),
        "owner": channel.owner,
        "packets": sum(ring.head.load() + ring.dropped.load() for ring in firsts) + kept_back,
        "handler": handler,
        "consumers": list(_consumers(service, channel)),
        "lost_before": [
            {
                "shard": shard,
                "name": name,
                "lost": {reason: lost[reason] for reason in LOST_REASONS},
            }
            for (shard, name), lost in holdings.lost_before.get(channel.id, {}).items()
        ],
    }


async def firewall(service: Service, name: str | None) -> dict[str, Any]:
    """The answer to `tiled firewall`. When it is given, the tiles act on it."""
    await service.firewall.catch_up()
    for interface in list(service.interfaces.values()):
        await interface.synced()
    channels = service.state.channels
    if name is not None and name not in channels:
        raise UnknownChannel(f"there is no channel {name!r}. `tiled status` lists them.")
    return {
        "channels": [
            {
                "name": each.config.name,
                "fast_path": each.config.fast_path,
                "decisions": msgspec.to_builtins(service.firewall.decisions(each)),
            }
            for each in (channels.values() if name is None else [channels[name]])
        ]
    }


def snapshot(service: Service) -> dict[str, Any]:
    state, holdings, interfaces = service.state, service.holdings, service.interfaces.values()
    programs = service.programs.report()
    in_slots: Counter[Tile] = Counter()
    for lane in state.everything().lanes:
        in_slots.update(dict.fromkeys(lane.swaps, lane.channel.config.depth))
    drops, daemon = holdings.sockets.drops(), state.access.config
    return {
        "interfaces": [_interface(each, drops[each.name], daemon) for each in interfaces],
        "tiles": [
            _tile(each, tile, holdings.tiles[tile], in_slots[tile])
            for each in interfaces
            for tile in each.tiles
        ],
        "channels": [_channel(service, each) for each in state.channels.values()],
        **programs,
        "routes": service.mirror.statistics() if service.mirror else None,
    }
