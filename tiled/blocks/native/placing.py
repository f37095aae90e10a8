"""The built-in formats: each says where the packets of a batch go."""

from typing import Final

from tiled.abi import formats as f
from tiled.abi.layout import IPV6
from tiled.abi.session import Packet
from tiled.blocks.layout import HEAPS, MISPLACE, SKIP, STOP, Format, Placement
from tiled.formats.native.fields import read, unwrapped
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.wire.addresses import destination_of, flow_hash, source_of

FURTHEST: Final = 1 << 62

SPEAD_4: Final = 0x5304
HEAP_COUNTER, HEAP_LENGTH, HEAP_OFFSET, PAYLOAD_LENGTH, DESCRIPTOR, STREAM_CONTROL = range(1, 7)
STREAM_STOP: Final = 2

VDIF_HEADER, VDIF_LEGACY_HEADER = 32, 16


@inline
def _put(shape: Format, into: Placement, position: int, data: int, offset: int, size: int) -> None:
    """`position` is a row, counted over all blocks."""
    into.block, into.row = position, 0
    if position >= 0:
        into.block, into.row = divmod(position, shape.packets)
    into.data, into.offset, into.length = data, offset, size


@inline
def _extended(shape: Format, value: int, bits: int) -> int:
    """A counter, as it would be if it did not wrap. One wild value leaves no trace."""
    if bits > 62:
        return value
    if shape.latest < 0:
        shape.latest = shape.previous = value
    near, quarter = unwrapped(value, bits, shape.latest), 1 << (bits - 2)
    near = near if near >= 0 else value
    if abs(near - shape.latest) < quarter or abs(near - shape.previous) < quarter:
        shape.latest = near
    shape.previous = near
    return near


@inline
def _position(shape: Format, counter: int, source: int) -> int:
    if counter < shape.first or source < shape.first_source:
        return MISPLACE
    tick, odd = divmod(counter - shape.first, shape.step)
    which, other = divmod(source - shape.first_source, shape.source_step)
    if odd or other or which >= shape.sources or tick >= FURTHEST // shape.sources:
        return MISPLACE
    return tick * shape.sources + which


@export
def place_counted(shape: Format, packets: int, count: int, origin: int, placements: int) -> int:
    for index in range(count):
        packet, into = Packet.at(packets, index), Placement.at(placements, index)
        start, position, into.timestamp = origin + packet.offset, MISPLACE, packet.timestamp
        if packet.length >= shape.header + shape.payload:
            counter = _extended(shape, read(shape.counter, start), shape.counter.bits)
            position = _position(shape, counter, read(shape.source, start))
        _put(shape, into, position, start + shape.header, 0, shape.payload)
    return 0


@inline
def _vdif_position(shape: Format, start: int, length: int) -> int:
    """VDIF 1.1.1, section 5."""
    if length < VDIF_LEGACY_HEADER:
        return MISPLACE
    word, frame = raw.load32(start), raw.load32(start + 4) & 0xFFFFFF
    header = VDIF_LEGACY_HEADER if word >> 30 & 1 else VDIF_HEADER
    if word >> 31:  # marked invalid
        return SKIP
    thread = shape.threads[raw.load32(start + 12) >> 16 & 0x3FF] - 1
    is_whole = 8 * (raw.load32(start + 8) & 0xFFFFFF) == length == header + shape.payload
    if not is_whole or frame >= shape.frames_per_second:
        return MISPLACE
    if thread < 0:
        return SKIP
    return _position(shape, (word & 0x3FFFFFFF) * shape.frames_per_second + frame, thread)


@export
def place_vdif(shape: Format, packets: int, count: int, origin: int, placements: int) -> int:
    for index in range(count):
        packet, into = Packet.at(packets, index), Placement.at(placements, index)
        start, into.timestamp = origin + packet.offset, packet.timestamp
        position = _vdif_position(shape, start + shape.header, packet.length - shape.header)
        _put(shape, into, position, start + packet.length - shape.payload, 0, shape.payload)
    return 0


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
def _flow(packet: Packet, payload: int) -> int:
    """Each sender counts its own heaps."""
    ip, six = payload - packet.ip_back, packet.flags & IPV6 != 0
    source, destination = source_of(ip, six), destination_of(ip, six)
    mixed = flow_hash(source[0], source[1], raw.load32(payload - f.UDP))
    return flow_hash(destination[0], destination[1], mixed) + 1


@inline
def _place_spead(shape: Format, packet: Packet, start: int, into: Placement) -> None:
    """SPEAD-64-*, version 4. A heap's first packet names its items, and others need not."""
    _put(shape, into, MISPLACE, 0, 0, 0)
    header = raw.load_be64(start)
    bits, data = 8 * (header >> 32 & 0xFF), start + 8 + 8 * (header & 0xFFFF)
    is_spead = header >> 48 == SPEAD_4 and 0 < bits < 64 and bits + 8 * (header >> 40 & 0xFF) == 64
    if not is_spead or data > start + packet.length:
        return
    number = size = offset = length = time = control = -1
    source, has_items = shape.first_source if shape.source_item < 0 else -1, False
    for pointer in range(start + 8, data, 8):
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
    if min(number, offset, length) < 0 or data + length > start + packet.length:
        return
    if 0 <= size < offset + length:
        return
    position, first = SKIP, 0
    if control == STREAM_STOP:
        position = STOP
    elif has_items:
        first, extent = _data_of(shape, start + 8, data, bits, size)
        if first >= 0:
            position = MISPLACE
            if extent == shape.payload and time >= 0:
                position = _position(shape, _extended(shape, time, bits), source)
    if position == STOP or length != size:
        flow = _flow(packet, start)
        heap = shape.heaps[flow_hash(number, flow, 0) & (HEAPS - 1)]
        is_known = heap.number == number and heap.flow == flow
        if is_known and position == STOP == heap.position:
            position = SKIP
        elif has_items and (offset == 0 or position != SKIP or not is_known):
            heap.number, heap.flow, heap.position, heap.start = number, flow, position, first
        else:
            position, first = heap.position if is_known else MISPLACE, heap.start
    low, high = max(offset, first), min(offset + length, first + shape.payload)
    position = SKIP if position >= 0 and high <= low else position
    _put(shape, into, position, data + low - offset, low - first, high - low)


@export
def place_spead(shape: Format, packets: int, count: int, origin: int, placements: int) -> int:
    for index in range(count):
        packet, into = Packet.at(packets, index), Placement.at(placements, index)
        into.timestamp = packet.timestamp
        _place_spead(shape, packet, origin + packet.offset, into)
    return 0
