"""Turns batches into pcapng's packet blocks."""

from tiled.abi import formats as f
from tiled.abi.layout import AFTER_LOSS, IPV6, KERNEL_PATH, SENT
from tiled.abi.session import Packet
from tiled.captures import layout as c
from tiled.captures.layout import Recorder, Source
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.port.native.inputs import oldest_input, prefetch_ahead
from tiled.wire.addresses import destination_of, is_multicast
from tiled.wire.checksum import fold, sum_addresses, sum_bytes, udp_checksum

HEAD, TAIL, DROP_COUNT = 28, 16, 12  # the bytes of a block around its frame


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
def _finish(frame: int, packet: Packet) -> None:
    """In its copy, set what was left to a card, or the kernel did not show us."""
    udp, six = frame + packet.frame_back - f.UDP, packet.flags & IPV6 != 0
    ip = udp + f.UDP - packet.ip_back
    is_local = raw.load64(frame) | raw.load32(frame + 8) == 0
    if is_local:
        _address_frame(frame, ip, six)
    pseudo_header = sum_addresses(ip, six) + raw.load16(udp + f.UDP_LENGTH)
    is_unfinished = raw.load16(udp + f.UDP_CHECKSUM) == fold(pseudo_header)
    if is_local or is_unfinished or packet.flags & (SENT | KERNEL_PATH):
        total = pseudo_header + raw.load32(udp) + raw.load16(udp + f.UDP_LENGTH)
        raw.store16(
            udp + f.UDP_CHECKSUM, udp_checksum(total + sum_bytes(udp + f.UDP, packet.length))
        )
        if not six:
            raw.store16(ip + f.IPV4_CHECKSUM, 0)
            raw.store16(ip + f.IPV4_CHECKSUM, fold(sum_bytes(ip, udp - ip)) ^ 0xFFFF)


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
    """Add blocks from `cursor` on, and return how many."""
    at, room, count = recorder.cursor, recorder.room, 0
    while count < recorder.packets_left and at < recorder.last:
        index, _ = oldest_input(
            Source.at(recorder.sources).input, Source.SIZE, recorder.source_count
        )
        if index < 0:
            break
        source = Source.at(recorder.sources, index)
        packet = Packet.at(source.input.packet)
        frame = source.input.origin + packet.offset - packet.frame_back
        length = packet.frame_back + packet.length
        lost = source.lost if packet.flags & AFTER_LOSS | source.is_after_loss else 0
        size = HEAD + (length + 3 & ~3) + TAIL + DROP_COUNT * (lost != 0)
        if size > room and recorder.file_packets + count:
            recorder.is_file_full = 1
            break
        _write_head(at, size, source.interface, packet.timestamp, length)
        raw.copy(at + HEAD, frame, length)
        _finish(at + HEAD, packet)
        at += HEAD + length
        raw.store32(at, 0)
        at = _write_tail(at + (-length & 3), size, packet.flags & SENT != 0, lost)
        source.lost, source.is_after_loss = source.lost - lost, 0
        source.input.packet += Packet.SIZE
        prefetch_ahead(source.input)
        room, count = room - size, count + 1
    recorder.cursor, recorder.room = at, room
    return count
