"""The handlers of GET, PUT and CHECK. Each checks all of a request before it copies."""

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.rpc.layout import Invocation
from tiled.rpc.wire import MAX_MESSAGE, OK
from tiled.segments import wire
from tiled.segments.layout import (
    MAX_CONNECTIONS,
    Access,
    Exports,
    Extent,
    Grant,
    Range,
    Record,
    Table,
)

CHECK_FOR_BYTES, ATOMIC_BYTES, WORD = wire.CHECK_FOR.size, wire.ATOMIC.size, 8


@inline
def _grant(exports: Exports, call: Invocation) -> Grant:
    return Grant.at(exports.grants, Access.at(call.request).connection)


@inline
def _after_ranges(call: Invocation) -> int:
    return Access.SIZE + Access.at(call.request).ranges * Range.SIZE


@routine
def _identify(exports: Exports, call: Invocation) -> int:
    if call.request_length < Access.SIZE or call.request_length < _after_ranges(call):
        exports.malformed += 1
        return wire.MALFORMED
    access, grant = Access.at(call.request), _grant(exports, call)
    if access.connection >= MAX_CONNECTIONS or (  # no branch between the halves of the secret
        (grant.session ^ call.session)
        | (grant.secret_low ^ access.secret_low)
        | (grant.secret_high ^ access.secret_high)
    ):
        exports.not_connected += 1
        return wire.NOT_CONNECTED
    return OK


@inline
def _extent(table: int, number: int) -> Extent:
    return Extent.at(table + Table.SIZE, number)


@inline
def _first_ending_after(table: int, offset: int) -> int:
    low, high = 0, Table.at(table).count
    while low < high:
        middle = (low + high) >> 1
        if _extent(table, middle).end > offset:
            high = middle
        else:
            low = middle + 1
    return low


@routine
def _examine(grant: Grant, call: Invocation, right: int) -> tuple[int, int]:
    """Whether every range may be used, and their total length, or more than any message."""
    record, total = Record.at(grant.record), 0
    if not grant.rights & right:
        return wire.DENIED, 0
    for place in range(Access.at(call.request).ranges):
        wanted = Range.at(call.request + Access.SIZE, place)
        at = wanted.offset
        if not raw.below(at, record.size + 1) or not raw.below(wanted.length, record.size - at + 1):
            return wire.OUT_OF_RANGE, 0
        number, end = _first_ending_after(record.table, at), at + wanted.length
        while at < end:
            extent = _extent(record.table, number)
            if number == Table.at(record.table).count or extent.start > at:
                return wire.UNBOUND, 0
            if right == wire.WRITE and not extent.is_writable:
                return wire.READ_ONLY, 0
            at, number = extent.end, number + 1
        total = min(total + wanted.length, MAX_MESSAGE + 1)
    return OK, total


@routine
def _copy(grant: Grant, call: Invocation, data: int, is_put: bool) -> None:
    table = Record.at(grant.record).table
    for place in range(Access.at(call.request).ranges):
        wanted = Range.at(call.request + Access.SIZE, place)
        at, end = wanted.offset, wanted.offset + wanted.length
        number = _first_ending_after(table, at)
        while at < end:
            extent = _extent(table, number)
            memory, length = extent.address + at - extent.start, min(end, extent.end) - at
            raw.copy(memory if is_put else data, data if is_put else memory, length)
            at, data, number = at + length, data + length, number + 1


@inline
def _refuse(grant: Grant, status: int) -> int:
    grant.traffic.refused += 1
    Record.at(grant.record).traffic.refused += 1
    return status


@inline
def _lend(grant: Grant, call: Invocation) -> bool:
    """One range of one extent is sent from where it lies."""
    if Access.at(call.request).ranges != 1 or not call.response_length:
        return False
    table, wanted = Record.at(grant.record).table, Range.at(call.request + Access.SIZE)
    extent = _extent(table, _first_ending_after(table, wanted.offset))
    if wanted.offset + wanted.length > extent.end:
        return False
    call.response, call.is_lent = extent.address + wanted.offset - extent.start, 1
    return True


@export
def get(exports: Exports, call: Invocation) -> int:
    status = _identify(exports, call)
    if status != OK:
        return status
    grant = _grant(exports, call)
    status, total = _examine(grant, call, wire.READ)
    if status == OK and (total > MAX_MESSAGE or call.request_length != _after_ranges(call)):
        status = wire.MALFORMED
    if status != OK:
        return _refuse(grant, status)
    call.response_length = total
    if not _lend(grant, call):
        _copy(grant, call, call.response, False)
    for traffic in (grant.traffic, Record.at(grant.record).traffic):
        traffic.gets += 1
        traffic.bytes_read += total
    return OK


@export
def put(exports: Exports, call: Invocation) -> int:
    status = _identify(exports, call)
    if status != OK:
        return status
    grant = _grant(exports, call)
    status, total = _examine(grant, call, wire.WRITE)
    if status == OK and call.request_length != _after_ranges(call) + total:
        status = wire.MALFORMED
    if status != OK:
        return _refuse(grant, status)
    raw.fence_release()  # a thread that sees this put also sees those before it
    _copy(grant, call, call.request + _after_ranges(call), True)
    for traffic in (grant.traffic, Record.at(grant.record).traffic):
        traffic.puts += 1
        traffic.bytes_written += total
    return OK


@routine
def _atomic(grant: Grant, call: Invocation) -> int:
    wanted, terms = Range.at(call.request + Access.SIZE), call.request + _after_ranges(call)
    kind, operand = raw.load32(terms), raw.load64(terms + 4)
    is_known = kind == wire.FETCH_ADD or kind == wire.COMPARE_SWAP
    if not is_known or Access.at(call.request).ranges != 1 or wanted.length != WORD:
        return wire.MALFORMED
    status, _ = _examine(grant, call, wire.WRITE) if grant.rights & wire.READ else (wire.DENIED, 0)
    if status != OK:
        return status
    table = Record.at(grant.record).table
    extent = _extent(table, _first_ending_after(table, wanted.offset))
    word = extent.address + wanted.offset - extent.start
    if word % WORD or wanted.offset + WORD > extent.end:
        return wire.MISALIGNED
    if kind == wire.FETCH_ADD:
        raw.fence_full()
        before = raw.fetch_add(word, operand)
    else:
        before = raw.compare_and_swap(word, raw.load64(terms + 12), operand)
    raw.store64(call.response, before)
    call.response_length = WORD
    for traffic in (grant.traffic, Record.at(grant.record).traffic):
        traffic.puts += 1
        traffic.bytes_written += WORD
    return OK


@export
def check(exports: Exports, call: Invocation) -> int:
    """For what takes several requests: would a get, or a put, of these ranges be refused?

    An atomic comes as this type too.
    """
    status = _identify(exports, call)
    if status != OK:
        return status
    grant, right = _grant(exports, call), 0
    if call.request_length == _after_ranges(call) + ATOMIC_BYTES:
        status = _atomic(grant, call)
        return OK if status == OK else _refuse(grant, status)
    if call.request_length == _after_ranges(call) + CHECK_FOR_BYTES:
        right = raw.load32(call.request + _after_ranges(call))
    if right != wire.READ and right != wire.WRITE:
        return _refuse(grant, wire.MALFORMED)
    status, _ = _examine(grant, call, right)
    return OK if status == OK else _refuse(grant, status)
