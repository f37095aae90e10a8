"""recvfrom, batches, and fileno."""

import pickle
import signal
import socket
import time

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import tiled
from tests.client.talk import Talk, is_readable, numbered
from tests.support.daemon import running
from tests.support.waiting import wait_until
from tiled.supervisor.resources.run_dir import clean


def test_an_address_is_a_tuple_that_knows_where_the_packet_came_to(channel, talk, talk6):
    talk.send(b"four", to=("127.0.0.7", 9001))
    talk6.send(b"")
    four, six = channel.recvfrom(timeout=10), channel.recvfrom(2)
    assert (four, six) == ((b"four", talk.address), (b"", talk6.address))
    assert (four[1].local, six[1].local) == (("127.0.0.7", 9001), ("::1", 9000))
    assert {talk.address: "found"}[four[1]] == "found"
    assert pickle.loads(pickle.dumps(four[1])).local == four[1].local


def test_an_address_that_was_not_received_is_a_plain_one(channel, talk):
    """dataclasses.asdict makes these, since it copies a tuple by calling its type."""
    made = pickle.loads(pickle.dumps(tiled.Address(talk.address)))
    channel.sendto(b"plain", made)
    assert talk.receive(1) == [b"plain"] and not hasattr(made, "local")


def test_many_senders_each_keep_their_address(shared, channel):
    senders = [(f"127.1.{number >> 8}.{number & 255}", 5000) for number in range(1, 1500)]
    for sender in senders:
        with shared.host.socket() as one:
            one.bind(sender)
            one.sendto(sender[0].encode(), ("127.0.0.1", 9000))
            one.sendto(sender[0].encode(), ("127.0.0.1", 9000))
        for _ in range(2):
            assert channel.recvfrom(timeout=10) == (sender[0].encode(), sender)


def test_time_outs(channel):
    began = time.monotonic()
    for timeout in 0, 0.05:
        with pytest.raises(TimeoutError) as raised:
            channel.recvfrom(timeout=timeout)
        empty = channel.recv_batch(timeout=timeout)
    assert time.monotonic() - began >= 0.1 and isinstance(raised.value, tiled.TiledError)
    assert not empty and empty.payloads() == [] and channel.reply(empty) == 0
    assert empty.records("u4").shape == empty.sources.shape == empty.lengths.shape == (0,)
    for timeout in -1, float("nan"):
        with pytest.raises(ValueError, match="timeout"):
            channel.recv_batch(timeout=timeout)
    with pytest.raises(ValueError, match="limit"):
        channel.recv_batch(0)
    with pytest.raises(TypeError, match="by name"):
        channel.recvfrom(1.0)


def test_all_that_a_batch_tells(channel, talk, talk6):
    began = time.time_ns()
    talk.send(b"first", b"", to=("127.0.0.7", 9001))
    talk6.send(b"third", b"left")
    batch = channel.recv_batch(3)
    assert batch.payloads() == [b"first", b"", b"third"] and list(batch.lengths) == [5, 0, 5]
    assert batch.timestamps.dtype == np.int64 and list(batch.flags) == [tiled.KERNEL_PATH] * 3
    assert began <= batch.timestamps.min() <= batch.timestamps.max() <= time.time_ns()
    assert (batch.view(0), batch.view(1), batch.view(-1)) == (b"first", b"", b"third")
    assert bytes(batch.pool[batch.offsets[2] :][:5]) == b"third"
    assert [len(batch.frame(index)) for index in range(3)] == [47, 42, 67]
    assert batch.frame(0)[12:14] == b"\x08\0" and batch.frame(2)[12:14] == b"\x86\xdd"
    assert (batch.source(0), batch.source(2)) == (talk.address, talk6.address)
    sources, destinations = batch.sources, batch.destinations
    assert list(sources["port"]) == [talk.address[1]] * 2 + [talk6.address[1]]
    assert list(destinations["ipv4"]) == [0x7F000007] * 2 + [0]
    assert list(destinations["port"]) == [9001, 9001, 9000]
    assert bytes(sources["ip"][2]) == socket.inet_pton(socket.AF_INET6, "::1")
    for method in batch.view, batch.frame, batch.source:
        for index in 3, -4:
            with pytest.raises(IndexError):
                method(index)


@settings(max_examples=40, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    payloads=st.lists(st.binary(max_size=40), min_size=1, max_size=40),
    size=st.sampled_from([1, 2, 3, 4, 8, 16, 24]),
    offset=st.integers(0, 20),
)
def test_records_are_the_bytes_at_the_offset(channel, talk, payloads, size, offset):
    talk.send(*payloads)
    records = channel.recv_batch().records(f"V{size}", offset, short="zero")
    assert records.tobytes() == b"".join(p[offset:][:size].ljust(size, b"\0") for p in payloads)


def test_records_of_fields_and_into_an_array_of_ones_own(channel, talk):
    talk.send(b"\0\1\2\3abc", b"\4\5\6\7de")
    batch, out = channel.recv_batch(), np.full(3, 9, ">u2")
    fields = batch.records([("kind", "u1"), ("price", ">u2")], 1)
    assert fields.tolist() == [(1, 0x0203), (5, 0x0607)]
    assert batch.records(("u1", 2)).tolist() == [[0, 1], [4, 5]]
    assert batch.records(">u2", out=out).base is out and list(out) == [1, 0x0405, 9]
    with pytest.raises(tiled.ShortPacket, match="packet 1 has 6 bytes"):
        batch.records("S7")
    for wrong in out[:1], out[::2], np.zeros(3, "u1"), np.frombuffer(bytes(6), ">u2"), [0, 0]:
        with pytest.raises((TypeError, ValueError), match="out must"):
            batch.records(">u2", out=wrong)
    for wrong in {"dtype": object}, {"dtype": "S"}, {"offset": -1}, {"short": "skip"}:
        with pytest.raises((TypeError, ValueError)):
            batch.records(**{"dtype": "u1", **wrong})
    assert batch.payloads() == [b"\0\1\2\3abc", b"\4\5\6\7de"]  # the mistakes lost nothing


@pytest.mark.parametrize("observe", [False, True])
def test_fileno_is_readable_exactly_while_packets_wait(shared, talk, observe):
    with shared.attach(observe=observe) as channel:
        talk.send(b"before anyone asked")
        assert is_readable(channel, 10)
        channel.recvfrom()
        for receive in channel.recvfrom, lambda: channel.recv_batch(1):
            assert not is_readable(channel, 0.01)
            talk.send(*numbered(3))
            for _ in range(3):
                assert is_readable(channel, 10) and is_readable(channel)
                receive()
        assert not is_readable(channel, 0.01)


@pytest.mark.parametrize("keeps_memory", [True, False])
def test_fileno_and_a_batch_outlast_a_restart(host, keeps_memory):
    with running(host) as daemon, Talk(daemon) as talk, daemon.attach() as channel:
        fd = channel.fileno()
        talk.send(b"held")
        batch = channel.recv_batch()
        daemon.stop(signal.SIGKILL)
        wait_until(lambda: channel.outages)
        assert not is_readable(fd, 0.05)
        if not keeps_memory:
            clean(daemon.run_dir)
        daemon.start()
        wait_until(lambda: [each for each in daemon.consumers() if each["state"] == "attached"])
        daemon.attach().close()  # once this is answered, the tiles know of the other too
        talk.send(b"afterwards")
        assert is_readable(fd, 10) and batch.payloads() == [b"held"]
        assert channel.recvfrom(timeout=0)[0] == b"afterwards"
        assert (channel.fileno(), channel.outages, channel.lost) == (fd, 1, 0)
        assert not is_readable(fd)


def test_a_daemon_that_stays_away_wakes_a_select_and_raises(host):
    with running(host) as daemon, Talk(daemon) as talk, daemon.attach(reconnect=0.05) as channel:
        channel.fileno()
        talk.send(b"last")
        daemon.stop()
        assert channel.recvfrom()[0] == b"last" and is_readable(channel, 10)
        with pytest.raises(tiled.DaemonGone) as raised:
            channel.recvfrom(timeout=0)
        assert isinstance(raised.value, ConnectionError)
