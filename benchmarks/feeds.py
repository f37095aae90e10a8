"""Arbitrating a backlog of MoldUDP64 on two lines, beside the same in C.

A packet has one to eight messages of 20 to 50 bytes, and each line loses one in a hundred. Both
sides get each message's place, length, number and time, and add up the lengths.
"""

import ctypes
import os
import random
import socket
import time
from contextlib import ExitStack
from functools import partial

import tiled
from benchmarks.harness import build_c, compare, interleave, two_cpus
from tests.client.c_client import INCLUDE
from tests.feeds.exchanges import mold
from tests.support.daemon import PORT, running
from tests.support.netns import Namespace
from tests.support.waiting import wait_until

MEASURED_CPU, FEEDING_CPU = two_cpus()
PACKETS = 12_000  # which fit in a ring beside the last batch


class Exchange:
    def __init__(self, daemon, sender, ports):
        self.daemon, self.sender, self.ports = daemon, sender, ports
        self.chance, self.number = random.Random(1), 1

    def send(self):
        """Returns how many packets, and how many bytes of messages."""
        chance, published = self.chance, self.daemon.books().published
        packets = total = 0
        for index in range(PACKETS):
            messages = [bytes(chance.randint(20, 50)) for _ in range(chance.randint(1, 8))]
            lost = chance.randrange(100) if index else -1
            for line, port in enumerate(self.ports):
                if line != lost:
                    self.sender.sendto(mold(self.number, messages), ("127.0.0.1", port))
                    packets += 1
            self.number, total = self.number + len(messages), total + sum(map(len, messages))
        wait_until(lambda: self.daemon.books().published == published + packets)
        return packets, total


def in_python(feed, wanted):
    total = 0
    while total < wanted:
        total += feed.recv_messages(1.0).lengths.sum()
    return total


def measure(exchange, drain):
    os.sched_setaffinity(0, {FEEDING_CPU})
    packets, total = exchange.send()
    os.sched_setaffinity(0, {MEASURED_CPU})
    began = time.thread_time()
    found = drain(total)
    spent = time.thread_time() - began
    os.sched_setaffinity(0, {FEEDING_CPU})
    assert found == total
    return 1e9 * spent / packets


def contest(rounds):
    peer = ctypes.CDLL(build_c("feeds_peer.c", "-shared", f"-I{INCLUDE}"))
    channels = [{"name": name, "ports": PORT + n} for n, name in enumerate("abcd")]
    with ExitStack() as stack:
        host = stack.enter_context(Namespace())
        daemon = stack.enter_context(running(host, channels))
        sender = stack.enter_context(host.socket(socket.AF_INET))
        lines = [stack.enter_context(daemon.attach(name)) for name in "ab"]
        feed = tiled.feed(lines, tiled.formats.MOLDUDP64, hold=0.1)
        assert not peer.open_lines(os.fsencode(daemon.run_dir), b"c", b"d")
        exchanges = [Exchange(daemon, sender, (first, first + 1)) for first in (PORT, PORT + 2)]
        sides = {
            "ours": partial(measure, exchanges[0], partial(in_python, feed)),
            "theirs": partial(measure, exchanges[1], peer.drain),
        }
        samples = interleave(sides, rounds).values()
    name, unit = "arbitrating two lines and splitting messages", "ns of CPU a packet"
    return compare(name, "the same in C", *samples, unit=unit, at_most=1.1)


def run(quick):
    yield contest(9 if quick else 21)
