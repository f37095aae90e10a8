"""Waiting for several channels, and for several packets; and the order over tiles."""

import ctypes
import errno
import select
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import tiled
from tests.client import c_client
from tests.client.talk import Talk, numbered
from tests.support.daemon import running
from tests.support.netns import Namespace
from tests.support.providers import rig_for
from tests.support.waiting import wait_until


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    return c_client.load(tmp_path_factory.mktemp("c"))


@numba.njit(nogil=True)
def count_ready(a, b, timeout):
    ready = tiled.wait([a, b], timeout)
    return len(ready), sum([len(each.recv_batch()) for each in ready])


@numba.njit(nogil=True)
def gather(channel, minimum, timeout):
    return len(channel.recv_batch(1024, timeout, 0.0, minimum))


def wake_ups(daemon):
    return sum(tile["consumer_wakeups"] for tile in daemon.status()["tiles"])


def test_wait_gives_those_with_packets_and_starts_no_thread(shared, talk, channel):
    with shared.bind() as other:
        threads, to = threading.active_count(), ("127.0.0.1", other.ports[0])
        assert tiled.wait([channel, other], 0.02) == []
        assert count_ready(channel, other, 0.02) == (0, 0) and threading.active_count() <= threads
        with ThreadPoolExecutor(1) as pool:
            waiting = pool.submit(tiled.wait, [channel, other], 30)
            talk.send(b"1", to=to)
            assert waiting.result(10) == [other] and other.recv() == b"1"
            waiting = pool.submit(count_ready, channel, other, 30.0)
            talk.send(b"2")
            assert waiting.result(10) == (1, 1)
        talk.send(b"3"), talk.send(b"4", to=to)
        assert tiled.wait([other, channel], spin=1) == [other, channel]
    with pytest.raises(tiled.ChannelClosed):
        tiled.wait([other])


@pytest.mark.parametrize("compiled", [False, True])
def test_a_minimum_saves_wake_ups_and_a_time_out_gives_what_there_is(compiled):
    def receive(minimum, timeout):
        if compiled:
            return gather(channel, minimum, timeout)
        return len(channel.recv_batch(1024, timeout, minimum))

    with Namespace() as host, running(host, depth=256) as daemon, Talk(daemon) as talk:
        with daemon.attach() as channel, ThreadPoolExecutor(1) as pool:
            talk.send(*numbered(3))
            assert receive(50, 0.02) == 3
            waiting, before = pool.submit(receive, 50, 60.0), wake_ups(daemon)
            for packet in numbered(50):
                assert not waiting.done()
                talk.send(packet)
            assert waiting.result(10) == 50 and wake_ups(daemon) - before <= 3
            waiting = pool.submit(receive, 1000, 60.0)
            talk.send(*numbered(128))
            assert waiting.result(10) == 128  # half of the ring


def test_a_backlog_comes_oldest_first_over_all_tiles(library):
    with (
        rig_for("socket", tiles=3) as rig,
        running(rig) as daemon,
        daemon.attach() as channel,
        daemon.attach(observe=True) as observer,
        c_client.Channel(library, daemon.run_dir) as in_c,
    ):
        for packet in numbered(60):
            with Talk(daemon) as talk:
                talk.send(packet)
        assert all(tile["published"] for tile in daemon.status()["tiles"])
        assert channel.recv_batch(25).payloads() + [channel.recv() for _ in range(35)] == numbered(
            60
        )
        assert observer.recv_batch().payloads() == numbered(60)
        assert in_c.payloads(25) + in_c.payloads() == numbered(60)


def test_c_binds_waits_on_many_and_polls_across_a_restart(library):
    def is_readable(seconds):
        return bool(select.select([fd], [], [], seconds)[0])

    with (
        Namespace() as host,
        running(host) as daemon,
        Talk(daemon) as talk,
        c_client.Channel(library, daemon.run_dir) as one,
        c_client.Channel(library, daemon.run_dir, 0, '{"max_datagram": 99, "name": "}\\""}') as own,
    ):
        both, ready = (
            (ctypes.c_void_p * 2)(*map(ctypes.addressof, (one, own))),
            (ctypes.c_uint8 * 2)(),
        )
        fd, to = own.call("fd"), ("127.0.0.1", own.port)
        assert own.max_datagram == 99 and library.tiled_wait_any(both, 2, ready, 20) == 0
        for _ in range(2):
            assert not is_readable(0.05)
            with ThreadPoolExecutor(1) as pool:
                waiting = pool.submit(library.tiled_wait_any, both, 2, ready, 30_000)
                talk.send(b"a", b"b", to=to)
                assert waiting.result(10) == 1 and list(ready) == [0, 1]
            assert is_readable(0) and own.payloads(1) == [b"a"]
            assert is_readable(0) and own.payloads(1) == [b"b"] and not is_readable(0)
            talk.send(b"c", to=to)
            assert is_readable(5) and own.payloads() == [b"c"]
            daemon.stop(signal.SIGKILL)
            daemon.start()
            wait_until(lambda: not (own.payloads(1, 0) or is_readable(0.05)))
            one.payloads(1, 50)
        assert own.outages == 2 and own.call("fd") == fd
        for keys, text in ("[]", "JSON object"), ('{"dept": 1}', "depth"):
            with pytest.raises(OSError, match=text) as raised:
                c_client.Channel(library, daemon.run_dir, 0, keys)
            assert raised.value.errno == errno.EINVAL


@numba.njit
def scatter_and_send(channel, out, rows, heads, to):
    channel.recv_batch().scatter(out, rows, 4)
    channel.send_batch(out, to, None, None, None, heads)


@pytest.mark.parametrize("compiled", [False, True])
def test_scatter_and_headers(talk, channel, compiled):
    talk.send(b"....ab+", b"skipped", b"....cd")
    out, rows = np.full((3, 2), ord("-"), np.uint8), np.array([2, -1, 0])
    heads = np.frombuffer(b"123", np.uint8).reshape(3, 1)
    if compiled:
        scatter_and_send(channel, out, rows, heads, tiled.compiled.peer(channel, talk.address))
    else:
        batch = channel.recv_batch()
        with pytest.raises(IndexError):
            batch.scatter(out, [0, 1, 3])
        with pytest.raises(tiled.ShortPacket):
            batch.scatter(out.copy(), rows, 5)
        batch.scatter(out, rows, offset=4)
        channel.send_batch(out, talk.address, headers=heads)
    assert talk.receive(3) == [b"1cd", b"2--", b"3ab"]


def test_a_part_of_a_batch_is_forwarded_under_one_header(talk, channel):
    talk.send(b"a", b"bb", b"c")
    batch = channel.recv_batch()
    channel.send_batch(batch[batch.lengths == 1], talk.address, headers=b">")
    with pytest.raises(tiled.PayloadTooLarge):
        channel.send_batch([bytes(channel.max_datagram)], talk.address, headers=b">")
    assert talk.receive(2) == [b">a", b">c"] and talk.hears_nothing_else(channel)


def test_a_sockets_methods_behave_as_a_sockets_do(shared, talk):
    def story(it):
        def outcome(call, *arguments):
            try:
                return call(*arguments)
            except OSError as error:
                return error.errno, isinstance(
                    error, BlockingIOError if error.errno else TimeoutError
                )

        here, buffer = ("127.0.0.1", it.getsockname()[1]), bytearray(4)
        told = [outcome(it.getpeername), outcome(it.send, b"x")]
        for change, value in (it.setblocking, False), (it.settimeout, 0.01):
            change(value)
            told += it.gettimeout(), it.getblocking(), outcome(it.recv, 99)
        it.settimeout(10)
        it.connect(talk.address)
        with Talk(shared) as stranger:
            stranger.socket.sendto(b"ignored", here)
        for payload in b"first", b"second", b"third":
            talk.socket.sendto(payload, here)
        told += it.getpeername(), it.recv(99), it.recv_into(buffer), bytes(buffer)
        return [*told, it.recvfrom_into(buffer, 2), bytes(buffer), it.send(b"out"), talk.receive(1)]

    with shared.bind() as channel, shared.host.socket() as plain:
        plain.bind(("", 0))
        assert story(channel) == story(plain)
