"""Completion queues, and the checks that both directions share."""

from tests.card import bus, layout
from tests.card.layout import Card, CompletionQueue, WorkQueue
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import routine
from tiled.jit.machine import syscall_number

SYS_WRITE = syscall_number("write")
SENT, RECEIVED, SEND_ERROR, RECEIVE_ERROR = 0, 2, 13, 14
VENDOR_SYNDROME = 0x68
COMPRESSED = 3 << 2
event = raw.stack(8)


@routine
def delay(card: Card) -> int:
    """A time to come, from the seeded generator."""
    if not card.late_ns:
        return 0
    card.random = card.random * 6364136223846793005 + 1442695040888963407
    return card.now + raw.shift_right(card.random, 33) % card.late_ns


@routine
def injected(queue: WorkQueue) -> int:
    """The syndrome that this request must fail with, or 0."""
    if queue.state == layout.BROKEN:
        return layout.FLUSHED
    queue.inject_after -= 1
    if queue.inject_after >= 0:
        return 0
    syndrome, queue.inject = queue.inject, 0
    return syndrome


@routine
def object_to(card: Card, syndrome: int) -> int:
    """Note a syndrome that is the request's own fault, and pass it on."""
    if syndrome:
        card.counters.bad_requests += 1
        card.counters.last_syndrome = syndrome
    return syndrome


@routine
def stage(card: Card, queue: WorkQueue, opcode: int, syndrome: int) -> int:
    """Complete the request at `queue.consumed`. Return the entry, for more fields."""
    completions = CompletionQueue.at(queue.completions)
    mask = 2 * completions.count - 1
    if completions.produced == completions.published:
        completions.due = delay(card)
    elif card.merges and opcode == SENT:
        last = completions.staged + 64 * (completions.produced - 1 & mask)
        if raw.load8(last + 63) == SENT and raw.load_be32(last + 32) == queue.user_index:
            completions.produced -= 1
            card.counters.merged += 1
    entry = completions.staged + 64 * (completions.produced & mask)
    completions.produced += 1
    raw.fill(entry, 0, 64)
    raw.store_be32(entry + 32, queue.user_index)
    if syndrome:
        raw.store8(entry + 54, VENDOR_SYNDROME)
        raw.store8(entry + 55, syndrome)
        card.counters.errors += 1
    else:
        raw.store_be64(entry + 48, card.cycles)
    raw.store_be32(entry + 56, queue.opcode << 24 | queue.number)
    raw.store_be16(entry + 60, queue.consumed)
    raw.store8(entry + 63, opcode << 4)
    return entry


@routine
def _staged(queue: CompletionQueue, ahead: int) -> int:
    return queue.staged + 64 * (queue.published + ahead & 2 * queue.count - 1)


@routine
def _slot(queue: CompletionQueue, ahead: int) -> int:
    return queue.entries + queue.entry_size * ((queue.published + ahead) % queue.count + 1) - 64


@routine
def _session_length(card: Card, queue: CompletionQueue) -> int:
    """Frames in a row that differ only in what a mini entry holds."""
    title, count = _staged(queue, 0), 1
    limit = min(queue.produced - queue.published, layout.MAX_SESSION) if queue.mini_format else 1
    if card.ends_sessions:
        limit = min(limit, queue.count - queue.published % queue.count)
    while count < limit and raw.load8(title + 63) == RECEIVED << 4:
        entry = _staged(queue, count)
        if raw.load8(entry + 63) != RECEIVED << 4 or raw.differ(entry + 28, title + 28, 8):
            break
        if raw.load32(entry + 56) != raw.load32(title + 56):  # the flow tag
            break
        count += 1
    return count


@routine
def _write_minis(card: Card, queue: CompletionQueue, count: int) -> None:
    for index in range(count):
        entry, mini = _staged(queue, index), _slot(queue, max(index & ~7, 1)) + 8 * (index & 7)
        raw.store32(mini, raw.load32(entry + (12 if queue.mini_format == layout.MINI_HASH else 20)))
        if queue.mini_format == layout.MINI_STRIDE_INDEX:
            raw.store16(mini + 2, raw.load16(entry + 60))
        raw.store32(mini + 4, raw.load32(entry + 44))
        if index & 7 == 0:
            bus.write(card, 64)
    card.counters.compressed += count
    card.counters.sessions_round_the_end += queue.published % queue.count + count > queue.count


@routine
def publish(card: Card, queue: CompletionQueue) -> int:
    """Show the program the entries that are due. Return how many still wait."""
    if card.now < queue.due and queue.produced - queue.published < queue.count:
        return queue.produced - queue.published
    while queue.published < queue.produced and not queue.overrun:
        consumer = raw.swap32(raw.load32_acquire(queue.record))
        count = _session_length(card, queue)
        mask = 0xFFFF if card.takes_short_index else 0xFFFFFF
        if consumer >> 24 or (queue.published - consumer) & mask > queue.count - count:
            queue.overrun = card.alarm = 1
            break
        source, entry = _staged(queue, 0), _slot(queue, 0)
        last = raw.load_be32(source + 60) | (1 if queue.published & queue.count else 0)
        raw.copy(entry, source, 60)
        if count > 1:
            _write_minis(card, queue, count)
            raw.store_be32(entry + 44, count)
            last |= COMPRESSED
        raw.store32_release(entry + 60, raw.swap32(last))
        bus.write(card, 64)
        queue.published += count
    return 0


@routine
def arm_was_rung(card: Card, queue: CompletionQueue, request: int) -> bool:
    """A context's queues share the register, so another's store may have hidden this one's."""
    rung = raw.swap64(raw.load64_once(queue.arm_register))
    if rung & 0xFFFFFFFF == queue.number:
        return raw.shift_right(rung, 32) == request
    slot = card.completion_queues
    while raw.load64(slot):
        other = CompletionQueue.at(raw.load64(slot))
        if other.context == queue.context and other.number == rung & 0xFFFFFFFF:
            return True
        slot += 8
    return False


@routine
def notify(card: Card, queue: CompletionQueue) -> None:
    """One event for each arming, once there is an entry beyond the index that it named."""
    request = raw.swap32(raw.load32_acquire(queue.record + 4))
    if queue.channel < 0 or request >> 24 != (queue.events & 3) << 4:
        return
    if (queue.published - request) & 0xFFFFFF and arm_was_rung(card, queue, request):
        message = event()
        raw.store64(message, queue.user_handle)
        raw.syscall(SYS_WRITE, queue.channel, message, 8)
        queue.events += 1
        card.counters.wake_ups += 1
