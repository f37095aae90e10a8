"""DSCP and ECN, in and out, on every path."""

import socket
from socket import AF_INET

import numpy as np
import pytest
from numba import njit

from tests.routing.traffic import reach_fast_path
from tests.support.daemon import PORT, running
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER

VALUES = [0, 1, 2, 3, 0x2B, 0xB8, 0xFF]


@pytest.fixture(scope="module", params=PROVIDERS)
def shared(request):
    with rig_for(request.param) as rig, running(rig, dscp=10) as daemon:
        yield rig, daemon


def marking_socket(host, family):
    made = host.socket(family)
    level, name = (0, socket.IP_RECVTOS) if family == AF_INET else (41, socket.IPV6_RECVTCLASS)
    made.setsockopt(level, name, 1)
    return made


def send_marked(made, address):
    level, name = (0, socket.IP_TOS) if made.family == AF_INET else (41, socket.IPV6_TCLASS)
    for value in VALUES:
        made.sendmsg([b"marked"], [(level, name, value.to_bytes(4, "little"))], 0, address)


def marks_at(made, count):
    return [made.recvmsg(100, 64)[1][0][2][0] for _ in range(count)]


def marks_in(channel, then=lambda batch: None):
    found = []
    while len(found) < len(VALUES):
        found += (batch := channel.recv_batch(timeout=20)).tos.tolist()
        assert batch
        then(batch)
    return found


@pytest.mark.parametrize("family", HOST)
@pytest.mark.parametrize("from_afar", [True, False])
def test_a_socket_and_a_channel_see_each_others_marks(shared, family, from_afar):
    rig, daemon = shared
    to = HOST[family], PORT
    with (
        daemon.attach() as channel,
        marking_socket(rig.peer if from_afar else rig.host, family) as other,
    ):
        if from_afar and rig.path == "fast":
            reach_fast_path(daemon, other, to, channel)
        send_marked(other, to)
        assert marks_in(channel, lambda batch: channel.reply(batch, tos=batch.tos ^ 1)) == VALUES
        assert marks_at(other, len(VALUES)) == [value ^ 1 for value in VALUES]

        back = (PEER if from_afar else HOST)[family], other.getsockname()[1]
        channel.send_batch([b"each"] * len(VALUES), back, tos=VALUES)
        channel.send_batch(np.zeros((2, 100), np.uint8), [back] * 2, tos=2)
        channel.sendto(b"one", back, tos=0)
        channel.sendto(b"the channel's", back)
        assert marks_at(other, len(VALUES) + 4) == [*VALUES, 2, 2, 0, 10 << 2]


@pytest.mark.parametrize("family", HOST)
def test_marks_pass_from_ring_to_ring(shared, family):
    with shared[1].attach() as channel, shared[1].bind() as sender:
        sender.send_batch([b""] * len(VALUES), (HOST[family], PORT), tos=np.array(VALUES))
        assert marks_in(channel) == VALUES


@njit
def answer_thrice(channel):
    batch = channel.recv_batch(1, 20.0)
    channel.reply(batch, tos=batch.tos(0))
    channel.sendto(batch.payload(0), batch.source(0), tos=batch.tos(0) ^ 1)
    channel.send_batch(np.zeros((1, 8), np.uint8), batch.source(0), tos=batch.tos(0) ^ 2)
    return channel.upstream_lost


def test_compiled_code_reads_and_sets_them(shared):
    rig, daemon = shared
    with daemon.attach() as channel, marking_socket(rig.host, AF_INET) as other:
        send_marked(other, (HOST[AF_INET], PORT))
        for value in VALUES:
            assert answer_thrice(channel) == 0
            assert marks_at(other, 3) == [value, value ^ 1, value ^ 2]


@pytest.mark.parametrize("tos", [-1, 256, 1.0, "1", [1], [1, 2, 3], [1, 256]])
def test_a_bad_tos_is_refused(shared, tos):
    _, daemon = shared
    with daemon.attach() as channel, pytest.raises(ValueError, match="tos must be"):
        channel.send_batch([b"a", b"b"], (PEER[AF_INET], 7000), tos=tos)
