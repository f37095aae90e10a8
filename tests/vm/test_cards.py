"""The xdp provider with its default settings, on the kernel's own drivers."""

import json
import os
import signal
import socket
import statistics
import threading
import time
from contextlib import contextmanager, suppress
from socket import AF_INET, AF_INET6

import pytest

from tests.daemon.test_echo import NOISE, exchange, payloads
from tests.daemon.test_restarts import in_thread
from tests.support.daemon import PORT, TILED, prepared, running
from tests.support.freezing import freeze
from tests.support.programs import program
from tests.support.rig import HOST, PEER
from tests.support.rig_card import MODELS, PLUGGED_IN, card_rig
from tests.support.waiting import wait_until
from tests.vm.cards import CARDS
from tests.xdp.opened import details
from tiled.providers.xdp.device import KERNEL

pytestmark = [pytest.mark.timeout(900), pytest.mark.parametrize("card", PLUGGED_IN)]
PATIENCE = 120  # seconds, on an emulated CPU
TO = HOST[AF_INET], PORT
NOBODY = 65534


def mode_of(card, mtu):
    """As docs/xdp.md has it."""
    if card in MODELS and (mtu < 9000 or KERNEL > (6, 1)):  # 6.1 refuses a striding queue's pieces
        return "copy" if mtu == 9000 else "zero-copy"
    if mtu == 9000 or card == "e1000e" or (card == "vmxnet3" and KERNEL < (6, 12)):
        return "generic"
    return "zero-copy" if card != "vmxnet3" and KERNEL >= (6, 18) else "copy"


def longest_fast(card, mtu):
    """Before multi-buffer, a frame must fit one chunk, and one of the driver's buffers."""
    one = 3072 if mode_of(card, mtu) == "copy" else 4096 - 256
    return min(mtu, mtu if KERNEL >= (6, 6) else one - 18) - 28


@contextmanager
def echoing(daemon, **options):
    """In a thread, since another interpreter takes ten seconds to start here."""

    def echo(stop):
        while not stop.is_set():
            channel.reply(channel.recv_batch(timeout=0.5))

    with daemon.attach(**options) as channel, in_thread(echo):
        yield


def pings(rig, size, count=1):
    """One at a time: a run of them does not wait for a last answer that is slower than the rest."""
    command = "ping", "-q", "-c1", "-W4", "-Mdo", f"-s{size}", HOST[AF_INET]
    return all(rig.peer.run(*command, check=False).returncode == 0 for _ in range(count))


def check_host(rig, mtu=1500):
    """Full-size pings, and TCP both ways on several connections, and so on each queue."""
    wait_until(lambda: pings(rig, 56), PATIENCE, "the link")
    assert pings(rig, mtu - 28, 3)
    with rig.host.socket(kind=socket.SOCK_STREAM) as listener:
        listener.bind((HOST[AF_INET], 0))
        listener.listen()
        for _ in range(3):
            with rig.peer.socket(kind=socket.SOCK_STREAM) as caller:
                caller.connect(listener.getsockname())
                with listener.accept()[0] as called:
                    called.settimeout(20)
                    for sender, receiver in (caller, called), (called, caller):
                        threading.Thread(target=sender.sendall, args=[NOISE]).start()
                        assert receiver.makefile("rb").read(len(NOISE)) == NOISE


def wait_for_echoes(rig, daemon, family=AF_INET):
    """Until one goes both ways by the fast path."""

    def is_fast():
        with rig.peer.socket(family) as client, suppress(OSError):
            client.settimeout(1)
            before = daemon.books()
            client.sendto(b"probe", (HOST[family], PORT))
            assert client.recv(99) == b"probe"
            after = daemon.books()
            gains = after.rx_packets - before.rx_packets, after.tx_packets - before.tx_packets
            return all(gain["fast"] for gain in gains)

    wait_until(is_fast, PATIENCE, lambda: daemon.log)


def check_lone_datagrams(rig):
    """One that a driver holds back would wait for the next, or for a tile's 250 ms time-out."""
    delays = []
    with rig.peer.socket() as client:
        client.settimeout(2)
        for number in range(20):
            time.sleep(0.1)
            began = time.monotonic()
            client.sendto(b"%d" % number, TO)
            assert client.recv(99) == b"%d" % number
            delays.append(time.monotonic() - began)
    print(f"lone datagrams: median {statistics.median(delays):.4f} s, most {max(delays):.4f} s")


def echo_all(daemon, client, datagrams):
    """In any order, since a few may take the kernel path, as while a neighbour is confirmed."""
    for start in range(0, len(datagrams), 16):
        sent, back = datagrams[start : start + 16], []
        for datagram in sent:
            client.sendto(datagram, TO)
        with suppress(TimeoutError):
            while len(back) < len(sent):
                back.append(client.recv(65536))
        if sorted(back) != sorted(sent):
            pytest.fail(f"sent {[*map(len, sent)]}, got {[*map(len, back)]}: {daemon.books()}")


def mode_in(daemon):
    return daemon.status()["interfaces"][0]["mode"]


@pytest.mark.parametrize("mtu", [1500, 3000, 9000])
def test_echoes_beside_the_hosts_own_traffic(card, mtu):
    with card_rig(card, mtu=mtu) as rig:
        wait_until(lambda: pings(rig, mtu - 28), PATIENCE, "the link")
        check_host(rig, mtu)
        with running(rig) as daemon, echoing(daemon):
            worker, (interface,) = daemon.worker_pid(), daemon.status()["interfaces"]
            print(json.dumps({key: interface[key] for key in ("mode", "offloads", "advice")}))
            assert interface["mode"] == mode_of(card, mtu)
            check_host(rig, mtu)
            for family in AF_INET6, AF_INET:
                wait_for_echoes(rig, daemon, family)
            before, every, fitting = daemon.settled_books(), [*payloads(10_000, mtu - 28)], 0
            for flow in range(10):  # each on whichever queue its port gives it
                datagrams = [*every[flow:-10:10], NOISE[: mtu - 28]]
                fitting += sum(len(each) <= longest_fast(card, mtu) for each in datagrams)
                with rig.peer.socket() as client:
                    echo_all(daemon, client, datagrams)
            with rig.peer.socket(AF_INET6) as client:
                for size in 0, 1, 1452, mtu - 48:
                    exchange(client, (HOST[AF_INET6], PORT), [NOISE[:size]], 1)
            after = daemon.settled_books()
            print(after.rx_packets, after.tx_packets, after.kernel_path_reasons)
            assert (after.rx_packets - before.rx_packets)["fast"] > 0.99 * fitting
            assert (after.tx_packets - before.tx_packets)["fast"] > 0.99 * fitting
            assert not (after.rx_dropped + after.tx_dropped + after.upstream_dropped)
            advice = " ".join(each["text"] for each in interface["advice"])
            assert (f"above {longest_fast(card, mtu)} bytes take" in advice) == (fitting < 10_000)
            assert ("is in generic mode" in advice) == (interface["mode"] == "generic")
            check_lone_datagrams(rig)
            assert not any(tile["missed_wakeups"] for tile in daemon.status()["tiles"])
            check_host(rig, mtu)
            assert daemon.worker_pid() == worker
        check_host(rig, mtu)


@pytest.mark.parametrize("wait", ["sleep", "spin"])  # the test above has "adaptive"
def test_lone_datagrams_are_answered_at_once(card, wait):
    with card_rig(card, wait=wait) as rig, running(rig) as daemon, echoing(daemon):
        wait_for_echoes(rig, daemon)
        check_lone_datagrams(rig)
        assert not any(tile["missed_wakeups"] for tile in daemon.status()["tiles"])


def test_the_card_survives_kills_and_flaps_and_tiled_comes_back(card):
    with card_rig(card) as rig, prepared(rig) as daemon:
        daemon.start()
        with echoing(daemon, reconnect=PATIENCE):

            def check_both():
                """Some drivers reset the link as a program comes, so the host's turn is last."""
                wait_until(lambda: mode_in(daemon) == mode_of(card, 1500), PATIENCE)
                wait_for_echoes(rig, daemon)
                check_host(rig)

            check_both()
            os.kill(worker := daemon.worker_pid(), signal.SIGKILL)
            wait_until(lambda: daemon.worker_pid() not in (None, worker), PATIENCE)
            check_both()

            rig.host.ip("link set eth0 down", "link set eth0 up")
            check_both()
            rig.cable(plugged=False)
            wait_until(lambda: "NO-CARRIER" in details(rig.host, "eth0")["flags"], PATIENCE)
            rig.cable(plugged=True)
            check_both()

            daemon.stop(signal.SIGKILL)
            wait_until(lambda: "xdp" not in details(rig.host, "eth0"), PATIENCE)
            check_host(rig)
            daemon.start()
            check_both()
            daemon.settled_books()
        assert (daemon.stop(), "Traceback" in daemon.log) == (0, False)
        check_host(rig)


def needs_zero_copy(card):
    if mode_of(card, 1500) != "zero-copy":
        pytest.skip("only in zero copy")


def test_a_stalled_tile_does_not_starve_the_host(card):
    needs_zero_copy(card)
    with card_rig(card, rx_depth=64) as rig, running(rig) as daemon:
        with echoing(daemon):
            wait_for_echoes(rig, daemon)
        before, sent = daemon.settled_books(), 0
        worker = daemon.worker_pid()
        for pid in daemon.process.pid, worker:  # the supervisor would replace a hung worker
            freeze(pid)
        try:
            for _ in range(40):  # far more than the queues' chunks
                with rig.peer.socket() as client:
                    for _ in range(100):
                        sent += bool(client.sendto(b"unread", TO))
                assert pings(rig, 1472)
            check_host(rig)
        finally:
            for pid in worker, daemon.process.pid:
                os.kill(pid, signal.SIGCONT)

        def accounted():
            after = daemon.settled_books()
            return after.received - before.received + after.upstream_dropped.total()

        wait_until(lambda: accounted() == sent, what=lambda: (accounted(), sent))


@pytest.mark.parametrize("mode", ["auto", "zero-copy"])
def test_only_a_named_zero_copy_shows_the_pool_to_trusted_users(card, mode):
    needs_zero_copy(card)
    source = """
    with tiled.attach("test") as channel:
        print("-pool-" in open("/proc/self/maps").read())
        channel.reply(channel.recv_batch())
    """
    with (
        card_rig(card, xdp_mode=mode) as rig,
        running(rig, daemon={"trusted": [str(NOBODY)]}) as daemon,
        program(daemon, source, uid=NOBODY) as user,
        rig.peer.socket() as client,
    ):
        assert mode_in(daemon) == "zero-copy"
        assert user.line() == str(mode == "zero-copy")
        assert ("trusted users read eth0's channels from copy" in daemon.log) == (mode == "auto")
        check_host(rig)
        exchange(client, TO, [b"seen"], 1)


def test_the_self_test_reports_driver_mode_and_path(card):
    with card_rig(card) as rig:
        command = *TILED, "selftest", "eth0", "--peer", PEER[AF_INET], "--json"
        report = json.loads(rig.host.run(*command, timeout=2 * PATIENCE).stdout)
    assert (report["driver"], report["mode"]) == (CARDS[card].driver, mode_of(card, 1500))
    assert [each["result"] for each in report["checks"]] == ["ok"] * 5
    assert "1472 bytes took the fast path" in report["checks"][3]["detail"]
