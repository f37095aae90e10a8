"""Handlers: an echo beside C on a socket and beside DPDK, and what one adds to the loop."""

import os
import statistics
from contextlib import ExitStack

from benchmarks import host, loop, mlx5_dpdk
from benchmarks.harness import HERE, compare, interleave, two_cpus
from tests.handlers import installed
from tests.support.daemon import running
from tiled.handlers.compiling import compile_handler


def named(function):
    return f"{installed(HERE / 'handlers_code.py')}:{function}"


def round_trip(rounds):
    with ExitStack() as stack:
        rig = host.connected_rig(stack, "xdp")
        tile = {"tile": stack.enter_context(running(rig, handler=named("echo"))).worker_pid()}
        sides = {"ours": lambda: host.trips_to(rig, tile), "C": host.c_trips(stack)}
        found = interleave(sides, rounds).values()
    name = "a round trip's CPU on one core, a handler on xdp"
    return host.row(name, "a C echo server", *found, "µs", 0.95)


def added_to_the_loop(rounds):
    with loop.fed_tile(64) as handled, loop.fed_tile(64) as plain:
        handled.add_handler(1, compile_handler(named("look")))
        samples = loop.contest(rounds, handled=loop.ours(handled), plain=loop.ours(plain))
    added = [one - other for one, other in zip(*samples.values(), strict=True)]
    notes = {"without it": statistics.median(samples["plain"])}
    name = "loop in memory, added by a handler that reads a field"
    return compare(name, "3 ns", added, [3] * rounds, unit=loop.UNIT, at_most=1, notes=notes)


def run(quick):
    yield round_trip(5 if quick else 15)
    yield mlx5_dpdk.echo_row(named("echo"), 15 if quick else 101)
    loop.driver()
    os.sched_setaffinity(0, {two_cpus()[0]})
    yield added_to_the_loop(7 if quick else 21)
