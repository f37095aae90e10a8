"""VITA 49 and DIFI, beside tshark's dissector."""

import random

import numpy as np
import pytest

import tiled
from tests.blocks.instrument import vita49_packet
from tests.captures.files import tshark, udp_frame, write_frames
from tiled import formats

EPOCH = 1_740_000_000 * 10**12


def samples(number, stream=0):
    return random.Random(number << 32 | stream).randbytes(64)


def rows_of(path, packets, how, rows=8):
    """Each present row's data, by its position; and the iterator."""
    write_frames(path, ((1000 * n, udp_frame(each, 4991)) for n, each in enumerate(packets)))
    with tiled.open_pcap(path) as channel:
        blocks = tiled.assemble(channel, how, rows)
        return {
            block.index * rows + row: bytes(block.data[row])
            for block in blocks
            for row in np.flatnonzero(block.present).tolist()
        }, blocks


@pytest.mark.parametrize("trailer", [b"", b"\xff" * 4])
def test_the_rows_are_the_samples_that_tshark_finds(tmp_path, trailer):
    ids = [0xDEADBEEF, 7, 0x100]
    packets = [
        vita49_packet(n, EPOCH + n * 10**8, samples(n, stream), stream, trailer=trailer)
        for n in range(9_990, 10_030)
        for stream in ids
    ]
    packets.insert(5, vita49_packet(0, EPOCH, bytes(80), 7, kind=4))
    rows, blocks = rows_of(tmp_path / "f", packets, formats.vita49(10_000, ids))
    fields = "vrt.sid", "vrt.ts_int", "vrt.ts_frac_picosecond", "vrt.data"
    theirs = {
        (int(seconds) * 10_000 + int(picoseconds) // 10**8) * 3
        + ids.index(int(stream, 16)): bytes.fromhex(data)
        for stream, seconds, picoseconds, data in tshark(
            tmp_path / "f", *fields, options=["-Y", "vrt.type == 1"]
        )
    }
    assert rows == theirs and len(rows) == 120 and blocks.stats()["skipped"] == 1


@pytest.mark.parametrize("samples_at", [None, 10**6])
@pytest.mark.parametrize("phase", [0, 0.4999, 0.5, 0.9999])
def test_any_phase_and_a_rounded_rate_leave_no_hole_and_no_overlap(tmp_path, phase, samples_at):
    chance, period = random.Random(1), 720 * 10**6
    kept = [n for n in range(4000) if n < 9 or (chance.random() > 0.05 and not 2000 < n < 2100)]
    packets = [
        vita49_packet(n, EPOCH + int((n + phase) * period), samples(n), 99, samples_at=samples_at)
        for n in sorted(kept, key=lambda n: n + 3 * chance.random())
    ]
    packets.insert(
        500, vita49_packet(0, EPOCH + 10**16 + period // 2, samples(0), 99, samples_at=samples_at)
    )
    rows, blocks = rows_of(tmp_path / "f", packets, formats.vita49(1389, sample_rate=samples_at))
    first = min(rows)
    assert rows == {first + n: samples(n) for n in kept} and blocks.misplaced == {"stray": 1}


def test_without_a_rate_the_packet_count_is_the_time(tmp_path):
    kept = [n for n in range(200) if n % 7 != 6]
    packets = [vita49_packet(n, 0, samples(n)) for n in kept]
    assert rows_of(tmp_path / "f", packets, formats.vita49())[0] == {n: samples(n) for n in kept}


@pytest.mark.parametrize(
    ("how", "samples_at", "cure"),
    [
        (formats.vita49(10_000), None, "packets_per_second=1388.88889"),
        (formats.vita49(1389), 10**6, "Give sample_rate="),
        (formats.vita49(1389, streams=2), None, "such as 0x63"),
    ],
)
def test_a_wrong_format_is_explained(tmp_path, caplog, how, samples_at, cure):
    packets = [
        vita49_packet(n, EPOCH + n * 720 * 10**6, samples(n), 99, samples_at=samples_at)
        for n in range(50)
    ]
    rows_of(tmp_path / "f", packets, how)
    assert cure in caplog.text


@pytest.mark.parametrize(
    "keys", [{"packets_per_second": 0}, {"streams": 2000}, {"streams": [1, 1]}]
)
def test_mistakes(keys):
    with pytest.raises(tiled.ConfigError, match=next(iter(keys))):
        formats.vita49(**keys)
