"""The provider's rings and set-up, on veth."""

import random
import select
import socket
import struct
from contextlib import ExitStack
from itertools import islice

import pytest

from tests.support.rig import HOST, PEER, veth_rig
from tests.support.waiting import wait_until
from tests.xdp.opened import PORT, details, link_of, opened, tap, unicast_rules
from tiled import jit
from tiled.abi.frames import CHECKSUM_MAY_BE_UNFINISHED
from tiled.jit.layout import address_of
from tiled.providers.base import CardFault, Link, Steering
from tiled.providers.xdp.probe import upstream

V4, V6 = socket.AF_INET, socket.AF_INET6
LOCAL_EXPERIMENT = b"\x88\xb5"  # an Ethernet type that no kernel answers
UDP_SEGMENT = 103


@pytest.fixture
def rig():
    with veth_rig("xdp") as made:
        yield made


def number_in(frame):
    return int.from_bytes(frame[-4:])


def numbered(number):
    return b"\x02" * 12 + LOCAL_EXPERIMENT + bytes(42) + number.to_bytes(4)


def heard(wire, count):
    frames = iter(lambda: wire.recv(4096), None)
    ours = (frame for frame in frames if frame[12:14] == LOCAL_EXPERIMENT)
    return [number_in(next(ours)) for _ in range(count)]


@pytest.mark.parametrize("mode", ["auto", "generic"])
@pytest.mark.parametrize("family", [V4, V6])
def test_frames_arrive_in_order_as_the_rings_go_round(rig, mode, family):
    link = link_of(rig.host, "eth0")
    with opened(rig.host, link, xdp_mode=mode) as (card, [tile]), rig.peer.socket(family) as peer:
        assert card.mode == {"auto": "copy", "generic": "generic"}[mode]
        card.steer(Steering(unicast_rules(link)))
        for first in range(0, 1000, 50):
            for number in range(first, first + 50):
                peer.sendto(number.to_bytes(4), (HOST[family], PORT))
            assert list(map(number_in, tile.collect(50))) == list(range(first, first + 50))
        assert tile.flags == {CHECKSUM_MAY_BE_UNFINISHED}
        assert card.upstream() == {"xdp_ring_full": 0}
    assert "xdp" not in details(rig.host, "eth0")


@pytest.mark.parametrize(("queues", "tiles"), [(4, 1), (4, 2), (3, 2), (16, 1), (11, 3)])
def test_every_queue_is_served_and_a_flow_stays_on_one_tile(queues, tiles):
    with veth_rig("xdp", queues=queues) as rig, ExitStack() as stack:
        link = link_of(rig.host, "eth0")
        card, served = stack.enter_context(opened(rig.host, link, tiles=tiles))
        card.steer(Steering(unicast_rules(link)))
        assert sum(len(tile.queues.wait_fds) for tile in served) == queues
        for flow in range(64):
            with rig.peer.socket() as peer:
                peer.bind((PEER[V4], 20000 + flow))
                for _ in range(2):
                    peer.sendto(flow.to_bytes(4), (HOST[V4], PORT))
        flows = [[] for _ in served]

        def all_came():
            for found, tile in zip(flows, served, strict=True):
                found += map(number_in, tile.receive(5))
            return sum(map(len, flows)) == 128

        wait_until(all_came, what=lambda: flows)
        assert all(flows)
        assert sum(len(set(found)) for found in flows) == 64


def test_what_finds_no_chunk_is_counted_and_the_rest_is_kept(rig):
    link = link_of(rig.host, "eth0")
    with opened(rig.host, link, rx_depth=64) as (card, [tile]), rig.peer.socket() as peer:
        card.steer(Steering(unicast_rules(link)))
        for number in range(100):
            peer.sendto(number.to_bytes(4), (HOST[V4], PORT))
        wait_until(lambda: card.upstream() == {"xdp_ring_full": 36}, what=card.upstream)
        assert sorted(card.chunks_held(0)) == tile.memory.rx_chunks
        assert list(map(number_in, tile.collect(64))) == list(range(64))
        assert upstream(link) == {"card_no_buffer": 0, "card_error": 0}


def test_the_ledger_for_zero_copy_drivers_agrees_with_the_rings(rig):
    link = link_of(rig.host, "eth0")
    with opened(rig.host, link) as (card, [tile]), rig.peer.socket() as peer:
        card.steer(Steering(unicast_rules(link)))
        sockets = card.tile_sockets[0]
        sockets.record.ledger = address_of(sockets.ledger)
        for _ in range(50):
            peer.sendto(b"x", (HOST[V4], PORT))
        tile.collect(50)
        assert card.chunks_held(0) == sorted(sockets.sockets[0].chunks_in_rings(2048))


def test_an_armed_tile_is_woken_by_a_frame_and_only_then(rig):
    link = link_of(rig.host, "eth0")
    with opened(rig.host, link) as (card, [tile]), rig.peer.socket() as peer:
        card.steer(Steering(unicast_rules(link)))
        for _ in range(2):
            assert tile.call("arm")
            assert not select.select(tile.queues.wait_fds, [], [], 0)[0]
            peer.sendto(b"x", (HOST[V4], PORT))
            assert select.select(tile.queues.wait_fds, [], [], 20)[0]
            tile.call("disarm")
            assert not tile.call("arm")
            assert len(tile.receive()) == 1


def test_sending_fills_the_queue_then_goes_on_in_order(rig):
    with opened(rig.host, link_of(rig.host, "eth0")) as (_, [tile]), tap(rig.peer, "wire0") as wire:
        for first in range(0, 512, 128):
            assert all(tile.submit(numbered(number)) for number in range(first, first + 128))
            assert not tile.submit(numbered(0))
            tile.flush()
            assert heard(wire, 128) == list(range(first, first + 128))
        assert tile.events.send_dropped == 0


def test_a_link_that_is_down_keeps_no_tile_awake_and_is_served_again(rig):
    link = link_of(rig.host, "eth0")
    with opened(rig.host, link) as (card, [tile]), tap(rig.peer, "wire0") as wire:
        card.steer(Steering(unicast_rules(link)))
        rig.host.ip("link set eth0 down")
        assert all(tile.submit(numbered(number)) for number in range(128))
        tile.flush()
        assert not tile.submit(numbered(128))
        card.check()
        assert card.tile_sockets[0].record.state.unsent == 128

        rig.host.ip("link set eth0 up")
        wait_until(lambda: details(rig.peer, "wire0")["operstate"] == "UP", what="a carrier")
        assert tile.submit(numbered(128))
        tile.flush()
        assert heard(wire, 129) == list(range(129))
        assert card.tile_sockets[0].record.state.unsent == 0
        with rig.peer.socket() as peer:
            peer.sendto(b"back", (HOST[V4], PORT))
        assert tile.collect(1)[0].endswith(b"back")


def test_sends_with_no_carrier_are_counted(rig):
    with opened(rig.host, link_of(rig.host, "eth0")) as (_, [tile]):
        rig.peer.ip("link set wire0 down")
        assert all(tile.submit(numbered(number)) for number in range(10))
        tile.flush()
        assert tile.events.send_dropped == 10


def test_a_removed_interface_is_a_fault(rig):
    with opened(rig.host, link_of(rig.host, "eth0")) as (card, [tile]):
        card.check()
        rig.host.ip("link del eth0")
        with pytest.raises(CardFault, match="eth0 was removed"):
            card.check()
        tile.submit(numbered(0))
        tile.flush()
        assert card.tile_sockets[0].record.state.fault.load()


@pytest.mark.parametrize(("option", "kind"), [("rx", "receive"), ("tx", "send")])
def test_more_queues_are_a_fault_so_that_the_next_worker_serves_them(option, kind):
    with veth_rig("xdp", queues=4) as rig:
        rig.peer.run("ethtool", "-L", "wire0", "tx", "2")
        rig.host.run("ethtool", "-L", "eth0", option, "2")
        with opened(rig.host, link_of(rig.host, "eth0")) as (card, _):
            rig.host.run("ethtool", "-L", "eth0", option, "4")
            with pytest.raises(CardFault, match=f"from 2 {kind} queues to 4"):
                card.check()


def test_members_carry_flows_by_hash_and_only_while_active(rig):
    # The provider sees a bond only as its members, so any two devices will do.
    rig.host.ip(
        f"link add eth1 type veth peer name wire1 netns {rig.peer.path}", "link set eth1 up"
    )
    rig.peer.ip("link set wire1 up")
    wait_until(lambda: details(rig.host, "eth1")["operstate"] == "UP", what="a carrier")
    first, second = link_of(rig.host, "eth0"), link_of(rig.host, "eth1")
    bond = Link("bond0", 99, 1500, first.mac, (first.index, second.index))
    with ExitStack() as stack:
        wires = [stack.enter_context(tap(rig.peer, name)) for name in ("wire0", "wire1")]
        peer, kernel = (
            stack.enter_context(rig.peer.socket()),
            stack.enter_context(rig.host.socket()),
        )
        card, [tile] = stack.enter_context(opened(rig.host, bond))

        card.steer(Steering(unicast_rules(bond), bond.members))
        assert all(tile.submit(numbered(flow), flow) for flow in range(8))
        tile.flush()
        assert [heard(wire, 4) for wire in wires] == [[0, 2, 4, 6], [1, 3, 5, 7]]
        peer.sendto(b"active", (HOST[V4], PORT))
        [frame] = tile.collect(1)
        wires[1].send(frame)
        assert tile.collect(1) == [frame]

        card.steer(Steering(unicast_rules(bond), (second.index,)))
        assert all(tile.submit(numbered(flow), flow) for flow in range(8))
        tile.flush()
        assert heard(wires[1], 8) == list(range(8))
        kernel.bind((HOST[V4], PORT))
        peer.sendto(b"idle", (HOST[V4], PORT))
        assert kernel.recv(99) == b"idle"


@pytest.mark.parametrize("mode", ["copy", "generic"])
@pytest.mark.parametrize("queues", [1, 8])
def test_jumbo_frames_are_joined_however_the_batches_cut_them(mode, queues):
    sizes = [0, 3793, 3798, 3799, 7638, 7639, 8192, 8972, 100, *[8000] * 20]
    sent = [random.Random(number).randbytes(size) for number, size in enumerate(sizes)]
    with veth_rig("xdp", mtu=9000, queues=queues) as rig, rig.host.socket() as kernel:
        link = link_of(rig.host, "eth0")
        kernel.bind((HOST[V4], PORT))
        with opened(rig.host, link, xdp_mode=mode) as (card, [tile]):
            card.steer(Steering(unicast_rules(link)))
            for limit in [1, 2, 5, 64] * 5:  # round each ring, and on several queues
                with rig.peer.socket() as peer:
                    for payload in bytes(20000), *sent:
                        peer.sendto(payload, (HOST[V4], PORT))
                assert len(kernel.recv(65535)) == 20000
                assert [frame[42:] for frame in tile.collect(len(sent), limit)] == sent
            assert card.upstream() == {"xdp_ring_full": 0}


def test_a_frame_sent_in_pieces_arrives_whole_and_frees_its_buffer():
    sizes = [60, 4079, 4080, 4081, 4096, 4097, 8160, 8161, 9014] * 14
    frames = [numbered(0) + random.Random(size).randbytes(size - 60) for size in sizes]
    with veth_rig("xdp", mtu=9000) as rig, tap(rig.peer, "wire0") as wire:
        with opened(rig.host, link_of(rig.host, "eth0")) as (card, [tile]):
            for _ in range(3):
                assert all(map(tile.submit, frames))
                tile.flush()
                seen = (frame for frame in iter(lambda: wire.recv(9999), None) if frame[0] == 2)
                assert list(islice(seen, len(frames))) == frames
            record = card.tile_sockets[0].record
            assert (record.spare_count, record.state.unsent) == (128, 0)
            rig.host.ip("link set eth0 down")
            assert all(map(tile.submit, frames))
            tile.flush()
            assert record.state.unsent == len(frames)


@pytest.mark.parametrize(("mode", "segment"), [("copy", 100), ("copy", 1000), ("generic", 200)])
def test_datagrams_merged_by_the_sender_are_never_delivered_as_one(rig, mode, segment):
    link = link_of(rig.host, "eth0")
    with rig.peer.socket() as peer, rig.host.socket() as kernel:
        kernel.bind((HOST[V4], PORT))
        peer.setsockopt(socket.SOL_UDP, UDP_SEGMENT, segment)
        with opened(rig.host, link, xdp_mode=mode) as (card, [tile]):
            card.steer(Steering(unicast_rules(link)))
            peer.sendto(bytes(8 * segment), (HOST[V4], PORT))
            if mode == "copy":  # a native program makes the peer split them
                sizes = [len(frame) - 42 for frame in tile.collect(8)]
            else:
                sizes = [len(kernel.recv(65535)) for _ in range(8)]
            assert sizes == [segment] * 8


def test_auto_falls_back_to_generic_and_then_trusts_no_unfinished_checksum():
    with veth_rig("xdp", queues=2) as rig, rig.peer.socket() as peer, rig.host.socket() as kernel:
        rig.host.run("ethtool", "-L", "eth0", "rx", "1")  # too few for native mode
        link = link_of(rig.host, "eth0")
        kernel.bind((HOST[V4], PORT))
        with opened(rig.host, link) as (card, [tile]):
            assert card.mode == "generic"
            card.steer(Steering(unicast_rules(link)))
            peer.sendmsg(
                [b"onetwo"],
                [(socket.SOL_UDP, UDP_SEGMENT, struct.pack("H", 3))],
                0,
                (HOST[V4], PORT),
            )
            assert [kernel.recv(99), kernel.recv(99)] == [b"one", b"two"]
            rig.peer.run("ethtool", "-K", "wire0", "tx", "off")
            peer.sendto(b"finished", (HOST[V4], PORT))
            assert tile.collect(1)[0].endswith(b"finished")


@pytest.mark.parametrize("family", [V4, V6])
def test_a_local_sender_behind_a_macvlan_is_heard(rig, family):
    rig.host.sysctl("net/ipv4/conf/eth0/arp_ignore", 1)  # or it answers with its own MAC
    rig.host.ip(
        "address flush dev eth0",
        "link add inner link eth0 type macvlan",
        f"address add {HOST[V4]}/24 dev inner",
        f"address add {HOST[V6]}/64 dev inner nodad",
        "link set inner up",
    )
    link = link_of(rig.host, "inner")
    with rig.peer.socket(family) as peer, rig.host.socket(family) as kernel:
        kernel.bind((HOST[family], PORT))
        with opened(rig.host, link) as (card, [tile]):
            card.steer(Steering(unicast_rules(link)))
            peer.sendto(b"unfinished", (HOST[family], PORT))
            assert kernel.recv(99) == b"unfinished"
            rig.peer.run("ethtool", "-K", "wire0", "tx", "off")
            peer.sendto(b"finished", (HOST[family], PORT))
            assert tile.collect(1)[0].endswith(b"finished")
            assert tile.flags == {0}


def test_the_rings_are_ordered_on_aarch64():
    code = jit.assembly("tests.xdp.driver", "aarch64")
    assert "stlr" in code
    assert "ldar" in code or "ldapr" in code
