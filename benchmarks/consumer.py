"""What a packet costs in CPU time, beside the other ways to get one into Python.

Another process, on another core, fills a queue with a burst of 64-byte numbered packets. The
consumer then empties it, so it pays for no sleeping. Its code is as warm as a busy consumer's,
since the first few packets are not timed; the packets are not in its core's caches. Its time
includes the kernel's, and that of pyzmq's I/O thread. The whole host's adds the sender's and the
tile's. Afterwards, the sum of the numbers shows that each packet was read.
"""

import asyncio
import ctypes
import multiprocessing
import os
import socket
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import uvloop
import zmq
from numba import njit

import tiled
from benchmarks.consumer_feeder import AT_ONCE, BURST, LEAD, SIZE, ZMQ_BATCH, feed, iceoryx_service
from benchmarks.harness import (
    Result,
    Spoiled,
    build_c,
    compare,
    cpu_seconds,
    interleave,
    repeated,
    two_cpus,
)
from tiled.providers.socket.ports import free_port

INCLUDE = Path(tiled.__file__).parent / "include"
NUMBER = np.dtype("<i8")
UNIT = "ns of CPU a packet"
SO_RCVBUFFORCE = 33
SOCKET_BYTES_EACH = 1280  # of a socket's buffer, at most
LIMITS = 64, 256, 1024, 4096  # each batch reader gets the one that suits it


class Cost(NamedTuple):
    consumer: float
    host: float


Measure = Callable[[], Cost]
Drain = Callable[[int], Any]  # reads that many; returns the payloads, their numbers or the sum


def total_of(found: Any) -> int:
    if isinstance(found, list):
        return sum(int.from_bytes(payload[:8], "little") for payload in found)
    return int(np.sum(found))


class Bench:
    def __init__(self, stack: ExitStack) -> None:
        self.stack, self.first = stack, 1
        folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tiled-bench-"))
        self.zmq_address, self.iceoryx_name = f"ipc://{folder}/zmq", Path(folder).name
        ours, theirs = two_cpus()
        os.sched_setaffinity(0, {theirs})
        self.ports = {name: free_port() for name in ("python", "aio", "numba", "c")}
        keys = {"address": "127.0.0.1", "depth": BURST * 2, "max_datagram": 1472}
        channels = [{"name": name, "ports": [port], **keys} for name, port in self.ports.items()]
        self.daemon = stack.enter_context(tiled.embedded({"channel": channels}))
        context = multiprocessing.get_context("spawn")
        self.orders, other_end = context.Pipe()
        arguments = other_end, theirs, self.zmq_address, self.iceoryx_name
        feeder = context.Process(target=feed, args=arguments, daemon=True)
        feeder.start()
        other_end.close()
        self.feeder, self.worker = feeder.pid, self.daemon.status()["interfaces"][0]["worker_pid"]
        stack.callback(feeder.join, 10)
        stack.callback(self.orders.send, None)
        os.sched_setaffinity(0, {ours})
        self.socket_burst = self._socket_burst()

    def udp_socket(self) -> socket.socket:
        made = self.stack.enter_context(socket.socket(socket.AF_INET, socket.SOCK_DGRAM))
        for option in socket.SO_RCVBUF, SO_RCVBUFFORCE:
            with suppress(PermissionError):
                made.setsockopt(socket.SOL_SOCKET, option, (LEAD + BURST) * SOCKET_BYTES_EACH)
        made.bind(("127.0.0.1", 0))
        made.setblocking(False)  # with a time-out, Python would poll before each call
        return made

    def _socket_burst(self) -> int:
        room = self.udp_socket().getsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF)
        return min(BURST, 1 << max(AT_ONCE, room // SOCKET_BYTES_EACH - LEAD).bit_length() - 1)

    def _order(self, where: int | str, first: int, count: int) -> None:
        self.orders.send((where, first, count))
        self.orders.recv()

    def _published(self) -> int:
        return sum(tile["published"] for tile in self.daemon.status()["tiles"])

    def _fill_ring(self, port: int, drain: Drain, first: int, count: int) -> None:
        """In steps that the tile's socket can hold."""
        before, deadline = self._published(), time.monotonic() + 5
        for done in range(0, count, self.socket_burst + LEAD):
            step = min(self.socket_burst + LEAD, count - done)
            self._order(port, first + done, step)
            while self._published() < before + done + step:
                if time.monotonic() > deadline:
                    drain(self._published() - before)
                    raise Spoiled("the tile did not get every packet")
                time.sleep(0.001)

    def measure(
        self,
        fill: Callable[[int, int], None],
        drain: Drain,
        burst: int,
        others: Sequence[int],
        has_threads: bool = False,
    ) -> Cost:
        """`others` are the processes that carry the packets to the consumer."""
        spent, timed, first, before = 0.0, 0, self.first, sum(map(cpu_seconds, others))
        for _ in range(BURST // burst):
            numbers = range(self.first, self.first + LEAD + burst)
            self.first = numbers.stop
            in_threads = time.process_time_ns() - time.thread_time_ns()
            fill(numbers.start, len(numbers))
            lead = drain(LEAD)  # an event loop may read a few more before it stops
            count = len(numbers) - (len(lead) if isinstance(lead, list) else LEAD)
            lead, timed = total_of(lead), timed + count
            time.thread_time_ns()  # the clock's own code is cold too
            began = time.thread_time_ns()
            found = drain(count)
            spent += time.thread_time_ns() - began
            if has_threads:
                in_threads = time.process_time_ns() - time.thread_time_ns() - in_threads
                spent += in_threads * count / len(numbers)
            assert lead + total_of(found) == sum(numbers), "a packet was not read"
        carrying = 1e9 * (sum(map(cpu_seconds, others)) - before) / (self.first - first)
        return Cost(spent / timed, spent / timed + carrying)

    def of_peer(self, where: str, drain: Drain) -> Measure:
        fill = partial(self._order, where)
        return partial(self.measure, fill, drain, BURST, [self.feeder], where.startswith("zmq"))

    def of_socket(self, made: socket.socket, drain: Drain) -> Measure:
        fill = partial(self._order, made.getsockname()[1])
        return partial(self.measure, fill, drain, self.socket_burst, [self.feeder])

    def of_channel(self, name: str, drain: Drain) -> Measure:
        fill, others = partial(self._fill_ring, self.ports[name], drain), (self.feeder, self.worker)
        return partial(repeated, partial(self.measure, fill, drain, BURST, others))


def best_of(candidates: Sequence[Measure]) -> Measure:
    return min(candidates, key=lambda measure: min(measure().consumer for _ in range(3)))


class Collector(asyncio.DatagramProtocol):
    def __init__(self) -> None:
        self.payloads: list[bytes] = []
        self.wanted = 0

    def datagram_received(self, data: bytes, _: Any) -> None:
        self.payloads.append(data)
        if len(self.payloads) == self.wanted:
            asyncio.get_running_loop().stop()

    def drain(self, loop: asyncio.AbstractEventLoop, count: int) -> list[bytes]:
        self.payloads, self.wanted = [], count
        giving_up = loop.call_later(30, loop.stop)
        loop.run_forever()
        giving_up.cancel()
        return self.payloads


def on_uvloop(bench: Bench, endpoint: Callable[[Any], Any]) -> Drain:
    loop = uvloop.new_event_loop()
    transport, collector = loop.run_until_complete(endpoint(loop))
    bench.stack.callback(loop.close)
    bench.stack.callback(lambda: (transport.abort(), loop.run_until_complete(asyncio.sleep(0))))
    return partial(collector.drain, loop)


def into_slots(receive_into: Callable[[Any], Any]) -> Drain:
    memory = np.zeros((BURST, SIZE // 8), np.int64)
    slots = [row.view(np.uint8).data for row in memory]

    def drain(count: int) -> Any:
        for slot in slots[:count]:
            receive_into(slot)
        return memory[:count, 0]

    return drain


def peers(bench: Bench) -> dict[str, Measure]:
    plain, looped = bench.udp_socket(), bench.udp_socket()
    pull = bench.stack.enter_context(bench.stack.enter_context(zmq.Context()).socket(zmq.PULL))
    pull.rcvhwm, pull.linger, pull.rcvtimeo = 0, 0, 30_000
    pull.bind(bench.zmq_address)
    node, service = iceoryx_service(bench.iceoryx_name)
    subscriber = service.subscriber_builder().create()
    bench.stack.callback(lambda: node)  # it must outlive the subscriber

    def recvfrom(count: int, receive: Any = plain.recvfrom) -> list[bytes]:
        return [receive(SIZE)[0] for _ in range(count)]

    def zmq_recv(count: int, receive: Any = pull.recv) -> list[bytes]:
        return [receive() for _ in range(count)]

    numbers = np.zeros(BURST, NUMBER)

    def zmq_batches(count: int) -> Any:
        for start in range(0, count, ZMQ_BATCH):
            column = np.frombuffer(pull.recv(copy=False), NUMBER)[:: SIZE // 8]
            numbers[start : start + len(column)] = column
        return numbers[:count]

    def iceoryx(count: int, receive: Any = subscriber.receive) -> int:
        """It lends out only a few samples at a time, so each is read at once."""
        return sum([receive().payload().contents.number for _ in range(count)])

    drain_loop = on_uvloop(
        bench, lambda loop: loop.create_datagram_endpoint(Collector, sock=looped)
    )
    zmq_ways = zmq_recv, into_slots(pull.recv_into)
    return {
        "socket.recv_into": bench.of_socket(plain, into_slots(plain.recv_into)),
        "socket.recvfrom": bench.of_socket(plain, recvfrom),
        "asyncio on uvloop": bench.of_socket(looped, drain_loop),
        "pyzmq": best_of([bench.of_peer("zmq", way) for way in zmq_ways]),
        "pyzmq in batches": bench.of_peer("zmq batches", zmq_batches),
        "iceoryx2": bench.of_peer("iceoryx2", iceoryx),
    }


@njit(nogil=True)
def add_up(channel: Any, count: int, limit: int) -> int:
    total = 0
    while count > 0:
        batch = channel.recv_batch(min(limit, count), 0.0)
        if not len(batch):
            return -1
        for index in range(len(batch)):
            total += batch.read(index, np.int64)
        count -= len(batch)
    return total


def ours(bench: Bench) -> dict[str, Measure]:
    python, compiled, looped = map(bench.daemon.attach, ("python", "numba", "aio"))
    library = ctypes.CDLL(build_c("consumer.c", "-shared", f"-I{INCLUDE}"))
    library.attach.restype, library.add_up.restype = ctypes.c_char_p, ctypes.c_int64
    library.add_up.argtypes = ctypes.c_int64, ctypes.c_int
    if refusal := library.attach(os.fsencode(bench.daemon.run_dir), b"c"):
        raise RuntimeError(refusal.decode())
    bench.stack.callback(library.detach)

    def recvfrom(count: int, receive: Any = python.recvfrom) -> list[bytes]:
        return [receive(SIZE)[0] for _ in range(count)]

    numbers = np.zeros(BURST, NUMBER)

    def records(limit: int, count: int) -> Any:
        for start in range(0, count, limit):
            python.recv_batch(min(limit, count), 0).records(NUMBER, out=numbers[start:])
        return numbers[:count]

    def payloads(count: int) -> list[bytes]:
        found = []
        for _ in range(0, count, 1024):
            found += python.recv_batch(min(1024, count), 0).payloads()
        return found

    def tuned(name: str, drain: Callable[[int, int], Any]) -> Measure:
        return best_of([bench.of_channel(name, partial(drain, limit)) for limit in LIMITS])

    drain_loop = on_uvloop(bench, lambda _: tiled.aio.create_datagram_endpoint(Collector, looped))
    return {
        "recvfrom": bench.of_channel("python", recvfrom),
        "payloads": bench.of_channel("python", payloads),
        "records": tuned("python", records),
        "aio": bench.of_channel("aio", drain_loop),
        "numba": tuned("numba", lambda limit, count: add_up(compiled, count, limit)),
        "C": tuned("c", lambda limit, count: library.add_up(count, limit)),
    }


def run(quick: bool) -> Iterator[Result]:
    with ExitStack() as stack:
        bench = Bench(stack)
        others, mine = peers(bench), ours(bench)
        compiled = {name: mine.pop(name) for name in ("numba", "C")}
        times = interleave(others | mine, 7 if quick else 41)
        times |= interleave(compiled, 61 if quick else 401)  # short, and close together

    def row(part: str, name: str, way: str, peer: str, target: float | None, *noted: str) -> Result:
        costs = {key: [getattr(cost, part) for cost in each] for key, each in times.items()}
        notes = {each: statistics.median(costs[each]) for each in noted}
        name = f"consumer: {name}, " + ("the whole host" if part == "host" else "alone")
        return compare(name, peer, costs[way], costs[peer], unit=UNIT, at_most=target, notes=notes)

    singly = "aio", "asyncio on uvloop", "pyzmq", "iceoryx2"
    yield row("host", "records", "records", "socket.recv_into", None)
    yield row("host", "recvfrom", "recvfrom", "socket.recvfrom", None, *singly)
    yield row("host", "batches", "records", "pyzmq in batches", None)
    yield row("consumer", "records", "records", "socket.recv_into", 1 / 30, "payloads")
    yield row("consumer", "recvfrom", "recvfrom", "socket.recvfrom", 1 / 3, *singly)
    yield row("consumer", "batches", "records", "pyzmq in batches", None)
    yield row("consumer", "numba", "numba", "C", 1.1)
