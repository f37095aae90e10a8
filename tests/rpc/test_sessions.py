"""Peers that die, restart, stall and crowd."""

import asyncio
import json
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import tiled
from tests.rpc.places import address_of
from tests.support.daemon import PORT, running
from tests.support.programs import program
from tests.support.waiting import wait_until
from tiled.rpc import Client, PeerDead, PeerRestarted, Server

SERVER = """
import json, sys, time
server = tiled.rpc.Server(tiled.attach("test"))
server.handler(1)(lambda request: request)
server.handler(2)(lambda _: print("running") or time.sleep(1000))
server.start()
print("ready")
for line in sys.stdin:
    anonymous = next(line for line in open("/proc/self/status") if "RssAnon" in line)
    print(json.dumps(server.stats() | {"resident": int(anonymous.split()[1]) * 1024}))
"""
THERE = "127.0.0.1", PORT


def test_a_dead_server_fails_its_pending_calls(daemon, near):
    with program(daemon, SERVER) as process, ThreadPoolExecutor(1) as pool:
        assert process.line() == "ready"
        with Client(near, THERE, peer_timeout=2, window=2) as client:
            pending = pool.submit(client.call_many, 2, [b""] * 3, return_exceptions=True)
            assert process.line() == "running"
            process.kill()
            assert [type(error) for error in pending.result()] == [PeerDead] * 3
    with pytest.raises(PeerDead, match="no server answered"):
        Client(near, THERE, peer_timeout=0.1).connect()


def test_a_restarted_server_fails_them_and_runs_none_again(daemon, near):
    with Client(near, THERE, peer_timeout=100) as client, ThreadPoolExecutor(1) as pool:
        with program(daemon, SERVER) as first:
            pending = pool.submit(client.call, 2)
            assert (first.line(), first.line()) == ("ready", "running")
        with program(daemon, SERVER):
            with pytest.raises(PeerRestarted, match="no longer knows"):
                pending.result()
            assert client.call(1, b"again") == b"again"  # a second run of type 2 would block this


def test_a_slow_handler_is_not_a_dead_server(near, far, server):
    server.handler(2)(lambda _: time.sleep(2.5) or b"late")
    with Client(near, address_of(far), peer_timeout=1) as client:
        assert client.call(2) == b"late"
    assert server.stats()["handled"] == 1 and server.stats()["duplicates"] > 0


def test_closing_a_client_fails_its_pending_calls(near, far):
    with Server(far) as idle, ThreadPoolExecutor(1) as pool:
        idle.handler(1)(bytes)
        idle.serve(0)
        client = Client(near, address_of(far))
        pending = pool.submit(client.call, 1)
        wait_until(lambda: idle.stats()["slot_bytes"])
        client.close()
        for call in pending.result, lambda: client.call(1):
            with pytest.raises(tiled.ChannelClosed, match="client is closed"):
                call()
        wait_until(lambda: idle.stats()["sessions"] == 0)


def test_an_idle_client_keeps_its_session_and_a_dead_one_loses_it(daemon, near, far):
    source = f"client = tiled.rpc.Client(tiled.bind(), {address_of(far)}).connect(); input()"
    with Server(far, session_timeout=3, max_sessions=2) as server:
        server.start()
        idle = Client(near, address_of(far)).connect()
        with program(daemon, source):
            wait_until(lambda: server.stats()["sessions"] == 2)
            with pytest.raises(tiled.InUse, match="max_sessions"):
                Client(near, address_of(far)).connect()
        wait_until(lambda: server.stats()["sessions"] == 1)
        assert idle.stats()["connected"]
        idle.close()
        wait_until(lambda: server.stats()["sessions"] == 0)
        assert server.stats()["unknown_session"] == 0


def test_calls_go_on_across_a_restart_of_the_daemon(host):
    with running(host) as daemon, program(daemon, SERVER) as process, daemon.bind() as channel:
        assert process.line() == "ready"
        with Client(channel, THERE, peer_timeout=100) as client, ThreadPoolExecutor(1) as pool:
            client.connect()
            daemon.stop(signal.SIGKILL)
            requests = [b"%d" % number * 500 for number in range(300)]
            pending = pool.submit(client.call_many, 1, requests)
            daemon.start()
            assert pending.result() == requests


def test_ten_thousand_sessions_cost_memory_only_while_they_are_active(daemon):
    count, window = 10_000, 64
    with program(daemon, SERVER) as process, daemon.bind() as channel:

        def stats():
            process.tell()
            return json.loads(process.line())

        assert process.line() == "ready"
        empty = stats()
        clients = [Client(channel, THERE, window=window, peer_timeout=60) for _ in range(count)]
        for number, client in enumerate(clients):
            assert client.call(1, b"%d" % number) == b"%d" % number
        wait_until(lambda: stats()["slot_bytes"] == 0)
        idle = stats()
        assert idle["sessions"] == count
        each = (idle["resident"] - empty["resident"]) / count
        print(f"{each:.0f} bytes for each idle session")
        assert each < 1024

        async def keep_busy(active):
            """The most that the server's slots take while these call."""
            most = 0
            for _ in range(5):
                await asyncio.gather(*(c.call_many_async(1, [b"x"] * window) for c in active))
                most = max(most, stats()["slot_bytes"])
            return most

        for active in 10, 100:
            assert 0 < asyncio.run(keep_busy(clients[:active])) <= active * window * 128
            wait_until(lambda: stats()["slot_bytes"] == 0)

        async def all_at_once():
            return await asyncio.gather(*(c.call_async(1, b"%d" % id(c)) for c in clients))

        assert asyncio.run(all_at_once()) == [b"%d" % id(client) for client in clients]
        assert stats()["sessions"] == count
        for client in clients:
            client.close()
        wait_until(lambda: stats()["sessions"] == 0, timeout=90)
