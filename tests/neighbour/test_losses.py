"""Sent equals delivered plus counted, and a consumer can tell where the holes are."""

import os
import random
import signal
import threading
import time
from socket import AF_INET

import numpy as np
import pytest

import tiled
from tests.routing.mirrored import show
from tests.support.daemon import PORT, running
from tests.support.freezing import freeze
from tests.support.needs import size
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, veth_rig
from tests.support.traffic import LOOPBACK, numbered, send_numbers
from tests.support.waiting import wait_until
from tiled.abi.mmsg import SOL_UDP, UDP_SEGMENT

TO = HOST[AF_INET], PORT


def take(channel):
    """The numbers that wait, and those of them that are flagged."""
    batch = channel.recv_batch(1 << 20, timeout=0)
    numbers = batch.records("<i8")
    return numbers.tolist(), numbers[batch.flags & tiled.AFTER_LOSS != 0].tolist()


def counted(daemon):
    books = daemon.books()
    return books.upstream_dropped.total() + books.rx_dropped.total()


@pytest.mark.parametrize("provider", ["xdp", "xdp-generic", "socket"])
def test_under_overload_hangs_and_kills_every_datagram_is_delivered_or_counted(provider):
    chance, stop, sent, delivered = random.Random(1), threading.Event(), 0, []

    def flood():
        nonlocal sent
        with rig.peer.socket() as sender:
            while not stop.is_set() and sent < 5_000_000:
                train = np.zeros((32, 128), "<i8")  # so that a socket's buffer fills soon
                train[:, 0] = range(sent, sent + 32)
                if provider == "socket":
                    sender.setsockopt(SOL_UDP, UDP_SEGMENT, 1024)
                for message in [train] if provider == "socket" else train:
                    sender.sendto(message.tobytes(), TO)
                sent += 32

    with rig_for(provider, gro=False, rx_depth=256) as rig, running(rig, depth=4096) as daemon:
        with daemon.attach() as channel:
            send_numbers(daemon, rig.peer, [2**62], HOST[AF_INET])
            take(channel)
            (sender := threading.Thread(target=flood)).start()
            try:
                for step in range(size(6, 60)):
                    worker = daemon.worker_pid()
                    for _ in range(chance.randint(2, 10)):
                        time.sleep(0.01)
                        delivered += take(channel)[0]
                    os.kill(worker, signal.SIGSTOP if step == 1 else signal.SIGKILL)
                    wait_until(lambda old=worker: daemon.worker_pid() not in (None, old))
                    wait_until(lambda: daemon.status()["interfaces"][0]["mode"] != "down")
            finally:
                stop.set()
                sender.join()
            # What a veth drops on its way to a program is counted by its other end.
            (link,) = show(rig.peer, "-stats", "link", "show", rig.wire)
            on_the_wire = sent - link["stats64"]["tx"]["dropped"]

            def missing():
                delivered.extend(take(channel)[0])
                return on_the_wire - len(delivered) - counted(daemon)

            wait_until(lambda: missing() == 0, what=lambda: (missing(), daemon.books()))
            assert len(set(delivered)) == len(delivered) and counted(daemon)
            assert len(delivered) + channel.lost + channel.upstream_lost == on_the_wire


def test_what_waited_for_a_killed_xdp_worker_is_counted_and_the_next_packet_flagged():
    with veth_rig("xdp") as rig, running(rig) as daemon, daemon.attach() as channel:
        send_numbers(daemon, rig.peer, [0], HOST[AF_INET])
        freeze(worker := daemon.worker_pid())
        with rig.peer.socket() as sender:
            for number in range(1, 3001):
                sender.sendto(numbered(number), TO)
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: channel.upstream_lost == 3000, what=daemon.books)
        assert daemon.settled_books().upstream_dropped == {"restart": 3000}
        send_numbers(daemon, rig.peer, [3001, 3002], HOST[AF_INET])
        assert take(channel) == ([0, 3001, 3002], [3001])
        with daemon.attach() as newcomer:
            daemon.status()
            assert newcomer.upstream_lost == 0


@pytest.mark.parametrize("gro", [True, False])
def test_a_full_socket_is_its_channels_loss_and_is_exact_without_gro(host, gro):
    interfaces, trains = [{"name": "lo", "provider": "socket", "gro": gro}], 800
    channels = [
        {"name": name, "ports": PORT + n, "depth": 65536, "max_datagram": 1000}
        for n, name in enumerate("ab")
    ]
    with running(host, channels, interfaces=interfaces) as daemon, host.socket() as sender:
        with daemon.attach("a") as channel, daemon.attach("b") as other:
            send_numbers(daemon, host, [0])
            freeze(worker := daemon.worker_pid())
            sender.setsockopt(SOL_UDP, UDP_SEGMENT, 1000)
            for _ in range(trains):
                sender.sendto(bytes(64_000), (LOOPBACK, PORT))
            os.kill(worker, signal.SIGCONT)
            wait_until(lambda: channel.upstream_lost)
            sender.sendto(numbered(1), (LOOPBACK, PORT))
            numbers, flagged = [], []
            while 1 not in numbers:
                some, marked = take(channel)
                numbers, flagged = numbers + some, flagged + marked
            said = daemon.command("status").stdout
            assert flagged == [1] and other.upstream_lost == 0
            assert (len(numbers) - 2 + channel.upstream_lost == 64 * trains) == (not gro)
            assert ("socket_full (a lower bound)" in said) == gro


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_first_packet_after_a_full_ring_is_flagged_for_that_consumer_alone(provider):
    with rig_for(provider) as rig, running(rig, depth=64) as daemon:
        send_numbers(daemon, rig.peer, [0], HOST[AF_INET])  # those that wait for ARP are overtaken
        with daemon.attach() as slow, daemon.attach() as quick:
            for start in 0, 60, 120:
                send_numbers(daemon, rig.peer, range(start, start + 60), HOST[AF_INET])
                assert take(quick) == (list(range(start, start + 60)), [])
                take(quick)
            assert take(slow) == (list(range(64)), [])
            take(slow)
            os.kill(worker := daemon.worker_pid(), signal.SIGKILL)  # the flag outlives it
            wait_until(lambda: daemon.worker_pid() not in (None, worker) and daemon.settled_books())
            send_numbers(daemon, rig.peer, [200, 201], HOST[AF_INET])
            assert (take(slow), take(quick)) == (([200, 201], [200]), ([200, 201], []))


def test_a_name_that_was_away_too_long_and_an_observer_see_the_flag(host):
    with running(host, depth=64) as daemon, daemon.attach(observe=True) as observer:
        daemon.attach(name="away").close()
        send_numbers(daemon, host, range(200))
        with daemon.attach(name="away") as channel:
            for reader in channel, observer:
                numbers, flagged = take(reader)
                assert flagged == numbers[:1] == [reader.lost]


def test_a_datagram_that_is_too_large_is_logged_once_with_the_cure(host):
    with running(host, max_datagram=100) as daemon, host.socket() as sender:
        said = (
            "channel 'test' dropped a datagram of 101 bytes, above its max_datagram of 100. Raise"
        )
        for count in 1, 2:
            sender.sendto(bytes(101), (LOOPBACK, PORT))
            wait_until(lambda count=count: daemon.books().rx_dropped["too_large"] == count)
            wait_until(lambda: said in daemon.log)
        assert (daemon.settled_books().rx_dropped, daemon.log.count(said)) == ({"too_large": 2}, 1)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_sender_to_dead_neighbours_leaves_room_for_the_channels_others(provider):
    with rig_for(provider) as rig, running(rig) as daemon, rig.peer.socket() as server:
        server.bind(("", 7000))
        # The kernel then holds their datagrams for longer than the test waits.
        rig.host.sysctl(f"net/ipv4/neigh/{rig.interface}/retrans_time_ms", 60_000)
        stubborn = daemon.attach(send_only=True)
        with daemon.attach() as other:
            dead = [(f"192.0.2.{10 + number % 200}", 7000) for number in range(20_000)]
            with pytest.raises(TimeoutError):
                stubborn.send_batch(np.zeros((len(dead), 1400), np.uint8), dead, timeout=1)
            for number in range(20):
                other.sendto(numbered(number), ("192.0.2.255", 7000))  # by the kernel path
                assert server.recv(100) == numbered(number)
            rig.host.ip(f"link set {rig.interface} down")
        stubborn.close()
