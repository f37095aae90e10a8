"""Calls beside pyzmq and gRPC, and async calls beside the release's.

Beside the peers, everything crosses one veth between two network namespaces: tiled with a daemon at
each end, and the peers over TCP. Nothing is pinned, and all the time that any core is not idle
counts. A call echoes 32 bytes, with up to 8192 in flight. Where we pass arrays, pyzmq does too.
"""

import asyncio
import os
import queue
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Final

import numpy as np

import tiled
from benchmarks.harness import Result, busy_seconds, compare, interleave
from benchmarks.rpc_servers import COMPILED, HOST, PORTS, PYTHON, SIZE, WINDOW
from tests.compat.versions import RELEASE, Version, check_out
from tests.support.daemon import PORT, running
from tests.support.netns import Namespace
from tests.support.programs import ROOT
from tests.support.rig import Rig, veth_rig

REQUEST: Final = bytes(range(SIZE))
TASKS: Final = 1000
ROWS: Final = 6 * WINDOW  # in an array of requests
ROWS_IN_A_MESSAGE: Final = WINDOW // 4  # of pyzmq's
ECHO_SERVER: Final = """
import tiled
server = tiled.rpc.Server(tiled.attach("test"))
server.handler(1)(lambda request: request)
print("ready")
server.serve_forever()
"""
ASYNC_CLIENT: Final = f"""
import asyncio, sys, time, tiled

async def task(number, calls):
    request = number.to_bytes({SIZE})
    for _ in range(calls):
        assert await client.call_async(1, request) == request

async def main():
    for calls in map(int, sys.stdin):
        began = time.process_time()
        await asyncio.gather(*(task(number, calls) for number in range({TASKS})))
        print(1e6 * (time.process_time() - began) / calls / {TASKS})

with tiled.bind(0) as channel, tiled.rpc.Client(channel, ("127.0.0.1", {PORT})) as client:
    asyncio.run(main())
"""

Many = Callable[[int], object]  # makes that many calls


@contextmanager
def two_hosts(provider: str, names: list[str], **settings: str) -> Iterator[tuple[Rig, Any]]:
    """The named servers on one. Yields the other's daemon."""
    channels = [{"name": name, "ports": [PORTS[name]]} for name in ("calls", "plain")]
    with ExitStack() as stack:
        rig = stack.enter_context(veth_rig(provider, **settings))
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


def _dealer(stack: ExitStack, server: str) -> Any:
    import zmq

    dealer = stack.enter_context(stack.enter_context(zmq.Context()).socket(zmq.DEALER))
    dealer.hwm = dealer.linger = 0
    dealer.connect(f"tcp://{HOST}:{PORTS[server]}")
    return dealer


def _peers(stack: ExitStack) -> dict[str, tuple[Many, Callable[[], bytes]]]:
    """For each, a way to make many calls and a way to make one. A stream is gRPC at its best."""
    import grpc

    dealer = _dealer(stack, "pyzmq")
    options = [("grpc.enable_http_proxy", 0), ("grpc.optimization_target", "latency")]
    link = stack.enter_context(grpc.insecure_channel(f"{HOST}:{PORTS['grpc']}", options))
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
    }


def _singly(client: tiled.rpc.Client) -> Many:
    """As a service makes calls: each from a task that waits for its own."""

    async def task(count: int) -> None:
        for _ in range(count):
            assert await client.call_async(PYTHON, REQUEST) == REQUEST

    async def tasks(count: int) -> None:
        await asyncio.gather(*(task(count // TASKS) for _ in range(TASKS)))

    return lambda count: asyncio.run(tasks(count))


def _in_arrays(call_many: Callable[[np.ndarray, np.ndarray], object]) -> Many:
    requests = np.random.default_rng(1).integers(0, 256, (ROWS, SIZE), np.uint8)
    out = np.empty_like(requests)

    def many(count: int) -> None:
        out[:] = 0
        for _ in range(count // ROWS):
            call_many(requests, out)
        assert (out == requests).all()

    return many


def _our_arrays(client: tiled.rpc.Client, request_type: int) -> Many:
    return _in_arrays(lambda requests, out: client.call_many(request_type, requests, out=out))


def _pyzmq_arrays(dealer: Any) -> Many:
    def call_many(requests: np.ndarray, out: np.ndarray) -> None:
        for start in range(0, ROWS + WINDOW, ROWS_IN_A_MESSAGE):
            if start >= WINDOW:
                dealer.recv_into(out[start - WINDOW :][:ROWS_IN_A_MESSAGE])
            if start < ROWS:
                dealer.send(requests[start:][:ROWS_IN_A_MESSAGE], copy=False)

    return _in_arrays(call_many)


def _cost(many: Many, count: int) -> Callable[[], float]:
    """The whole host's nanoseconds for each call."""
    cpus = os.sched_getaffinity(0)

    def measure() -> float:
        began, calls, end = busy_seconds(*cpus), 0, time.monotonic() + 0.4
        while time.monotonic() < end:  # long beside the kernel's hundredths of a second
            many(count)
            calls += count
        return 1e9 * (busy_seconds(*cpus) - began) / calls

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


def _beside_best(name: str, ours: list[float], peers: dict[str, list[float]], unit: str) -> Result:
    notes = {peer: statistics.median(samples) for peer, samples in peers.items()}
    best = min(notes, key=notes.__getitem__)
    return compare(name, best, ours, peers[best], unit=unit, at_most=1, notes=notes)


def _beside_peers(rig: Rig, here: Any, rounds: int) -> Iterator[Result]:
    unit = "ns of the whole host's CPU a call"
    with ExitStack() as stack:
        stack.enter_context(rig.peer.entered())  # the peers connect from threads of their own
        peers = _peers(stack)
        channel = stack.enter_context(here.attach("calls"))
        client = tiled.rpc.Client(channel, (HOST, PORTS["calls"]), window=WINDOW)
        stack.enter_context(client)

        # First, since a channel that asyncio has used keeps its descriptor up to date.
        ones = {name: one for name, (_, one) in peers.items()}
        ones["tiled"] = lambda: client.call(PYTHON, REQUEST)
        times = interleave({name: _round_trip(one, 300) for name, one in ones.items()}, rounds)
        name = "rpc: median round trip, Python handler"
        yield _beside_best(name, times.pop("tiled"), times, "µs")

        for handler, request_type in ("compiled", COMPILED), ("Python", PYTHON):
            sides = {
                "tiled": _cost(_our_arrays(client, request_type), 8 * ROWS),
                "pyzmq": _cost(_pyzmq_arrays(_dealer(stack, f"pyzmq {handler}")), 8 * ROWS),
            }
            name = f"rpc: small calls in arrays, {handler} handler, window = {WINDOW}"
            yield compare(name, "pyzmq in arrays", *interleave(sides, rounds).values(), unit=unit)

        sides = {
            "tiled": _cost(_singly(client), 20_000),
            "pyzmq": _cost(peers["pyzmq"][0], 50_000),
            "gRPC stream": _cost(peers["gRPC stream"][0], 1000),
        }
        costs = interleave(sides, rounds)
        name = f"rpc: small calls, a Python call on each side, window = {WINDOW}"
        yield _beside_best(name, costs.pop("tiled"), costs, unit)


def _async_client(stack: ExitStack, version: Version) -> Callable[[], float]:
    """A daemon, a server and a client of that version, on a loopback of their own."""
    daemon = stack.enter_context(version.daemon(stack.enter_context(Namespace())))
    server = stack.enter_context(version.python(daemon, "-c", ECHO_SERVER))
    assert server.line() == "ready"
    client = stack.enter_context(version.python(daemon, "-c", ASYNC_CLIENT))

    def measure() -> float:
        client.tell("20")
        return float(client.line())

    return measure


def beside_release(rounds: int) -> Result:
    with ExitStack() as stack:
        versions = {"today": Version(ROOT), RELEASE: check_out(RELEASE)}
        sides = {name: _async_client(stack, version) for name, version in versions.items()}
        costs = interleave(sides, rounds).values()
    name = "an async rpc call's CPU in the client"
    return compare(name, f"release {RELEASE}", *costs, unit="µs", at_most=0.25)


def run(quick: bool) -> Iterator[Result]:
    rounds = 3 if quick else 9
    yield beside_release(rounds + 2)
    with two_hosts("socket", ["calls", "pyzmq", "pyzmq compiled", "pyzmq Python", "grpc"]) as hosts:
        yield from _beside_peers(*hosts, rounds)
