"""What a steady stream and a round trip cost the whole host, with default settings.

The receiver has one core, for its tile and its consumer together, and their time counts as the
scheduler has it, wake-ups and all. A veth runs the receiving kernel in the sender, so the sender's
time in its calls counts too. Its time between them does not, since it spins to keep its pace.
"""

import resource
import socket
import statistics
import time
from contextlib import ExitStack
from typing import NamedTuple

from benchmarks.harness import (
    Spoiled,
    compare,
    cpu_seconds,
    interleave,
    repeated,
    two_cpus,
)
from benchmarks.peers import numbers_from, pin, udp_peer
from benchmarks.sockets import CONSUMER
from tests.support.daemon import PORT, running
from tests.support.programs import program
from tests.support.rig import HOST, veth_rig
from tiled.config.schema import MAX_DELAY

MEASURED_CPU, FEEDING_CPU = two_cpus()
RATE, SIZE, TRIPS = 50_000, 64, 20_000
ADDRESS = HOST[socket.AF_INET]
TIMER = """
def report():
    count = 0
    for _ in sys.stdin:
        new = np.concatenate(delays or [[0]])
        count += len(new) * bool(delays)
        delays.clear()
        print(count, *np.percentile(new, [50, 99]).astype(int), flush=True)
delays = []
threading.Thread(target=report, daemon=True).start()
with tiled.attach("timed") as channel:
    print("ready")
    while True:
        sent = channel.recv_batch().records("<i8")
        delays.append(time.monotonic_ns() - sent)
"""
README_ECHO = """
with tiled.attach("test") as channel:
    print("ready")
    while True:
        data, address = channel.recvfrom()
        channel.sendto(data, address)
"""
NUMBA_ECHO = """
import numba, tiled.compiled

@numba.njit(nogil=True)
def echo(channel, once):
    while not once:
        channel.reply(channel.recv_batch())

with tiled.attach("test") as channel:
    echo(channel, True)
    print("ready")
    echo(channel, False)
"""


class Round(NamedTuple):
    cost: float  # for each packet or round trip; all are in µs
    median: float
    worst: float  # the 99th percentile
    parts: dict[str, float]  # of the cost


class Meter:
    def __init__(self, processes):
        self._processes = processes
        self._began = {name: cpu_seconds(pid) for name, pid in processes.items()}

    def micros_for_each(self, count):
        now = {name: cpu_seconds(pid) for name, pid in self._processes.items()}
        return {name: 1e6 * (now[name] - began) / count for name, began in self._began.items()}


def told(receiver):
    receiver.tell()
    return [int(word) for word in receiver.line().split()]


def stream_to(rig, port, receiver, processes, seconds, rate=RATE, burst=0):
    """The parts of a packet's cost, and what the receiver then says after its count."""
    before, meter = told(receiver)[0], Meter(processes)
    sent, in_kernel = numbers_from(
        rig.peer, FEEDING_CPU, "trickle", ADDRESS, port, SIZE, rate, seconds, burst
    )
    parts = meter.micros_for_each(sent) | {"sender": in_kernel / 1000 / sent}
    time.sleep(0.05)
    count, *rest = told(receiver)
    if count - before != sent:
        raise Spoiled(f"{sent - count + before} of {sent} packets were lost")
    return parts, rest


def round_of(parts, delays):
    return Round(sum(parts.values()), *(ns / 1000 for ns in delays), parts)


def started_consumer(stack, daemon, source):
    imports = "import sys, threading, time, numpy as np"
    consumer = stack.enter_context(program(daemon, source, imports=imports))
    assert consumer.line() == "ready"
    pin(consumer.pid, MEASURED_CPU)
    return consumer


def connected_rig(stack, provider):
    rig = stack.enter_context(veth_rig(provider, cpus=MEASURED_CPU))
    rig.peer.run("ping", "-c1", ADDRESS)
    return rig


def our_stream(stack, provider, seconds):
    """Delays are taken in a run of their own, since timing them costs Python much."""
    rig = connected_rig(stack, provider)
    channels = [{"name": "test", "ports": PORT}, {"name": "timed", "ports": PORT + 1}]
    daemon = stack.enter_context(running(rig, channels))
    consumer, timer = (started_consumer(stack, daemon, each) for each in (CONSUMER, TIMER))
    processes = {"tile": daemon.worker_pid(), "consumer": consumer.pid}

    def measure():
        parts = stream_to(rig, PORT, consumer, processes, seconds)[0]
        return round_of(parts, stream_to(rig, PORT + 1, timer, {}, seconds / 2)[1])

    return lambda: repeated(measure)


def c_stream(stack, nap, seconds):
    rig = connected_rig(stack, "socket")
    loop = stack.enter_context(udp_peer(rig.host, MEASURED_CPU, "follow", PORT, nap))
    return lambda: round_of(
        *repeated(lambda: stream_to(rig, PORT, loop, {"loop": loop.pid}, seconds))
    )


def trips_to(rig, processes):
    """The client shares the core."""
    meter, before = Meter(processes), sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    delays = numbers_from(rig.peer, MEASURED_CPU, "ping", ADDRESS, PORT, TRIPS)
    client = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2]) - before
    return round_of(meter.micros_for_each(TRIPS) | {"client": 1e6 * client / TRIPS}, delays)


def our_trips(stack, source):
    rig = connected_rig(stack, "xdp")
    daemon = stack.enter_context(running(rig))
    consumer = started_consumer(stack, daemon, source)
    return lambda: trips_to(rig, {"tile": daemon.worker_pid(), "consumer": consumer.pid})


def c_trips(stack):
    rig = connected_rig(stack, "socket")
    server = stack.enter_context(udp_peer(rig.host, MEASURED_CPU, "echo", PORT))
    server.line()
    return lambda: trips_to(rig, {"server": server.pid})


def row(name, peer, ours, theirs, unit, target):
    notes = {}
    for whose, rounds in ("our", ours), ("its", theirs):
        notes[f"{whose} median delay, µs"] = statistics.median(each.median for each in rounds)
        notes[f"{whose} 99th percentile"] = statistics.median(each.worst for each in rounds)
        for part in rounds[0].parts:
            notes[f"{whose} {part}'s CPU"] = statistics.median(each.parts[part] for each in rounds)
    costs = ([each.cost for each in rounds] for rounds in (ours, theirs))
    return compare(name, peer, *costs, unit=unit, at_most=target, notes=notes)


def streams(rounds, seconds):
    blocking, napping = "a blocking C recvmmsg loop", "a C loop that naps as long"
    with ExitStack() as stack:
        sides = {
            "xdp": our_stream(stack, "xdp", seconds),
            "sockets": our_stream(stack, "socket", seconds),
            blocking: c_stream(stack, 0, seconds),
            napping: c_stream(stack, MAX_DELAY // 1000, seconds),
        }
        found = interleave(sides, rounds)
    unit = "µs of CPU a packet"
    for ours, peer, target in ("xdp", blocking, 0.55), ("sockets", blocking, 0.75):
        name = f"whole host, {RATE:,} packets a second to Python on {ours}"
        yield row(name, peer, found[ours], found[peer], unit, target)
    name = "whole host, the same on xdp, at the same delay"
    yield row(name, napping, found["xdp"], found[napping], unit, 0.9)


def round_trips(rounds):
    peer = "a C echo server"
    with ExitStack() as stack:
        sides = {
            "Python": our_trips(stack, README_ECHO),
            "numba": our_trips(stack, NUMBA_ECHO),
            peer: c_trips(stack),
        }
        found = interleave(sides, rounds)
    for ours, target in ("Python", 1.7), ("numba", 1.5):
        name = f"a round trip's CPU on one core, {ours} on xdp"
        yield row(name, peer, found[ours], found[peer], "µs", target)


def run(quick):
    yield from streams(*(3, 1.0) if quick else (7, 2.0))
    yield from round_trips(3 if quick else 9)
