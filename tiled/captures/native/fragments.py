"""Puts a capture's IP fragments together again."""

from typing import Final

from tiled.abi import formats as f
from tiled.captures import layout as c
from tiled.captures.layout import Reader, Reassembly
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.wire.addresses import destination_of, source_of
from tiled.wire.build import finish_ipv4

PATIENCE_NS: Final = 30_000_000_000  # as the kernel's ipfrag_time


@inline
def _reassembly_for(reader: Reader, ip: int, six: bool, identity: int) -> Reassembly:
    """A new one takes the place of the oldest, if none is free."""
    source, destination = source_of(ip, six), destination_of(ip, six)
    key, oldest = (source[0], source[1], destination[0], destination[1], identity), 0
    for index in range(c.REASSEMBLIES):
        each = reader.reassemblies[index]
        if each.order and reader.timestamp - each.began > PATIENCE_NS:
            each.order = 0
        if each.order and (each.key[0], each.key[1], each.key[2], each.key[3], each.key[4]) == key:
            return each
        if each.order < reader.reassemblies[oldest].order:
            oldest = index
    new = reader.reassemblies[oldest]
    reader.reassemblies_begun += 1
    reader.counts[c.INCOMPLETE] += 1  # until it is whole
    new.order, new.began = reader.reassemblies_begun, reader.timestamp
    new.units = new.length = new.reach = 0
    for index in range(5):
        new.key[index] = key[index]
    raw.fill(address_of(new.has_unit), 0, c.LONGEST_DATAGRAM // 8)
    return new


@inline
def _finish(reader: Reader, whole: Reassembly, six: bool) -> tuple[int, int]:
    ip, header = reader.spill + 16, f.IPV6 if six else f.IPV4  # after room for an Ethernet header
    raw.copy(ip, address_of(whole.header), header)
    raw.copy(ip + header, address_of(whole.content), whole.length)
    if six:
        raw.store_be16(ip + f.IPV6_LENGTH, whole.length)
        raw.store8(ip + f.IPV6_NEXT, whole.protocol)
    else:
        raw.store8(ip, f.IPV4_PLAIN)
        for field in f.IPV4_LENGTH, f.IPV4_FRAGMENT, f.IPV4_CHECKSUM:
            raw.store16(ip + field, 0)
        finish_ipv4(ip, header + whole.length)
    whole.order, reader.spill = 0, ip + header + whole.length
    reader.counts[c.INCOMPLETE] -= 1
    return ip, reader.spill


@routine
def reassemble(reader: Reader, ip: int, six: bool, at: int, end: int) -> tuple[int, int]:
    """Where the whole packet starts and ends; else 0 and a verdict. The first copy of a part wins.

    `at` is IPv6's fragment header, or what follows IPv4's header.
    """
    if six:
        protocol, field, identity = raw.load8(at), raw.load_be16(at + 2), raw.load32(at + 4)
        start, is_last, at = field & ~7, field & 1 == 0, at + 8
    else:
        protocol, field = raw.load8(ip + f.IPV4_PROTOCOL), raw.load_be16(ip + f.IPV4_FRAGMENT)
        start, is_last = (field & 0x1FFF) * 8, field & 0x2000 == 0
        identity = raw.load16(ip + f.IPV4_ID) | protocol << 16
    stop = start + end - at
    if end <= at or stop > 0xFFFF - (0 if six else f.IPV4) or (stop & 7 and not is_last):
        return 0, c.MALFORMED
    whole = _reassembly_for(reader, ip, six, identity)
    if (is_last and stop < whole.reach) or (whole.length and stop > whole.length):
        return 0, c.MALFORMED
    whole.reach, whole.length = max(whole.reach, stop), stop if is_last else whole.length
    if start == 0:
        whole.protocol = protocol
        raw.copy(address_of(whole.header), ip, f.IPV6 if six else f.IPV4)
    for unit in range(start // 8, (stop + 7) // 8):
        if not whole.has_unit[unit]:
            whole.has_unit[unit] = 1
            whole.units += 1
            raw.copy(address_of(whole.content) + 8 * unit, at + 8 * unit - start, 8)
    if whole.length and whole.units == (whole.length + 7) // 8:
        return _finish(reader, whole, six)
    return 0, c.FRAGMENT
