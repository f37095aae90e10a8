"""What `tiled top` shows: two status reports in a row, as rates."""

import pwd
from collections import Counter, defaultdict, deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, Final

from rich.table import Table
from rich.text import Text

from tiled.abi.handlers import FAILED, OUTCOMES
from tiled.logs import printable

Status = dict[str, Any]
Key = tuple[Any, ...]
Row = list[str | Text]

BARS: Final = "▁▂▃▄▅▆▇█"
ASCII_BARS: Final = ".:-=+*#@"
HISTORY: Final = 60
NARROW: Final = 80
NEARLY_FULL: Final = 0.8


def short(number: float) -> str:
    """At most five characters."""
    unit, larger = "", list("kMGTPE")
    while number >= 999.5 and larger:
        number, unit = number / 1000, larger.pop(0)
    if number >= 99.95 or (not unit and (number >= 9.95 or number == int(number))):
        return f"{number:.0f}{unit}"
    return f"{number:.1f}{unit}" if number >= 9.995 or not unit else f"{number:.2f}{unit}"


def sparkline(values: Sequence[float], width: int, bars: str = BARS) -> str:
    """The newest is on the right, and the highest sets the scale. Zero is blank."""
    shown = list(values)[-width:]
    top = max(shown, default=0)
    marks = (bars[round(value / top * (len(bars) - 1))] if value else " " for value in shown)
    return "".join(marks).rjust(width)


def _counters(status: Status) -> Counter[Key]:
    counts: Counter[Key] = Counter()
    for tile in status["tiles"]:
        name = tile["interface"], tile["tile"]
        counts["rx", *name], counts["tx", *name] = tile["received"], tile["sent"]
        counts["packets", *name] = tile["received"] + tile["sent"]
        counts["kernel", *name] = tile["rx_packets"]["kernel"] + tile["tx_packets"]["kernel"]
        counts["busy", *name] = tile["busy_seconds"]
        for direction in "rx", "tx":
            counts["bits", direction] += 8 * sum(tile[f"{direction}_bytes"].values())
            for reason, count in tile[f"{direction}_dropped"].items():
                counts["drop", tile["interface"], direction, reason] += count
    for interface in status["interfaces"]:
        for reason, count in interface["upstream_dropped"].items():
            counts["drop", interface["name"], "upstream", reason] = count
    for program in status.get("programs", ()):
        for reason, count in program["lost"].items():
            counts["drop", program["name"], "program", reason] = count
    for channel in status["channels"]:
        counts["channel", channel["name"]] = channel["packets"]
        for verdict, count in channel["handler"]["verdicts"].items() if channel["handler"] else ():
            counts["handler", channel["name"], verdict] = count
    return counts


def _process(consumer: Status) -> str:
    if not consumer["pid"]:  # 0 is a process that the daemon's namespace cannot see
        return consumer["state"] if consumer["state"] != "attached" else "unseen"
    try:
        words = Path(f"/proc/{consumer['pid']}/cmdline").read_bytes().rstrip(b"\0").split(b"\0")
    except OSError:
        words = []
    program, *arguments = [word.decode(errors="replace") for word in words] or [""]
    if Path(program).name.startswith("python") and arguments and arguments[0][:1] != "-":
        program = arguments.pop(0)  # the script says more than its interpreter
    return " ".join([str(consumer["pid"]), Path(program).name, *arguments])


def _user(uid: int) -> str:
    try:
        return pwd.getpwuid(uid).pw_name
    except KeyError:
        return str(uid)


def _span(seconds: float) -> str:
    minutes, hours, days = int(seconds // 60), int(seconds // 3600), int(seconds // 86400)
    if hours:
        return f"{days}d {hours % 24}h" if days else f"{hours}h {minutes % 60}m"
    return f"{minutes}m {int(seconds % 60)}s"


def _cell(text: object, style: str = "") -> Text:
    """Names come from users: they are neither markup nor escape sequences."""
    return Text(printable(str(text)), style, no_wrap=True, overflow="ellipsis")


def _table(columns: dict[str, int], rows: Sequence[Row], room: int) -> Table:
    """A column's number is its width: below zero for figures, and zero to take what is left."""
    table = Table(box=None, pad_edge=False, padding=(0, 1, 0, 0), header_style="reverse")
    table.expand = True
    for title, width in columns.items():
        table.add_column(
            title,
            justify="right" if width < 0 else "left",
            width=abs(width) or None,
            ratio=None if width else 1,
            no_wrap=True,
        )
    shown = rows if len(rows) <= room else rows[: room - 1]
    for row in shown:
        table.add_row(*(cell if isinstance(cell, Text) else _cell(cell) for cell in row))
    if len(shown) < len(rows):
        table.add_row(_cell(f"+{len(rows) - len(shown)} more", "dim"))
    return table


class Screen:
    def __init__(self, *, unicode: bool = True) -> None:
        self._bars = BARS if unicode else ASCII_BARS
        self._status: Status = {}
        self._counts: Counter[Key] = Counter()
        self._rates: defaultdict[Key, deque[float]] = defaultdict(lambda: deque(maxlen=HISTORY))

    def add(self, status: Status) -> None:
        counts, before = _counters(status), self._status
        seconds = status["uptime_seconds"] - before.get("uptime_seconds", 0)
        if before.get("pid") == status["pid"] and seconds > 0:  # else another daemon has started
            for key, count in counts.items():
                self._rates[key].append(max(count - self._counts.get(key, count), 0) / seconds)
        for key in self._rates.keys() - counts.keys():
            del self._rates[key]
        self._status, self._counts = status, counts

    def _rate(self, *key: Any) -> float:
        return self._rates[key][-1] if self._rates[key] else 0.0

    def _line(self, width: int, *key: Any, style: str = "cyan") -> Text:
        return _cell(sparkline(self._rates[key], width, self._bars), style)

    def _tiles(self, history: int) -> Iterator[Row]:
        for tile in self._status["tiles"]:
            name = tile["interface"], tile["tile"]
            is_lost, packets = tile["mode"] in ("down", "kernel-only"), self._rate("packets", *name)
            served = "socket" if tile["mode"] == "sockets" else f"{tile['provider']} {tile['mode']}"
            yield [
                "/".join(map(str, name)),
                _cell(served, "bold red" * is_lost),
                short(self._rate("rx", *name)),
                short(self._rate("tx", *name)),
                f"{min(self._rate('kernel', *name) / packets, 1):.0%}" if packets else "-",
                f"{min(self._rate('busy', *name), 1):.0%}",
                self._line(history, "packets", *name),
            ]

    def _drops(self, history: int) -> Iterator[Row]:
        keys = [key for key, count in self._counts.items() if key[0] == "drop" and count]
        merging = {each["name"] for each in self._status["interfaces"] if each.get("gro", True)}
        for key in sorted(keys, key=lambda key: (-self._rate(*key), -self._counts[key])):
            _, interface, where, reason = key
            rate = _cell(short(self._rate(*key)), "bold red" if self._rate(*key) else "")
            line = self._line(history, *key, style="red")
            at_least = ">=" * (reason == "socket_full" and interface in merging)
            yield [reason, interface, where, rate, at_least + short(self._counts[key]), line]

    def _channels(self, history: int) -> Iterator[Row]:
        channels = self._status["channels"]
        for channel in sorted(channels, key=lambda each: -self._rate("channel", each["name"])):
            name, ports = channel["name"], channel["ports"] or ["-"]
            attached = sum(each["state"] == "attached" for each in channel["consumers"])
            yield [
                name,
                f"{ports[0]}{f' +{len(ports) - 1}' * (len(ports) > 1)}",
                str(attached),
                short(self._rate("channel", name)),
                short(channel["packets"]),
                self._line(history, "channel", name),
            ]

    def _handlers(self, history: int) -> Iterator[Row]:
        keys = [key for key, count in self._counts.items() if key[0] == "handler" and count]
        for key in sorted(keys, key=lambda key: -self._rate(*key)):
            is_loss = OUTCOMES.index(key[2]) >= FAILED
            figures = short(self._rate(*key)), short(self._counts[key])
            yield [key[1], _cell(key[2], "red" * is_loss), *figures, self._line(history, *key)]

    def _consumers(self) -> Iterator[Row]:
        pairs = [(each, one) for each in self._status["channels"] for one in each["consumers"]]
        for channel, one in sorted(pairs, key=lambda pair: -pair[1]["ring_fill"]):
            is_sharded = channel["shards"] > 1 and one["shard"] is not None
            has_ring, lost = one["role"] == "consumer", sum(one["lost"].values())
            fill = _cell(f"{one['ring_fill']:.0%}", "bold red" * (one["ring_fill"] > NEARLY_FULL))
            figures: Row = [short(one["lag"]), fill, _cell(short(lost), "red" if lost else "")]
            yield [
                one["name"] or one.get("program") or ("unnamed" if has_ring else one["role"]),
                channel["name"] + f"/{one['shard']}" * is_sharded,
                *(figures if has_ring else ["-"] * 3),
                _user(one["uid"]),
                _process(one),
            ]

    def draw(self, width: int, height: int, notice: str = "") -> Table:
        """Fits the terminal: the busiest channels and the slowest consumers stay."""
        status, spare = self._status, max(width - NARROW, 0)
        history = max(min(20 + spare // 2, HISTORY, width - 56), 1)
        name = 13 + min(spare // 6, 12)
        sections = [
            (
                {"TILE": 0, "PROVIDER": 16, "RX/S": -6, "TX/S": -6, "KERNEL": -6, "BUSY": -5}
                | {"PACKETS/S": history},
                list(self._tiles(history)),
            ),
            (
                {"DROPPED": 0, "INTERFACE": name, "WHERE": 8, "NOW/S": -6, "TOTAL": -7}
                | {"DROPS/S": history},
                list(self._drops(history)) or [[_cell("none", "dim")]],
            ),
            (
                {"CHANNEL": 0, "PORTS": 11, "ATTACHED": -8, "RX/S": -6, "TOTAL": -6}
                | {"PACKETS/S": history},
                list(self._channels(history)) or [[_cell("none", "dim")]],
            ),
            (
                {"CONSUMER": name, "CHANNEL": name, "LAG": -6, "RING": -5, "LOST": -6, "USER": 8}
                | {"PROCESS": 0},
                list(self._consumers()) or [[_cell("none", "dim")]],
            ),
        ]
        if verdicts := list(self._handlers(history)):
            columns = {"HANDLER OF": 0, "VERDICT": 8, "NOW/S": -6, "TOTAL": -6}
            sections.insert(3, (columns | {"PACKETS/S": history}, verdicts))
        restarts = sum(each["restarts"] for each in status["interfaces"])
        bits = (f"{short(self._rate('bits', direction))}b/s" for direction in ("rx", "tx"))
        title = (
            f"tiled {status['version']}  pid {status['pid']}  up {_span(status['uptime_seconds'])}"
        )
        head = [_cell("{}  restarts {}  in {}  out {}".format(title, restarts, *bits), "bold")]
        troubles = (
            f"{each['name']}: {each['trouble']}" for each in status["interfaces"] if each["trouble"]
        )
        head += [_cell(text, "bold red") for text in (notice, *troubles) if text]

        rooms, left = [1] * len(sections), height - len(head) - 3 * len(sections)
        while left > 0 and (
            wanting := [n for n, (_, rows) in enumerate(sections) if rooms[n] < len(rows)]
        ):
            rooms[min(wanting, key=rooms.__getitem__)] += 1
            left -= 1
        page = Table.grid(expand=True)
        page.add_column(ratio=1)
        for line in head:
            page.add_row(line)
        for (columns, rows), room in zip(sections, rooms, strict=True):
            page.add_row("")
            page.add_row(_table(columns, rows, room))
        return page
