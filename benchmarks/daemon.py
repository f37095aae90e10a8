"""The daemon as a whole, against its stated limits: starting, idling, memory, scrapes, overload."""

import os
import resource
import signal
import socket
import statistics
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, suppress
from functools import partial

from benchmarks import fairness, install, lists, scaling
from benchmarks.harness import compare, cpu_seconds, interleave, two_cpus
from benchmarks.install import own_megabytes
from benchmarks.peers import numbers_from, pin, udp_peer
from tests.support.daemon import PORT, prepared, running
from tests.support.netns import Namespace
from tests.support.programs import echoing
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST

MEASURED_CPU, FEEDING_CPU = two_cpus()
LOOPBACK = "127.0.0.1"
ON_LOOPBACK = [{"name": "lo", "provider": "socket", "cpus": MEASURED_CPU}]


def within(name, samples, limit, unit, **notes):
    limits = [limit] * len(samples)
    return compare(name, f"{limit:g} {unit}", samples, limits, unit=unit, at_most=1, notes=notes)


def timed(action):
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def starting(provider, rounds):
    with rig_for(provider) as rig, prepared(rig, metrics=True) as daemon:
        daemon.start().attach().close()  # fills the compile cache
        seconds = [(daemon.stop(), timed(daemon.start))[1] for _ in range(rounds)]
        yield within(f"ready on {provider}", seconds, 2, "s")
        if provider == "socket":
            command = sys.executable, "-c", "import tiled; tiled.attach('test').close()"
            attach = partial(subprocess.run, command, env=daemon.environment, check=True)
            yield within("start Python and attach", [timed(attach) for _ in range(rounds)], 1, "s")

        with echoing(daemon), rig.peer.socket() as client:
            client.settimeout(0.005)

            def until_answered():
                for number in range(2000):
                    client.sendto(b"%d" % number, (HOST[socket.AF_INET], PORT))
                    with suppress(TimeoutError):
                        return client.recv(10)
                raise AssertionError("no answer")

            def recovery():
                until_answered()
                time.sleep(0.2)
                client.setblocking(False)
                with suppress(BlockingIOError):
                    while client.recv(10):
                        pass
                client.settimeout(0.005)
                os.kill(daemon.worker_pid(), signal.SIGKILL)
                return timed(lambda: (time.sleep(0.02), until_answered()))

            seconds = [recovery() for _ in range(2 * rounds)]
        yield within(
            f"answers again after a worker is killed, {provider}, at worst", [max(seconds)], 1, "s"
        )


def idling(provider, seconds):
    tiles = 64 if provider == "socket" else 8  # sockets take the most for each tile
    with rig_for(provider, tiles=tiles) as rig, running(rig, metrics=True, depth=1024) as daemon:
        with echoing(daemon):
            for _ in range(5 * tiles):  # each from a port of its own, to reach every tile
                numbers_from(
                    rig.peer, FEEDING_CPU, "flood", HOST[socket.AF_INET], PORT, 1400, 0, 0.01
                )
        daemon.scrape()
        pids = daemon.process.pid, daemon.worker_pid()
        yield within(
            f"memory with {tiles} tiles on {provider}", [sum(map(own_megabytes, pids))], 200, "MB"
        )
    for wait in "adaptive", "sleep":
        with (
            rig_for(provider, wait=wait) as rig,
            running(rig, metrics=True) as daemon,
            echoing(daemon),
        ):
            time.sleep(2)
            pids = daemon.process.pid, daemon.worker_pid()
            before = sum(map(cpu_seconds, pids))
            time.sleep(seconds)
            share = 100 * (sum(map(cpu_seconds, pids)) - before) / seconds
        yield within(f"idle on {provider}, {wait}", [share], 1, "% of a core")


def flooded(daemon, size, rate, seconds):
    """Published in each second, and the tile's busy nanoseconds for each of them."""
    before = daemon.status()["tiles"][0]
    with udp_peer(daemon.host, FEEDING_CPU, "flood", LOOPBACK, PORT, size, rate, seconds) as sender:
        sent = int(sender.finish())
    after = daemon.status()["tiles"][0]
    published, busy = (after[key] - before[key] for key in ("published", "busy_seconds"))
    time.sleep(0.05)
    return published / seconds, 1e9 * busy / published, sent / seconds


def overload(host, rounds):
    """Eight copies of each packet make the tile slow enough for one core to offer it twice that."""
    with running(
        host, interfaces=ON_LOOPBACK, max_datagram=1472, depth=4096, max_consumers=9, metrics=True
    ) as daemon:
        pin(daemon.process.pid, FEEDING_CPU)
        for number in range(9):
            daemon.attach(name=str(number)).close()
        capacity = flooded(daemon, 1472, 0, 1)[0]
        loads = {
            load: partial(flooded, daemon, 1472, load * capacity, 0.5)
            for load in (1, 1.1, 1.25, 2.2)
        }
        samples = interleave(loads, rounds)
        peaks = [
            max(each[0] for each in same) for same in zip(*list(samples.values())[:3], strict=True)
        ]
        offered = statistics.median(
            each[2] / peak for each, peak in zip(samples[2.2], peaks, strict=True)
        )
        delivered, unit = [each[0] for each in samples[2.2]], "packets a second"
        notes = {"offered, in peaks": offered}
        yield compare(
            "overloaded", "its peak", delivered, peaks, unit=unit, at_least=0.9, notes=notes
        )

        def scraped():
            stop = threading.Event()

            def scrape():
                while not stop.wait(0.1):
                    daemon.scrape()

            (scraper := threading.Thread(target=scrape)).start()
            rate = flooded(daemon, 1472, 0, 1)[0]
            stop.set()
            scraper.join()
            return rate

        pin(os.getpid(), FEEDING_CPU)
        samples = interleave(
            {"with": scraped, "without": lambda: flooded(daemon, 1472, 0, 1)[0]}, 2 * rounds
        )
        pin(os.getpid(), FEEDING_CPU, MEASURED_CPU)
        yield compare("ten scrapes a second", "none", *samples.values(), unit=unit, at_least=0.98)


def many_channels(rounds):
    """Each has a consumer attached."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (resource.getrlimit(resource.RLIMIT_NOFILE)[1],) * 2)
    with ExitStack() as stack:
        sides = {}
        for count in 1000, 1:
            channels = [
                {"name": str(n), "ports": PORT + n, "depth": 256, "max_datagram": 64}
                for n in range(count)
            ]
            daemon = stack.enter_context(
                running(stack.enter_context(Namespace()), channels, interfaces=ON_LOOPBACK)
            )
            for channel in channels[1:]:
                stack.enter_context(daemon.attach(channel["name"]))
            sides[count] = lambda daemon=daemon: flooded(daemon, 64, 0, 0.3)[1]
        samples = interleave(sides, rounds)
    return compare(
        "1,000 channels on sockets", "1 channel", *samples.values(), unit="ns a packet", at_most=1.2
    )


def run(quick):
    rounds = 3 if quick else 7
    for provider in ["xdp", "socket"] if quick else PROVIDERS:
        yield from starting(provider, rounds)
    yield from install.run(quick)
    yield from lists.run(quick)
    for provider in ["xdp"] if quick else PROVIDERS:
        yield from idling(provider, 2 if quick else 5)
    with Namespace() as host:
        yield from overload(host, rounds)
    yield from fairness.run(rounds)
    for provider in ["xdp"] if quick else ["xdp", "socket"]:
        yield from scaling.run(provider, rounds)
    if not quick:
        yield many_channels(rounds)
