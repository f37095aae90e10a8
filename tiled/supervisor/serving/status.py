"""Everything that the daemon counts, as plain data. It reads shared memory and disturbs no tile."""

from collections import Counter
from collections.abc import Iterable
from typing import Any, Final

import msgspec

from tiled.abi.counters import PATHS
from tiled.abi.layout import RX_DROPS, TX_DROPS, Ring
from tiled.config import DaemonConfig
from tiled.routing.answer import NO_ROUTE, REASONS
from tiled.supervisor.channels import Channels
from tiled.supervisor.resources.memory import TileSegments
from tiled.supervisor.state.channel import Channel, Consumer
from tiled.supervisor.workers.interface import KERNEL_ONLY, Interface

UPSTREAM_REASONS: Final = ("card_no_buffer", "card_error", "xdp_ring_full", "socket_full")
LOST_REASONS: Final = ("ring_full", "overwritten")


def _named(names: Iterable[str], counts: Iterable[int]) -> dict[str, int]:
    return dict(zip(names, counts, strict=False))


def _tile(interface: Interface, tile: TileSegments, in_slots: int) -> dict[str, Any]:
    books, plan = tile.books, interface.plan
    in_slots += sum(Ring.at(ring.address).depth for ring in tile.retired)
    # The way out is read before the way in, so that no sum seems to exceed its source.
    out = {
        "published": books.published,
        "rx_dropped": _named(RX_DROPS, books.rx_dropped),
        "tx_packets": (sent := _named(PATHS, books.tx_packets)),
        "tx_dropped": _named(TX_DROPS, books.tx_dropped),
    }
    received = _named(PATHS, books.rx_packets)
    has_card = interface.mode not in (None, KERNEL_ONLY)
    with_card = plan.needs.tx_chunks + has_card * plan.needs.rx_chunks
    return out | {
        "interface": interface.name,
        "tile": tile.number,
        "provider": plan.provider,
        "mode": interface.mode or "down",
        "cpu": plan.settings.cpus[tile.number] if plan.settings.cpus else None,
        "received": sum(received.values()),
        "accepted": books.accepted,
        "sent": sum(sent.values()),
        "rx_packets": received,
        "rx_bytes": _named(PATHS, books.rx_bytes),
        "tx_bytes": _named(PATHS, books.tx_bytes),
        "kernel_path_reasons": _named(REASONS[1:NO_ROUTE], list(books.kernel_reasons)[1:]),
        "tunnelled": {"rx": books.rx_tunnelled, "tx": books.tx_tunnelled},
        "unfinished_checksums": books.unfinished_checksums,
        "events": _named(plan.needs.events, books.events),
        "busy_seconds": books.busy_ns / 1e9,
        "batches": list(books.batches),
        "sleeps": books.sleeps,
        "missed_wakeups": books.missed_wakeups,
        "consumer_wakeups": books.consumer_wakeups,
        "huge_pages": tile.pool.is_huge,
        "chunks": {
            "total": tile.chunks,
            "card": with_card,
            "slots": in_slots,
            "free": tile.chunks - with_card - in_slots,
        },
    }


def _interface(interface: Interface, socket_drops: int, daemon: DaemonConfig) -> dict[str, Any]:
    losses = interface.upstream_losses() + Counter(socket_full=socket_drops)
    return {
        "name": interface.name,
        "provider": interface.plan.provider,
        "mode": interface.mode or "down",
        "trouble": interface.trouble,
        "offloads": interface.offloads,
        "advice": msgspec.to_builtins(interface.plan.advice(daemon) + interface.advice),
        "wait": interface.plan.settings.wait,
        "worker_pid": interface.worker.pid if interface.worker else None,
        "restarts": interface.tiles[0].books.restarts,
        "outage_seconds": interface.outage_seconds(),
        "rules": len(interface.steering.rules),
        "upstream_dropped": dict.fromkeys(UPSTREAM_REASONS, 0) | losses,
    }


def _consumer(consumer: Consumer) -> dict[str, Any]:
    label, held = consumer.label, consumer.holds_lane
    lost = consumer.lost() if held else Counter()
    rows = zip(consumer.lanes[0].headers(), consumer.cursors(), strict=True) if held else ()
    fills = [(ring.head.load() - cursor) / ring.depth for ring, cursor in rows if cursor >= 0]
    return {
        "name": label.name,
        "role": label.role,
        "state": consumer.state,
        "shard": consumer.lanes[0].shard if label.role in ("consumer", "observer") else None,
        "pid": None if consumer.state == "away" else label.pid,
        "uid": label.uid,
        "zero_copy": any(lane.shows_a_pool for lane in consumer.lanes),
        "lag": consumer.lag() if held else 0,
        "ring_fill": min(max(fills, default=0.0), 1.0),
        "lost": {reason: lost[reason] for reason in LOST_REASONS},
    }


def _channel(channel: Channel) -> dict[str, Any]:
    config = channel.config
    firsts = [ring for lane in channel.lanes if lane.kind == "first" for ring in lane.headers()]
    return {
        "name": config.name,
        "ports": config.ports,
        "address": config.address,
        "interface": config.interface,
        "groups": [group.group for group in config.groups],
        "depth": config.depth,
        "shards": config.shards,
        "max_datagram": config.max_datagram,
        "owner": channel.owner,
        "packets": sum(ring.head.load() + ring.dropped.load() for ring in firsts),
        "consumers": [_consumer(each) for each in channel.consumers],
        "lost_before": [
            {
                "shard": shard,
                "name": name,
                "lost": {reason: lost[reason] for reason in LOST_REASONS},
            }
            for (shard, name), lost in channel.lost_before.items()
        ],
    }


def snapshot(channels: Channels, daemon: DaemonConfig) -> dict[str, Any]:
    in_slots: Counter[TileSegments] = Counter()
    for lane in (lane for channel in channels.by_name.values() for lane in channel.lanes):
        for tile, segment in lane.rings.items():
            ring = Ring.at(segment.address)
            in_slots[tile] += 0 if ring.stride else ring.depth
    drops, interfaces = channels.sockets.drops(), channels.interfaces
    return {
        "interfaces": [_interface(each, drops[each.name], daemon) for each in interfaces],
        "tiles": [_tile(each, tile, in_slots[tile]) for each in interfaces for tile in each.tiles],
        "channels": [_channel(each) for each in channels.by_name.values()],
        "routes": channels.mirror.statistics() if channels.mirror else None,
    }
