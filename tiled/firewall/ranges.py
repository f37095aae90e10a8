"""Sets of integers, such as addresses and ports, as sorted lists of boundaries.

`[2, 5, 9, 10]` holds 2, 3, 4 and 9. Lists are shared freely, so only `remove` changes one.
"""

import ipaddress
import itertools
import operator
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator
from typing import Final

Ranges = list[int]

TOP: Final = 1 << 512  # above any value that a rule can test
EVERYTHING: Final[Ranges] = [0, TOP]
PORTS: Final[Ranges] = [0, 1 << 16]


def pairs(ranges: Ranges) -> Iterator[tuple[int, int]]:
    """The first value of each range, and the one after its last."""
    return zip(ranges[::2], ranges[1::2], strict=True)


def between(first: int, last: int) -> Ranges:
    return [first, last + 1] if first <= last else []


def prefix(address: int, length: int, bits: int) -> Ranges:
    first = address >> bits - length << bits - length
    return [first, first + (1 << bits - length)]


def merged(spans: Iterable[tuple[int, int]]) -> Ranges:
    """From pairs as `pairs` gives them, in any order and overlapping."""
    found: Ranges = []
    for first, end in sorted(spans):
        if not found or first > found[-1]:
            found += first, end
        elif end > found[-1]:
            found[-1] = end
    return found


def from_sorted(firsts: list[int], ends: list[int]) -> Ranges:
    """Of many ranges that are in order, and at most touch. Few do, and only those take a step."""
    both, found, start = [0] * (2 * len(firsts)), [], 0
    both[::2], both[1::2] = firsts, ends
    for touching in itertools.compress(itertools.count(), map(operator.eq, ends, firsts[1:])):
        found += both[start : 2 * touching + 1]
        start = 2 * touching + 3
    return found + both[start:]


def networks(*texts: str) -> Ranges:
    parsed = map(ipaddress.ip_network, texts)
    return merged((int(each[0]), int(each[-1]) + 1) for each in parsed)


def contains(ranges: Ranges, value: int) -> bool:
    return bool(bisect_right(ranges, value) & 1)


def size(ranges: Ranges) -> int:
    return sum(ranges[1::2]) - sum(ranges[::2])


def complement(ranges: Ranges) -> Ranges:
    found = ranges[1:] if ranges and ranges[0] == 0 else [0, *ranges]
    if found and found[-1] == TOP:
        found.pop()
    else:
        found.append(TOP)
    return found


def intersection(one: Ranges, other: Ranges) -> Ranges:
    """Takes a step for each range of the shorter list."""
    if len(one) > len(other):
        one, other = other, one
    if one == other:
        return one[:]
    found: Ranges = []
    for at in range(0, len(one), 2):
        first, end = one[at], one[at + 1]
        start = bisect_right(other, first)
        stop = bisect_left(other, end, start)
        if start & 1:
            found.append(first)
        found += other[start:stop]
        if stop & 1:
            found.append(end)
    return found


def difference(one: Ranges, other: Ranges) -> Ranges:
    if not one or not other:
        return one
    return [] if one == other else intersection(one, complement(other))


def remove(ranges: Ranges, other: Ranges) -> None:
    """In place, so that a chain of many rules does not copy what is left after each."""
    if len(other) != 2:
        ranges[:] = difference(ranges, other)
        return
    start, stop = bisect_left(ranges, other[0]), bisect_right(ranges, other[1])
    ranges[start:stop] = other[1 - (start & 1) : 1 + (stop & 1)]


def union(sets: Iterable[Ranges]) -> Ranges:
    ordered = sorted(filter(None, sets), key=len)
    if not ordered:
        return []
    longest = ordered.pop()
    others = list(itertools.chain.from_iterable(each for each in ordered if each != longest))
    rest = merged(pairs(others))
    return complement(difference(complement(longest), rest)) if rest else longest
