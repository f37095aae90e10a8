"""`Barrier`: puts that travel together, and the point where all have landed."""

import threading
from typing import Self

from tiled.segments.errors import SegmentError
from tiled.segments.transport import Flight, Transport


class OpenFlight(threading.local):
    """That of the barrier which this thread has open."""

    flight: Flight | None = None


class Barrier:
    """Inside its `with`, this thread's puts and signals to the segment do not wait."""

    def __init__(self, transport: Transport, here: OpenFlight) -> None:
        self._transport, self._here, self._flight = transport, here, transport.flight()

    def __enter__(self) -> Self:
        if self._here.flight:
            raise SegmentError("a barrier is already open on this segment. Use its order().")
        self._here.flight = self._flight = self._transport.flight()
        return self

    def __exit__(self, kind: object, *_: object) -> None:
        self._here.flight = None
        try:
            if kind is None:
                self._flight.wait()
        finally:
            self._flight.abandon()

    def order(self) -> None:
        """What was put so far lands before what is put from now on. It does not wait."""
        self._flight.order()
