"""Exactly once, whatever the network does."""

import hashlib
import random
import struct

import pytest

import tiled
from tests.rpc.places import across_a_bad_network
from tests.support.needs import size
from tests.support.programs import program
from tests.support.providers import PROVIDERS

NOISE = random.Random(1).randbytes(1 << 20)

# A request is its number, the length of the response that it wants, and noise.
SERVER = """
import collections, hashlib, struct
server, runs = tiled.rpc.Server(tiled.attach("test")), collections.Counter()

@server.handler(1)
def answer(request):
    number, length = struct.unpack_from("<II", request)
    runs[number] += 1
    return hashlib.shake_128(request).digest(length)

server.start()
print("ready")
input()
print(len(runs), max(runs.values()), server.stats()["duplicates"], server.stats()["stale"])
"""


def a_size(chance):
    kind = chance.random()
    return chance.randrange(300_000 if kind < 0.001 else 10_000 if kind < 0.05 else 1500)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_calls_run_exactly_once_under_loss_duplication_and_reordering(provider):
    count, chance = size(100_000 if provider == "socket" else 10_000, 100_000), random.Random(2)
    with (
        across_a_bad_network(provider, seed=3) as (serving, calling, address),
        program(serving, SERVER) as server,
        calling.attach() as channel,
        tiled.rpc.Client(channel, address, peer_timeout=60) as client,
    ):
        assert server.line() == "ready"
        lengths = [a_size(chance) for _ in range(count)]
        requests = [
            struct.pack("<II", number, length) + NOISE[number : number + a_size(chance)]
            for number, length in enumerate(lengths)
        ]
        responses = client.call_many(1, requests)
        for request, length, response in zip(requests, lengths, responses, strict=True):
            assert response == hashlib.shake_128(request).digest(length)
        assert client.stats()["packed"] > count / 20
        server.tell()
        distinct, most, duplicates, stale = map(int, server.line().split())
    assert (distinct, most) == (count, 1)
    assert duplicates > count / 20 and stale > 0
