"""What a handler decides, on every path, beside `open_pcap` and the model."""

import random
import socket
import struct
import subprocess
import time
from collections import Counter
from contextlib import ExitStack

import pytest

import tiled
from tests.captures.files import channel_of, tshark
from tests.handlers import edge, installed
from tests.support.daemon import PORT, TILED, running
from tests.support.needs import size
from tests.support.providers import FAST, PROVIDERS, VARIANTS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.traffic import LOOPBACK
from tests.support.waiting import wait_until

WANTED = range(0, 256, 3)
V4, V6 = socket.AF_INET, socket.AF_INET6


def name_of_edge():
    return f"{installed(edge.__file__)}:edge"


def verdicts_of(daemon):
    return +Counter(daemon.status()["channels"][0]["handler"]["verdicts"])


def packets_for(seed, count):
    """Now and then one that is empty, or that comes in fragments."""
    chance = random.Random(seed)
    lengths = (chance.choice([0, 1, 2, 5, 6, 40, 64, 65, 700, 1100, 3000]) for _ in range(count))
    return [
        (bytes([chance.randrange(edge.KINDS)]) + chance.randbytes(length))[:length]
        for length in lengths
    ]


def by_open_pcap(path, packets):
    sent, verdicts, passed = [], [], []
    with channel_of(path, packets, handler=edge.edge, sent=sent, verdicts=verdicts) as channel:
        channel.table.wanted[WANTED] = True
        with pytest.raises(EOFError):
            while True:
                passed += channel.recv_batch().payloads()
        assert channel.state.seen.tolist() == [len(packets)]
        assert channel.stats()["datagrams"] == len(packets)
        assert channel.stats()["drop"] == [verdict for verdict, _ in verdicts].count("drop")
    goes_on = {"pass": iter(passed), **dict.fromkeys(("reply", "forward"), iter(sent))}
    found = []
    for verdict, shard in verdicts:
        data = next(goes_on[verdict]) if verdict in goes_on else None
        if verdict in ("reply", "forward"):
            data, to = data
            assert (to == edge.ELSEWHERE) == (verdict == "forward")
        found.append((verdict, data, shard))
    return found


def test_open_pcap_agrees_with_the_model(tmp_path):
    packets = packets_for(1, 3000)
    found = by_open_pcap(tmp_path / "f", packets)
    assert [each[:2] for each in found] == [edge.model(each, WANTED) for each in packets]
    assert {each[0] for each in found} == {"pass", "drop", "reply", "forward", "error"}
    for packet, (verdict, _, shard) in zip(packets, found, strict=True):
        assert shard == (packet[1] % 64 if verdict == "pass" and packet[0] == edge.SHARD else None)


def receive_all(daemon, channels, count):
    passed = []

    def have_come():
        for shard, channel in enumerate(channels):
            passed.extend((data, shard) for data in channel.recv_batch(timeout=0).payloads())
        return len(passed) >= count

    wait_until(have_come, what=daemon.books)
    return passed


@pytest.mark.parametrize("provider", VARIANTS)
def test_a_tile_gives_the_verdicts_and_bytes_of_open_pcap(provider, tmp_path):
    keys = {"handler": name_of_edge(), "shards": 4, "shard_by": "port", "max_datagram": 4000}
    others = [{"name": "test", "ports": PORT, **keys}, {"name": "other", "ports": PORT + 1}]
    with rig_for(provider) as rig, running(rig, others) as daemon, rig.peer.socket() as elsewhere:
        channels = [daemon.attach(shard=shard) for shard in range(4)]
        channels[0].table.wanted[WANTED] = True
        elsewhere.bind(edge.ELSEWHERE)
        elsewhere.settimeout(20)
        total, local = Counter(), daemon.bind(max_datagram=4000)
        ways = [
            (rig.peer.socket(), HOST[V4]),
            (rig.peer.socket(V6), HOST[V6]),
            (rig.host.socket(), LOOPBACK),
            (local, LOOPBACK),
        ]
        for seed, (sender, address) in enumerate(ways):
            sender.settimeout(20)
            packets = packets_for(seed, size(300, 20_000))
            expected = by_open_pcap(tmp_path / f"{seed}", packets)
            total += Counter(each[0] for each in expected)
            for at in range(0, len(packets), 20):
                for number, data in enumerate(packets[at : at + 20]):
                    sender.sendto(data, (address, PORT))
                    if number % 7 == seed:  # so that the batch is a mixed one
                        sender.sendto(data, (address, PORT + 1))
                part = expected[at : at + 20]
                for verdict, reader in ("reply", sender), ("forward", elsewhere):
                    wanted = [data for each, data, _ in part if each == verdict]
                    answers = [reader.recvfrom(8192) for _ in wanted]
                    assert sorted(data for data, _ in answers) == sorted(wanted)
                    assert {origin[1] for _, origin in answers} <= {PORT}
                wanted = [(data, (shard or 0) % 4) for each, data, shard in part if each == "pass"]
                assert sorted(receive_all(daemon, channels, len(wanted))) == sorted(wanted)
        wait_until(lambda: verdicts_of(daemon) == total, what=lambda: verdicts_of(daemon))
        assert channels[1].state.seen.sum() == total.total()
        books = daemon.settled_books()
        assert books.handled == total["drop"] + total["reply"] + total["forward"]
        assert books.rx_dropped["handler_error"] == total["error"]
        assert books.rx_packets[rig.path] > 400 and books.rx_packets["local"] > 200
        assert books.tx_packets[rig.path] > 50
        for each in (*channels, *(sender for sender, _ in ways)):
            each.close()


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_packet_knows_its_ends_and_its_time_and_a_table_may_name_a_destination(provider):
    with (
        rig_for(provider) as rig,
        running(rig, handler=name_of_edge()) as daemon,
        daemon.attach() as channel,
        rig.peer.socket(V6) as peer,
        rig.peer.socket() as other,
    ):
        peer.settimeout(20)
        before = time.time_ns()
        peer.sendto(bytes([edge.WHO]), (HOST[V6], PORT))
        high, low, port, stamp = struct.unpack("=qqHq", peer.recv(100))
        assert tiled.Endpoint(high, low, port, 0).address == (PEER[V6], PORT)
        assert before - 10**9 < stamp < time.time_ns() + 10**9

        other.sendto(bytes([edge.TO_TABLE]), (HOST[V4], PORT))  # the table names nobody yet
        wait_until(lambda: verdicts_of(daemon)["error"] == 1)
        channel.table["to"] = tiled.endpoint((PEER[V6], peer.getsockname()[1]))
        other.sendto(bytes([edge.TO_TABLE, 5]), (HOST[V4], PORT))
        assert peer.recvfrom(100) == (bytes([edge.TO_TABLE, 5]), (HOST[V6], PORT, 0, 0))


@pytest.mark.parametrize("provider", PROVIDERS)
def test_growing_a_packet_shows_no_byte_of_an_earlier_one(provider):
    channels = [
        {"name": "test", "ports": PORT, "handler": name_of_edge()},
        {"name": "secret", "ports": PORT + 1, "depth": 64},
    ]
    with rig_for(provider) as rig, running(rig, channels) as daemon, rig.peer.socket() as peer:
        peer.settimeout(20)
        for sent in range(100, 3100, 100):  # through every chunk that the card has
            for _ in range(100):
                peer.sendto(b"\xee" * 1000, (HOST[V4], PORT + 1))
            wait_until(lambda n=sent: daemon.books().received >= n)
        for request in [bytes([edge.GROW]) + b"\xee" * 900, bytes([edge.GROW])] * 50:
            peer.sendto(request, (HOST[V4], PORT))
            assert peer.recv(2000) == request + bytes(298) + b"\xab\xcd"


@pytest.mark.parametrize("provider", FAST)
def test_it_sees_nothing_that_sources_denies_and_its_answers_are_captured(provider, tmp_path):
    keys = {"handler": name_of_edge(), "sources": [PEER[V4]]}
    with rig_for(provider) as rig, running(rig, **keys) as daemon, rig.peer.socket() as peer:
        command = "capture", "test", "-w", tmp_path / "f", "--count", "3"
        with (
            daemon.host.popen(
                *TILED, *command, env=daemon.environment, stderr=subprocess.PIPE
            ) as capture,
            ExitStack() as stack,
        ):
            stack.callback(capture.kill)
            while b"capturing" not in (line := capture.stderr.readline()):
                assert line
            with rig.peer.socket(V6) as stranger:
                stranger.sendto(bytes([edge.ECHO]), (HOST[V6], PORT))
            wait_until(lambda: daemon.books().rx_dropped["source_denied"])
            for kind in edge.ECHO, edge.STAMP, edge.GROW_AND_PASS:
                peer.sendto(bytes([kind]) + bytes(9), (HOST[V4], PORT))
            assert capture.wait(20) == 0
        assert verdicts_of(daemon) == {"reply": 1, "pass": 2}
        options = "-o", "udp.check_checksum:TRUE", "-o", "ip.check_checksum:TRUE"
        fields = "udp.length", "udp.checksum.status", "ip.checksum.status"
        good, absent = "1", "3"
        assert sorted(map(tuple, tshark(tmp_path / "f", *fields, options=options))) == [
            ("18", good, good),
            ("18", absent, good),
            ("318", absent, good),
        ]


def test_answers_are_paced_and_those_that_find_no_room_are_counted(host):
    with running(host, handler=name_of_edge(), send_rate=1) as daemon, host.socket() as peer:
        for sent in range(50, 1050, 50):
            for _ in range(50):
                peer.sendto(bytes([edge.ECHO]) + bytes(999), (LOOPBACK, PORT))
            wait_until(lambda n=sent: verdicts_of(daemon).total() == n)
        books, verdicts = daemon.books(), verdicts_of(daemon)
        assert books.sent < 200 and verdicts["backlog"] == books.rx_dropped["handler_backlog"] > 300
