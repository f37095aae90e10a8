"""A status snapshot, as Prometheus metrics. docs/metrics.md explains each."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import accumulate
from typing import Any, Final

from prometheus_client import Metric, generate_latest
from prometheus_client.registry import Collector

from tiled.supervisor.serving.status import LOST_REASONS

Status = dict[str, Any]
MOST_GROUPS: Final = 512  # that get series, so that a large feed cannot swamp Prometheus

HELP: Final = {
    "rx_packets_total": "Packets that tiles received, whether published or dropped.",
    "rx_bytes_total": "UDP payload bytes that tiles received.",
    "tx_packets_total": "Packets that tiles sent.",
    "tx_bytes_total": "UDP payload bytes that tiles sent.",
    "published_packets_total": "Received packets that at least one ring took.",
    "handled_packets_total": "Received packets that a handler dropped, answered or forwarded.",
    "accepted_packets_total": "Packets that tiles took from consumers, whether sent or dropped.",
    "dropped_packets_total": "Packets that tiles dropped.",
    "upstream_dropped_packets_total": (
        "Packets lost before they reached a tile. With gro = true, socket_full is a lower bound."
    ),
    "icmp_errors_total": "ICMP errors that came back for packets that were sent.",
    "kernel_path_packets_total": "Packets sent by the kernel path, by why.",
    "tunnel_packets_total": "Packets that the fast path unwrapped from or wrapped in GRE.",
    "unfinished_checksum_packets_total": "Packets from veth or virtio with an unfinished checksum.",
    "provider_events_total": "Events that the provider counts.",
    "tile_info": "Always 1. The labels say how the tile is served.",
    "tile_busy_seconds_total": "Time in turns of the loop that moved packets.",
    "tile_sleeps_total": "Times that the tile slept, and so woke.",
    "tile_naps_total": "Times that the tile let a steady stream gather.",
    "tile_max_delay_seconds": "How long it may: max_delay, as far as its buffers allow.",
    "tile_missed_wakeups_total": "Times that frames were waiting when a sleep timed out.",
    "consumer_wakeups_total": "Times that the tile woke a consumer.",
    "rx_batch_packets": "Packets in each batch received.",
    "chunks": "Chunks of the tile's pool, by who has them.",
    "worker_restarts_total": "Times that the interface's worker was replaced.",
    "outage_seconds_total": "Time with no tile serving the interface.",
    "carrier": "1 while the interface is up and has a carrier.",
    "steering_rules": "Rules that send packets to the fast path.",
    "channel_packets_total": "Packets for the channel, whether its rings took them or not.",
    "channel_firewall_path": "1 for the worst path that the firewall leaves a channel's datagrams.",
    "handler_packets_total": "Packets for the channel's handler, by what became of them.",
    "handler_off": "1 while the handler is switched off, and its packets are dropped.",
    "group_packets_total": "Packets for one group, source and port on one interface.",
    "group_last_packet_timestamp_seconds": "When the last of them came; 0 if none has.",
    "groups_without_series": "Groups beyond those that have series of their own.",
    "channel_consumers": "Attached consumers, without observers.",
    "channel_observers": "Attached observers and captures.",
    "consumer_lag_packets": "Packets published and not yet released.",
    "consumer_ring_fill_ratio": "How full the consumer's fullest ring is.",
    "consumer_lost_packets_total": "Packets that the consumer missed.",
    "program_lost_packets_total": "Packets that a program under tiled exec lost.",
    "program_sockets": "Its open sockets, by their path.",
    "route_entries": "Entries in the mirror of the kernel's tables.",
    "route_rebuilds_total": "Times that the mirror was rebuilt.",
    "route_mirror_behind": "1 while the mirror is behind, and packets leave by the kernel path.",
    "route_mirror_bytes": "Memory that the mirror uses.",
    "build_info": "Always 1. The label is the daemon's version.",
    "reloads_total": "Reloads of the config.",
    "refused_requests_total": "Control requests that were refused.",
}


class _Families(Collector):
    def __init__(self) -> None:
        self._families = {}
        for name, text in HELP.items():
            kind = "counter" if name.endswith("_total") else "gauge"
            kind = "histogram" if name == "rx_batch_packets" else kind
            self._families[name] = Metric(f"tiled_{name.removesuffix('_total')}", text, kind)

    def add(self, name: str, value: float, labels: dict[str, str], suffix: str = "") -> None:
        self._families[name].add_sample(f"tiled_{name}{suffix}", labels, value)

    def add_each(
        self, name: str, label: str, values: dict[str, int], labels: dict[str, str]
    ) -> None:
        for key, value in values.items():
            self.add(name, value, labels | {label: key})

    def collect(self) -> Iterator[Metric]:
        return (family for family in self._families.values() if family.samples)


def _add_tile(out: _Families, tile: Status) -> None:
    labels = {"interface": tile["interface"], "tile": str(tile["tile"])}
    for name in "rx_packets", "rx_bytes", "tx_packets", "tx_bytes":
        out.add_each(f"{name}_total", "path", tile[name], labels)
    for direction in "rx", "tx":
        dropped = tile[f"{direction}_dropped"]
        out.add_each("dropped_packets_total", "reason", dropped, labels | {"direction": direction})
    out.add_each("kernel_path_packets_total", "reason", tile["kernel_path_reasons"], labels)
    out.add_each("icmp_errors_total", "reason", tile["icmp_errors"], labels)
    out.add_each("tunnel_packets_total", "direction", tile["tunnelled"], labels)
    out.add_each("provider_events_total", "event", tile["events"], labels)
    out.add_each(
        "chunks", "owner", {key: tile["chunks"][key] for key in ("card", "slots", "free")}, labels
    )
    out.add("tile_info", 1, labels | {"provider": tile["provider"], "mode": tile["mode"]})
    out.add("published_packets_total", tile["published"], labels)
    out.add("handled_packets_total", tile["handled"], labels)
    out.add("accepted_packets_total", tile["accepted"], labels)
    out.add("unfinished_checksum_packets_total", tile["unfinished_checksums"], labels)
    out.add("tile_busy_seconds_total", tile["busy_seconds"], labels)
    out.add("tile_sleeps_total", tile["sleeps"], labels)
    out.add("tile_naps_total", tile["naps"], labels)
    out.add("tile_max_delay_seconds", tile["max_delay_seconds"], labels)
    out.add("tile_missed_wakeups_total", tile["missed_wakeups"], labels)
    out.add("consumer_wakeups_total", tile["consumer_wakeups"], labels)

    bounds = [*(f"{1 << bits}.0" for bits in range(len(tile["batches"]) - 1)), "+Inf"]
    for bound, count in zip(bounds, accumulate(tile["batches"]), strict=True):
        out.add("rx_batch_packets", count, labels | {"le": bound}, "_bucket")
    out.add("rx_batch_packets", sum(tile["batches"]), labels, "_count")
    out.add("rx_batch_packets", tile["received"] - tile["rx_packets"]["local"], labels, "_sum")


def _add_channel(out: _Families, channel: Status) -> None:
    labels = {"channel": channel["name"]}
    roles = Counter(each["role"] for each in channel["consumers"] if each["state"] == "attached")
    out.add("channel_packets_total", channel["packets"], labels)
    out.add("channel_consumers", roles["consumer"], labels)
    out.add("channel_observers", roles["observer"] + roles["capture"], labels)
    if handler := channel["handler"]:
        out.add_each("handler_packets_total", "verdict", handler["verdicts"], labels)
        out.add("handler_off", int(handler["off_because"] is not None), labels)
    for direction in "in", "out":
        paths = {each["path"] for each in channel["firewall"] if each["direction"] == direction}
        worst = next((each for each in ("closed", "kernel", "partial") if each in paths), "fast")
        out.add("channel_firewall_path", 1, labels | {"direction": direction, "path": worst})

    rows: defaultdict[tuple[int, str], list[Status]] = defaultdict(list)
    rows.update({(shard, "unnamed"): [] for shard in range(channel["shards"])})
    holders = [each for each in channel["consumers"] if each["role"] == "consumer"]
    holders = [each for each in holders if not each["program"]]  # those go by their names
    for row in (*holders, *channel["lost_before"]):
        rows[row["shard"], row["name"] or "unnamed"].append(row)
    for (shard, name), same in rows.items():
        own = labels | {"shard": str(shard), "consumer": name}
        out.add("consumer_lag_packets", max((row.get("lag", 0) for row in same), default=0), own)
        out.add(
            "consumer_ring_fill_ratio",
            max((row.get("ring_fill", 0) for row in same), default=0),
            own,
        )
        for reason in LOST_REASONS:
            lost = sum(row["lost"][reason] for row in same)
            out.add("consumer_lost_packets_total", lost, own | {"reason": reason})


def _add_groups(out: _Families, channels: list[Status]) -> None:
    rows = [(each["name"], row) for each in channels for row in each["subscriptions"]]
    for name, row in rows[:MOST_GROUPS]:
        labels = {key: str(row[key] or "") for key in ("group", "source", "port", "interface")}
        labels["channel"] = name
        out.add("group_packets_total", row["packets"], labels)
        out.add("group_last_packet_timestamp_seconds", row["last_arrival"] or 0, labels)
    out.add("groups_without_series", len(rows[MOST_GROUPS:]), {})


def _add_programs(out: _Families, status: Status) -> None:
    """By name alone, so that no port or process makes a new series."""
    paths = Counter((each["program"], each["path"]) for each in status["sockets"])
    for program in status["programs"]:
        labels = {"program": program["name"]}
        out.add_each("program_lost_packets_total", "reason", program["lost"], labels)
        counts = {path: paths[program["name"], path] for path in ("fast", "channel", "kernel")}
        out.add_each("program_sockets", "path", counts, labels)


def render(status: Status) -> bytes:
    out = _Families()
    for tile in status["tiles"]:
        _add_tile(out, tile)
    for interface in status["interfaces"]:
        labels = {"interface": interface["name"]}
        out.add_each(
            "upstream_dropped_packets_total", "reason", interface["upstream_dropped"], labels
        )
        out.add("worker_restarts_total", interface["restarts"], labels)
        out.add("outage_seconds_total", interface["outage_seconds"], labels)
        out.add("carrier", int(interface["carrier"]), labels)
        out.add("steering_rules", interface["rules"], labels)
    for channel in status["channels"]:
        _add_channel(out, channel)
    _add_groups(out, status["channels"])
    _add_programs(out, status)
    if routes := status["routes"]:
        out.add_each("route_entries", "table", routes["entries"], {})
        out.add_each("route_rebuilds_total", "cause", routes["rebuilds"], {})
        out.add("route_mirror_behind", int(routes["behind"]), {})
        out.add("route_mirror_bytes", routes["bytes"], {})
    out.add("build_info", 1, {"version": status["version"]})
    out.add_each("reloads_total", "result", status["reloads"], {})
    out.add("refused_requests_total", status["refused_requests"], {})
    return generate_latest(out)
