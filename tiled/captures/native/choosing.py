"""Chooses among a capture's packets: by the user's filters, and one of each set of copies."""

from typing import Final

from tiled.abi import formats as f
from tiled.captures import layout as c
from tiled.captures.layout import SIGHTINGS, Interface, Reader, Wanted
from tiled.formats.native.hashing import mix
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.wire.addresses import destination_of, source_of
from tiled.wire.networks import contains

PACKET_OUTGOING: Final = 4  # in a cooked header
PKTAP_FLAGS: Final = 36  # their offset. The low bits give the direction as pcapng's do.
SAME_PACKET_NS: Final = 100_000_000  # from one of a host's interfaces to the next
SAME_FRAME_NS: Final = 1_000_000  # the same, where the capture does not name them
HASHED: Final = 64  # bytes at each end of a packet


@inline
def is_chosen_interface(reader: Reader, interface: Interface, number: int) -> bool:
    is_number = reader.wanted_number == number + 1
    reader.has_found_number |= is_number
    return reader.wanted_name in (0, interface.name_key) and (is_number or not reader.wanted_number)


@inline
def choose_frame(reader: Reader, interface: Interface, number: int, frame: int) -> int:
    """DATAGRAM if its interface and direction are wanted. It notes where `any` saw it."""
    reader.place, reader.name_key = 0, interface.name_key
    if interface.link in (c.COOKED, c.COOKED_2):
        reader.is_place_exact = interface.link == c.COOKED_2
        if reader.is_place_exact:
            way, number = raw.load8(frame + 10), raw.load_be32(frame + 4)
            reader.place = number | (way == PACKET_OUTGOING) << 32 | 1 << 62
        else:  # its direction, its kind of device, and whether it has a VLAN tag
            way = raw.load_be16(frame)
            reader.place = raw.load32(frame) | raw.load16(frame + 14) << 32 | 1 << 62
        reader.direction = c.OUTBOUND if way == PACKET_OUTGOING else c.INBOUND
    elif interface.link in c.PKTAP and raw.load32(frame) > PKTAP_FLAGS:
        reader.direction = reader.direction or raw.load8(frame + PKTAP_FLAGS) & 3
    if not is_chosen_interface(reader, interface, number):
        return c.FILTERED
    reader.unmarked += reader.direction == c.UNMARKED
    direction = c.OUTBOUND if reader.direction == c.OUTBOUND else c.INBOUND
    return c.DATAGRAM if reader.wanted_direction in (c.UNMARKED, direction) else c.OTHER_DIRECTION


@inline
def is_wanted(reader: Reader, ip: int, six: bool, port: int) -> bool:
    source = ip + (f.IPV6_SOURCE if six else f.IPV4_SOURCE)
    if reader.networks and not contains(reader.networks, source, six):
        return False
    for index in range(reader.group_count):
        group = Wanted.at(reader.groups, index)
        if (group.high, group.low) == destination_of(ip, six):
            is_its_port = group.port == port if group.port else reader.ports[port] != 0
            only = group.source_high, group.source_low
            is_its_source = only == (0, 0) or only == source_of(ip, six)
            if is_its_port and is_its_source and group.name_key in (0, reader.name_key):
                return True
    return reader.group_count == 0 and reader.ports[port] != 0


@inline
def _key(ip: int, six: bool, at: int, end: int) -> int:
    """A hash of what stays the same while a packet passes through a host."""
    (high, low), (to_high, to_low) = source_of(ip, six), destination_of(ip, six)
    identity = 0 if six else raw.load32(ip + f.IPV4_ID)  # and a fragment's offset
    key = mix(mix(mix(mix(mix(end - at, high), low), to_high), to_low), identity)
    for offset in range(0, min(end - at - 7, HASHED), 8):
        key = mix(mix(key, raw.load64(at + offset)), raw.load64(end - 8 - offset))
    return key


@routine
def is_copy(reader: Reader, ip: int, six: bool, at: int, end: int, is_fragment: bool) -> bool:
    """Whether a capture on `any` has just had this packet on another interface.

    The older cooked header names no interface. There a repeat is a copy if that header differs,
    or if the packet has an IP id, which a second packet would not share.
    """
    key = _key(ip, six, at, end)
    chain, within = (
        key & (2 * SIGHTINGS - 1),
        SAME_PACKET_NS if reader.is_place_exact else SAME_FRAME_NS,
    )
    serial = reader.chains[chain]
    while serial > max(reader.sighting_count - SIGHTINGS, 0):
        seen = reader.sightings[serial & (SIGHTINGS - 1)]
        if seen.key == key:
            if abs(reader.timestamp - seen.time) <= within:
                has_id = is_fragment or (not six and raw.load16(ip + f.IPV4_ID) != 0)
                if seen.place != reader.place or (has_id and not reader.is_place_exact):
                    return True
                reader.possible_copies += not reader.is_place_exact
            break
        serial = seen.older
    reader.sighting_count += 1
    new = reader.sightings[reader.sighting_count & (SIGHTINGS - 1)]
    new.key, new.older, new.time, new.place = (
        key,
        reader.chains[chain],
        reader.timestamp,
        reader.place,
    )
    reader.chains[chain] = reader.sighting_count
    return False
