"""tiled.h"""

import errno
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from ctypes import byref, c_size_t
from pathlib import Path
from socket import AF_INET, AF_INET6

import numpy as np
import pytest

import tiled
from tests.client import c_client
from tests.client.c_client import MORE, OBSERVER, SENDER, Channel, build
from tests.client.talk import Talk, numbered, started
from tests.daemon.test_echo import exchange, payloads, warm_up
from tests.support.daemon import PORT, TILED, running
from tests.support.programs import ROOT
from tests.support.providers import rig_for
from tests.support.rig import HOST
from tests.support.waiting import wait_until
from tiled.supervisor.resources.run_dir import clean

EXAMPLE = (ROOT / "examples/consumer.c").read_text()


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c_client.load(tmp_path_factory.mktemp("c"))


@contextmanager
def failing(code, text):
    with pytest.raises(OSError, match=text) as raised:
        yield
    assert raised.value.errno == code


def test_include_dir_has_a_header_for_c99_and_cpp11(tmp_path):
    printed = subprocess.check_output([*TILED, "include-dir"], text=True)
    assert Path(printed.strip()) == c_client.INCLUDE.resolve()
    build(tmp_path / "c", EXAMPLE, "-std=c99")
    build(tmp_path / "cpp", EXAMPLE, "-xc++", "-std=c++11", compiler="c++")


def test_the_example_echoes_on_two_tiles_and_across_a_restart_under_sanitizers(tmp_path):
    checks = "-fsanitize=address,undefined", "-fno-sanitize-recover=all"
    consumer = build(tmp_path / "consumer", EXAMPLE, "-O1", *checks)
    with (
        rig_for("xdp", tiles=2) as rig,
        running(rig) as daemon,
        started(daemon, consumer, "test") as process,
    ):
        assert process.line() == "echoing on port 9000"
        for family in AF_INET, AF_INET6:
            for _ in range(20):
                with rig.peer.socket(family) as client:
                    warm_up(rig, daemon, client, family)
                    exchange(client, (HOST[family], PORT), payloads(200, 1400), 32)
            assert all(tile["tx_packets"]["fast"] >= 200 for tile in daemon.status()["tiles"])
            if family == AF_INET:
                daemon.stop(signal.SIGKILL)
                daemon.start()
        process.send_signal(signal.SIGINT)
        answered, _, lost, _ = process.finish().split()
    assert int(answered) >= 8040 and lost == "0"


def test_both_clients_send_to_a_peer_through_the_same_tile(library):
    """Each peer is one test vector. With four tiles, a hash that differs gets one in four right."""
    peers = [(host, port) for host in ("127.0.0.9", "127.3.2.1", "::1") for port in range(1, 9)]
    with (
        rig_for("socket", tiles=4) as rig,
        running(rig) as daemon,
        Channel(library, daemon.run_dir, role=SENDER) as in_c,
        daemon.attach(send_only=True) as in_python,
    ):

        def tile_of(send, peer):
            def accepted():
                return np.array([tile["accepted"] for tile in daemon.status()["tiles"]])

            before = accepted()
            send(b"x", peer)
            wait_until(lambda: (accepted() - before).any())
            return int((accepted() - before).argmax())

        tiles = [tile_of(in_python.sendto, peer) for peer in peers]
        assert [tile_of(in_c.send, peer) for peer in peers] == tiles and len(set(tiles)) == 4


def test_packets_answers_and_time_outs(library, shared, talk):
    with Channel(library, shared.run_dir) as channel, shared.attach() as witness:
        assert (channel.port, channel.max_datagram) == (9000, witness.max_datagram)
        assert channel.packets(1, 0) == channel.packets(1, 5) == [] and not channel.call("wait", 0)
        talk.send(b"one", b"", b"three", to=("127.0.0.7", 9001))
        assert channel.call("wait", -1) == 1
        first, second = channel.packets(2)
        seen = witness.recv_batch()
        assert (bytes(first), bytes(second), first.flags) == (b"one", b"", tiled.KERNEL_PATH)
        assert (first.timestamp, first.frame_back + 3) == (seen.timestamps[0], len(seen.frame(0)))
        channel.reply(first, b"answer")
        assert talk.socket.recvfrom(100) == (b"answer", ("127.0.0.7", 9001))
        assert channel.payloads() == [b"three"]


def test_a_full_ring_is_counted_and_a_name_resumes_after_what_was_released(library, host):
    packets = numbered(100)
    with running(host, depth=64) as daemon, Talk(daemon) as talk:
        with Channel(library, daemon.run_dir, name=b"me") as channel:
            talk.send(*packets)
            assert channel.payloads(10) == packets[:10] and channel.call("lost") == 36
            assert daemon.consumers()[0]["lag"] == 64
            channel.release()
            assert daemon.consumers()[0]["lag"] == 54
            with failing(errno.EBUSY, "'me' is in use"):
                Channel(library, daemon.run_dir, name=b"me")
        with Channel(library, daemon.run_dir, name=b"me") as channel:
            assert channel.payloads() == packets[10:64]


def test_shards_and_a_long_run_dir(library, host, tmp_path):
    with (
        running(host, shards=2, shard_by={"offset": 0, "bytes": 1}) as daemon,
        Talk(daemon) as talk,
    ):
        (deep := tmp_path / ("long" * 30)).symlink_to(daemon.run_dir)
        with failing(errno.ENOENT, "has 2 shards"):
            Channel(library, deep)
        with Channel(library, deep, shard=1) as odd:
            talk.send(*numbered(10))
            assert odd.payloads() == numbered(10)[1::2]


def test_a_lapped_observer_gets_whole_packets_and_counts_the_rest(library, shared):
    rows = np.arange(50_000).repeat(64).reshape(-1, 64)
    with shared.bind(depth=64, max_datagram=512) as owner, ThreadPoolExecutor() as pool:
        name, to = owner.name, ("127.0.0.1", owner.ports[0])
        with Channel(library, shared.run_dir, name, role=OBSERVER) as observer:

            def send_and_read():
                for start in range(0, len(rows), 50):
                    owner.send_batch(rows[start : start + 50], to)
                    while len(owner.recv_batch(timeout=10)) and owner.recv_batch(timeout=0):
                        pass

            sending, seen = pool.submit(send_and_read), []
            wait_until(lambda: shared.status()["channels"][-1]["packets"] > 200)
            while len(seen) + observer.call("lost") < len(rows):
                assert not sending.done() or not sending.exception()
                seen += observer.payloads(8, 100)
            assert 0 < observer.call("lost") == len(rows) - len(seen)
    seen = np.frombuffer(b"".join(seen), np.int64).reshape(-1, 64)
    assert (seen == seen[:, :1]).all() and (np.diff(seen[:, 0]) > 0).all()


def test_a_sender_waits_for_room_and_close_sends_the_rest(library, shared, talk):
    packets = numbered(600, size=1400)
    with shared.bind(send_rate=2000) as paced:
        with Channel(library, shared.run_dir, paced.name, role=SENDER) as sender:
            sender.send(b"x", ("192.0.2.99", 9))
            sender.call("flush", -1)
            assert sender.call("send_drops") == 1
            left = list(packets)
            with failing(errno.ETIMEDOUT, "in time"):
                while True:
                    sender.send(left[0], talk.address, MORE, 0)
                    del left[0]
            for packet in left:
                sender.send(packet, talk.address, MORE)
        assert talk.receive(600) == packets


def test_each_mistake_has_its_errno_and_its_cause(library, shared, talk, tmp_path):
    with failing(errno.ECONNREFUSED, "no tiled daemon is running"):
        Channel(library, tmp_path, timeout_ms=10)
    with failing(errno.ENOENT, 'no channel .*t.*"é'):
        Channel(library, shared.run_dir, 't\n\\"é')
    with Channel(library, shared.run_dir, role=OBSERVER) as observer:
        with failing(errno.EACCES, "observer cannot send"):
            observer.send(b"x", talk.address)
    with Channel(library, shared.run_dir, role=SENDER) as sender:
        with failing(errno.EACCES, "sender cannot receive"):
            sender.packets()
        with failing(errno.EMSGSIZE, "70000 bytes"):
            sender.send(bytes(70_000), talk.address)
        for address in (
            ("example", 1),
            ("::1", 0),
            ("::1", 65536),
            ("fe80::1%none", 1),
            ("1" * 99, 1),
        ):
            with pytest.raises(ValueError):
                sender.send(b"x", address)
        sender.send(b"only this", talk.address)
    with failing(errno.EBADF, "closed"):
        sender.packets()
    assert talk.receive(1) == [b"only this"]


@pytest.mark.parametrize("keeps_memory", [True, False])
def test_an_outage(library, host, keeps_memory):
    descriptors = len(os.listdir("/proc/self/fd"))
    with running(host) as daemon, Talk(daemon) as talk:
        with Channel(library, daemon.run_dir, reconnect_ms=60_000) as channel:
            with Channel(library, daemon.run_dir, reconnect_ms=20) as hasty:
                talk.send(b"held", b"unread")
                (held,) = channel.packets(1)
                daemon.stop(signal.SIGKILL)
                assert hasty.payloads() == [b"held", b"unread"]
                with failing(errno.ECONNRESET, "not back within 20 ms"):
                    hasty.packets()
            if not keeps_memory:
                clean(daemon.run_dir)
            channel.reply(held, b"sent in the outage")
            daemon.start()
            channel.call("flush", 20_000)
            assert talk.receive(1) == [b"sent in the outage"] and bytes(held) == b"held"
            talk.send(b"afterwards")
            assert channel.payloads() == [b"unread"] * keeps_memory + [b"afterwards"]
            assert (channel.outages, channel.call("lost")) == (1, not keeps_memory)
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_a_channel_that_was_removed_is_closed(library, host):
    with running(host) as daemon, Channel(library, daemon.run_dir) as channel:
        daemon.stop(signal.SIGKILL)
        daemon.config["channel"][0].update(name="other")
        daemon.write_config()
        daemon.start()
        for _ in range(2):
            with failing(errno.EBADF, "removed"):
                channel.packets()


def test_neither_client_takes_a_layout_that_it_does_not_know(library, host):
    with running(host) as daemon:
        ring = next(path for path in daemon.segments() if "-ring-" in path.name)
        with open(ring, "r+b", buffering=0) as file:
            os.pwrite(file.fileno(), b"\x63", 8)
        with failing(errno.EPROTO, "has layout 99"):
            Channel(library, daemon.run_dir)
        with pytest.raises(tiled.VersionMismatch, match="has layout 99") as kept:
            daemon.attach()
        wait_until(lambda: not daemon.consumers(), what=kept)


def test_marks_pass_both_ways_and_a_loss_is_flagged(library, host):
    with running(host, depth=64) as daemon, daemon.attach() as other:
        Channel(library, daemon.run_dir, name=b"away").__exit__()
        other.send_batch(numbered(100), ("::1", PORT), tos=0x2B)
        wait_until(lambda: daemon.books().published == 100)
        with Channel(library, daemon.run_dir, name=b"away") as channel:
            packets = channel.packets()
            assert [each.flags & tiled.AFTER_LOSS for each in packets[:2]] == [tiled.AFTER_LOSS, 0]
            assert library.tiled_tos(byref(packets[0])) & 0xFF == 0x2B
            assert library.tiled_upstream_lost(byref(channel)) == 0
            address = library.tiled_source(byref(packets[0]))
            assert other.recv_batch() and not other.recv_batch(timeout=0)
            assert library.tiled_set_tos(byref(address), 0xB9) == 0
            channel.call("send", b"", c_size_t(0), byref(address), 0, -1)
            assert other.recv_batch(timeout=20).tos.tolist() == [0xB9]
