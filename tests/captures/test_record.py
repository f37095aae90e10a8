"""tiled record and tiled replay."""

import math
import os
import random
import re
import signal
import socket
import subprocess
import time
from contextlib import closing, contextmanager
from socket import AF_INET, AF_INET6

import numpy as np
import pytest

import tiled
from tests.captures.files import by_tiled, by_tshark, channel_of, datagrams, tshark
from tests.client.talk import Talk, numbered, started
from tests.support.daemon import PORT, TILED, running
from tests.support.freezing import freeze
from tests.support.needs import need_tool
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER, veth_rig
from tests.support.waiting import wait_until
from tiled.captures.files import CaptureFiles, Rotation
from tiled.captures.recorder import Recorder


@contextmanager
def recording(daemon, *arguments, before=()):
    command = *before, *TILED, "record", *map(str, arguments)
    with started(daemon, *command, stderr=subprocess.PIPE) as process:
        assert any(line.startswith("recording") for line in iter(process.stderr.readline, ""))
        yield process


def stop(process):
    """Returns how many it recorded, and lost."""
    process.send_signal(signal.SIGINT)
    process.send_signal(signal.SIGCONT)
    process.finish()
    return tuple(map(int, re.findall(r"\d+", process.stderr.read())))


def payloads_in(*paths):
    return [row[3] for path in paths for row in by_tshark(path)]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_recording_is_replayed_by_tiled_and_delivered_by_tcpreplay(provider, tmp_path):
    file, group = tmp_path / "day.pcapng", "239.129.2.3"
    payloads = [random.Random(size).randbytes(size) for size in (0, 1, 2, 3, 333, 1024, 1401)]
    places = [(AF_INET, HOST[AF_INET]), (AF_INET6, HOST[AF_INET6]), (AF_INET, group)]
    with (
        rig_for(provider) as rig,
        running(rig, groups=[group], unicast=True, interface=rig.interface) as daemon,
    ):
        rig.peer.ip(f"route add 224.0.0.0/4 dev {rig.wire}")
        with recording(daemon, "test", "-w", file, "-n", 21) as process:
            for count, (family, address) in enumerate(places, 1):
                with rig.peer.socket(family) as client:
                    for payload in payloads:
                        client.sendto(payload, (address, PORT))
                wait_until(lambda count=count: daemon.books().published == 7 * count)
            process.finish()
        assert payloads_in(file) == payloads * 3 and by_tiled(file) == by_tshark(file)
        with rig.peer.socket() as listener:
            listener.bind(("", 7000))
            listener.settimeout(10)
            rig.host.run("ping", "-c1", PEER[AF_INET])
            daemon.command("replay", file, "test", f"{PEER[AF_INET]}:7000", "--speed", "max")
            assert sorted(listener.recv(2000) for _ in range(21)) == sorted(payloads * 3)
    macs = {row[0] for row in tshark(file, "eth.dst")}
    assert "01:00:5e:01:02:03" in macs and len(macs) == 2
    with veth_rig("socket") as rig, rig.host.socket(AF_INET6) as listener:
        if provider != "socket":
            rig.host.ip(f"link set eth0 address {min(macs - {'01:00:5e:01:02:03'})}")
        listener.bind(("::", PORT))
        membership = socket.inet_aton(group) + socket.inet_aton(HOST[AF_INET])
        listener.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
        rig.peer.run(need_tool("tcpreplay"), "--topspeed", "-i", rig.wire, file)
        assert [listener.recv(2000) for _ in range(21)] == payloads * 3


def test_a_stalled_consumer_costs_a_recording_of_channels_and_shards_nothing(host, tmp_path):
    sharded = {"shards": 3, "shard_by": {"offset": 0, "bytes": 1}, "depth": 256}
    channels = [{"name": "a", "ports": [PORT], **sharded}, {"name": "b", "ports": [9001]}]
    file = tmp_path / "f"
    with (
        running(host, channels) as daemon,
        Talk(daemon) as talk,
        daemon.attach("a", shard=0) as stalled,
        recording(daemon, "a", "b", "-w", file) as process,
    ):
        for first in range(0, 2000, 200):
            talk.send(*numbered(100, first))
            talk.send(*numbered(100, first + 100), to=("127.0.0.1", 9001))
            wait_until(lambda first=first: len(by_tiled(file)) == first + 200)
        assert stop(process) == (2000, 0) and stalled.lost
    found = payloads_in(file)  # those of one turn of a tile have one time, and go by shard
    assert sorted(found, key=lambda each: each[0] % 3) == sorted(
        numbered(2000), key=lambda each: each[0] % 3
    )
    assert [row[0] for row in tshark(file, "frame.interface_name")] == (
        ["a"] * 100 + ["b"] * 100
    ) * 10


def test_what_a_recording_loses_is_in_the_file(host, tmp_path):
    with (
        running(host, depth=64) as daemon,
        Talk(daemon) as talk,
        recording(daemon, "test", "-w", tmp_path / "f") as process,
    ):
        freeze(process.pid)
        talk.send(*numbered(100))
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: len(by_tiled(tmp_path / "f")) == 64)
        wait_until(lambda: daemon.consumers()[0]["lag"] == 0)
        talk.send(b"after")
        assert stop(process) == (65, 36)
    assert tshark(tmp_path / "f", "frame.drop_count") == [[""]] * 64 + [["36"]]
    with tiled.open_pcap(tmp_path / "f") as channel:
        assert np.flatnonzero(channel.recv_batch().flags & tiled.AFTER_LOSS).tolist() == [64]
        assert channel.lost == 36


def test_rotation_by_time_and_on_sighup_into_compressed_files(host, tmp_path):
    def files():
        return sorted(tmp_path.glob("day_*.pcapng.zst"))

    options = "-w", tmp_path / "day.pcapng.zst", "--rotate", "0.2 s", "--rotate", "1 GiB"
    with (
        running(host) as daemon,
        Talk(daemon) as talk,
        recording(daemon, "test", *options) as process,
    ):
        talk.send(*numbered(100, size=1000))
        wait_until(lambda: len(files()) > 1)
        count = len(files())
        process.send_signal(signal.SIGHUP)
        wait_until(lambda: len(files()) > count)
        talk.send(*numbered(100, 100, size=1000))
        assert stop(process) == (200, 0)
    assert sum(file.stat().st_size for file in files()) < 20_000
    assert payloads_in(*files()) == numbered(200, size=1000)
    assert [row[3] for row in by_tiled(tmp_path / "day_*")] == numbered(200, size=1000)


def test_sighup_opens_a_single_file_anew_and_overwrites_nothing(host, tmp_path):
    file = tmp_path / "f.pcapng"
    with (
        running(host) as daemon,
        Talk(daemon) as talk,
        recording(daemon, "test", "-w", file) as process,
    ):
        talk.send(b"a")
        file.rename(tmp_path / "moved")
        process.send_signal(signal.SIGHUP)
        wait_until(file.exists)
        talk.send(b"b")
        process.send_signal(signal.SIGHUP)
        wait_until((tmp_path / "f_00001.pcapng").exists)
        talk.send(b"c")
        assert stop(process) == (3, 0)
    assert payloads_in(tmp_path / "moved", file, tmp_path / "f_00001.pcapng") == [b"a", b"b", b"c"]


def test_large_writes_go_past_the_page_cache_and_the_file_is_the_same(tmp_path):
    payloads = [random.Random(number).randbytes(1001) for number in range(6000)]
    with channel_of(tmp_path / "in", payloads) as channel:
        with closing(CaptureFiles(str(tmp_path / "f"), Rotation(size=4 << 20))) as files:
            Recorder([channel], files, len(payloads)).run(math.inf)
    first, second = sorted(tmp_path.glob("f_*"))
    if subprocess.check_output(["stat", "-fc%T", first], text=True).strip() in ("ext2/ext3", "xfs"):
        assert int(subprocess.check_output([need_tool("fincore"), "-bno", "RES", first])) < 2 << 20
    assert payloads_in(first, second) == payloads


def test_a_file_that_stalls_costs_no_packet(host, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    with (
        open(os.open(tmp_path / "pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe,
        running(host, depth=256) as daemon,
        Talk(daemon) as talk,
        recording(daemon, "test", "-w", tmp_path / "pipe") as process,
    ):
        for first in range(0, 2000, 100):  # far more than the pipe and the ring hold
            talk.send(*numbered(100, first, 1400))
            wait_until(lambda: not daemon.status()["channels"][0]["consumers"][0]["lag"])
        process.send_signal(signal.SIGINT)
        os.set_blocking(pipe.fileno(), True)
        with tiled.open_pcap(pipe) as channel:
            assert [row[3] for row in datagrams(channel)] == numbered(2000, size=1400)


def test_a_recording_follows_the_shards_of_a_reload_and_counts_what_it_missed(host, tmp_path):
    def reload(shards):
        daemon.config["channel"][0].update(shards=shards)
        daemon.write_config()
        daemon.command("reload")

    def is_following(shards):
        return sum(each["role"] == "consumer" for each in daemon.consumers()) == shards

    with (
        running(host, shards=2, shard_by={"offset": 0, "bytes": 1}) as daemon,
        Talk(daemon) as talk,
        recording(daemon, "test", "-w", tmp_path / "f") as process,
    ):
        freeze(process.pid)
        reload(4)
        talk.send(*numbered(100))
        process.send_signal(signal.SIGCONT)
        wait_until(lambda: is_following(4))
        talk.send(*numbered(100, 100))
        wait_until(lambda: len(by_tiled(tmp_path / "f")) == 150)
        reload(3)
        talk.send(*numbered(50, 200))
        wait_until(lambda: len(by_tiled(tmp_path / "f")) == 200)
        assert stop(process) == (200, 50)
    with tiled.open_pcap(tmp_path / "f") as channel:
        assert len(datagrams(channel)) == 200 and channel.lost == 50


def test_a_recording_leaves_the_ring_with_no_copy_to_a_later_consumer(host, tmp_path):
    with running(host) as daemon, recording(daemon, "test", "-w", tmp_path / "f"), daemon.attach():
        assert [each["zero_copy"] for each in daemon.consumers()] == [False, True]


def test_rotation_keeps_the_last_files_and_leaves_earlier_recordings(host, tmp_path):
    (tmp_path / "day_00007.pcapng").write_text("earlier")
    options = "-w", tmp_path / "day.pcapng", "--rotate", "100 KiB", "--keep", 3
    with (
        running(host) as daemon,
        Talk(daemon) as talk,
        recording(daemon, "test", *options) as process,
    ):
        talk.send(*numbered(1000, size=1100))
        assert stop(process) == (1000, 0)
    earlier, *files = sorted(tmp_path.iterdir())
    assert earlier.read_text() == "earlier" and len(files) == 3
    assert all(100_000 < file.stat().st_size <= 102_400 for file in files[:2])
    found = payloads_in(*files)
    assert found == numbered(1000, size=1100)[-len(found) :]


def test_a_full_disk_ends_a_recording_with_a_file_that_opens(host, tmp_path):
    (tmp_path / "disk").mkdir()
    script = 'mount -t tmpfs -o size=256k none disk; "$@"; echo $?; cp disk/f .'
    before = "env", "-C", tmp_path, "unshare", "--mount", "sh", "-c", script, "sh"
    with (
        running(host) as daemon,
        Talk(daemon) as talk,
        recording(daemon, "test", "-w", "disk/f", before=before) as process,
    ):
        for first in range(0, 400, 20):
            talk.send(*numbered(20, first, 1400))
            time.sleep(0.02)
        assert process.finish() == "1"
        said = process.stderr.read()
    found = payloads_in(tmp_path / "f")
    assert found and found == numbered(len(found), size=1400)
    assert "No space left" in said and f"{len(found)} packets recorded" in said


def test_replay_keeps_the_pace_and_the_destinations(tmp_path):
    channel_of(tmp_path / "f", [(0, b"a"), (600_000, b"b"), (5, b"c")]).close()
    with veth_rig("socket") as rig, running(rig.peer) as daemon, rig.host.socket() as listener:
        listener.bind((HOST[AF_INET], PORT))
        with started(
            daemon,
            *TILED,
            "replay",
            tmp_path / "f",
            "test",
            "--original-destinations",
            "--speed",
            "2",
            "--loop",
            "2",
        ) as process:
            listener.setsockopt(socket.SOL_SOCKET, 35, 1)  # SO_TIMESTAMPNS
            process.finish()
        found = [listener.recvmsg(9, 64) for _ in range(6)]
    assert b"".join(each[0] for each in found) == b"abcabc"
    first, second = (memoryview(each[1][0][2]).cast("q") for each in found[3:5])
    assert second[0] - first[0] + (second[1] - first[1]) / 1e9 > 0.2


def test_replay_takes_several_files_and_loops_until_it_is_stopped(host, tmp_path):
    channel_of(tmp_path / "a", [b"a", (20_000, b"b")]).close()
    channel_of(tmp_path / "b", [(40_000, b"c")]).close()
    command = "replay", tmp_path / "a", tmp_path / "b", "test", "127.0.0.1:7000", "--loop", "0"
    with running(host) as daemon, host.socket() as listener:
        listener.bind(("127.0.0.1", 7000))
        listener.settimeout(60)
        with started(daemon, *TILED, *command, stderr=subprocess.PIPE) as process:
            assert b"".join(listener.recv(9) for _ in range(12)) == b"abc" * 4
            process.send_signal(signal.SIGINT)
            assert process.wait(20) == 130 and "packets sent" in process.stderr.read()


@pytest.mark.parametrize(
    ("arguments", "status", "text"),
    [
        ("record test -w f --keep 2", 2, "--rotate"),
        ("record test -w f --rotate soon", 2, "not a size"),
        ("record test -w - --rotate 1MiB", 2, "cannot be rotated"),
        ("record test tset -w f", 1, "no channel"),
        ("replay f test", 2, "--original-destinations"),
        ("replay f test 127.0.0.1:7 --original-destinations", 2, "not both"),
        ("replay f test 127.0.0.1:7 --speed 0", 2, "--speed"),
        ("replay - test 127.0.0.1:7 --loop 0", 2, "only once"),
        ("replay /etc/passwd test 127.0.0.1:7", 1, "is no capture"),
        ("replay f test 127.0.0.1:7", 1, "max_datagram"),
    ],
)
def test_mistakes(host, tmp_path, arguments, status, text):
    channel_of(tmp_path / "f", [bytes(2000)]).close()
    before = (tmp_path / "f").read_bytes()
    with running(host) as daemon:
        done = daemon.command(*arguments.split(), check=False, cwd=tmp_path)
    assert done.returncode == status and text in done.stderr
    assert (tmp_path / "f").read_bytes() == before
