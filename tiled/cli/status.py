"""tiled status"""

import time
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import msgspec
from rich.console import Console
from rich.table import Table
from rich.text import Text

from tiled.abi.handlers import OUTCOMES
from tiled.abi.protocol import Status
from tiled.cli.options import ConfigFile, Flag, Json, RunDir, print_json, run_dir_of
from tiled.client import control
from tiled.firewall.report import Decision
from tiled.providers.base import Advice

Row = dict[str, Any]
RATE_SECONDS = 0.2
TILE_HEADINGS = "tile", "provider", "received", "rx/s", "sent", "tx/s", "kernel rx / tx"


def table(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> Table:
    """Numbers go to the right, and text stays text."""
    rows = list(rows)
    table = Table(box=None, pad_edge=False, header_style="bold")
    for column, heading in enumerate(headings):
        numeric = all(isinstance(row[column], int) for row in rows)
        table.add_column(heading, justify="right" if numeric else "left", overflow="fold")
    for row in rows:
        table.add_row(*(Text(f"{cell:,}" if isinstance(cell, int) else str(cell)) for cell in row))
    return table


def _rate(now: int, before: int, seconds: float) -> int:
    return max(0, round((now - before) / seconds))


def _kernel_share(by_path: dict[str, int]) -> str:
    """Only none and all are shown as 0% and 100%."""
    kernel, total = by_path["kernel"], sum(by_path.values())
    if not total:
        return "-"
    percent = round(100 * kernel / total)
    if 0 < kernel < total and percent in (0, 100):
        return ">99%" if percent else "<1%"
    return f"{percent}%"


def _tiles(status: Row, earlier: Row) -> Iterator[Sequence[object]]:
    seconds = status["uptime_seconds"] - earlier["uptime_seconds"]
    for tile, before in zip(status["tiles"], earlier["tiles"], strict=False):
        rates = [_rate(tile[key], before[key], seconds) for key in ("received", "sent")]
        name, served = f"{tile['interface']}/{tile['tile']}", f"{tile['provider']} ({tile['mode']})"
        shares = " / ".join(_kernel_share(tile[key]) for key in ("rx_packets", "tx_packets"))
        yield name, served, tile["received"], rates[0], tile["sent"], rates[1], shares


def _drops(status: Row) -> Iterator[tuple[str, str, str, int]]:
    for interface in status["interfaces"]:
        for reason, count in interface["upstream_dropped"].items():
            note = " (a lower bound)" * (reason == "socket_full" and interface.get("gro", True))
            yield interface["name"], "upstream", reason + note, count
    for tile in status["tiles"]:
        for direction in "rx", "tx":
            for reason, count in tile[f"{direction}_dropped"].items():
                yield f"{tile['interface']}/{tile['tile']}", direction, reason, count
        for reason, count in tile.get("icmp_errors", {}).items():
            yield f"{tile['interface']}/{tile['tile']}", "by ICMP", reason, count
    for program in status.get("programs", ()):
        for reason, count in program["lost"].items():
            yield program["name"], "program", reason, count


def _channel(channel: Row) -> Sequence[object]:
    ports = ",".join(map(str, channel["ports"][:3])) + ",..." * (len(channel["ports"]) > 3)
    attached = sum(each["state"] == "attached" for each in channel["consumers"])
    return channel["name"], ports, channel["depth"], channel["packets"], attached


def _group(channel: Row, row: Row) -> Sequence[object]:
    host = f"[{row['group']}]" if ":" in row["group"] else row["group"]
    name = f"{host}:{row['port']}" + (f" from {row['source']}" if row["source"] else "")
    last = f"{time.time() - row['last_arrival']:,.1f} s ago" if row["last_arrival"] else "never"
    return name, channel["name"], row["interface"] or "-", row["packets"], last


def _consumer(channel: Row, consumer: Row) -> Sequence[object]:
    sharded = channel["shards"] > 1 and consumer["shard"] is not None
    where = channel["name"] + (f"/{consumer['shard']}" if sharded else "")
    who = consumer["name"] or consumer.get("program") or f"({consumer['role']})"
    process = str(consumer["pid"] or "-")
    return who, where, consumer["state"], process, consumer["lag"], sum(consumer["lost"].values())


def main(
    *,
    run_dir: RunDir = None,
    config: ConfigFile = None,
    json: Json = False,
    audit: Flag = False,
) -> None:
    """Show tiles, channels, consumers, rates and drops by reason.

    Parameters
    ----------
    audit
        Stop each tile for a moment, and count who has each of its chunks.
    """
    folder = run_dir_of(run_dir, config)
    earlier = control.report(folder, Status(audit))
    if json:
        print_json(earlier)
        return
    time.sleep(RATE_SECONDS)
    status = control.report(folder, Status())
    console, channels = Console(highlight=False, markup=False, emoji=False), status["channels"]
    console.print(
        f"tiled {status['version']}, pid {status['pid']}, up {status['uptime_seconds']:,.0f} s"
    )
    for interface in (each for each in status["interfaces"] if each["trouble"]):
        console.print(f"{interface['name']} has only the kernel path: {interface['trouble']}")
    for interface in (each for each in status["interfaces"] if not each.get("carrier", True)):
        console.print(f"{interface['name']} has no carrier.")
    for interface in (each for each in status["interfaces"] if each.get("offloads")):
        console.print(
            f"{interface['name']} uses {', '.join(interface['offloads'])}.", soft_wrap=True
        )
    for advice in (each for interface in status["interfaces"] for each in interface["advice"]):
        console.print(str(Advice(**advice)), soft_wrap=True)
    for channel in (each for each in channels if each["fast_path"]):
        for decision in msgspec.convert(channel["firewall"], list[Decision]):
            console.print(f"{channel['name']}: {decision}", soft_wrap=True)
    handlers = {each["name"]: each["handler"] for each in channels if each["handler"]}
    for name, why in ((name, each["off_because"]) for name, each in handlers.items()):
        if why:
            console.print(f"{name}: its handler is switched off: {why}.", soft_wrap=True)
    verdicts = [[name, *each["verdicts"].values()] for name, each in handlers.items()]
    consumers = [_consumer(channel, each) for channel in channels for each in channel["consumers"]]
    groups = [_group(each, row) for each in channels for row in each.get("subscriptions", ())]
    chunks = [
        [f"{tile['interface']}/{tile['tile']}", *tile["chunks"].values()]
        for tile in earlier["tiles"]
    ]
    for headings, rows in (
        (TILE_HEADINGS, list(_tiles(status, earlier))),
        (("channel", "ports", "depth", "packets", "consumers"), list(map(_channel, channels))),
        (("handler of", *OUTCOMES), verdicts),
        (("group", "channel", "interface", "packets", "last"), groups),
        (("consumer", "channel", "state", "pid", "lag", "lost"), consumers),
        (("dropped at", "where", "reason", "packets"), [row for row in _drops(status) if row[3]]),
        (("chunks of", *earlier["tiles"][0]["chunks"]), chunks if audit else []),
    ):
        if rows:
            console.print()
            console.print(table(headings, rows))
