"""Requests written from docs/wire.md, good and bad. The exporter trusts none of them."""

import hashlib
import hmac
import random
import struct

import pytest

import tiled
from tests.rpc import by_hand as w
from tests.rpc.places import address_of

LIST, CONNECT, DISCONNECT, LOCATE, SIGNAL, CHECK, GET, PUT = range(248, 256)
MALFORMED, OTHER_VERSION, _, DENIED, NOT_CONNECTED, OUT_OF_RANGE, UNBOUND = range(16, 23)
KEY = bytes(range(16))
SHOWN = hmac.digest(KEY, b"tiled.segments\x07\0\0\0\x03", hashlib.sha256)[:16]
CONNECT_REQUEST = bytes.fromhex("01000000 07000000 03000000") + SHOWN


def ranges(*pairs):
    return struct.pack("<I", len(pairs)) + b"".join(struct.pack("<QQ", *pair) for pair in pairs)


@pytest.fixture
def guarded():
    """The segment is the middle third."""
    return bytearray(b"." * 3000)


@pytest.fixture
def segment(exporter, guarded):
    return exporter.create(memoryview(guarded)[1000:2000]).publish(7, {"127.0.0.1": "rw"}, key=KEY)


@pytest.fixture
def client(importer, segment):
    return importer.client


@pytest.fixture
def ticket(client):
    return client.call(CONNECT, CONNECT_REQUEST)[:20]


def status_of(client, request_type, request):
    (result,) = client.call_many(request_type, [request], return_exceptions=True)
    return 0 if isinstance(result, bytes) else int(str(result).split("status ")[1][:2])


def test_requests_have_exactly_these_bytes(client, segment, guarded, far):
    assert client.call(LIST, b"\1\0\0\0") == bytes.fromhex("07000000 0300 0100 e803000000000000")
    answer = client.call(CONNECT, CONNECT_REQUEST)
    ticket = answer[:20]
    assert answer[20:] == bytes.fromhex("03000000 e803000000000000")
    two = "02000000 0100000000000000 0200000000000000 e703000000000000 0100000000000000"
    assert client.call(PUT, ticket + bytes.fromhex(two) + b"abc") == b""
    assert (guarded[1000:1004], guarded[1998:2001]) == (b".ab.", b".c.")
    assert client.call(GET, ticket + bytes.fromhex(two)) == b"abc"
    assert client.call(CHECK, ticket + bytes.fromhex(two + "02000000")) == b""

    signals = []
    segment.on_signal(lambda payload, _: signals.append(payload), ["127.0.0.1"])
    client.call(SIGNAL, ticket + bytes.fromhex("0200000000000000") + b"second")
    assert status_of(client, SIGNAL, ticket + bytes.fromhex("0100000000000000") + b"first")
    assert signals == [b"second"]
    expected = f"tiled-segment://127.0.0.1:{far.ports[0]}/7/rw/{SHOWN.hex()}"
    assert segment.descriptor("127.0.0.1") == expected
    assert client.call(DISCONNECT, ticket) == b""
    assert status_of(client, GET, ticket + ranges()) == NOT_CONNECTED
    assert status_of(client, CONNECT, b"\2" + CONNECT_REQUEST[1:]) == OTHER_VERSION


def test_a_bad_put_is_refused_and_changes_nothing(near, far, client, ticket, segment, guarded):
    good = ranges((0, 1)) + b"x"
    segment.unbind(500, 1)
    for status, request in [
        (MALFORMED, b""),
        (MALFORMED, ticket + b"\xff\xff\xff\xff" + bytes(64)),
        (MALFORMED, ticket + good[:-1]),
        (MALFORMED, ticket + good + b"y"),
        (NOT_CONNECTED, b"\xff\xff\xff\xff" + ticket[4:] + good),
        (NOT_CONNECTED, b"\5" + bytes(19) + good),
        (NOT_CONNECTED, ticket[:4] + bytes(8) + ticket[12:] + good),
        (NOT_CONNECTED, ticket[:12] + bytes(8) + good),
        (OUT_OF_RANGE, ticket + ranges((0, 1), (1000, 1)) + b"xy"),
        (OUT_OF_RANGE, ticket + ranges((999, 2)) + b"xy"),
        (OUT_OF_RANGE, ticket + ranges((2**64 - 1, 2)) + b"xy"),
        (OUT_OF_RANGE, ticket + ranges((0, 3), (5, 2**64 - 1)) + b"xy"),
        (OUT_OF_RANGE, ticket + ranges((2**63 - 1, 2**63 - 1))),
        (UNBOUND, ticket + ranges((0, 1), (499, 2)) + b"xyz"),
    ]:
        assert status_of(client, PUT, request) == status, request
    with tiled.rpc.Client(near, address_of(far)) as other_session:
        assert status_of(other_session, PUT, ticket + good) == NOT_CONNECTED
        assert status_of(other_session, DISCONNECT, ticket) == NOT_CONNECTED
    assert status_of(client, GET, ticket + ranges(*[(0, 500)] * 40_000)) == MALFORMED
    segment.republish({"127.0.0.1": "r"})
    assert status_of(client, PUT, ticket + good) == DENIED
    assert guarded == b"." * 3000 and segment.stats()["refused"] == 10


def test_random_requests_stay_inside_the_segment(client, ticket, guarded):
    chance, edges = random.Random(1), (0, 1, 999, 1000, 1001, 2**63, 2**64 - 1)
    guarded[:1000] = guarded[2000:] = b"!" * 1000
    for request_type in LIST, CONNECT, LOCATE, SIGNAL, CHECK, GET, PUT:
        requests = []
        for _ in range(2000):
            pairs = [chance.choices(edges, k=2) for _ in range(chance.randrange(3))]
            whole = ticket + ranges(*pairs) + bytes(sum(length for _, length in pairs) % 3000)
            requests.append(whole[: chance.choice((None, 20 + 4 + 16 * len(pairs), 36, 9))])
        for result in client.call_many(request_type, requests, return_exceptions=True):
            assert not isinstance(result, tiled.rpc.RemoteError)
            assert not (request_type == GET and isinstance(result, bytes) and b"!" in result)
    assert guarded[:1000] == guarded[2000:] == b"!" * 1000 and guarded[1000:2000] == bytes(1000)


def test_memory_that_is_unbound_during_a_get_is_not_read_again(daemon, far, segment, guarded):
    with daemon.host.socket() as sock:
        hand = w.HandClient(sock, address_of(far)).connect()
        hand.send(hand.small(hand.index(1), CONNECT_REQUEST, CONNECT))
        hand.send(hand.small(hand.index(2), hand.expect(0)[16:36] + ranges((0, 1000)), GET))
        hand.expect(w.OFFER)
        segment.unbind()
        guarded[:] = b"!" * 3000
        hand.send(hand.control(hand.index(2), 1000, w.step(w.PULL), GET) + struct.pack("<Q", 1))
        assert hand.expect(w.PIECE)[24:] == b"." * 200
