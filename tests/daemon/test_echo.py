"""The main job, on every provider: an ordinary client is answered by another process."""

import random
import socket
from contextlib import ExitStack
from socket import AF_INET, AF_INET6

import pytest

from tests.support.daemon import PORT, running
from tests.support.freezing import frozen
from tests.support.needs import size
from tests.support.programs import echoing
from tests.support.providers import PROVIDERS, VARIANTS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.traffic import LOOPBACK
from tests.support.waiting import wait_until
from tiled.abi.mmsg import SOL_UDP, UDP_SEGMENT
from tiled.providers.xdp.device import KERNEL

NOISE = random.Random(1).randbytes(1 << 17)
# In generic mode veth puts every frame on its first queue, and keeps merged datagrams merged.
NATIVE = [name for name in VARIANTS if name != "xdp-generic"]
LARGEST = {AF_INET: 1472, AF_INET6: 1452}


def payloads(count, largest):
    """Every length in turn, and no two alike."""
    for number in range(count):
        start = number * 7919 % 65521
        yield NOISE[start : start + number * 31 % (largest + 1)]


def exchange(client, to, datagrams, window):
    """Keep `window` in flight, and want each back in order. Returns how many there were."""
    due, count = [], 0
    for count, datagram in enumerate(datagrams, 1):
        client.sendto(datagram, to)
        due.append(datagram)
        if len(due) == window or count == 1:  # the first alone: order holds only within a path
            for wanted in due[: len(due) // 2 + 1]:
                assert client.recv(65536) == wanted
            del due[: len(due) // 2 + 1]
    for wanted in due:
        assert client.recv(65536) == wanted
    return count


def warm_up(rig, daemon, client, family):
    """The very first datagram is answered, and soon after answers take the usual path."""

    def is_usual():
        before = daemon.books().tx_packets[rig.path]
        client.sendto(b"first", (HOST[family], PORT))
        assert client.recvfrom(100)[1][:2] == (HOST[family], PORT)
        return daemon.settled_books().tx_packets[rig.path] > before

    wait_until(is_usual)


@pytest.mark.parametrize("provider", VARIANTS)
def test_datagrams_of_every_length_come_back_byte_for_byte(provider):
    counts = {AF_INET: size(70_000, 1_000_000), AF_INET6: 5_000}  # beyond any 16-bit counter
    with rig_for(provider) as rig, running(rig) as daemon, echoing(daemon):
        for family, count in counts.items():
            with rig.peer.socket(family) as client:
                warm_up(rig, daemon, client, family)
                # On a crowded host, news of a neighbour may leave the mirror behind, and reorder.
                rig.host.ip(f"neigh change {PEER[family]} dev {rig.interface} nud permanent")
                warm_up(rig, daemon, client, family)
                exchange(client, (HOST[family], PORT), payloads(count, LARGEST[family]), 128)
        books = daemon.settled_books()
    assert books.received == books.sent >= sum(counts.values())
    assert books.rx_packets[rig.path] > 0.999 * books.received
    assert books.tx_packets[rig.path] > 0.999 * books.sent
    assert not books.rx_dropped and not books.tx_dropped and not books.upstream_dropped


@pytest.mark.parametrize("provider", PROVIDERS)
def test_ping_tcp_and_other_ports_keep_working(provider):
    with rig_for(provider) as rig, running(rig), ExitStack() as stack:
        for family, address in HOST.items():
            rig.peer.run("ping", "-c1", "-W10", address)
            listener = stack.enter_context(rig.host.socket(family, socket.SOCK_STREAM))
            listener.bind((address, PORT))
            listener.listen()
            caller = stack.enter_context(rig.peer.socket(family, socket.SOCK_STREAM))
            caller.connect((address, PORT))
            caller.sendall(b"by TCP")
            assert stack.enter_context(listener.accept()[0]).recv(100) == b"by TCP"

            neighbour = stack.enter_context(rig.host.socket(family))
            neighbour.bind((address, PORT + 1))
            stack.enter_context(rig.peer.socket(family)).sendto(b"next door", (address, PORT + 1))
            assert neighbour.recv(100) == b"next door"
            with pytest.raises(OSError, match="in use"):
                stack.enter_context(rig.host.socket(family)).bind((address, PORT))


@pytest.mark.parametrize("provider", NATIVE)
def test_flows_spread_over_two_tiles_and_each_stays_in_order(provider):
    with rig_for(provider, tiles=2) as rig, running(rig) as daemon, echoing(daemon):
        with rig.peer.socket() as client:
            warm_up(rig, daemon, client, AF_INET)
        for _ in range(40):
            with rig.peer.socket() as client:
                exchange(client, (HOST[AF_INET], PORT), payloads(50, 100), 32)
        tiles = daemon.status()["tiles"]
    assert all(tile["rx_packets"][rig.path] >= 50 <= tile["tx_packets"][rig.path] for tile in tiles)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_jumbo_frames(provider):
    with rig_for(provider, mtu=9000) as rig, running(rig, depth=256) as daemon, echoing(daemon):
        with rig.peer.socket() as client:
            for length in 0, 1472, 3000, 4000, 8000, 8972:
                exchange(client, (HOST[AF_INET], PORT), [NOISE[:length]], 1)
        assert not daemon.settled_books().rx_dropped


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("family", [AF_INET, AF_INET6])
def test_a_fragmented_datagram_is_whole_or_counted(provider, family):
    with rig_for(provider) as rig, running(rig, max_datagram=20_000, depth=64) as daemon:
        with echoing(daemon), rig.peer.socket(family) as client:
            client.sendto(NOISE[:20_001], (HOST[family], PORT))
            for length in 20_000, 1473, 10:
                exchange(client, (HOST[family], PORT), [NOISE[:length]], 1)
        assert daemon.settled_books().rx_dropped == {"too_large": 1}


@pytest.mark.parametrize("provider", VARIANTS)
def test_a_datagram_above_max_datagram_is_counted_and_never_cut_short(provider):
    with rig_for(provider) as rig, running(rig, max_datagram=100) as daemon:
        with daemon.attach() as channel, rig.peer.socket() as client:
            for length in 101, 1400, 100:
                client.sendto(NOISE[:length], (HOST[AF_INET], PORT))
            assert channel.recvfrom(timeout=10)[0] == NOISE[:100]
        assert daemon.settled_books().rx_dropped == {"too_large": 2}


@pytest.mark.parametrize("provider", NATIVE)
def test_datagrams_that_the_sender_merged_arrive_one_by_one(provider):
    if provider.startswith(("mlx5", "connectx")) and KERNEL < (6, 11):
        pytest.skip("this kernel refuses UDP_SEGMENT on the peer's link, which has no offloads")
    with rig_for(provider) as rig, running(rig) as daemon, daemon.attach() as channel:
        with rig.peer.socket() as client:
            for segment, total in (100, 350), (1400, 60_000), (10, 20):
                client.setsockopt(SOL_UDP, UDP_SEGMENT, segment)
                client.sendto(NOISE[:total], (HOST[AF_INET], PORT))
                for start in range(0, total, segment):
                    wanted = NOISE[start : min(start + segment, total)]
                    assert channel.recvfrom(timeout=10)[0] == wanted


@pytest.mark.parametrize("batch", [4, 64])
def test_merged_datagrams_are_whole_whatever_size_came_before(host, batch):
    """The tile lays out its chunks for the size that it last saw."""
    choose, interface = random.Random(batch), {"name": "lo", "provider": "socket", "batch": batch}
    with (
        running(host, interfaces=[interface], max_datagram=3000, depth=1024) as daemon,
        daemon.attach() as channel,
        host.socket() as client,
    ):
        too_large = 0
        for _ in range(150):
            usual, wanted = choose.choice([1024, 1400, 3000]), []
            with frozen(daemon.worker_pid()):
                for _ in range(choose.randint(1, 12)):
                    segment = choose.choice([usual] * 8 + [700, 1399, 1401, 3000, 9000])
                    count = choose.choice([1, 2, 5, 5, min(60_000 // segment, 64)])
                    train = choose.randbytes(count * segment - choose.choice([0, 1, segment - 1]))
                    client.setsockopt(SOL_UDP, UDP_SEGMENT, segment)
                    client.sendto(train, (LOOPBACK, PORT))
                    wanted += [train[at : at + segment] for at in range(0, len(train), segment)]
            fitting = [datagram for datagram in wanted if len(datagram) <= 3000]
            too_large += len(wanted) - len(fitting)
            assert [channel.recvfrom(timeout=10)[0] for _ in fitting] == fitting
        wait_until(lambda: daemon.settled_books().rx_dropped == {"too_large": too_large})
