"""Counts the rows that did not come. A source owes a run rows only while it is a member."""

import ctypes
from dataclasses import dataclass

import numpy as np

from tiled.blocks.layout import Assembly, Run, Source, Span


@dataclass
class Account:
    """What was handed over of one run."""

    first: int  # block
    last: int
    rows: int = 0

    def missing(self, state: Assembly, run: Run) -> int:
        """The rows that its sources owed the blocks from `first` to `last`, and did not send."""
        sources = state.sources
        spans = np.frombuffer(ctypes.string_at(run.spans, sources * Span.SIZE), np.int64)
        begin, end = spans[0::2], spans[1::2].copy()
        for index in range(sources if state.stop_count else 0):
            source = Source.at(state.source_states, index)
            if source.run_number == run.number and state.senders[source.sender].stops:
                end[index] = (source.latest - state.first) // state.step + 1
        low, high = (
            -((np.arange(sources) - block * state.packets) // sources)
            for block in (self.first, self.last + 1)
        )
        owed = sum((np.minimum(end, high) - np.maximum(begin, low)).clip(0).tolist())
        return max(int(owed) - run.excused - self.rows, 0)
