"""Puts a capture's IP fragments together again, by the rules of Linux's ip_fragment.c.

One rule is stricter. Linux ignores a fragment that repeats a part, and so joins the rest of a new
datagram to the start of an old one with the same id. Here, other bytes for a part begin anew.
"""

from typing import Final

from tiled.abi import formats as f
from tiled.captures import layout as c
from tiled.captures.layout import Fragments, Reader, Reassembly
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.wire.addresses import destination_of, source_of, tos_of
from tiled.wire.build import finish_ipv4

PATIENCE_NS, PATIENCE_6_NS = 30_000_000_000, 60_000_000_000  # ipfrag_time and ip6frag_time
MAX_DISTANCE: Final = 64  # ipfrag_max_dist, which only IPv4 has
IN_RUN, RUN_START = 1, 2  # a run is fragments that came in order. A repeat must lie within one.


@inline
def _begin(reader: Reader, index: int) -> None:
    new = reader.reassemblies[index]
    raw.fill(address_of(reader.fragments[index].has_unit), 0, (new.reach + 7) // 8)
    reader.reassemblies_begun += 1
    reader.counts[c.INCOMPLETE] += 1  # until it is whole
    new.order, new.began = reader.reassemblies_begun, reader.timestamp
    new.units = new.length = new.reach = new.ecn = new.distance = 0


@inline
def _reassembly_for(reader: Reader, ip: int, six: bool, identity: int) -> int:
    """The index of a fragment's datagram. A new one takes the oldest's place, if none is free."""
    source, destination = source_of(ip, six), destination_of(ip, six)
    key, found, oldest, used = (
        (source[0], source[1], destination[0], destination[1], identity),
        -1,
        0,
        0,
    )
    for index in range(reader.reassemblies_used):
        each = reader.reassemblies[index]
        each.distance += not six and (each.key[0], each.key[1]) == source
        if each.distance > MAX_DISTANCE or abs(reader.timestamp - each.began) > each.patience:
            each.order = 0
        if each.order and (each.key[0], each.key[1], each.key[2], each.key[3], each.key[4]) == key:
            found, each.distance = index, 0
        oldest = index if each.order < reader.reassemblies[oldest].order else oldest
        used = index + 1 if each.order else used
    if found < 0:
        found = used if reader.reassemblies[oldest].order and used < c.REASSEMBLIES else oldest
        _begin(reader, found)
        reader.reassemblies[found].patience = PATIENCE_6_NS if six else PATIENCE_NS
        for index in range(5):
            reader.reassemblies[found].key[index] = key[index]
    reader.reassemblies_used = max(used, found + 1)
    return found


@inline
def _finish(reader: Reader, whole: Reassembly, parts: Fragments, six: bool) -> tuple[int, int]:
    whole.order = 0
    if whole.ecn & 1 << f.NOT_ECT and whole.ecn != 1 << f.NOT_ECT:  # RFC 3168, section 5.3
        return 0, c.MALFORMED
    ip, header = reader.spill + 16, f.IPV6 if six else f.IPV4  # after room for an Ethernet header
    raw.copy(ip, address_of(parts.header), header)
    raw.copy(ip + header, address_of(parts.content), whole.length)
    if whole.ecn & 1 << f.CE:
        raw.store8(ip + 1, raw.load8(ip + 1) | f.CE << 4 * six)
    if six:
        raw.store_be16(ip + f.IPV6_LENGTH, whole.length)
        raw.store8(ip + f.IPV6_NEXT, whole.protocol)
    else:
        raw.store8(ip, f.IPV4_PLAIN)
        for field in f.IPV4_LENGTH, f.IPV4_FRAGMENT, f.IPV4_CHECKSUM:
            raw.store16(ip + field, 0)
        finish_ipv4(ip, header + whole.length)
    reader.spill = ip + header + whole.length
    reader.counts[c.INCOMPLETE] -= 1
    return ip, reader.spill


@routine
def reassemble(reader: Reader, ip: int, six: bool, at: int, end: int) -> tuple[int, int]:
    """Where the whole packet starts and ends; else 0 and a verdict.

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
    stop &= -1 if is_last or six else ~7
    if stop > 0xFFFF - (0 if six else f.IPV4) or (stop & 7 and not is_last):
        return 0, c.MALFORMED
    index = _reassembly_for(reader, ip, six, identity)
    whole, parts = reader.reassemblies[index], reader.fragments[index]
    first, seen, runs = start // 8, 0, 0
    units = (stop + 7) // 8 - first
    for unit in range(first, first + units):
        seen += parts.has_unit[unit] != 0
        runs += unit > first and parts.has_unit[unit] == RUN_START
    if stop > start and seen == units and not runs:
        if not raw.differ(address_of(parts.content) + start, at, stop - start):
            return 0, c.FRAGMENT
        _begin(reader, index)
        seen = 0
    is_at_odds = (is_last and stop < whole.reach) or (whole.length != 0 and stop > whole.length)
    if seen or stop <= start or is_at_odds:  # an overlap, as RFC 5722 has it, ends the datagram
        whole.order = 0
        return 0, c.MALFORMED
    extends_run = start == whole.reach and start > 0
    whole.reach, whole.length = max(whole.reach, stop), stop if is_last else whole.length
    whole.units += units
    whole.ecn |= 1 << (tos_of(ip, six) & f.ECN)
    if start == 0:
        whole.protocol = protocol
        raw.copy(address_of(parts.header), ip, f.IPV6 if six else f.IPV4)
    raw.fill(address_of(parts.has_unit) + first, IN_RUN, units)
    parts.has_unit[first] = IN_RUN if extends_run else RUN_START
    raw.copy(address_of(parts.content) + start, at, stop - start)
    if whole.length and whole.units == (whole.length + 7) // 8:
        return _finish(reader, whole, parts, six)
    return 0, c.FRAGMENT
