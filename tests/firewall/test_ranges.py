"""Sets as boundaries, and the tiles' tables of them, beside Python's own sets."""

import ctypes
import struct

from hypothesis import given
from hypothesis import strategies as st

from tiled import jit
from tiled.abi.formats import V4_PREFIX
from tiled.abi.peers import SLOW_OUT, Listing, TableBuilder
from tiled.firewall import ranges
from tiled.firewall.rules import Load

small_sets = st.frozensets(st.integers(0, 40))


def as_ranges(values):
    return ranges.merged((each, each + 1) for each in values)


@given(small_sets, small_sets, small_sets)
def test_set_operations_agree_with_pythons(one, other, third):
    left, right = as_ranges(one), as_ranges(other)
    assert ranges.intersection(left, right) == as_ranges(one & other)
    assert ranges.difference(left, right) == as_ranges(one - other)
    assert ranges.union([left, right, as_ranges(third)]) == as_ranges(one | other | third)
    assert ranges.from_sorted(sorted(one), [each + 1 for each in sorted(one)]) == left
    assert ranges.complement(ranges.complement(left)) == left and ranges.size(left) == len(one)
    for pair in ranges.pairs(right):
        ranges.remove(left, list(pair))
    assert left == as_ranges(one - other)


@given(small_sets, st.integers(0, 255), st.sampled_from([0, 8]))
def test_a_test_of_masked_bytes_holds_for_just_the_right_values(wanted, mask, shift):
    test = Load("field", 1, 16, shift, mask).test(as_ranges(wanted))
    for value in range(0, 1 << 16, 37):
        holds = ranges.contains(test.values, value & test.mask)
        assert holds == (value >> shift & mask in wanted)


@given(st.data(), st.sampled_from([4, 16]))
def test_a_tile_finds_just_the_peers_that_a_table_lists(data, size):
    code, top = jit.load("tests.firewall.lookup"), 1 << 8 * size
    edges = st.sampled_from([0, top, top >> 1, 1 << 4 * size]) | st.integers(0, top)
    bounds = sorted(data.draw(st.sets(edges, max_size=60)))
    addresses, ports = bounds[: len(bounds) & ~1], [53, 54, 65535, 65536]
    own, other = (bytes([each]) * size for each in (200, 100))
    table = ctypes.create_string_buffer(
        TableBuilder().table_of(
            [
                Listing(SLOW_OUT, 2, own, 9000, 9002, [(ports, addresses)]),
                Listing(SLOW_OUT, 2, other, 0, 1 << 16, []),
                Listing(SLOW_OUT, 2, own, 9002, 9003, []),
            ]
        )
    )

    def is_listed(local, local_port, peer, peer_port):
        ends = (V4_PREFIX * (size == 4) + each for each in (local, peer.to_bytes(size)))
        words, both = struct.unpack("=4q", b"".join(ends)), local_port << 16 | peer_port
        return bool(code.is_listed(ctypes.addressof(table), SLOW_OUT << 32 | 2, *words, both))

    for peer in (each + step for each in bounds for step in (-1, 0) if 0 <= each + step < top - 1):
        if size == 16 and peer >> 32 == 0xFFFF:  # that is how an IPv4 address is held
            continue
        assert is_listed(own, 9001, peer, 65535) == ranges.contains(addresses, peer)
        assert not is_listed(own, 9000, peer, 54) and not is_listed(own, 9002, peer, 53)
        assert not is_listed(other, 9000, peer, 53) and is_listed(own, 9003, peer, 1)
