"""Small messages that share a datagram, and calls from and into arrays."""

import asyncio
import random
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest

import tiled
from tests.rpc.by_hand import REFUSED, HandClient, HandServer, header, hello, step
from tests.rpc.places import address_of

PACKING = OTHER_VERSION = 1


@pytest.fixture
def stranger(daemon, far, server):
    with daemon.host.socket() as sock:
        yield HandClient(sock, address_of(far))


def test_a_client_packs_what_is_ready(daemon, near):
    with daemon.host.socket() as sock, ThreadPoolExecutor(1) as pool:
        server = HandServer(sock)
        with tiled.rpc.Client(near, server.address, peer_timeout=30) as client:
            answers = pool.submit(client.call_many, 1, [bytes([each]) * 40 for each in range(6)])
            server.accept(window=8, features=PACKING)
            packets = [server.expect(0) for _ in range(2)]
            assert [len(packet) / 56 for packet in packets] == [4, 2]
            indices = [server.FIRST + 1024 * (each + 1) + each for each in range(6)]
            assert b"".join(packets) == b"".join(
                header(1, 40, server.SESSION, index, 0) + bytes([each]) * 40
                for each, index in enumerate(indices)
            )
            responses = [header(1, 1, server.theirs, index, 2) + b"!" for index in indices]
            sock.sendto(b"".join(responses), server.peer)
            assert answers.result() == [b"!"] * 6


def test_tasks_share_datagrams_and_the_first_waits_for_none(daemon, near):
    async def call_six(client, server):
        async def call(number):
            if number == 1:  # while this task keeps the loop
                assert server.expect(0)[16:] == bytes(40)
            await client.call_async(1, bytes([number]) * 40)

        tasks = [asyncio.create_task(call(number)) for number in range(6)]
        for _ in range(2):
            await asyncio.sleep(0)
        packets = []
        while not packets or packets[-1][-1] != 5:
            packets.append(server.expect(0))
        assert not any(task.done() for task in tasks)
        return [packet[16::56] for packet in packets]

    with daemon.host.socket() as sock, ThreadPoolExecutor(1) as pool:
        server = HandServer(sock)
        with tiled.rpc.Client(near, server.address, peer_timeout=30) as client:
            connected = pool.submit(client.connect)
            server.accept(window=8, features=PACKING)
            connected.result()
            client._link.timeout = 10**10  # so that nothing comes as a repeat
            assert asyncio.run(call_six(client, server)) == [b"\1\2\3\4", b"\5"]


def test_a_window_above_1024_has_a_wider_stride(daemon, far):
    with tiled.rpc.Server(far, window=3000) as server, daemon.host.socket() as sock:
        server.handler(1)(lambda request: request)
        server.start()
        hand = HandClient(sock, address_of(far)).connect(window=5000)
        assert hand.welcome[32:34] == (3000).to_bytes(2, "little") and hand.first % 4096 == 0
        for index in (hand.first + 4096 * 9 + 1029, hand.first + 4096 + 5):  # two slots
            hand.send(hand.small(index, b"x"))
            assert sock.recv(100) == header(1, 1, 77, index, 2) + b"x"
        hand.send(hand.small(hand.first + 4096 + 3000, b"x"))
        hand.ping()
        assert (server.stats()["handled"], server.stats()["malformed"]) == (2, 1)


def test_calls_fill_the_widest_window(near, far):
    seen = []
    with (
        tiled.rpc.Server(far, window=16384) as server,
        tiled.rpc.Client(near, address_of(far), window=16384) as client,
    ):
        server.handler(1)(lambda request: seen.append(client._link.in_flight) or request)
        server.start()
        numbers = np.arange(50_000)
        assert (client.call_many(1, numbers, out=np.empty_like(numbers)) == numbers).all()
    assert (len(seen), max(seen)) == (50_000, 16384)


def test_a_packed_datagram_whose_lengths_do_not_add_up_runs_nothing(stranger, server, runs):
    hand = stranger.connect(features=PACKING)
    assert hand.welcome[0] == PACKING
    first, second = (hand.small(hand.index(slot=slot), b"call %d" % slot) for slot in (0, 1))
    elsewhere = header(1, 0, hand.session ^ 1, hand.index(slot=2), 0)
    bad = [second[:-1], second + b"x", second[:15], elsewhere, hand.control(hand.first, 0, b"")]
    for rest in bad:
        hand.send(first + rest)
    hand.ping()
    assert (server.stats()["malformed"], runs) == (len(bad), [])

    hand.send(first + second + first)
    answers = b""
    while b"call 1" not in answers:
        answers += hand.sock.recv(2000)
    assert runs == [b"call 0", b"call 1"] and server.stats()["duplicates"] == 1


def test_a_hello_without_packing_is_refused_as_another_version(stranger, server):
    stranger.send(hello(features=0))
    assert stranger.sock.recv(100)[16:] == step(REFUSED, 1, OTHER_VERSION)
    assert server.stats()["sessions"] == 0


def test_rows_go_out_and_come_back(client, server):
    records = np.zeros(5000, [("number", ">u4"), ("price", "f8")])
    records["number"] = range(5000)
    out = np.empty_like(records)
    assert client.call_many(1, records, out=out) is out and (out == records).all()
    assert client.stats()["packed"] > 4000 and server.stats()["packed"] > 1000

    large = np.random.default_rng(1).random((6, 2000))[::2]
    assert (asyncio.run(client.call_many_async(1, large, out=np.empty((3, 2000)))) == large).all()
    assert client.call_many(1, large) == [row.tobytes() for row in large]


def test_responses_of_other_lengths(client):
    out, lengths = np.zeros((4, 2000), np.uint8), np.zeros(4, np.int64)
    requests = [b"", b"abc", b"\1" * 1999, b"\2" * 2001]
    with pytest.raises(tiled.ProtocolError, match="length"):
        client.call_many(1, requests, out=out, lengths=lengths)
    assert lengths.tolist() == [0, 3, 1999, -1]
    assert out.sum(axis=1).tolist() == [0, sum(b"abc"), 1999, 0]
    with pytest.raises(tiled.ProtocolError, match="length"):
        client.call_many(1, [b"short"], out=out[:1])


def test_arrays_that_do_not_fit_are_refused_before_any_call(client, runs):
    rows = np.zeros((3, 4))
    for options, text in (
        ({"out": rows[:2]}, "2 rows for 3"),
        ({"out": rows[:, ::2]}, "C-contiguous"),
        ({"out": np.empty(3, object)}, "numbers or records"),
        ({"out": rows, "lengths": np.zeros(3, np.int32)}, "3 int64s"),
        ({"lengths": np.zeros(3, np.int64)}, "Give out"),
        ({"out": rows, "return_exceptions": True}, "look for -1"),
    ):
        with pytest.raises((TypeError, ValueError), match=text):
            client.call_many(1, rows, **options)
    assert not runs


def test_a_compiled_handler_reuses_buffers_but_never_a_python_handlers(client, server):
    kept, chance = b"kept by the program" * 9, random.Random(1)
    server.handler(2)(numba.njit(lambda request: np.concatenate((request, request))[1:]))
    server.handler(3)(lambda _: kept)
    for _ in range(20):
        requests = [chance.randbytes(chance.choice((0, 1, 50, 900, 2000))) for _ in range(30)]
        assert client.call_many(2, requests) == [(each * 2)[1:] for each in requests]
        assert client.call_many(3, requests[:9]) == [bytearray(b"kept by the program") * 9] * 9


def test_calls_that_share_a_job_end_and_are_given_up_each_by_itself(daemon, near):
    async def main(client, server):
        def answer(*numbers):
            for number in numbers:
                sock.sendto(
                    header(1, 1, server.theirs, indices[number], 2) + b"%d" % number, server.peer
                )

        timeouts = [None, None, None, None, None, 0.01, None]
        tasks = [
            asyncio.create_task(client.call_async(1, b"%d" % n, t)) for n, t in enumerate(timeouts)
        ]
        await asyncio.sleep(0)
        tasks[4].cancel()  # before its job is made
        for _ in range(3):
            await asyncio.sleep(0)
        assert len(client._endpoint.jobs) <= 3  # the first call, and one for each time-out
        indices = {}
        while len(indices) < 6:
            packet = server.expect(0)
            for at in range(0, len(packet), 17):
                indices[int(packet[at + 16 : at + 17])] = int.from_bytes(
                    packet[at + 8 : at + 16], "little"
                )
        assert 4 not in indices
        answer(3)
        assert await tasks[3] == b"3" and not tasks[1].done()
        with pytest.raises(tiled.Timeout):
            await tasks[5]
        tasks[2].cancel()
        await asyncio.wait([tasks[2]])
        assert client.stats()["in_flight"] == 3
        answer(6, 2, 1, 0)
        assert await asyncio.gather(tasks[0], tasks[1], tasks[6]) == [b"0", b"1", b"6"]
        assert not client._endpoint.jobs and not client._endpoint.drivers

    with daemon.host.socket() as sock, ThreadPoolExecutor(1) as pool:
        server = HandServer(sock)
        with tiled.rpc.Client(near, server.address, peer_timeout=30) as client:
            connected = pool.submit(client.connect)
            server.accept(window=8)
            connected.result()
            client._link.timeout = 10**10  # so that nothing comes as a repeat
            asyncio.run(main(client, server))
