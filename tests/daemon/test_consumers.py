"""One consumer's trouble is its own, and every packet that it misses is counted."""

import socket
import threading
import time
from contextlib import ExitStack

import numpy as np
import pytest

import tiled
from tests.support.daemon import PORT, running
from tests.support.freezing import freeze
from tests.support.programs import program
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST
from tests.support.traffic import LOOPBACK, numbered, read_all, read_numbers, send_numbers
from tests.support.waiting import wait_until


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_stalled_consumer_keeps_the_oldest_packets(provider):
    depth, extra = 256, 10
    with rig_for(provider) as rig, running(rig, depth=depth) as daemon:
        with daemon.attach() as consumer:
            # Or later packets could pass those that wait in the sender for its ARP answer.
            rig.peer.run("ping", "-c1", HOST[socket.AF_INET])
            send_numbers(daemon, rig.peer, range(depth + extra), to=HOST[socket.AF_INET])
            assert read_all(consumer) == list(range(depth))
            assert consumer.lost == extra
        assert daemon.settled_books().rx_dropped == {"ring_full": extra}


def test_a_stopped_or_killed_consumer_costs_only_its_own_packets(host):
    source = 'channel = tiled.attach("test", name="other"); print("ready"); input()'
    with running(host, depth=256) as daemon, program(daemon, source) as other:
        assert other.line() == "ready"
        with daemon.attach() as consumer:
            freeze(other.pid)
            for start in 0, 1000:
                for at in range(start, start + 1000, 100):
                    send_numbers(daemon, host, range(at, at + 100))
                    assert read_numbers(consumer, 100) == list(range(at, at + 100))
                if not start:
                    stopped = daemon.consumers()[0]
                    assert (stopped["lag"], stopped["lost"]["ring_full"]) == (256, 1000 - 256)
                    other.kill()
            assert consumer.lost == 0
        assert daemon.settled_books().published == 2000


def test_a_new_consumer_starts_with_the_next_packet(host):
    with running(host, depth=64) as daemon:
        send_numbers(daemon, host, range(100))
        with (
            daemon.attach() as first,
            daemon.attach() as second,
            daemon.attach(observe=True) as third,
        ):
            send_numbers(daemon, host, [100])
            assert [(read_all(each), each.lost) for each in (first, second, third)] == [
                ([100], 0)
            ] * 3


def test_a_name_resumes_and_learns_what_was_overwritten(host):
    with running(host, depth=64) as daemon:
        with daemon.attach(name="feed") as consumer:
            with pytest.raises(tiled.InUse, match="'feed' is in use"):
                daemon.attach(name="feed")
            send_numbers(daemon, host, range(10))
            assert read_numbers(consumer, 4) == [0, 1, 2, 3]
        with daemon.attach(name="feed") as consumer:
            assert (read_all(consumer), consumer.lost) == ([4, 5, 6, 7, 8, 9], 0)
        send_numbers(daemon, host, range(10, 110))
        with daemon.attach(name="feed") as consumer:
            assert (read_all(consumer), consumer.lost) == (list(range(46, 110)), 36)
        assert not daemon.settled_books().rx_dropped


def test_a_consumer_killed_and_restarted_under_its_name_misses_none(host, tmp_path):
    source = f"""
        seen = open({str(tmp_path / "seen")!r}, "ab", 0)
        with tiled.attach("test", name="feed") as channel:
            print(channel.lost)
            while True:
                seen.write(channel.recv_batch().records("<i8").tobytes())
    """
    stop, sent = threading.Event(), [0]

    def feed(sender):
        began = time.monotonic()
        while not stop.wait(0.001) and sent[0] < 1_000_000:
            due = int(50_000 * (time.monotonic() - began))
            sender.send_batch(np.arange(sent[0], due).reshape(-1, 1), (LOOPBACK, PORT))
            sent[0] = due

    def seen():
        return np.fromfile(tmp_path / "seen", "<i8")

    with running(host, depth=1 << 20, max_datagram=8) as daemon, daemon.bind() as sender:
        feeder = threading.Thread(target=feed, args=[sender])
        try:
            for life in range(4):
                with program(daemon, source) as consumer:
                    assert consumer.line() == "0"
                    if life == 0:
                        feeder.start()
                    wait_until(lambda before=sent[0]: seen().max(initial=0) > before + 5000)
                    if life == 3:
                        stop.set()
                        feeder.join()
                        wait_until(lambda: seen()[-1] == sent[0] - 1)
        finally:
            stop.set()
    assert np.array_equal(np.unique(seen()), np.arange(sent[0]))


def test_a_lapped_observer_never_returns_a_torn_packet(host):
    count = 400_000
    source = f"""
        import numpy as np
        with tiled.bind() as channel:
            for start in range(0, {count}, 1000):
                rows = np.repeat(np.arange(start, start + 1000), 128).reshape(-1, 128)
                channel.send_batch(rows, ("127.0.0.1", {PORT}))
    """
    with running(host, depth=64) as daemon, daemon.attach(observe=True) as observer:
        received, last = 0, -1
        with program(daemon, source) as sender:
            while last < count - 1:
                rows = observer.recv_batch(16, timeout=0).records(("<i8", 128))
                assert (rows == rows[:, :1]).all() and (np.diff(rows[:, 0], prepend=last) > 0).all()
                received, last = received + len(rows), rows[-1, 0] if len(rows) else last
            sender.finish()
        assert observer.lost > 0 and received + observer.lost == count


def test_max_consumers_counts_neither_observers_nor_names_that_are_away(host):
    with running(host, max_consumers=2, depth=64) as daemon, ExitStack() as stack:
        daemon.attach(name="early").close()
        for options in {}, {}, {"observe": True}, {"send_only": True}:
            stack.enter_context(daemon.attach(**options))
        with pytest.raises(tiled.InUse, match="max_consumers"):
            daemon.attach()
        assert "'early' loses its place" in daemon.log


def test_the_memory_of_a_consumer_goes_with_it(host):
    with running(host, depth=64) as daemon:
        before = daemon.segments()
        with daemon.attach(), daemon.attach(), daemon.bind():
            assert len(daemon.segments()) == len(before) + 5
        assert daemon.segments() == before


def shares(daemon, shards, send):
    with ExitStack() as stack:
        consumers = [stack.enter_context(daemon.attach(shard=shard)) for shard in range(shards)]
        send()
        return [consumer.recv_batch(timeout=0).payloads() for consumer in consumers]


@pytest.mark.parametrize("order", ["big", "little"])
@pytest.mark.parametrize(("width", "shift", "shards"), [(8, 0, 3), (2, 4, 4), (3, 1, 7)])
def test_one_flow_is_sharded_by_a_payload_field(host, order, width, shift, shards):
    values = [number * 0x9E3779B97F4A7C15 % (1 << 8 * width) for number in range(100)]
    datagrams = [b"abc" + value.to_bytes(width, order) + b"\xff" * 8 for value in values]
    field = {"offset": 3, "bytes": width, "order": order, "shift": shift}

    def send():
        with host.socket() as sender:
            for datagram in [b"abc", *datagrams]:
                sender.sendto(datagram, (LOOPBACK, PORT))
        wait_until(lambda: daemon.books().published == 101)

    with running(host, shards=shards, shard_by=field, depth=128) as daemon:
        for shard, share in enumerate(shares(daemon, shards, send)):
            pairs = zip(values, datagrams, strict=True)
            wanted = [datagram for value, datagram in pairs if (value >> shift) % shards == shard]
            assert share == [b"abc"] * (shard == 0) + wanted


@pytest.mark.parametrize("by", ["flow", "port"])
def test_a_flow_or_port_stays_on_one_shard(host, by):
    ports = [PORT, PORT + 2, PORT + 4]

    def send():
        for flow in range(60):
            with host.socket() as sender:
                for _ in range(2):
                    sender.sendto(bytes([flow, flow % 3]), (LOOPBACK, ports[flow % 3]))
        wait_until(lambda: daemon.books().published == 120)

    with running(host, ports=ports, shards=3, shard_by=by, depth=128) as daemon:
        for shard, share in enumerate(shares(daemon, 3, send)):
            assert share and all(share.count(datagram) == 2 for datagram in share)
            assert by == "flow" or {datagram[1] for datagram in share} == {shard}
        for shard, message in (None, "has 3 shards"), (3, "no shard 3"):
            with pytest.raises(tiled.UnknownChannel, match=message):
                daemon.attach(shard=shard)


def test_channels_share_a_port_and_the_most_specific_one_wins(host):
    channels = [
        {"name": "test", "ports": PORT, "depth": 64},
        {"name": "narrow", "ports": PORT, "address": "127.0.0.2", "depth": 64},
    ]
    with running(host, channels) as daemon, daemon.bind() as inside, host.socket() as outside:
        with daemon.attach() as wide, daemon.attach("narrow") as narrow:
            for sender in inside, outside:
                for consumer, address in (
                    (wide, "127.0.0.1"),
                    (narrow, "127.0.0.2"),
                    (wide, "127.0.0.3"),
                ):
                    sender.sendto(numbered(1), (address, PORT))
                    assert consumer.recvfrom(timeout=10)[1].local == (address, PORT)
        assert daemon.settled_books().rx_packets == {"local": 3, "kernel": 3}
