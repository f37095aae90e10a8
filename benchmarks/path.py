"""What trains of packets cost the whole host, from a veth to a Python consumer, beside a C loop.

The method is that of `host`.
"""

import os
import statistics
import time
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import Spoiled, compare, interleave, repeated
from benchmarks.host import FEEDING_CPU, MEASURED_CPU, Meter, started_consumer, told
from benchmarks.peers import udp_peer
from benchmarks.sockets import CONSUMER
from benchmarks.trains import Trains
from tests.support.daemon import PORT, running
from tests.support.rig import veth_rig

RATE = 200_000


def trains_to(trains, receiver, processes, seconds):
    """Nanoseconds for each packet: of the receiver's processes, and of the sender."""
    before, meter = told(receiver)[0], Meter(processes)
    sent, sending = trains.send(RATE, seconds)
    parts = {name: 1000 * micros for name, micros in meter.micros_for_each(sent).items()}
    time.sleep(0.05)
    if lost := sent - told(receiver)[0] + before:
        raise Spoiled(f"{lost} of {sent} packets were lost")
    return parts | {"sender": sending}


def ours(stack, provider, size, merged):
    settings = {"gro": True} if merged else {}
    rig = stack.enter_context(veth_rig(provider, cpus=MEASURED_CPU, **settings))
    daemon = stack.enter_context(running(rig))
    consumer = started_consumer(stack, daemon, CONSUMER)
    processes = {"tile": daemon.worker_pid(), "consumer": consumer.pid}
    return Trains(stack, rig, size, merged), consumer, processes


def c_loop(stack, size, merged):
    rig = stack.enter_context(veth_rig("socket"))
    loop = stack.enter_context(udp_peer(rig.host, MEASURED_CPU, "drain", PORT, *[size] * merged))
    return Trains(stack, rig, size, merged), loop, {"loop": loop.pid}


def contest(providers, size, rounds, seconds, merged=False):
    peer = "a C recvmmsg loop" + " with UDP_GRO" * merged
    with ExitStack() as stack:
        sides = {provider: ours(stack, provider, size, merged) for provider in providers}
        sides[peer] = c_loop(stack, size, merged)
        ways = {name: partial(trains_to, *side, seconds) for name, side in sides.items()}
        found = interleave({name: partial(repeated, way) for name, way in ways.items()}, rounds)
    costs = {name: [sum(one.values()) for one in each] for name, each in found.items()}
    for provider in providers:
        notes = {
            f"{whose} {part}": statistics.median(one[part] for one in found[side])
            for whose, side in (("our", provider), ("its", peer))
            for part in found[side][0]
        }
        name = f"trains to Python on {provider}, {size} bytes" + ", gro = true" * merged
        unit = "ns of the whole host's CPU a packet"
        yield compare(name, peer, costs[provider], costs[peer], unit=unit, notes=notes)


def run(quick):
    os.sched_setaffinity(0, {FEEDING_CPU})
    length = (3, 0.7) if quick else (7, 2.0)
    for size in 64, 1472:
        yield from contest(["xdp", "socket"], size, *length)
    yield from contest(["socket"], 1472, *length, merged=True)
