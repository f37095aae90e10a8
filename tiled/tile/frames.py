"""Makes frames of a send ring's records, for the fast path."""

from typing import Final

from tiled.abi import formats as f
from tiled.abi.frames import SEND_CHECKSUM, SEND_HEADERS_SHIFT, SEND_LENT, Frame
from tiled.abi.layout import Send
from tiled.abi.tile import Flow
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of, offset_of
from tiled.ring.sends import record_size
from tiled.wire.build import finish_ipv4
from tiled.wire.checksum import fold, sum_bytes, udp_checksum

SEND_LENGTH: Final = offset_of(Send, "length")  # what comes before it names the record's flow
SHORT: Final = 64  # a payload of at most this is copied with no call
LEND_FROM: Final = 512  # a payload of at least this is not copied, if the card can read it
READ_AHEAD: Final = 512
PLAIN_IPV4: Final = f.ETHERNET + f.IPV4 + f.UDP
PLAIN_IPV6: Final = f.ETHERNET + f.IPV6 + f.UDP


@inline
def _write_headers(
    flow: Flow, start: int, headers: int, six: bool, ident: int, length: int
) -> None:
    raw.copy(start, address_of(flow.template), 64)
    if raw.unlikely(headers > 64):
        raw.copy(start + 64, address_of(flow.template) + 64, 64)
    udp = start + headers - f.UDP
    raw.store_be16(udp + f.UDP_LENGTH, f.UDP + length)
    if six:
        raw.store_be16(udp - f.IPV6 + f.IPV6_LENGTH, f.UDP + length)
    else:
        length_and_id = (f.IPV4 + f.UDP + length) << 16 | ident & 0xFFFF
        raw.store_be32(udp - f.IPV4 + f.IPV4_LENGTH, length_and_id)


@inline
def _write(
    flow: Flow,
    start: int,
    headers: int,
    six: bool,
    ident: int,
    payload: int,
    length: int,
    is_short: bool,
) -> None:
    """All but the checksums. Short copies are rounded up: both sides have the slack."""
    _write_headers(flow, start, headers, six, ident, length)
    if is_short or length <= SHORT:
        raw.copy(start + headers, payload, SHORT)
    else:
        raw.copy(start + headers, payload, length)


@routine
def _finish_in_software(flow: Flow, start: int, length: int) -> None:
    ip, udp = start + flow.ip, start + flow.header_length - f.UDP
    total = flow.udp_sum + 2 * raw.swap16(f.UDP + length) + sum_bytes(udp + f.UDP, length)
    raw.store16(udp + f.UDP_CHECKSUM, udp_checksum(total))
    if not flow.six:
        total = flow.ip_sum + raw.load32(ip + f.IPV4_LENGTH)
        raw.store16(ip + f.IPV4_CHECKSUM, fold(total) ^ 0xFFFF)
    if flow.outer:
        finish_ipv4(start + flow.outer, flow.header_length - flow.outer + length)


@inline
def build(flow: Flow, frame: Frame, payload: int, length: int) -> None:
    """Any frame at all, in the buffer that `frame` names."""
    start, headers, ident = frame.start, flow.header_length, raw.load64(flow.ident)
    raw.store64(flow.ident, ident + 1)
    _write(flow, start, headers, flow.six != 0, ident, payload, length, False)
    if raw.unlikely(flow.outer != 0):
        raw.store_be16(start + flow.outer + f.IPV4_ID, ident)
    if not flow.submit_flags & SEND_CHECKSUM:
        _finish_in_software(flow, start, length)
    if raw.unlikely(headers + length < f.MIN_FRAME):
        raw.fill(start + headers + length, 0, 32)
    frame.length, frame.flags = max(headers + length, f.MIN_FRAME), flow.submit_flags


@inline
def lend(flow: Flow, frame: Frame, payload: int, length: int, key: int) -> None:
    """Only the headers, of a flow whose checksums the card fills in."""
    headers, ident = flow.header_length, raw.load64(flow.ident)
    raw.store64(flow.ident, ident + 1)
    _write_headers(flow, frame.start, headers, flow.six != 0, ident, length)
    frame.chunk, frame.timestamp, frame.length = payload, key, headers + length
    frame.flags = flow.submit_flags | SEND_LENT | headers << SEND_HEADERS_SHIFT


@routine
def lend_run(
    flow: Flow, record: int, last: int, first: Frame, limit: int, key: int
) -> tuple[int, int, int]:
    """As `build_run`, for payloads that are large enough to lend."""
    count = payloads = 0
    while count < limit:
        length = raw.load64_once(record + SEND_LENGTH)
        after = record + record_size(length)
        if raw.unlikely(
            not raw.below(length - LEND_FROM, flow.room + 1 - LEND_FROM) or after > last
        ):
            break
        raw.prefetch(record + 4 * (after - record))  # the next ones are likely as long
        if raw.unlikely(raw.differ(record, address_of(flow.key), SEND_LENGTH)):
            break
        lend(flow, Frame.at(address_of(first), count), record + Send.SIZE, length, key)
        record, count, payloads = after, count + 1, payloads + length
    return record, count, payloads


@routine
def finish_for_a_capture(flow: Flow, frame: Frame, length: int) -> None:
    """A capture shows the checksums that go on the wire, so the card must not be left to it."""
    if frame.flags & SEND_CHECKSUM:
        _finish_in_software(flow, frame.start, length)
        frame.flags ^= SEND_CHECKSUM


@inline
def is_plain(flow: Flow) -> bool:
    """Untagged, in no tunnel, and with checksums that the card fills in."""
    return flow.ip == f.ETHERNET and flow.submit_flags & SEND_CHECKSUM != 0


@inline
def _build_run(
    flow: Flow, record: int, last: int, first: Frame, limit: int, six: bool, longest: int
) -> tuple[int, int, int]:
    headers = PLAIN_IPV6 if six else PLAIN_IPV4
    shortest = max(f.MIN_FRAME - headers, 0)
    lengths = max(min(flow.room, longest) + 1 - shortest, 0)
    key, flags = address_of(flow.key), flow.submit_flags
    frame, end, payloads = first, address_of(first) + limit * Frame.SIZE, 0
    ident = raw.load64(flow.ident)
    while address_of(frame) != end:
        length = raw.load64_once(record + SEND_LENGTH)
        if raw.unlikely(not raw.below(length - shortest, lengths)):
            break
        after = record + record_size(length)
        raw.prefetch(record + READ_AHEAD)  # the consumer's core wrote it
        raw.prefetch(record + READ_AHEAD + 64)
        if raw.unlikely(after > last):
            break
        # Only compared, so it does no harm if the consumer changes them meanwhile.
        if raw.unlikely(raw.differ(record, key, SEND_LENGTH)):
            break
        _write(flow, frame.start, headers, six, ident, record + Send.SIZE, length, longest <= SHORT)
        ident += 1
        frame.length, frame.flags = headers + length, flags
        record, frame, payloads = after, Frame.at(address_of(frame), 1), payloads + length
    raw.store64(flow.ident, ident)
    return record, (address_of(frame) - address_of(first)) // Frame.SIZE, payloads


@routine
def _build_long_run(
    flow: Flow, record: int, last: int, first: Frame, limit: int, longest: int
) -> tuple[int, int, int]:
    return _build_run(flow, record, last, first, limit, flow.six != 0, longest)


@routine
def build_run(
    flow: Flow, record: int, last: int, first: Frame, limit: int, key: int
) -> tuple[int, int, int]:
    """Frames for the records in a row that belong to a plain flow, and end at or before `last`.

    Returns the next record's address, their number and their payloads' bytes.
    """
    if raw.load64_once(record + SEND_LENGTH) > SHORT:
        return _build_long_run(
            flow, record, last, first, limit, LEND_FROM - 1 if key else flow.room
        )
    if flow.six:  # with no call in them, these loops keep everything in registers
        return _build_run(flow, record, last, first, limit, True, SHORT)
    return _build_run(flow, record, last, first, limit, False, SHORT)
