"""Compressed completions, strides, multi-packet sends, BlueFlame, and sends from send rings."""

import ctypes
import os
import random
import signal
from pathlib import Path

import numpy as np
import pytest

from tests.mlx5 import inside
from tests.mlx5.bench import PATIENCE, PORT, V4
from tests.support.daemon import running
from tests.support.needs import size
from tests.support.programs import echoing, program
from tests.support.rig import HOST, PEER
from tests.support.rig_mlx5 import mlx5_rig
from tests.support.waiting import wait_until
from tiled.abi.frames import CHECKSUM_GOOD, FRAME_ERROR, HARDWARE_TIME, SEND_CHECKSUM
from tiled.abi.layout import SEND_RING_SIZE

WAYS = pytest.mark.parametrize("striding", [False, True], ids=["chunks", "strides"])
FOR_RATE = {"compressed completions", "striding queues", "multi-packet sends", "relaxed ordering"}


def of_any_size(frames, seed):
    chance = random.Random(seed)
    return [each + chance.randbytes(chance.choice([0, 40, 170, 600, 1430])) for each in frames]


@WAYS
def test_frames_cross_whole_round_the_end_of_each_ring(bench, striding):
    bench.nic.behave(late_us=1000)
    with bench.ours(depth=64, tune="rate", striding=striding) as ours:
        for lap in range(150):
            incoming = of_any_size(bench.numbered(1 + lap % 60), lap)
            bench.put_on_wire(incoming)
            parts = 3, len(incoming)  # so that a session is left half read
            got = [
                *ours.receive(min(parts), PATIENCE),
                *ours.receive(parts[1] - min(parts), PATIENCE),
            ]
            assert [each.data for each in got] == incoming
            assert all(
                each.flags & (CHECKSUM_GOOD | HARDWARE_TIME) == CHECKSUM_GOOD for each in got
            )
            outgoing = of_any_size([bench.outgoing(n, 60) for n in range(1 + lap % 50)], lap)
            ours.send(outgoing, timeout=PATIENCE)
            assert bench.take_from_wire(len(outgoing)) == outgoing
        assert not ours.receive(1, 0.05)
        assert ours.do(inside.chunks_are_all_there) and ours.events() == {}
    seen = {name for name, count in bench.nic.counters().items() if count}
    assert seen >= {"sessions_round_the_end", "multi_packet_round_the_end", "sent_inline"}
    assert ("fillers" in seen) == striding and "errors" not in seen


@pytest.mark.parametrize(
    "keys",
    [{}, {"tune": "rate"}, {"tune": "rate", "striding": True}],
    ids=["plain", "chunks", "strides"],
)
def test_the_frames_that_wait_can_be_counted_from_the_pool_at_any_point(bench, keys):
    chance, sent, read = random.Random(1), 0, 0
    with bench.ours(depth=64, **keys) as ours:
        bench.nic.behave(late_us=1000)
        for lap in range(100):
            bench.put_on_wire(frames := of_any_size(bench.numbered(1 + lap % 20), lap))
            sent += len(frames)
            read += len(
                ours.receive(chance.randint(max(0, sent - read - 10), sent - read), PATIENCE)
            )
            wait_until(lambda r=read, s=sent: ours.do(inside.abandoned, r) == s - r, PATIENCE)
    assert (bench.nic.counters()["fillers"] > 0) == ("striding" in keys)


def test_a_fillers_index_is_not_relied_on(bench):
    bench.nic.scramble_fillers()
    frames = 300 * [bench.datagram(bytes(1400))]
    with bench.ours(tune="rate", striding=True) as ours:
        bench.put_on_wire(frames)
        assert [each.data for each in ours.receive(300, PATIENCE)] == frames
    assert bench.nic.counters()["fillers"]


@WAYS
def test_a_reader_that_falls_behind_never_overruns_its_completion_queue(bench, striding):
    frames = bench.numbered(3000)
    with bench.ours(depth=64, tune="rate", striding=striding) as ours:
        bench.put_on_wire(frames)
        for first in range(0, len(frames), 5):
            assert [each.data for each in ours.receive(5, PATIENCE)] == frames[first : first + 5]
        ours.check()


@WAYS
def test_a_bad_frame_among_good_ones_costs_only_itself(bench, striding):
    frames = bench.numbered(40)
    frames[30] = frames[30][:50] + b"!" + frames[30][51:]
    with bench.ours(tune="rate", striding=striding) as ours:
        bench.nic.behave(late_us=5000)
        bench.nic.fail_request(direction="receives", syndrome=0x10, within=20)
        bench.put_on_wire(frames)
        got = ours.receive(40, PATIENCE)
        assert ours.events() == {"bad_response": 1} and ours.do(inside.chunks_are_all_there)
    assert sum(each.flags == FRAME_ERROR for each in got) == 1
    assert all(each.data in (frame, b"") for each, frame in zip(got, frames, strict=True))
    assert [n for n, each in enumerate(got) if each.data and not each.flags & CHECKSUM_GOOD] == [30]


def test_frames_with_other_offloads_get_a_request_of_their_own(bench):
    frame = bench.outgoing(0)[:12] + bench.datagram()[12:]
    blank = frame[:24] + bytes(2) + frame[26:40] + bytes(2) + frame[42:]
    with bench.ours(tune="rate") as ours:
        ours.post(3 * [blank], [0, SEND_CHECKSUM, 0])
        assert bench.take_from_wire(3) == [blank, frame, blank]


def test_a_lone_request_goes_by_blueflame_and_a_batch_does_not(each_bench):
    bench = each_bench
    frames = [bench.outgoing(number, 60 + 3 * number) for number in range(120)]
    for environment, fewest, most in ({"MLX5_SHUT_UP_BF": "1"}, 0, 0), ({}, 110, 120):
        with bench.ours(depth=64, environment=environment) as ours:
            for batch in *([frame] for frame in frames), frames[:9]:
                ours.send(batch, timeout=PATIENCE)
                assert bench.take_from_wire(len(batch)) == batch
            assert ("BlueFlame" in ours.do(inside.offloads)) == bool(most)
        assert fewest <= bench.nic.counters()["blueflame"] <= most


def test_lent_payloads_cross_whole(each_bench):
    frames = [each_bench.outgoing(number, 600 + number) for number in range(150)]
    with each_bench.ours(depth=64) as ours:
        ours.send([each_bench.outgoing(0)], timeout=PATIENCE)  # so that one straddles the end
        for headers in 42, 66:
            ours.lend(frames, headers, PATIENCE)
        assert each_bench.take_from_wire(301)[1:] == 2 * frames


@pytest.mark.parametrize(
    ("profile", "keys", "lacks"),
    [
        ("newer", {"striding": True}, ()),
        ("newer", {}, ["striding queues"]),
        ("older", {"striding": True}, ["multi-packet sends"]),
    ],
    ids=["strides", "chunks", "older"],
)
def test_status_shows_what_is_in_use(profile, keys, lacks):
    with mlx5_rig(profile=profile, tune="rate", **keys) as rig, running(rig) as daemon:
        (interface,), text = daemon.status()["interfaces"], daemon.command("status").stdout
    assert set(interface["offloads"]) - {
        "send checksums",
        "sends from send rings",
    } == FOR_RATE - set(lacks)
    assert "compressed completions" in text
    assert ("has no multi-packet sends" in text) == (profile == "older")


@WAYS
def test_a_million_echoes_cross_every_wrap(striding):
    chance = random.Random(1)
    with mlx5_rig(tune="rate", striding=striding) as rig, running(rig) as daemon:
        rig.nic.behave(late_us=300)
        with echoing(daemon), rig.peer.socket() as client:
            client.connect((HOST[V4], PORT))
            for _ in range(size(70_000, 1_000_000) // 500):
                sent = [chance.randbytes(chance.choice([8, 64, 200, 700])) for _ in range(500)]
                for payload in sent:
                    client.send(payload)
                assert sorted(client.recv(999) for _ in sent) == sorted(sent)
        seen = rig.nic.counters()
    assert seen["sessions_round_the_end"] and seen["multi_packet_round_the_end"]


def control_block():
    lines = Path("/proc/self/maps").read_text().splitlines()
    (span,) = (line.split()[0] for line in lines if "memfd:" in line and "rw-s" in line)
    start, end = (int(each, 16) for each in span.split("-"))
    return np.frombuffer((ctypes.c_uint8 * (end - start)).from_address(start), np.uint8)


def queued(daemon, count):
    wait_until(lambda: daemon.books().accepted == count)


@pytest.fixture
def sending():
    with mlx5_rig() as rig, running(rig) as daemon, rig.peer.socket() as listener:
        listener.bind((PEER[V4], 7000))
        rig.host.run("ping", "-c1", PEER[V4])
        with daemon.attach() as channel:

            def is_fast():
                channel.sendto(b"", (PEER[V4], 7000))
                listener.recv(9)
                return daemon.books().tx_packets["fast"]

            wait_until(is_fast)
        yield rig, daemon, listener, daemon.settled_books().accepted


@pytest.mark.parametrize("length", [10, 1000], ids=["copied", "lent"])
def test_what_the_card_had_yet_to_send_when_its_worker_died_is_counted(sending, length):
    rig, daemon, listener, before = sending
    with daemon.attach() as channel:
        channel.send_batch(5 * [bytes(length)], (PEER[V4], 7000))
        assert [listener.recv(2000) for _ in range(5)] == 5 * [bytes(length)]
        assert daemon.settled_books().sent == before + 5
        rig.nic.behave(frozen=True)
        channel.send_batch(20 * [bytes(length)], (PEER[V4], 7000))
        queued(daemon, before + 25)
        os.kill(worker := daemon.worker_pid(), signal.SIGKILL)
        wait_until(lambda: daemon.worker_pid() not in (worker, None))
        books = daemon.settled_books()
        assert (books.sent, books.tx_dropped) == (before + 5, {"restart": 20})
        rig.nic.behave()
        channel.sendto(b"next", (PEER[V4], 7000))
        assert listener.recv(2000) == b"next"


SCRIBBLER = f"""
from tests.mlx5.test_line_rate import control_block
channel = tiled.attach("test")
for _ in range(20):
    channel.sendto(1000 * b"a", ("{PEER[V4]}", 7000))
input(); control_block()[256:] = ord("x"); print("scribbled"); input()
"""


@pytest.mark.parametrize("dies", [False, True])
def test_a_consumer_that_scribbles_or_dies_spoils_only_its_own_payloads(sending, dies):
    """That they are spoilt also shows that they were not copied."""
    rig, daemon, listener, before = sending
    wait_until(lambda: rig.nic.counters()["regions"] == 1)
    rig.nic.behave(frozen=True)
    with program(daemon, SCRIBBLER) as scribbler, daemon.attach() as other:
        queued(daemon, before + 20)
        scribbler.tell()
        scribbler.line()
        if dies:
            scribbler.send_signal(signal.SIGKILL)
            wait_until(lambda: len(daemon.consumers()) == 1)
        other.sendto(1000 * b"b", (PEER[V4], 7000))
        assert rig.nic.counters()["regions"] == 3
        rig.nic.behave()
        got = [listener.recvfrom(2000) for _ in range(21)]
        assert got == [(1000 * each, (HOST[V4], PORT)) for each in [*20 * [b"x"], b"b"]]
        wait_until(lambda: rig.nic.counters()["regions"] == 3 - dies)
    assert not rig.nic.counters()["errors"] and not daemon.status()["interfaces"][0]["restarts"]


def test_a_send_ring_is_given_back_only_once_the_card_has_read_it(sending):
    rig, daemon, listener, _ = sending
    payloads = [number.to_bytes(4) * 350 for number in range(3000)]
    rig.nic.behave(frozen=True)
    with daemon.attach() as channel:
        with pytest.raises(TimeoutError):
            for count, payload in enumerate(payloads):  # noqa: B007
                channel.sendto(payload, (PEER[V4], 7000), timeout=0.3)
        assert count <= SEND_RING_SIZE // 1400
        rig.nic.behave(late_us=500)
        for payload in payloads[count:]:
            channel.sendto(payload, (PEER[V4], 7000))
        assert [listener.recv(2000) for _ in payloads] == payloads


def test_a_send_ring_that_cannot_be_pinned_is_copied_from_and_counted(sending):
    rig, daemon, listener, _ = sending
    rig.nic.refuse(command="reg_mr", error=12)
    with daemon.attach() as channel:
        channel.sendto(1000 * b"a", (PEER[V4], 7000))
        assert listener.recv(2000) == 1000 * b"a"
    assert daemon.status()["tiles"][0]["events"]["send_ring_not_pinned"] == 1
    assert "large payloads will be copied" in daemon.log
