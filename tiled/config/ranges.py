"""Counts the distinct numbers in ranges that may overlap, without listing them."""

import bisect


class Ranges:
    def __init__(self) -> None:
        self._edges: list[int] = []  # where each of the disjoint ranges starts and stops

    def add(self, wanted: range) -> list[range]:
        """Returns the parts of it that are new."""
        low = bisect.bisect_left(self._edges, wanted.start)
        high = bisect.bisect_right(self._edges, wanted.stop)
        starts, stops = [wanted.start] * (low % 2 == 0), [wanted.stop] * (high % 2 == 0)
        gaps = [*starts, *self._edges[low:high], *stops]
        self._edges[low:high] = starts + stops
        return [range(*gap) for gap in zip(gaps[::2], gaps[1::2], strict=True) if gap[0] < gap[1]]
