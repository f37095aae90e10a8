"""`assemble`: a channel's packets as blocks of rows."""

from collections.abc import Iterable
from typing import Any, Final, Self

import numpy as np
from numpy.typing import NDArray

from tiled.blocks import layout as b
from tiled.blocks.block import Block, Buffer, Buffers
from tiled.blocks.layout import Assembly, OpenBlock
from tiled.blocks.library import library
from tiled.blocks.placers import placer_of
from tiled.errors import BadCapture, EndOfCapture
from tiled.formats.fields import whole_number
from tiled.formats.rows import Spead
from tiled.jit.layout import address_of, round_up
from tiled.port import Batch, Channel, deadline_after, place_of, port_of
from tiled.port.inputs import packets_at
from tiled.shm.mapping import Mapping

GATHER_PACKETS, GATHER_SECONDS = 1024, 0.01  # a wake-up costs as much as many packets do
LONGEST_PATIENCE: Final = 10.0  # for a buffer


class Blocks:
    """An iterator of `Block`s."""

    def __init__(
        self,
        channel: Channel,
        place: Any,
        shape: tuple[int, int],
        window: int,
        buffers: Buffers,
        timeout: float | None,
    ) -> None:
        self._channel, self._buffers, self._timeout = channel, buffers, timeout
        self._place = placer_of(place, *shape)
        self._fill = library().fill_blocks
        self._memory = Mapping(Assembly.SIZE + b.SUSPECT_ROOM)
        self._state = state = Assembly.at(self._memory.address)
        state.packets, state.payload, state.window = *shape, window
        state.suspect_data = self._memory.address + Assembly.SIZE
        state.stops_left = (place.stops if isinstance(place, Spead) else 0) or -1
        if isinstance(place, Spead):  # only heaps come in pieces
            state.piece_stride = round_up(8 + state.payload // b.GRANULE + 2, 8)
        self._pieces = np.zeros((window, state.packets * state.piece_stride), np.uint8)
        self._slots = (OpenBlock * window)()
        state.blocks = address_of(self._slots)
        self._open: dict[int, tuple[Buffer, NDArray[np.bool_]]] = {}
        self._batch: Batch | None = None
        self._last: Block | None = None
        self._handed_over = self._missing = 0
        self._ending: Exception | None = None

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Block:
        state = self._state
        if self._last and not self._last.is_kept:
            self._last.release()
        while True:
            if self._batch and state.cursor < state.count:
                place_of(self._batch)  # raises if someone else has received
            wants = self._fill(self._memory.address)
            if wants == b.HAND_OVER:
                return self._hand_over(state.oldest)
            if wants == b.WANTS_BUFFER:
                self._open_block(state.wanted)
            elif not self._ending:
                self._ending = self._receive() if wants == b.WANTS_PACKETS else StopIteration()
                if self._ending:
                    library().settle_suspects(self._memory.address)
            elif self._open:
                return self._hand_over(min(self._open))
            else:
                ending, self._ending = self._ending, StopIteration()
                raise ending

    def _receive(self) -> Exception | None:
        """Returns what is to end the loop, if the stream has ended."""
        state, channel = self._state, self._channel
        state.cursor = state.count = 0
        try:
            batch = channel.recv_batch(b.BATCH, GATHER_SECONDS, GATHER_PACKETS)
            while not batch:
                batch = channel.recv_batch(b.BATCH, self._timeout or 1.0 * (self._timeout is None))
                if not batch and self._timeout is not None:
                    return StopIteration()
        except EndOfCapture:
            return StopIteration()
        except BadCapture as error:
            return error
        packets, origin = packets_at(batch)
        self._place(packets, len(batch), origin, address_of(state.placements))
        self._batch, state.count = batch, len(batch)
        return None

    def _open_block(self, index: int) -> None:
        state = self._state
        buffer = self._buffers.take(LONGEST_PATIENCE if self._timeout is None else self._timeout)
        present, pieces = np.zeros(state.packets, np.bool_), self._pieces[index % state.window]
        pieces.fill(0)
        self._open[index] = buffer, present
        addresses = buffer[1].ctypes.data, present.ctypes.data, pieces.ctypes.data
        self._slots[index % state.window] = OpenBlock(*addresses)
        state.open_count += 1

    def _hand_over(self, index: int) -> Block:
        state = self._state
        buffer, present = self._open.pop(index)
        if absent := state.packets - self._slots[index % state.window].rows:
            buffer[1][~present] = 0
        if self._last and state.has_handed_over:
            absent += (index - self._last.index - 1) * state.packets
        self._slots[index % state.window] = OpenBlock()
        state.oldest, state.open_count, state.has_handed_over = index + 1, len(self._open), 1
        self._missing, self._handed_over = self._missing + absent, self._handed_over + 1
        self._last = Block(index, state.counts[b.RESTARTS], buffer, present, self._buffers)
        return self._last

    def stats(self) -> dict[str, int]:
        """Packets by what became of them; and rows that are `missing`, `blocks` and `restarts`."""
        counts = dict(zip(b.COUNTS, self._state.counts, strict=True))
        return counts | {"missing": self._missing, "blocks": self._handed_over}


def assemble(
    channel: Channel,
    place: Any,
    packets: int = 256,
    payload: int = 8192,
    window: int = 4,
    buffers: int | Iterable[Any] | None = None,
    timeout: float | None = 1.0,
) -> Blocks:
    """Blocks of `packets` rows of `payload` bytes, in rising order, `window` of them open at once.

    `place` is from `tiled.formats`, or an `@njit` function from a payload to (block, row, start).
    The loop ends after `timeout` quiet seconds, or at a capture's end.
    """
    port_of(channel).check_can_receive()
    deadline_after(timeout)
    shape = (
        whole_number("packets", packets, 1, 1 << 24),
        whole_number("payload", payload, 1, 1 << 30),
    )
    window = whole_number("window", window, 1, 4096)
    return Blocks(channel, place, shape, window, Buffers(buffers, *shape, window), timeout)
