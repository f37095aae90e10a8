"""The whole host's CPU time for each 8 KiB datagram on a veth: AF_XDP beside the kernel path.

That is the time of the tile, of a Python consumer, of ksoftirqd, and of the peer, in whose sends a
veth does the receiving kernel's work. The tile is stopped during each burst, so that it works in
batches, as at an instrument's rate, and wake-ups do not hide the rest. Datagrams are never merged.

The kernel path is measured twice: as the socket provider has it, and behind an XDP program that
passes everything, as on an interface that xdp serves.
"""

import os
import signal
import socket
import statistics
import struct
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Final

import numpy as np

from benchmarks.harness import Result, Spoiled, compare, cpu_seconds, interleave, repeated, two_cpus
from benchmarks.peers import pin
from tests.support.daemon import PORT, running
from tests.support.programs import program
from tests.support.rig import HOST, veth_rig
from tests.xdp.opened import fixed_verdict
from tiled.abi.mmsg import SOL_UDP, UDP_SEGMENT
from tiled.providers.xdp.program import XDP_PASS

SIZE, TRAIN, BURST, BURSTS = 8192, 7, 64, 25  # a train is one call; a burst, so many of those
COUNT: Final = TRAIN * BURST * BURSTS
MEASURED_CPU, FEEDING_CPU = two_cpus()
CONSUMER: Final = """
with tiled.attach("test") as channel:
    print("ready")
    while True:
        batch = channel.recv_batch(1024)
        batch.records("<u8").sum()
        if {echoes}:
            channel.reply(batch)
"""


def _softirq_threads() -> list[int]:
    return [int(pid) for pid in os.listdir("/proc") if pid.isdecimal() and _is_ksoftirqd(pid)]


def _is_ksoftirqd(pid: str) -> bool:
    return int(pid) < 1000 and Path(f"/proc/{pid}/comm").read_text().startswith("ksoftirqd")


class Side:
    def __init__(
        self, stack: ExitStack, provider: str, echoes: bool, passing: bool = False
    ) -> None:
        rig = stack.enter_context(veth_rig(provider, mtu=9000, cpus=MEASURED_CPU))
        for host, name in (rig.peer, rig.wire), (rig.host, rig.interface):
            host.run("ethtool", "-K", name, "tx-udp-segmentation", "off")
        if passing:
            stack.enter_context(fixed_verdict(rig, XDP_PASS))
        rig.peer.run("ping", "-c1", HOST[socket.AF_INET])
        self._daemon = stack.enter_context(running(rig, depth=4096))
        consumer = stack.enter_context(program(self._daemon, CONSUMER.format(echoes=echoes)))
        assert consumer.line() == "ready"
        pin(consumer.pid, MEASURED_CPU)
        self._peer = stack.enter_context(rig.peer.socket())
        self._peer.setblocking(True)  # with a time-out, Python would poll before each call
        self._peer.setsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, struct.pack("ll", 1, 0))
        self._peer.setsockopt(SOL_UDP, UDP_SEGMENT, SIZE)
        self._peer.connect((HOST[socket.AF_INET], PORT))
        self._path, self._echoes = rig.path, echoes
        self._parts = {
            "tile": [self._daemon.worker_pid()],
            "consumer": [consumer.pid],
            "ksoftirqd": _softirq_threads(),
        }
        self.costs: defaultdict[str, list[float]] = defaultdict(list)

    def _spent(self) -> dict[str, float]:
        return {name: sum(map(cpu_seconds, pids)) for name, pids in self._parts.items()}

    def measure(self) -> float:
        train, answer = np.random.default_rng(1).bytes(TRAIN * SIZE), bytearray(SIZE)
        (worker,) = self._parts["tile"]
        books, before, sending = self._daemon.books(), self._spent(), 0.0
        answers = 0
        for _ in range(BURSTS):
            os.kill(worker, signal.SIGSTOP)
            time.sleep(0.001)
            began = time.thread_time()
            for _ in range(BURST):
                self._peer.send(train)
            os.kill(worker, signal.SIGCONT)
            time.sleep(0.01)
            with suppress(BlockingIOError):
                for _ in range(TRAIN * BURST * self._echoes):
                    answers += self._peer.recv_into(answer) == SIZE
            sending += time.thread_time() - began
        spent = {name: now - before[name] for name, now in self._spent().items()}
        spent["sender"] = sending
        time.sleep(0.05)
        after = self._daemon.books()
        if (published := after.published - books.published) != COUNT:
            raise Spoiled(f"the tile got {published} of {COUNT} datagrams")
        if answers != COUNT * self._echoes:
            raise Spoiled(f"{answers} of {COUNT} datagrams came back")
        assert (after.rx_packets - books.rx_packets)[self._path] > 0.99 * COUNT
        assert (after.tx_packets - books.tx_packets)[self._path] >= 0.99 * COUNT * self._echoes
        for name, seconds in spent.items():
            self.costs[name].append(1e9 * seconds / COUNT)
        return 1e9 * sum(spent.values()) / COUNT


def run(quick: bool) -> Iterator[Result]:
    os.sched_setaffinity(0, {FEEDING_CPU})
    for work, echoes in ("received", False), ("echoed", True):
        with ExitStack() as stack:
            sides = {
                "xdp": Side(stack, "xdp", echoes),
                "the kernel path behind XDP": Side(stack, "socket", echoes, passing=True),
                "the socket provider": Side(stack, "socket", echoes),
            }
            measures = {name: partial(repeated, side.measure) for name, side in sides.items()}
            samples = interleave(measures, 3 if quick else 15)
        for peer in list(sides)[1:]:
            notes = {
                f"{whose} {part}": statistics.median(costs)
                for whose, side in (("our", sides["xdp"]), ("its", sides[peer]))
                for part, costs in side.costs.items()
            }
            name, both = f"xdp, 8 KiB {work}, the whole host", (samples["xdp"], samples[peer])
            yield compare(name, peer, *both, unit="ns a packet", at_most=1, notes=notes)
