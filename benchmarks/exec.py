"""Unmodified programs under `tiled exec`, beside the same programs on the kernel."""

import statistics
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks import host
from benchmarks.harness import Spoiled, build_c, compare, interleave, repeated
from benchmarks.host import ADDRESS, MEASURED_CPU
from benchmarks.peers import started
from tests.support.daemon import PORT, TILED, running
from tests.support.rig import veth_rig

BACKLOG, RATE, OWN_PORT = 8192, 200_000, 9100


@contextmanager
def with_tiled(provider):
    """A host, the words that start a program there, and the processes that work for it."""
    with (
        veth_rig(provider, cpus=MEASURED_CPU) as rig,
        running(rig, ports=[PORT, PORT + 1]) as daemon,
    ):
        rig.peer.run("ping", "-c1", ADDRESS)
        words = *TILED, "exec", "--run-dir", daemon.run_dir, "--"
        yield rig, words, {"tile": daemon.worker_pid(), "supervisor": daemon.process.pid}


@contextmanager
def without_tiled():
    with veth_rig("socket") as rig:
        rig.peer.run("ping", "-c1", ADDRESS)
        yield rig, (), {}


def timed(program, line):
    program.tell(line)
    return float(program.line())


def backlog(rig, program, size):
    with rig.peer.socket() as sender:
        for _ in range(BACKLOG):
            sender.sendto(bytes(size), (ADDRESS, PORT))
    time.sleep(0.05)
    if (cost := timed(program, f"recvfrom {BACKLOG}")) < 0:
        raise Spoiled(f"some of a backlog of {BACKLOG} packets were lost")
    return cost


def calls(ours, theirs, rounds):
    peer = build_c("exec_peer.c", "-pthread")
    for kind, *more in ("one thread",), ("several threads", "threaded"):
        with ExitStack() as stack:
            programs = {
                rig.host: stack.enter_context(started(rig.host, MEASURED_CPU, *words, peer, *more))
                for rig, words, _ in (ours, theirs)
            }
            assert [each.line() for each in programs.values()] == ["ready"] * 2
            for size in () if more else (64, 1472):
                ways = {
                    rig.host: partial(repeated, partial(backlog, rig, programs[rig.host], size))
                    for rig, _, _ in (ours, theirs)
                }
                samples = interleave(ways, rounds).values()
                name = f"recvfrom of a backlog, {size} bytes, the program alone"
                yield compare(name, "the kernel", *samples, unit="ns of CPU a packet", at_most=0.1)
            ways = {each: partial(timed, each, "other 20000") for each in programs.values()}
            with_it, without = interleave(ways, 20 * rounds).values()
        added = [statistics.median(a - b for a, b in zip(with_it, without, strict=True))]
        name, notes = (
            f"added to another descriptor's call, {kind}",
            {"to": statistics.median(without)},
        )
        yield compare(name, "the limit", added, [10], unit="ns", at_most=1, notes=notes)


def steady_stream(ours, theirs, port, where, target, rounds, seconds):
    """The stream of `host`, four times as fast, to its blocking C loop. Nobody spins."""
    loop, ways = build_c("udp_peer.c", "-pthread", "-lm"), []
    with ExitStack() as stack:
        for rig, words, others in ours, theirs:
            command = *words, loop, "follow", port, 0
            receiver = stack.enter_context(started(rig.host, MEASURED_CPU, *command))
            processes = {"loop": receiver.pid} | others
            ways.append(partial(host.stream_to, rig, port, receiver, processes, seconds, RATE))
        measures = {way: lambda way=way: host.round_of(*repeated(way)) for way in ways}
        found = interleave(measures, rounds).values()
    name = f"whole host, {RATE:,} packets a second to a C loop under exec, {where}"
    return host.row(name, "the kernel", *found, "µs of CPU a packet", target)


def run(quick):
    length = (3, 1.0) if quick else (7, 2.0)
    with without_tiled() as theirs:
        with with_tiled("xdp") as ours:
            yield from calls(ours, theirs, 5 if quick else 15)
            yield steady_stream(ours, theirs, OWN_PORT, "its own port on xdp", 0.7, *length)
            yield steady_stream(ours, theirs, PORT, "a configured port on xdp", 0.7, *length)
        with with_tiled("socket") as ours:
            yield steady_stream(ours, theirs, OWN_PORT, "its own port on sockets", 1.05, *length)
