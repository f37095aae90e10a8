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
from tests.support.waiting import wait_until

BACKLOG = 8192


@contextmanager
def two_hosts():
    """One with tiled on xdp and one without, each with the words that start a program there."""
    with (
        veth_rig("xdp", cpus=MEASURED_CPU) as rig,
        veth_rig("socket") as plain,
        running(rig, depth=16384) as daemon,
    ):
        for each in rig, plain:
            each.peer.run("ping", "-c1", ADDRESS)
        yield daemon, (rig, (*TILED, "exec", "--run-dir", daemon.run_dir, "--")), (plain, ())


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


def calls(sides, rounds):
    peer, ((rig, words), (plain, _)) = build_c("exec_peer.c", "-pthread"), sides
    with (
        started(rig.host, MEASURED_CPU, *words, peer) as ours,
        started(plain.host, MEASURED_CPU, peer) as theirs,
    ):
        assert ours.line() == theirs.line() == "ready"
        for size in 64, 1472:
            pairs = {"ours": (rig, ours), "theirs": (plain, theirs)}
            ways = {
                name: partial(repeated, partial(backlog, *each, size))
                for name, each in pairs.items()
            }
            samples = interleave(ways, rounds).values()
            name = f"recvfrom of a backlog, {size} bytes, the program alone"
            yield compare(name, "the kernel", *samples, unit="ns of CPU a packet", at_most=0.1)
        with started(plain.peer, MEASURED_CPU, peer, "threaded") as threaded:
            threaded.line()
            ways = {each: partial(timed, each, "other 20000") for each in (ours, theirs, threaded)}
            with_it, *others = interleave(ways, 20 * rounds).values()
    for kind, without in zip(("one thread", "several threads"), others, strict=True):
        more = [statistics.median(a - b for a, b in zip(with_it, without, strict=True))]
        name, notes = (
            f"added to another descriptor's call, {kind}",
            {"to": statistics.median(without)},
        )
        yield compare(name, "the limit", more, [10], unit="ns", at_most=1, notes=notes)


def steady_stream(daemon, sides, rounds, seconds):
    """The stream of `host`, to its blocking C loop."""
    loop, ways = build_c("udp_peer.c", "-pthread", "-lm"), []
    with ExitStack() as stack:
        for rig, words in sides:
            command = *words, loop, "follow", PORT, 0
            receiver = stack.enter_context(started(rig.host, MEASURED_CPU, *command))
            processes = {"loop": receiver.pid} | ({"tile": daemon.worker_pid()} if words else {})
            ways.append(partial(host.stream_to, rig, PORT, receiver, processes, seconds))
        measures = {way: lambda way=way: host.round_of(*repeated(way)) for way in ways}
        found = interleave(measures, rounds).values()
    name = f"a C loop under exec, {host.RATE:,} packets a second, the whole host"
    return host.row(name, "the kernel", *found, "µs of CPU a packet", None)


def run(quick):
    with two_hosts() as (daemon, *sides):
        yield from calls(sides, 5 if quick else 15)
        wait_until(lambda: not daemon.consumers())
        yield steady_stream(daemon, sides, *(3, 1.0) if quick else (7, 2.0))
