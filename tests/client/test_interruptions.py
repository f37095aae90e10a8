"""Exceptions from signal handlers, and waiters of several kinds on one channel."""

import select
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiled
from tests.client.talk import Talk, is_readable, numbered
from tests.support.daemon import running
from tests.support.programs import program
from tests.support.waiting import wait_until
from tiled.client import calls

# With the backstop lifted, a wait that has lost its wake-up lasts until the test fails.
INTERRUPTING = """
import contextlib, random, signal, tiled.client.calls
tiled.client.calls.LONGEST_WAIT_NS = 10**12
rng = random.Random(1)

def interrupt(*_):
    raise KeyboardInterrupt

def interrupted(call, times, longest):
    signal.signal(signal.SIGALRM, interrupt)
    for _ in range(times):
        with contextlib.suppress(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, longest))
            while True:
                with contextlib.suppress(TimeoutError):
                    call()
"""


@pytest.mark.parametrize(
    "call",
    [
        "channel.recv_batch(timeout=0.005)",
        "channel.recv_batch(timeout=0.005, minimum=50)",
        "tiled.wait([channel], 0.005)",
        "(channel.fileno(), channel.recv_batch(timeout=0))",
    ],
)
def test_an_interrupted_wait_leaves_nothing_behind(shared, talk, call):
    source = f"""
        channel = tiled.attach("test")
        interrupted(lambda: {call}, 2000, 60e-6)
        watch = lambda: select.select([channel], [], [])
        for wait in lambda: None, lambda: tiled.wait([channel]), watch:
            print("waiting")
            wait()
            print(channel.recvfrom()[0].decode())
    """
    with program(shared, source, imports="import select" + INTERRUPTING) as process:
        for word in "one", "two", "three":
            assert process.line() == "waiting"
            talk.send(word.encode())
            assert process.line() == word


def test_interrupted_calls_in_an_outage_still_bring_it_back(host):
    source = """
        channel = tiled.attach("test", reconnect=None)
        print("attached")
        input()
        interrupted(lambda: channel.recv_batch(timeout=0), 3000, 200e-6)
        print("interrupted")
        channel.sendto(*channel.recvfrom())
        channel.close()
    """
    with running(host) as daemon, Talk(daemon) as talk:
        with program(daemon, source, imports=INTERRUPTING) as process:
            assert process.line() == "attached"
            daemon.stop()
            process.tell()
            assert process.line() == "interrupted"
            daemon.start()
            talk.send(b"back")
            assert talk.receive(1) == [b"back"] and process.finish() == ""


def test_interrupted_calls_and_serving_leave_rpc_working(shared):
    source = """
        near, far = tiled.bind(), tiled.bind()
        server, client = tiled.rpc.Server(far), tiled.rpc.Client(near, ("127.0.0.1", far.ports[0]))
        server.handler(1)(lambda request: request)
        interrupted(lambda: server.serve(0.001), 1000, 100e-6)
        server.start()
        interrupted(lambda: client.call(1, b"x"), 1000, 300e-6)
        print(client.call(1, b"done").decode())
    """
    with program(shared, source, imports=INTERRUPTING) as process:
        assert process.finish() == "done"


def test_a_signal_handler_may_close_the_channel_that_its_thread_waits_on(shared):
    source = """
        # A signal that comes just before a sleep is handled only after it.
        tiled.client.calls.LONGEST_WAIT_NS = 10**8
        for _ in range(50):
            channel = tiled.attach("test")
            signal.signal(signal.SIGALRM, lambda *_: channel.close())
            signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 1e-3))
            with contextlib.suppress(tiled.ChannelClosed):
                channel.recvfrom()
        print("done")
    """
    with program(shared, source, imports=INTERRUPTING) as process:
        assert process.finish() == "done"


@pytest.fixture
def patient(shared, monkeypatch):
    monkeypatch.setattr(calls, "LONGEST_WAIT_NS", 10**12)
    with ThreadPoolExecutor(8) as pool, shared.attach() as channel:
        yield channel, pool


def test_one_threads_minimum_mutes_no_other_waiter(patient, talk):
    channel, pool = patient
    session = channel._session
    assert not is_readable(channel)
    single = pool.submit(channel.recvfrom)
    wait_until(lambda: session.sleepers == 1)
    gathering = pool.submit(channel.recv_batch, minimum=100)
    wait_until(lambda: session.sleepers == 2)
    talk.send(b"one")
    assert single.result(20)[0] == b"one"
    waiting = pool.submit(tiled.wait, [channel])
    wait_until(lambda: session.sleepers == session.pollers == 1)
    talk.send(b"two")
    assert select.select([channel], [], [], 20)[0] and waiting.result(20) == [channel]
    talk.send(*numbered(99))
    assert len(gathering.result(20)) == 100


def test_every_sleeping_thread_gets_its_packet(patient, talk):
    channel, pool = patient
    for _ in range(20):
        waiting = [pool.submit(channel.recvfrom) for _ in range(6)]
        wait_until(lambda: channel._session.sleepers == 6)
        talk.send(*numbered(6))
        assert sorted(each.result(20)[0] for each in waiting) == numbered(6)
