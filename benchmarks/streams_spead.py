"""Assembling a live SPEAD stream on xdp, beside spead2's chunk stream on a socket.

Heaps are single packets from four sources, and blocks have 256 of them. The sender has a core, on
which a veth also does the receiving kernel's work, so its calls count. Tile and consumer share the
other.
"""

import socket
import statistics
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial

import numpy as np

from benchmarks.harness import Spoiled, compare, cpu_seconds, interleave, repeated, two_cpus
from benchmarks.peers import pin
from tests.blocks.test_instruments import ANTENNA, SOURCES, STEP, TIME, packets_of
from tests.support.daemon import PORT, running
from tests.support.programs import program
from tests.support.rig import HOST, veth_rig
from tiled.abi.mmsg import SOL_UDP, UDP_SEGMENT

MEASURED_CPU, _ = two_cpus()
ROWS, WINDOW, BLOCKS, RATE = 256, 4, 200, 100_000
IMPORTS = """
import socket, sys, threading, numpy as np
from tests.blocks import test_instruments as spead
"""
COUNTING = """
rows = 0
def tell():
    for _ in sys.stdin:
        print(rows)
threading.Thread(target=tell, daemon=True).start()
"""
OURS = """
blocks = tiled.assemble(tiled.attach("test"), spead.HOW, {rows}, {size}, {window}, timeout=None)
print("ready")
for block in blocks:
    rows += np.count_nonzero(block.present)
"""
THEIRS = """
stream, _kept = spead.chunk_stream({size}, {rows}, {window}, chunks={window} + 2, in_order=True)
listener = socket.socket(type=socket.SOCK_DGRAM)
listener.setsockopt(socket.SOL_SOCKET, 33, 64 << 20)  # SO_RCVBUFFORCE
listener.bind(("", {port}))
stream.add_udp_reader(socket=listener, max_size=9200)
print("ready")
for chunk in stream.data_ringbuffer:
    rows += np.count_nonzero(chunk.present)
    stream.add_free_chunk(chunk)
"""


def live_rig(stack, provider, size=64, cpus=MEASURED_CPU):
    """Merged datagrams are cut apart before any receiver sees them."""
    settings = {"mtu": 9000 if size > 1472 else 1500, "rx_depth": 8192}
    rig = stack.enter_context(veth_rig(provider, cpus=cpus, **settings))
    rig.peer.run("ethtool", "-K", rig.wire, "tx-udp-segmentation", "off")
    rig.peer.run("ping", "-c1", HOST[socket.AF_INET])
    return rig


class Sender:
    def __init__(self, stack, rig, size):
        (packet,) = packets_of(0, 1, size, 9000)[2]
        self.train = np.tile(np.frombuffer(packet, np.uint8), (4 * (15_000 // len(packet)), 1))
        self.pointers, self.sent = self.train[:, 8 : len(packet) - size].view(">u8"), 0
        self.socket = stack.enter_context(rig.peer.socket())
        self.socket.setblocking(True)
        self.socket.setsockopt(SOL_UDP, UDP_SEGMENT, len(packet))
        self.socket.connect((HOST[socket.AF_INET], PORT))

    def send(self, count):
        """Returns its CPU time in the kernel."""
        items, rows = (self.pointers[0] >> 48 & 0x7FFF).tolist(), len(self.train)
        steps = np.zeros_like(self.pointers, np.uint64)
        steps[:, items.index(1)], steps[:, items.index(TIME)] = rows, rows // SOURCES * STEP
        if not self.sent:
            numbers = np.arange(rows, dtype=np.uint64)
            self.pointers[:, items.index(1)] += numbers
            self.pointers[:, items.index(TIME)] += numbers // SOURCES * STEP
            self.pointers[:, items.index(ANTENNA)] += numbers % SOURCES
        began, spent = time.perf_counter(), 0.0
        for done in range(0, count, rows):
            while time.perf_counter() < began + done / RATE:
                pass
            spent -= time.thread_time()
            self.socket.send(self.train)
            spent += time.thread_time()
            self.pointers += steps
            self.sent += rows
        return spent


def contest(size, rounds):
    def measure(name, sender, consumer, pids):
        before, sent = sum(map(cpu_seconds, pids)), sender.sent
        sending = sender.send(ROWS * BLOCKS)
        time.sleep(0.05)
        spent, count = sum(map(cpu_seconds, pids)) - before, sender.sent - sent
        consumer.tell()
        missing = sender.sent - int(consumer.line()) - lost[name]
        if missing > (WINDOW + 1) * ROWS:  # more than the open blocks hold
            lost[name] += missing
            raise Spoiled(f"{name} side lacks {missing} of {count} packets")
        senders.setdefault(f"{name} sender", []).append(1e9 * sending / count)
        return 1e9 * (spent + sending) / count

    with ExitStack() as stack:
        sides, senders, lost = {}, {}, Counter()
        for name, provider, source in ("our", "xdp", OURS), ("its", "socket", THEIRS):
            rig = live_rig(stack, provider, size)
            daemon = stack.enter_context(running(rig, ports=[PORT + (name == "its")], depth=4096))
            source = COUNTING + source.format(rows=ROWS, size=size, window=WINDOW, port=PORT)
            with rig.host.entered():
                consumer = stack.enter_context(program(daemon, source, imports=IMPORTS))
            assert consumer.line() == "ready"
            pin(consumer.pid, MEASURED_CPU)
            pids = [consumer.pid, *[daemon.worker_pid()] * (name == "our")]
            side = name, Sender(stack, rig, size), consumer, pids
            sides[name] = partial(repeated, partial(measure, *side))
        samples = interleave(sides, rounds).values()
    notes = {name: statistics.median(each) for name, each in senders.items()}
    name, unit = f"assembling SPEAD, {size} bytes, the whole host", "ns of CPU a packet"
    how = {"unit": unit, "at_most": 1.0 if size > 4096 else 0.8, "notes": notes}
    return compare(name, "spead2's ChunkRingStream", *samples, **how)
