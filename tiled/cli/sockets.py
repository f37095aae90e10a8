"""tiled sockets"""

import os
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from rich.console import Console

from tiled.abi.protocol import Status
from tiled.cli.options import ConfigFile, Json, RunDir, print_json, run_dir_of
from tiled.cli.status import table
from tiled.client import control
from tiled.exec.preload import PREBUILT
from tiled.host import udp
from tiled.logs import printable

Row = dict[str, Any]
HEADINGS = "pid", "program", "address", "peer", "path", "queue", "drops"
NOT_SHOWN = (
    "the daemon has not been shown it: it has had few datagrams, or --configured-only is set"
)


def _holders() -> dict[int, dict[int, str]]:
    """By each socket's inode, the processes with the library that have it, and their names.

    Other users' processes can be seen only by root.
    """
    found: dict[int, dict[int, str]] = {}
    for folder in (each for each in Path("/proc").iterdir() if each.name.isdecimal()):
        with suppress(OSError):
            if PREBUILT.partition("{")[0].encode() not in (folder / "maps").read_bytes():
                continue
            name = (folder / "comm").read_text(errors="replace").removesuffix("\n")
            for link in (folder / "fd").iterdir():
                with suppress(OSError):
                    kind, _, inode = os.readlink(link).partition(":[")
                    if kind == "socket":
                        found.setdefault(int(inode[:-1]), {})[int(folder.name)] = name
    return found


def _unshown(row: udp.Row, holders: dict[int, str]) -> Row:
    return {
        "program": holders[min(holders)],
        "pid": min(holders),
        "inode": row.inode,
        "address": row.address,
        "port": row.port,
        "peer": None,
        "peer_port": None,
        "groups": [],
        "path": "kernel",
        "channel": None,
        "reason": NOT_SHOWN,
        "depth": None,
        "queued_packets": 0,
        "kernel_queued_bytes": row.queued_bytes,
        "lost": {"ring_full": 0, "socket_full": row.drops, "unread": 0, "unsent": 0},
    }


def _every_socket(shown: list[Row]) -> Iterator[Row]:
    holders, known = _holders(), {each["inode"] for each in shown}
    others = (row for row in udp.bound_sockets() if row.inode in holders.keys() - known)
    for row in (*shown, *(_unshown(each, holders[each.inode]) for each in others)):
        first = row.pop("pid")
        yield row | {"pids": sorted(holders.get(row["inode"], [first]))}


def _place(address: str | None, port: int | None) -> str:
    if address is None:
        return "-"
    return f"[{address}]:{port}" if ":" in address else f"{address}:{port}"


def _cells(row: Row) -> Sequence[object]:
    pids, in_kernel = row["pids"], row["kernel_queued_bytes"]
    queue = [f"{row['queued_packets']:,}/{row['depth']:,}"] if row["depth"] else []
    queue += [f"{in_kernel:,} B"] if in_kernel or not queue else []
    return (
        f"{pids[0]}{f' +{len(pids) - 1}' * (len(pids) > 1)}",
        printable(row["program"]),
        _place(row["address"], row["port"]),
        _place(row["peer"], row["peer_port"]),
        f"channel {row['channel'] or '(gone)'}" if row["path"] == "channel" else row["path"],
        " + ".join(queue),
        sum(row["lost"].values()),
    )


def main(
    pid: int | None = None,
    /,
    *,
    run_dir: RunDir = None,
    config: ConfigFile = None,
    json: Json = False,
) -> None:
    """Show the sockets under `tiled exec`: paths, queues, drops, and why any is with the kernel.

    Parameters
    ----------
    pid
        Only the sockets of this process.
    """
    shown = control.report(run_dir_of(run_dir, config), Status())["sockets"]
    rows = [each for each in _every_socket(shown) if pid is None or pid in each["pids"]]
    rows.sort(key=lambda each: (each["pids"], each["port"], each["address"]))
    if json:
        print_json({"sockets": rows})
        return
    console = Console(highlight=False, markup=False, emoji=False)
    if not rows:
        whose = "No program under `tiled exec` has a" if pid is None else f"Process {pid} has no"
        console.print(f"{whose} bound UDP socket{' under `tiled exec`' * (pid is not None)}.")
        return
    console.print(table(HEADINGS, map(_cells, rows)))
    for row in (each for each in rows if each["reason"]):
        name = f"{row['program']} {_place(row['address'], row['port'])}"
        console.print(printable(f"{name} is with the kernel: {row['reason']}"), soft_wrap=True)
