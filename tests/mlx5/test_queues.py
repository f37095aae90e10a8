"""The provider on the virtual NIC, driven by hand."""

import time

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Dot1Q, Ether

from tests.mlx5 import inside
from tests.mlx5.bench import MARK, PATIENCE, PORT, V6, open_bench
from tests.support.waiting import wait_until
from tiled.abi.frames import CHECKSUM_GOOD, CHUNK_SLACK, HARDWARE_TIME, SEND_CHECKSUM
from tiled.config.schema import InterfaceConfig
from tiled.providers.mlx5 import probe
from tiled.providers.mlx5.layout import MAX_INLINE_FRAME


def data(received):
    return [frame.data for frame in received]


def exchange(bench, ours, count, batch=50):
    """`count` frames each way, in batches that start with a small one."""
    incoming = bench.numbered(count)
    outgoing = [bench.outgoing(number, 60 + 37 * number % 400) for number in range(count)]
    for start in range(0, count, batch):
        part = slice(start, start + batch)
        bench.put_on_wire(incoming[part])
        assert data(ours.receive(len(incoming[part]), PATIENCE)) == incoming[part]
        ours.send(outgoing[part], timeout=PATIENCE)
        assert bench.take_from_wire(len(outgoing[part])) == outgoing[part]


def test_frames_cross_whole_for_several_laps_of_the_rings(each_bench):
    with each_bench.ours(depth=64) as ours:
        assert ours.do(inside.mode) == (
            "inline-header" if each_bench.nic.profile.inline_header else "direct"
        )
        exchange(each_bench, ours, 500)
        exchange(each_bench, ours, 150, batch=1)
        assert ours.do(inside.chunks_are_all_there)
        assert ours.events() == {}
    counters = each_bench.nic.counters()
    assert (counters["errors"], counters["queues"], counters["rules"]) == (0, 0, 0)


def test_jumbo_frames_cross_with_a_vlan_tag():
    with open_bench("older", mtu=9000) as bench, bench.ours(bench.rule(vlan=5)) as ours:
        longest = bench.ether(5) / IP(dst="192.0.2.1") / UDP(dport=PORT) / (b"j" * 8972)
        bench.put_on_wire([longest])
        assert data(ours.receive(1, PATIENCE)) == [bytes(longest)]
        ours.send([bench.outgoing(1, 9014)], timeout=PATIENCE)
        assert bench.take_from_wire(1) == [bench.outgoing(1, 9014)]


def test_a_small_frame_travels_in_its_request_if_it_opens_a_batch(each_bench):
    bench = each_bench
    with bench.ours() as ours:
        for sizes, inline in ([MAX_INLINE_FRAME + 1], 0), ([MAX_INLINE_FRAME], 1), ([60, 60], 2):
            frames = [bench.outgoing(size, size) for size in sizes]
            ours.send(frames, timeout=PATIENCE)
            assert bench.take_from_wire(len(frames)) == frames
            assert bench.nic.counters()["sent_inline"] == inline


def test_late_and_merged_completions_lose_nothing(each_bench):
    bench = each_bench
    bench.nic.behave(late_us=2000, merge=True)
    with bench.ours(depth=256) as ours:
        frames = [bench.outgoing(number, 60 + number % 300) for number in range(3000)]
        ours.send(frames, timeout=PATIENCE)
        assert bench.take_from_wire(len(frames)) == frames
        exchange(bench, ours, 300)
        assert ours.events() == {}
    assert bench.nic.counters()["merged"] > 0


def test_a_full_send_queue_takes_no_more_and_overwrites_nothing(bench):
    frames = [bench.outgoing(number) for number in range(70)]
    with bench.ours(depth=64) as ours:
        bench.nic.behave(frozen=True)
        assert ours.post(frames[:63]) == 63
        assert ours.post([bench.outgoing(63, MAX_INLINE_FRAME), *frames[64:]]) == 1
        bench.nic.behave()
        ours.send(frames[64:], timeout=PATIENCE)
        frames[63] = bench.outgoing(63, MAX_INLINE_FRAME)
        assert bench.take_from_wire(70) == frames


@pytest.mark.parametrize("bits", [16, 24, 32])
def test_the_counters_wrap(each_bench, bits):
    bench, start = each_bench, (1 << bits) - 128
    with bench.ours(depth=64) as ours:
        bench.nic.skip(count=start)
        ours.do(inside.age, start)
        for _ in range(140):  # one at a time, so that the send completions wrap too
            assert ours.arm()
            exchange(bench, ours, 1)
            assert ours.wait(PATIENCE)
        exchange(bench, ours, 200)
        assert ours.do(inside.peek, "sent.consumed") > 1 << bits
        ours.check()
        assert ours.events() == {}


def test_a_sleeper_is_woken_once_for_each_arming(each_bench):
    bench = each_bench
    with bench.ours() as ours:
        for turn in range(1, 10):
            assert ours.arm() and not ours.wait(0)
            assert ours.arm()
            bench.put_on_wire(bench.numbered(3))
            assert ours.wait(PATIENCE)
            assert len(ours.receive(3, PATIENCE)) == 3
            assert bench.nic.counters()["wake_ups"] == turn
        bench.put_on_wire(bench.numbered(1))
        wait_until(lambda: not ours.arm(), PATIENCE)  # and the event is left unread for teardown


def test_the_card_fills_in_and_verifies_checksums(each_bench):
    bench = each_bench
    with bench.ours(bench.rule(), bench.rule(family=V6)) as ours:
        for ip, blank in (IP(), IP(chksum=0)), (IPv6(), IPv6()):
            head, payload = Ether(dst=MARK.hex(":"), src=bench.mac), b"odd" * 101
            for start in head, head / Dot1Q(vlan=3):  # the peer's kernel takes the tag off
                frame = bytes(start / blank / UDP(dport=1, chksum=0) / payload)
                ours.send([frame], SEND_CHECKSUM, timeout=PATIENCE)
                assert bench.take_from_wire(1) == [bytes(head / ip / UDP(dport=1) / payload)]
        good, good6 = bench.datagram(), bench.datagram(family=V6)
        bad_header = good[:22] + b"\x09" + good[23:]
        bench.put_on_wire([good, good6, good[:-1] + b"!", good6[:-1] + b"!", bad_header])
        verdicts = [bool(frame.flags & CHECKSUM_GOOD) for frame in ours.receive(5, PATIENCE)]
        assert verdicts == [True, True, False, False, False]


def test_a_card_without_offloads_claims_none():
    with open_bench("bare") as bench, bench.ours() as ours:
        assert not ours.do(inside.peek, "state.offloads_checksum")
        bench.put_on_wire(bench.numbered(1))
        assert ours.receive(1, PATIENCE)[0].flags == 0
        assert ours.events() == {}


def test_timestamps_tell_when_the_frame_came_and_not_when_it_was_read(each_bench):
    bench = each_bench

    def is_accurate():
        ours.check()
        before, count = time.time_ns(), bench.nic.counters()["received"]
        time.sleep(0.02)  # so that a wrong scale shows
        sent = time.time_ns()
        bench.put_on_wire(bench.numbered(1))
        bench.counted("received", count + 1)
        after = time.time_ns()
        time.sleep(0.02)
        (frame,) = ours.receive(1, PATIENCE)
        assert frame.flags & HARDWARE_TIME and frame.timestamp > before
        return sent - 100_000 < frame.timestamp < after + 1_000_000

    with bench.ours() as ours:
        wait_until(is_accurate, PATIENCE)  # on a busy machine the model's clock can stall


def test_frames_lost_for_want_of_a_buffer_are_counted(bench, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", bench.rig.environment["SYSFS_PATH"])
    bench.nic.behave(patience_ms=0)
    with bench.ours(depth=64) as ours, bench.rig.host.entered():
        assert probe.upstream(bench.link) == {"card_no_buffer": 0, "card_error": 0}
        bench.put_on_wire(bench.numbered(100))
        wait_until(lambda: probe.upstream(bench.link) == {"card_no_buffer": 36, "card_error": 0})
        assert data(ours.receive(64, PATIENCE)) == bench.numbered(64)


def test_a_chunk_is_an_odd_number_of_lines_that_holds_a_tagged_frame(bench, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", bench.rig.environment["SYSFS_PATH"])
    settings = InterfaceConfig("mlx0")
    for mtu in range(68, 9900, 61):
        link = type(bench.link)("mlx0", bench.link.index, mtu, bench.link.mac)
        needs = probe.probe(link, settings)
        assert needs.stride % 128 == 64
        assert 0 <= needs.stride - (mtu + 18 + CHUNK_SLACK) < 128
