"""Gaps that wait, and fills that close them."""

import random
import socket
import threading

import pytest

import tiled
from tests.client.talk import Talk, example
from tests.feeds import itch
from tests.feeds.exchanges import drain, mold, pillar, pitch, receives
from tests.feeds.server import serving
from tests.support.daemon import running
from tests.support.needs import size
from tests.support.netns import Namespace
from tests.support.waiting import wait_until
from tiled.formats import MOLDUDP64, PILLAR, PITCH, MoldRequests

DAY = [b"message %d" % number for number in range(1, 3001)]


def line(*numbers, session=1):
    return [mold(number, [DAY[number - 1]], session) for number in numbers]


def numbers(feed):
    return [number for _, number, _ in drain(feed)]


def packets_of(chance, messages):
    first = 1
    while first <= len(messages):
        yield mold(first, some := messages[first - 1 : first - 1 + chance.randint(1, 8)])
        first += len(some)
    yield mold(first, [])


@pytest.mark.parametrize("is_shared", [False, True], ids=["each line its own", "the same"])
def test_with_one_in_a_hundred_lost_on_both_lines_no_gap_remains(feed_of, is_shared):
    chance = random.Random(1)
    day = [chance.randbytes(chance.randint(20, 50)) for _ in range(size(150_000, 10**6))]
    *sent, end = enumerate(packets_of(chance, day))
    lines = [[each for each in sent if chance.random() > 0.01] + [end] for _ in "ab"]
    lines[1] = lines[0] if is_shared else lines[1]
    with serving(day, lambda answer, *_: [answer] * (chance.random() > 0.01)) as server:
        recover = MoldRequests(server.address, timeout=0.2, tries=50)
        feed = feed_of(MOLDUDP64, *lines, recover=recover, start=1, memory=1 << 20)
        assert [data for some in receives(feed) for data in some.payloads()] == day
    assert feed.gaps == feed.pending == [] and feed.stats()["fills"]["wins"] > 200 * is_shared


def test_a_late_start_recovers_from_the_first_message_by_partial_answers(feed_of):
    with serving(DAY) as server:
        recover = MoldRequests(server.address, timeout=60, rate=200)
        feed = feed_of(MOLDUDP64, line(2999, 3000), recover=recover, start=1)
        assert [data for *_, data in drain(feed)] == DAY and not feed.gaps
    times, firsts, counts = zip(*server.requests, strict=True)
    assert firsts[0] == 1 and len(firsts) == len({*firsts}) == feed.stats()["requests"] > 25
    assert {first + count for first, count in zip(firsts, counts, strict=True)} == {2999}
    assert times[-1] - times[0] > 0.5 * len(times) / 200  # no faster than the rate


@pytest.mark.parametrize(
    ("start", "expected", "gaps"),
    [(12, [12, 13, 14], []), (7, [10, 11, 12, 13, 14], [(7, 3)]), (15, [], [])],
)
def test_start_follows_a_snapshot(feed_of, start, expected, gaps):
    feed = feed_of(MOLDUDP64, [mold(10, DAY[9:12]), *line(13, 14)], start=start)
    assert numbers(feed) == expected and feed.gaps == gaps


def test_a_request_is_repeated_until_it_is_answered(feed_of):
    with serving(DAY, lambda answer, *_: [answer] * (len(server.requests) > 2)) as server:
        recover = MoldRequests(server.address, timeout=0.02, tries=1000)
        feed = feed_of(MOLDUDP64, line(1, 4), recover=recover)
        assert numbers(feed) == [1, 2, 3, 4] and not feed.gaps
    assert [each[1:] for each in server.requests[:3]] == [(2, 2)] * 3


LIES = {
    "silence": lambda *_: [],
    "another session": lambda _, first, count: [mold(first, [b"lie"] * count, session=2)],
    "numbers that were delivered": lambda *_: [mold(1, [b"lie"])],
    "numbers that no line has shown": lambda *_: [mold(6, [b"lie"]), mold(7, [b"lie"])],
    "a huge number": lambda *_: [mold(2**64 - 1, [b"lie"] * 3)],
    "a wrong length": lambda answer, *_: [answer[:-1]],
    "a wrong count": lambda _, first, count: [mold(first, [b"lie"], count=count)],
    "no messages": lambda _, first, count: [mold(first + count, [])],
    "a flood of noise": lambda *_: [b"", b"x" * 19, bytes(60_000)] * 50,
}


@pytest.mark.parametrize("lie", LIES)
def test_a_server_that_is_silent_or_lies_ends_in_a_reported_gap(feed_of, lie):
    with serving(DAY, LIES[lie]) as server:
        recover = MoldRequests(server.address, timeout=0.02, tries=3)
        feed = feed_of(MOLDUDP64, line(1, 4, 5), recover=recover)
        assert drain(feed) == [(0, number, DAY[number - 1]) for number in (1, 4, 5)]
    assert feed.gaps == [(2, 2)] and feed.stats()["requests"] == 3


def test_a_server_that_is_not_there_ends_in_a_reported_gap(feed_of):
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as taken:
        taken.bind(("127.0.0.1", 0))
        taken.connect(taken.getsockname())  # so that the kernel refuses anyone else
        feed = feed_of(MOLDUDP64, line(1, 4), recover=MoldRequests(taken.getsockname(), 0.01))
        assert numbers(feed) == [1, 4] and feed.gaps == [(2, 2)]


def test_a_gap_before_a_new_session_is_asked_for_in_its_own(feed_of):
    with serving(DAY) as server:
        packets = [*line(1, 3), *line(1, 2, session=2)]
        feed = feed_of(MOLDUDP64, packets, recover=MoldRequests(server.address, 60))
        assert [row[:2] for row in drain(feed)] == [(0, 1), (0, 2), (0, 3), (1, 1), (1, 2)]


def test_a_gap_before_a_reset_is_not_filled_with_the_next_runs_messages(feed_of):
    again = [(10_000 + n, mold(n, [b"again"])) for n in (1, 2, 3)]
    feed = feed_of(MOLDUDP64, [*line(1, 3), *again], recover=lambda *_: None, patience=0.05)
    assert [data for *_, data in drain(feed)] == [DAY[0], DAY[2], *[b"again"] * 3]
    assert feed.gaps == [(2, 1)] and feed.gaps[0].run == 0


def test_pending_gaps_hold_later_messages_back_until_they_are_filled(feed_of):
    feed = feed_of(MOLDUDP64, line(1, 5, 8), patience=60)
    assert feed.recv_messages().sequences.tolist() == [1]
    assert not len(feed.recv_messages(0.02)) and feed.pending == [(2, 3), (6, 2)]
    feed.fill(memoryview(line(3)[0]))
    assert not len(feed.recv_messages(0)) and feed.pending == [(2, 1), (4, 1), (6, 2)]
    feed.fill(mold(1, DAY[:4]))
    messages = feed.recv_messages(0)
    assert messages.payloads() == DAY[1:5] and messages.lines.tolist() == [1, 1, 1, 0]
    (thread := threading.Timer(0.01, feed.fill, [mold(6, DAY[5:20])])).start()
    assert numbers(feed) == [6, 7, 8] and feed.pending == feed.gaps == []
    thread.join()


def test_a_function_is_asked_once_for_each_gap_of_each_stream(feed_of):
    def recover(first, count, stream):
        asked.append((stream, first, count))
        return [pitch(first, [b"filled"], stream=stream)]

    asked = []
    packets = [pitch(n, [b"live"], stream=unit) for unit, n in ((7, 1), (9, 4), (7, 3), (9, 5))]
    feed = feed_of(PITCH, packets, recover=recover, patience=0.05, start={9: 2})
    rows = [row for m in receives(feed) for row in zip(m.streams, m.sequences, strict=True)]
    assert sorted(rows) == [(7, 1), (7, 2), (7, 3), (9, 2), (9, 4), (9, 5)]
    assert sorted(asked) == [(7, 2, 1), (9, 2, 2)]
    assert feed.gaps == [(3, 1)] and feed.gaps[0].stream == 9


def test_a_function_that_raises_loses_no_message(feed_of):
    feed, found = feed_of(MOLDUDP64, line(1, 3), recover=lambda *_: 1 / 0, patience=0.01), []
    with pytest.raises(ZeroDivisionError):
        while True:
            found += feed.recv_messages().sequences.tolist()
    assert found + numbers(feed) == [1, 3] and feed.gaps == [(2, 1)]


def test_a_line_of_marked_retransmissions_fills_and_never_resets(feed_of):
    live = [(n, pillar(n, [b"x"])) for n in (5000, 5003)]
    again = [(3 * 10**6 + n, pillar(n, [b"y"], flag=15)) for n in (1, 2, 3, 5001, 5002)]
    feed = feed_of(PILLAR, live, again, patience=60)
    assert numbers(feed) == [5000, 5001, 5002, 5003] and not feed.stats()["resets"]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: {"recover": MoldRequests("host:1")}, r"\(host, port\)"),
        (lambda: {"recover": MoldRequests(("127.0.0.1", 1), timeout=0)}, "timeout must be above"),
        (lambda: {"recover": MoldRequests(("127.0.0.1", 1))}, "is for MOLDUDP64"),
        (lambda: {"start": {1: 1}}, "has one stream"),
        (lambda: {"start": -1}, "start must be at least 0"),
        (lambda: {"patience": float("nan")}, "patience must be"),
    ],
)
def test_bad_settings_are_refused(feed_of, make, cause):
    with pytest.raises(tiled.ConfigError, match=cause):
        feed_of(PILLAR, [], **make())


@pytest.fixture(scope="module")
def daemon():
    channels = [{"name": name, "ports": [port]} for name, port in (("a", 9000), ("b", 9001))]
    with Namespace() as host, running(host, channels) as daemon:
        yield daemon


def test_a_live_gap_waits_only_within_memory(daemon):
    with Talk(daemon) as talk, daemon.attach("a") as a:
        feed, found = tiled.feed(a, MOLDUDP64, patience=600, memory=1 << 19, start=1), []
        for first in range(2, 602, 50):
            talk.send(*(mold(number, [bytes(1000)]) for number in range(first, first + 50)))
            found += feed.recv_messages(0.01).sequences.tolist()
        wait_until(lambda: found.extend(feed.recv_messages(0.01).sequences) or len(found) == 600)
    assert found == [*range(2, 602)] and feed.gaps == [(1, 1)] and feed.stats()["overflows"] == 1


def test_time_alone_decides_a_doubt_on_a_live_line(daemon):
    with Talk(daemon) as talk, daemon.attach("a") as a:
        feed = tiled.feed(a, MOLDUDP64)
        talk.send(*line(2500, 2501))
        assert feed.recv_messages(20).sequences.tolist() == [2500, 2501]
        talk.send(*line(1, 2))
        messages = feed.recv_messages(20)
        assert (messages.run, messages.sequences.tolist()) == (1, [1, 2])


def test_the_example_recovers_gaps_and_keeps_the_best_prices(daemon):
    stock = b"ABC     "
    day = [
        itch.message(b"R", 5, stock),
        itch.message(b"A", 5, 1, b"B", 100, stock, 100_000),
        itch.message(b"A", 6, 2, b"B", 100, b"OTHER   ", 990_000),
        itch.message(b"F", 5, 3, b"S", 300, stock, 105_000),
        itch.message(b"A", 5, 4, b"B", 50, stock, 101_000),
        itch.message(b"U", 5, 4, 5, 70, 102_000),  # both lines lose this one and the next
        itch.message(b"A", 5, 6, b"S", 10, stock, 104_000),
        itch.message(b"E", 5, 5, 30),
        itch.message(b"D", 5, 6),
        itch.message(b"X", 5, 3, 100),
        itch.message(b"S", 0, b"C"),
    ]
    with Talk(daemon) as talk, serving(day) as server:
        address = "{}:{}".format(*server.address)
        with example(daemon, "best_prices.py", "ABC", address, "a", "b") as process:
            process.line()
            for port, having in (9000, (3, 4, 5, 8, 10)), (9001, (3, 5, 9, 10, 11)):
                talk.send(*(mold(n, [day[n - 1]]) for n in having), to=("127.0.0.1", port))
            *_, quote, recovered = process.finish().splitlines()
    assert quote == "bid 40 at 10.20, offer 200 at 10.50" and int(recovered.split()[0]) >= 2
