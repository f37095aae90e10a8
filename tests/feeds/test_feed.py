"""Arbitration between lines."""

import random
import struct
import time
from contextlib import ExitStack

import numpy as np
import pytest
from scapy.layers.rtp import RTP, RTPExtension

import tiled
from tests.captures.files import START, channel_of, tshark
from tests.client.talk import Talk, example
from tests.feeds.exchanges import drain, iex, mdp3, mold, rtp
from tests.support.daemon import running
from tests.support.needs import size
from tests.support.netns import Namespace
from tiled import formats
from tiled.formats import IEX_TP, MDP3, MOLDUDP64


@pytest.fixture
def feed_of(tmp_path):
    with ExitStack() as stack:

        def make(how, *lines, **options):
            stack.close()
            channels = [channel_of(tmp_path / str(n), line) for n, line in enumerate(lines)]
            return tiled.feed([*map(stack.enter_context, channels)], how, **options)

        yield make


def one(number, session=1):
    return mold(number, [b"%d" % number], session)


def numbers(feed):
    return [number for _, number, _ in drain(feed)]


def test_each_message_comes_once_from_the_line_that_had_it_first(feed_of):
    a = [(0, mold(1, [b"a", b"bb"])), (20, mold(5, [b"e"])), (30, mold(7, [b"g", b""]))]
    b = [(5, mold(1, [b"a"])), (25, mold(2, [b"bb", b"c", b"d"])), (9000, mold(6, [b"late"]))]
    feed = feed_of(MOLDUDP64, a, b)
    messages = feed.recv_messages()
    assert messages.payloads() == [b"a", b"bb", b"c", b"d", b"e"]
    assert messages.lines.tolist() == [0, 0, 1, 1, 0] and messages.lengths.sum() == 6
    assert ((messages.timestamps - START) // 1000).tolist() == [0, 0, 25, 25, 20]
    assert messages[messages.lengths == 2].records(">u2").tolist() == [0x6262]
    assert messages.headers(">u8", 10).tolist() == [1, 1, 2, 2, 5]
    with pytest.raises(tiled.ShortPacket):
        messages.records(">u2")
    assert drain(feed) == [(0, 7, b"g"), (0, 8, b"")] and feed.gaps == [(6, 1)]
    counts = [(line["wins"], line["duplicates"], line["gaps"]) for line in feed.stats()["lines"]]
    assert counts == [(3, 0, 2), (1, 2, 1)]
    with pytest.raises(tiled.StaleBatch):
        messages.payloads()


def test_heartbeats_and_the_end_of_a_session_show_a_gap_at_the_tail(feed_of):
    line = [one(1), mold(2, []), mold(4, []), (9000, one(4)), (9001, mold(7, [], count=0xFFFF))]
    feed = feed_of(MOLDUDP64, line)
    assert numbers(feed) == [1, 4] and feed.gaps == [(2, 2), (5, 2)]
    assert feed.stats()["lines"][0]["heartbeats"] == 3 and feed.stats()["missing"] == 4


@pytest.mark.parametrize(
    "odd",
    [
        one(10**15),
        one(2**64 - 5),
        one(3, session=9),
        one(5)[:-1],
        one(5)[:19],
        mold(5, [], count=9),
    ],
)
def test_one_wild_or_lying_packet_changes_nothing(feed_of, odd):
    feed = feed_of(MOLDUDP64, [*map(one, range(1, 5)), odd, *map(one, range(5, 9))])
    assert numbers(feed) == [*range(1, 9)] and not feed.gaps
    (line,) = feed.stats()["lines"]
    assert line["strays"] + line["malformed"] + line["duplicates"] == 1


def test_a_long_outage_is_one_gap_and_a_retransmission_is_no_reset(feed_of):
    sent = [1, 2, 10**6, 10**6 + 1, 5000, 5001, 5002, 10**6 + 2]
    feed = feed_of(MOLDUDP64, [(3000 * at, one(number)) for at, number in enumerate(sent)])
    assert numbers(feed) == [1, 2, 10**6, 10**6 + 1, 10**6 + 2]
    assert feed.gaps == [(3, 10**6 - 3)] and not feed.stats()["resets"]


def test_a_feed_that_began_with_a_wild_packet_recovers(feed_of):
    feed = feed_of(MOLDUDP64, [one(10**15), *((n * 10**5, one(5000 + n)) for n in range(1, 30))])
    assert numbers(feed)[-15:] == [*range(5015, 5030)]


def test_a_line_that_slept_through_a_reset_is_used_again(feed_of):
    def packet(time, number):
        return time, mdp3(number, [b"%d" % number])

    a = [packet(n, n) for n in (1, 2, 3)] + [
        packet(10**4 * n, n) for n in range(1, 301) if n != 290
    ]
    b = [packet(n, n) for n in (1, 2)] + [packet(10**4 * n, n) for n in range(280, 301)]
    feed = feed_of(MDP3, a, b)
    assert numbers(feed) == [1, 2, 3, *range(1, 301)] and feed.stats()["resets"] == 1


def test_what_is_held_is_bounded(feed_of):
    line = [mold(number, [bytes(1000)]) for number in range(1, 3000) if number % 1000 != 5]
    feed = feed_of(MOLDUDP64, line, hold=60, memory=1 << 19)
    assert len(numbers(feed)) == len(line) and feed.gaps == [(5, 1), (1005, 1), (2005, 1)]
    assert feed.stats()["overflows"] >= 3


def model(chance, how, encode, lines):
    """Runs of packets, dealt onto lines; and the messages and gaps that must come of them."""
    wire, expected, gaps, now = [[] for _ in range(lines)], [], [], 0
    delays = [chance.randrange(800) for _ in wire]
    for run in range(chance.randint(1, 4)):
        number = how.first if run else chance.choice([1, 2**32 - 90, 2**31 - 90])
        number = chance.choice([65_500, chance.randrange(2**16)]) if how.first is None else number
        count, after_gap = chance.randint(120, 400), None
        for index in range(count):
            messages = [chance.randbytes(chance.randrange(40)) for _ in range(chance.randint(1, 4))]
            messages = messages[:1] if how is formats.RTP else messages
            taken = len(messages) if how.numbers == "messages" else 1
            now += chance.randrange(50, 150)
            is_edge = index == count - 1 or (index == 0 and (how.first is None or not run))
            having = [n for n in range(lines) if chance.random() > 0.2 or (is_edge and n == 0)]
            for line in having:
                jitter = chance.randrange(300) * (10 < index < count - 10)
                for _ in range(1 + (chance.random() < 0.02 and index > 10)):
                    wire[line].append((now + delays[line] + jitter, encode(number, messages, run)))
            if having:
                step = taken == len(messages)
                expected += [(run, number + n * step, each) for n, each in enumerate(messages)]
            elif after_gap == number:
                gaps[-1] = gaps[-1][0], gaps[-1][1] + taken
            else:
                gaps.append((number, taken))
            number += taken
            after_gap = None if having else number
        if how is MDP3 and number > 2**32:
            break  # a reset just after a wrap is no jump
        now += chance.choice([0, 10**7])
    return [sorted(line, key=lambda each: each[0]) for line in wire], expected, gaps


@pytest.mark.parametrize(
    ("how", "encode"),
    [(MOLDUDP64, mold), (IEX_TP, iex), (MDP3, mdp3), (formats.RTP, rtp)],
    ids=["mold", "iex", "mdp3", "rtp"],
)
def test_a_model_of_losses_skew_sessions_resets_and_wraps(feed_of, how, encode):
    for seed in range(size(60, 3000)):
        chance = random.Random(seed)
        lines, expected, gaps = model(chance, how, encode, chance.randint(1, 3))
        feed = feed_of(how, *lines, hold=0.005)
        found = drain(feed)
        assert found == expected, seed
        assert feed.gaps == gaps and feed.stats()["resets"] == expected[-1][0], seed


def test_mold_and_rtp_agree_with_tshark(feed_of, tmp_path):
    chance = random.Random(1)
    line = [mold(1 + 3 * n, [chance.randbytes(1 + k) for k in range(3)]) for n in range(20)]
    found = drain(feed_of(MOLDUDP64, line))
    fields = "moldudp64.msgseq", "moldudp64.msgdata"
    rows = tshark(tmp_path / "0", *fields, options=["-d", "udp.port==9000,moldudp64"])
    pairs = [pair for row in rows for pair in zip(*(f.split(",") for f in row), strict=True)]
    assert found == [(0, int(number), bytes.fromhex(data)) for number, data in pairs]

    def packet(number):
        sources, has_extension, padding = number % 3, number % 2, number % 5
        header = RTP(sequence=number, payload_type=96, timestamp=160 * number, sync=[7] * sources)
        header.numsync, header.extension, header.padding = sources, has_extension, padding > 0
        extension = bytes(RTPExtension(header_id=0x1234, header=[1, 2])) * has_extension
        return bytes(header) + extension + chance.randbytes(30) + bytes([padding]) * padding

    feed = feed_of(formats.RTP, [*map(packet, range(30))])
    messages = feed.recv_messages()
    fields = "rtp.seq", "rtp.timestamp", "rtp.payload"
    ours = messages.sequences, messages.headers(">u4", 4), map(bytes.hex, messages.payloads())
    rows = tshark(tmp_path / "0", *fields, options=["-d", "udp.port==9000,rtp"])
    assert [[*map(str, row)] for row in zip(*ours, strict=True)] == rows


def test_a_format_of_ones_own(feed_of):
    how = formats.Sequenced(sequence=(1, 3), count=(0, 1), header=4, length=(1, 1), order="little")
    line = [
        struct.pack("<I", n << 8 & 0xFFFFFFFF | 2) + b"T\x01aU\x02bc"
        for n in range(2**24 - 1, 2**24 + 1)
    ]
    assert [row[1:] for row in drain(feed_of(how, line))] == [
        (number, data) for number in (2**24 - 1, 2**24) for data in (b"a", b"bc")
    ]
    with pytest.raises(tiled.ConfigError, match="header must be"):
        formats.Sequenced(sequence=(0, 8), header=4)


@pytest.mark.parametrize(
    ("how", "encode"), [(MOLDUDP64, mold), (IEX_TP, iex), (MDP3, mdp3), (formats.RTP, rtp)]
)
def test_fuzzed_packets_give_only_their_own_bytes_in_rising_order(feed_of, how, encode):
    for seed in range(size(15, 1000)):
        chance = random.Random(seed)
        lines = model(chance, how, encode, 2)[0]
        for line in lines:
            for index in chance.sample(range(len(line)), len(line) // 3):
                packet = bytearray(line[index][1])
                packet[chance.randrange(len(packet))] = chance.choice([0, 1, 128, 191, 255])
                line[index] = (
                    line[index][0],
                    bytes(packet[: chance.choice([None, None, 13, 21, 41])]),
                )
        found = drain(feed_of(how, *lines, memory=1 << 19))
        everything = b"".join(packet for line in lines for _, packet in line)
        assert found and all(data in everything for _, _, data in found), seed
        steps = np.diff(np.array([row[:2] for row in found]), axis=0)
        assert ((steps[:, 0] > 0) | (steps[:, 0] == 0) & (steps[:, 1] >= 0)).all(), seed


def test_live_lines_wait_for_each_other_and_then_give_up():
    channels = [{"name": name, "ports": [port]} for name, port in (("a", 9000), ("b", 9001))]
    with (
        Namespace() as host,
        running(host, channels) as daemon,
        Talk(daemon) as talk,
        daemon.attach("a") as a,
        daemon.attach("b") as b,
        example(daemon, "feed_gaps.py", "a", "b") as process,
    ):
        feed, line_b = tiled.feed([a, b], MOLDUDP64, hold=1.5), ("127.0.0.1", 9001)
        process.line()
        talk.send(one(1), one(3), one(5))
        talk.send(one(1), to=line_b)
        assert feed.recv_messages(5).payloads() == [b"1"]
        assert not len(feed.recv_messages(0)) and not len(feed.recv_messages(0.01))
        talk.send(one(2), to=line_b)
        assert feed.recv_messages(5).payloads() == [b"2", b"3"] and not feed.gaps
        began = time.thread_time()
        assert feed.recv_messages().payloads() == [b"5"] and feed.gaps == [(4, 1)]
        assert time.thread_time() - began < 0.5  # it slept
        talk.send(mold(6, [b"S\0\0\0\0\0\0\0\0\0\0C"]))
        assert "gap: 1 from 4" in process.finish()
