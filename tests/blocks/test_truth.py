"""Seeded streams of up to 256 senders, with loss, disorder, wraps, restarts and stops."""

import random
import struct
from collections import defaultdict

import numpy as np
import pytest

import tiled
from tests.blocks.instrument import ANTENNA, PAYLOAD, ROW, TIME, Instrument, Row
from tests.blocks.test_instruments import STEP, chunk_stream
from tests.captures.files import channel_of, write_frames
from tests.support.needs import size
from tiled import formats

TICKS, WINDOW = 4, 3  # of a block, and blocks


def made_up(seed, kinds, events):
    chance = random.Random(seed)
    kind = chance.choice(kinds)
    events = [each for each in events if kind == "spead" or each != "one stops"]
    return Instrument(
        seed,
        kind,
        sources=256 if seed % 25 == 0 else chance.choice([1, 1, 2, 3, 4, 16]),
        events=tuple(chance.choices(events, k=chance.randint(0, 3))),
        step=STEP if kind == "spead" else 1,
        pieces=chance.randint(1, 3),
        repeats=chance.random() < 0.5,
        loss=chance.choice([0, 0, 0.02, 0.1]),
        copies=chance.choice([0, 0, 0.05]),
        disorder=chance.choice([0, 0.9, 2.5]),
        has_one_sender=chance.random() < 0.3,
    )


def assembled(path, instrument, frames):
    rows = {"step": instrument.step, "sources": instrument.sources}
    if instrument.kind == "spead":
        how = formats.spead(TIME, source=ANTENNA, **rows)
    else:
        how = formats.counter(formats.Bits(0, 8, bits=instrument.kind), source=(8, 2), **rows)
    with tiled.open_pcap(write_frames(path, frames)) as channel:
        blocks = tiled.assemble(channel, how, TICKS * instrument.sources, window=WINDOW)
        return [(each.run, each.index, each.data.copy(), each.present) for each in blocks], blocks


def check(instrument, found, stats):
    rows, laps = [], defaultdict(set)
    for run, index, data, present in found:
        assert not data[~present].any()
        here = []
        for at in np.flatnonzero(present).tolist():
            row = Row(*ROW.unpack_from(data[at]))
            tick, source = divmod(index * len(data) + at, instrument.sources)
            assert bytes(data[at]) == row.data() and source == row.source
            laps[run, source, row.life].add(row.tick - tick)
            here.append(row)
        assert len({row.epoch for row in here}) <= 1, "a block holds two runs"
        assert len({(row.source, row.life) for row in here}) == len({row.source for row in here})
        rows += here
    assert sorted(rows) == sorted(instrument.arrived)
    whole_range = 1 << (48 if instrument.kind == "spead" else instrument.kind)
    assert all(len(each) == 1 and min(each) % whole_range == 0 for each in laps.values())
    assert stats["restarts"] <= instrument.restarts
    assert stats["restarts"] >= min(instrument.restarts, 1)
    lives = defaultdict(list)
    for row in rows:
        lives[row.source, row.life].append(row.tick)
    holes = sum(max(ticks) - min(ticks) + 1 - len(ticks) for ticks in lives.values())
    edges = 2 * (TICKS - 1) * instrument.sources  # of the stream's first and last blocks
    assert holes <= stats["missing"] <= len(instrument.lost) + edges


HARD_SPEAD = {
    875: "a restarted heap takes its namesake's record, just before that is reused",
    6876: "the last source that sends has two outages",
    8482: "a source restarts twice, and the history has forgotten its first rows",
}
HARD_COUNTERS = {
    2674: "the first packet to come of a restart is the next of the old run",
    4294: "a lone packet comes between two outages",
    6423: "the first packet after an outage is early",
    9755: "a restart comes just where the counter would wrap",
    10347: "one source's pace is misjudged, and the others jump to where it is",
    10883: "an outage takes a short run's counter past its start",
}


@pytest.mark.parametrize(
    ("kinds", "hard"),
    [(["spead"], HARD_SPEAD), ([8, 12, 16, 32, 64], HARD_COUNTERS)],
    ids=["spead", "counters"],
)
def test_each_row_is_right_or_missing_and_none_that_arrived_is_lost(kinds, hard, tmp_path):
    for seed in *hard, *range(size(150, 3000)):
        instrument = made_up(seed, kinds, ["outage", "restart", "one restarts", "one stops"])
        frames = instrument.frames()
        found, blocks = assembled(tmp_path / "f", instrument, frames)
        stats = blocks.stats()
        try:
            check(instrument, found, stats)
            counted = "placed", "skipped", "misplaced", "late", "duplicate"
            assert sum(stats[key] for key in counted) == len(frames)
        except AssertionError as error:
            error.add_note(f"{instrument!r:.230} {stats} {blocks.misplaced}")
            raise


def test_senders_that_jump_about_never_put_a_row_in_a_wrong_place(tmp_path):
    for seed in range(size(60, 2000)):
        chance = random.Random(seed)
        sources, bits = chance.choice([1, 3, 40]), chance.choice([4, 8, 64])
        ticks, time, timed = [0] * sources, 0, []
        for number in range(1500):
            source = chance.randrange(sources)
            jump = chance.choice([0, -1, -9, 9, 300, -ticks[source], chance.getrandbits(50)])
            ticks[source] = max(ticks[source] + (jump if chance.random() < 0.1 else 1), 0)
            time += 10**6 if chance.random() < 0.01 else 1
            head = struct.pack(">QH", ticks[source] % (1 << bits), source)
            timed.append((time, head + head + number.to_bytes(2) * chance.choice([1, 1, 40])))
        how = formats.counter(formats.Bits(0, 8, bits=bits), source=(8, 2), sources=sources)
        rows, window, seen = chance.choice([1, 7, 64]), chance.randint(1, 4), []
        with channel_of(tmp_path / "f", timed) as channel:
            blocks = tiled.assemble(channel, how, rows, None, window, chance.choice([None, window]))
            for block in blocks:
                for row in np.flatnonzero(block.present).tolist():
                    tick, source = divmod(block.index * rows + row, sources)
                    counter, sender, number = struct.unpack_from(">QHH", block.data[row])
                    assert (counter, sender) == (tick % (1 << bits), source), seed
                    seen.append(number)
        stats = blocks.stats()
        assert len(seen) == len(set(seen)) == stats["placed"], seed
        assert sum(stats[key] for key in ("placed", "late", "duplicate", "misplaced")) == 1500


def test_where_spead2_applies_the_blocks_are_its_own(tmp_path):
    """It knows no restarts, and takes all senders' packets as one stream of heaps."""
    for seed in 96, *range(size(26, 300)):  # 96 ends with two outages of its last source
        instrument = made_up(seed, ["spead"], ["outage", "one stops"])
        instrument.copies = 0  # it would place a copy of a whole heap again, or begin it anew
        frames, sources = instrument.frames(), instrument.sources
        stream, _kept = chunk_stream(PAYLOAD, TICKS * sources, WINDOW, sources=sources, heaps=4096)
        stream.add_buffer_reader(b"".join(frame[42:] for _, frame in frames))
        theirs = []
        for chunk in stream.data_ringbuffer:
            if chunk.present.any():
                data = chunk.data * chunk.present[:, None]
                theirs.append((chunk.chunk_id, data.tobytes(), chunk.present.tolist()))
            stream.add_free_chunk(chunk)
        found, _ = assembled(tmp_path / "f", instrument, frames)
        ours = [(index, data.tobytes(), has.tolist()) for _, index, data, has in found if has.any()]
        is_same = ours == theirs
        assert is_same and ours, f"{instrument!r:.230}"
