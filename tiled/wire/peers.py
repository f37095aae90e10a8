"""Look-ups in the firewall's tables. `tiled.abi.peers` has their layout."""

from tiled.abi.formats import V4_MAPPED, Words
from tiled.abi.peers import SIGN, Box, Entry, PeerSet, PeerTable
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.wire.addresses import is_ipv4, unmapped


@routine
def find_entry(table: int, key: int, high: int, low: int, port: int) -> int:
    """The address of the entry for just this local address; 0 if there is none."""
    entries, count = table + PeerTable.SIZE, PeerTable.at(table).count
    first, end = 0, count
    while first < end:
        middle = (first + end) >> 1
        entry = Entry.at(entries, middle)
        if entry.key != key:
            is_before = entry.key < key
        elif entry.high != high:
            is_before = entry.high < high
        else:
            is_before = entry.low < low if entry.low != low else entry.end_port <= port
        first, end = (middle + 1, end) if is_before else (first, middle)
    if first == count:
        return 0
    entry = Entry.at(entries, first)
    is_same = (entry.key ^ key) | (entry.high ^ high) | (entry.low ^ low) == 0
    return address_of(entry) if is_same and entry.first_port <= port else 0


@inline
def narrow_bound(peers: int, rank: int) -> int:
    """The last boundary that a value of this rank is not below."""
    return raw.load64(peers + PeerSet.SIZE + 8 * rank)


@inline
def narrow_rank(peers: int, value: int) -> int:
    """How many of a set's boundaries are at or below a port or an IPv4 address."""
    head = PeerSet.at(peers)
    index = peers + head.index + 4 * (value >> head.shift)
    first, end = raw.load32(index), raw.load32(index + 4)
    while first < end:
        middle = (first + end) >> 1
        first, end = (
            (middle + 1, end) if narrow_bound(peers, middle + 1) <= value else (first, middle)
        )
    return first


@inline
def in_order(high: int, low: int) -> Words:
    """An IPv6 address, as its sets hold it."""
    return raw.swap64(high) ^ SIGN, raw.swap64(low) ^ SIGN


@inline
def _is_below(one: Words, other: Words) -> bool:
    return (one[0] < other[0]) | ((one[0] == other[0]) & (one[1] < other[1]))


@inline
def wide_bound(peers: int, rank: int) -> Words:
    at = peers + PeerSet.SIZE + 16 * rank
    return raw.load64(at), raw.load64(at + 8)


@inline
def wide_rank(peers: int, value: Words) -> int:
    first, end = 0, PeerSet.at(peers).count
    while first < end:
        middle = (first + end) >> 1
        first, end = (
            (first, middle)
            if _is_below(value, wide_bound(peers, middle + 1))
            else (middle + 1, end)
        )
    return first


@inline
def holds(peers: int, high: int, low: int, six: bool) -> bool:
    if six:
        return wide_rank(peers, in_order(high, low)) & 1 != 0
    return narrow_rank(peers, raw.swap32(unmapped(low))) & 1 != 0


@routine
def lists_peer(table: int, key: int, local: Words, peer: Words, ports: int, unlisted: bool) -> bool:
    """Whether the peer is in a box. `ports` is ours above the peer's, and `unlisted` is the answer
    if there is an entry neither for this local address nor for any."""
    six = not is_ipv4(peer[0], peer[1])
    found = find_entry(table, key, 0, 0 if six else V4_MAPPED, ports >> 16)
    if not found:
        found = find_entry(table, key, local[0], local[1], ports >> 16)
    if not found:
        return unlisted
    entry = Entry.at(found)
    for index in range(entry.box_count):
        box = Box.at(table + entry.boxes, index)
        if narrow_rank(table + box.ports, ports & 0xFFFF) & 1 and holds(
            table + box.addresses, peer[0], peer[1], six
        ):
            return True
    return False
