"""Sends a capture's datagrams again, at their own pace or another."""

import math
import time
from contextlib import suppress

import numpy as np

from tiled.errors import EndOfCapture, PayloadTooLarge
from tiled.port import Batch, Channel, Place, are_complete


class Replayer:
    def __init__(self, sink: Channel, to: Place | None, speed: float) -> None:
        """Without `to`, each goes to its own destination. `speed` may be infinite."""
        self.sent = self.skipped = 0
        self._sink, self._to, self._speed = sink, to, speed
        self._is_interrupted = False

    def interrupt(self, *_: object) -> None:
        """Handles Ctrl-C. It is noted too, as Python drops what is raised in a finalizer."""
        self._is_interrupted = True
        raise KeyboardInterrupt

    def _sendable(self, batch: Batch) -> Batch:
        if not self._to:
            whole, batch = len(batch), batch[are_complete(batch.destinations)]
            self.skipped += whole - len(batch)
        if (longest := batch.lengths.max(initial=0)) > self._sink.max_datagram:
            raise PayloadTooLarge(
                f"the capture has a payload of {longest} bytes, and {self._sink.name!r} takes "
                f"{self._sink.max_datagram}. Raise the channel's max_datagram."
            )
        return batch

    def play(self, capture: Channel) -> None:
        """Where the capture's time goes back, packets go at once until it has caught up."""
        first, began = None, time.monotonic()
        with suppress(EndOfCapture):
            while True:
                if self._is_interrupted:
                    raise KeyboardInterrupt
                batch = self._sendable(capture.recv_batch())
                times, done = np.maximum.accumulate(batch.timestamps), 0
                if first is None and len(batch):
                    first, began = times[0], time.monotonic()
                due = (times - (first or 0)) / (1e9 * self._speed)
                while done < len(batch):
                    if (
                        self._speed < math.inf
                        and (early := began + due[done] - time.monotonic()) > 0
                    ):
                        time.sleep(early)
                    ready = max(done + 1, int(due.searchsorted(time.monotonic() - began, "right")))
                    some = batch[done:ready]
                    self.sent += self._sink.send_batch(some, self._to or some.destinations)
                    done = ready
