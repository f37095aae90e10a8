"""The whole daemon on AF_XDP, against an ordinary socket with its default offloads."""

import json
import os
import signal
import subprocess
from contextlib import ExitStack, suppress
from pathlib import Path
from socket import AF_INET, AF_INET6

import pytest
from scapy.layers.inet import IP, UDP, IPOption_NOP
from scapy.layers.l2 import Ether

from tests.daemon.test_echo import NOISE, exchange, payloads
from tests.daemon.test_supervision import on_start
from tests.support.daemon import PORT, TILED, prepared, running
from tests.support.freezing import frozen
from tests.support.needs import need_tool, size
from tests.support.programs import echoing
from tests.support.rig import HOST, PEER, veth_rig
from tests.support.waiting import wait_until
from tests.xdp.opened import details, fixed_verdict, tap
from tiled.providers.xdp.program import XDP_PASS
from tiled.shm.mapping import mib

MODES = ("copy", "generic")
PACKET_AUXDATA, TP_STATUS_CSUMNOTREADY = (263, 8), 8


def echo(peer, payload):
    peer.sendto(payload, (HOST[peer.family], PORT))
    data, source = peer.recvfrom(65535)
    assert (data, source[:2]) == (payload, (HOST[peer.family], PORT))


def wait_for_the_fast_path(rig, daemon, family=AF_INET):
    """Until an echo goes both ways by it: the first ones wait for neighbours."""

    def is_fast():
        before = daemon.books()
        with rig.peer.socket(family) as peer, suppress(OSError):
            peer.settimeout(0.5)
            echo(peer, b"probe")
            after = daemon.settled_books()
            gains = after.rx_packets - before.rx_packets, after.tx_packets - before.tx_packets
            return all(gain["fast"] for gain in gains)

    wait_until(is_fast, what=lambda: daemon.log)


def refusal(daemon, *prefix):
    command = *prefix, *TILED, "run", "-c", daemon.file
    done = daemon.host.run(*command, timeout=240, env=daemon.environment, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done.stderr
    return done.stderr


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize(("queues", "tiles"), [(1, 1), (4, 1), (4, 2)])
def test_echo(mode, queues, tiles):
    with ExitStack() as stack:
        rig = stack.enter_context(veth_rig("xdp", queues=queues, tiles=tiles, xdp_mode=mode))
        daemon = stack.enter_context(running(rig))
        stack.enter_context(echoing(daemon))
        assert [tile["mode"] for tile in daemon.status()["tiles"]] == [mode] * tiles
        for family, longest in (AF_INET, 1472), (AF_INET6, 1452):
            wait_for_the_fast_path(rig, daemon, family)
            before, lengths = daemon.settled_books(), [*range(0, longest, size(23, 1)), longest]
            for length in lengths:
                with rig.peer.socket(family) as peer:  # a new port, and so any queue
                    echo(peer, bytes(at * 7 % 251 for at in range(length)))
            after = daemon.settled_books()
            assert after.rx_packets - before.rx_packets == {"fast": len(lengths)}
            assert after.tx_packets - before.tx_packets == {"fast": len(lengths)}
        status = daemon.status()["tiles"]
        assert all(tile["sent"] for tile in status)
        assert all(tile["unfinished_checksums"] == tile["rx_packets"]["fast"] for tile in status)
        # In generic mode a veth may put everything on its first queue.
        assert mode == "generic" or all(tile["received"] for tile in status)


@pytest.mark.parametrize("mode", MODES)
def test_jumbo_frames_and_fragmented_datagrams_come_back_whole(mode):
    with (
        veth_rig("xdp", mtu=9000, xdp_mode=mode) as rig,
        running(rig, max_datagram=20000, depth=64) as daemon,
        echoing(daemon),
    ):
        for family in AF_INET, AF_INET6:
            wait_for_the_fast_path(rig, daemon, family)
            with rig.peer.socket(family) as peer:
                for length in (1473, *range(1720, 1760), *range(3770, 3810), 8952, 8972, 20000):
                    echo(peer, bytes(at * 7 % 251 for at in range(length)))
        books = daemon.settled_books()
        assert not (books.rx_dropped + books.tx_dropped + books.upstream_dropped)


def test_jumbo_frames_leave_in_aligned_pieces_where_the_card_finishes_no_checksums():
    as_other_drivers = """
        from tiled.providers.xdp.drivers import DRIVERS
        DRIVERS["veth"] = DRIVERS["veth"]._replace(sums_copied_frames=False)
    """
    with veth_rig("xdp", mtu=9000) as rig, prepared(rig, depth=64) as daemon:
        on_start(daemon, as_other_drivers)
        with echoing(daemon.start()), rig.peer.socket() as peer:
            assert daemon.status()["interfaces"][0]["offloads"] == ["multi-buffer"]
            wait_for_the_fast_path(rig, daemon)
            before = daemon.settled_books().tx_packets["fast"]
            for length in 4054, 4055, 4340, 8150, 8151, 8972:
                echo(peer, bytes(at * 7 % 251 for at in range(length)))
            assert daemon.settled_books().tx_packets["fast"] == before + 6


@pytest.mark.parametrize("mode", MODES)
def test_8_kib_datagrams_take_the_fast_path_both_ways(mode):
    with veth_rig("xdp", mtu=9000, xdp_mode=mode) as rig, running(rig, depth=256) as daemon:
        rig.peer.run("ethtool", "-K", "wire0", "tx", "off", "rx", "off")  # real checksums, and
        rig.host.run("ethtool", "-K", "eth0", "tx", "off")  # the kernel checks ours
        with echoing(daemon), rig.peer.socket() as peer:
            wait_for_the_fast_path(rig, daemon)
            before = daemon.settled_books()
            exchange(peer, (HOST[AF_INET], PORT), (NOISE[n : n + 8192] for n in range(5000)), 64)
        after, (tile,) = daemon.settled_books(), daemon.status()["tiles"]
        assert after.rx_packets - before.rx_packets == {"fast": 5000}
        assert (after.tx_packets - before.tx_packets)["fast"] > 0.99 * 5000
        assert tile["unfinished_checksums"] < 6  # one sum in 65,536 looks so by chance


@pytest.mark.parametrize("family", [AF_INET, AF_INET6])
def test_the_checksums_that_are_left_to_the_card_come_out_right(family):
    """With its offload off, the kernel finishes them as a card would, and the peer checks them."""
    with veth_rig("xdp") as rig, running(rig) as daemon, echoing(daemon):
        assert daemon.status()["interfaces"][0]["offloads"] == ["send checksums"]
        wait_for_the_fast_path(rig, daemon, family)
        with tap(rig.peer, "wire0") as wire, rig.peer.socket(family) as peer:
            wire.setsockopt(*PACKET_AUXDATA, 1)
            echo(peer, b"offloaded")
            frames = iter(lambda: wire.recvmsg(2000, 99), None)
            (about,) = next(about for frame, about, *_ in frames if b"offloaded" in frame)
            assert int.from_bytes(about[2][:4], "little") & TP_STATUS_CSUMNOTREADY
            rig.host.run("ethtool", "-K", "eth0", "tx", "off")
            rig.peer.run("ethtool", "-K", "wire0", "rx", "off")
            exchange(peer, (HOST[family], PORT), payloads(3000, 1452), 32)
        assert daemon.settled_books().tx_packets["fast"] > 3000


def test_frames_of_queues_with_their_own_buffers_are_copied_into_rings_that_swap():
    with veth_rig("xdp", queues=16) as rig, running(rig, depth=64) as daemon, echoing(daemon):
        wait_for_the_fast_path(rig, daemon)
        assert daemon.consumers()[0]["zero_copy"]
        for _ in range(100):
            with rig.peer.socket() as peer:
                exchange(peer, (HOST[AF_INET], PORT), payloads(100, 1472), 16)
        assert daemon.settled_books().rx_packets["fast"] > 10_000


def test_a_joined_frame_never_overruns_the_chunk_of_a_ring_that_swaps():
    def frame(payload, options=0, padding=0):
        head = Ether(dst=details(rig.host, "eth0")["address"])
        ip = IP(src=PEER[AF_INET], dst=HOST[AF_INET], options=[IPOption_NOP()] * options)
        return bytes(head / ip / UDP(sport=1, dport=PORT) / payload) + bytes(padding)

    largest = NOISE[: 4096 - 64]
    with veth_rig("xdp", mtu=9000) as rig, running(rig, max_datagram=len(largest)) as daemon:
        with daemon.attach() as channel, tap(rig.peer, "wire0") as wire:
            assert daemon.consumers()[0]["zero_copy"]
            for each in frame(largest, 40), frame(largest), frame(b"padded", padding=8900):
                wire.send(each)
            assert [channel.recvfrom(timeout=20)[0] for _ in range(2)] == [largest, b"padded"]
        books = daemon.settled_books()
        assert (books.rx_packets, books.rx_dropped) == ({"fast": 3}, {"too_large": 1})


def test_a_slower_way_is_named_with_its_cure_in_check_doctor_status_and_the_log():
    said, cure = "eth0 has 8 receive queues, and frames from all but the first 4", "ethtool -L eth0"
    with veth_rig("xdp", queues=8) as rig, prepared(rig) as daemon:
        outputs = [daemon.command(name, "-c", daemon.file).stdout for name in ("check", "doctor")]
        report = json.loads(daemon.command("check", "-c", daemon.file, "--json").stdout)
        daemon.start()
        for output in *outputs, daemon.command("status").stdout, daemon.log:
            assert said in " ".join(output.split())
            assert cure in output
        assert daemon.status()["interfaces"][0]["advice"] == report["advice"]
        os.kill(worker := daemon.worker_pid(), signal.SIGKILL)
        wait_until(lambda: "packets flow again" in daemon.log and daemon.worker_pid() != worker)
        assert daemon.log.count(said) == 1
    assert f"for the queues: about {mib(report['memory']['kernel'])}" in outputs[0]


@pytest.mark.parametrize("family", [AF_INET, AF_INET6])
def test_the_self_test_passes_on_a_sound_driver_and_leaves_nothing(family):
    with veth_rig("xdp", mtu=9000) as rig:
        said = rig.host.run(*TILED, "selftest", "eth0", "--peer", PEER[family]).stdout
        assert "xdp" not in details(rig.host, "eth0")
    lines = [" ".join(line.split()) for line in said.splitlines()]
    assert {"driver veth", "mode copy", "No check failed."} < set(lines)
    assert said.count(" ok ") == 5
    assert said.count("took the fast path, and reached the peer") == 2


def test_the_self_test_fails_if_full_size_frames_stop_while_it_is_attached():
    with veth_rig("xdp") as rig:
        command = *TILED, "selftest", "eth0", "--peer", PEER[AF_INET], "--json"
        with rig.host.popen(*command, stdout=subprocess.PIPE) as test:
            wait_until(lambda: Path(f"/proc/{test.pid}/task/{test.pid}/children").read_text())
            rig.peer.ip("link set wire0 mtu 1200")
            report = json.load(test.stdout)
    results = {each["check"]: (each["result"], each["detail"]) for each in report["checks"]}
    assert (test.returncode, report["passed"], results["before"][0]) == (1, False, "ok")
    assert results["attached"] == (
        "FAILED",
        "of 5 pings each, 5 small and 0 full-size were answered",
    )


def test_the_self_test_names_a_peer_that_will_not_do():
    with veth_rig("xdp") as rig:
        rig.peer.ip("link set wire0 mtu 1200")
        for words, status, said in (
            (["--peer", PEER[AF_INET]], 1, "even without tiled, of 5 pings each, 5 small and 0"),
            (["--peer", "far away"], 2, "the peer 'far away' is not an IP address"),
            ([], 1, "`tiled selftest INTERFACE --peer ADDRESS`"),
        ):
            done = rig.host.run(*TILED, "selftest", "eth0", *words, check=False)
            assert (done.returncode, said in done.stderr) == (status, True), done.stderr


def test_every_start_after_a_kill_comes_up():
    with veth_rig("xdp", queues=4, tiles=2) as rig, prepared(rig, depth=256) as daemon:
        for number in range(size(8, 50)):
            daemon.start()
            with daemon.attach() as channel, rig.peer.socket() as peer:
                peer.sendto(b"%d" % number, (HOST[AF_INET], PORT))
                assert channel.recvfrom(timeout=20)[0] == b"%d" % number
            assert daemon.books().rx_packets.keys() == {"fast"}
            daemon.stop(signal.SIGKILL)
        wait_until(lambda: "xdp" not in details(rig.host, "eth0"), what="the program to go")


def test_another_program_is_named_and_left_and_auto_takes_sockets():
    with veth_rig("xdp") as rig, fixed_verdict(rig, XDP_PASS) as identifier:
        with prepared(rig) as daemon:
            assert f"XDP program 'firewall' (id {identifier})" in refusal(daemon)
            # As under systemd, where the kernel never tells it the name.
            unprivileged = need_tool("setpriv"), "--bounding-set=-sys_admin"
            assert f"bpftool prog show id {identifier}" in refusal(daemon, *unprivileged)
        with running(rig, interfaces=[{"name": "eth0"}]) as daemon:
            assert daemon.status()["tiles"][0]["provider"] == "socket"
            assert "'firewall'" in daemon.log
        assert details(rig.host, "eth0")["xdp"]["prog"]["id"] == identifier


@pytest.mark.parametrize(
    ("settings", "prefix", "cure"),
    [
        ({}, "setpriv --bounding-set=-bpf,-sys_admin", "has taken away CAP_BPF"),
        ({}, "prlimit --memlock=1048576 setpriv --bounding-set=-ipc_lock", "ulimit -l unlimited"),
        ({"cpus": [1000]}, "", "AllowedCPUs"),
        ({"tiles": 2}, "", "`ethtool -L eth0 rx 2 tx 2`"),
    ],
)
def test_what_the_host_lacks_gets_its_cure(settings, prefix, cure):
    with veth_rig("xdp", queues=2, **settings) as rig, prepared(rig) as daemon:
        rig.peer.run("ethtool", "-L", "wire0", "tx", "1")
        rig.host.run("ethtool", "-L", "eth0", "rx", "1")
        assert cure in refusal(daemon, *prefix.split())


def test_an_interface_is_served_again_whatever_happens_to_it():
    with veth_rig("xdp", queues=2) as rig, running(rig) as daemon, echoing(daemon):
        rig.host.sysctl("net/ipv6/conf/eth0/keep_addr_on_down", 1)
        wait_for_the_fast_path(rig, daemon)
        worker = daemon.worker_pid()
        for host, name in (rig.host, "eth0"), (rig.peer, "wire0"):
            host.ip(f"link set {name} down", f"link set {name} up")
            wait_for_the_fast_path(rig, daemon)
        assert daemon.worker_pid() == worker

        rig.host.ip("link set eth0 mtu 9000")
        wait_until(lambda: daemon.worker_pid() not in (None, worker), what="a new worker")
        wait_for_the_fast_path(rig, daemon)

        rig.host.ip("link del eth0")
        wait_until(lambda: daemon.status()["tiles"][0]["mode"] == "kernel-only", what="a fallback")
        counts = "numrxqueues 4 numtxqueues 4"  # more than it had
        rig.host.ip(f"link add eth0 {counts} type veth peer wire0 {counts} netns {rig.peer.path}")
        rig.bring_up()
        for family in (AF_INET, AF_INET6) * 4:
            wait_for_the_fast_path(rig, daemon, family)


def test_frames_that_find_a_stopped_tile_are_in_the_metrics():
    with (
        veth_rig("xdp", rx_depth=64) as rig,
        running(rig, metrics=True) as daemon,
        rig.peer.socket() as peer,
    ):
        peer.sendto(b"first", (HOST[AF_INET], PORT))
        wait_until(lambda: daemon.settled_books().received == 1)
        with frozen(daemon.worker_pid()):
            for _ in range(100):
                peer.sendto(b"more", (HOST[AF_INET], PORT))
        line = 'tiled_upstream_dropped_packets_total{interface="eth0",reason="xdp_ring_full"} 36.0'
        wait_until(lambda: line in daemon.scrape()[1], what=lambda: daemon.scrape()[1])
        assert daemon.settled_books().received == 65
