"""Workers and daemons come and go, and consumers stay."""

import gc
import os
import random
import signal
import socket
import threading
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

import tiled
from tests.support.daemon import PORT, prepared, running
from tests.support.freezing import freeze, frozen
from tests.support.needs import size
from tests.support.programs import program
from tests.support.providers import FAST, PROVIDERS, rig_for
from tests.support.rig import HOST
from tests.support.traffic import LOOPBACK, numbered, read_all, read_numbers, send_numbers
from tests.support.waiting import wait_until


def is_gone(pid):
    with suppress(FileNotFoundError, ProcessLookupError):
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] == "Z"
    return True


def descriptors(pid):
    return len(os.listdir(f"/proc/{pid}/fd"))


@contextmanager
def in_thread(work):
    """Runs `work(stop)` until the block ends, and passes on its failure."""
    stop, failures = threading.Event(), []

    def guarded():
        try:
            work(stop)
        except BaseException as error:
            failures.append(error)

    thread = threading.Thread(target=guarded)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
        if failures:
            raise failures[0]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("provider", PROVIDERS)
def test_kills_under_traffic_lose_repeat_and_corrupt_no_published_packet(provider):
    rng, heard, answers = random.Random(provider), [], []
    with rig_for(provider) as rig, running(rig) as daemon, rig.peer.socket() as client:

        def send(stop):
            client.setblocking(False)
            for start in range(0, 50_000_000, 20):
                if stop.wait(0.002):
                    return
                for number in range(start, start + 20):
                    client.sendto(
                        numbered(number) * (1 + number % 100), (HOST[socket.AF_INET], PORT)
                    )
                with suppress(BlockingIOError):
                    while True:
                        answers.append(client.recv(8))

        def consume(stop):
            while len(batch := channel.recv_batch(timeout=0.2)) or not stop.is_set():
                for payload in batch.payloads():
                    heard.append(number := int.from_bytes(payload[:8], "little"))
                    assert payload == numbered(number) * (1 + number % 100)
                channel.reply(batch)

        def footprint():
            daemon.settled_books()
            return (
                len(daemon.segments()),
                descriptors(daemon.worker_pid()),
                descriptors(daemon.process.pid),
            )

        with daemon.attach() as channel:
            before = footprint()
            with in_thread(consume), in_thread(send):
                for kill in range(size(6, 100)):
                    time.sleep(rng.random() / 20)
                    worker = daemon.worker_pid()
                    if kill % 2:
                        daemon.stop(signal.SIGKILL)
                        wait_until(lambda worker=worker: is_gone(worker))
                        if rng.random() < 0.3:  # and once more, somewhere in its start
                            daemon.launch()
                            time.sleep(rng.random())
                            daemon.stop(signal.SIGKILL)
                        daemon.start()
                    else:
                        os.kill(worker, signal.SIGKILL)
                        wait_until(lambda worker=worker: daemon.worker_pid() not in (worker, None))
                    flowing = daemon.books().rx_packets[rig.path], len(answers)
                    wait_until(
                        lambda at=flowing: (
                            daemon.books().rx_packets[rig.path] > at[0] and len(answers) > at[1]
                        )
                    )
            wait_until(
                lambda: all(now <= then + 1 for now, then in zip(footprint(), before, strict=True))
            )
            assert footprint()[0] == before[0]
            books = daemon.settled_books()
            heard += read_all(channel)
            assert channel.outages > 0
            # A tile that dies after publishing and before counting books those as `restart`.
            assert books.published <= len(heard) <= books.published + books.rx_dropped["restart"]
            assert channel.lost == books.rx_dropped["ring_full"]
    assert len(set(heard)) == len(heard) and len(set(answers)) == len(answers)


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_a_restart_keeps_rings_views_names_and_bound_channels(host, how):
    with running(host, depth=64) as daemon:
        with (
            daemon.attach() as consumer,
            daemon.attach(observe=True) as observer,
            daemon.bind() as own,
        ):
            daemon.attach(name="away").close()
            send_numbers(daemon, host, range(10))
            send_numbers(daemon, host, [77], port=own.ports[0])
            view = consumer.recv_batch(1).view(0)
            daemon.stop(how)
            daemon.start()
            send_numbers(daemon, host, range(10, 100))  # none of them has come back yet
            send_numbers(daemon, host, [78], port=own.ports[0])

            assert bytes(view) == numbered(0)
            assert read_numbers(consumer, 63) == list(range(1, 64))
            assert not len(consumer.recv_batch(timeout=0)) and consumer.outages == 1
            send_numbers(daemon, host, [100])
            assert (read_numbers(consumer, 1), consumer.lost) == ([100], 36)
            assert read_numbers(own, 2) == [77, 78]
            watched = read_all(observer)
            assert watched[-1] == 100 and len(watched) + observer.lost == 101
        with daemon.attach(name="away") as named:
            assert (read_all(named), named.lost) == ([*range(37, 101)], 37)


def test_a_consumer_that_only_sends_finds_the_new_daemon(host):
    with (
        running(host, depth=64) as daemon,
        daemon.attach(send_only=True) as channel,
        host.socket() as local,
    ):
        local.bind((LOOPBACK, 7000))
        daemon.stop(signal.SIGKILL)
        channel.sendto(b"during", (LOOPBACK, 7000))
        daemon.start()
        channel.sendto(b"after", (LOOPBACK, 7000))
        assert [local.recv(10), local.recv(10)] == [b"during", b"after"]


def test_a_send_between_the_daemons_answer_and_our_reading_of_it_is_not_stranded(host):
    with running(host, depth=64) as daemon, daemon.attach() as channel, host.socket() as local:
        local.bind((LOOPBACK, 7000))
        daemon.stop(signal.SIGKILL)
        freeze(daemon.start().process.pid)
        assert not len(channel.recv_batch(timeout=0))  # asks to come back, and is not answered
        daemon.process.send_signal(signal.SIGCONT)
        wait_until(lambda: daemon.consumers()[0]["state"] == "attached")
        sleeps = daemon.status(audit=True)["tiles"][0]["sleeps"]
        wait_until(lambda: daemon.status()["tiles"][0]["sleeps"] > sleeps)  # and so has parked us
        channel.sendto(b"just then", (LOOPBACK, 7000))
        channel.flush(timeout=10)
        assert local.recv(10) == b"just then"


def test_a_consumer_gives_up_only_after_its_time_out(host):
    with running(host, depth=64) as daemon, daemon.attach(reconnect=0.3) as channel:
        send_numbers(daemon, host, [1])
        daemon.stop(signal.SIGKILL)
        assert read_numbers(channel, 1) == [1]
        began = time.monotonic()
        with pytest.raises(tiled.DaemonGone, match=r"0\.3 s"):
            channel.recvfrom()
        assert time.monotonic() - began >= 0.3


def test_the_ring_of_a_consumer_that_died_in_the_outage_is_freed(host):
    source = 'channel = tiled.attach("test"); print("ready"); input()'
    with running(host, depth=64) as daemon, program(daemon, source) as consumer:
        assert consumer.line() == "ready"
        daemon.stop(signal.SIGKILL)
        daemon.start()
        assert [each["state"] for each in daemon.consumers()] == ["returning"]
        consumer.kill()
        wait_until(lambda: not daemon.consumers())
        send_numbers(daemon, host, range(100))
        assert not daemon.books().rx_dropped


def test_what_does_not_fit_the_new_config_is_removed_and_consumers_start_anew(host):
    channels = [
        {"name": name, "ports": PORT + n, "depth": 64}
        for n, name in enumerate(["test", "old", "same"])
    ]
    with running(host, channels) as daemon:
        with (
            daemon.attach() as remade,
            daemon.attach("old") as removed,
            daemon.attach("same") as same,
        ):
            send_numbers(daemon, host, [1])
            daemon.stop()
            daemon.config["channel"] = [{**channels[0], "depth": 4096}, channels[2]]
            daemon.write_config()
            daemon.start()
            send_numbers(daemon, host, [3], port=PORT + 2)
            assert read_numbers(remade, 1) == [1] and not len(remade.recv_batch(timeout=0))
            send_numbers(daemon, host, range(1000))
            assert (read_all(remade), read_all(same)) == (list(range(1000)), [3])
            with pytest.raises(tiled.ChannelClosed, match="was removed"):
                removed.recvfrom(timeout=10)
        del remade, removed, same
        gc.collect()  # and with them their mappings
        wait_until(lambda: len(daemon.segments()) == 4)  # counters, a pool and two rings


def test_a_paced_sender_is_served_to_its_end_by_a_tile_that_stops_on_a_crowded_core(host):
    """After each pause the pace allows two datagrams, and then exactly nothing."""
    with running(host, send_rate=2000) as daemon, host.socket() as local:
        local.bind((LOOPBACK, 7000))
        worker = daemon.worker_pid()
        with daemon.attach(send_only=True) as channel:
            channel.send_batch([b"parting"] * 200, (LOOPBACK, 7000))
            daemon.process.terminate()
            for number in range(200):
                assert local.recv(10) == b"parting"
                if number < 100 and number % 20 == 0:
                    with suppress(ProcessLookupError, FileNotFoundError), frozen(worker):
                        time.sleep(0.002)
        assert daemon.process.wait(20) == 0


@pytest.mark.parametrize("provider", PROVIDERS)
def test_sigterm_sends_what_was_accepted_and_leaves_nothing(provider):
    with (
        rig_for(provider) as rig,
        running(rig, send_rate=2000) as daemon,
        rig.peer.socket() as peer,
    ):
        peer.bind(("", 7000))
        worker = daemon.worker_pid()
        with daemon.attach(send_only=True) as channel:
            channel.send_batch([b"parting"] * 400, ("192.0.2.2", 7000))
            assert daemon.stop() == 0
            assert [peer.recv(10) for _ in range(400)] == [b"parting"] * 400
        assert "Removed 2 segments" in daemon.command("clean").stdout  # its status, the counters
        daemon.start().attach().close()
        assert daemon.stop() == 0 and is_gone(worker)
        assert not daemon.segments() and not os.listdir(daemon.run_dir)
        assert "xdp" not in rig.host.ip("link show")


def test_only_a_named_consumers_rings_stay_and_clean_removes_them(host):
    channels = [{"name": "test", "ports": PORT}, {"name": "unused", "ports": PORT + 1}]
    with running(host, channels) as daemon:
        daemon.attach(name="feed").close()
        refused = daemon.command("clean", check=False)
        assert refused.returncode == 1 and "already running" in refused.stderr
        daemon.stop()
        kinds = sorted(path.name.split("-")[2] for path in daemon.segments())
        assert kinds == ["counters", "pool", "ring", "status"]
        with daemon.start().attach("unused"):
            assert daemon.consumers(1)[0]["zero_copy"]
        daemon.stop()
        daemon.command("clean")
        assert not daemon.segments()


def test_a_second_daemon_on_one_run_dir_is_refused(host):
    with running(host, depth=64) as daemon, daemon.attach() as consumer:
        second = daemon.command("run", "-c", daemon.file, check=False)
        assert second.returncode == 1 and f"pid {daemon.process.pid}" in second.stderr
        send_numbers(daemon, host, [1])
        assert read_all(consumer) == [1]


def test_a_hung_worker_is_replaced_and_what_queued_meanwhile_arrives(host):
    with running(host, depth=64, metrics=True) as daemon, daemon.attach() as consumer:
        freeze(daemon.worker_pid())
        wait_until(lambda: daemon.scrape("/healthz")[0] == 503)
        send_numbers(daemon, host, range(50))
        assert read_all(consumer) == list(range(50)) and consumer.outages == 0
        wait_until(lambda: daemon.scrape("/healthz")[0] == 200)
        (interface,) = daemon.status()["interfaces"]
        assert interface["restarts"] == 1 and interface["outage_seconds"] > 2


@pytest.mark.parametrize("provider", FAST)
def test_a_link_that_goes_down_and_up_is_served_again(provider):
    with rig_for(provider) as rig, running(rig) as daemon, daemon.attach() as consumer:
        rig.host.ip(f"link set {rig.interface} down")
        send_numbers(daemon, rig.host, [0])
        assert read_all(consumer) == [0]
        rig.host.ip(f"link set {rig.interface} up")
        with rig.peer.socket() as client:

            def comes_by_the_fast_path():
                client.sendto(numbered(1), (HOST[socket.AF_INET], PORT))
                return 0 in consumer.recv_batch(timeout=0.1).flags & tiled.KERNEL_PATH

            wait_until(comes_by_the_fast_path)


@pytest.mark.parametrize("provider", ["socket", "xdp"])
def test_an_interface_that_is_removed_and_comes_back_is_served_again(provider):
    with (
        rig_for(provider) as rig,
        running(rig, interface="eth0") as daemon,
        daemon.attach() as consumer,
    ):
        rig.host.ip("link delete eth0")
        if provider == "xdp":
            wait_until(lambda: "is gone" in (daemon.status()["interfaces"][0]["trouble"] or ""))
        queues = "numrxqueues 1 numtxqueues 1"
        rig.host.ip(
            f"link add eth0 {queues} type veth peer name wire0 {queues} netns {rig.peer.path}"
        )
        rig.bring_up()
        with rig.peer.socket() as client:

            def is_served():
                client.sendto(numbered(1), (HOST[socket.AF_INET], PORT))
                consumer.reply(consumer.recv_batch(timeout=0.1))
                books = daemon.books()
                return books.rx_packets[rig.path] and books.tx_packets[rig.path]

            wait_until(is_served)
            assert client.recv(10) == numbered(1)


def test_a_failed_start_keeps_what_an_earlier_daemon_left(host):
    with prepared(host, depth=64) as daemon:
        daemon.start().attach(name="feed").close()
        send_numbers(daemon, host, [5])
        daemon.stop()
        with host.socket() as squatter:
            squatter.bind(("", PORT))
            assert daemon.command("run", "-c", daemon.file, check=False).returncode == 1
        with daemon.start().attach(name="feed") as consumer:
            assert read_all(consumer) == [5]
