"""Keeps one tile's lists of the sockets that programs under `tiled exec` have on each port."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

from tiled.abi.formats import address_words
from tiled.abi.protocol import ProgramSocket
from tiled.abi.tile import GroupFilter, RingProducer, TileChannel, TileSocket
from tiled.jit.layout import address_of
from tiled.worker.runner import Runner


class Entry(NamedTuple):
    lane: str
    socket: ProgramSocket
    channel: TileChannel
    producer: RingProducer
    max_datagram: int


def _rank(socket: ProgramSocket) -> int:
    """The kernel prefers a socket with an address, then a peer, then a device, then IPv4."""
    marks = not socket.is_wildcard, socket.peer_port, socket.device, not socket.is_ipv6
    return sum(bool(mark) << place for place, mark in enumerate(reversed(marks)))


def _filters(socket: ProgramSocket) -> Iterator[GroupFilter]:
    for group, device, only_sources, sources in socket.memberships:
        for source in (*sources, None):
            hears = only_sources == (source is not None)
            yield GroupFilter(device, *address_words(group), *address_words(source), hears)


def _records(entry: Entry) -> tuple[TileSocket, Any]:
    socket, filters = entry.socket, list(_filters(entry.socket))
    table = (GroupFilter * len(filters))(*filters)
    made = TileSocket(channel=address_of(entry.channel), producer=address_of(entry.producer))
    made.max_datagram, made.rank, made.interface = entry.max_datagram, _rank(socket), socket.device
    made.high, made.low = address_words(socket.address)
    made.peer_high, made.peer_low = address_words(socket.peer)
    made.peer_port, made.salt = socket.peer_port, socket.inode * socket.reuse_port
    made.filters, made.filter_count = address_of(table), len(filters)
    for six, wildcard in enumerate(("0.0.0.0", "::")):
        made.takes_any[six] = socket.is_wildcard and socket.covers(wildcard)
        made.hears_other_groups[six] = socket.hears_other_groups[six]
    return made, table


class SocketLists:
    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._entries: dict[str, Entry] = {}  # by lane
        self._on_port: defaultdict[int, dict[str, Entry]] = defaultdict(dict)
        self._kept: dict[int, list[tuple[TileSocket, Any]]] = {}
        self._per_channel: Counter[int] = Counter()

    def set(self, new: Entry) -> None:
        """It takes the place of the same socket's earlier lane on that channel."""
        port = new.socket.port
        replaced = {
            lane
            for lane, each in self._on_port[port].items()
            if each.socket.inode == new.socket.inode and each.channel is new.channel
        }
        ports = {self._remove(lane) for lane in replaced | ({new.lane} & self._entries.keys())}
        self._entries[new.lane] = self._on_port[port][new.lane] = new
        self._count(new.channel, 1)
        for each in ports | {port}:
            self._relink(each)

    def drop(self, lane: str) -> None:
        if lane in self._entries:
            self._relink(self._remove(lane))

    def _count(self, channel: TileChannel, change: int) -> None:
        self._per_channel[key := address_of(channel)] += change
        self._runner.set(channel, sockets=self._per_channel[key])
        if not self._per_channel[key]:
            del self._per_channel[key]

    def _remove(self, lane: str) -> int:
        entry = self._entries.pop(lane)
        del self._on_port[entry.socket.port][lane]
        self._count(entry.channel, -1)
        return entry.socket.port

    def _relink(self, port: int) -> None:
        """The list is built from its end, so the most specific and the newest come first."""
        entries = self._on_port[port].values()
        ordered = sorted(entries, key=lambda each: (_rank(each.socket), each.socket.since))
        records, first = [_records(each) for each in ordered], 0
        for record, _ in records:
            record.next, first = first, address_of(record)
        self._runner.set_item(self._runner.tile.sockets, port, first)
        self._runner.commit()
        self._kept[port] = records
        if not records:
            del self._kept[port], self._on_port[port]
