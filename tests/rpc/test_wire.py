"""The bytes on the wire are a promise, and bad ones are counted and do nothing."""

import itertools
import random
import select
import struct
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiled
from tests.rpc import by_hand as w
from tests.rpc.by_hand import HandClient, HandServer, Seen, header, hello, step
from tests.rpc.places import address_of
from tests.support.waiting import wait_until

BODY = random.Random(1).randbytes(450)  # three pieces


@pytest.fixture
def stranger(daemon, far, server):
    with daemon.host.socket() as sock:
        yield HandClient(sock, address_of(far))


@pytest.fixture
def hand(stranger):
    return stranger.connect()


@pytest.fixture
def fake(daemon, near):
    """A server by hand, a real client of it, and a way to call without waiting."""
    with daemon.host.socket() as sock, ThreadPoolExecutor(1) as pool:
        server = HandServer(sock)
        with tiled.rpc.Client(near, server.address, window=4, peer_timeout=30) as client:
            yield server, client, lambda *call: pool.submit(client.call, *call)


def test_a_client_sends_exactly_these_bytes(fake):
    server, client, call = fake
    answer = call(0x7F, b"abc")
    server.accept()
    first = server.hello  # bytes 8 to 15 hold its random nonce, and 20 to 23 its session
    assert (first[:8], first[15] >> 6, first[16:20]) == (bytes(8), 1, bytes.fromhex("01 010000"))
    assert first[24:] == bytes.fromhex("0000000000000000 0400 c005 01000000")

    # type, length, session, and the index 0x1122334455667c00 under the packet type's two bits
    assert server.expect(0) == bytes.fromhex("7f 030000 0d0c0b0a 007c665544332211") + b"abc"
    server.send(0x7F, 2, server.FIRST + 1024, 2, b"ok")
    assert answer.result() == b"ok"

    answer, index = call(0xFE, bytes(0x010203 - 3) + b"end"), server.FIRST + 2048
    large = bytes.fromhex("fe 030201 0d0c0b0a 0080665544332251")
    assert server.expect(w.OFFER) == large + bytes.fromhex("09 000000 00000000")
    server.send(0xFE, 0x010203, index, 3, step(w.PULL, 0x030201, 328) + struct.pack("<Q", 0b100))
    assert (
        server.expect(w.PIECE) == large + bytes.fromhex("0b 010203 4a010000") + bytes(48) + b"end"
    )

    server.send(0xFE, 450, index, 3, step(w.OFFER))
    pull = "fe c20100 0d0c0b0a 0080665544332251 0a 000000 00000000 0700000000000000"
    assert server.expect(w.PULL) == bytes.fromhex(pull)
    for number in 2, 0, 1:
        server.send(0xFE, 450, index, 3, step(w.PIECE, 0, number) + BODY[200 * number :][:200])
    assert answer.result() == BODY
    about_session = bytes.fromhex("00 000000 0d0c0b0a 0080665544332251")
    assert server.expect(w.DONE) == about_session + bytes.fromhex("0c 000000 00000000")
    ping = server.expect(w.PING)  # bytes 17 to 19 count the attempts
    assert (ping[:17], ping[20:]) == (about_session + b"\x05", first[20:24])
    client.close()
    assert server.expect(w.CLOSE) == about_session + bytes.fromhex("08 000000 00000000")


def test_a_server_sends_exactly_these_bytes(stranger, server):
    to_us = bytes.fromhex("01 000000 4d000000 05000000000000c0")
    stranger.send(hello())
    challenge = stranger.sock.recv(100)
    assert (challenge[:24], len(challenge)) == (to_us + bytes.fromhex("02 010000 00000000"), 32)
    hand = stranger.connect()
    assert hand.welcome[:20] == to_us + bytes.fromhex("03 010000")
    assert hand.welcome[32:] == bytes.fromhex("0800 e000 60ea0000")

    index = hand.index(1, 7)
    hand.send(hand.small(index, b"hello"))
    assert hand.expect(0) == b"\x01\x05\0\0\x4d\0\0\0" + struct.pack("<Q", index + 2**63) + b"hello"

    index = hand.index(2)
    large = b"\x01\xc2\x01\0\x4d\0\0\0" + struct.pack("<Q", index + 2**63 + 2**62)
    hand.send(hand.control(index, 450, step(w.OFFER)))
    assert hand.expect(w.PULL) == large + bytes.fromhex("0a 000000 00000000 0700000000000000")
    for number in range(3):
        hand.send(hand.control(index, 450, step(w.PIECE, 0, number)) + BODY[200 * number :][:200])
    assert hand.expect(w.OFFER) == large + bytes.fromhex("09 000000 00000000")
    hand.send(hand.control(index, 450, step(w.PULL, 0, 1)) + struct.pack("<Q", 0b10))
    assert hand.expect(w.PIECE) == large + bytes.fromhex("0b 000000 02000000") + BODY[400:]

    server.handler(2)(lambda _: {}["key"])
    hand.send(hand.small(hand.index(3), b"", 2))
    failed = header(2, 15, 77, hand.index(3), 3) + bytes.fromhex("0d 010000 00000000")
    assert hand.expect(w.FAILED) == failed + b"KeyError: 'key'"
    about_session = header(0, 0, 77, hand.first, 3)
    assert hand.ping() == about_session + bytes.fromhex("06 000000 00000000")
    hand.send(hand.control(hand.first, 0, step(w.PING, 0x030201, 77), 0))
    assert hand.expect(w.PONG) == about_session + bytes.fromhex("06 010203 00000000")
    server.close()
    assert hand.expect(w.RESET) == about_session + bytes.fromhex("07 000000 04000000")


def test_another_version_is_refused_by_name(stranger, fake):
    stranger.send(hello(version=2))
    assert stranger.sock.recv(100) == header(0, 0, 77, 5, 3) + bytes.fromhex("04 010000 01000000")

    server, _, call = fake
    answer = call(1, b"")
    server.hear_hello()
    server.send(0, 0, server.nonce, 3, step(w.REFUSED, 9, 1))
    with pytest.raises(tiled.VersionMismatch, match="speaks version 9"):
        answer.result()


BAD = {
    "empty": ("malformed", lambda h: b""),
    "half a header": ("malformed", lambda h: h.small(h.index(3), b"")[:15]),
    "shorter than it says": ("malformed", lambda h: h.small(h.index(3), b"abc")[:-1]),
    "longer than it says": ("malformed", lambda h: h.small(h.index(3), b"abc") + b"d"),
    "above the session's size": ("malformed", lambda h: h.small(h.index(3), bytes(209))),
    "no step": ("malformed", lambda h: h.control(h.index(3), 450, b"")),
    "unknown step": ("malformed", lambda h: h.control(h.index(3), 450, step(14))),
    "step 0": ("malformed", lambda h: h.control(h.index(3), 0, step(0))),
    "a server's step": ("malformed", lambda h: h.control(h.index(2), 0, step(w.RESET))),
    "a small offer": ("malformed", lambda h: h.control(h.index(3), 208, step(w.OFFER))),
    "outside the window": ("malformed", lambda h: h.small(h.index(3, 8), b"x")),
    "pull of a small response": (
        "malformed",
        lambda h: h.control(h.index(2), 4, step(w.PULL)) + struct.pack("<Q", 1),
    ),
    "unknown session": ("unknown_session", lambda h: header(1, 0, h.session ^ 1, h.index(3), 0)),
    "old session": ("unknown_session", lambda h: header(1, 0, h.session ^ 2**31, h.index(3), 0)),
    "a response": ("unknown_session", lambda h: header(1, 0, h.session, h.index(3), 2)),
    "earlier index": ("stale", lambda h: h.small(h.index(1), b"x")),
    "before the first": ("stale", lambda h: h.small(h.index(-1, 1), b"x")),
    "guessed index": ("stale", lambda h: h.small(h.index(2**23), b"x")),
    "guessed close": ("stale", lambda h: h.control(h.index(2**23), 0, step(w.CLOSE))),
    "piece of nothing": ("stale", lambda h: h.control(h.index(3), 450, step(w.PIECE)) + bytes(200)),
}


@pytest.mark.parametrize("case", BAD)
def test_a_bad_packet_is_counted_and_gets_nothing(case, hand, server, runs):
    counter, make = BAD[case]
    hand.send(hand.small(hand.index(2), b"good"))
    answer, before = hand.expect(0), server.stats()
    hand.send(make(hand))
    hand.ping()
    assert server.stats() == before | {counter: before[counter] + 1}
    hand.send(hand.small(hand.index(2), b"good"))
    assert (hand.expect(0), runs) == (answer, [b"good"])


def test_a_session_belongs_to_one_address(daemon, far, hand, server, runs):
    with daemon.host.socket() as other:
        other.sendto(hand.small(hand.index(), b"x"), address_of(far))
        other.sendto(hand.control(hand.first, 0, step(w.CLOSE)), address_of(far))
        wait_until(lambda: server.stats()["unknown_session"] == 2)
    hand.ping()
    assert runs == []


def test_an_unknown_type_is_refused_before_its_body_is_pulled(hand, server):
    hand.send(hand.control(hand.index(), 1 << 20, step(w.OFFER), 9))
    assert hand.sock.recv(100) == header(9, 0, 77, hand.index(), 3) + step(w.FAILED, 2)
    assert (server.stats()["unknown_type"], server.stats()["message_bytes"]) == (1, 0)


def test_bad_pieces_and_pulls_touch_no_memory(hand, server, runs):
    def piece(number, data, length=450):
        hand.send(hand.control(hand.index(), length, step(w.PIECE, 0, number)) + data)

    hand.send(hand.control(hand.index(), 450, step(w.OFFER)))
    piece(0, BODY[:200])
    for number, size in (3, 200), (2**32 - 1, 200), (1, 199), (1, 201), (2, 200), (2, 0):
        piece(number, bytes(size))
    piece(1, bytes(200), length=451)
    piece(0, bytes(200))
    piece(1, BODY[200:400])
    piece(2, BODY[400:])
    hand.expect(w.OFFER)
    for first, wanted in (0, 0), (0, 0b1000), (3, 1), (2**32 - 1, 1), (0, 2**63):
        hand.send(
            hand.control(hand.index(), 450, step(w.PULL, 0, first)) + struct.pack("<Q", wanted)
        )
    hand.ping()
    assert (runs, server.stats()["malformed"], server.stats()["duplicates"]) == ([BODY], 12, 1)


def test_a_request_stays_done_after_its_slots_are_freed(hand, server, runs):
    hand.send(hand.small(hand.index(), b"once"))
    hand.expect(0)
    hand.ping(hand.index())
    assert server.stats()["slot_bytes"] == 0
    hand.send(hand.small(hand.index(), b"once"))
    hand.ping()
    assert (runs, server.stats()["stale"]) == ([b"once"], 1)


def test_a_replayed_session_does_not_run_a_request_again(hand, server, runs):
    hand.send(hello(hand.cookie))
    assert hand.sock.recv(100) == hand.welcome
    hand.send(request := hand.small(hand.index(), b"once"))
    hand.expect(0)
    hand.send(hand.control(hand.index(), 0, step(w.CLOSE)))
    wait_until(lambda: server.stats()["sessions"] == 0)
    hand.connect().send(request)
    hand.ping()
    assert runs == [b"once"]


def test_a_stranger_gets_no_more_than_it_sent_and_holds_nothing(daemon, far, stranger, server):
    with daemon.host.socket() as other:
        stolen = HandClient(other, address_of(far))
        stolen.send(hello())
        packets = [hello(other.recv(100)[24:]), hello(window=0), hello(size=127), hello() + b"x"]
    chance = random.Random(2)
    for packet_type in range(4):
        for code in range(15):
            whole = header(1, 0, 0, 5, packet_type) + step(code, chance.choice((1, 2)), 7)
            packets += [(whole + hello()[24:] + bytes(8))[:size] for size in (16, 23, 24, 32, 40)]
    packets += [hello(chance.randbytes(8), nonce=nonce) for nonce in range(300)]
    answered = set()
    for packet in packets:
        stranger.send(packet)
        stranger.send(hello(session=1234))  # answered last, so it marks the end
        back = []
        while Seen.of(answer := stranger.sock.recv(2000)).session != 1234:
            back.append(answer)
        assert sum(map(len, back)) <= len(packet)
        answered.update(Seen.of(answer).step for answer in back)
    assert answered >= {w.CHALLENGE, w.RESET}
    stats = server.stats()
    assert stats["sessions"] == stats["slot_bytes"] == stats["message_bytes"] == 0


def test_random_packets_in_a_session_leave_the_server_whole(hand, server, client):
    chance = random.Random(3)
    server.handler(2)(lambda request: bytes(len(request) * 7))
    for number in range(20_000):
        index = hand.index(number // 200 + chance.randrange(3), chance.randrange(4))
        length, request_type = chance.choice((0, 50, 209, 400, 1463, 50_000)), chance.randrange(3)
        code = chance.choice((0, w.OFFER, w.PULL, w.DONE, w.FAILED, *[w.PIECE] * 5))
        rest = chance.randbytes(chance.choice({w.PIECE: (200, 9), w.PULL: (8,)}.get(code, (0,))))
        rest = bytes([rest[0] & 3]) + bytes(7) if code == w.PULL else rest
        word = step(code, 0, chance.randrange(3))
        small = hand.small(index, bytes(length % 209), request_type)
        hand.send(hand.control(index, length, word, request_type) + rest if code else small)
        if number % 500 == 0:
            assert client.call(1, BODY * 9) == BODY * 9
    assert server.stats()["handled"] > 50
    client.close()
    hand.send(hand.control(hand.first, 0, step(w.CLOSE)))
    wait_until(lambda: server.stats()["sessions"] == 0)
    assert server.stats()["slot_bytes"] == server.stats()["message_bytes"] == 0


def test_a_client_ignores_bad_answers(daemon, fake):
    server, client, call = fake
    answer, index = call(1, b"x"), server.FIRST + 1024
    server.hear_hello()
    server.welcome(window=5)  # more than it asked for
    server.welcome(size=24)
    server.welcome()
    server.expect(0)
    server.send(1, 4, index, 2, b"bad")
    server.send(2, 3, index, 2, b"bad")
    server.send(1, 450, index, 3, step(w.PIECE) + bytes(200))
    server.send(1, 1, index, 3, step(w.PULL) + struct.pack("<Q", 1))
    server.send(1, 3, index + 1024, 2, b"bad")
    server.send(0, 0, 12345, 3, step(w.RESET, 0, 3))
    with daemon.host.socket() as other:
        other.sendto(header(1, 3, server.theirs, index, 2) + b"bad", server.peer)
        wait_until(lambda: client.stats()["unknown_session"])
    server.send(1, 4, index, 2, b"good")
    assert answer.result() == b"good"
    assert (client.stats()["malformed"], client.stats()["stale"]) == (6, 2)


def test_the_time_out_backs_off_under_loss_and_comes_back(fake):
    server, client, call = fake
    answer = call(1, b"x")
    began = time.monotonic()
    server.accept()
    for _ in range(11):
        server.expect(0)
    assert time.monotonic() - began > 0.005 * (4 + 1 + 2 + 4 + 8 + 16 + 32)
    slow = client.stats()["retransmit_after"]
    assert slow >= 0.005 * 64
    server.send(1, 0, server.FIRST + 1024, 2, b"")
    answer.result()

    turns = itertools.count(2)

    def is_quick_again():
        answer, index = call(1, b"y"), server.FIRST + 1024 * next(turns)
        while Seen.of(server.expect(0)).index != index:
            pass
        server.send(1, 0, index, 2, b"")
        answer.result()
        return client.stats()["retransmit_after"] < slow / 2

    wait_until(is_quick_again)


@pytest.mark.parametrize("asking", [w.PING, w.PULL], ids=["ping", "pull"])
def test_only_the_answer_to_the_latest_attempt_brings_the_time_out_back(fake, asking):
    """Under loss little is sent only once, so what was repeated must measure the path too."""
    server, client, call = fake
    call(1, b"x")
    server.accept()
    server.expect(0)
    index, pieces = server.FIRST + 1024, itertools.count()
    if asking == w.PULL:
        server.send(1, 200 * 60, index, 3, step(w.OFFER))

    def answer(attempt):
        if asking == w.PULL:
            server.send(1, 200 * 60, index, 3, step(w.PIECE, attempt, next(pieces)) + bytes(200))
        else:
            server.send(0, 0, server.FIRST, 3, step(w.PONG, attempt))
        before = client.stats()["malformed"]
        server.sock.sendto(b"", server.peer)  # once this is counted, the answer has been seen
        wait_until(lambda: client.stats()["malformed"] > before)
        return client.stats()["retransmit_after"]

    first = Seen.of(server.expect(asking)).detail
    server.expect(asking)
    wait_until(lambda: client.stats()["retransmit_after"] == 1.0)
    assert answer(first) == 1.0
    while select.select([server.sock], [], [], 0)[0]:
        server.sock.recv(2000)
    server.expect(asking)  # lost
    assert answer(Seen.of(server.expect(asking)).detail) < 1.0


def indices_in(packet):
    """Of a datagram of empty requests."""
    return [Seen.of(packet[at : at + 16]).index for at in range(0, len(packet), 16)]


def test_a_silent_server_is_not_sent_the_whole_window_again(daemon, near):
    with daemon.host.socket() as sock, ThreadPoolExecutor(1) as pool:
        server = HandServer(sock)
        with tiled.rpc.Client(near, server.address, peer_timeout=30) as client:
            pool.submit(client.call_many, 1, [b""] * 100)
            server.hear_hello()
            server.welcome(window=100)
            sent = []
            while len(sent) < 130:
                sent += indices_in(server.expect(0))
            assert len(set(sent[:100])) == 100 and len(set(sent[100:130])) < 30
            again = set()
            while len(again) < 100:  # once it answers pings, every call is repeated
                seen = Seen.of(packet := sock.recv(1000))
                if seen.step == w.PING:
                    server.send(0, 0, seen.index, 3, step(w.PONG))
                else:
                    again.update(indices_in(packet))


def test_a_receiver_asks_for_no_more_than_its_credits(daemon, far):
    with tiled.rpc.Server(far, credits=20) as server, daemon.host.socket() as sock:
        server.handler(1)(len)
        hand = HandClient(sock, address_of(far))
        server.start()
        hand.connect()
        hand.send(hand.control(hand.index(), 200 * 100, step(w.OFFER)))
        for attempt in range(3):  # it repeats itself, and never goes on
            assert hand.expect(w.PULL)[16:] == step(w.PULL, attempt) + struct.pack("<Q", 2**20 - 1)
