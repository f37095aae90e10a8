"""Frames for many rings in any order, tagged or not. All are classified first, then published.

No branch depends on which ring a frame is for, since the CPU would guess it wrong.
"""

from typing import Final

from tiled.abi import counters as c
from tiled.abi import formats as f
from tiled.abi.counters import Counters, GroupCount
from tiled.abi.frames import (
    BORROWED,
    CHECKSUM_GOOD,
    CHECKSUM_MAY_BE_UNFINISHED,
    FRAME_ERROR,
    FRAME_TOO_LONG,
    Frame,
)
from tiled.abi.layout import HARDWARE_TIME, IPV6, TO_MANY, Slot
from tiled.abi.parsed import UNFINISHED
from tiled.abi.tile import TARGET_BITS, Binding, RingProducer, Target, Tile, TileChannel
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.ring.publishing import (
    COPY,
    COPY_LONG,
    LONG_FRAME,
    SWAP,
    fill_or_place,
    fill_slot,
    publish,
)
from tiled.ring.run import Run, shape_of
from tiled.routing.native.lookup import vlan_interface
from tiled.tile.delivery import admits, find_binding
from tiled.tile.firewall import denied_sources, is_denied
from tiled.tile.flows import expire_flows
from tiled.tile.shards import shard_of
from tiled.wire.parse import (
    check_udp,
    is_ordinary_source,
    length_if_usual,
    plain_ipv4_header_is_intact,
)

UNUSABLE: Final = FRAME_TOO_LONG | FRAME_ERROR
TAGGED: Final = int.from_bytes(f.TYPE_VLAN.to_bytes(2), "little")
VLAN_ID: Final = 0xFF0F  # as `load16` reads a tag
IS_TAGGED: Final = 0x10
SPREAD: Final = 0x9E3779B97F4A7C15 - (1 << 64)
DESTINATION_ONLY: Final = -1 << 32  # of IPv4's two addresses


@routine
def _learn(tile: Tile, target: Target, start: int, ip: int, key: int, high: int, low: int) -> bool:
    """False for a frame for no channel, a handler or a socket, or whose IPv6 source matters."""
    six = raw.load8(ip) >> 4 == 6
    interface, vlan = tile.interface, raw.swap16(key >> 16 & VLAN_ID)
    if vlan:
        interface = vlan_interface(tile.tables, interface, vlan) if tile.tables else 0
    address = find_binding(tile, ip, six, raw.swap16(key & 0xFFFF), interface) if interface else 0
    if not address:
        return False
    binding = Binding.at(address)
    channel, has_source = TileChannel.at(binding.channel), binding.source_high | binding.source_low
    if channel.hook or channel.sockets or (six and has_source):
        return False
    target.low_mask = -1 if six or has_source else DESTINATION_ONLY
    target.key, target.high, target.low = key, high, low
    ip_back, flags = (
        (f.IPV6 if six else f.IPV4) + f.UDP,
        six * IPV6 | (raw.load8(start) & 1) * TO_MANY,
    )
    target.shape = shape_of(ip - start + ip_back, ip_back, flags)
    target.denied = denied_sources(tile, channel, ip, six, binding.port, interface)
    takes_all = not channel.sources and not target.denied
    target.producer = channel.producers[0] if channel.shards == 1 and takes_all else 0
    target.too_long, target.count = channel.max_datagram + 1, binding.count
    target.interface, target.channel, target.position = interface, binding.channel, binding.position
    return True


@inline
def _is_intact(tile: Tile, ip: int, six: bool, length: int, flags: int) -> bool:
    if not (six or plain_ipv4_header_is_intact(ip)):
        return False
    lenient = flags & CHECKSUM_MAY_BE_UNFINISHED != 0
    verdict = check_udp(ip, six, ip + (f.IPV6 if six else f.IPV4), length, lenient)
    Counters.at(tile.counters).unfinished_checksums += verdict == UNFINISHED
    return verdict <= UNFINISHED


@inline
def _classify(
    tile: Tile, frames: int, limit: int, now: int, six: bool, tag: int, verify: bool
) -> int:
    """Gives a verdict to each of the frames from here on that are sound, and like the first in
    their IP version, their flags and having a tag. Returns how many."""
    ip_back = (f.IPV6 if six else f.IPV4) + f.UDP
    flags, epoch, count, payload_bytes = Frame.at(frames).flags, tile.epoch << 32, 0, 0
    while count < limit:
        frame = Frame.at(frames, count)
        start = frame.start
        ip = start + f.ETHERNET + tag
        if raw.unlikely(frame.flags != flags):
            break
        if tag and raw.unlikely(raw.load16(start + f.ETHERNET_TYPE) != TAGGED):
            break
        length = length_if_usual(start, frame.length, ip, six)
        key = epoch | raw.load16(ip + ip_back - f.UDP + f.UDP_DESTINATION)
        if tag:
            key |= (raw.load16(start + f.ETHERNET) & VLAN_ID | IS_TAGGED) << 16
        high = raw.load64(ip + f.IPV6_DESTINATION) if six else 0
        low = raw.load64(ip + (f.IPV6_DESTINATION + 8 if six else f.IPV4_SOURCE))
        hashed = (high + low + (low >> 32) if six else low >> 32) + (key << 32 >> 16)
        # The families have a half each, so neither's words are taken for the other's.
        target = tile.targets[raw.shift_right(hashed * SPREAD, 65 - TARGET_BITS) * 2 + six]
        is_known = target.key == key and (not six or target.high == high)
        if raw.unlikely(six or not is_known or target.low != low):
            if length < 0 or not is_ordinary_source(ip, six):
                break
            if is_known and (target.low ^ low) & target.low_mask == 0:
                target.low = low
            elif not _learn(tile, target, start, ip, key, high, low):
                break
        if raw.unlikely(not raw.below(length, target.too_long)):
            break
        producer = target.producer
        if not producer:
            channel = TileChannel.at(target.channel)
            if channel.sources and not admits(channel.sources, ip, six):
                break
            if target.denied and is_denied(target.denied, ip, six):
                break
            shard = shard_of(channel, target.position, ip, six, ip + ip_back, length)
            producer = channel.producers[shard]
        if raw.unlikely(producer == 0) or (verify and not _is_intact(tile, ip, six, length, flags)):
            break
        if target.count:
            group = GroupCount.at(target.count)
            group.packets, group.last_arrival = group.packets + 1, now
        verdict = tile.verdicts[count]
        verdict.producer, verdict.target, frame.length = producer, address_of(target), length
        count, payload_bytes = count + 1, payload_bytes + length
    Counters.at(tile.counters).rx_bytes[c.BY_FAST] += payload_bytes
    return count


@routine
def _claim(tile: Tile, count: int) -> tuple[int, int]:
    """Give each frame a slot, if its shard has one ring, with room. Returns how many have none,
    and not 0 if any ring copies.

    This is apart from filling them, so that no load of a head waits for the address of a slot.
    """
    new = refused = strides = 0
    for index in range(count):
        verdict = tile.verdicts[index]
        producer = RingProducer.at(verdict.producer)
        head = producer.head
        if raw.unlikely(producer.next != 0 or head >= producer.limit):
            verdict.slot, refused = 0, refused + 1
            continue
        tile.newly_touched[new] = address_of(producer)
        new += head == producer.announced
        strides |= producer.stride
        producer.head, verdict.sequence = head + 1, head
        verdict.slot = address_of(Slot.at(producer.slots, head & producer.mask))
    for index in range(new):
        address = tile.newly_touched[index]
        RingProducer.at(address).next_touched, tile.touched = tile.touched, address
    tile.delivered += count - refused
    return refused, strides


@routine
def _swap_all(tile: Tile, frames: int, count: int, now: int, stamp: int) -> None:
    pool = RingProducer.at(tile.verdicts[0].producer).base
    for index in range(count):
        verdict, frame = tile.verdicts[index], Frame.at(frames, index)
        target = Target.at(verdict.target)
        run = Run(0, 1, target.shape | stamp, target.interface, now)
        fill_slot(Slot.at(verdict.slot), verdict.sequence, pool, frame, run, frame.length, SWAP)


@routine
def _fill_long(slot: Slot, sequence: int, chunks: int, frame: Frame, run: Run) -> None:
    fill_slot(slot, sequence, chunks, frame, run, frame.length, COPY_LONG)


@routine
def _fill(tile: Tile, frames: int, count: int, now: int, stamp: int) -> None:
    for index in range(count):
        verdict, frame = tile.verdicts[index], Frame.at(frames, index)
        if raw.unlikely(verdict.slot == 0):
            continue
        target, producer = Target.at(verdict.target), RingProducer.at(verdict.producer)
        slot, sequence, length = Slot.at(verdict.slot), verdict.sequence, frame.length
        run = Run(0, 1, target.shape | stamp, target.interface, now)
        if producer.stride == 0 and frame.chunk != 0:
            fill_slot(slot, sequence, producer.base, frame, run, length, SWAP)
        elif raw.unlikely(producer.placer != 0):
            fill_or_place(producer, slot, sequence, frame, run)
        elif length <= LONG_FRAME:
            fill_slot(slot, sequence, producer.base, frame, run, length, COPY)
        else:
            _fill_long(slot, sequence, producer.base, frame, run)


@routine
def _publish_the_rest(tile: Tile, frames: int, count: int, now: int, stamp: int) -> None:
    for index in range(count):
        verdict, frame = tile.verdicts[index], frames + index * Frame.SIZE
        if not verdict.slot:
            target = Target.at(verdict.target)
            publish(
                tile, verdict.producer, Run(frame, 1, target.shape | stamp, target.interface, now)
            )


@routine
def _classify_verified_ipv4(tile: Tile, frames: int, limit: int, now: int, tag: int) -> int:
    if tag:
        return _classify(tile, frames, limit, now, False, f.VLAN_TAG, False)
    return _classify(tile, frames, limit, now, False, 0, False)


@routine
def _classify_any(tile: Tile, frames: int, limit: int, now: int, six: bool, tag: int) -> int:
    verify = Frame.at(frames).flags & CHECKSUM_GOOD == 0
    if six:
        return _classify(tile, frames, limit, now, True, tag, verify)
    return _classify(tile, frames, limit, now, False, tag, True)


@routine
def take_mixed(tile: Tile, frames: int, limit: int, now: int) -> int:
    """Publish the usual frames from here on. Returns how many; 0 if the first is odd."""
    first = Frame.at(frames)
    tag = f.VLAN_TAG if raw.load16(first.start + f.ETHERNET_TYPE) == TAGGED else 0
    six = raw.load_be16(first.start + f.ETHERNET_TYPE + tag) == f.TYPE_IPV6
    if tag:  # which VLANs there are is in the routes
        expire_flows(tile)
    if first.flags & CHECKSUM_GOOD and not six:
        count = _classify_verified_ipv4(tile, frames, limit, now, tag)
    else:
        count = _classify_any(tile, frames, limit, now, six, tag)
    (refused, copies), stamp = _claim(tile, count), (first.flags & HARDWARE_TIME) << 56
    if count and not (refused or copies or first.flags & BORROWED):
        _swap_all(tile, frames, count, now, stamp)
    else:
        _fill(tile, frames, count, now, stamp)
    if raw.unlikely(refused != 0):
        _publish_the_rest(tile, frames, count, now, stamp)
    return count
