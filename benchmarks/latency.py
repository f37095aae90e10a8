"""Round trips over a veth: a numba consumer on xdp, beside a C server on a blocking socket.

Each side is tried in every way that the cores allow, and its best counts. The client blocks.
"""

import os
import signal
import socket
import statistics
from functools import partial
from typing import NamedTuple

from benchmarks.harness import compare, interleave
from benchmarks.peers import numbers_from, pin, udp_peer
from tests.support.daemon import PORT, running
from tests.support.programs import program
from tests.support.rig import HOST, veth_rig

ECHO = """
    import numba, tiled.compiled

    @numba.njit(nogil=True)
    def echo(channel, once):
        while not once:
            channel.reply(channel.recv_batch(spin={spin}))

    with tiled.attach("test") as channel:
        echo(channel, True)
        print("ready")
        echo(channel, False)
"""


def trips(rig, cpu, port, count, into):
    into.append(numbers_from(rig.peer, cpu, "ping", HOST[socket.AF_INET], port, count))
    return into[-1][0]


class Placement(NamedTuple):
    client_cpu: int
    tile_cpu: int
    consumer_cpu: int
    waiting: dict  # the tile's
    spin: float  # the consumer's
    policy: int = os.SCHED_OTHER  # the consumer's


def placements():
    cpus = sorted(os.sched_getaffinity(0))
    spins, sleeps = {"wait": "spin"}, {"wait": "sleep"}
    if len(cpus) >= 3:
        return {"a core each": Placement(*cpus[:3], spins, 1.0)}
    first, last = cpus[0], cpus[-1]
    return {
        "the tile spins; the consumer spins on the client's core when that is idle": Placement(
            first, last, first, spins, 1.0, os.SCHED_IDLE
        ),
        "the consumer spins; the tile shares the client's core, and spins for 3 µs": Placement(
            first, first, last, {"wait": "adaptive", "spin_us": 3}, 1.0
        ),
        "all on one core": Placement(first, first, first, sleeps, 0.0),
    }


def contest(placement, count, rounds):
    """Ours, and C's where it does best: each as a list of (median, 99th percentile)."""
    client_cpu, tile_cpu, consumer_cpu, waiting, spin, policy = placement
    ours, theirs = [], {client_cpu: [], max(os.sched_getaffinity(0)): []}
    with veth_rig("xdp", cpus=tile_cpu, **waiting) as rig, running(rig, depth=256) as daemon:
        with program(daemon, ECHO.format(spin=spin)) as consumer:
            assert consumer.line() == "ready"
            pin(consumer.pid, consumer_cpu)
            os.sched_setscheduler(consumer.pid, policy, os.sched_param(0))

            def c_server(cpu):
                quiet = daemon.worker_pid(), consumer.pid
                for pid in quiet:
                    os.kill(pid, signal.SIGSTOP)
                try:
                    with udp_peer(rig.host, cpu, "echo", PORT + 1) as server:
                        server.line()
                        return trips(rig, client_cpu, PORT + 1, count, theirs[cpu])
                finally:
                    for pid in quiet:
                        os.kill(pid, signal.SIGCONT)

            sides = {cpu: partial(c_server, cpu) for cpu in theirs}
            interleave(
                {"ours": partial(trips, rig, client_cpu, PORT, count, ours), **sides}, rounds
            )
    return ours[1:], {cpu == client_cpu: samples[1:] for cpu, samples in theirs.items()}


def typical(samples):
    return statistics.median(median for median, _ in samples)


def run(quick):
    count, rounds = (3000, 3) if quick else (10_000, 7)
    results = {name: contest(each, count, rounds) for name, each in placements().items()}
    best = min(results, key=lambda name: typical(results[name][0]))
    ours, by_place = results[best]
    shares_core = min(by_place, key=lambda shared: typical(by_place[shared]))
    notes = {"ours with": best, "C on the client's core": str(shares_core).lower()}
    if False in by_place:
        notes["C's median on another core"] = typical(by_place[False]) / 1000
    for index, title in enumerate(["median", "99th percentile"]):
        sides = (
            [sample[index] / 1000 for sample in side] for side in (ours, by_place[shares_core])
        )
        peer = "a C echo server on a socket"
        yield compare(
            f"round trip on xdp, {title}", peer, *sides, unit="µs", at_most=1, notes=notes
        )
