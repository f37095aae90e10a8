"""Arbitration between lines."""

import random
import struct
import time
from itertools import product

import pytest
from scapy.layers.rtp import RTP, RTPExtension

import tiled
from tests.captures.files import START, tshark
from tests.client.talk import Talk, example
from tests.feeds.days import ENCODERS
from tests.feeds.exchanges import drain, eobi, memx, miax, mold, receives
from tests.support.daemon import running
from tests.support.needs import size
from tests.support.netns import Namespace
from tiled import formats
from tiled.formats import MEMX, MIAX, MOLDUDP64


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


def test_what_is_held_is_bounded(feed_of):
    line = [mold(number, [bytes(1000)]) for number in range(1, 3000) if number % 1000 != 5]
    feed = feed_of(MOLDUDP64, line, hold=60, memory=1 << 19)
    assert len(numbers(feed)) == len(line) and feed.gaps == [(5, 1), (1005, 1), (2005, 1)]
    assert feed.stats()["overflows"] >= 3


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


def test_eobi_agrees_with_tshark(feed_of, tmp_path):
    heartbeat = struct.pack("<HII4x", 13001, 2**32 - 1, 348)
    found = drain(feed_of(formats.EOBI, [eobi(number, [heartbeat]) for number in (70_000, 70_001)]))
    options = ["--enable-protocol=eobi", "-dudp.port==9000,eobi"]
    rows = tshark(tmp_path / "0", "eobi.applseqnum", "eobi.bodylen", options=options)
    assert rows == [[str(number), f"32,{2 + len(data)}"] for _, number, data in found] != []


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


@pytest.mark.parametrize("name", ENCODERS)
def test_fuzzed_packets_give_only_their_own_bytes_in_rising_order(feed_of, name):
    encode = ENCODERS[name]
    for seed in range(size(8, 1000)):
        chance, lines = random.Random(seed), ([], [])
        for number, line in product(range(300), lines):
            messages = [b"%d" % number * 5] * 2
            step = 1 + (getattr(formats, name).numbers == "messages")
            packet = bytearray(encode(1 + step * number, messages))
            if chance.random() < 0.3:
                packet[chance.randrange(len(packet))] = chance.choice([0, 1, 128, 191, 255])
                del packet[chance.choice([999, 999, 13, 21, 41]) :]
            line.append((number * (1 + seed % 3) ** 10, bytes(packet)))
        feed, last = feed_of(getattr(formats, name), *lines, memory=1 << 19), {}
        everything = b"".join(packet for line in lines for _, packet in line)
        for some in receives(feed):
            assert all(data in everything for data in some.payloads()), seed
            for stream, *place in zip(some.streams, some.runs, some.sequences, strict=True):
                if place[1] and abs(place[1]) < 2**62:
                    assert place >= last.get(stream, place), seed
                    last[stream] = place
        assert last


@pytest.mark.parametrize(("how", "encode"), [(MEMX, memx), (MIAX, miax)], ids=["MEMX", "MIAX"])
def test_the_very_first_heartbeat_shows_a_lost_last_message(feed_of, how, encode):
    feed = feed_of(how, [encode(1, [b"a"]), (10**6, encode(3, []))])
    assert drain(feed) == [(0, 1, b"a")] and feed.gaps == [(2, 1)]


@pytest.mark.parametrize(("how", "encode"), [(MEMX, memx), (MIAX, miax)], ids=["MEMX", "MIAX"])
def test_heartbeats_of_a_kind_of_their_own(feed_of, how, encode):
    sent = [encode(1, [], 0), encode(1, [b"a", b""]), encode(3, []), encode(3, [])]
    sent += [encode(3, [b"c"]), encode(5, [])]
    feed = feed_of(how, [(3 * 10**6 * index, packet) for index, packet in enumerate(sent)])
    assert drain(feed) == [(0, 1, b"a"), (0, 2, b""), (0, 3, b"c")] and feed.gaps == [(4, 1)]
    assert feed.stats()["lines"][0]["heartbeats"] == 4


def test_miax_bundles_control_packets_with_messages(feed_of):
    start, end = miax(1, [], kind=1), miax(4, [], kind=2)
    skipping = miax(3, [b"x"]) + miax(5, [b"y"])
    feed = feed_of(MIAX, [start + miax(1, [b"a", b"b"]), skipping, miax(2, [b"b", b"c"]) + end])
    assert drain(feed) == [(0, 1, b"a"), (0, 2, b"b"), (0, 3, b"c")]
    assert feed.stats()["lines"][0]["malformed"] == 1


def test_a_format_whose_fields_are_bits(feed_of):
    low, high = formats.Bits(0, 2, bits=12), formats.Bits(0, shift=4)
    feed = feed_of(
        formats.Sequenced(sequence=low, stream=high, header=2),
        [struct.pack(">H", stream << 12 | n % 4096) for n in (4095, 4096) for stream in (3, 15)],
    )
    rows = [row for m in receives(feed) for row in zip(m.streams, m.sequences, strict=True)]
    assert sorted(rows) == [(3, 4095), (3, 4096), (15, 4095), (15, 4096)]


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
