"""Calls beside gRPC and pyzmq, and a 16 MB get beside plain datagrams.

Everything crosses one veth between two network namespaces: tiled with a daemon at each end, and
the peers over TCP. Nothing is pinned. A call echoes 32 bytes, with up to 8192 in flight.
"""

import asyncio
import os
import queue
import statistics
import subprocess
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Final

import numpy as np

import tiled
from benchmarks import rdma
from benchmarks import rpc_servers as servers
from benchmarks.harness import Result, compare, interleave
from benchmarks.rpc_servers import COMPILED, HOST, PORTS, PYTHON, WINDOW
from tests.rpc.relay import relay
from tests.support.daemon import running
from tests.support.netns import Namespace
from tests.support.rig import Rig, veth_rig

REQUEST: Final = bytes(range(32))
TASKS: Final = 1000
# Two tiles, a client and a server: with fewer cores than that, a tile that spins is in the way.
WAIT: Final = "adaptive" if len(os.sched_getaffinity(0)) >= 4 else "sleep"

Many = Callable[[int], object]  # makes that many calls


@contextmanager
def _two_hosts(provider: str, names: list[str]) -> Iterator[tuple[Rig, Any]]:
    """The named servers on one. Yields the other's daemon."""
    channels = [{"name": name, "ports": [PORTS[name]]} for name in ("calls", "plain")]
    with ExitStack() as stack:
        rig = stack.enter_context(veth_rig(provider, wait=WAIT))
        there = stack.enter_context(running(rig, channels))
        wire = [{"name": rig.wire, **rig.settings}]
        here = stack.enter_context(running(rig.peer, channels, interfaces=wire))
        started = []
        for name in names:
            command = sys.executable, "-m", "benchmarks.rpc_servers", name
            process = rig.host.popen(*command, env=there.environment, stdout=subprocess.PIPE)
            started.append(stack.enter_context(process))
            stack.callback(process.kill)
        assert all(process.stdout.readline() == b"ready\n" for process in started)
        yield rig, here


def _pipelined(send: Callable[[bytes], object], receive: Callable[[], bytes]) -> Many:
    def many(count: int) -> None:
        ahead = min(WINDOW, count)
        for _ in range(ahead):
            send(REQUEST)
        for _ in range(count - ahead):
            receive()
            send(REQUEST)
        assert [receive() for _ in range(ahead)] == [REQUEST] * ahead

    return many


def _peers(stack: ExitStack) -> dict[str, tuple[Many, Callable[[], bytes]]]:
    """For each, a way to make many calls and a way to make one."""
    import grpc
    import zmq

    dealer = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
    dealer.hwm = dealer.linger = 0
    dealer.connect(f"tcp://{HOST}:{PORTS['pyzmq']}")

    options = [("grpc.enable_http_proxy", 0), ("grpc.optimization_target", "latency")]
    link = stack.enter_context(grpc.insecure_channel(f"{HOST}:{PORTS['grpc']}", options))
    unary, futures = link.unary_unary("/e/unary"), deque[Any]()
    outbox: queue.SimpleQueue[bytes | None] = queue.SimpleQueue()
    stream = link.stream_stream("/e/stream")(iter(outbox.get, None))
    stack.callback(outbox.put, None)
    return {
        "pyzmq": (
            _pipelined(dealer.send, dealer.recv),
            lambda: dealer.send(REQUEST) or dealer.recv(),
        ),
        "gRPC stream": (
            _pipelined(outbox.put, stream.__next__),
            lambda: outbox.put(REQUEST) or next(stream),
        ),
        "gRPC unary": (
            _pipelined(
                lambda request: futures.append(unary.future(request)),
                lambda: futures.popleft().result(),
            ),
            lambda: unary(REQUEST),
        ),
    }


def _singly(client: tiled.rpc.Client) -> Many:
    """As a service makes calls: each from a task that waits for its own."""

    async def task(count: int) -> None:
        for _ in range(count):
            assert await client.call_async(PYTHON, REQUEST) == REQUEST

    async def tasks(count: int) -> None:
        await asyncio.gather(*(task(count // TASKS) for _ in range(TASKS)))

    return lambda count: asyncio.run(tasks(count))


def _rate(many: Many, count: int) -> Callable[[], float]:
    def measure() -> float:
        began = time.perf_counter()
        many(count)
        return count / (time.perf_counter() - began)

    return measure


def _round_trip(one: Callable[[], bytes], count: int) -> Callable[[], float]:
    def measure() -> float:
        times = []
        for _ in range(count):
            began = time.perf_counter()
            response = one()
            times.append(time.perf_counter() - began)
            assert response == REQUEST
        return statistics.median(times) * 1e6

    return measure


def _calls(rig: Rig, here: Any, quick: bool) -> Iterator[Result]:
    rounds, path = 3 if quick else 9, f"veth, {rig.settings['provider']} provider, wait={WAIT}"
    with ExitStack() as stack:
        stack.enter_context(rig.peer.entered())  # the peers connect from threads of their own
        peers = _peers(stack)
        channel = stack.enter_context(here.attach("calls"))
        client = tiled.rpc.Client(channel, (HOST, PORTS["calls"]), window=WINDOW)
        stack.enter_context(client)

        def ours(request_type: int) -> Many:
            requests = np.tile(np.frombuffer(REQUEST, np.uint8), (50_000, 1))
            out = np.empty_like(requests)

            def many(count: int) -> None:
                for _ in range(count // 50_000):
                    out[-1] = 0
                    assert bytes(client.call_many(request_type, requests, out=out)[-1]) == REQUEST

            return many

        # First, since a channel that asyncio has used keeps its descriptor up to date.
        ones = {name: one for name, (_, one) in peers.items()}
        ones["tiled"] = lambda: client.call(PYTHON, REQUEST)
        times = interleave({name: _round_trip(one, 500) for name, one in ones.items()}, rounds)
        medians = {name: statistics.median(times[name]) for name in peers}
        best = min(medians, key=medians.__getitem__)
        yield compare(
            "rpc: median round trip, Python handler",
            best,
            times["tiled"],
            times[best],
            unit="µs",
            at_most=1,
            notes={"path": path, **medians},
        )

        counts = {"pyzmq": 50_000, "gRPC stream": 2000, "gRPC unary": 1000}
        contenders = {name: _rate(many, counts[name]) for name, (many, _) in peers.items()}
        contenders["compiled"] = _rate(ours(COMPILED), 2_000_000)
        contenders["Python"] = _rate(ours(PYTHON), 500_000)
        contenders["singly"] = _rate(_singly(client), 20_000)
        rates = interleave(contenders, rounds)
        medians = {name: statistics.median(rates[name]) for name in peers}
        best = max(medians, key=medians.__getitem__)
        for kind, title, target in (
            ("compiled", "compiled handler", 20),
            ("Python", "Python handler", 5),
            ("singly", "a Python call on each side", 1),
        ):
            yield compare(
                f"rpc: small calls, {title}",
                best,
                rates[kind],
                rates[best],
                unit="calls/s",
                at_least=target,
                notes={"path": path, **medians},
            )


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
        f"segments: 16 MB get, {provider} provider",
        "plain datagrams",
        rates["get"],
        rates["plain"],
        unit="MB/s",
        at_least=0.7,
        notes={"path": f"veth, wait={WAIT}", "get_into": statistics.median(rates["get_into"])},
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
    with _two_hosts("socket", ["calls", "plain", "pyzmq", "grpc"]) as (rig, here):
        yield from _calls(rig, here, quick)
        yield _get(rig, here, quick)
    yield from lossy_puts(quick)
    yield from rdma.in_guest(quick)
    if not quick:
        with _two_hosts("xdp", ["calls", "plain"]) as (rig, here):
            yield _get(rig, here, quick)
