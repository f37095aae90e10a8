"""Checked traffic through each provider while things break, at seeded random moments."""

import argparse
import os
import random
import re
import signal
import socket
import struct
import sys
import time
import zlib
from array import array
from collections import Counter
from contextlib import ExitStack, suppress
from datetime import datetime
from pathlib import Path

import numpy as np

from tests.daemon.test_restarts import descriptors, in_thread
from tests.support.daemon import PORT, running
from tests.support.freezing import freeze
from tests.support.programs import program
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until

BURST, BURST_SECONDS = 20, 0.004
HEAD = struct.Struct("<QI")  # the number, and a checksum of it and of the rest
NOISE = random.Random(0).randbytes(4096)
MARGIN_SECONDS = 0.5  # a packet is sent a little before it is lost
GROWTH_ALLOWED_KB = 4096
OUTAGE = re.compile(r"^(\S+ \S+) .* after an outage of ([\d.]+) s", re.MULTILINE)
STEADY = {"name": "test", "ports": PORT, "depth": 8192}
VICTIM = """
    from tests.soak import number_in
    with tiled.attach("test", name="victim") as channel:
        print("ready")
        while True:
            for payload in channel.recv_batch().payloads():
                number_in(payload)
"""


def datagram(number):
    rest = NOISE[number % 2000 :][: number * 37 % 1400]
    return HEAD.pack(number, zlib.crc32(rest, number & 0xFFFFFFFF)) + rest


def number_in(payload):
    number, checksum = HEAD.unpack_from(payload)
    assert checksum == zlib.crc32(payload[HEAD.size :], number & 0xFFFFFFFF), "a corrupt packet"
    return number


class Soak:
    def __init__(self, rig, daemon, rng):
        self.rig, self.daemon, self.rng = rig, daemon, rng
        self.sent_at, self.heard, self.answered = array("d"), array("q"), array("q")
        self.link_outages, self.done = [], Counter()
        self.victims = ExitStack()
        self.victim = None
        self.kill_consumer()

    def send(self, client, stop):
        while not stop.wait(BURST_SECONDS):
            first = BURST * len(self.sent_at)
            self.sent_at.append(time.time())
            for number in range(first, first + BURST):
                with suppress(OSError):  # while the link is down
                    client.sendto(datagram(number), (HOST[socket.AF_INET], PORT))

    def listen(self, client, stop):
        while True:
            try:
                self.answered.append(number_in(client.recv(2000)))
            except TimeoutError:
                if stop.is_set():
                    return

    def consume(self, channel, stop):
        while len(batch := channel.recv_batch(timeout=1.0)) or not stop.is_set():
            self.heard.extend(map(number_in, batch.payloads()))
            channel.reply(batch)

    def kill_consumer(self):
        assert self.victim is None or self.victim.poll() is None, "the victim ended by itself"
        self.victims.close()
        self.victim = self.victims.enter_context(program(self.daemon, VICTIM))
        assert self.victim.line() == "ready"

    def stall_consumer(self):
        freeze(self.victim.pid)
        time.sleep(3 * self.rng.random())
        self.victim.send_signal(signal.SIGCONT)

    def kill_worker(self):
        worker = wait_until(self.daemon.worker_pid)
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: self.daemon.worker_pid() != worker)

    def flap_link(self):
        began = time.time()
        self.rig.host.ip(f"link set {self.rig.interface} down")
        time.sleep(self.rng.random() / 4)
        self.rig.host.ip(f"link set {self.rig.interface} up")
        first = BURST * len(self.sent_at)
        wait_until(lambda: self.answered[-1] > first, what="answers after the link came up")
        self.link_outages.append((began, time.time()))

    def churn_routes(self):
        routes = [f"10.{n >> 8}.{n & 255}.0/24" for n in self.rng.sample(range(65536), 1000)]
        self.rig.host.ip(*(f"route add {route} via {PEER[socket.AF_INET]}" for route in routes))
        self.rig.host.ip(*(f"route del {route}" for route in routes))

    def reload(self):
        ports = self.rng.sample(range(PORT + 1, PORT + 9), self.rng.randrange(4))
        extra = [
            {"name": str(port), "ports": port, "depth": self.rng.choice([64, 128])}
            for port in ports
        ]
        self.daemon.config["channel"] = [STEADY, *extra]
        self.daemon.write_config()
        self.daemon.command("reload")

    def break_things(self, seconds):
        faults = (
            "kill_consumer",
            "stall_consumer",
            "kill_worker",
            "flap_link",
            "churn_routes",
            "reload",
        )
        deadline = time.monotonic() + seconds
        while True:  # each of them at least once
            for fault in self.rng.sample(faults, len(faults)):
                time.sleep(self.rng.random())
                getattr(self, fault)()
                self.done[fault] += 1
            if time.monotonic() > deadline:
                return

    def footprint(self):
        """With the config as at the start: memory in KiB, descriptors and segments."""
        self.daemon.config["channel"] = [STEADY]
        self.daemon.write_config()
        self.daemon.command("reload")
        pids = self.daemon.process.pid, wait_until(self.daemon.worker_pid)
        time.sleep(0.5)  # for the daemon to close the connections that we have just used
        status = "".join(Path(f"/proc/{pid}/status").read_text() for pid in pids)
        memory = sum(map(int, re.findall(r"RssAnon:\s+(\d+)", status)))
        return memory, sum(map(descriptors, pids)), len(self.daemon.segments())

    def missing_outside_outages(self, sent, arrived):
        logged = [
            (datetime.fromisoformat(end).timestamp(), float(length))
            for end, length in OUTAGE.findall(self.daemon.log)
        ]
        missing = np.setdiff1d(sent, arrived)
        times = np.array(self.sent_at)[missing // BURST]
        for began, ended in [(end - length, end) for end, length in logged] + self.link_outages:
            times = times[(times < began - MARGIN_SECONDS) | (times > ended)]
        return len(missing), len(times)


def soak(provider, seconds, seed):
    with rig_for(provider) as rig, running(rig, [STEADY]) as daemon, rig.peer.socket() as client:
        client.settimeout(1.0)
        with daemon.attach() as channel:
            run = Soak(rig, daemon, random.Random(f"{seed} {provider}"))
            with run.victims, in_thread(lambda stop: run.listen(client, stop)):
                with in_thread(lambda stop: run.consume(channel, stop)):
                    with in_thread(lambda stop: run.send(client, stop)):
                        wait_until(lambda: run.answered)
                        run.break_things(seconds / 4)
                        early = run.footprint()
                        run.break_things(3 * seconds / 4)
                        late = run.footprint()
            books, lost = daemon.settled_books(), channel.lost
        sent = np.arange(BURST * len(run.sent_at))
        unheard = run.missing_outside_outages(sent, run.heard)
        unanswered = run.missing_outside_outages(run.heard, run.answered)
    print(
        f"{provider}: {len(sent):,} sent, through {dict(run.done)}\n"
        f"  missing on the way in {unheard[0]:,}, of them outside an outage {unheard[1]:,}; "
        f"on the way out {unanswered[0]:,} and {unanswered[1]:,}\n"
        f"  counted: lost {lost:,}, {dict(books.rx_dropped + books.upstream_dropped)} in, "
        f"{dict(books.tx_dropped)} out\n"
        f"  memory in KiB, descriptors and segments: from {early} to {late}",
        flush=True,
    )
    for numbers in run.heard, run.answered:
        assert len(np.unique(numbers)) == len(numbers), "a packet came twice"
    assert unheard[1] <= lost + (books.rx_dropped + books.upstream_dropped).total()
    assert unanswered[1] <= books.tx_dropped.total()
    assert late[0] <= early[0] + GROWTH_ALLOWED_KB and late[1] <= early[1] and late[2] == early[2]


def main():
    parser = argparse.ArgumentParser("scripts/soak", description=__doc__)
    parser.add_argument("--minutes", type=float, default=30, help="for all providers together")
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--provider", choices=PROVIDERS, action="append", help="default: each")
    options = parser.parse_args()
    if os.geteuid():
        sys.exit("scripts/soak makes network namespaces, and so needs root.")
    providers = options.provider or PROVIDERS
    for provider in providers:
        soak(provider, 60 * options.minutes / len(providers), options.seed)
    print("Nothing was corrupt or repeated, and every missing packet is accounted for.")


if __name__ == "__main__":
    main()
