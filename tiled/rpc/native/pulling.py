"""The body of a large message: its receiver asks for pieces as its credits allow."""

from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.rpc import wire
from tiled.rpc.layout import NEVER, NONE, PULLING, Engine, Link, Slot
from tiled.rpc.native.foreign import calloc, free
from tiled.rpc.native.links import back_off, note_answer, slot_number, start_timer
from tiled.rpc.native.packets import Arrival, flush, is_small, send_about, step_word
from tiled.rpc.wire import PULL_WIDTH

FEWEST_CREDITS: Final = 16  # neither loss nor other sessions take these


@inline
def _ones(count: int) -> int:
    return raw.shift_right(-1, PULL_WIDTH - count)


@inline
def _pieces(link: Link, length: int) -> int:
    return (length + link.piece - 1) // link.piece


@inline
def _ask(engine: Engine, link: Link, slot: Slot, first: int, wanted: int) -> None:
    word = step_word(wire.PULL, link.pull_attempt, first)
    target = send_about(engine, link, slot, slot.size, word, 8)
    if target:
        raw.store64(target, wanted)


@routine
def spend_credits(engine: Engine, link: Link) -> None:
    """Ask for more, oldest message first. Sessions that pull at once share the credits."""
    share = min(link.allowance, link.credits // max(1, engine.pulling))
    share = min(max(share, FEWEST_CREDITS), link.credits)
    while link.first_pull != NONE:
        slot = Slot.at(link.slots, link.first_pull)
        wanted = min(slot.pieces - slot.asked, PULL_WIDTH)
        count = min(wanted, share - link.asked)
        if count < min(wanted, (share + 1) // 2):  # not worth a packet yet
            return
        _ask(engine, link, slot, slot.asked, _ones(count))
        if slot.asked == slot.got:
            slot.is_timed = 1
            start_timer(engine, link, slot)
        slot.asked += count
        link.asked += count
        if slot.asked == slot.pieces:
            link.first_pull = slot.next


@routine
def start_pull(engine: Engine, link: Link, slot: Slot, size: int, target: int) -> bool:
    """False if there is no memory."""
    slot.pieces = _pieces(link, size)
    slot.bitmap = calloc(slot.pieces // PULL_WIDTH + 1, 8)
    if not slot.bitmap:
        return False
    slot.state, slot.size, slot.target, slot.due = PULLING, size, target, NEVER
    slot.asked = slot.got = 0
    slot.next = NONE
    if link.first_pull == NONE:
        link.first_pull = slot_number(link, slot.index)
    else:
        Slot.at(link.slots, link.last_pull).next = slot_number(link, slot.index)
    link.last_pull = slot_number(link, slot.index)
    engine.pulling += link.pulls == 0
    link.pulls += 1
    spend_credits(engine, link)
    return True


@routine
def stop_pull(engine: Engine, link: Link, slot: Slot) -> None:
    """Whole or not. Its credits are free for `spend_credits`."""
    if link.reader:  # it was read, not pulled
        return
    if slot.asked < slot.pieces:
        number, before, at = slot_number(link, slot.index), NONE, link.first_pull
        while at != number:
            before, at = at, Slot.at(link.slots, at).next
        if before == NONE:
            link.first_pull = slot.next
        else:
            Slot.at(link.slots, before).next = slot.next
        if link.last_pull == number:
            link.last_pull = before
    link.asked -= slot.asked - slot.got
    link.pulls -= 1
    engine.pulling -= link.pulls == 0
    free(slot.bitmap)
    slot.bitmap, slot.due = 0, NEVER


@routine
def _ask_for_missing(engine: Engine, link: Link, slot: Slot) -> None:
    # Under loss most messages need several of these. Were they not timed, each would leave the
    # link's time-out twice as long.
    link.pull_attempt = (link.pull_attempt + 1) & wire.ATTEMPT_MASK
    slot.is_timed, slot.sent_at = 1, engine.now
    for first in range(0, slot.asked, PULL_WIDTH):
        have = raw.load64(slot.bitmap + first // 8)
        missing = ~have & _ones(min(PULL_WIDTH, slot.asked - first))
        if missing:
            _ask(engine, link, slot, first, missing)


@inline
def _is_last_awaited(slot: Slot, number: int) -> bool:
    """Whether every piece after this one that was asked for has come."""
    for first in range(number & -PULL_WIDTH, slot.asked, PULL_WIDTH):
        missing = ~raw.load64(slot.bitmap + first // 8) & _ones(min(PULL_WIDTH, slot.asked - first))
        if raw.shift_right(missing, max(0, number - first)):
            return False
    return True


@routine
def take_piece(engine: Engine, link: Link, slot: Slot, arrival: Arrival) -> bool:
    """True if the message is now whole."""
    number = arrival.value
    offset = number * link.piece
    if (
        link.reader
        or number >= slot.asked
        or arrival.length != slot.size
        or arrival.body_length != min(link.piece, slot.size - offset)
    ):
        engine.counters.malformed += 1
        return False
    word, bit = slot.bitmap + 8 * (number // PULL_WIDTH), 1 << (number % PULL_WIDTH)
    if raw.load64(word) & bit:
        engine.counters.duplicates += 1
        return False
    raw.store64(word, raw.load64(word) | bit)
    raw.copy(slot.target + offset, arrival.body, arrival.body_length)
    slot.got += 1
    link.asked -= 1
    link.allowance = min(link.allowance + 1, link.credits)
    if arrival.detail != link.pull_attempt:  # it answers an earlier PULL than the one we time
        slot.is_timed = 0
    note_answer(engine, link, slot)
    if slot.got < slot.asked:
        start_timer(engine, link, slot)
        if arrival.detail == link.pull_attempt and _is_last_awaited(slot, number):
            _ask_for_missing(engine, link, slot)  # pieces leave in order, so the rest were lost
    else:
        slot.due = NEVER
    is_whole = slot.got == slot.pieces
    if is_whole:
        stop_pull(engine, link, slot)
    if link.first_pull != NONE:
        spend_credits(engine, link)
    return is_whole


@routine
def ask_again(engine: Engine, link: Link, slot: Slot) -> None:
    """No piece has come for a whole time-out."""
    link.allowance //= 2
    back_off(engine, link, slot)
    _ask_for_missing(engine, link, slot)


@routine
def send_pieces(engine: Engine, link: Link, slot: Slot, arrival: Arrival) -> None:
    """Answer a PULL."""
    first, wanted = arrival.value, raw.load64(arrival.body)
    if (
        not wanted
        or is_small(link, slot.length)
        or arrival.length != slot.length
        or first + PULL_WIDTH - raw.leading_zeros(wanted) > _pieces(link, slot.length)
    ):
        engine.counters.malformed += 1
        return
    while wanted:
        number = first + raw.trailing_zeros(wanted)
        wanted &= wanted - 1
        offset = number * link.piece
        size = min(link.piece, slot.length - offset)
        word = step_word(wire.PIECE, arrival.detail, number)
        target = send_about(engine, link, slot, slot.length, word, size)
        if target:
            raw.copy(target, slot.data + offset, size)
    if slot.length > PULL_WIDTH * link.piece:  # the tile can start while we copy more
        flush(engine)
