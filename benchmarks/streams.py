"""From packets to data: blocks, gathered batches, recordings and capture files."""

import os
import random
import re
import signal
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

import dpkt
import numpy as np

import tiled
from benchmarks import streams_spead
from benchmarks.harness import Spoiled, compare, cpu_seconds, interleave, repeated, two_cpus
from benchmarks.peers import numbers_from, pin
from benchmarks.streams_spead import live_rig
from benchmarks.trains import Trains
from tests.captures.files import udp_frame, write_frames
from tests.support.daemon import PORT, TILED, running
from tests.support.programs import program
from tests.support.rig import HOST

MEASURED_CPU, FEEDING_CPU = two_cpus()
UNIT = "ns of CPU a packet"
CONSUMER = """
count = 0
def tell():
    for _ in sys.stdin:
        print(count)
with tiled.attach("test") as channel:
    threading.Thread(target=tell, daemon=True).start()
    print("ready")
    while True:
        batch = channel.recv_batch({arguments})
        batch.records("<u8").sum()
        count += len(batch)
"""
WHOLE_FILE = """
import re, sys, tiled
assert sum(1 for _ in tiled.assemble(tiled.open_pcap(sys.argv[1]), tiled.formats.counter())) > 300
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


def flood(rig, size, rate, seconds):
    arguments = "flood", HOST[socket.AF_INET], PORT, size, rate, seconds
    (sent,) = numbers_from(rig.peer, FEEDING_CPU, *arguments)
    time.sleep(0.05)
    return sent


def gathering(rounds):
    """The tile shares the sender's core, so that nothing but its wait holds the consumer back."""

    def side(arguments):
        rig = live_rig(stack, "xdp", cpus=FEEDING_CPU)
        daemon = stack.enter_context(running(rig))
        source = CONSUMER.format(arguments=arguments)
        consumer = stack.enter_context(program(daemon, source, imports="import sys, threading"))
        assert consumer.line() == "ready"
        pin(consumer.pid, MEASURED_CPU)
        return partial(repeated, partial(measure, rig, consumer, [0]))

    def measure(rig, consumer, read):
        before = cpu_seconds(consumer.pid)
        sent = flood(rig, 64, 500_000, 1.0)
        spent = cpu_seconds(consumer.pid) - before
        consumer.tell()
        read.append(int(consumer.line()))
        if lost := sent - read[-1] + read[-2]:
            raise Spoiled(f"{lost} of {sent} packets were lost")
        rates.append(sent)
        return 1e9 * spent / sent

    with ExitStack() as stack:
        rates = []
        sides = {"ours": side("4096, 0.005, minimum=1024"), "theirs": side("4096")}
        samples = interleave(sides, rounds).values()
    name, notes = "a live consumer with minimum=1024", {"a second": statistics.median(rates)}
    return compare(name, "the same without it", *samples, unit=UNIT, at_most=0.15, notes=notes)


def recording(size, rate, rounds):
    """Each round has a new recorder and file. The sender counts, with the veth's kernel work.

    We must lose nothing. If tcpdump does, its own time is for each packet that it kept.
    """

    def measure(rig, trains, command, environment, others):
        options = {"env": environment, "stderr": subprocess.PIPE, "text": True}
        with rig.host.popen(*command, **options) as recorder:
            next(line for line in recorder.stderr if re.match("recording|tcpdump: listen", line))
            pin(recorder.pid, MEASURED_CPU)
            time.sleep(0.1)
            pids = [recorder.pid, *others]
            before = np.array([*map(cpu_seconds, pids)])
            sent, sending = trains.send(rate, 1.0)
            time.sleep(1.1)  # tcpdump's last buffer
            spent = [*map(cpu_seconds, pids)] - before
            recorder.send_signal(signal.SIGINT)
            kept = int(re.search(r"(\d+) packets (recorded|captured)", recorder.stderr.read())[1])
        file.unlink()
        if kept != sent and others:
            raise Spoiled(f"tiled record kept {kept} of {sent} packets")
        shares.append(kept / sent)
        tile.extend(1e9 * spent[1:] / sent)
        return 1e9 * spent.sum() / kept + sending

    with ExitStack() as stack:
        tile, shares = [], []
        file = Path(stack.enter_context(tempfile.TemporaryDirectory()), "recording")
        ours, theirs = live_rig(stack, "xdp", size), live_rig(stack, "socket", size)
        stack.enter_context(theirs.host.socket()).bind(("", PORT))  # so that no ICMP answers
        daemon = stack.enter_context(running(ours, depth=16384 if size < 1472 else 8192))
        record, worker = [*TILED, "record", "test", "-w", file], daemon.worker_pid()
        tcpdump = ["tcpdump", "-i", "eth0", "-B", "131072", "-Z", "root", "-w", file, "udp"]
        sides = {
            "ours": (ours, Trains(stack, ours, size), record, daemon.environment, [worker]),
            "theirs": (theirs, Trains(stack, theirs, size), tcpdump, None, []),
        }
        ways = {name: partial(repeated, partial(measure, *side)) for name, side in sides.items()}
        samples = interleave(ways, rounds).values()
    name, notes = (
        f"recording, {size} bytes, the whole host",
        {"a second": rate, "our tile": statistics.median(tile)},
    )
    notes["the least that tcpdump kept"] = min(shares)
    return compare(name, "tcpdump -w", *samples, unit=UNIT, at_most=1.0, notes=notes)


def reading(rounds, count=300_000):
    quote = np.dtype([("sequence", ">u8"), ("price", ">u4")])

    def ours():
        parts = []
        with tiled.open_pcap(path, ports=[PORT]) as channel:
            try:
                while True:
                    parts.append(channel.recv_batch(4096).records(quote))
            except EOFError:
                return np.concatenate(parts)

    def theirs():
        with open(path, "rb") as file:
            found = (dpkt.ethernet.Ethernet(frame).data.data for _, frame in dpkt.pcap.Reader(file))
            heads = [udp.data[: quote.itemsize] for udp in found if udp.dport == PORT]
        return np.frombuffer(b"".join(heads), quote)

    def measure(read):
        began = time.process_time()
        records = read()
        spent = time.process_time() - began
        assert (records["sequence"] == np.arange(count)).all()
        return 1e9 * spent / count

    with tempfile.TemporaryDirectory() as folder:
        lengths = random.Random(1).choices(range(32, 300), k=count)
        payloads = (n.to_bytes(8).ljust(length) for n, length in enumerate(lengths))
        path = write_frames(Path(folder, "f"), enumerate(map(udp_frame, payloads)))
        samples = interleave({way: partial(measure, way) for way in (ours, theirs)}, rounds)
    name = "reading a capture into records"
    return compare(name, "dpkt", *samples.values(), unit=UNIT, at_most=0.02)


def packed(path):
    subprocess.run(["zstd", "-q", "-f", path], check=True)
    return f"{path}.zst"


def quotes(path, count):
    """Counted packets that compress about as well as market data does."""
    chance = random.Random(1)
    payloads = (n.to_bytes(8) + chance.randbytes(24) + bytes(76) for n in range(count) if n % 1000)
    return write_frames(path, enumerate(map(udp_frame, payloads)))


def unpacking(rounds, count=1_000_000):
    def read(name):
        began, found = time.process_time(), 0
        with tiled.open_pcap(name) as channel, suppress(EOFError):
            while True:
                found += len(channel.recv_batch(4096).records(">u8"))
        assert found == count - count // 1000
        return 1e9 * (time.process_time() - began) / count

    def unpack_and_read():
        with subprocess.Popen(["zstd", "-dc", small], stdout=subprocess.DEVNULL) as process:
            usage = os.wait4(process.pid, 0)[2]
        return 1e9 * (usage.ru_utime + usage.ru_stime) / count + read(plain)

    with tempfile.TemporaryDirectory() as folder:
        plain = quotes(Path(folder, "f"), count)
        small = packed(plain)
        samples = interleave({"ours": partial(read, small), "theirs": unpack_and_read}, rounds)
    name, peer = "reading a zstd capture", "zstd -d, and a plain read"
    return compare(name, peer, *samples.values(), unit=UNIT, at_most=1.3)


def growth():
    """Each program's peak memory, with a capture of 100,000 packets and with ten times as many."""

    def peak(count):
        command = [sys.executable, "-c", WHOLE_FILE, packed(quotes(path, count))]
        return int(subprocess.check_output(command)) / 1024

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "f")
        peak(100_000)  # it may have to compile
        long, short = peak(1_000_000), peak(100_000)
    name = "memory to unpack, read and assemble 1,000,000 packets"
    return compare(name, "100,000 packets", [long], [short], unit="MiB", at_most=1.05)


def run(quick):
    rounds = 3 if quick else 7
    os.sched_setaffinity(0, {FEEDING_CPU})
    yield reading(min(rounds, 5))
    yield unpacking(rounds)
    yield growth()
    yield gathering(rounds)
    for size in 2048, 8192:
        yield streams_spead.contest(size, rounds)
    for size, rate in (64, 400_000), (8192, 50_000):
        yield recording(size, rate, min(rounds, 5))
