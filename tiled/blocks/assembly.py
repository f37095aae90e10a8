"""`assemble`: a channel's packets as blocks of rows."""

import ctypes
import time
import weakref
from collections import Counter as Tally
from collections.abc import Iterable
from typing import Any, Final, Self

import numpy as np

from tiled.blocks import layout as b
from tiled.blocks.accounts import Account
from tiled.blocks.block import Block, BoardBuffer, Buffer, Buffers, Notes
from tiled.blocks.board import Offers, Placing
from tiled.blocks.layout import Assembly, OpenBlock, Source, Span
from tiled.blocks.library import library
from tiled.blocks.placers import Placer
from tiled.blocks.reasons import Reasons
from tiled.errors import BadCapture, ConfigError, EndOfCapture
from tiled.formats.fields import LONGEST, whole_number
from tiled.formats.rows import Counter, Spead, Vita49
from tiled.jit.layout import address_of, round_up
from tiled.port import Batch, Channel, deadline_after, place_of, port_of
from tiled.port.inputs import packets_at
from tiled.shm.mapping import Mapping

GATHER_PACKETS, GATHER_SECONDS = 1024, 0.01  # a wake-up costs as much as many packets do
LONGEST_PATIENCE: Final = 10.0  # for a buffer
QUIET_SECONDS, LONGEST_QUIET = 1.0, 60.0  # after which open blocks are handed over
QUIET_GAPS: Final = 4  # a slow stream is quiet only after this many of its own gaps
LARGEST_GUESS: Final = 1 << 30  # of a block whose rows take their width from the packets
MOST_PATIENCE: Final = 1024
TELL_EVERY: Final = 0.25


def _address(array: Any) -> int:
    """Several times as quick as `array.ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def _new_state(placer: Placer, packets: int, window: int) -> tuple[Mapping, Assembly]:
    """An `Assembly`, followed by its tables. Pages that are never used cost nothing."""
    form = placer.format
    history = 1 << min(max((4 * window * packets - 1).bit_length(), 12), 22)
    sizes = [
        Assembly.SIZE,
        b.HELD_ROOM + 2 * (LONGEST + 1),
        8 * history,
        Source.SIZE * (b.SENDERS if placer.is_users else form.sources),
        *[OpenBlock.SIZE * window, Span.SIZE * form.sources] * b.RUNS,
    ]
    memory = Mapping(sum(sizes))
    state = Assembly.at(memory.address)
    starts = iter((memory.address + np.cumsum(sizes)).tolist())
    state.room, state.history, state.source_states = next(starts), next(starts), next(starts)
    for run in state.runs:
        run.blocks, run.spans = next(starts), next(starts)
    state.packets, state.window, state.history_mask = packets, window, history - 1
    state.first, state.step, state.sources = form.first, form.step, form.sources
    state.last_tick, state.by_sender = b.FURTHEST // form.sources, placer.is_users
    if isinstance(form, Spead):
        state.stops, state.stops_by_sender = form.stops or 0, form.stops is None
    return memory, state


def _set_counter_width(state: Assembly, bits: int) -> None:
    rows, quarter = state.window * state.packets, 1 << min(bits - 2, 60)
    ticks = -(-rows // state.sources)
    state.bits, state.reach = bits, min((ticks + 1) * state.step, max(quarter, 2 * state.step))
    state.patience = max(min(rows, MOST_PATIENCE, quarter // state.step * state.sources), 3)


class Blocks:
    """An iterator of `Block`s."""

    def __init__(
        self,
        channel: Channel,
        placer: Placer,
        memory: tuple[Mapping, Assembly],
        buffers: Buffers,
        timeout: float | None,
        may_use_tiles: bool,
    ) -> None:
        self._channel, self._placer, self._buffers, self._timeout = (
            channel,
            placer,
            buffers,
            timeout,
        )
        self._memory, self._state = memory
        self._fill, self._reasons = library().fill_blocks, Reasons(channel.name, memory[1], placer)
        self._open: dict[tuple[int, int], tuple[Buffer, Notes]] = {}  # by run and index
        self._accounts: dict[int, Account] = {}
        self._batch: Batch | None = None
        self._last: Block | None = None
        self._handed_over = self._missing_before = 0
        self._ending: Exception | None = None
        self._is_quiet, self._next_telling = True, 0.0
        self._placing = None
        if may_use_tiles:
            leave = weakref.WeakMethod(self._leave_board)  # the channel keeps the placing
            self._placing = Placing(channel, memory, placer, leave)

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
                return self._hand_over(state.wanted_run, state.wanted)
            if wants == b.WANTS_BUFFER:
                if crowded := self._open_block(state.wanted_run, state.wanted):
                    return self._hand_over(*crowded)
            elif wants == b.WANTS_WIDER_ROWS:
                self._widen()
            elif wants == b.WANTS_OWN_BUFFER:
                self._move_off_board(state.wanted_run, state.wanted)
            elif wants == b.RUN_ENDED:
                if account := self._accounts.pop(state.wanted_run, None):
                    self._missing_before += account.missing(state, state.runs[state.wanted_run])
            elif self._ending:
                self._reasons.tell(is_quiet=True)
                ending, self._ending = self._ending, StopIteration()
                if self._placing:
                    self._placing.end()
                raise ending
            else:
                state.cursor = state.count = 0
                self._ending = self._receive() if wants == b.WANTS_PACKETS else StopIteration()
                if self._ending:
                    state.occasion = b.FINAL

    def _quiet_seconds(self) -> float:
        state = self._state
        gap = state.pace / 1e9 if state.packets > state.sources else 0.0
        return min(max(QUIET_GAPS * gap, QUIET_SECONDS), LONGEST_QUIET)

    def _receive(self) -> Exception | None:
        """Returns what is to end the loop, if the stream has ended."""
        state, timeout = self._state, self._timeout
        receive = self._placing.receive if self._placing else self._channel.recv_batch
        if self._is_quiet or time.monotonic() >= self._next_telling:
            self._reasons.tell(is_quiet=self._is_quiet)
            self._next_telling = time.monotonic() + TELL_EVERY
        try:
            batch = receive(b.BATCH, GATHER_SECONDS, GATHER_PACKETS)
            if not batch:
                self._reasons.tell(is_quiet=False)
                batch = receive(b.BATCH, self._quiet_seconds() if timeout is None else timeout)
        except EndOfCapture:
            return StopIteration()
        except BadCapture as error:
            return error
        if not batch:
            if timeout is not None:
                return StopIteration()
            state.occasion, self._is_quiet = 0 if self._is_quiet else b.QUIET, True
            return None
        packets, origin = packets_at(batch)
        self._placer.run(packets, len(batch), origin, address_of(state.placements))
        if self._placing:
            library().find_placed(self._memory.address, packets, len(batch), origin)
        if state.bits != self._placer.bits:
            _set_counter_width(state, self._placer.bits)
        self._batch, state.count, self._is_quiet = batch, len(batch), False
        return None

    def _slot(self, which: int, index: int) -> OpenBlock:
        return OpenBlock.at(self._state.runs[which].blocks, index % self._state.window)

    @property
    def _offers(self) -> Offers | None:
        return self._placing.offers if self._placing else None

    def _move_off_board(self, which: int, index: int) -> None:
        """Copy an open block, so that what a tile has put in its buffer stays there."""
        buffer, notes = self._open[which, index]
        if isinstance(buffer, BoardBuffer) and (offers := self._offers):
            self._lend(which, index, self._buffers.copy_of(buffer), notes)
            offers.withdraw(buffer.number)

    def _leave_board(self) -> None:
        for key in list(self._open):
            self._move_off_board(*key)

    def _lend(self, which: int, index: int, buffer: Buffer, notes: Notes) -> None:
        self._open[which, index], slot = (buffer, notes), self._slot(which, index)
        slot.data, slot.notes = _address(buffer[1]), _address(notes.memory)
        number = buffer.number if isinstance(buffer, BoardBuffer) else None
        slot.first_claim = 0 if number is None else number * self._state.packets + 1
        slot.pieces = 0 if notes.pieces is None else _address(notes.pieces)

    def _open_block(self, which: int, index: int) -> tuple[int, int] | None:
        """Where several runs crowd too few buffers, returns a block that must make room first."""
        state, runs = self._state, 1
        if state.run_count > 1:
            runs = len({which, *self._accounts, *(run for run, _ in self._open)})
        if len(self._open) >= state.window and not self._buffers.has_free(runs):
            ((fullest, _),) = Tally(run for run, _ in self._open).most_common(1)
            return min(key for key in self._open if key[0] == fullest)
        offers, patience = (
            self._offers,
            LONGEST_PATIENCE if self._timeout is None else self._timeout,
        )
        offered = offers.offered(state.runs[which].number, index) if offers else None
        buffer = self._buffers.take(runs, patience, offered)
        if offers and offered:
            offers.opened(index)
        self._lend(which, index, buffer, Notes(state.packets, state.header, state.piece_stride))
        state.runs[which].open_count += 1
        return None

    def _widen(self) -> None:
        """Make room in every open block for the longer data or header of a packet that waits."""
        state, payload, header = self._state, self._state.wanted_payload, self._state.wanted_header
        stride = round_up(16 + payload // b.GRANULE + 2, 8) * state.wants_pieces
        if payload != state.payload and (offers := self._offers):
            self._leave_board()
            offers.withdraw_all()
        self._buffers.widen(payload)
        wider = {
            key: (self._buffers.widened(buffer), notes.widened(header, stride))
            for key, (buffer, notes) in self._open.items()
        }
        for key, parts in wider.items():
            self._lend(*key, *parts)
        state.payload, state.header, state.piece_stride = payload, header, stride

    def _hand_over(self, which: int, index: int) -> Block:
        run, slot = self._state.runs[which], self._slot(which, index)
        buffer, offers = self._open[which, index][0], self._offers
        if isinstance(buffer, BoardBuffer) and offers and not offers.close(buffer.number):
            self._move_off_board(which, index)
        rows = slot.rows - slot.handed_rows
        slot.handed_rows = slot.rows
        slot.data, slot.was_handed_over, run.has_handed_over = 0, 1, 1
        run.open_count -= 1
        buffer, notes = self._open.pop((which, index))
        self._last = block = Block(index, run.number - 1, buffer, notes, self._buffers)
        if rows < len(block.present):
            block.data[~block.present] = block.headers[~block.present] = 0
        account = self._accounts.setdefault(which, Account(index, index))
        account.first, account.last = min(account.first, index), max(account.last, index)
        account.rows += rows
        self._handed_over += 1
        return block

    @property
    def misplaced(self) -> dict[str, int]:
        """The packets that `stats` counts as misplaced, by reason."""
        return self._reasons.counts()

    def stats(self) -> dict[str, int]:
        """Packets by what became of them; and rows that are `missing`, `blocks` and `restarts`.

        `in_tile` is how many of the `placed` ones a tile had put there itself.
        """
        state = self._state
        missing = sum(each.missing(state, state.runs[run]) for run, each in self._accounts.items())
        return dict(zip(b.COUNTS, state.counts, strict=False)) | {
            "misplaced": sum(self.misplaced.values()),
            "restarts": max(state.run_count - 1, 0),
            "missing": self._missing_before + missing,
            "blocks": self._handed_over,
            "in_tile": state.in_tile,
        }


def assemble(
    channel: Channel,
    place: Any,
    packets: int = 256,
    payload: int | None = None,
    window: int = 4,
    buffers: int | Iterable[Any] | None = None,
    timeout: float | None = None,
    *,
    short: bool | None = None,
    state: Any = None,
) -> Blocks:
    """Blocks of `packets` rows of `payload` bytes, in rising order, `window` of them open at once.

    `place` is from `tiled.formats`, or an `@njit` function from a payload to (block, row, start),
    which may also take the packet and `state`. Without `payload`, rows are as long as the longest
    data. `short` says whether any row may have less. The loop ends at a capture's end, when every
    sender has stopped, or after `timeout` quiet seconds.
    """
    port_of(channel).check_can_receive()
    deadline_after(timeout)
    packets = whole_number("packets", packets, 1, 1 << 24)
    payload = None if payload is None else whole_number("payload", payload, 1, 1 << 30)
    window = whole_number("window", window, 1, 4096)
    if not isinstance(place, Spead) and (payload or 0) > LONGEST:
        raise ConfigError(f"payload is the data of one packet, and {payload} bytes fit in none.")
    pool = Buffers(buffers, packets, payload, window)
    placer = Placer(place, packets, pool.payload, state)
    memory, made = _new_state(placer, packets, window)
    _set_counter_width(made, placer.bits)
    made.payload = pool.payload
    made.widest = pool.payload or max(LARGEST_GUESS // packets, LONGEST)
    states_no_length = placer.is_users or isinstance(place, Counter)
    made.cuts = payload is not None and states_no_length
    if short or (short is None and payload is None):
        made.short = b.ANYWHERE
    elif short is None and (states_no_length or isinstance(place, Vita49)):
        made.short = b.AT_FRAME_END
    may_use_tiles = buffers is None and not (placer.is_users or port_of(channel).is_offline)
    return Blocks(channel, placer, (memory, made), pool, timeout, may_use_tiles)
