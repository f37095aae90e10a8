"""The elements of an nftables set or map. They are parsed only if a packet can reach the set."""

import errno
import math
import operator
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Final, NamedTuple

from tiled.firewall import ranges
from tiled.firewall.expressions import LENGTH, number_of, verdict_of
from tiled.firewall.ranges import Ranges
from tiled.firewall.rules import Action
from tiled.host.netlink import Interrupted, attributes

# From linux/netfilter/nf_tables.h.
KEY, DATA, FLAGS, EXPIRATION, KEY_END = 1, 2, 3, 5, 10
INTERVAL_END, CATCH_ALL = 1, 2
KEY_AT: Final = 12  # in an element that starts with its key

Row = tuple[Action | None, tuple[Ranges, ...]]


class _Details(NamedTuple):
    """Of an element, all but its key."""

    verdict: Action | None
    flags: int
    last_key: int | None


class NftSet:
    def __init__(self, key_size: int, has_intervals: bool, lists: list[bytes]) -> None:
        """`lists` are the kernel's lists of elements."""
        self.key_size, self.is_known = key_size, True
        self._has_intervals, self._lists = has_intervals, lists
        self.has_limits = any(b"limit\0" in each or b"quota\0" in each for each in self._lists)
        self.lifetime = math.inf  # of the first element to expire, in seconds from the reading
        self._by_verdict: Mapping[Action | None, Ranges] | None = None
        self._rows: dict[tuple[int, ...], list[Row]] = {}

    def is_same_as(self, other: "NftSet") -> bool:
        """So that the other, which may be parsed already, can stand for this one."""
        mine, others = ((each.key_size, each._has_intervals, each._lists) for each in (self, other))
        return mine == others

    def _details(self, data: bytes) -> _Details:
        found = attributes(data)
        verdict = attributes(found[DATA]).get(2) if DATA in found else None
        if EXPIRATION in found:
            self.lifetime = min(self.lifetime, number_of(found, EXPIRATION) / 1000)
        last = int.from_bytes(attributes(found[KEY_END])[1]) if KEY_END in found else None
        return _Details(verdict_of(verdict) if verdict else None, number_of(found, FLAGS), last)

    def _keys(self) -> dict[_Details, list[int]]:
        """Sorted. The catch-all element's key is -1."""
        found: defaultdict[_Details, list[int]] = defaultdict(list)
        by_tail: dict[bytes, list[int]] = {}  # most elements differ only in their key
        key_end, tail_at = KEY_AT + self.key_size, KEY_AT + (self.key_size + 3 & ~3)
        for data in self._lists:
            at, end = 0, len(data)
            if data and data[6] == KEY:  # if all are like the first, take them at once
                first = data[: LENGTH.unpack_from(data)[0]]
                around = re.escape(first[:KEY_AT]), self.key_size, re.escape(first[key_end:])
                alike = re.findall(b"%b(.{%d})%b" % around, data, re.DOTALL)
                if len(alike) * len(first) == end:
                    found[self._details(first[tail_at:])] += map(int.from_bytes, alike)
                    continue
            while at < end:
                size = LENGTH.unpack_from(data, at)[0] or 4
                if data[at + 6] == KEY:
                    if (keys := by_tail.get(tail := data[at + tail_at : at + size])) is None:
                        keys = by_tail[tail] = found[self._details(tail)]
                    keys.append(int.from_bytes(data[at + KEY_AT : at + key_end]))
                else:
                    found[self._details(data[at + 4 : at + size])].append(-1)
                at += size + 3 & ~3
        for keys in found.values():
            keys.sort()
        if any(any(map(operator.eq, keys, keys[1:])) for keys in found.values()):
            # A hash table that grows during a dump shows some elements twice, and others never.
            raise Interrupted(errno.EINTR, "a set was resized while it was being read")
        return found

    def _spans(self, keys: dict[_Details, list[int]]) -> Iterator[tuple[Action | None, Ranges]]:
        ends: dict[int, int] = {}
        if self._has_intervals:  # each runs to the next element, which usually marks only that
            every = sorted({key for some in keys.values() for key in some})
            ends = dict(zip(every, [*every[1:], 1 << 8 * self.key_size], strict=False))
        for details, some in keys.items():
            if details.flags & (INTERVAL_END | CATCH_ALL):
                continue
            if details.last_key is not None:
                stops = [details.last_key + 1] * len(some)
            else:
                stops = [ends[key] for key in some] if ends else [key + 1 for key in some]
            yield details.verdict, ranges.from_sorted(some, stops)

    def by_verdict(self) -> Mapping[Action | None, Ranges]:
        if self._by_verdict is None:
            keys, parts = self._keys(), defaultdict(list)
            for verdict, some in self._spans(keys):
                parts[verdict].append(some)
            for details in (each for each in keys if each.flags & CATCH_ALL):
                named = ranges.union(each for some in parts.values() for each in some)
                parts[details.verdict].append(ranges.complement(named))
            self._by_verdict = {verdict: ranges.union(some) for verdict, some in parts.items()}
        return self._by_verdict

    def rows(self, sizes: tuple[int, ...]) -> list[Row]:
        if sizes not in self._rows:
            places, left = [], self.key_size
            for size in sizes:  # each field starts on a word
                places.append((8 * (left - size), (1 << 8 * size) - 1))
                left -= size + 3 & ~3

            def fields(first: int, last: int | None) -> tuple[Ranges, ...]:
                last = first if last is None else last
                return tuple([first >> at & mask, (last >> at & mask) + 1] for at, mask in places)

            self._rows[sizes] = [
                (details.verdict, fields(key, details.last_key) if key >= 0 else ())
                for details, keys in self._keys().items()
                for key in keys
            ]
        return self._rows[sizes]
