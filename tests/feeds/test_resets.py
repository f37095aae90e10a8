"""What is taken for a reset, and what is not. Times are microseconds."""

from itertools import groupby

import pytest

from tests.feeds.exchanges import drain, mdp3, mold, pitch, receives, rtp
from tiled import formats
from tiled.formats import MDP3, MOLDUDP64, RTP

SECOND = 10**6


def stretch(numbers, at=0, pace=1000, lap=0, session=1, encode=mold):
    return [
        (at + pace * index, encode(number, [b"%d %d" % (lap, number)], session))
        for index, number in enumerate(numbers)
    ]


def merged(*stretches):
    return sorted((each for part in stretches for each in part), key=lambda each: each[0])


def places(feed):
    return [row[:2] for row in drain(feed)]


def of_run(run, numbers):
    return [(run, number) for number in numbers]


@pytest.mark.parametrize("resent", [[1, 2], range(1, 1500), range(1200, 1300), range(1, 2001)])
@pytest.mark.parametrize("where", ["a third line", "one live line", "both", "the only line"])
@pytest.mark.parametrize("pace", [1000, 300_000])
def test_a_retransmission_is_no_reset(feed_of, resent, where, pace):
    live, again = stretch(range(1, 2101), pace=pace), stretch(resent, 1999 * pace + 5, pace=1)
    lines = {
        "a third line": [live, live, again],
        "one live line": [merged(live, again), live],
        "both": [merged(live, again)] * 2,
        "the only line": [merged(live, again)],
    }
    feed = feed_of(MOLDUDP64, *lines[where])
    assert places(feed) == of_run(0, range(1, 2101)) and not feed.gaps


@pytest.mark.parametrize("pause", [5000, 5 * SECOND])
@pytest.mark.parametrize("lost", [0, 1, 7])
@pytest.mark.parametrize("joins_at", [1, 20])
def test_a_short_loop_that_loses_its_first_packets_has_a_gap(feed_of, pause, lost, joins_at):
    laps = [range(joins_at, 51), range(1 + lost, 51), range(1, 51)]
    line = merged(
        *(stretch(n, i * (5000 + pause), 100, i, encode=mdp3) for i, n in enumerate(laps))
    )
    feed = feed_of(MDP3, line)
    found = places(feed)
    gap = range(1, 1 + sum(count for _, count in feed.gaps))
    laps[1] = range(gap.stop, 51)
    assert found == [each for run, numbers in enumerate(laps) for each in of_run(run, numbers)]
    assert len(gap) == lost or joins_at > 1


@pytest.mark.parametrize("pause", [5000, 5 * SECOND])
def test_a_capture_that_is_played_again_is_a_new_run_each_time(feed_of, pause):
    line = merged(*(stretch(range(1, 51), lap * (5000 + pause), 100) for lap in range(4)))
    assert places(feed_of(MOLDUDP64, line)) == [(n, k) for n in range(4) for k in range(1, 51)]


def test_a_reset_on_one_line_waits_for_a_line_that_dies_and_loses_nothing(feed_of):
    old = stretch(range(1, 100))
    feed = feed_of(MOLDUDP64, old + stretch(range(1, 3000), 100_000, lap=1), old)
    assert places(feed) == of_run(0, range(1, 100)) + of_run(1, range(1, 3000)) and not feed.gaps


def test_another_senders_session_on_one_line_does_not_take_the_feed_over(feed_of):
    live, other = stretch(range(1, 500)), stretch(range(1, 200), 100_500, session=9)
    feed = feed_of(MOLDUDP64, live, merged(live[:50], other))
    assert places(feed) == of_run(0, range(1, 500)) and feed.stats()["lines"][1]["strays"] == 199


@pytest.mark.parametrize(
    ("wrong", "session"), [([1, 2], 1), ([1, 2], 9), ([10**12, 10**12 + 1], 1)]
)
def test_a_wrong_belief_is_undone_and_nothing_is_lost(feed_of, wrong, session):
    odd = stretch(wrong, 3 * SECOND, lap=9, session=session)
    line = stretch(range(5000, 5100)) + odd + stretch(range(5100, 8100), 4 * SECOND)
    found = drain(feed := feed_of(MOLDUDP64, line))
    assert found[-1][0] not in [gap.run for gap in feed.gaps]
    assert [row[1] for row in found] == [*range(5000, 5100), *wrong, *range(5100, 8100)]


OLD, LATE = stretch(range(1, 101), pace=100), stretch(range(5000, 5010))
LONG = stretch(range(1, 3001), pace=100)
STORIES = {  # each has the lines, and then each run's first and last number
    "two quick laps after a late start": (
        [LATE + stretch(range(1, 11), 20_000, lap=1) + stretch(range(1, 11), 40_000, lap=2)],
        [(5000, 5009), (1, 10), (1, 10)],
    ),
    "two new sessions while a dead line is awaited": (
        [OLD + stretch([1, 2], 20_000, session=2) + stretch([1, 2], 30_000, session=3), OLD],
        [(1, 100), (1, 2), (1, 2)],
    ),
    "a late packet behind a retransmission": (
        [stretch([1, 2]) + stretch([4, 5, 1, 2, 3], 10_000, 100)],
        [(1, 5)],
    ),
    "the old session's last packet comes late": (
        [[*OLD[:99], *stretch([1, 2], 9900, 10, session=2), (10_000, OLD[99][1])]],
        [(1, 100), (1, 2)],
    ),
    "a long retransmission outlasts the live line": (
        [LONG + stretch(range(1100, 2900), 300_000, 2000), stretch(range(1, 3100), pace=100)],
        [(1, 3099)],
    ),
    "a line returns at once from what we never had": (
        [LATE + stretch([1, 2, 5010], 10_000, 100) + stretch([5011], 3 * SECOND)],
        [(5000, 5011)],
    ),
    "a last packet far ahead": ([stretch([1, 2, 5000])], [(1, 5000)]),
    "a new session's middle, on one line of two": (
        [OLD + stretch([5, 6], 20_000, session=2), OLD],
        [(1, 100), (5, 6)],
    ),
    "a new session of one packet": ([OLD + stretch([1], 20_000, session=2)], [(1, 100), (1, 1)]),
    "a reset after a late start, on one line of two": (
        [LATE + stretch([1, 2], 20_000), LATE],
        [(5000, 5009), (1, 2)],
    ),
    "a capture is played twice": ([OLD + stretch(range(1, 101), 3 * SECOND)], [(1, 100)] * 2),
    "and much of it a second time": (
        [LONG + stretch(range(1, 1500), 3 * SECOND, 100)],
        [(1, 3000), (1, 1499)],
    ),
    "a reset whose first numbers are all lost": (
        [LONG + stretch(range(1100, 2200), 300_000, 100, lap=1)],
        [(1, 3000), (1100, 2199)],
    ),
}


def runs_of(feed):
    runs = [[*rows] for _, rows in groupby(places(feed), key=lambda place: place[0])]
    return [(rows[0][1], rows[-1][1]) for rows in runs]


@pytest.mark.parametrize("story", STORIES)
def test_the_runs_of_a_story(feed_of, story):
    lines, runs = STORIES[story]
    feed = feed_of(MOLDUDP64, *lines)
    assert runs_of(feed) == runs and all(first == 1 or n > 1000 for first, n in feed.gaps)


def test_a_reset_from_the_upper_half_of_a_counter_is_no_jump(feed_of):
    line = stretch([3 * 10**9, 3 * 10**9 + 1, 1, 2], encode=mdp3)
    assert runs_of(feed_of(MDP3, line)) == [(3 * 10**9, 3 * 10**9 + 1), (1, 2)]


def test_a_loop_of_the_same_messages_is_told_by_its_headers_and_a_pause(feed_of):
    sent = [(0, 1), (0, 2), (0, 3), (5, 2), (5, 3)]
    feed = feed_of(MDP3, [(at * SECOND + n, mdp3(n, [b"same"], clock=at)) for at, n in sent])
    assert runs_of(feed) == [(1, 3), (2, 3)] and feed.gaps == [(1, 1)]


def test_what_a_pending_gap_lacks_is_a_fill_even_from_the_first_number(feed_of):
    feed = feed_of(MOLDUDP64, stretch([2000, 2001, *range(1, 2000)]), hold=10, start=1)
    assert places(feed) == of_run(0, range(1, 2002)) and not feed.gaps


@pytest.mark.parametrize(("lines", "wait"), [(1, 110_000), (2, 5000)])
def test_a_reset_on_every_line_is_believed_soon(feed_of, lines, wait):
    """Another unit's packet shows the time."""
    line = [*stretch([5000, 5001, 1, 2], encode=pitch), (wait + 2000, pitch(1, [b"x"], stream=9))]
    found = [number for _, number, _ in drain(feed_of(formats.PITCH, *[line] * lines))]
    assert found == [5000, 5001, 1, 2, 1]


def test_a_line_that_slept_through_a_reset_is_used_again(feed_of):
    old = stretch([1, 2, 3], pace=1, encode=mdp3)
    new = stretch(range(1, 301), 10**4, 10**4, lap=1, encode=mdp3)
    feed = feed_of(MDP3, old + new[:289] + new[290:], old[:2] + new[279:])
    assert places(feed) == of_run(0, [1, 2, 3]) + of_run(1, range(1, 301))


def test_a_feed_that_began_with_a_wild_packet_recovers(feed_of):
    feed = feed_of(MOLDUDP64, stretch([10**15, *range(5001, 5030)], pace=10**5))
    assert places(feed)[1:] == of_run(1, range(5001, 5030))


@pytest.mark.parametrize("meaning", ["next", "last", "own"])
def test_a_heartbeat_uses_up_no_number_of_data_and_shows_a_gap_at_the_tail(feed_of, meaning):
    how = formats.Sequenced(
        order="little", sequence=(0, 4), header=12, length=(0, 2), length_includes_itself=True,
        first=1, heartbeat_number=meaning,
    )  # fmt: skip
    back, own = meaning == "last", meaning == "own"
    sent = [(1, 1), (2, 1), (3 - back, 0), (3 + own, 1), (4 + own, 1), (6 + own - back, 0)]
    feed = feed_of(how, [(3 * SECOND * t, mdp3(n, [b"x"] * c)) for t, (n, c) in enumerate(sent)])
    assert places(feed) == of_run(0, [1, 2, 3 + own, 4 + own]) and feed.gaps == [(5 + own, 1)]
    assert feed.stats()["lines"][0]["heartbeats"] == 2


@pytest.mark.parametrize("unnumbered", [0, None])
def test_the_number_zero_is_no_reset_and_its_messages_come_once(feed_of, unnumbered):
    how = formats.Sequenced(**vars(formats.PITCH) | {"unnumbered": unnumbered})
    zeros = [pitch(0, []), pitch(0, []), pitch(0, [b"one", b"two"]), pitch(0, [b"three"])]
    idle = [((3 + index) * SECOND, packet) for index, packet in enumerate(zeros)]
    first, rest = stretch(range(1, 2000), encode=pitch), stretch([2000], 9 * SECOND, encode=pitch)
    feed = feed_of(how, first + idle[:3] + rest, first + idle + rest)
    assert drain(feed)[1999:] == [
        (0, 0, b"one"),
        (0, 0, b"two"),
        (0, 0, b"three"),
        (0, 2000, b"0 2000"),
    ]
    assert not feed.gaps and feed.stats()["unnumbered"] == 3


def test_zero_is_a_number_where_the_counter_wraps_around(feed_of):
    numbers = range(2**32 - 3, 2**32 + 3)
    assert places(feed_of(MDP3, stretch(numbers, encode=mdp3))) == of_run(0, numbers)


@pytest.mark.parametrize("before", [1, 2, 3, 3000])  # numbers, so a packet may span the rollover
@pytest.mark.parametrize("loses", [False, True])
def test_cboes_numbers_roll_over_to_one(feed_of, before, loses):
    firsts = range(2**32 - before, 2**32 + 3000, 3)
    lost = [n for n in firsts[1:] if n <= 2**32][-1:] * loses
    line = [
        pitch(n if n < 2**32 else n - 2**32 + 1, messages)
        for n in firsts
        for messages in ([], [b"%d" % (n + each) for each in range(3)])
        if n not in lost
    ]
    feed = feed_of(formats.PITCH, line, line)
    kept = [n + each for n in firsts if n not in lost for each in range(3)]
    assert drain(feed) == [(0, n, b"%d" % n) for n in kept]
    assert feed.gaps == [(n, 3) for n in lost]


def test_after_a_wrap_the_low_numbers_tell_a_retransmission_from_a_reset(feed_of):
    old = stretch(range(2**32 - 2000, 2**32 + 500), encode=mdp3)
    again = stretch(range(2**32 + 1, 2**32 + 9), 2_500_000, encode=mdp3)
    feed = feed_of(MDP3, old + again + stretch([1, 2], 9 * SECOND, lap=1, encode=mdp3))
    assert runs_of(feed) == [(2**32 - 2000, 2**32 + 499), (1, 2)]


@pytest.mark.parametrize(("lag", "joins_at"), [(32_768, 0), (40_000, 40_000), (60_000, 70_000)])
def test_a_line_that_lags_by_most_of_the_counter_fills_in_and_repeats_nothing(
    feed_of, lag, joins_at
):
    sent = [(4 * n, rtp(n, [b"x"], clock=n // 4)) for n in range(joins_at + 70_000)]
    lost = joins_at + 1000
    a = [each for n, each in enumerate(sent) if n >= joins_at and n != lost]
    b = [(time + 4 * lag + 1, packet) for time, packet in sent[max(joins_at - lag, 0) :]]
    feed = feed_of(RTP, a, b, hold=0.3, memory=1 << 26)
    found = [number for some in receives(feed) for number in some.sequences.tolist()]
    assert found == [*range(found[0], found[0] + len(found))] and not feed.gaps
    assert len(found) == 70_000 + min(lag, joins_at)


def test_streams_on_one_line_have_their_own_numbers_resets_and_gaps(feed_of):
    sent = [(1, 1), (2, 14_003), (1, 2), (3, 47_690), (2, 14_005), (3, 47_691), (2, 14_006)]
    line = [pitch(number, [b"x"], stream=unit) for unit, number in sent]
    line += [(5 * SECOND + n, pitch(n, [b"y"], stream=3)) for n in (1, 2)]
    feed, rows = feed_of(formats.PITCH, line), []
    for some in receives(feed):
        rows += zip(some.streams, some.runs, some.sequences, strict=True)
    assert sorted(rows) == sorted([(u, 0, n) for u, n in sent] + [(3, 1, 1), (3, 1, 2)])
    assert feed.gaps == [(14_004, 1)] and feed.gaps[0].stream == 2


def test_beyond_the_limit_a_stream_is_refused_until_another_is_silent(feed_of):
    sent = [(0, 2**32 - 1), (1, 256), (2, 512), (SECOND, 256), (5 * SECOND // 2, 512)]
    feed = feed_of(RTP, [(t, rtp(n, [b"x"], stream=s)) for n, (t, s) in enumerate(sent)], streams=2)
    found = [stream for some in receives(feed) for stream in some.streams.tolist()]
    assert found == [2**32 - 1, 256, 256, 512] and feed.stats()["refused"] == 1
