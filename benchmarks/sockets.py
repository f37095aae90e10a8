"""The socket provider beside a C recvmmsg loop and spead2, in the receiver's CPU time.

Each receiver is stopped while its socket is filled, so that its batches are full and the sender
does not disturb it. Merged datagrams stand for what a card's GRO makes of one flow; all three
receivers then take them so.
"""

import os
import signal
import struct
import sys
import time
from contextlib import ExitStack, contextmanager
from functools import partial

from benchmarks.harness import compare, cpu_seconds, interleave, two_cpus
from benchmarks.peers import pin, started, udp_peer
from tests.support.daemon import PORT, running
from tests.support.netns import Namespace
from tests.support.programs import program
from tests.support.waiting import wait_until
from tiled.abi.mmsg import SOL_UDP, UDP_SEGMENT

MEASURED_CPU, FEEDING_CPU = two_cpus()
HEAP = 64  # packets
SPEAD = struct.Struct(">5Q")  # the header, then: heap, its size, this packet's offset and length
SPEAD_START = 0x5304020600000004
REPORTER = """
def report():
    for _ in sys.stdin:
        print(*seen, flush=True)
seen = [0, 0]
threading.Thread(target=report, daemon=True).start()
"""
CONSUMER = f"""{REPORTER}
with tiled.attach("test") as channel:
    print("ready")
    while True:
        words = channel.recv_batch().records("<u8")
        seen[:] = seen[0] + len(words), (seen[1] + int(words.sum())) % 2**64
"""
SPEAD2 = f"""
import socket, sys, threading, spead2, spead2.recv as recv
{REPORTER}
heap_size = int(sys.argv[1])
udp = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
udp.setsockopt(socket.SOL_SOCKET, 33, 16 << 20)  # SO_RCVBUFFORCE
udp.bind(("", {PORT + 2}))
pool = spead2.MemoryPool(heap_size, heap_size, 32, 32)
stream = recv.Stream(spead2.ThreadPool(1), recv.StreamConfig(max_heaps=2, memory_allocator=pool),
                     recv.RingStreamConfig(heaps=24))
stream.add_udp_reader(udp, max_size=9200)
print("ready", flush=True)
for heap in stream:  # it yields only those that are complete
    seen[0] += {HEAP}
"""


class Receiver:
    """`stopped` reads the socket, and `reporter` says how many were read."""

    def __init__(self, sender, port, size, stopped, reporter, measured):
        self.sender, self.to, self.size = sender, ("127.0.0.1", port), size
        self.stopped, self.reporter, self.measured = stopped, reporter, measured
        self.fill, self.sent = (4096 if size < 2000 else 1024), 0
        self.train = 65000 // size if sender.getsockopt(SOL_UDP, UDP_SEGMENT) else 1

    def read(self):
        self.reporter.tell()
        count, total = map(int, self.reporter.line().split())
        assert total in (0, count * int.from_bytes(SPEAD_START.to_bytes(8), "little") % 2**64)
        return count

    def send(self, count):
        body = self.size - SPEAD.size
        packets, end = bytearray(self.train * self.size), self.sent + count
        for first in range(self.sent, end, self.train):
            for place, number in enumerate(range(first, min(first + self.train, end))):
                items = number // HEAP + 1, HEAP * body, number % HEAP * body, body
                pointers = (1 << 63 | kind << 48 | value for kind, value in enumerate(items, 1))
                SPEAD.pack_into(packets, place * self.size, SPEAD_START, *pointers)
            self.sender.sendto(memoryview(packets)[: (place + 1) * self.size], self.to)
        self.sent += count

    def cost(self, fills):
        spent = 0.0
        for _ in range(fills):
            os.kill(self.stopped, signal.SIGSTOP)
            self.send(self.fill)
            spent -= sum(map(cpu_seconds, self.measured))
            os.kill(self.stopped, signal.SIGCONT)
            time.sleep(0.015)
            wait_until(lambda: self.read() == self.sent, what="every packet")
            spent += sum(map(cpu_seconds, self.measured))
        return 1e9 * spent / (fills * self.fill)


@contextmanager
def receivers(size, with_consumer, merged=False, **keys):
    with Namespace() as host, ExitStack() as stack:
        sender = stack.enter_context(host.socket())
        sender.setsockopt(SOL_UDP, UDP_SEGMENT, size * merged)
        interface = {"name": "lo", "provider": "socket", "gro": merged, "cpus": MEASURED_CPU}
        depth = 4096 if size < 2000 else 1024
        daemon = stack.enter_context(
            running(host, interfaces=[interface], max_datagram=size, depth=depth, **keys)
        )
        consumer = stack.enter_context(program(daemon, CONSUMER, imports="import sys, threading"))
        loop = stack.enter_context(udp_peer(host, MEASURED_CPU, "drain", PORT + 1, size * merged))
        assert consumer.line() == "ready"
        pin(consumer.pid, MEASURED_CPU)
        worker = daemon.worker_pid()
        measured = [worker, consumer.pid] if with_consumer else [worker]
        found = {
            "tiled": Receiver(sender, PORT, size, worker, consumer, measured),
            "a C recvmmsg loop": Receiver(sender, PORT + 1, size, loop.pid, loop, [loop.pid]),
        }
        if with_consumer:
            command = sys.executable, "-c", SPEAD2, HEAP * (size - SPEAD.size)
            spead2 = stack.enter_context(started(host, MEASURED_CPU, *command))
            assert spead2.line() == "ready"
            found["spead2"] = Receiver(sender, PORT + 2, size, spead2.pid, spead2, [spead2.pid])
        for receiver in found.values():
            receiver.read()
        yield found


def measure(size, rounds, *, with_consumer, **keys):
    with receivers(size, with_consumer, **keys) as found:
        return interleave({name: partial(each.cost, 3) for name, each in found.items()}, rounds)


def to_python(size, rounds, merged):
    costs = measure(size, rounds, with_consumer=True, merged=merged)
    rates = {name: [1e9 / cost for cost in each] for name, each in costs.items()}
    ours = rates.pop("tiled")
    peer, notes = "a C recvmmsg loop", {"spead2": sorted(rates["spead2"])[rounds // 2]}
    name = f"sockets to a Python consumer, {size} bytes" + ", gro = true" * merged
    how = {"unit": "packets for each CPU second", "notes": notes}
    target = 0.6 if merged and size == 1472 else None
    return compare(name, peer + " with UDP_GRO" * merged, ours, rates[peer], at_least=target, **how)


def run(quick):
    rounds = 5 if quick else 15
    for size in [64] if quick else [64, 512, 1472, 8972]:
        costs = measure(size, rounds, with_consumer=False)
        name = f"socket provider, {size} bytes"
        yield compare(name, "a C recvmmsg loop", *costs.values(), unit="ns a packet", at_most=1.15)
    # The C loop never learns which address a datagram came to. Then, neither need we.
    costs = measure(64, rounds, with_consumer=False, address="127.0.0.1")
    name = "socket provider, 64 bytes, on one address"
    yield compare(name, "a C recvmmsg loop", *costs.values(), unit="ns a packet", at_most=1.15)
    if not quick:
        yield to_python(8972, rounds, merged=False)
    for size in [1472] if quick else [1472, 8972]:
        yield to_python(size, rounds, merged=True)
