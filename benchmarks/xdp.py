"""CPU time for each 64-byte frame on one veth, beside dpdk-testpmd on its AF_XDP driver.

Both spin, so for receiving each one's own count of its time in turns that found packets stands
for its CPU time. On veth the kernel's share of receiving (the XDP program, the copy, the wake-up)
runs in the sender: it is the sender's time, less that with a program that drops everything.
Sending keeps both busy, so there the process's whole CPU time counts, the kernel's included.
"""

import os
import re
import socket
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Final

import numpy as np

from benchmarks.harness import Result, compare, cpu_seconds, interleave, two_cpus
from tests.support.daemon import PORT, running
from tests.support.rig import HOST, PEER, Rig, veth_rig
from tests.support.waiting import wait_until
from tests.xdp.opened import details, link_of
from tiled.providers.socket.messages import SOL_UDP, UDP_SEGMENT
from tiled.providers.xdp import bpf
from tiled.providers.xdp.assembler import Assembler, Register

TARGET: Final = 0.9
PAYLOAD: Final = 64 - 42
BURST: Final = 64  # frames that the driver hands over together, as a loaded card does
WINDOW: Final = 1024  # frames between two looks at the receiver
NOBODY: Final = "02:00:00:00:00:00"  # testpmd's destination: the far end counts it, and drops it
XDP_DROP: Final = 1
MEASURED_CPU, FEEDING_CPU = two_cpus()
V4: Final = socket.AF_INET


def _flood(rig: Rig, count: int, drain: Callable[[], object] = lambda: None) -> float:
    """The sender's nanoseconds for each frame."""
    spent, train = 0, bytes(BURST * PAYLOAD)
    with rig.peer.socket() as sender:
        sender.setblocking(True)
        sender.setsockopt(SOL_UDP, UDP_SEGMENT, PAYLOAD)  # split before the receiver sees it
        sender.connect((HOST[V4], PORT))
        for _ in range(count // WINDOW):
            began = time.thread_time_ns()
            for _ in range(WINDOW // BURST):
                sender.send(train)
            spent += time.thread_time_ns() - began
            drain()
    return spent / count


def _flood_into_nothing(rig: Rig, count: int) -> float:
    code = Assembler()
    code.do(Register.R0, "=", XDP_DROP)
    code.exit()
    with open(bpf.load_program(code.finish(), 0, "drop"), "rb", 0) as program:
        index = link_of(rig.host, rig.interface).index
        with rig.host.entered(), open(bpf.attach(program.fileno(), index, native=True), "rb", 0):
            return _flood(rig, count)


def _arrived(rig: Rig) -> int:
    with rig.peer.entered():
        lines = Path("/proc/thread-self/net/dev").read_text().splitlines()
    return next(int(line.split()[2]) for line in lines if line.split()[0] == f"{rig.wire}:")


def _cost_of_sending(rig: Rig, pid: int, count: int, feed: Callable[[], object]) -> float:
    """The process's nanoseconds for each frame that reaches the far end."""
    first, began, deadline = _arrived(rig), cpu_seconds(pid), time.monotonic() + 60
    while (arrived := _arrived(rig) - first) < count:
        assert time.monotonic() < deadline, f"only {arrived} of {count} frames arrived"
        feed()
    return (cpu_seconds(pid) - began) * 1e9 / arrived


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


class _Receiving:
    """Each contender returns its own time, and notes the sender's."""

    def __init__(self, rig: Rig, count: int) -> None:
        self.rig, self.count = rig, count
        self.senders: dict[str, list[float]] = {"tiled": [], "testpmd": []}
        self.missed_by_testpmd = 0

    def tiled(self) -> float:
        with running(self.rig, depth=2 * WINDOW) as daemon, daemon.attach() as channel:

            def read_a_window() -> None:
                left = WINDOW
                while left:
                    read = len(channel.recv_batch(left, timeout=10))
                    assert read, "frames were lost"
                    left -= read

            self.senders["tiled"].append(_flood(self.rig, self.count, read_a_window))
            (tile,) = daemon.status()["tiles"]
            assert tile["rx_packets"]["fast"] == tile["published"] == self.count
            return float(tile["busy_seconds"] * 1e9 / self.count)

    def testpmd(self) -> float:
        with _testpmd(self.rig, "rxonly") as (_, finish):
            self.senders["testpmd"].append(_flood(self.rig, self.count))
            found = re.search(r"cycles=(\d+) / total \w+ packets=(\d+)\) at (\d+) MHz", finish())
        assert found, "testpmd printed no cycles"
        cycles, packets, megahertz = map(int, found.groups())
        self.missed_by_testpmd += max(self.count - packets, 0)
        return cycles * 1000 / megahertz / packets


def _receive(rig: Rig, count: int, rounds: int) -> Iterator[Result]:
    bench = _Receiving(rig, count)
    contenders = {"tiled": bench.tiled, "testpmd": bench.testpmd}
    own = interleave(contenders | {"drop": lambda: _flood_into_nothing(rig, count)}, rounds)
    floor = min(own["drop"])
    kernel = {name: [each - floor for each in bench.senders[name][-rounds:]] for name in contenders}
    whole = {name: list(map(sum, zip(own[name], kernel[name], strict=True))) for name in contenders}
    notes = {f"{name} in the kernel": statistics.median(kernel[name]) for name in contenders}
    notes |= {"the sender's own": floor, "testpmd missed": bench.missed_by_testpmd}
    for name, samples in ("xdp receive", whole), ("xdp receive, outside the kernel", own):
        ours, theirs = samples["tiled"], samples["testpmd"]
        peer, some = "dpdk-testpmd rxonly", notes if samples is whole else {}
        yield compare(name, peer, ours, theirs, unit="ns/packet", at_most=TARGET, notes=some)


def _send(rig: Rig, count: int, rounds: int) -> Result:
    payloads, to = np.zeros((16 * WINDOW, PAYLOAD), np.uint8), (PEER[V4], PORT)

    def tiled() -> float:
        with running(rig) as daemon, daemon.attach() as channel:
            pid = daemon.worker_pid()
            channel.send_batch(payloads, to)
            cost = _cost_of_sending(rig, pid, count, lambda: channel.send_batch(payloads, to))
            assert daemon.books().tx_packets["fast"] >= count
            return cost

    def testpmd() -> float:
        with _testpmd(rig, "txonly") as (pid, _):
            return _cost_of_sending(rig, pid, count, lambda: time.sleep(0.02))

    samples = interleave({"tiled": tiled, "testpmd": testpmd}, rounds)
    ours, theirs, peer = samples["tiled"], samples["testpmd"], "dpdk-testpmd txonly"
    return compare("xdp send", peer, ours, theirs, unit="ns/packet", at_most=TARGET)


def run(quick: bool) -> Iterator[Result]:
    count, rounds = (1 << 19, 3) if quick else (1 << 21, 7)
    os.sched_setaffinity(0, {FEEDING_CPU})
    with veth_rig("xdp", cpus=[MEASURED_CPU], wait="spin", xdp_mode="copy") as rig:
        mac = link_of(rig.host, rig.interface).mac.hex(":")
        rig.peer.ip(f"neighbour replace {HOST[V4]} lladdr {mac} dev {rig.wire}")
        rig.host.ip(f"neighbour replace {PEER[V4]} lladdr {NOBODY} dev {rig.interface}")
        yield from _receive(rig, count, rounds)
        yield _send(rig, count, rounds)
