"""What moderation must not cost, beside the last release: delay, and room for a burst.

Each side has its own veth, daemon and consumer, on one core, and is stopped while the other runs.
The rounds are many and short, so that most have none of a virtual machine's own pauses.
"""

import statistics
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.harness import Spoiled, compare, interleave, repeated
from benchmarks.host import (
    ADDRESS,
    FEEDING_CPU,
    MEASURED_CPU,
    README_ECHO,
    TIMER,
    c_stream,
    our_stream,
    stream_to,
)
from benchmarks.peers import numbers_from, pin
from benchmarks.sockets import CONSUMER
from tests.compat.versions import RELEASE, Version, check_out
from tests.support.daemon import PORT
from tests.support.freezing import freeze, thaw
from tests.support.programs import ROOT
from tests.support.rig import veth_rig
from tiled.config.schema import MAX_DELAY

IMPORTS = "import sys, threading, time, numpy as np, tiled\n"
PEER = f"release {RELEASE}"
QUIET_RATE, LONGEST_BURST = 200, 1 << 16
SPINNING = {"wait": "spin", "consumer_cpu": FEEDING_CPU}  # the tile leaves no room on its core


class Side:
    def __init__(self, stack, version, provider, source, consumer_cpu=MEASURED_CPU, **settings):
        self.rig = stack.enter_context(veth_rig(provider, cpus=MEASURED_CPU, **settings))
        self.rig.peer.run("ping", "-c1", ADDRESS)
        channel = {"name": "timed" if source is TIMER else "test", "ports": PORT}
        daemon = stack.enter_context(version.daemon(self.rig, [channel]))
        self.consumer = stack.enter_context(version.python(daemon, "-c", IMPORTS + source))
        assert self.consumer.line() == "ready"
        pin(self.consumer.pid, consumer_cpu)
        self._pids = daemon.process.pid, *children_of(daemon.process.pid)
        for pid in self._pids:
            freeze(pid)
            stack.callback(thaw, pid)

    @contextmanager
    def _running(self):
        """The worker first, or its supervisor would find it hung."""
        for pid in reversed(self._pids):
            thaw(pid)
        try:
            yield
        finally:
            for pid in self._pids:
                freeze(pid)

    def take(self, measure):
        with self._running():
            return measure(self)


def children_of(pid):
    with open(f"/proc/{pid}/task/{pid}/children") as file:
        return [int(word) for word in file.read().split()]


def delay_after_quiet(side):
    stream = partial(stream_to, side.rig, PORT, side.consumer, {}, 0.15, QUIET_RATE)
    return repeated(stream)[1][0] / 1000


def round_trip(side):
    return numbers_from(side.rig.peer, FEEDING_CPU, "ping", ADDRESS, PORT, 1000)[0] / 1000


def longest_burst(side):
    """The lengths double. One fits if a stream with it in the middle comes whole in three tries."""
    length = 64
    while length < LONGEST_BURST:
        try:
            stream = partial(stream_to, side.rig, PORT, side.consumer, {}, 0.02, burst=2 * length)
            repeated(stream, tries=3)
        except Spoiled:
            break
        length *= 2
    return length


def contest(measure, rounds, *arguments, **settings):
    """Today's figures, and the release's."""
    with ExitStack() as stack:
        versions = {"ours": Version(ROOT), PEER: check_out(RELEASE)}
        sides = {
            name: partial(Side(stack, version, *arguments, **settings).take, measure)
            for name, version in versions.items()
        }
        return interleave(sides, rounds).values()


def added_delay(rounds):
    with ExitStack() as stack:
        sides = {"ours": our_stream(stack, "xdp", 0.1), "C": c_stream(stack, 0, 0.05)}
        ours, theirs = interleave(sides, rounds).values()
    added = [mine.worst - its.worst for mine, its in zip(ours, theirs, strict=True)]
    notes = {"a blocking C loop's own": statistics.median(each.worst for each in theirs)}
    name, limit = "delay added to a stream on xdp, 99th percentile", MAX_DELAY / 1000 + 100
    return compare(
        name, "max_delay and 100 µs", added, [limit] * rounds, unit="µs", at_most=1, notes=notes
    )


def rows(rounds):
    yield added_delay(2 * rounds)
    for provider in "xdp", "socket":
        for name, measure, source, settings in (
            ("a first packet after quiet", delay_after_quiet, TIMER, {}),
            ("a request that is answered", round_trip, README_ECHO, {}),
            ('the same with wait = "spin"', round_trip, README_ECHO, SPINNING),
        ):
            found = contest(measure, rounds, provider, source, **settings)
            yield compare(f"{name}, on {provider}", PEER, *found, unit="µs", at_most=1)
        found = contest(longest_burst, rounds // 8, provider, CONSUMER)
        name = f"the longest burst amid a stream that comes whole, on {provider}"
        yield compare(name, PEER, *found, unit="packets", at_least=1)


def run(quick):
    """No core halts while this file is open. Waking a virtual one takes longer than all the rest,
    and would count against the side that has less to do before it sleeps."""
    with open("/dev/cpu_dma_latency", "wb", buffering=0) as longest_wake_up:
        longest_wake_up.write(bytes(4))
        yield from rows(25 if quick else 75)
