"""A plain model of arbitration, which runs the tables of `tiled.feeds.rules`.

It follows one stream of packets that are already parsed. It keeps whole messages where compiled
code has hashes, and lists where that has islands, and it has no short way and no bound on memory.
"""

import math
from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tiled.feeds import rules as r

WEAK, LIKELY, PROVEN = range(3)


class Packet(NamedTuple):
    session: int
    number: int  # as on the wire
    messages: tuple[bytes, ...]  # none in a heartbeat
    clock: int = 0


@dataclass
class Run:
    """A run, or a doubt, which becomes one."""

    session: int
    origin: int | None
    low: int
    end: int
    since: int
    base: int
    clock: int
    last: int = 0  # when it last moved
    began_at: int = 0
    growing_since: int = 0
    held: list = field(default_factory=list)  # of (first, end, messages, when it came)
    contents: dict = field(default_factory=dict)
    long_gap: range = range(0)
    is_unproven: bool = False
    kind: int = r.BEGIN
    seen: int = 0
    goal: float = math.inf
    packets: int = 0
    lines: dict = field(default_factory=dict)  # those in a doubt, with their next numbers


@dataclass
class Line:
    run: Run | None = None
    expected: int = 0
    spoke: int = 0
    replay: tuple[int, int] = (0, 0)  # its next number, and until when


def look_up(table, facts):
    return next(e.then for e in table if facts & e.when == e.when and not facts & e.unless)


def facts_of(**facts):
    return sum(getattr(r, name) for name, is_true in facts.items() if is_true)


def nearest(number, period, near):
    return near + (number - near + period // 2) % period - period // 2


def on_the_wire(how, number):
    lowest = how.period % 2
    return (number - lowest) % how.period + lowest


class Model:
    def __init__(self, how, lines, hold):
        self.how, self.period, self.hold, self.line_count = how, how.period, hold, lines
        self.quiet, self.brief = max(r.QUIET_NS, 2 * hold), max(r.BRIEF_NS, hold)
        self.runs, self.doubt, self.lines = [], None, defaultdict(Line)
        self.now, self.loops, self.delivering, self.expected = 0, False, -1, 0
        self.messages, self.gaps = [], []  # (run, number, bytes) and (run, first, count)

    @property
    def run(self):
        return self.runs[-1]

    def count(self, packet):
        count = len(packet.messages)
        return count if self.how.numbers == "messages" else min(count, 1)

    def near(self, packet, number):
        return nearest(packet.number, self.period, number)

    def is_live(self, line):
        return line.run is self.run and self.now - line.spoke <= self.quiet

    def contents(self, run, packet, number):
        """What the run may remember of the packet: for each number, its messages and header."""
        if self.how.numbers == "messages":
            parts = [(each, 0) for each in packet.messages]
        else:
            parts = [(packet.messages, packet.clock)] * self.count(packet)
        return {n: part for n, part in enumerate(parts, number) if 0 <= n - run.base < r.PRINTS}

    def compare(self, run, packet, number):
        mine = self.contents(run, packet, number)
        pairs = [(mine[n], run.contents[n]) for n in mine if n in run.contents]
        if any(new[0] != old[0] for new, old in pairs):
            return r.DIFFERS
        return r.COPY * any(new == old for new, old in pairs)

    def clock_lead(self, packet):
        return nearest(packet.clock - self.run.clock, 2**32, 0) if self.how.clock else 0

    def unwrap(self, line, packet):
        run, far, own = self.run, self.how.reorder, self.near(packet, line.expected)
        if line.run is run and own == line.expected:
            return own
        if self.is_live(line) and line.expected - far <= own <= run.end + far:
            return own
        number, lead = self.near(packet, run.end), self.clock_lead(packet)
        lap, is_back = self.period * (self.period <= 2**32), not self.is_live(line)
        if number > run.end + far:
            may_lag = is_back and self.now - run.last <= self.hold and number - lap >= run.low
            return number - lap * (lead < 0 or (lead == 0 and may_lag))
        return number + lap * (lead > 0 and is_back and number < run.end - far)

    def facts_of_first(self, packet, number, is_far):
        run, first = self.run, self.how.first
        is_aged = is_far or (run.end != run.low and self.now - run.since > self.hold)
        if first is None:
            return facts_of(NEAR_FIRST=True, AT_FIRST=is_aged and number == run.low)
        is_earlier = number < run.low and self.now - run.began_at > self.quiet
        number = packet.number if is_far else number
        if not first <= number < first + self.how.reorder:
            return 0
        return facts_of(
            NEAR_FIRST=True, AT_FIRST=is_aged and (number == first or is_far or is_earlier)
        )

    def facts_of_run(self, line, packet, number):
        run, far, end = self.run, self.how.reorder, number + self.count(packet)
        if number > run.end + far:
            wraps = packet.number < on_the_wire(self.how, run.end) and self.how.first is not None
            return r.FAR_AHEAD | (self.facts_of_first(packet, number, True) if wraps else 0)
        is_joined, is_paused = line.run is run, self.now - run.last >= self.quiet
        is_known = is_joined and (self.is_live(line) or number == line.expected or not is_paused)
        back = (line.expected if is_known else run.end) - number
        steps_back = back > 0 and (is_joined or is_paused)
        is_open = self.delivering < len(self.runs) - 1 or end > self.expected
        replay, until = line.replay
        return (
            facts_of(
                STEPS_BACK=steps_back,
                FAR_BACK=steps_back and back > far,
                WANTED=is_open or end >= run.end + bool(packet.messages),
                GIVEN_UP=number in run.long_gap,
                REPLAYED=self.now < until and 0 <= self.near(packet, replay) - replay <= far,
            )
            | (self.facts_of_first(packet, number, back > far) if steps_back else 0)
            | self.compare(run, packet, number)
        )

    def facts_of_old_run(self, line, packet, number, known):
        (old, run), far = self.runs[-2:], self.how.reorder
        there, age = self.near(packet, old.end), self.now - run.began_at
        resumes = 0 <= there - old.end <= far
        away = there - (line.expected if line.run is old else old.end)
        is_beyond = self.delivering == len(self.runs) - 1 and there + self.count(packet) > old.end
        if packet.session != run.session:
            if not (age <= self.quiet or resumes or (line.run is old and 0 <= away <= far)):
                return facts_of(COPY=there < old.end)
        else:
            from_new = abs(number - (line.expected if line.run is run else run.end))
            if line.run is old:
                is_in_time = age <= self.quiet or from_new > far
            else:
                is_young = run.is_unproven and run.end - run.low <= far
                is_in_time = self.now - old.last <= self.hold or (resumes and is_young)
                is_in_time &= from_new > r.BIAS * abs(away) + r.SLACK
            if not (abs(away) <= far and abs(away) < from_new and is_in_time):
                return 0
            if self.compare(old, packet, there) == r.DIFFERS:
                return 0
            if is_beyond and number < run.end and not known & r.DIFFERS:
                return 0  # the newest run has had this number, so it may be a retransmission
        return facts_of(OLD_RUN=True, BEYOND_OLD=is_beyond)

    def rank(self, kind, seen):
        is_new = seen & r.DIFFERS or (seen & r.OTHER_SESSION and not seen & r.COPY)
        is_sign = seen & r.AT_FIRST or (seen & r.PAUSE and seen & r.NEAR_FIRST)
        if kind == r.JUMP:
            return WEAK
        if kind == r.RESTART and is_new:
            return PROVEN
        is_likely = kind == r.RESTART and is_sign and (self.loops or not seen & r.COPY)
        return LIKELY if is_likely or kind == r.RESUME or seen & r.HEARTBEAT else WEAK

    def facts_of_doubt(self, index, packet, number, known):
        doubt, line, far = self.doubt, self.lines[index], self.how.reorder
        there, is_strong = self.near(packet, doubt.end), self.rank(doubt.kind, doubt.seen) > WEAK
        is_full = doubt.seen & r.AT_FIRST and doubt.end >= doubt.goal
        facts = facts_of(STRONG_DOUBT=is_strong, FULL_DOUBT=is_full)
        if not doubt.low - far <= there <= doubt.end + far:
            return facts
        match, is_copy = self.compare(doubt, packet, there), known & r.COPY
        if doubt.kind == r.RESTART and there < doubt.lines.get(index, -math.inf):
            is_aged = doubt.packets > 1 and self.now - doubt.since > self.hold
            is_again = (there == doubt.base or there < doubt.low) and packet.messages and is_aged
            facts |= facts_of(LAPS_DOUBT=is_again or (match == r.DIFFERS and not is_copy))
        own = number - (line.expected if line.run is self.run else self.run.end)
        if match == r.DIFFERS:
            fits = False
        elif known & (r.OTHER_SESSION | r.DIFFERS) or (match == r.COPY and not is_copy):
            fits = True
        elif (
            index in doubt.lines
            and self.rank(doubt.kind, doubt.seen) == PROVEN
            and doubt.packets > 1
        ):
            fits = abs(there - doubt.lines[index]) <= r.BIAS * abs(own) + r.SLACK
        elif index in doubt.lines:
            fits = abs(there - doubt.lines[index]) - is_strong < abs(own)
        else:
            follows_on = self.is_live(line) and 0 <= own <= far
            fits = not follows_on and max(doubt.low - there, there - doubt.end, 0) < abs(own)
        return facts | facts_of(FITS_DOUBT=fits)

    def has_left_run(self, index, packet, number, known):
        doubt, rank = self.doubt, self.rank(self.doubt.kind, self.doubt.seen)
        if doubt.packets < 2 or rank == WEAK or self.now - self.run.last <= self.hold:
            return False
        if known & (r.OTHER_SESSION | r.DIFFERS):
            return True
        if packet.session != doubt.session:
            return False
        if rank == PROVEN and index in doubt.lines:
            return number != self.lines[index].expected
        match = self.compare(doubt, packet, self.near(packet, doubt.end))
        return match == r.DIFFERS and not known & r.COPY

    def facts(self, index, packet):
        """The facts about a packet, and its number in the newest run."""
        if not self.runs:
            return r.UNSTARTED, packet.number
        run, line = self.run, self.lines[index]
        number = self.unwrap(line, packet)
        facts = facts_of(
            HEARTBEAT=not packet.messages,
            PAUSE=self.now - run.last >= self.quiet,
            LEADER=line.run is run and run.end - line.expected <= self.how.reorder,
        )
        if packet.session == run.session:
            facts |= self.facts_of_run(line, packet, number)
        else:
            facts |= facts_of(OTHER_SESSION=True, AT_FIRST=packet.number == self.how.first)
        if len(self.runs) > 1 and packet.session == self.runs[-2].session:
            facts |= self.facts_of_old_run(line, packet, number, facts)
        if self.doubt and packet.session == self.doubt.session:
            facts |= self.facts_of_doubt(index, packet, number, facts)
        if self.doubt:
            facts |= facts_of(LEFT_RUN=self.has_left_run(index, packet, number, facts))
        return facts, number

    def new_run(self, packet, low, origin=None, **more):
        base = low if self.how.first is None else self.how.first
        return Run(packet.session, origin, low, low, self.now, base, packet.clock, **more)

    def keep(self, run, packet, number):
        for each, content in self.contents(run, packet, number).items():
            run.contents.setdefault(each, content)
        run.held.append((number, number + self.count(packet), packet.messages, self.now))

    def take(self, index, packet, number):
        run, line, end = self.run, self.lines[index], number + self.count(packet)
        if line.run is not run or line.expected > run.end:
            line.run, line.expected = run, number
        if end >= line.expected + bool(packet.messages):
            line.expected = end
            if self.doubt:
                self.doubt.lines.pop(index, None)
        if end >= run.end + bool(packet.messages):
            run.since = self.now if run.end == run.low else run.since
            if self.doubt and self.doubt.kind == r.RESTART:
                self.doubt.goal += end - run.end
            run.end, run.last = end, self.now
            run.clock += max(self.clock_lead(packet), 0)
        while self.how.first is not None and end - run.base > self.period:
            run.base, run.contents = run.base + self.period, {}
        self.keep(run, packet, number)

    def join(self, index, packet, facts):
        doubt = self.doubt
        number = self.near(packet, doubt.end)
        end = number + self.count(packet)
        doubt.packets += not (packet.messages and doubt.lines.get(index) == end)
        has_wrapped = number != packet.number and self.how.first is not None
        doubt.seen |= facts & (r.DIFFERS | r.COPY | r.HEARTBEAT | r.AT_FIRST * (not has_wrapped))
        if end > doubt.end or not packet.messages:
            if doubt.seen & r.COPY and 2 * (self.now - doubt.last) > self.quiet:
                doubt.growing_since = self.now
            doubt.last, doubt.clock = self.now, packet.clock
        doubt.low, doubt.end = min(doubt.low, number), max(doubt.end, end)
        doubt.lines[index] = max(doubt.lines.get(index, end), end)
        self.keep(doubt, packet, number)

    def open_doubt(self, index, packet, number, kind, facts):
        if doubt := self.doubt:
            old, new = self.rank(doubt.kind, doubt.seen), self.rank(kind, facts)
            if doubt.packets > 1:
                stays = old > new or old == new > WEAK
            else:
                stays = old > new and index not in doubt.lines
            if stays and self.now - doubt.last <= self.quiet:
                return
            self.drop()
        run, goal = self.run, math.inf
        if kind == r.RESTART:
            if not facts & (r.OTHER_SESSION | r.FAR_AHEAD):
                goal = packet.number + run.end - number
            number, origin = packet.number, self.how.first
        elif kind == r.RESUME:
            number, origin = self.near(packet, self.runs[-2].end), self.runs[-2].end
        elif kind == r.RETURN:
            origin, goal = run.long_gap.start, run.long_gap.stop
        else:
            origin = None
        self.doubt = self.new_run(packet, number, origin, kind=kind, seen=facts, goal=goal)
        self.doubt.growing_since = self.now
        self.join(index, packet, facts)

    def drop(self):
        doubt, self.doubt = self.doubt, None
        if doubt.kind == r.RESUME and doubt.end > (old := self.runs[-2]).end:
            self.gaps.append((len(self.runs) - 2, old.end, doubt.end - old.end))
            old.end = doubt.end
        if doubt.kind != r.JUMP and self.rank(doubt.kind, doubt.seen) == WEAK:
            for index, expected in doubt.lines.items():
                self.lines[index].replay = expected, self.now + self.quiet

    def believe(self):
        doubt, self.doubt, run = self.doubt, None, self.run
        last = max(run.last, doubt.last)
        if doubt.kind == r.JUMP:
            run.held += [(*each[:3], self.now) for each in doubt.held]
            run.end, run.clock = max(run.end, doubt.end), doubt.clock
        else:
            doubt.is_unproven, doubt.began_at = self.rank(doubt.kind, doubt.seen) < PROVEN, self.now
            self.runs.append(doubt)
        self.run.last = last
        for index, line in self.lines.items():
            line.replay = 0, 0
            if index in doubt.lines:
                line.run, line.expected = self.run, doubt.lines[index]

    def decide(self, is_forced):
        doubt, run = self.doubt, self.run
        rank, silence = self.rank(doubt.kind, doubt.seen), self.now - run.last
        is_led = doubt.seen & r.LEADER or doubt.kind == r.RETURN
        is_long, lines = doubt.last - doubt.growing_since >= self.quiet, self.lines.items()
        live = {
            n for n, each in lines if each.run is run and doubt.since - each.spoke <= self.quiet
        }
        is_earlier = doubt.end <= run.low < run.base + self.how.reorder
        has_sign = doubt.seen & (r.AT_FIRST | r.HEARTBEAT)
        numbers, time = float(run.end - run.low), float(run.last - run.since)
        is_burst = (doubt.end - doubt.low) * time > r.BURST * numbers * (doubt.last - doubt.since)
        facts = facts_of(
            MAY_FILL=doubt.kind == r.RESTART and (is_earlier or not has_sign),
            PACED=is_forced or not is_burst,
            CONTRADICTED=run.last - doubt.since > self.hold,
            ABANDONED=not doubt.lines,
            AGREED=doubt.packets > 1,
            IS_JUMP=doubt.kind == r.JUMP,
            PROVEN=rank == PROVEN,
            LIKELY=rank == LIKELY,
            FROM_FIRST=doubt.seen & r.AT_FIRST,
            ALL_LINES=live <= doubt.lines.keys(),
            SEVERAL_LINES=len(doubt.lines) > 1,
            BRIEFLY_QUIET=is_forced or silence >= self.brief,
            QUIET=is_forced or silence >= self.quiet,
            AFTER_PAUSE=is_led and doubt.seen & r.PAUSE,
            CAUGHT_UP=doubt.end >= doubt.goal,
            LONG=is_long and (is_led or not doubt.seen & r.COPY),
            BIG=is_led and doubt.end - doubt.low > self.how.reorder,
            COPIES=doubt.seen & r.COPY,
            FORCED=is_forced,
        )
        {r.BELIEVE: self.believe, r.DROP: self.drop, r.WAIT: int}[look_up(r.DOUBT_RULES, facts)]()

    def deliver(self, has_ended):
        """Deliver what is next. Pass over what has been missing for `hold`."""
        while waiting := [run for run in self.runs[max(self.delivering, 0) :] if run.held]:
            run = waiting[0]
            index = next(n for n, each in enumerate(self.runs) if each is run)
            first, end, messages, _ = lowest = min(run.held, key=lambda each: each[0])
            if index == self.delivering and first <= self.expected:
                run.held.remove(lowest)
                step = self.how.numbers == "messages"
                numbered = [(index, first + n * step, each) for n, each in enumerate(messages)]
                self.messages += [each for each in numbered if each[1] >= self.expected]
                self.expected = max(self.expected, end)
                continue
            have_all_spoken = sum(bool(e.run) for e in self.lines.values()) == self.line_count
            can_begin = self.delivering < 0 and (have_all_spoken or first == self.how.first)
            has_waited = self.now - min(each[3] for each in run.held) >= self.hold
            if not (has_ended or can_begin or has_waited):
                return
            if index > self.delivering:
                self.delivering, self.expected = index, first if run.origin is None else run.origin
                continue
            self.gaps.append((index, self.expected, first - self.expected))
            if first - self.expected > self.how.reorder:
                run.long_gap = range(self.expected, first)
            self.expected = first

    def pass_time(self, now):
        self.now = now
        if self.doubt:
            self.decide(is_forced=False)
        self.deliver(has_ended=False)

    def receive(self, index, packet):
        for lapped in 0, r.LAPPED:
            facts, number = self.facts(index, packet)
            if (action := look_up(r.PACKET_RULES, facts | lapped)) != r.LAP:
                break
            self.loops |= facts & (r.FULL_DOUBT | r.STRONG_DOUBT) == r.FULL_DOUBT
            self.believe()
        line = self.lines[index]
        line.spoke = self.now
        if action == r.BEGIN:
            self.runs.append(self.new_run(packet, number, began_at=self.now))
        if action in (r.BEGIN, r.TAKE):
            self.take(index, packet, number)
        elif action == r.TAKE_OLD:
            old = self.runs[-2]
            number = self.near(packet, old.end)
            old.end = max(old.end, end := number + self.count(packet))
            line.expected = max(line.expected, end) if line.run is old else line.expected
            self.keep(old, packet, number)
        elif action == r.IGNORE:
            replay = self.near(packet, line.replay[0]) + self.count(packet)
            line.replay = replay, self.now + self.quiet
        elif action == r.JOIN:
            self.join(index, packet, facts)
        else:
            self.open_doubt(index, packet, number, action, facts)
        self.pass_time(self.now)

    def end(self):
        self.deliver(has_ended=True)
        if self.doubt:
            self.decide(is_forced=True)
        self.deliver(has_ended=True)
