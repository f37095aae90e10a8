"""Random days of a feed: what the exchange sent, and what each line made of it."""

from dataclasses import dataclass, field

from tests.feeds import exchanges
from tests.feeds.model import Packet, on_the_wire
from tiled import formats
from tiled.formats.fields import bits_of

HOLD = 5000  # microseconds, as all times here are
SECOND = 10**6
ENCODERS = {
    "MOLDUDP64": exchanges.mold,
    "IEX_TP": exchanges.iex,
    "MDP3": exchanges.mdp3,
    "RTP": exchanges.rtp,
    "PITCH": exchanges.pitch,
    "PILLAR": exchanges.pillar,
    "EOBI": exchanges.eobi,
    "MEMX": exchanges.memx,
    "MIAX": exchanges.miax,
}


@dataclass
class Day:
    name: str
    lines: int  # and one more, that only retransmits
    arrivals: list = field(default_factory=list)  # of (time, line, stream, Packet)
    truth: dict = field(default_factory=dict)  # for each stream, its (run, number, bytes)

    @property
    def how(self):
        return getattr(formats, self.name)

    def put_in_order(self):
        """No two get the same time, since a feed may take such packets in any order."""
        self.arrivals.sort(key=lambda each: each[:2])
        for index, (time, *rest) in enumerate(self.arrivals[1:], 1):
            self.arrivals[index] = max(time, self.arrivals[index - 1][0] + 1), *rest

    def wire(self):
        """For each line, its times and datagrams."""
        lines = [[] for _ in range(self.lines + 1)]
        for time, line, stream, (session, number, messages, clock) in self.arrivals:
            packet = ENCODERS[self.name](number, messages, session, stream=stream, clock=clock)
            lines[line].append((time, packet))
        return lines


def _send_run(chance, day, stream, run, session, number, now):
    """The times and packets of one run."""
    how, sent = day.how, []
    pace = chance.choice([100, 100, 1000, 30_000])
    has_heartbeats = how.numbers == "messages"
    for index in range(chance.choice([12, 60, 200, 200, 700])):
        count = chance.randint(1, 4) if how.length else 1
        step = how.numbers == "messages"
        messages = tuple(b"%d %d %d %d" % (stream, run, index, n) for n in range(count))
        day.truth[stream] += [(run, number + n * step, each) for n, each in enumerate(messages)]
        now += chance.randint(pace // 2, 2 * pace)
        sent.append((now, Packet(session, on_the_wire(how, number), messages, now)))
        number += count if step else 1
        if chance.random() < 0.01:
            for _ in range(chance.randint(1, 4)):
                now += SECOND
                if has_heartbeats:
                    sent.append((now, Packet(session, on_the_wire(how, number), (), now)))
    return sent


def _carry(chance, day, stream, sent, delays, alive):
    """Deal a run onto the lines. Some line has its first packets and its last, in time."""
    loss, steady = chance.choice([0, 0.02, 0.2]), min(alive, key=delays.__getitem__)
    for line in alive:
        outage = range(0)
        if chance.random() < 0.3:
            # Just after a reset, one that ends where the last run did looks like that run's tail.
            later = [n for n, (time, _) in enumerate(sent) if time > sent[4][0] + 2 * HOLD]
            outage = range(
                at := chance.choice(later or [len(sent)]), at + chance.choice([5, 50, 500])
            )
        for index, (time, packet) in enumerate(sent):
            is_edge = line == steady and (index in (2, 3) or index >= len(sent) - 3)
            if is_edge or (chance.random() >= loss and index not in outage):
                for _ in range(1 + (chance.random() < 0.02)):
                    jitter = chance.randrange(300) * (chance.random() < 0.3)
                    day.arrivals.append((time + delays[line] + jitter, line, stream, packet))


def _retransmit(chance, day, stream, sent, alive):
    """Send some packets again while the run goes on, on a live line or on the one for that."""
    at = chance.randrange(5, len(sent) - 5)
    first, line = chance.choice([0, chance.randrange(at)]), chance.choice([*alive, day.lines])
    again = [packet for _, packet in sent[first:at] if packet.messages]
    for index, packet in enumerate(again[: chance.choice([1, 2, 20, 600])]):
        if (time := sent[at][0] + HOLD + 10 * index) < sent[-4][0] - HOLD:
            day.arrivals.append((time, line, stream, packet))


def _follow_stream(chance, day, stream):
    how, bits = day.how, bits_of(day.how.sequence)
    delays = [chance.randrange(HOLD // 2) for _ in range(day.lines)]
    alive, now, session = [*range(day.lines)], 0, 1
    number = chance.choice([1, 1, 5000, 2 ** min(bits, 32) - 90, 2 ** min(bits - 1, 31) - 90])
    day.truth[stream] = []
    for run in range(1 if how.first is None else chance.randint(1, 4)):
        if run:
            number, now = how.first, now + chance.choice([2 * HOLD, 300_000, 10 * SECOND])
            session += bool(how.session) and chance.random() < 0.5
        sent = _send_run(chance, day, stream, run, session * bool(how.session), number, now)
        _carry(chance, day, stream, sent, delays, alive)
        for _ in range(chance.choice([0, 1, 3])):
            _retransmit(chance, day, stream, sent, alive)
        now = sent[-1][0]
        if abs(day.truth[stream][-1][1] - 2**32) < 2 * how.reorder:
            break  # a reset so near to where the counter wraps around looks like a small gap
        if chance.random() < 0.3:  # lines die and come back
            alive = chance.sample(range(day.lines), chance.randint(1, day.lines))


def random_day(chance, name):
    day = Day(name, chance.randint(1, 3))
    for stream in chance.sample(range(256), chance.randint(1, 3)) if day.how.stream else [0]:
        _follow_stream(chance, day, stream)
    day.put_in_order()
    return day
