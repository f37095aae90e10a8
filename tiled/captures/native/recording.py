"""Turns batches into pcapng's packet blocks, as vectors for one `writev`."""

from typing import Final

from tiled.abi import formats as f
from tiled.abi.layout import AFTER_LOSS, IPV6, KERNEL_PATH, SENT
from tiled.abi.session import Packet
from tiled.captures import layout as c
from tiled.captures.layout import Recorder, Source
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.jit.layout import address_of
from tiled.port.native.inputs import oldest_input, prefetch_ahead
from tiled.wire.addresses import destination_of, is_multicast
from tiled.wire.checksum import fold, sum_addresses, sum_bytes, udp_checksum

COPIED_BELOW: Final = 1024  # a longer payload goes from the ring to the kernel
HEAD, TAIL, DROP_COUNT = 28, 16, 12  # the bytes of a block around its frame
LONGEST_STAGED: Final = 1 << 17


@inline
def _address_frame(frame: int, ip: int, six: bool) -> None:
    """Nobody told us its MACs. Any host takes these: the group's, or the broadcast address."""
    high, low = destination_of(ip, six)
    raw.store64(frame, 0x0002_FFFF_FFFF_FFFF)  # the source is 02:00:00:00:00:00
    if is_multicast(high, low):
        group = raw.shift_right(low, 32)
        raw.store16(frame, 0x3333 if six else 0x0001)
        raw.store32(frame + 2, group if six else group & 0xFFFF7F00 | 0x5E)


@inline
def _finish(frame: int, packet: Packet, payload: int) -> None:
    """In the copy of its headers, set what was left to a card, or the kernel did not show us."""
    udp, six = frame + packet.frame_back - f.UDP, packet.flags & IPV6 != 0
    ip = udp + f.UDP - packet.ip_back
    is_local = raw.load64(frame) | raw.load32(frame + 8) == 0
    if is_local:
        _address_frame(frame, ip, six)
    pseudo_header = sum_addresses(ip, six) + raw.load16(udp + f.UDP_LENGTH)
    is_unfinished = raw.load16(udp + f.UDP_CHECKSUM) == fold(pseudo_header)
    if is_local or is_unfinished or packet.flags & (SENT | KERNEL_PATH):
        total = pseudo_header + raw.load32(udp) + raw.load16(udp + f.UDP_LENGTH)
        raw.store16(udp + f.UDP_CHECKSUM, udp_checksum(total + sum_bytes(payload, packet.length)))
        if not six:
            raw.store16(ip + f.IPV4_CHECKSUM, 0)
            raw.store16(ip + f.IPV4_CHECKSUM, fold(sum_bytes(ip, udp - ip)) ^ 0xFFFF)


@inline
def _add_vector(recorder: Recorder, start: int, length: int) -> None:
    recorder.vectors[2 * recorder.vector_count] = start
    recorder.vectors[2 * recorder.vector_count + 1] = length
    recorder.vector_count += 1


@inline
def _write_head(at: int, size: int, interface: int, timestamp: int, length: int) -> None:
    raw.store64(at, c.PACKET | size << 32)
    raw.store32(at + 8, interface)
    raw.store64(at + 12, raw.shift_right(timestamp, 32) | timestamp << 32)
    raw.store64(at + 20, length | length << 32)


@inline
def _write_tail(at: int, size: int, was_sent: bool, lost: int) -> int:
    raw.store64(at, c.EPB_FLAGS | 4 << 16 | (c.OUTBOUND if was_sent else c.INBOUND) << 32)
    if lost:
        raw.store32(at + 8, c.EPB_DROPCOUNT | 8 << 16)
        raw.store64(at + 12, lost)
        at += DROP_COUNT
    raw.store64(at + 8, size << 32)
    return at + TAIL


@export
def write_blocks(recorder: Recorder) -> int:
    """Returns how many packets the vectors hold. The batches must last until those are written."""
    start = at = address_of(recorder.staging)
    last, count = at + c.STAGING - LONGEST_STAGED, 0
    recorder.vector_count = recorder.length = 0
    while count < recorder.packets_left and at < last and recorder.vector_count < c.VECTORS - 2:
        index, _ = oldest_input(
            Source.at(recorder.sources).input, Source.SIZE, recorder.source_count
        )
        if index < 0:
            break
        source = Source.at(recorder.sources, index)
        packet = Packet.at(source.input.packet)
        payload, length = source.input.origin + packet.offset, packet.frame_back + packet.length
        lost = source.lost if packet.flags & AFTER_LOSS else 0
        size = HEAD + (length + 3 & ~3) + TAIL + DROP_COUNT * (lost != 0)
        if recorder.length + size > recorder.room and recorder.file_packets + count:
            recorder.is_file_full = 1
            break
        _write_head(at, size, source.interface, packet.timestamp, length)
        copied = length if packet.length < COPIED_BELOW else packet.frame_back
        raw.copy(at + HEAD, payload - packet.frame_back, copied)
        _finish(at + HEAD, packet, payload)
        at += HEAD + copied
        if copied < length:
            _add_vector(recorder, start, at - start)
            _add_vector(recorder, payload, packet.length)
            start = at
        raw.store32(at, 0)
        at = _write_tail(at + (-length & 3), size, packet.flags & SENT != 0, lost)
        source.lost -= lost
        source.input.packet += Packet.SIZE
        prefetch_ahead(source.input)
        recorder.length += size
        count += 1
    _add_vector(recorder, start, at - start)
    return count
