"""What users do with calls."""

import array
import asyncio
import errno
import gc
import random
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np
import pytest
import uvloop

import tiled
from tests.rpc.places import address_of
from tests.support.programs import program
from tests.support.waiting import wait_until
from tiled.rpc import MAX_MESSAGE, Client, NoHandler, RemoteError, Server

NOISE = random.Random(1).randbytes(MAX_MESSAGE)


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_messages_of_every_size_come_back(host, near, far, server, runs):
    sizes = [*range(1420, 1460), 0, 1, 2896, 2897, 64 * 1448, 64 * 1448 + 1, MAX_MESSAGE]
    with Client(near, address_of(far, host)) as client:
        for size in sizes:
            assert client.call(1, NOISE[:size]) == NOISE[:size]
    assert list(map(len, runs)) == sizes


def test_any_buffer_is_a_request_or_a_response(client, server):
    server.handler(0)(lambda _: None)
    server.handler(255)(lambda request: np.frombuffer(request, np.uint8)[::-1])
    assert client.call(0) == b""
    requests = [bytearray(b"ab"), memoryview(b"a.b")[::2], array.array("H", [0x6261])]
    assert client.call_many(255, iter(requests)) == [b"ba"] * 3
    assert client.call_many(1, np.eye(2, dtype=np.uint8)) == [b"\1\0", b"\0\1"]
    assert client.call_many(1, []) == []


def test_a_handlers_exception_reaches_the_caller(client, server):
    server.handler(2)(lambda request: b"%d" % (6 // int(request)))
    server.handler(3)(lambda request: {b"t": "text", b"n": 7, b"b": NOISE + b"x"}[request])
    with pytest.raises(RemoteError, match="ZeroDivisionError: integer") as raised:
        client.call(2, b"0")
    assert raised.value.name == "ZeroDivisionError"
    with pytest.raises(RemoteError, match="KeyError: b'xxx"):
        client.call(3, b"x" * 5000)  # its text is longer than a packet
    with pytest.raises(NoHandler, match="type 4"):
        client.call(4, NOISE[:5000])
    with pytest.raises(RemoteError, match="ValueError"):
        client.call_many(2, [b"1", b"x", b"0"])
    one, bad, two = client.call_many(2, [b"6", b"0", b"3"], return_exceptions=True)
    assert (one, type(bad), two) == (b"1", RemoteError, b"2")
    errors = client.call_many(3, [b"t", b"n", b"b"], return_exceptions=True)
    assert [error.name for error in errors] == ["TypeError", "TypeError", "PayloadTooLarge"]


def test_compiled_handlers(client, server):
    @server.handler(2)
    @numba.njit
    def increment(request, response):
        if len(request) == 2:
            raise ValueError("two bytes, the first", request[0])
        for place in range(len(request)):
            request[place] += 1
            response[place] = request[place]
        return -1 if len(request) == 3 else len(request)

    @server.handler(3)
    @numba.njit(nogil=True)
    def total(request):
        return np.full(1, 60 // len(request), np.int16)

    assert client.call_many(2, [b"", b"a", b"HAL!"]) == [b"", b"b", b'IBM"']
    assert bytes([97])[0] == 97  # CPython shares its one-byte objects
    assert client.call(2, bytes(100_000)) == b"\1" * 100_000
    assert client.call(3, b"abc") == b"\x14\0"
    with pytest.raises(RemoteError, match=r"ValueError.*two bytes.*97"):
        client.call(2, b"ab")
    with pytest.raises(RemoteError, match="not from 0 to"):
        client.call(2, b"abc")
    with pytest.raises(RemoteError, match="ZeroDivisionError"):
        client.call(3, b"")
    with pytest.raises(TypeError, match="returns the response's length"):
        server.handler(4)(numba.njit(lambda request, response: 1.5))


def test_mistakes_are_named(daemon, near, far, client, server):
    address = address_of(far)
    with daemon.attach(observe=True) as observer, daemon.bind(max_datagram=100) as tiny:
        for kind, text, mistake in [
            (tiled.PayloadTooLarge, "in parts", lambda: client.call(1, NOISE + b"x")),
            (TypeError, "not str", lambda: client.call(1, "text")),
            (TypeError, "list of requests", lambda: client.call_many(1, b"ab")),
            (ValueError, "0 to 255", lambda: client.call(256)),
            (ValueError, "timeout", lambda: client.call(1, b"", -1)),
            (tiled.BadAddress, "numeric host", lambda: Client(near, ("example.invalid", 1))),
            (tiled.ConfigError, "window", lambda: Client(near, address, window=16385)),
            (tiled.ConfigError, "packet_size", lambda: Client(near, address, packet_size=9000)),
            (tiled.ConfigError, "max_datagram", lambda: Server(tiny)),
            (tiled.AccessDenied, "observe", lambda: Server(observer)),
            (TypeError, "tiled.attach", lambda: Server("test")),
            (tiled.InUse, "already has a server", lambda: Server(far)),
            (tiled.InUse, "already has a handler", lambda: server.handler(1)(bytes)),
            (tiled.InUse, "already being served", server.serve_forever),
            (TypeError, "request type", lambda: server.handler(bytes)),
            (TypeError, "plain or @njit", lambda: server.handler(9)(asyncio.sleep)),
            (RuntimeError, "only a handler", lambda: server.caller),
        ]:
            with pytest.raises(kind, match=text):
                mistake()
    assert client.call(1, b"still") == b"still"


def test_a_request_that_is_too_large_has_a_sockets_errno(client):
    with pytest.raises(tiled.PayloadTooLarge) as raised:
        client.call(1, NOISE + b"x")
    assert raised.value.errno == errno.EMSGSIZE


def test_a_handler_knows_its_caller_and_may_call_back(near, far, client, server):
    with Server(near) as other:
        other.handler(1)(bytes.upper)
        other.start()

        @server.handler(2)
        def call_back(request):
            with Client(far, server.caller) as back:
                return back.call(1, request) + b" %d" % server.caller[1]

        assert client.call(2, b"port") == b"PORT %d" % near.ports[0]


def test_the_window_bounds_the_calls_in_flight(near, far):
    with Server(far, window=5) as server, Client(near, address_of(far)) as client:
        server.handler(1)(lambda _: b"%d" % client.stats()["in_flight"])
        server.start()
        assert max(map(int, client.call_many(1, [b""] * 500))) == 5


def test_threads_and_a_loop_share_a_client(client, runs):
    def work(number):
        requests = [b"%d %d " % (number, call) * (1 + call % 9 * 99) for call in range(200)]
        assert [client.call(1, request, 60) for request in requests] == requests

    async def gather():
        requests = [b"async %d" % call for call in range(1000)]
        assert await asyncio.gather(*(client.call_async(1, r, 60) for r in requests)) == requests

    with ThreadPoolExecutor(5) as pool:
        jobs = [pool.submit(work, number) for number in range(5)]
        asyncio.run(gather())
        for job in jobs:
            job.result()
    assert len(runs) == len(set(runs)) == 2000


@pytest.mark.parametrize("run", [asyncio.run, uvloop.run])
def test_asyncio_calls_leave_the_loop_free_and_can_be_cancelled(run, near, client, server):
    gate = threading.Event()
    server.handler(2)(lambda _: b"%d" % gate.wait(60))

    async def main():
        assert await client.call_many_async(1, [b"a", NOISE[:9999]]) == [b"a", NOISE[:9999]]
        with pytest.raises(NoHandler):
            await client.call_async(7)
        slow, cancelled = (asyncio.create_task(client.call_async(2)) for _ in range(2))
        with pytest.raises(tiled.Timeout):
            await client.call_async(2, b"", 0.05)
        cancelled.cancel()
        await asyncio.wait([cancelled])
        assert client.stats()["in_flight"] == 1
        gate.set()
        assert await slow == b"1"

        gate.clear()
        asyncio.get_running_loop().call_later(0.05, near.close)
        with pytest.raises(tiled.ChannelClosed):
            await client.call_async(2)
        gate.set()

    run(main())


def test_a_late_response_is_not_taken_for_the_next(near, far, server):
    gate = threading.Event()
    server.handler(2)(lambda _: gate.wait(60) and NOISE[:5000])
    with Client(near, address_of(far), window=1) as client:
        client.connect()
        with pytest.raises(TimeoutError, match=r"within 0\.1 s"):
            client.call(2, b"", timeout=0.1)
        gate.set()
        assert client.call(1, b"next") == b"next"
    wait_until(lambda: server.stats()["sessions"] == 0)


def test_large_messages_wait_for_the_servers_memory(near, far):
    held = []
    with Server(far, memory=400_000) as server, Client(near, address_of(far)) as client:
        server.handler(1)(lambda _: held.append(server.stats()["message_bytes"]) or NOISE[:40_000])
        server.start()
        for request in NOISE[:30_000], b"", NOISE[:900_000]:
            count = 1 if len(request) > 400_000 else 8
            assert client.call_many(1, [request] * count) == [NOISE[:40_000]] * count
        assert len(held) == 17 and max(held) <= 100_000 and server.stats()["deferred"]
        wait_until(lambda: server.stats()["message_bytes"] == 0)


def test_a_server_can_be_polled_stopped_and_replaced(near, far):
    with Client(near, address_of(far)) as client, ThreadPoolExecutor(1) as pool:
        server = Server(far)
        server.handler(1)(bytes.upper)
        server.handler(2)(lambda _, stop=server.shutdown: stop())
        answer = pool.submit(client.call, 1, b"a")
        wait_until(lambda: server.serve(0) or answer.done())
        assert answer.result() == b"A"
        answer = pool.submit(client.call, 2)
        server.serve_forever()
        assert answer.result() == b""
        server.start().close()
        wait_until(lambda: not client.stats()["connected"])
        with Server(far) as second, pytest.raises(NoHandler):
            second.start()
            client.call(1)


def test_what_is_dropped_ends_its_session_and_its_thread(daemon, far, server):
    before = set(threading.enumerate())
    with daemon.bind() as channel:
        assert Client(channel, address_of(far)).call(1, b"x") == b"x"
        gc.collect()
        wait_until(lambda: server.stats()["sessions"] == 0)
        wait_until(lambda: set(threading.enumerate()) <= before)


def test_python_handlers_need_no_numba_and_ctrl_c_stops_a_server(daemon, near):
    source = """
        import sys
        server = tiled.rpc.Server(tiled.attach("test"))
        tiled.segments.Exporter(server)
        server.handler(1)(lambda _: b"%d" % ("numba" in sys.modules))
        try:
            server.serve_forever()
        except KeyboardInterrupt:
            print("stopped")
    """
    with program(daemon, source) as process:
        with Client(near, ("127.0.0.1", 9000), peer_timeout=200) as client:
            assert client.call(1) == b"0"
        process.send_signal(signal.SIGINT)
        assert process.finish() == "stopped"
