"""The client's end of a session."""

from typing import Final

from tiled.jit import cpython as py
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import address_of
from tiled.port.native import port
from tiled.rdma.verbs import ACCESS_REMOTE_READ
from tiled.rpc import layout, wire
from tiled.rpc.layout import (
    ASKING,
    CONNECTING,
    DOWN,
    FREE,
    NONE,
    PULLING,
    UP,
    Engine,
    Job,
    Link,
    Reader,
    Slot,
)
from tiled.rpc.native import foreign as c
from tiled.rpc.native import links, pulling, reading
from tiled.rpc.native.packets import Arrival, clock, flush, is_small, send_message, send_step
from tiled.rpc.native.regions import pin, unpin
from tiled.rpc.native.session import (
    connect,
    end_job,
    fail,
    note_failure,
    release,
    take_session_step,
)

TARGET_SIZE: Final = 16  # an entry of `Job.into`


@inline
def _count_call(engine: Engine, job: Job) -> None:
    """One more of its calls has ended. A job with `ended` reports that, and any other its end."""
    job.pending -= 1
    if not job.pending:
        end_job(engine, job, 0)
    elif job.ended and not job.is_reported:
        job.is_reported = 1
        c.append(engine.finished, job.token)
        engine.events += 1


@inline
def _end_call(engine: Engine, link: Link, slot: Slot, status: int, result: int) -> None:
    """Takes over the reference to `result`, which may be 0."""
    job, item = Job.at(slot.job), slot.item
    if result:
        py.PyList_SetItem(job.results, slot.item, result)
    if raw.unlikely(status != wire.OK):
        raw.store8(job.statuses + slot.item, status)
        note_failure(job)
    elif job.lengths:
        raw.store64(job.lengths + 8 * slot.item, slot.size)
    slot.state = ASKING  # any pull has stopped
    release(engine, link, slot)
    if job.ended:
        raw.store64(job.ended + 8 * job.ended_count, item)
        job.ended_count += 1
    _count_call(engine, job)


@inline
def _launch(engine: Engine, link: Link, job: Job) -> None:
    number = link.first_free
    slot = Slot.at(link.slots, number)
    link.first_free = slot.next
    link.in_flight += 1
    link.highest = (link.highest | (link.stride - 1)) + 1 + number
    slot.index, slot.state, slot.request_type = link.highest, ASKING, job.request_type
    if job.rows:
        slot.data, slot.length = job.rows + job.started * job.row_length, job.row_length
    else:
        request = py.PyTuple_GetItem(job.requests, job.started)
        slot.data, slot.length = py.PyBytes_AS_STRING(request), py.PyBytes_GET_SIZE(request)
    slot.job, slot.item, slot.is_timed = address_of(job), job.started, 1
    job.started += 1
    engine.counters.calls += 1
    if (
        raw.unlikely(link.reader != 0)
        and not is_small(link, slot.length)
        and not pin(link, slot, slot.data, slot.length, ACCESS_REMOTE_READ)
    ):
        _end_call(engine, link, slot, layout.NOT_PINNED_HERE, 0)
        return
    send_message(engine, link, slot)
    links.start_timer(engine, link, slot)


@routine
def pump(engine: Engine, link: Link) -> None:
    """Start the calls that wait, as far as the window goes."""
    while link.first_job and link.in_flight < link.window:
        job = Job.at(link.first_job)
        if job.is_fenced and not job.started and link.in_flight:
            return
        if job.group and not job.started and raw.load64(job.group):
            end_job(engine, job, layout.SKIPPED)
        elif not job.count:
            end_job(engine, job, 0)
        elif job.ended and raw.load8(job.statuses + job.started):  # given up before its turn
            job.started += 1
            _count_call(engine, job)
            if job.started < job.count:
                continue
        else:
            if link.first_free == NONE and not links.grow(engine, link, link.capacity):
                if not link.in_flight:
                    fail(engine, link, layout.NO_MEMORY, 0)
                return
            _launch(engine, link, job)
            if job.started < job.count:
                continue
        link.first_job = job.next


@inline
def _complete(engine: Engine, link: Link, slot: Slot, status: int, result: int) -> None:
    _end_call(engine, link, slot, status, result)
    if link.first_job:
        pump(engine, link)


@inline
def _has_place(job: Job) -> bool:
    return job.into | job.out != 0


@inline
def _place(slot: Slot, length: int) -> int:
    """Where the caller wants a response of this length; NONE if it wants no such response."""
    job = Job.at(slot.job)
    if job.into:
        entry = job.into + slot.item * TARGET_SIZE
        return raw.load64(entry) if raw.load64(entry + 8) == length else NONE
    if length > job.out_length or (length < job.out_length and not job.lengths):
        return NONE
    return job.out + slot.item * job.out_length


@inline
def _take_small(engine: Engine, link: Link, slot: Slot, arrival: Arrival) -> None:
    status, result, slot.size = arrival.detail, 0, arrival.length
    if _has_place(Job.at(slot.job)) and status == wire.OK:
        target = _place(slot, arrival.length)
        if target != NONE:
            raw.copy(target, arrival.body, arrival.length)
        else:
            status = layout.WRONG_LENGTH
    else:
        result = c.bytes_of(arrival.body, arrival.length)
        status = status if result else layout.NO_MEMORY
    _complete(engine, link, slot, status, result)


@routine
def _take_offer(engine: Engine, link: Link, slot: Slot, offer: Arrival) -> None:
    unpin(link, slot)  # the request
    if _has_place(Job.at(slot.job)):
        target = _place(slot, offer.length)
    else:
        slot.inbox = c.new_bytes(offer.length)
        target = py.PyBytes_AS_STRING(slot.inbox) if slot.inbox else 0
    status = layout.WRONG_LENGTH if target == NONE else layout.NO_MEMORY
    if target > 0 and link.reader:
        if reading.start_read(engine, link, slot, offer, target):
            return
        status = layout.NOT_PINNED_HERE
    elif target > 0 and pulling.start_pull(engine, link, slot, offer.length, target):
        return
    send_step(engine, link, slot.index, wire.DONE, 0)
    _complete(engine, link, slot, status, 0)


@routine
def _take_whole(engine: Engine, link: Link, slot: Slot) -> None:
    send_step(engine, link, slot.index, wire.DONE, 0)
    result, slot.inbox = slot.inbox, 0
    _complete(engine, link, slot, wire.OK, result)


@routine
def take_read_responses(engine: Engine, link: Link) -> None:
    found = reading.next_read(engine, link)
    while found:
        _take_whole(engine, link, Slot.at(found))
        found = reading.next_read(engine, link)
    if Reader.at(link.reader).is_broken:
        send_step(engine, link, link.highest, wire.CLOSE, 0)
        fail(engine, link, wire.READ_FAILED, 0)


@routine
def _take_step(engine: Engine, link: Link, slot: Slot, arrival: Arrival) -> None:
    step = arrival.step
    if step == wire.PIECE and slot.state == PULLING:
        if pulling.take_piece(engine, link, slot, arrival):
            _take_whole(engine, link, slot)
    elif slot.state == PULLING:
        engine.counters.duplicates += 1
    elif step == wire.PULL:
        links.note_answer(engine, link, slot)
        pulling.send_pieces(engine, link, slot, arrival)
        links.start_timer(engine, link, slot)
    elif step == wire.OFFER and not is_small(link, arrival.length):
        links.note_answer(engine, link, slot)
        _take_offer(engine, link, slot, arrival)
    elif step == wire.FAILED and wire.OK < arrival.detail <= wire.LAST_STATUS:
        links.note_answer(engine, link, slot)
        _take_small(engine, link, slot, arrival)
    else:
        engine.counters.malformed += 1


@routine
def _take_stray(engine: Engine, link: Link, arrival: Arrival) -> None:
    engine.counters.stale += 1
    wants_more = arrival.step == wire.OFFER or arrival.step == wire.PULL
    if wants_more and link.first_index < arrival.index <= link.highest:
        send_step(engine, link, arrival.index, wire.DONE, 0)  # we gave up, or our DONE was lost


@inline
def take_response(engine: Engine, arrival: Arrival) -> None:
    link = links.link_of(engine, arrival.session)
    is_ours = link.state == UP or link.state == CONNECTING
    if raw.unlikely(not is_ours or not links.is_from_peer(link, arrival)):
        engine.counters.unknown_session += 1
        return
    if raw.unlikely(0 < arrival.step < wire.OFFER):
        if take_session_step(engine, link, arrival):
            pump(engine, link)
        return
    number = links.slot_number(link, arrival.index)
    slot = Slot.at(link.slots, number)
    if number >= link.capacity or slot.index != arrival.index or slot.state == FREE:
        _take_stray(engine, link, arrival)
        return
    link.unanswered, link.active_at, link.heard_at = 0, engine.now, engine.now
    if arrival.request_type != slot.request_type:
        engine.counters.malformed += 1
    elif arrival.step:
        _take_step(engine, link, slot, arrival)
    elif slot.state == ASKING:
        links.note_answer(engine, link, slot)
        _take_small(engine, link, slot, arrival)
    else:
        engine.counters.malformed += 1


@export
def longest_request(engine: Engine, requests: int) -> int:
    """Of a tuple; -1 if one is not bytes."""
    longest = 0
    for item in range(py.PyTuple_Size(requests)):
        request = py.PyTuple_GetItem(requests, item)
        if py.type_of(request) != engine.bytes_type:
            return -1
        longest = max(longest, py.PyBytes_GET_SIZE(request))
    return longest


@export
def submit(engine: Engine, session: int, job: Job, more_may_follow: int) -> None:
    """A job of no calls ends once there is a session.

    If more may follow, a datagram that has room for them waits for `send_held`.
    """
    link = links.link_of(engine, session)
    engine.now, engine.is_choked = clock(), 0
    if link.session != session:
        end_job(engine, job, layout.CLIENT_CLOSED)
        return
    if link.first_job:
        Job.at(link.last_job).next = address_of(job)
    else:
        link.first_job = address_of(job)
    link.last_job, link.active_at = address_of(job), engine.now
    if link.state == UP:
        pump(engine, link)
    elif link.state == DOWN:
        connect(engine, link)
    if more_may_follow:
        port.flush(engine.port)
    else:
        flush(engine)


@export
def send_held(engine: Engine) -> None:
    flush(engine)


@export
def cancel_call(engine: Engine, session: int, job: Job, item: int) -> None:
    """Give up one call of a job that has `ended`."""
    link = links.link_of(engine, session)
    if not job.pending:
        return
    if item >= job.started:
        raw.store8(job.statuses + item, layout.GIVEN_UP)
        return
    engine.now = clock()
    for number in range(link.capacity):
        slot = Slot.at(link.slots, number)
        if slot.state != FREE and slot.job == address_of(job) and slot.item == item:
            send_step(engine, link, slot.index, wire.DONE, 0)
            release(engine, link, slot)
            _count_call(engine, job)
            pulling.spend_credits(engine, link)
            pump(engine, link)
            flush(engine)
            return


@export
def cancel(engine: Engine, session: int, job: Job) -> None:
    """After this the engine touches nothing of the job's."""
    if not job.pending:
        return
    link = links.link_of(engine, session)
    engine.now = clock()
    before, at = 0, link.first_job
    while at and at != address_of(job):
        before, at = at, Job.at(at).next
    if at and before:
        Job.at(before).next = job.next
    elif at:
        link.first_job = job.next
    if at == link.last_job:
        link.last_job = before
    for number in range(link.capacity if job.started else 0):
        slot = Slot.at(link.slots, number)
        if slot.state != FREE and slot.job == address_of(job):
            send_step(engine, link, slot.index, wire.DONE, 0)
            release(engine, link, slot)
    end_job(engine, job, layout.CANCELLED)
    if link.state == UP:
        pulling.spend_credits(engine, link)
        pump(engine, link)
    elif not link.first_job:
        link.state = DOWN
    flush(engine)
