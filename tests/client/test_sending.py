"""sendto, send_batch and reply."""

import errno
import re
import signal
import socket

import numpy as np
import pytest

import tiled
from tests.client.talk import Talk, numbered
from tests.support.daemon import PORT, running
from tests.support.providers import PROVIDERS, rig_for
from tests.support.waiting import wait_until
from tiled.supervisor.resources.run_dir import clean

ROWS = np.arange(12, dtype="u1").reshape(3, 4)
BYTES = [bytes(row) for row in ROWS]


def test_sendto_takes_any_buffer_and_chooses_the_source(channel, talk):
    for data in b"abcd", bytearray(b"abcd"), memoryview(b"abcd"), np.frombuffer(b"abcd", "u2"):
        assert channel.sendto(data, talk.address) == 4
        assert talk.socket.recvfrom(100) == (b"abcd", ("127.0.0.1", 9000))
    sources = {("127.0.0.9", 9001): ("127.0.0.9", 9001), ("", 9001): ("127.0.0.1", 9001)}
    for source, seen in {**sources, "127.0.0.8": ("127.0.0.8", 9000)}.items():
        assert channel.sendto(b"", list(talk.address), source=source) == 0
        assert talk.socket.recvfrom(100) == (b"", seen)


@pytest.mark.parametrize(
    ("payloads", "lengths", "sent"),
    [
        ([b"a", bytearray(), memoryview(b"bc"), ROWS[1]], None, [b"a", b"", b"bc", BYTES[1]]),
        (iter(BYTES), None, BYTES),
        (ROWS, None, BYTES),
        (ROWS, [4, 0, 1], [BYTES[0], b"", b"\x08"]),
        (ROWS[:1], [2], [b"\0\1"]),
        (ROWS.T[::2], None, [b"\0\4\x08", b"\2\6\x0a"]),
        (ROWS.view("u2, u2")[:, 0], None, BYTES),
        (ROWS[:, :0], None, [b""] * 3),
        (ROWS[:0], None, []),
        ([], None, []),
    ],
)
def test_every_form_of_a_batch(channel, talk, payloads, lengths, sent):
    assert channel.send_batch(payloads, talk.address, lengths=lengths) == len(sent)
    assert talk.receive(len(sent)) == sent and talk.hears_nothing_else(channel)


def test_one_address_each_and_replies(channel, talk, talk6):
    talk.send(b"four", to=("127.0.0.7", 9001))
    talk6.send(b"six")
    batch = channel.recv_batch()
    assert channel.reply(batch) == 2
    channel.reply(batch, [b"a", b"b"])
    channel.reply(batch, ROWS[:2], lengths=[1, 2])
    channel.send_batch([b"c", b"d"], [batch.source(0), talk6.address])
    channel.send_batch([b"e", b"f"], batch.sources)
    answers = [(data, ("127.0.0.7", 9001)) for data in (b"four", b"a", b"\0", b"c")]
    assert [talk.socket.recvfrom(100) for _ in range(5)] == [*answers, (b"e", talk.to)]
    assert talk6.receive(5) == [b"six", b"b", b"\4\5", b"d", b"f"]


NOT_ADDRESSES = [
    *[None, "127.0.0.1:9", (), ("127.0.0.1",), ("example.test", 9), (b"\xff", 9), ("", 9), (1, 9)],
    *[("127.0.0.1", port) for port in (0, -1, 65536, "9", 9.5, None)],
    *[("0.0.0.0", 9), ("::", 9), ("1.2.3", 9), ("fe80::1%none", 9), ("127.0.0.1\0", 9)],
]


def test_a_mistake_raises_and_sends_nothing(channel, talk):
    large, to = bytes(channel.max_datagram + 1), talk.address
    talk.send(b"one")
    batch = channel.recv_batch()
    for address in NOT_ADDRESSES:
        with pytest.raises(tiled.BadAddress):
            channel.sendto(b"x", address)
        with pytest.raises(tiled.BadAddress):
            channel.send_batch([b"x", b"y"], [to, address])
    nowhere = batch.sources
    nowhere["ip"] = 0
    mistakes = {
        tiled.PayloadTooLarge: [
            lambda: channel.sendto(large, to),
            lambda: channel.send_batch([b"x", large], to),
            lambda: channel.send_batch(np.zeros((2, 70_000), "u1"), to, lengths=[1, len(large)]),
            lambda: channel.reply(batch, [large]),
        ],
        tiled.BadAddress: [
            lambda: channel.sendto(b"x", to, source=("127.0.0.1", 9002)),
            lambda: channel.sendto(b"x", to, source="::1"),
            lambda: channel.send_batch([b"x", b"y"], [to]),
            lambda: channel.send_batch([b"x"], nowhere),
            lambda: channel.send_batch([b"x"], batch.sources, source="::1"),
        ],
        TypeError: [
            lambda: channel.sendto("text", to),
            lambda: channel.send_batch(b"bytes", to),
            lambda: channel.send_batch([b"x", "text"], to),
            lambda: channel.send_batch(np.array([[b"x"]], object), to),
            lambda: channel.reply([b"x"]),
            lambda: channel.reply(batch, lengths=[1]),
        ],
        ValueError: [
            lambda: channel.reply(batch, [b"x", b"y"]),
            lambda: channel.send_batch(ROWS, to, lengths=[1, 2, 5]),
            lambda: channel.send_batch(ROWS, to, lengths=[1, 2, -1]),
            lambda: channel.send_batch(ROWS, to, lengths=[1]),
        ],
    }
    for error, calls in mistakes.items():
        for call in calls:
            with pytest.raises(error) as raised:
                call()
            assert error is not tiled.PayloadTooLarge or raised.value.errno == errno.EMSGSIZE
    assert talk.hears_nothing_else(channel) and not channel.send_drops


def test_roles_refuse_what_they_cannot_do(shared, talk):
    with shared.attach(observe=True) as observer, shared.attach(send_only=True) as sender:
        with pytest.raises(tiled.AccessDenied, match="observer"):
            observer.sendto(b"x", talk.address)
        with pytest.raises(tiled.AccessDenied, match="send_only"):
            sender.recvfrom()
        assert talk.hears_nothing_else(sender)


def test_a_full_ring_times_out_with_the_count_and_close_sends_the_rest(shared, talk):
    packets = numbered(600, size=1400)
    with shared.bind(send_rate=2000) as paced:
        with pytest.raises(TimeoutError) as raised:
            paced.send_batch(packets, talk.address, timeout=0)
        assert 0 < raised.value.sent < 600
        for packet in packets[raised.value.sent :]:
            paced.sendto(packet, talk.address)
    assert talk.receive(600) == packets


def test_what_has_no_route_is_counted(channel):
    channel.sendto(b"x", ("192.0.2.99", 9))
    channel.flush()
    assert channel.send_drops == {"no_route": 1}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_link_local_addresses_carry_their_interface(provider):
    with rig_for(provider) as rig, running(rig) as daemon, rig.host.entered():
        ours, theirs = (
            re.search(r"fe80[\w:]+", host.ip(f"address show dev {name}"))[0]
            for host, name in ((rig.host, rig.interface), (rig.peer, rig.wire))
        )
        with rig.peer.entered():
            wire = socket.if_nametoindex(rig.wire)
        with daemon.attach() as channel, rig.peer.socket(socket.AF_INET6) as client:
            client.sendto(b"question", (ours, PORT, 0, wire))
            batch = channel.recv_batch(timeout=10)
            address, index = batch.source(0), socket.if_nametoindex(rig.interface)
            assert address == (f"{theirs}%{rig.interface}", client.getsockname()[1])
            assert address.local == (f"{ours}%{rig.interface}", PORT)
            assert list(batch.sources["scope"]) == [index]
            for form in address, tuple(address), (theirs, address[1], 0, index):
                channel.sendto(b"answer", form)
                assert client.recvfrom(100) == (b"answer", (ours, PORT, 0, wire))


@pytest.mark.parametrize("keeps_memory", [True, False])
def test_what_is_sent_in_an_outage_leaves_once_afterwards(host, keeps_memory):
    with running(host) as daemon, Talk(daemon) as talk, daemon.attach() as channel:
        assert talk.hears_nothing_else(channel)
        daemon.settled_books()
        daemon.stop(signal.SIGKILL)
        if not keeps_memory:
            clean(daemon.run_dir)
        channel.send_batch(numbered(100), talk.address)
        daemon.start()
        channel.flush()
        assert talk.receive(100) == numbered(100) and talk.hears_nothing_else(channel)


def test_a_long_list_may_mix_kinds_of_buffer_and_each_is_released(channel, talk):
    packets, kinds = numbered(200), (bytes, bytearray, memoryview)
    buffers = [kinds[number % 3](packet) for number, packet in enumerate(packets)]
    assert channel.send_batch(buffers, talk.address) == 200
    assert talk.receive(200) == packets
    for buffer in buffers[1::3]:
        buffer.clear()  # a BufferError if it is still held


def test_a_sender_notices_that_a_busy_tile_was_killed():
    """Such a tile has not asked for the doorbell, so nothing fails."""
    with rig_for("socket", wait="spin") as rig, running(rig) as daemon, Talk(daemon) as talk:
        channel = daemon.attach(send_only=True)
        assert talk.hears_nothing_else(channel)
        daemon.stop(signal.SIGKILL)
        wait_until(lambda: channel.sendto(b"x", talk.address) and channel.outages)
        channel._port.close(flush=False)
