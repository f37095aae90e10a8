"""Feeds: arbitrating MoldUDP64 and decoding ITCH beside the same in C, and a feed's memory.

The two lines are a backlog. A packet has one to eight messages of 20 to 50 bytes, and each line
loses one in a hundred. Both sides get each message's place, length, number and time, and add
up the lengths.
"""

import ctypes
import os
import random
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

import numpy as np
from itch.parser import MessageParser

import tiled
from benchmarks.harness import build_c, compare, interleave, two_cpus
from tests.captures.files import channel_of
from tests.client.c_client import INCLUDE
from tests.feeds import itch
from tests.feeds.exchanges import mold
from tests.support.daemon import PORT, running
from tests.support.netns import Namespace
from tests.support.waiting import wait_until

MEASURED_CPU, FEEDING_CPU = two_cpus()
PACKETS = 12_000  # which fit in a ring beside the last batch
WHOLE_FILE = r"""
import contextlib, re, sys, tiled
lines = [tiled.open_pcap(sys.argv[1]) for _ in "ab"]
feed = tiled.feed(lines, tiled.formats.MOLDUDP64, recover=lambda *_: None, patience=0)
with contextlib.suppress(EOFError):
    while True:
        feed.recv_messages().decode(tiled.formats.ITCH50)
assert feed.gaps
print(re.search(r"VmHWM:\s*(\d+)", open("/proc/self/status").read())[1])
"""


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


def arbitrating(rounds):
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
    return compare(name, "the same in C", *samples, unit=unit, at_most=1.2)


def decoding(rounds, repeats=40):
    """One receive's messages, in about a trading day's mix, into a table for each type.

    C is given its tables, and ours makes new ones. The Python parser is given each one's bytes.
    """

    def ours():
        for _ in range(repeats):
            messages.decode(tiled.formats.ITCH50)

    def in_c():
        for _ in range(repeats):
            peer.decode(*arguments)

    def in_itchfeed():
        for payload in payloads:
            parse(payload)

    def measure(decode, times):
        began = time.thread_time()
        decode()
        return 1e9 * (time.thread_time() - began) / times / len(payloads)

    chance, parse = random.Random(1), MessageParser().get_message_type
    kinds = chance.choices([*itch.MIX], itch.MIX.values(), k=8000)
    day = [itch.random_message(chance, kind) for kind in kinds]
    peer = ctypes.CDLL(build_c("feeds_itch.c", "-shared"))
    with tempfile.TemporaryDirectory() as folder:
        packets = [mold(1 + at, day[at : at + 20]) for at in range(0, len(day), 20)]
        with channel_of(Path(folder, "f"), packets) as line:
            messages = tiled.feed(line, tiled.formats.MOLDUDP64).recv_messages()
            payloads, tables = messages.payloads(), np.zeros((128, len(messages) * 64), np.uint8)
            arguments = messages._rows.ctypes, len(messages), tables.ctypes, tables.shape[1]
            sides = {side: partial(measure, side, repeats) for side in (ours, in_c)}
            samples = interleave(sides | {in_itchfeed: partial(measure, in_itchfeed, 1)}, rounds)
            for rows in messages.decode(tiled.formats.ITCH50).values():
                assert (
                    tables[payloads[rows["index"][0]][0], : rows.nbytes].tobytes() == rows.tobytes()
                )
    for side, name, target in (in_c, "the same in C", 1.5), (in_itchfeed, "itchfeed", 0.02):
        yield compare(
            f"decoding ITCH, beside {name}",
            name,
            samples[ours],
            samples[side],
            unit="ns of CPU a message",
            at_most=target,
            notes={"messages": len(payloads)},
        )


def growth(count):
    """A program's peak memory, with a capture of `count` packets and with a tenth as many."""

    def peak(packets):
        channel_of(path, (mold(n, [order]) for n in range(1, packets) if n % 1000)).close()
        return int(subprocess.check_output([sys.executable, "-c", WHOLE_FILE, path])) / 1024

    with tempfile.TemporaryDirectory() as folder:
        path, order = Path(folder, "f"), itch.message(b"A", 1)
        long, short = peak(count), peak(count // 10)
    name = f"memory to arbitrate and decode {count:,} packets"
    return compare(name, "a tenth as many", [long], [short], unit="MiB", at_most=1.05)


def run(quick):
    rounds = 9 if quick else 21
    yield arbitrating(rounds)
    yield from decoding(rounds)
    yield growth(2_000_000)
