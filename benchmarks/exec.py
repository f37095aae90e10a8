"""Unmodified programs under `tiled exec`, beside the same programs on the kernel."""

import re
import signal
import socket
import statistics
import sys
import time
from contextlib import contextmanager
from functools import partial

from benchmarks.harness import build_c, compare, interleave, two_cpus
from benchmarks.path import STEP_DOWN
from benchmarks.peers import started
from tests.support.daemon import PORT, TILED, running
from tests.support.rig import HOST, veth_rig
from tests.support.waiting import wait_until

MEASURED_CPU, FEEDING_CPU = two_cpus()
BACKLOG, HOST4 = 8192, HOST[socket.AF_INET]


@contextmanager
def two_hosts():
    """One with tiled on xdp and one without, each with the words that start a program there."""
    with (
        veth_rig("xdp", cpus=MEASURED_CPU, rx_depth=8192) as rig,
        veth_rig("socket") as plain,
        running(rig, depth=16384) as daemon,
    ):
        for each in rig, plain:
            each.peer.run("ping", "-c1", HOST4)
        yield daemon, (rig, (*TILED, "exec", "--run-dir", daemon.run_dir, "--")), (plain, ())


def timed(program, line):
    program.tell(line)
    return float(program.line())


def backlog(rig, program, size):
    with rig.peer.socket() as sender:
        for _ in range(BACKLOG):
            sender.sendto(bytes(size), (HOST4, PORT))
    time.sleep(0.05)
    return timed(program, f"recvfrom {BACKLOG}")


def calls(sides, rounds):
    peer, ((rig, words), (plain, _)) = build_c("exec_peer.c", "-pthread"), sides
    with (
        started(rig.host, MEASURED_CPU, *words, peer) as ours,
        started(plain.host, MEASURED_CPU, peer) as theirs,
    ):
        assert ours.line() == theirs.line() == "ready"
        for size in 64, 1472:
            pairs = {"ours": (rig, ours), "theirs": (plain, theirs)}
            ways = {name: partial(backlog, *each, size) for name, each in pairs.items()}
            samples = interleave(ways, rounds).values()
            name, unit = f"recvfrom of a backlog, {size} bytes", "ns of CPU a packet"
            yield compare(name, "the kernel", *samples, unit=unit, at_most=0.1)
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


def sockperf(rig, words, daemon):
    """Start flat out, and slow down until nothing is lost."""
    rate, place = "max", ("-i", HOST4, "-p", str(PORT))
    while True:
        server = *words, "sockperf", "server", *place, "--buffer-size", 16 << 20
        with started(rig.host, MEASURED_CPU, *server) as receiver:
            wait_until(daemon.consumers if words else lambda: rig.host.run("ss", "-Hlnu").stdout)
            sender = "sockperf", "throughput", *place, "-t", "1", "-m", "64", "--mps", rate
            with started(rig.peer, FEEDING_CPU, *sender, "--dontwarmup") as client:
                found = re.search(r"Total of (\d+) messages sent in ([\d.]+)", client.finish())
            time.sleep(0.1)
            receiver.send_signal(signal.SIGINT)
            received = int(re.search(r"Total (\d+) messages received", receiver.finish())[1])
        wait_until(lambda: not daemon.consumers())
        if received >= int(found[1]):
            return int(found[1]) / float(found[2])
        print(f"lost some of {found[1]}; trying fewer", file=sys.stderr)
        rate = str(int(STEP_DOWN * int(found[1]) / float(found[2])))


def run(quick):
    with two_hosts() as (daemon, *sides):
        yield from calls(sides, 5 if quick else 15)
        wait_until(lambda: not daemon.consumers())
        ways = {index: partial(sockperf, *side, daemon) for index, side in enumerate(sides)}
        samples = interleave(ways, 2 if quick else 5).values()
    name, unit = "sockperf with no loss on xdp, 64 bytes", "packets a second"
    yield compare(name, "the kernel", *samples, unit=unit, at_least=1.2)
