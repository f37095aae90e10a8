"""Blocks from captures that the tests make."""

import random
import struct
import threading

import numba
import numpy as np
import pytest

import tiled
from tests.captures.files import channel_of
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
