"""Random days of each feed, beside the truth and beside the reference model."""

import random
from collections import defaultdict

import numpy as np
import pytest

from tests.captures.files import START
from tests.feeds.days import ENCODERS, HOLD, random_day
from tests.feeds.exchanges import receives
from tests.feeds.model import Model
from tests.support.needs import size
from tiled import formats


def by_tiled(feed_of, day):
    """For each stream, its (run, number, bytes) and its gaps as (run, first, count)."""
    feed, found = feed_of(day.how, *day.wire(), hold=HOLD / 1e6), defaultdict(lambda: ([], []))
    for some in receives(feed):
        columns = some.streams.tolist(), some.runs.tolist(), some.sequences.tolist()
        for stream, *row in zip(*columns, some.payloads(), strict=True):
            found[stream][0].append(tuple(row))
    for gap in feed.gaps:
        found[gap.stream][1].append((gap.run, *gap))
    return found


def by_model(day):
    models = {stream: Model(day.how, day.lines + 1, 1000 * HOLD) for stream in day.truth}
    for time, line, stream, packet in day.arrivals:
        for model in models.values():
            model.pass_time(START + 1000 * time)
        models[stream].receive(line, packet._replace(clock=packet.clock % 2**32))
    for model in models.values():
        model.end()
    return {stream: (model.messages, model.gaps) for stream, model in models.items()}


def check_truth(day, found):
    """From the first that came on, each message comes once and in order, or lies in a gap."""
    for stream, (messages, gaps) in found.items():
        truth, lost = day.truth[stream], defaultdict(list)
        for run, first, count in gaps:
            lost[run].append(range(first, first + count))
        # A counter's laps are counted from the first packet that came.
        first = next(n for n, each in enumerate(truth) if each[2] == messages[0][2])
        laps = truth[first][1] - messages[0][1]
        sent = [(run, number - laps * (not run), data) for run, number, data in truth]
        kept = [each for each in sent[first:] if not any(each[1] in g for g in lost[each[0]])]
        assert messages == kept
        numbers = {each[:2] for each in sent}  # a heartbeat may show a gap before the first message
        assert all({(run, g[0]), (run, g[-1])} <= numbers for run in lost for g in lost[run])


HARD = {  # seeds that few of the others are like
    "MOLDUDP64": {
        225: "in an outage, a retransmission of the whole run follows a pause",
        294: "a retransmission has the numbers with which the run before would go on",
        471: "a short run lacks its first packet, and the next run has one",
        721: "a doubt that was given up long ago is joined",
    },
    "IEX_TP": {
        33: "a new session comes before a short run was believed",
        79: "two lines retransmit the first packet, which never came",
        497: "the lines of a short session die, and another line brings the next",
    },
    "MDP3": {
        417: "a long retransmission, far from the first number, comes just before a pause",
        939: "a retransmission passes 0 and 1, where the counter wraps",
    },
    "RTP": {665: "in an outage, a retransmission of the whole run follows a pause"},
    "PITCH": {428: "a line that was last heard in the run before retransmits"},
    "PILLAR": {605: "in an outage, the first packets are retransmitted three times"},
    "MIAX": {151: "in an outage, just two lost packets are retransmitted"},
    "EOBI": {669: "the line of a short run dies, and others bring the next"},
}


@pytest.mark.parametrize("name", ENCODERS)
def test_each_message_comes_once_and_in_order_or_lies_in_a_gap(feed_of, name):
    gaps = 0
    for seed in *HARD.get(name, ()), *range(size(25, 1000)):
        print("seed", seed)
        day = random_day(random.Random(f"{name} {seed}"), name)
        found = by_tiled(feed_of, day)
        check_truth(day, found)
        assert found == by_model(day)
        gaps += sum(len(each) for _, each in found.values())
    assert gaps > 100


@pytest.mark.parametrize("name", ["MOLDUDP64", "MDP3"])
def test_the_short_way_for_two_lines_gives_what_the_general_way_does(feed_of, name):
    """A third line, even an empty one, rules out the short way."""

    def outcome(*lines):
        feed = feed_of(getattr(formats, name), *lines, hold=HOLD / 1e6, start=5000)
        columns = [(m.sequences, m.lines, m.timestamps) for m in receives(feed)]
        return np.hstack(columns).tolist(), feed.gaps, feed.stats()["lines"][:2]

    step = 2 if name == "MOLDUDP64" else 1
    packets = [ENCODERS[name](5000 + step * n, [b"a", b"b"]) for n in range(500)]
    for seed in range(size(30, 1000)):
        chance, lines = random.Random(seed), ([], [])
        loss, pace = chance.choice([0.01, 0.2]), chance.choice([2, 200])
        for which, line in enumerate(lines):
            time = which  # the lines' times are odd and even, since ties may go either way
            for index, packet in enumerate(packets):
                stall = chance.choice([HOLD // 2, HOLD, 2 * HOLD]) * (chance.random() < 0.01)
                time = max(time + 2, pace * index + which + stall)
                line += [(time, packet)] * (chance.random() > loss)
        assert outcome(*lines) == outcome(*lines, []), seed


def spoil(chance, day):
    """Add what no exchange sends: wild numbers and sessions, and packets that are long overdue."""
    for _ in range(chance.randint(1, 12)):
        at = chance.randrange(len(day.arrivals))
        delay = chance.choice([0, 3 * HOLD, 10**6, 4 * 10**6])
        step = chance.choice([0, 0, 0, 50, 3000, 20_000])
        session = chance.choice([0, 0, 1, 7]) * bool(day.how.session)
        line = chance.randrange(day.lines + 1)
        for time, _, stream, packet in day.arrivals[at : at + chance.choice([1, 2, 5, 300])]:
            number = (packet.number + step) % 2 ** (8 * day.how.sequence[1])
            odd = packet._replace(number=number, session=packet.session + session)
            day.arrivals.append((time + delay, line, stream, odd))
    day.arrivals = [each for each in day.arrivals if each[3].number]
    day.put_in_order()


# Only the contents of a late packet of the run before tell that its number, heard again, is new.
HARD_AND_SPOILED = {"MOLDUDP64": (794, 846), "MDP3": (490,), "RTP": (), "PITCH": (436, 501)}


@pytest.mark.parametrize("name", HARD_AND_SPOILED)
def test_the_model_agrees_where_no_truth_can_be_known(feed_of, name):
    for seed in *HARD_AND_SPOILED[name], *range(size(20, 1000)):
        print("seed", seed)
        chance = random.Random(f"{name} spoiled {seed}")
        spoil(chance, day := random_day(chance, name))
        found, expected = by_tiled(feed_of, day), by_model(day)
        for stream, (messages, gaps) in expected.items():
            assert [each[:2] for each in found[stream][0]] == [each[:2] for each in messages]
            assert found[stream][1] == gaps
