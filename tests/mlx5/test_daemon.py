"""The whole daemon on the virtual NIC: what the tests shared by all providers do not reach."""

import os
import random
import signal
import socket
import struct
import time
from collections import defaultdict
from contextlib import ExitStack, contextmanager

import pytest

from tests.mlx5.bench import PORT, V4, V6, open_bench
from tests.mlx5.recovery import FAULTS, Echo, counted, seconds_to_recover
from tests.support.daemon import running
from tests.support.freezing import freeze, frozen
from tests.support.needs import FULL, need_tool
from tests.support.netns import Namespace
from tests.support.rig import HOST, PEER
from tests.support.rig_mlx5 import PROFILES, mlx5_rig
from tests.support.waiting import wait_until
from tests.virtual_nic.launch import virtual_nic
from tiled.providers.mlx5.probe import link_named

USUAL = "receive protection", "send local_queue_operation_error", "work queue", "cable"
CASES = [
    (profile, fault, wait)
    for fault_number, fault in enumerate(FAULTS if FULL else USUAL)
    for number, profile in enumerate(PROFILES)
    for wait in [("sleep", "spin")[(number + fault_number // 2) % 2]]
    if FULL or number == fault_number % 2
]


@contextmanager
def echoing(rig, **options):
    with running(rig, **options) as daemon, daemon.attach() as channel, rig.peer.socket() as client:
        yield daemon, Echo(rig, channel, client)


@pytest.mark.parametrize(("profile", "fault", "wait"), CASES)
def test_after_a_fault_the_fast_path_returns_and_no_chunk_is_lost(profile, fault, wait):
    name = FAULTS[fault][0]
    with mlx5_rig(profile=profile, wait=wait) as rig, echoing(rig, metrics=True) as (daemon, echo):
        seconds_to_recover(daemon, echo, fault)
        assert name in daemon.log
        lines = daemon.scrape()[1].splitlines()
        assert any(f'event="{name}"' in line and float(line.split()[-1]) > 0 for line in lines)
        assert [each["state"] for each in daemon.consumers()] == ["attached"]
        assert rig.nic.counters()["contexts"] == 1


def test_the_kernel_path_serves_while_the_device_is_gone():
    with mlx5_rig() as rig, echoing(rig) as (daemon, echo):
        wait_until(echo.is_fast)
        rig.nic.remove()
        wait_until(lambda: daemon.status()["interfaces"][0]["mode"] == "kernel-only")
        wait_until(lambda: echo.paths() == (False, False))
        assert counted(daemon, "device_removed") == 1
        rig.nic.restore()
        wait_until(echo.is_fast)


def test_a_fault_is_noticed_under_a_flood_and_leaves_every_chunk_in_place():
    with open_bench("older", wait="spin", tiles=2) as bench, running(bench.rig) as daemon:
        frame, worker = bench.datagram(), daemon.worker_pid()
        flood = [frame[:34] + port.to_bytes(2) + frame[36:40] + bytes(34) for port in range(500)]
        bench.nic.fail_request(direction="receives", syndrome=4, within=3000)

        def is_replaced():
            bench.put_on_wire(flood)
            return daemon.worker_pid() not in (worker, None)

        wait_until(is_replaced)
        assert counted(daemon, "local_protection_error") >= 1


@pytest.mark.parametrize("profile", ["bare", "older"])
def test_jumbo_datagrams_echo_with_late_completions_with_or_without_offloads(profile):
    sizes, noise = [0, 1, 17, 178, 179, 1472, 8952], random.Random(1)
    with mlx5_rig(profile=profile, mtu=9000) as rig, echoing(rig) as (daemon, echo):
        rig.nic.behave(late_us=500, merge=True)
        for family in V4, V6:
            with rig.peer.socket(family) as client:

                def round_trip(payload, client=client, family=family):
                    before = daemon.books().tx_packets["fast"]
                    client.sendto(payload, (HOST[family], PORT))
                    echo.channel.sendto(*echo.channel.recvfrom(timeout=20))
                    assert client.recv(9999) == payload
                    return daemon.settled_books().tx_packets["fast"] > before

                wait_until(lambda: round_trip(b"until the neighbour is known"))
                assert all(round_trip(noise.randbytes(size)) for size in sizes)
        assert daemon.books().rx_packets["kernel"] == 0
        assert (rig.nic.counters()["checksums_filled"] > 0) == (profile != "bare")


@pytest.mark.parametrize("profile", PROFILES)
def test_sleeping_tiles_are_woken_by_the_card_and_share_a_thousand_flows_in_order(profile):
    with (
        open_bench(profile, tiles=2, wait="sleep") as bench,
        running(bench.rig, depth=4096) as daemon,
        daemon.attach() as channel,
    ):
        head, flows = bench.datagram(bytes(1))[:34], defaultdict(list)
        for turn in range(3):
            sleeps = [tile["sleeps"] for tile in daemon.status()["tiles"]]
            wait_until(lambda s=sleeps: all(map(_has_slept_since, daemon.status()["tiles"], s)))
            wake_ups = bench.nic.counters()["wake_ups"]
            ports = range(2000, 3000)
            bench.put_on_wire(head + struct.pack("!4HB", port, PORT, 9, 0, turn) for port in ports)
            for _ in ports:
                payload, (_, port) = channel.recvfrom(timeout=20)
                flows[port].append(payload[0])
            assert bench.nic.counters()["wake_ups"] > wake_ups
        assert list(flows.values()) == 1000 * [[0, 1, 2]]
        assert all(1200 < tile["rx_packets"]["fast"] < 1800 for tile in daemon.status()["tiles"])


def _has_slept_since(tile, sleeps):
    return tile["sleeps"] > sleeps


def test_a_fragmented_datagram_arrives_though_the_card_sees_its_first_ports():
    with mlx5_rig(profile="older") as rig, running(rig, max_datagram=4000) as daemon:
        with daemon.attach() as channel:
            for family in V4, V6:
                with rig.peer.socket(family) as client:
                    client.sendto(bytes(4000), (HOST[family], PORT))
                assert channel.recvfrom(timeout=20)[0] == bytes(4000)
        assert not daemon.settled_books().rx_dropped


@pytest.mark.parametrize(("tune", "victim"), [("latency", "worker"), ("rate", "supervisor")])
def test_what_a_queue_held_when_its_worker_died_is_counted(tune, victim):
    with open_bench("newer", tune=tune, striding=True) as bench, running(bench.rig) as daemon:
        with daemon.attach(name="steady") as channel:
            bench.put_on_wire(bench.numbered(30))
            wait_until(lambda: daemon.books().published == 30)
            freeze(worker := daemon.worker_pid())
            bench.put_on_wire(100 * [bench.datagram(bytes(1400))])
            bench.counted("received", 130)
            if victim == "worker":
                os.kill(worker, signal.SIGKILL)
            else:
                daemon.stop(signal.SIGKILL)
                daemon.start()
            wait_until(lambda: daemon.books().rx_dropped == {"restart": 100}, what=daemon.books)
            wait_until(
                lambda: channel.recv_batch(timeout=0) is None or channel.upstream_lost == 100
            )
            os.kill(worker := daemon.worker_pid(), signal.SIGKILL)  # they are counted only once
            wait_until(lambda: daemon.worker_pid() not in (worker, None))
            assert daemon.settled_books().received == 130


def test_frames_that_found_no_buffer_show_in_the_metrics():
    with open_bench("newer", rx_depth=64) as bench, running(bench.rig, metrics=True) as daemon:
        bench.nic.behave(patience_ms=0)
        with frozen(daemon.worker_pid()):
            bench.put_on_wire(bench.numbered(100))
            bench.counted("out_of_buffer", 36)
        line = 'tiled_upstream_dropped_packets_total{interface="mlx0",reason="card_no_buffer"} 36'
        wait_until(lambda: line in daemon.scrape()[1] and daemon.books().received == 64)


def test_our_own_multicast_comes_back_once():
    group = "239.1.1.1", PORT
    with open_bench("older") as bench, bench.rig.host.socket() as local:
        rig = bench.rig
        with (
            running(rig, groups=[group[0]], interface="mlx0") as daemon,
            daemon.attach() as channel,
        ):
            with rig.peer.socket() as far:
                for each, address in (local, HOST[V4]), (far, PEER[V4]):
                    each.setsockopt(
                        socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(address)
                    )
                channel.sendto(b"from a consumer", group)
                local.sendto(b"from a socket", group)
                heard = {channel.recvfrom(timeout=20)[0] for _ in range(2)}
                copies = 0
                while (
                    copies < 2
                ):  # the card has turned them round by the time they are on the cable
                    copies += b"from a " in bench.cable.recv(999)
                far.sendto(b"from afar", group)
                heard.add(channel.recvfrom(timeout=20)[0])
            assert heard == {b"from a consumer", b"from a socket", b"from afar"}
            assert daemon.settled_books().received == 3


@pytest.mark.parametrize("name", ["mlx5_0", "3b:00.0"])
def test_auto_picks_mlx5_for_a_card_named_in_any_way(name):
    with mlx5_rig() as rig, running(rig, interfaces=[{"name": name}]) as daemon:
        interface = daemon.status()["interfaces"][0]
        assert (interface["name"], interface["provider"]) == ("mlx0", "mlx5")


def test_raw_ethernet_bw_sends_through_one_card_to_a_consumer_behind_another():
    count, size = 5000, 200
    with mlx5_rig(profile="older") as rig, Namespace() as sender, ExitStack() as stack:
        with sender.entered():
            nic = stack.enter_context(virtual_nic("newer"))
            mac = link_named("mlx0").mac
        sender.ip("link set mlx0 up", f"link set wire0 netns {rig.peer.path} name wire1")
        rig.peer.ip(
            "link add switch type bridge",
            *(f"link set {port} master switch up" for port in ("wire0", "wire1")),
            "link set switch up",
        )
        wait_until(
            lambda: rig.peer.run(need_tool("bridge"), "link").stdout.count("forwarding") == 2
        )
        with rig.host.entered():
            ends = "-B", mac.hex(":"), "-E", link_named("mlx0").mac.hex(":")
        ends += "-j", "192.0.2.9", "-k", "7", "-J", HOST[V4], "-K", str(PORT)
        with running(rig, depth=8192) as daemon, daemon.attach() as channel:
            command = need_tool("raw_ethernet_bw"), "--client", "-d", "mlx5_0", "-F", *ends
            amount = "-s", str(size), "-n", str(count)
            sender.run(*command, *amount, env={**os.environ, **nic.environment})
            lengths, deadline = [], time.monotonic() + 20
            while len(lengths) < count and time.monotonic() < deadline:
                batch = channel.recv_batch(1024, timeout=1)
                lengths += batch.lengths.tolist()
                assert not batch or batch.source(0) == ("192.0.2.9", 7)
            assert lengths == count * [size - 46]  # its size counts the headers and the CRC
            assert daemon.settled_books().rx_packets == {"fast": count}
