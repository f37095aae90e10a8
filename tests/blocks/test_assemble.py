"""Blocks from captures that the tests make."""

import random
import struct
import threading

import numba
import numpy as np
import pytest

import tiled
from tests.captures.files import START, channel_of, udp_frame, write_frames
from tests.client.talk import Talk
from tests.support.daemon import running
from tests.support.needs import size
from tiled import formats


def packet(number, length=16):
    return struct.pack(">Q", number) + bytes([number % 255 + 1]) * length


@numba.njit
def place(payload):
    if len(payload) < 8 or payload[0] == 0xEE:
        return -1, 0, 0
    number = 0
    for byte in payload[:8]:
        number = number << 8 | byte
    return number // 4, number % 4, 8


@pytest.fixture
def assembled(tmp_path):
    def run(sent, how=None, **options):
        packets = [packet(each) if isinstance(each, int) else each for each in sent]
        options = {"packets": 4, "payload": 16, "window": 2, **options}
        with channel_of(tmp_path / "f", packets) as channel:
            blocks = tiled.assemble(channel, how or formats.counter(), **options)
            found = [(each.run, each.index, each.data.copy(), each.present) for each in blocks]
        stats = blocks.stats()
        counted = "placed", "skipped", "misplaced", "late", "duplicate"
        assert sum(stats[key] for key in counted) == len(packets)
        assert not any(data[~present].any() for _, _, data, present in found)
        return found, {key: count for key, count in stats.items() if count}

    return run


def numbers(found):
    """Of the rows that are present, each of which must hold its own data."""
    rows = [
        (index * len(data) + row, data[row])
        for _, index, data, present in found
        for row in np.flatnonzero(present).tolist()
    ]
    assert all(bytes(data) == packet(number)[8:] for number, data in rows)
    return [number for number, _ in rows]


@pytest.mark.parametrize("how", [None, place], ids=["counter", "njit"])
def test_rows_come_in_order_and_all_else_is_counted(assembled, how):
    sent = [1, 0, 2, 5, 3, 4, 4, 7, packet(6, 15), 8, 9, 12, 6, 11, 13]
    found, stats = assembled(sent, how)
    assert numbers(found) == [0, 1, 2, 3, 4, 5, 7, 8, 9, 11, 12, 13]
    assert stats == {
        "placed": 12,
        "duplicate": 1,
        "misplaced": 1,
        "late": 1,
        "missing": 4,
        "blocks": 4,
    }


@pytest.mark.parametrize("wild", [40, 10**6, 2**61, 2**64 - 1])
@pytest.mark.parametrize("at", [0, 1, 2, 9, 19])
def test_one_wild_index_changes_nothing(assembled, wild, at):
    sent = [*range(at), wild, *range(at, 20)]
    found, stats = assembled(sent)
    assert numbers(found) == [*range(20)] and stats["misplaced"] == 1


def test_a_long_loss_is_followed_and_counted(assembled):
    found, stats = assembled([*range(10), *range(4000, 4010)])
    assert numbers(found) == [*range(10), *range(4000, 4010)]
    assert stats["missing"] == 3992 and "restarts" not in stats


@pytest.mark.parametrize(("length", "pause"), [(100, 0), (100, 10**6), (6, 10**6)])
def test_a_sender_that_restarts_is_followed(assembled, length, pause):
    again = [(length + pause + number, packet(number)) for number in range(50)]
    found, stats = assembled([*range(length), *again])
    assert numbers(found) == [*range(length), *range(50)]
    assert found[0][0] == 0 and found[-1][0] == stats["restarts"] == 1


def test_a_sender_that_lags_is_not_taken_for_a_restart(assembled):
    sent = [*range(100)] + [
        n for first in range(100, 200, 5) for n in (first // 5, *range(first, first + 5))
    ]
    found, stats = assembled([*sent, 1, 2, 3, 4, 5, 200])
    assert numbers(found) == [*range(201)] and stats["late"] == 25


def stamped(number, run, width=8, source=b""):
    return number.to_bytes(width) + source + bytes([run]) * 16


def runs_in(found):
    """For each block: its run, the runs that its rows were sent in, and how many rows it has."""
    return [(run, {*data[has, 0].tolist()}, int(has.sum())) for run, _, data, has in found]


@pytest.mark.parametrize("pause", [0, 10**6])
@pytest.mark.parametrize(("length", "lost"), [(3, None), (6, 0), (6, 1), (300, 7), (1500, 1499)])
def test_a_restart_inside_an_open_block_mixes_nothing(assembled, length, lost, pause):
    first = [(n, stamped(n, 1)) for n in range(length) if n != lost]
    again = [(length + pause + n, stamped(n, 2)) for n in range(2048)]
    found, stats = assembled(first + again, packets=256, window=4)
    assert all(sent_in == {run + 1} for run, sent_in, _ in runs_in(found))
    assert stats["placed"] == len(first) + 2048 and stats["restarts"] == 1
    assert stats.get("missing", 0) == (lost is not None and lost < length - 1)


@pytest.mark.parametrize("pause", [0, 10**6])
@pytest.mark.parametrize("width", [1, 2, 4])
def test_a_narrow_counter_restarts_from_anywhere(assembled, width, pause):
    whole = 256**width
    for start in range(0, whole * 13 // 16, whole // 16):
        first = [(10 * n, stamped(start + n, 1, width)) for n in range(24)]
        again = [(240 + pause + 10 * n, stamped(n, 2, width)) for n in range(200)]
        found, stats = assembled(first + again, formats.counter(0, width), packets=8)
        assert all(sent_in == {run + 1} for run, sent_in, _ in runs_in(found)), start
        assert stats == {"placed": 224, "restarts": 1, "blocks": 28}, start


@pytest.mark.parametrize("after", [65_536, 66_000, 100_000])
def test_an_outage_that_takes_a_counter_round_is_loss_when_the_time_says_so(assembled, after):
    sent = [*range(50_000, 50_100), *range(after, after + 100)]
    timed = [(100 * n, (n % 65536).to_bytes(2) + packet(n)[8:]) for n in sent]
    found, stats = assembled(timed, formats.counter(0, 2))
    assert numbers(found) == sent and stats["missing"] == after - 50_100


def test_bursts_that_end_where_the_counter_wraps_are_one_run(assembled):
    timed = [(n + n // 16 * 10**6, bytes([n % 256]) + packet(n)[8:]) for n in range(1000)]
    found, stats = assembled(timed, formats.counter(0, 1))
    assert numbers(found) == [*range(1000)] and "restarts" not in stats


@pytest.mark.parametrize("buffers", [None, 2])
@pytest.mark.parametrize("to", [0, 10**6])
def test_one_source_leaves_the_others_and_comes_back_and_nothing_is_lost(assembled, to, buffers):
    sent = [
        stamped(tick - 1100 + to if away else tick, 1 + away, source=bytes([source]))
        for tick in range(1000, 1300)
        for source in range(3)
        for away in [source == 1 and 1100 <= tick < 1200]
    ]
    how = formats.counter(source=(8, 1), sources=3)
    found, stats = assembled(sent, how, packets=12, buffers=buffers)
    assert all(sent_in == {run + 1} for run, sent_in, _ in runs_in(found))
    assert stats.pop("blocks") == 100 or buffers  # with too few, one goes early and comes again
    assert stats == {"placed": 900, "restarts": 1}


def test_more_runs_at_once_than_are_kept_open_lose_nothing(assembled):
    sent = [
        stamped(10**6 * source + tick, 1, source=bytes([source]))
        for tick in range(100)
        for source in range(40)
    ]
    found, _ = assembled(sent, formats.counter(source=(8, 1), sources=40), packets=160)
    assert sum(rows for *_, rows in runs_in(found)) == 4000


def test_bit_fields_and_a_header_that_stays_in_the_data(assembled):
    for order in "big", "little":
        word = [
            (0b101 << 13 | n // 2 % 512 << 4 | n % 2 << 2 | 3).to_bytes(2, order)
            for n in range(1200)
        ]
        how = formats.counter(
            formats.Bits(1, 2, shift=4, bits=9),
            source=formats.Bits(1, 2, shift=2, bits=2),
            sources=2,
            order=order,
            header=0,
        )
        sent = [b"\xff" + each + bytes(13) for each in word]
        found, _ = assembled(sent, how)
        assert b"".join(data.tobytes() for _, _, data, _ in found) == b"".join(sent)


def test_rows_are_as_long_as_the_longest_data_and_keep_their_length_time_and_header(tmp_path):
    lengths = [5, 9000, 1, 24_000, 7, 24_000]
    with channel_of(tmp_path / "f", [packet(n, size) for n, size in enumerate(lengths)]) as channel:
        blocks = [block.keep() for block in tiled.assemble(channel, formats.counter(), packets=4)]
    assert [block.data.shape for block in blocks] == [(4, 24_000)] * 2
    for number, length in enumerate([*lengths, 0, 0]):
        block, row = blocks[number // 4], number % 4
        assert bytes(block.data[row]) == packet(number, length)[8:].ljust(24_000, b"\0")
        assert block.lengths[row] == length and block.present[row] == bool(length)
        assert block.timestamps[row] == (START + 1000 * number) * bool(length)
        assert bytes(block.headers[row]) == (packet(number)[:8] if length else bytes(8))


@pytest.mark.parametrize(
    ("short", "rows"), [(None, [0, 2, 3]), (True, [0, 1, 2, 3]), (False, [0, 2])]
)
def test_with_a_given_payload_only_a_frames_last_packet_may_be_short(assembled, short, rows):
    (found,), _ = assembled([0, packet(1, 3), 2, packet(3, 5)], short=short)
    assert np.flatnonzero(found[3]).tolist() == rows and not found[2][3, 5:].any()


def test_buffers_alone_give_the_payload_and_cut_nothing(assembled, caplog):
    found, stats = assembled(
        [0, 1, packet(2, 17), 3], payload=None, buffers=[bytearray(64) for _ in "ab"]
    )
    assert numbers(found) == [0, 1, 3] and stats["misplaced"] == 1
    assert "17 bytes for a row of 16" in caplog.text


def test_place_may_see_the_sender_the_time_and_its_state_and_give_a_length(tmp_path):
    @numba.njit
    def by_arrival(payload, packet, counts):
        row = packet.source.port - 5000
        counts[row] += 1
        counts[2] = packet.timestamp
        return counts[row] - 1, row, 1, payload[0]

    frames = [udp_frame(bytes([1 + n % 3]) + b"abcd", source_port=5000 + n % 2) for n in range(8)]
    counts = np.zeros(3, np.int64)
    with tiled.open_pcap(write_frames(tmp_path / "f", enumerate(frames))) as channel:
        found = [
            each.data.tobytes() for each in tiled.assemble(channel, by_arrival, 2, 3, state=counts)
        ]
    assert found[:3] == [b"a\0\0ab\0", b"abca\0\0", b"ab\0abc"] and len(found) == 4
    assert counts.tolist() == [4, 4, START + 7]


@pytest.mark.parametrize(
    ("how", "reason", "cure"),
    [
        (formats.counter(step=4096), "off_step", "give first=577"),
        (formats.counter(source=(8, 1), sources=2), "unknown_source", "such as 7. Check source="),
        (formats.counter(step=4096, first=577, header=10), "too_short", "14 bytes for a row of 16"),
        (formats.counter(order="little"), "stray", "order="),
        (formats.spead(), "malformed", "well-formed SPEAD"),
    ],
)
def test_packets_that_fit_nowhere_are_explained(tmp_path, caplog, how, reason, cure):
    sent = [struct.pack(">Q", 1_000_001 + 4096 * n) + b"\7" * 16 for n in range(100)]
    with channel_of(tmp_path / "f", sent) as channel:
        blocks = tiled.assemble(channel, how, payload=16)
        assert not any(block.present.sum() > 1 for block in blocks)
    assert blocks.misplaced[reason] >= 99 and cure in caplog.text


def test_quiet_hands_over_the_open_blocks_and_the_loop_goes_on(host):
    with running(host) as daemon, Talk(daemon) as talk, daemon.attach() as channel:
        blocks = tiled.assemble(channel, formats.counter(), packets=8)
        late = threading.Timer(1.5, talk.send, [packet(n) for n in range(3)])  # after the old limit
        late.start()
        assert np.flatnonzero(next(blocks).present).tolist() == [0, 1, 2]
        late.join()
        talk.send(*map(packet, [2, *range(3, 16)]))
        rest = [(each.index, int(each.present.sum())) for each in (next(blocks), next(blocks))]
    assert rest == [(0, 5), (1, 8)]
    assert {key: count for key, count in blocks.stats().items() if count} == {
        "placed": 16,
        "duplicate": 1,
        "blocks": 3,
    }


def test_a_narrow_counter_wraps_and_sources_interleave(assembled):
    how = formats.counter(
        2, 1, source=(0, 2), order="little", header=8, step=2, first=6, sources=2, first_source=7
    )
    sent = [
        struct.pack("<HB5x", 7 + n % 2, (6 + n // 2 * 2) % 256) + packet(n)[8:] for n in range(2000)
    ]
    odd = [struct.pack("<HB21x", source, tick) for source, tick in ((9, 20), (6, 20), (7, 21))]
    found, stats = assembled(sent[:10] + odd + sent[10:], how)
    assert numbers(found) == [*range(2000)] and stats["misplaced"] == 3


def test_random_loss_and_reordering_within_the_window_lose_nothing_more(assembled):
    for seed in range(size(100, 5000)):
        chance = random.Random(seed)
        first, rows, window = chance.randrange(10**6), chance.randint(4, 20), chance.randint(2, 5)
        kept = [n for n in range(first, first + 300) if n % rows == 0 or chance.random() > 0.1]
        sent = kept + chance.sample(kept, 10)
        sent.sort(key=lambda number: number + chance.random() * (rows - 1))
        assert numbers(assembled(sent, packets=rows, window=window)[0]) == kept, seed


class Foreign:
    """As a tensor of another library is."""

    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


def test_blocks_lie_in_the_users_buffers_and_nothing_is_written_beside_them(tmp_path):
    memory = np.full((7, 8), -1, np.int64)
    buffers = [memory[1], Foreign(memory[3]), memoryview(memory[5])]
    with channel_of(tmp_path / "f", [packet(n, 99) for n in range(40)]) as channel:
        blocks = tiled.assemble(channel, place, 4, 16, window=2, buffers=buffers, timeout=0.05)
        kept = [next(blocks).keep() for _ in range(3)]
        assert {id(block.buffer) for block in kept} == set(map(id, buffers))
        assert all(np.shares_memory(np.from_dlpack(block), memory) for block in kept)
        with pytest.raises(tiled.ResourceError, match="release"):
            next(blocks)
        assert [bytes(block.data[1]) for block in kept] == [packet(n)[8:] for n in (1, 5, 9)]
        releasing = threading.Thread(target=kept[0].release)
        releasing.start()
        releasing.join()
        assert [block.index for block in blocks] == [*range(3, 10)]
    assert (memory[::2] == -1).all()


def test_our_own_blocks_are_aligned_and_writable(tmp_path):
    with channel_of(tmp_path / "f", [packet(n) for n in range(4)]) as channel:
        (block,) = tiled.assemble(channel, formats.counter(), 4, 16)
    assert block.data.ctypes.data % 4096 == 0 and np.from_dlpack(block).flags.writeable
    with pytest.raises(ValueError, match="released"):
        block.keep()


def test_a_cut_capture_gives_its_open_blocks_and_then_its_error(tmp_path):
    channel_of(tmp_path / "f", [packet(n) for n in range(7)]).close()
    (tmp_path / "f").write_bytes((tmp_path / "f").read_bytes()[:-1])
    rows = []
    with tiled.open_pcap(tmp_path / "f") as channel, pytest.raises(tiled.BadCapture):
        for block in tiled.assemble(channel, formats.counter(), 4, 16):
            rows.append(int(block.present.sum()))
    assert rows == [4, 2]


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"place": lambda payload: (0, 0, 0)}, TypeError, "njit"),
        ({"place": numba.njit(lambda payload: (0.5, 0, 0))}, TypeError, "three integers"),
        ({"place": numba.njit(lambda payload, packet, state: (0, 0, 0))}, TypeError, "state="),
        ({"state": np.zeros(1)}, TypeError, "of your own"),
        ({"packets": 0}, tiled.ConfigError, "packets must be"),
        ({"payload": 70_000}, tiled.ConfigError, "one packet"),
        ({"buffers": 1}, tiled.ConfigError, "as many buffers"),
        ({"buffers": [bytes(64)] * 2}, tiled.ConfigError, "writable"),
        ({"buffers": [bytearray(63)] * 2}, tiled.ConfigError, "63 bytes"),
        ({"buffers": [bytearray(64)] * 2}, tiled.ConfigError, "share memory"),
    ],
)
def test_mistakes(tmp_path, options, error, text):
    usual = {"place": formats.counter(), "packets": 4, "payload": 16, "window": 2}
    with channel_of(tmp_path / "f", []) as channel, pytest.raises(error, match=text):
        tiled.assemble(channel, **usual | options)
