"""The mlx5 provider beside DPDK's driver, each in its best mode, on one virtual NIC.

The model fills a receive queue, or empties a send queue, between two timings. It shares the sides'
core, and is stopped while one is timed. Neither side has huge pages.
"""

import ctypes
import os
import random
import signal
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.harness import Spoiled, build_c, compare, interleave, repeated, two_cpus
from tests.mlx5.bench import open_bench
from tests.mlx5.remote import remote
from tests.mlx5.test_dpdk import dpdk_environment, eal_words
from tests.support.bare_tile import bare_tile
from tests.support.programs import Program
from tiled import jit
from tiled.config import InterfaceConfig
from tiled.jit.layout import address_of
from tiled.providers.base import Steering
from tiled.providers.mlx5.card import open_card
from tiled.providers.mlx5.probe import probe

CPU, PEER = two_cpus()[0], "DPDK's mlx5 driver"
DEPTH, SEND_DEPTH, CHANNELS, HEADERS = 4096, 1024, 16, 42
COUNTS = {"receive": 3072, "classify": 3072, "send": 768}
OUR_MODES = {
    "latency": {},
    "rate": {"tune": "rate"},
    "rate, no strides": {"tune": "rate", "striding": False},
}
DPDK_MODES = {
    "vector, multi-packet": {"rxq_cqe_comp_en": 0},
    "vector, compressed, multi-packet inline": {"txqs_min_inline": 0},
    "striding vector": {
        "mprq_en": 1,
        "rxqs_min_mprq": 1,
        "mprq_log_stride_num": 9,
        "mprq_log_stride_size": 11,
    },
}


class OurSide:
    def __init__(self, stack, link, rule, keys):
        settings = InterfaceConfig(link.name, rx_depth=DEPTH, tx_depth=SEND_DEPTH, **keys)
        needs = probe(link, settings)
        self._code = jit.load("benchmarks.mlx5_loop", queues="tiled.providers.mlx5.native.queues")
        geometry = {"stride": needs.stride, "rx_chunks": DEPTH, "tx_chunks": needs.tx_chunks}
        self._bare = bare = stack.enter_context(
            bare_tile(self._code, slots=256 * CHANNELS, **geometry)
        )
        for port in range(rule.first_port, rule.last_port + 1):
            bare.add_channel(port, 256)
        memory = bare.runner.deal_chunks(bare.wiring.swapping_rings())
        self._card = stack.enter_context(open_card(link, settings, needs, [memory]))
        self._card.steer(Steering((rule,)))
        bare.runner.connect(self._card.tiles[0], link.index, needs.max_frame)
        self._spare = ctypes.c_int64(bare.tile.inbox.landings[0].payload & -64)

    def time(self, work, count, length):
        tile, before = address_of(self._bare.tile), self._bare.counters.published
        self._card.check()
        if work == "send":
            return self._code.send_only(tile, length, count)
        if work == "receive":
            return self._code.receive_only(tile, address_of(self._spare), count)
        elapsed = self._code.receive_to_ring(tile)
        return elapsed if self._bare.counters.published - before == count else -1


@contextmanager
def open_our_side(*arguments):
    os.sched_setaffinity(0, {CPU})
    with ExitStack() as stack:
        yield OurSide(stack, *arguments)


def start_dpdk(stack, bench, devargs, port):
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "libdpdk"], text=True)
    peer = build_c("dpdk_peer.c", *flags.split(), "-march=native")
    environment = dpdk_environment(bench.rig, stack.enter_context(tempfile.TemporaryDirectory()))
    depth = DEPTH * (2 if "mprq_en" in devargs else 1)  # it then counts strides
    command = (
        peer,
        *eal_words(devargs, f"0@{CPU}"),
        "--log-level=critical",
        "--",
        str(depth),
        str(port),
    )
    with bench.rig.host.entered():
        process = Program(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
    stack.enter_context(process)
    stack.callback(process.kill)
    assert process.line() == "ready"

    def timed(*words):
        process.tell(" ".join(map(str, words)))
        return int(process.line())

    return timed


def lap(bench, timed, frames, work, size, bus):
    """Nanoseconds for each packet. It adds the bytes and transactions of each to `bus`."""
    count, model, before = COUNTS[work], bench.nic.process.pid, bench.nic.counters()
    if work != "send":
        bench.put_on_wire(frames)
        bench.counted("received", before["received"] + count)
        time.sleep(0.01)  # until its last completions are due
    os.kill(model, signal.SIGSTOP)
    try:
        elapsed = timed(work, count, HEADERS + size)
    finally:
        os.kill(model, signal.SIGCONT)
    if elapsed < 0:
        time.sleep(0.2)
        timed("receive", DEPTH * 2, 0)  # empties the queue
        raise Spoiled("the model had not written all of its completions")
    if work == "send":
        bench.counted("sent", before["sent"] + count)
        time.sleep(0.01)
    after = bench.nic.counters()
    bus.append([(after[name] - before[name]) / count for name in ("bus_bytes", "bus_transactions")])
    return elapsed / count


def best(samples, modes):
    return min(modes, key=lambda mode: statistics.median(samples[mode]))


def contest(bench, sides, work, size, rounds):
    """The times of each side, and what it cost on the bus."""
    chance, ways, bus = random.Random(1), {}, {mode: [] for mode in sides}
    for mode, (timed, port) in sides.items():
        kinds = [bench.datagram(bytes(size), port + number) for number in range(CHANNELS)]
        frames = chance.choices(kinds if work == "classify" else kinds[:1], k=COUNTS[work])
        ways[mode] = partial(repeated, partial(lap, bench, timed, frames, work, size, bus[mode]))
    return interleave(ways, rounds), bus


def run(quick):
    rounds, on_bus = 7 if quick else 31, {}
    with open_bench("newer") as bench, ExitStack() as stack:
        os.sched_setaffinity(bench.nic.process.pid, {CPU})
        bench.nic.behave(late_us=4000, ends_sessions=True)
        sides, ports = {}, iter(range(9008, 10000, CHANNELS))
        for mode, keys, port in zip(OUR_MODES, OUR_MODES.values(), ports, strict=False):
            where = bench.link, bench.rule(port, port + CHANNELS - 1), keys
            side = remote(bench.rig, open_our_side, *where, environment={"MLX5_CQE_SIZE": "64"})
            sides[mode] = stack.enter_context(side).time, port
        for mode, devargs, port in zip(DPDK_MODES, DPDK_MODES.values(), ports, strict=False):
            sides[mode] = start_dpdk(stack, bench, devargs, port), port
        for title, work, size, target in (
            ("receive queue", "receive", 64, 0.9),
            ("receive queue", "receive", 1472, 0.9),
            ("send queue", "send", 64, 0.9),
            ("send queue", "send", 1472, 0.9),
            ("receive, classify to 16 channels, publish", "classify", 64, 0.7),
        ):
            samples, on_bus[work, size] = contest(bench, sides, work, size, rounds)
            ours, theirs = best(samples, OUR_MODES), best(samples, DPDK_MODES)
            notes = {"ours": ours, "theirs": theirs} | {
                f"at {mode}": statistics.median(samples[mode]) for mode in OUR_MODES
            }
            name, peer = (
                f"mlx5 {title}, {size} bytes",
                PEER + " and rte_ring" * (work == "classify"),
            )
            how = {"unit": "ns a packet", "at_most": target, "notes": notes}
            yield compare(f"{name}, beside DPDK", peer, samples[ours], samples[theirs], **how)
    for column, unit in enumerate(["bytes", "transactions"]):
        for work in "receive", "send":
            costs = {
                mode: [each[column] for each in laps] for mode, laps in on_bus[work, 64].items()
            }
            pair = (costs[best(costs, modes)] for modes in (OUR_MODES, DPDK_MODES))
            name = f"mlx5 PCIe {unit} to {work} 64 bytes"
            yield compare(name, PEER, *pair, unit=f"{unit} a packet", at_most=1.0)
