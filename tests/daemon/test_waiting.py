"""Tile and consumer fall asleep and wake each other."""

import os
import random
import socket
import time
from pathlib import Path

import pytest

from tests.daemon.test_echo import warm_up
from tests.support.daemon import PORT, running
from tests.support.needs import size
from tests.support.programs import program
from tests.support.providers import VARIANTS, rig_for
from tests.support.rig import HOST
from tests.support.traffic import LOOPBACK, numbered
from tests.support.waiting import wait_until

# Each side keeps a time-out as a backstop, which would hide a lost wake-up. The consumer's is
# lifted here, and the tile counts each time that its own was needed.
ECHO = """
    import random, time, tiled.client.calls
    tiled.client.calls.LONGEST_WAIT_NS = 10**12
    rng = random.Random(2)
    with tiled.attach("test") as channel:
        print("ready")
        while True:
            datagram = channel.recvfrom()
            until = time.perf_counter() + rng.random() * 30e-6
            while time.perf_counter() < until:
                pass
            channel.sendto(*datagram)
"""


@pytest.mark.timeout(900)
@pytest.mark.parametrize(
    ("provider", "wait"),
    [*((name, "adaptive") for name in VARIANTS), ("xdp", "sleep"), ("socket", "sleep")],
)
def test_no_wake_up_is_lost(provider, wait):
    rng, to = random.Random(1), (HOST[socket.AF_INET], PORT)
    with rig_for(provider, wait=wait, spin_us=15) as rig, running(rig) as daemon:
        with program(daemon, ECHO) as echo, rig.peer.socket() as client:
            assert echo.line() == "ready"
            warm_up(rig, daemon, client, socket.AF_INET)
            count = size(5000, 200_000)
            for number in range(count):
                until = time.perf_counter() + rng.random() * 30e-6
                while time.perf_counter() < until:
                    pass
                client.sendto(numbered(number), to)
                assert client.recv(10) == numbered(number)
        (tile,) = daemon.status()["tiles"]
    assert tile["sleeps"] > count / 100 and tile["consumer_wakeups"] > count / 100
    assert tile["missed_wakeups"] == 0


def test_nobody_is_woken_who_has_not_said_that_it_sleeps(host):
    with running(host, interfaces=[{"name": "lo", "wait": "spin"}], max_datagram=100) as daemon:
        with daemon.attach() as channel:
            for number in range(100):
                channel.sendto(numbered(number), (LOOPBACK, PORT))
                wait_until(lambda: len(channel.recv_batch(timeout=0)))
        (tile,) = daemon.status()["tiles"]
    assert (tile["sleeps"], tile["consumer_wakeups"]) == (0, 0)


def test_each_tile_runs_on_its_cpu(host):
    cpus = sorted(os.sched_getaffinity(0), reverse=True)[:2]
    with running(host, interfaces=[{"name": "lo", "cpus": cpus}], max_datagram=100) as daemon:
        threads = Path(f"/proc/{daemon.worker_pid()}/task").iterdir()
        allowed = {
            (each / "comm").read_text().strip(): os.sched_getaffinity(int(each.name))
            for each in threads
        }
    assert [allowed[f"tile{number}"] for number in range(len(cpus))] == [{cpu} for cpu in cpus]
