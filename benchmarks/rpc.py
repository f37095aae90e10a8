"""Calls, a 16 MB get beside plain datagrams, puts under loss, and RDMA."""

import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

import tiled
from benchmarks import calls, rdma
from benchmarks import rpc_servers as servers
from benchmarks.harness import Result, compare, interleave
from benchmarks.rpc_servers import HOST, PORTS
from tests.rpc.relay import relay
from tests.support.daemon import running
from tests.support.netns import Namespace
from tests.support.rig import Rig


def _get(rig: Rig, here: Any, quick: bool) -> Result:
    """The plain receiver only counts what comes, and nothing is sent again."""
    provider, repeats = rig.settings["provider"], 3 if quick else 5
    with (
        here.attach("calls") as channel,
        here.attach("plain") as raw,
        tiled.segments.Importer(channel, (HOST, PORTS["calls"])) as importer,
    ):
        remote, out = importer.connect(1), np.zeros(servers.SEGMENT_BYTES, np.uint8)

        def plain() -> float:
            count, began = 0, time.perf_counter()
            raw.sendto(b"", (HOST, PORTS["plain"]))
            while count < servers.DATAGRAMS and (batch := raw.recv_batch(4096, 0.2)):
                count, ended = count + len(batch), time.perf_counter()
            return count * servers.DATAGRAM / (ended - began)

        def timed(get: Callable[[], object]) -> float:
            began = time.perf_counter()
            get()
            return len(out) / (time.perf_counter() - began)

        ways = {
            "plain": plain,
            "get": lambda: timed(lambda: remote.get(0, len(out))),
            "get_into": lambda: timed(lambda: remote.get_into(0, out)),
        }
        rates = interleave(
            {
                name: lambda way=way: statistics.median(way() for _ in range(repeats)) / 1e6
                for name, way in ways.items()
            },
            3 if quick else 9,
        )
        assert remote.get(0, len(out)) == out.tobytes() == servers.memory().tobytes()
    return compare(
        f'segments: 16 MB get, {provider} provider, wait = "sleep"',
        "plain datagrams",
        rates["get"],
        rates["plain"],
        unit="MB/s",
        at_least=0.7,
        notes={"get_into": statistics.median(rates["get_into"])},
    )


def lossy_puts(quick: bool) -> Iterator[Result]:
    """Through a relay that loses a tenth of the packets, each way."""
    with (
        Namespace() as host,
        running(host) as daemon,
        daemon.bind(depth=4096) as far,
        daemon.bind(depth=4096) as near,
        tiled.segments.Exporter(far) as exporter,
        relay(host, "127.0.0.1", ("127.0.0.1", far.ports[0]), seed=1, harms=["lost"]) as address,
        tiled.segments.Importer(near, address) as importer,
    ):
        exporter.create(bytearray(1 << 20)).publish(1, {"127.0.0.1": "rw"}, keyless=True)
        remote = importer.connect(1)
        for size, count in (64, 2000), (20_000, 1000), (1 << 20, 200):
            data, times = bytes(size), []
            for _ in range(count // (4 if quick else 1)):
                began = time.perf_counter()
                remote.put(0, data)
                times.append((time.perf_counter() - began) * 1e3)
            yield compare(
                f"segments: put of {size:,} bytes under 10% loss, 99th percentile",
                "100 ms",
                [np.percentile(times, 99)],
                [100],
                unit="ms",
                at_most=1,
                notes={"median": statistics.median(times), "slowest": max(times)},
            )


def run(quick: bool) -> Iterator[Result]:
    yield from calls.run(quick)
    for provider in ["socket"] if quick else ["socket", "xdp"]:
        with calls.two_hosts(provider, ["calls", "plain"], wait="sleep") as (rig, here):
            yield _get(rig, here, quick)
    yield from lossy_puts(quick)
    yield from rdma.in_guest(quick)
