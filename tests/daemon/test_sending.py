"""What becomes of the datagrams that consumers hand over."""

import random
import time
from contextlib import ExitStack
from socket import AF_INET, AF_INET6

import numpy as np
import pytest

import tiled
from tests.daemon.test_echo import NOISE, warm_up
from tests.support.daemon import PORT, running
from tests.support.freezing import frozen
from tests.support.programs import echoing, program
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.traffic import LOOPBACK, numbered
from tests.support.waiting import wait_until

THEIR_PORT = 7000


def listener(host, family=AF_INET):
    made = host.socket(family)
    made.bind(("", THEIR_PORT))
    return made


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("family", [AF_INET, AF_INET6])
def test_a_batch_of_mixed_sizes_arrives_as_it_was_given(provider, family):
    lengths = [100] * 70 + [50, 100, 0, 0, 1400, 1400, 3000, 3000, 3000, 1, 1400] * 5
    datagrams = [NOISE[at : at + length] for at, length in enumerate(lengths)]
    with rig_for(provider) as rig, running(rig, max_datagram=4000, depth=64) as daemon:
        rig.host.run("ping", "-c1", PEER[family])
        with daemon.attach() as channel, listener(rig.peer, family) as peer:
            channel.send_batch(datagrams, (PEER[family], THEIR_PORT))
            assert sorted(peer.recv(5000) for _ in datagrams) == sorted(datagrams)
        assert daemon.settled_books().sent == len(datagrams)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_runs_of_several_flows_arrive_whole_and_in_order_for_laps_of_the_send_ring(provider):
    choose = random.Random(8)
    with ExitStack() as stack:
        rig = stack.enter_context(rig_for(provider, tx_depth=64))
        daemon = stack.enter_context(running(rig, depth=64))
        channel = stack.enter_context(daemon.attach())
        flows = []
        for family in AF_INET, AF_INET, AF_INET6:
            peer = stack.enter_context(rig.peer.socket(family))
            peer.bind((PEER[family], 0))
            flows.append((peer, peer.getsockname()[:2]))

            def is_fast(peer=peer):
                before = daemon.settled_books().tx_packets.get(rig.path, 0)
                channel.sendto(b"", peer.getsockname()[:2])
                peer.recv(1)
                return daemon.settled_books().tx_packets.get(rig.path, 0) > before

            wait_until(is_fast)
        before, total = daemon.settled_books().tx_packets[rig.path], 0
        for _ in range(40):
            runs = []
            for peer, to in choose.choices(flows, k=4):
                longest = choose.choice([20, 130, 1452])
                lengths = choose.choices(range(longest + 1), k=choose.randint(1, 100))
                runs.append((peer, to, [choose.randbytes(length) for length in lengths]))
            with frozen(daemon.worker_pid()):  # so that the runs meet
                total += sum(channel.send_batch(run, to, timeout=0) for _, to, run in runs)
            for peer, _, run in runs:
                assert [peer.recv(2000) for _ in run] == run
        assert daemon.settled_books().tx_packets[rig.path] - before == total


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_reply_leaves_from_the_address_and_port_that_were_asked(provider):
    with rig_for(provider) as rig:
        rig.host.ip(f"address add 192.0.2.9/24 dev {rig.interface}")
        with (
            running(rig, ports=[PORT, PORT + 1]) as daemon,
            echoing(daemon),
            rig.peer.socket() as client,
        ):
            warm_up(rig, daemon, client, AF_INET)
            for asked in [("192.0.2.9", PORT + 1), (HOST[AF_INET], PORT + 1), ("192.0.2.9", PORT)]:
                client.sendto(b"who", asked)
                assert client.recvfrom(10) == (b"who", asked)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_no_route_is_a_drop_that_the_sender_can_see(provider):
    with rig_for(provider) as rig, running(rig) as daemon, daemon.attach() as channel:
        with listener(rig.peer) as peer:
            channel.send_batch([b"lost"] * 3, ("203.0.113.1", THEIR_PORT))
            channel.sendto(b"found", (PEER[AF_INET], THEIR_PORT))
            assert peer.recv(10) == b"found"
        assert channel.send_drops == {"no_route": 3} == daemon.settled_books().tx_dropped


def test_a_local_socket_hears_us_from_our_own_port(host):
    with running(host) as daemon, daemon.attach() as channel, listener(host) as local:
        channel.sendto(b"hello", (LOOPBACK, THEIR_PORT), source=("127.0.0.7", PORT))
        assert local.recvfrom(10) == (b"hello", ("127.0.0.7", PORT))


@pytest.mark.parametrize(("rate", "seconds"), [(2000, 0.5), ("1.2 Mbit/s", 1000 * 150 * 8 / 1.2e6)])
def test_send_rate_spreads_a_batch_over_time(host, rate, seconds):
    with (
        running(host, send_rate=rate) as daemon,
        daemon.attach() as channel,
        listener(host) as local,
    ):
        began = time.monotonic()
        channel.send_batch(np.zeros((1000, 150 - 42), np.uint8), (LOOPBACK, THEIR_PORT))
        for number in range(1000):
            local.recv(200)
            assert time.monotonic() - began > number / 1000 * seconds - 0.005


def test_a_paced_channel_does_not_hold_back_another(host):
    source = """
        channel = tiled.attach("test")
        print(channel.send_batch([b"slow"] * 900, ("127.0.0.1", 7000)))
        input()
    """
    with running(host, send_rate=1) as daemon, daemon.bind() as free, listener(host) as local:
        with program(daemon, source) as paced:
            assert paced.line() == "900"
            assert local.recv(10) == b"slow"
            free.sendto(b"quick", (LOOPBACK, THEIR_PORT))
            wait_until(lambda: local.recv(10) == b"quick")
        wait_until(lambda: not daemon.consumers())
        books = daemon.settled_books()
    assert books.sent + books.tx_dropped["consumer_gone"] == books.accepted == 901


def test_what_a_killed_consumer_had_handed_over_is_sent(host):
    source = """
        import os
        channel = tiled.attach("test")
        channel.send_batch([b"last words"] * 500, ("127.0.0.1", 7000))
        os.kill(os.getpid(), 9)
    """
    with running(host, send_rate=5000) as daemon, listener(host) as local, program(daemon, source):
        assert [local.recv(20) for _ in range(500)] == [b"last words"] * 500


def test_a_full_send_ring_makes_the_sender_wait_and_loses_nothing(host):
    with running(host) as daemon, daemon.attach() as channel, listener(host) as local:
        with frozen(daemon.worker_pid()):
            with pytest.raises(tiled.Timeout) as full:
                datagrams = [numbered(number) * 100 for number in range(1000)]
                channel.send_batch(datagrams, (LOOPBACK, THEIR_PORT), timeout=0.05)
        channel.send_batch(datagrams[full.value.sent :], (LOOPBACK, THEIR_PORT))
        assert [local.recv(1000) for _ in datagrams] == datagrams


@pytest.mark.parametrize("provider", ["socket", "xdp"])
def test_an_answer_leaves_by_the_interface_where_the_peer_was_heard(provider):
    with rig_for(provider) as rig:
        rig.host.ip(f"link add eth1 type veth peer name wire1 netns {rig.peer.path}")
        rig.host.ip("link set eth1 up", "address add 198.51.100.1/24 dev eth1")
        rig.peer.ip("link set wire1 up", "address add 198.51.100.2/24 dev wire1")
        interfaces = [{"name": name, **rig.settings} for name in ("eth0", "eth1")]
        with running(rig, interfaces=interfaces, depth=64) as daemon, daemon.attach() as channel:
            for tile, address in (1, "198.51.100.1"), (0, HOST[AF_INET]):
                with rig.peer.socket() as client:

                    def round_trip(tile=tile, address=address, client=client):
                        client.sendto(b"ping", (address, PORT))
                        channel.sendto(b"pong", tuple(channel.recvfrom(timeout=10)[1]))
                        assert client.recvfrom(10) == (b"pong", (address, PORT))
                        return daemon.status()["tiles"][tile]["tx_packets"][rig.path]

                    wait_until(round_trip)
            assert all(tile["received"] for tile in daemon.status()["tiles"])
