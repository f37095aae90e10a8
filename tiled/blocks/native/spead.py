"""Places SPEAD-64-*, version 4. A heap's first packet names its items, and the others need not."""

from typing import Final

from tiled.abi import formats as f
from tiled.abi.layout import IPV6
from tiled.abi.session import Packet
from tiled.blocks import layout as b
from tiled.blocks.layout import HEAPS, Format, Heap, Placement
from tiled.blocks.native.placing import address_key, begin, refuse, source_index
from tiled.formats.native.hashing import mix
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.wire.addresses import destination_of

SPEAD_4: Final = 0x5304
HEAP_COUNTER, HEAP_LENGTH, HEAP_OFFSET, PAYLOAD_LENGTH, DESCRIPTOR, STREAM_CONTROL = range(1, 7)
STREAM_STOP: Final = 2


@inline
def _item(pointer: int, bits: int) -> tuple[bool, int, int]:
    """Whether it is immediate, its id, and its value or address."""
    word = raw.load_be64(pointer)
    return word < 0, raw.shift_right(word << 1, bits + 1), word & ((1 << bits) - 1)


@inline
def _data_of(shape: Format, pointers: int, end: int, bits: int, size: int) -> tuple[int, int]:
    """Where a heap's data starts, and its length; -1 if these pointers name none."""
    start, stop = -1, size
    for pointer in range(pointers, end, 8):
        is_immediate, item, address = _item(pointer, bits)
        if is_immediate:
            continue
        is_data = item == shape.data_item if shape.data_item >= 0 else item > STREAM_CONTROL
        if is_data and start < 0:
            start = address
        elif start >= 0 and not is_data:
            stop = address if stop < 0 else min(stop, address)
    return start, shape.payload if stop < 0 else stop - start


@inline
def _flow_key(packet: Packet, payload: int) -> int:
    """A hash of both ends' addresses and ports, since each sender counts its own heaps."""
    high, low = destination_of(payload - packet.ip_back, packet.flags & IPV6 != 0)
    return mix(mix(mix(address_key(packet, payload), high), low), raw.load32(payload - f.UDP)) | 1


@inline
def _heap(shape: Format, serial: int) -> Heap:
    return shape.heaps[serial & (HEAPS - 1)]


@inline
def _chain_of(number: int, sender: int) -> int:
    return mix(sender, number) & (2 * HEAPS - 1)


@inline
def _find_heap(shape: Format, number: int, offset: int, into: Placement) -> int:
    """Its serial number, or 0. After a pause the number may be a restarted sender's."""
    serial = shape.chains[_chain_of(number, into.sender)]
    while serial > max(shape.heap_count - HEAPS, 0):
        heap = _heap(shape, serial)
        if heap.number == number and heap.sender == into.sender:
            goes_on = offset > 0 and offset == heap.next_offset
            return serial if goes_on or abs(into.timestamp - heap.heard) <= b.PAUSE_NS else 0
        serial = heap.older
    return 0


@inline
def _add_heap(shape: Format, number: int, start: int, heap_id: int, into: Placement) -> int:
    """A record for the packet's heap, with a new id if `heap_id` is 0."""
    shape.heap_count += 1
    heap, chain = _heap(shape, shape.heap_count), _chain_of(number, into.sender)
    heap.older, shape.chains[chain] = shape.chains[chain], shape.heap_count
    heap.id = heap_id or shape.heap_count
    heap.number, heap.sender, heap.start, heap.size = number, into.sender, start, into.size
    heap.verdict, heap.counter, heap.source = into.verdict, into.counter, into.source
    return shape.heap_count


@inline
def _join_heap(
    shape: Format, number: int, offset: int, start: int, has_items: bool, into: Placement
) -> int:
    """Note what a packet says of its heap, or take it from there. Returns the data's start."""
    serial = _find_heap(shape, number, offset, into)
    heap = _heap(shape, serial)
    if serial and into.verdict == b.STOP == heap.verdict:
        into.verdict = b.SKIPPED
    elif has_items and (offset == 0 or into.verdict != b.SKIPPED or not serial):
        is_same = (heap.verdict, heap.counter, heap.source, heap.start, heap.size) == (
            into.verdict,
            into.counter,
            into.source,
            start,
            into.size,
        )
        serial = serial if serial and is_same else _add_heap(shape, number, start, 0, into)
    elif serial:
        into.verdict = b.SKIPPED if heap.verdict == b.STOP else heap.verdict
        into.counter, into.source, into.size, start = (
            heap.counter,
            heap.source,
            heap.size,
            heap.start,
        )
    else:
        refuse(into, b.NO_HEAP_START, number)
        return 0
    # A restarted sender's heap may take over its namesake's record, which must then outlast it.
    if raw.unlikely(serial <= shape.heap_count - HEAPS // 2 and into.verdict == b.PLACED):
        serial = _add_heap(shape, number, start, _heap(shape, serial).id, into)
    heap = _heap(shape, serial)
    heap.heard, heap.next_offset, into.heap = into.timestamp, offset + into.length, heap.id
    return start


@inline
def _place_spead(shape: Format, packet: Packet, payload: int, into: Placement) -> None:
    refuse(into, b.MALFORMED, packet.length)
    header = raw.load_be64(payload)
    bits, data = 8 * (header >> 32 & 0xFF), payload + 8 + 8 * (header & 0xFFFF)
    is_spead = header >> 48 == SPEAD_4 and 0 < bits < 64 and bits + 8 * (header >> 40 & 0xFF) == 64
    if not is_spead or data > payload + packet.length:
        return
    number = size = offset = length = time = control = -1
    source, has_items = shape.first_source if shape.source_item < 0 else -1, False
    for pointer in range(payload + 8, data, 8):
        is_immediate, item, value = _item(pointer, bits)
        has_items |= not (is_immediate and HEAP_COUNTER <= item <= PAYLOAD_LENGTH)
        if is_immediate:
            number = value if item == HEAP_COUNTER else number
            size = value if item == HEAP_LENGTH else size
            offset = value if item == HEAP_OFFSET else offset
            length = value if item == PAYLOAD_LENGTH else length
            control = value if item == STREAM_CONTROL else control
            time = value if item == shape.time_item else time
            source = value if item == shape.source_item else source
    if min(number, offset, length) < 0 or data + length > payload + packet.length:
        return
    if 0 <= size < offset + length:
        return
    into.sender, into.head_length = _flow_key(packet, payload), data - payload
    into.verdict, into.counter, into.size, into.length, start = b.SKIPPED, 0, 0, length, 0
    if control == STREAM_STOP:
        into.verdict = b.STOP
    elif has_items:
        start, into.size = _data_of(shape, payload + 8, data, bits, size)
        if start >= 0:
            into.verdict, into.counter, into.source = b.PLACED, time, source_index(shape, source)
            shape.counter.bits = shape.counter.bits or bits * (time >= 0)
            if time < 0:
                refuse(into, b.NO_TIME, shape.time_item)
            elif into.source < 0:
                refuse(into, b.UNKNOWN_SOURCE, source)
            elif into.size <= 0:
                refuse(into, b.TOO_SHORT, 0)
    if into.verdict == b.STOP or length != size:
        start = _join_heap(shape, number, offset, start, has_items, into)
    low, high = max(offset, start), min(offset + length, start + into.size)
    if into.verdict == b.PLACED and high <= low:
        into.verdict = b.SKIPPED
    into.data, into.offset, into.length = data + low - offset, low - start, high - low


@export
def place_spead(shape: Format, packets: int, count: int, origin: int, placements: int) -> int:
    for index in range(count):
        packet, into = Packet.at(packets, index), Placement.at(placements, index)
        begin(into, packet, origin + packet.offset)
        _place_spead(shape, packet, into.head, into)
    return 0
