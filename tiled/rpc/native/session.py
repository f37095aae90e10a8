"""A client's session: its handshake, its timers and its end."""

from typing import Final

from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import address_of
from tiled.rpc import layout, wire
from tiled.rpc.layout import (
    CONNECTING,
    DOWN,
    FREE,
    MILLISECOND,
    NEVER,
    PULLING,
    UNUSED,
    UP,
    Engine,
    Job,
    Link,
    Reader,
    Slot,
)
from tiled.rpc.native import foreign as c
from tiled.rpc.native import links, pulling
from tiled.rpc.native.packets import Arrival, clock, flush, send_message, send_step, step_word
from tiled.rpc.native.reading import forget_reads
from tiled.rpc.native.regions import unpin

SETTLE_AFTER: Final = 100 * MILLISECOND  # without a call; then both ends free the session's slots
PINGS_PER_LEASE: Final = 4
FEWEST_PROBES: Final = 4  # so that a pause of our own is not taken for the peer's death
MOST_DOUBLINGS: Final = 10
REPEATS_INTO_SILENCE: Final = 8
TERMS: Final = wire.GREETING - wire.CONTROL

_word = raw.stack(8)


@inline
def note_failure(job: Job) -> None:
    job.failures += 1
    if job.group:
        raw.store64(job.group, raw.load64(job.group) + 1)


@routine
def end_job(engine: Engine, job: Job, error: int) -> None:
    job.pending, job.error = 0, error
    if error:
        note_failure(job)
    if job.token:
        c.append(engine.finished, job.token)
    engine.events += 1


@inline
def release(engine: Engine, link: Link, slot: Slot) -> None:
    unpin(link, slot)
    if raw.unlikely(slot.state == PULLING):
        pulling.stop_pull(engine, link, slot)
    if raw.unlikely(slot.inbox != 0):
        py.Py_DecRef(slot.inbox)
        slot.inbox = 0
    slot.state, slot.due = FREE, NEVER
    slot.next, link.first_free = link.first_free, links.slot_number(link, slot.index)
    link.in_flight -= 1


@inline
def _fail_job(engine: Engine, job: Job, error: int, detail: int) -> None:
    if job.pending:
        job.detail = detail
        end_job(engine, job, error)


@routine
def fail(engine: Engine, link: Link, error: int, detail: int) -> None:
    """End the session and its calls. The next call makes a new one."""
    for number in range(link.capacity):
        slot = Slot.at(link.slots, number)
        if slot.state != FREE:
            release(engine, link, slot)
            _fail_job(engine, Job.at(slot.job), error, detail)
    while link.first_job:
        job = Job.at(link.first_job)
        link.first_job = job.next
        _fail_job(engine, job, error, detail)
    links.drop_table(engine, link)
    forget_reads(engine, link)
    link.state = DOWN


@inline
def _next_probe(link: Link) -> int:
    doublings = min(max(link.unanswered - 1 - links.PLAIN_REPEATS, 0), MOST_DOUBLINGS)
    return link.probed_at + min(link.timeout << doublings, link.longest_timeout)


@routine
def _probe(engine: Engine, link: Link) -> None:
    """Send what the server must answer at once: a HELLO, or in a session a PING."""
    if link.state == UP:
        link.ping_attempt, link.is_ping_timed = (link.ping_attempt + 1) & wire.ATTEMPT_MASK, 1
        word = step_word(wire.PING, link.ping_attempt, link.session)
        send_step(engine, link, link.floor, word, 0)
    else:
        word = step_word(wire.HELLO, wire.VERSION, link.session)
        reader, features = Reader.at(link.reader), wire.PACKING | wire.RDMA * (link.reader != 0)
        more = wire.PAIR_ADDRESS if link.reader and reader.stage != layout.UNMADE else 0
        terms = send_step(engine, link, link.nonce, word, TERMS + more)
        if terms:
            raw.store64(terms, link.cookie)
            raw.store64(terms + 8, link.wanted_window | link.wanted_packet << 16 | features << 32)
            raw.copy(terms + TERMS, address_of(reader.address), more)
    if not link.unanswered:
        link.unanswered_since = engine.now
    link.unanswered += 1
    link.probed_at = engine.now
    links.wake_at(engine, link, _next_probe(link))


@routine
def connect(engine: Engine, link: Link) -> None:
    random = _word()
    c.getrandom(random, 8, 0)
    link.state, link.remote, link.cookie, link.is_ping_timed = CONNECTING, 0, 0, 0
    link.nonce = raw.load64(random) & wire.INDEX_MASK
    links.forget_path(link)
    if link.reader:
        Reader.at(link.reader).stage = layout.UNMADE
    _probe(engine, link)


@routine
def _ask_for_pairing(engine: Engine, link: Link, arrival: Arrival, size: int) -> None:
    """Python takes the next step with the queue pair, and then calls `greet_again`."""
    if not arrival.request_type & wire.RDMA:
        fail(engine, link, wire.NO_RDMA, 0)
        return
    note = c.new_bytes(16 + size)
    if note:
        raw.store64(py.PyBytes_AS_STRING(note), link.session)
        raw.store64(py.PyBytes_AS_STRING(note) + 8, link.nonce)
        raw.copy(py.PyBytes_AS_STRING(note) + 16, arrival.body + TERMS, size)
    c.hand_over(engine.pairings, note)
    engine.events += 1


@export
def greet_again(engine: Engine, session: int, nonce: int, stage: int) -> None:
    """With UNMADE, the queue pair has failed."""
    link = links.link_of(engine, session)
    if link.session != session or link.state != CONNECTING or link.nonce != nonce:
        return
    engine.now, link.unanswered, Reader.at(link.reader).stage = clock(), 0, stage
    if stage == layout.UNMADE:
        fail(engine, link, layout.NO_RDMA_HERE, 0)
    else:
        _probe(engine, link)
        flush(engine)


@inline
def _take_welcome(engine: Engine, link: Link, arrival: Arrival) -> bool:
    first_index, terms = raw.load64(arrival.body), raw.load64(arrival.body + 8)
    window, packet, lease = terms & 0xFFFF, terms >> 16 & 0xFFFF, raw.shift_right(terms, 32)
    if not (
        0 < window <= link.wanted_window
        and wire.SMALLEST_PACKET <= packet <= link.wanted_packet
        and raw.below(first_index, wire.INDEX_MASK // 2 + 1)
        and lease > 0
        and arrival.request_type & wire.PACKING
    ):
        engine.counters.malformed += 1
        return False
    if link.reader and Reader.at(link.reader).stage != layout.CONNECTED:
        _ask_for_pairing(engine, link, arrival, wire.PAIR_ADDRESS)
        return False
    if link.unanswered == 1:
        links.measure(engine, link, link.probed_at)
    link.state, link.remote, link.lease = UP, arrival.value, lease * MILLISECOND
    link.unanswered = 0
    links.begin(engine, link, first_index, window, packet)
    return True


@routine
def take_session_step(engine: Engine, link: Link, arrival: Arrival) -> bool:
    """True if the session has just begun."""
    step = arrival.step
    if link.state == CONNECTING and arrival.index == link.nonce:
        if step == wire.WELCOME:
            return _take_welcome(engine, link, arrival)
        if step == wire.CHALLENGE and link.reader and Reader.at(link.reader).stage == layout.UNMADE:
            link.cookie = raw.load64(arrival.body)
            _ask_for_pairing(engine, link, arrival, 0)
        elif step == wire.CHALLENGE and raw.load64(arrival.body) != link.cookie:
            if not link.cookie:  # a server that never takes its own cookies is as good as silent
                link.unanswered = 0
            link.cookie = raw.load64(arrival.body)
            if not link.unanswered:
                _probe(engine, link)
        elif step == wire.REFUSED:
            is_known = arrival.value == wire.SERVER_FULL or arrival.value == wire.NO_RDMA
            fail(engine, link, arrival.value if is_known else wire.OTHER_VERSION, arrival.detail)
        else:
            engine.counters.duplicates += 1
    elif link.state != UP or not link.first_index <= arrival.index <= link.highest:
        engine.counters.stale += 1
    elif step == wire.PONG:
        if link.is_ping_timed and arrival.detail == link.ping_attempt:
            link.is_ping_timed = 0  # a repeated call gives no sample of its own, so this stands in
            links.measure(engine, link, link.probed_at)
        link.unanswered, link.confirmed = 0, max(link.confirmed, arrival.index)
        link.heard_at = engine.now
        links.wake_at(engine, link, engine.now)  # for the calls that `_retransmit` held back
    elif step == wire.RESET:
        is_known = arrival.value == wire.SERVER_CLOSED or arrival.value == wire.READ_FAILED
        fail(engine, link, arrival.value if is_known else wire.FORGOTTEN, 0)
    else:
        engine.counters.malformed += 1
    return False


@inline
def _retransmit(engine: Engine, link: Link) -> tuple[bool, int]:
    """Whether a call was overdue, and when the next one is."""
    # A server that has gone quiet is more likely behind than deaf, and a whole window again would
    # put it further behind. So most calls wait for the answer to a PING.
    is_quiet = engine.now - link.heard_at > link.timeout // 2
    overdue, due = 0, NEVER
    for number in range(link.capacity):
        slot = Slot.at(link.slots, number)
        if slot.due <= engine.now:
            overdue += 1
            if is_quiet and overdue > REPEATS_INTO_SILENCE:
                due = min(due, engine.now + link.timeout)
                continue
            if slot.state == PULLING:
                pulling.ask_again(engine, link, slot)
            else:
                links.back_off(engine, link, slot)
                send_message(engine, link, slot)
        due = min(due, slot.due)
    return overdue > 0, due


@routine
def tend_client(engine: Engine, link: Link) -> int:
    """Do what is due, and return when to look again."""
    now = engine.now
    if link.unanswered >= FEWEST_PROBES and now - link.unanswered_since >= link.patience:
        fail(engine, link, layout.SILENT, link.state == UP)
        return NEVER
    if link.state == CONNECTING:
        if now >= _next_probe(link):
            _probe(engine, link)
        return _next_probe(link)

    was_overdue, due = _retransmit(engine, link)
    if link.in_flight:
        due = min(due, now + SETTLE_AFTER)
    elif link.slots and now >= link.active_at + SETTLE_AFTER:
        link.floor = link.highest
        links.drop_table(engine, link)
    elif link.slots:
        due = link.active_at + SETTLE_AFTER

    # Only a PING names our end of the session, so only its answer can tell us of a restart.
    renewal = link.probed_at + link.lease // PINGS_PER_LEASE
    is_owed = link.unanswered > 0 or link.confirmed != link.floor
    if (was_overdue or is_owed or now >= renewal) and now >= _next_probe(link):
        _probe(engine, link)
        is_owed = True
    return min(due, _next_probe(link) if is_owed else max(renewal, _next_probe(link)))


@export
def close_client(engine: Engine, session: int) -> None:
    link = links.link_of(engine, session)
    if link.state == UP:  # if this is lost, the lease runs out
        send_step(engine, link, link.highest, wire.CLOSE, 0)
        flush(engine)
    fail(engine, link, layout.CLIENT_CLOSED, 0)
    link.state, link.session = UNUSED, 0
