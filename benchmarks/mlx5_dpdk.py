"""The mlx5 provider beside DPDK's driver in its best mode, on one virtual NIC, in a steady state.

The model first carries real frames through every buffer of each side, and counts their cost on the
bus. It is then stopped, and mlx5_replay.c writes its completions again before each timed lap, so
that nothing else runs on the core between two laps. Neither side has huge pages.
"""

import ctypes
import os
import random
import signal
import socket
import statistics
import subprocess
import tempfile
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.harness import build_c, compare, interleave, two_cpus
from tests.mlx5.bench import open_bench
from tests.mlx5.remote import remote
from tests.mlx5.test_dpdk import dpdk_environment, eal_words
from tests.support.bare_tile import bare_tile
from tests.support.programs import Program
from tests.support.rig import HOST
from tests.support.rig import PEER as PEER_ADDRESS
from tests.support.waiting import wait_until
from tiled import jit
from tiled.abi.formats import address_words
from tiled.abi.frames import SEND_CHECKSUM
from tiled.abi.layout import Send
from tiled.abi.routes import FAST
from tiled.abi.tile import NEVER
from tiled.config import InterfaceConfig
from tiled.handlers.compiling import compile_handler
from tiled.jit.layout import address_of
from tiled.providers.base import Steering
from tiled.providers.mlx5.card import open_card
from tiled.providers.mlx5.layout import Queues
from tiled.providers.mlx5.probe import probe

CPU, PEER = two_cpus()[0], "DPDK's mlx5 driver"
DEPTH, CHANNELS, HEADERS = InterfaceConfig("").rx_depth, 16, 42
COUNTS = {"classify": 1024, "send": 768, "echo": 1024}  # frames in a lap, as the C has them
REAL_LAPS, REPLAYS = 16, 63
BUS = "bytes", "transactions"
DEFAULT, RATE, STRIDES = "default settings", 'tune = "rate"', 'tune = "rate", striding = true'
OUR_MODES = {DEFAULT: {}, RATE: {"tune": "rate"}, STRIDES: {"tune": "rate", "striding": True}}
CHANNELS_TARGETS = {DEFAULT: 0.45, RATE: 0.55, STRIDES: None}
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
    """It answers the same orders as dpdk_peer.c."""

    def __init__(self, stack, link, rule, keys, library):
        settings, self._port = InterfaceConfig(link.name, **keys), rule.first_port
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
        queues, self._library = Queues.at(bare.tile.queues), ctypes.CDLL(library)
        received, sent = queues.received, queues.sent
        self._receives = (ctypes.c_int64 * 4)(received.entries, received.count, queues.has_strides)
        places = sent.entries, queues.send_ring, queues.sq_doorbell_record
        self._sends = (ctypes.c_int64 * 7)(*places, sent.count, queues.send_mask + 1)

    def _classify(self, replays, _length):
        before = self._bare.counters.published
        if replays:
            self._library.replay_receives(self._receives)
        elapsed = self._code.receive_to_ring(address_of(self._bare.tile))
        return elapsed if self._bare.counters.published - before == COUNTS["classify"] else -1

    def _send(self, replays, length):
        elapsed = self._code.send_only(address_of(self._bare.tile), length, COUNTS["send"])
        return elapsed if self._library.follow_sends(self._sends, replays) == COUNTS["send"] else -1

    def use_handler(self, name):
        """The bare tile has no routes, so the answers' flow is put in its cache."""
        tile, flow = self._bare.tile, self._bare.tile.flows[0]
        self._bare.add_handler(1, compile_handler(name))
        ends = (address_words(each[socket.AF_INET]) for each in (PEER_ADDRESS, HOST))
        header = Send(*next(ends), *next(ends), destination_port=7, source_port=self._port)
        ctypes.memmove(flow.key, bytes(header), ctypes.sizeof(flow.key))
        flow.channel, flow.path = address_of(self._bare.wiring.record_of(1)), FAST
        flow.room, flow.header_length, flow.ip, flow.epoch = 1472, HEADERS, 14, tile.epoch
        flow.ident, flow.submit_flags = address_of(tile.idents[0]), SEND_CHECKSUM
        tile.epoch_ends, flow.sender_number = NEVER, 1

    def _echo(self, replays, _length):
        self._library.replay_receives(self._receives)
        elapsed, half = 0, COUNTS["echo"] // 2
        for _ in range(2):
            elapsed += self._code.echo(address_of(self._bare.tile), half)
            if self._library.follow_sends(self._sends, replays) != half:
                return -1
        return elapsed

    def order(self, work, replays, length):
        if work == "keep":
            self._card.check()
            return self._library.keep_receives(self._receives)
        lap = {"send": self._send, "echo": self._echo, "classify": self._classify}[work]
        times = [lap(replays, length) for _ in range(replays or 1)]
        return -1 if -1 in times else statistics.median(times)


@contextmanager
def open_our_side(*arguments):
    os.sched_setaffinity(0, {CPU})
    with ExitStack() as stack:
        yield OurSide(stack, *arguments)


def start_dpdk(stack, bench, devargs, port):
    flags = subprocess.check_output(["pkg-config", "--cflags", "--libs", "libdpdk"], text=True)
    peer = build_c("dpdk_peer.c", *flags.split(), "-march=native", "-rdynamic")
    environment = dpdk_environment(bench.rig, stack.enter_context(tempfile.TemporaryDirectory()))
    depth = DEPTH * (2 if "mprq_en" in devargs else 1)  # it then counts strides
    command = (
        peer,
        *eal_words(devargs, f"0@{CPU}"),
        "--log-level=critical",
        "--",
        str(depth),
        str(devargs.get("mprq_en", 0)),
        str(port),
    )
    with bench.rig.host.entered():
        process = Program(
            command, env=environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
        )
    stack.enter_context(process)
    stack.callback(process.kill)
    assert process.line() == "ready"

    def order(*words):
        process.tell(" ".join(map(str, words)))
        return int(process.line())

    return order


def timed(order, work, size, replays):
    """Nanoseconds for each packet."""
    elapsed = order(work, replays, HEADERS + size)
    assert elapsed > 0, f"a frame was missing, in a lap of {work}"
    return elapsed / COUNTS[work]


def bus_costs(bench, order, port, work, channels=CHANNELS):
    """The model carries laps of 64 bytes. Returns each one's bytes and transactions a packet."""
    kinds = [bench.datagram(bytes(64), port + number) for number in range(channels)]
    chance, count, costs = random.Random(1), COUNTS[work], []
    for _ in range(REAL_LAPS):
        before = bench.nic.counters()
        if work == "classify":
            bench.put_on_wire(chance.choices(kinds, k=count))
            wait_until(lambda: order("keep", 0, 0), what="the model's completions")
        timed(order, work, 64, replays=0)
        if work == "send":
            bench.counted("sent", before["sent"] + count)
            time.sleep(0.02)  # until its last completions are due
        after = bench.nic.counters()
        costs.append({unit: (after[f"bus_{unit}"] - before[f"bus_{unit}"]) / count for unit in BUS})
    return costs


def best(samples, modes):
    return min(modes, key=lambda mode: statistics.median(samples[mode]))


def bus_rows(bench, sides):
    for verb, work in ("receive", "classify"), ("send", "send"):
        laps = {mode: bus_costs(bench, *side, work) for mode, side in sides.items()}
        for unit in BUS:
            costs = {mode: [lap[unit] for lap in each] for mode, each in laps.items()}
            theirs, name = best(costs, DPDK_MODES), f"mlx5 PCIe {unit} to {verb} 64 bytes, {RATE}"
            notes = {mode: statistics.median(costs[mode]) for mode in (DEFAULT, STRIDES, theirs)}
            how = {"unit": f"{unit} a packet", "at_most": 1.0, "notes": notes}
            yield compare(name, PEER, costs[RATE], costs[theirs], **how)


def time_rows(sides, rounds):
    for title, work, size, targets in (
        ("mlx5, 16 channels, steady state", "classify", 64, CHANNELS_TARGETS),
        ("mlx5 send queue, 64 bytes, steady state", "send", 64, {DEFAULT: 0.9, RATE: 0.9}),
        ("mlx5 send queue, 1472 bytes, steady state", "send", 1472, {DEFAULT: 0.9}),
    ):
        modes = *targets, *DPDK_MODES
        ways = {mode: partial(timed, sides[mode][0], work, size, REPLAYS) for mode in modes}
        samples = interleave(ways, rounds)
        theirs, peer = best(samples, DPDK_MODES), PEER + " and rte_ring" * (work == "classify")
        notes = {mode: statistics.median(samples[mode]) for mode in DPDK_MODES}
        for mode, target in targets.items():
            name = title if mode == DEFAULT else f"{title}, {mode}"
            how = {"unit": "ns a packet", "at_most": target, "notes": notes}
            yield compare(name, peer, samples[mode], samples[theirs], **how)


@contextmanager
def opened_sides(our_modes):
    """The bench, each side's `order` and first port, and our own sides."""
    library = str(build_c("mlx5_replay.c", "-shared"))
    with open_bench("newer") as bench, ExitStack() as stack:
        bench.nic.behave(late_us=4000, ends_sessions=True)
        sides, ours, ports = {}, {}, iter(range(9008, 10000, CHANNELS))
        for mode, port in zip(our_modes, ports, strict=False):
            where = bench.link, bench.rule(port, port + CHANNELS - 1), OUR_MODES[mode], library
            side = remote(bench.rig, open_our_side, *where, environment={"MLX5_CQE_SIZE": "64"})
            ours[mode] = stack.enter_context(side)
            sides[mode] = ours[mode].order, port
        for mode, devargs, port in zip(DPDK_MODES, DPDK_MODES.values(), ports, strict=False):
            sides[mode] = start_dpdk(stack, bench, devargs, port), port
        yield bench, sides, ours


@contextmanager
def frozen(bench):
    bench.nic.behave(frozen=True)  # for good: the replays leave its indices behind
    os.kill(bench.nic.process.pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(bench.nic.process.pid, signal.SIGCONT)


def echo_row(handler, rounds):
    """Of one flow. DPDK's side swaps the headers in place, and checks nothing."""
    with opened_sides([DEFAULT]) as (bench, sides, ours):
        for side in sides.values():
            bus_costs(bench, *side, "classify", channels=1)
        ours[DEFAULT].use_handler(handler)
        with frozen(bench):
            ways = {mode: partial(timed, sides[mode][0], "echo", 64, REPLAYS) for mode in sides}
            samples = interleave(ways, rounds)
    notes = {mode: statistics.median(samples[mode]) for mode in DPDK_MODES}
    name, theirs = "mlx5 echo by a handler, 64 bytes, steady state", best(samples, DPDK_MODES)
    how = {"unit": "ns a packet", "at_most": 0.8, "notes": notes}
    return compare(name, PEER, samples[DEFAULT], samples[theirs], **how)


def run(quick):
    with opened_sides(OUR_MODES) as (bench, sides, _):
        yield from bus_rows(bench, sides)
        with frozen(bench):
            yield from time_rows(sides, 15 if quick else 101)
