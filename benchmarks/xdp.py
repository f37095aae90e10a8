"""CPU time for each 64-byte frame on a veth, beside dpdk-testpmd on its AF_XDP driver.

Both spin, and neither has huge pages. For receiving, each one's own count of its time in turns that
found packets stands for its CPU time. On veth the kernel's share of receiving (the XDP program, the
copy, the wake-up) runs in the sender: it is the sender's time, less that with a program that drops
everything. Sending keeps both busy, so there all CPU time counts: the kernel's, and that of the
program that feeds the tile.

The kernel's share is large and drifts. So each side has a veth of its own, and within a round they
take turns of a few milliseconds, each stopped while the other runs.
"""

import os
import re
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Final

import numpy as np

from benchmarks import xdp_jumbo, xdp_memory
from benchmarks.harness import Result, Spoiled, compare, cpu_seconds, interleave, repeated, two_cpus
from tests.support.daemon import PORT, running
from tests.support.rig import HOST, PEER, Rig, veth_rig
from tests.support.waiting import wait_until
from tests.xdp.opened import details, fixed_verdict, link_of
from tiled.abi.mmsg import SOL_UDP, UDP_SEGMENT

TARGET: Final = 0.9
PAYLOAD: Final = 64 - 42
BURST: Final = 64  # frames that the driver hands over together, as a loaded card does
TURN: Final = 8192  # frames
SENDING_TURN: Final = 8 * TURN  # another process's CPU time moves only at each tick
NOBODY: Final = "02:00:00:00:00:00"  # testpmd's destination: the far end counts it, and drops it
XDP_DROP: Final = 1
MEASURED_CPU, FEEDING_CPU = two_cpus()
V4: Final = socket.AF_INET


@contextmanager
def _rig() -> Iterator[Rig]:
    with veth_rig("xdp", cpus=[MEASURED_CPU], wait="spin", huge_pages=False) as rig:
        mac = link_of(rig.host, rig.interface).mac.hex(":")
        rig.peer.ip(f"neighbour replace {HOST[V4]} lladdr {mac} dev {rig.wire}")
        rig.host.ip(f"neighbour replace {PEER[V4]} lladdr {NOBODY} dev {rig.interface}")
        yield rig


@contextmanager
def _flooder(rig: Rig) -> Iterator[Callable[[], float]]:
    """Yields a function that sends one turn's frames, and returns the nanoseconds for each."""
    train = bytes(BURST * PAYLOAD)

    def flood() -> float:
        began = time.thread_time_ns()
        for _ in range(TURN // BURST):
            sender.send(train)
        return (time.thread_time_ns() - began) / TURN

    with rig.peer.socket() as sender:
        sender.setblocking(True)
        sender.setsockopt(SOL_UDP, UDP_SEGMENT, PAYLOAD)  # split before the receiver sees it
        sender.connect((HOST[V4], PORT))
        yield flood


def _take_turns(
    sides: dict[str, Callable[[], float]], pids: dict[str, int], turns: int
) -> dict[str, float]:
    """The median of each side's turns. Only its own process runs meanwhile."""

    def turn(name: str) -> float:
        for owner, pid in pids.items():
            os.kill(pid, signal.SIGCONT if owner == name else signal.SIGSTOP)
        time.sleep(0.001)
        result = sides[name]()
        time.sleep(0.001)  # a receiver must be idle when it is stopped
        return result

    try:
        samples = interleave({name: partial(turn, name) for name in sides}, turns)
    finally:
        for pid in pids.values():
            os.kill(pid, signal.SIGCONT)
    return {name: statistics.median(each) for name, each in samples.items()}


def _arrived(rig: Rig) -> int:
    with rig.peer.entered():
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.split()[2]) for line in lines if line.split()[0] == f"{rig.wire}:")


def _cost_of_sending(rig: Rig, pid: int, feed: Callable[[], float]) -> float:
    """The nanoseconds of the process and of `feed`, for each frame that reaches the far end."""
    feeding = 0.0
    first, began, deadline = _arrived(rig), cpu_seconds(pid), time.monotonic() + 60
    while (arrived := _arrived(rig) - first) < SENDING_TURN:
        if time.monotonic() > deadline:
            raise Spoiled(f"only {arrived} of {SENDING_TURN} frames arrived")
        feeding += feed()
    return (cpu_seconds(pid) - began + feeding) * 1e9 / arrived


@contextmanager
def _testpmd(rig: Rig, mode: str) -> Iterator[tuple[int, Callable[[], str]]]:
    """Yields its pid, and a function that ends it and returns what it printed."""
    with tempfile.TemporaryDirectory() as folder, open(Path(folder, "log"), "w") as log:
        command = (
            f"stdbuf -oL dpdk-testpmd --lcores 0@{FEEDING_CPU},1@{MEASURED_CPU} --no-huge -m 256 "
            f"--no-pci --no-shconf --no-telemetry --vdev net_af_xdp0,iface={rig.interface} -- "
            f"--total-num-mbufs 8192 --burst {BURST} --record-core-cycles --forward-mode {mode}"
        )
        # Without libxdp's dispatcher, its program is the cheapest that there can be.
        environment = os.environ | {"LIBXDP_SKIP_DISPATCHER": "1", "RUNTIME_DIRECTORY": folder}
        pipes = {"stdin": subprocess.PIPE, "stdout": log, "stderr": log}
        said = Path(log.name).read_text
        with rig.host.popen(*command.split(), env=environment, **pipes) as process:

            def finish() -> str:
                if process.returncode is None:
                    process.communicate(b"\n", timeout=30)
                return said()

            try:
                wait_until(lambda: "Press enter" in said(), what=said)
                yield process.pid, finish
                finish()
            finally:
                process.kill()
    assert "xdp" not in details(rig.host, rig.interface)


def _receive(ours: Rig, theirs: Rig, idle: Rig, turns: int) -> dict[str, float]:
    """Neither has a consumer. The tile verifies every frame's checksums, and publishes it."""
    count = (turns + 1) * TURN
    with ExitStack() as stack:
        daemon = stack.enter_context(running(ours, depth=1024))
        pid, finish = stack.enter_context(_testpmd(theirs, "rxonly"))
        stack.enter_context(fixed_verdict(idle, XDP_DROP))
        rigs = {"tiled": ours, "testpmd": theirs, "drop": idle}
        floods = {name: stack.enter_context(_flooder(rig)) for name, rig in rigs.items()}
        sender = _take_turns(floods, {"tiled": daemon.worker_pid(), "testpmd": pid}, turns)
        (tile,) = daemon.status()["tiles"]
        found = re.search(r"cycles=(\d+) / total \w+ packets=(\d+)\) at (\d+) MHz", finish())
    assert found, "testpmd printed no cycles"
    cycles, packets, megahertz = map(int, found.groups())
    if not tile["rx_packets"]["fast"] == tile["published"] > 0.99 * count < packets:
        raise Spoiled(f"of {count} frames, tiled got {tile['published']} and testpmd {packets}")
    return {
        "tiled": tile["busy_seconds"] * 1e9 / tile["published"],
        "testpmd": cycles * 1000 / megahertz / packets,
        "tiled in the kernel": sender["tiled"] - sender["drop"],
        "testpmd in the kernel": sender["testpmd"] - sender["drop"],
        "the sender's own": sender["drop"],
    }


def _send(ours: Rig, theirs: Rig, turns: int) -> dict[str, float]:
    payloads, to = np.zeros((TURN // 2, PAYLOAD), np.uint8), (PEER[V4], PORT)
    with (
        running(ours) as daemon,
        daemon.attach() as channel,
        _testpmd(theirs, "txonly") as (pid, _),
    ):
        worker = daemon.worker_pid()

        def feed() -> float:
            began = time.thread_time()
            channel.send_batch(payloads, to)
            return time.thread_time() - began

        def wait() -> float:
            time.sleep(0.004)  # testpmd makes its own frames
            return 0

        def tiled() -> float:
            feed()
            return _cost_of_sending(ours, worker, feed)

        testpmd = partial(_cost_of_sending, theirs, pid, wait)
        pids = {"tiled": worker, "testpmd": pid}
        costs = _take_turns({"tiled": tiled, "testpmd": testpmd}, pids, turns)
        assert daemon.books().tx_packets["fast"] >= turns * SENDING_TURN
    return costs


def run(quick: bool) -> Iterator[Result]:
    turns, rounds = (20, 3) if quick else (120, 7)
    os.sched_setaffinity(0, {FEEDING_CPU})
    with _rig() as ours, _rig() as theirs, _rig() as idle:
        received = [repeated(partial(_receive, ours, theirs, idle, turns)) for _ in range(rounds)]
        sent = [repeated(partial(_send, ours, theirs, turns // 10)) for _ in range(rounds)]
    names, unit, settings = ("tiled", "testpmd"), "ns a packet", 'wait = "spin", no huge pages'
    receiving = [
        np.array([each[name] + each[f"{name} in the kernel"] for each in received])
        for name in names
    ]
    with_sender = [each + [one["the sender's own"] for one in received] for each in receiving]
    notes = {key: statistics.median(each[key] for each in received) for key in received[0]}
    peer, how = "dpdk-testpmd rxonly", {"unit": unit, "at_most": TARGET}
    yield compare(f"xdp receive, {settings}", peer, *receiving, notes=notes, **how)
    yield compare(f"xdp receive with the sender, {settings}", peer, *with_sender, unit=unit)
    sending = [[each[name] for each in sent] for name in names]
    yield compare(f"xdp send, {settings}", "dpdk-testpmd txonly", *sending, **how)
    yield from xdp_jumbo.run(quick)
    yield from xdp_memory.run(quick)
