"""Numbered datagrams both ways, through random reloads, restarts, kills, forks and exceptions."""

import json
import os
import random
import signal
import socket
from collections import Counter
from contextlib import suppress

import pytest

from tests.daemon.test_handover import change, reload
from tests.daemon.test_supervision import managed
from tests.support.daemon import PORT, prepared
from tests.support.needs import size
from tests.support.programs import program
from tests.support.providers import rig_for
from tests.support.rig import HOST, PEER
from tests.support.traffic import numbered
from tests.support.waiting import wait_until

TO, BACK = (HOST[socket.AF_INET], PORT), (PEER[socket.AF_INET], 7000)
BURST = 40

# Each line asks for a burst of sends, or for a report once so many packets are accounted for. An
# exception ends any wait or send at a random moment. The receive itself is spared, since Python can
# drop what a call has just returned, as it can with a socket.
CONSUMER = """
import contextlib, json, os, random, select, signal, sys
rng, got, sent, unsure, is_armed = random.Random({seed}), [], [], [], False

def interrupt(*_):
    if is_armed:
        raise KeyboardInterrupt

def interrupted(call, *arguments):
    global is_armed
    try:
        is_armed = True
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 3e-4) * rng.choice([1, 30]))
        with contextlib.suppress(TimeoutError):
            call(*arguments)
        is_armed = False
        return True
    except KeyboardInterrupt:
        is_armed = False

def work():
    interrupted(*rng.choice([(tiled.wait, [channel], 0.01), (channel.flush, 0.01)]))
    if rng.random() < 0.5:
        got.extend(channel.recv_batch(rng.choice([3, 100]), 0).records("<i8").tolist())
    if rng.random() < 0.003:
        os.waitpid(os.fork() or os._exit(not channel.closed), 0)

signal.signal(signal.SIGALRM, interrupt)
channel = tiled.attach("test", shard=0, name={name!r}, reconnect=None)
if {watches}:
    channel.fileno()
print("ready")
while True:
    while not select.select([sys.stdin], [], [], 0)[0]:
        work()
    order, count = input().split()
    if order == "report":
        break
    for number in range(len(sent) + len(unsure), len(sent) + len(unsure) + int(count)):
        is_sent = interrupted(channel.sendto, number.to_bytes(8, "little"), {back})
        (sent if is_sent else unsure).append(number)
    print("sent")
while len(got) + channel.lost + channel.upstream_lost < int(count):
    got.extend(channel.recv_batch(timeout=0.1).records("<i8").tolist())
channel.flush()
print(json.dumps([got, channel.lost, channel.upstream_lost, sent, unsure, channel.send_drops]))
"""

KEYS = {
    "depth": [64, 128, 1024],
    "max_datagram": [100, 1472, 3000],
    "shards": [1, 2],
    "ports": [[PORT], [PORT, PORT + 1]],
    "address": ["0.0.0.0", TO[0]],
    "interface": [None],
    "groups": [[], ["239.1.1.1"]],
    "sources": [["0.0.0.0/0"], ["192.0.2.0/24"]],
    "fast_path": [True, False],
    "max_consumers": [1, 4],
    "allow": [[], ["nobody"]],
    "ttl": [9, 64],
    "multicast_ttl": [1, 5],
    "multicast_loop": [True, False],
    "dscp": [0, 46],
    "send_rate": [3000, 10**6],
    "send_burst": ["1 ms", "1 s"],
}


def drawn_keys(rng, rig):
    keys = {key: rng.choice(KEYS[key]) for key in rng.sample(sorted(KEYS), 6)}
    return {key: rig.interface if key == "interface" else value for key, value in keys.items()}


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("provider", "seed"), [("socket", 1), ("xdp", 2), ("mlx5", 3)])
def test_each_datagram_is_delivered_once_or_counted(provider, seed):
    rng, sent = random.Random(seed), 0
    by_last_byte = {"offset": 7, "bytes": 1}  # so that all is for shard 0
    source = CONSUMER.format(seed=seed, name=[None, "a"][seed % 2], watches=seed > 1, back=BACK)
    with (
        rig_for(provider) as rig,
        prepared(rig, shard_by=by_last_byte, unicast=True) as daemon,
        managed(daemon) as manager,
        rig.peer.socket() as peer,
        program(daemon.start(), source) as consumer,
    ):

        def burst():
            nonlocal sent
            consumer.tell(f"send {BURST}")
            for number in range(sent, sent + BURST):
                peer.sendto(numbered(number), TO)
            sent += BURST
            assert consumer.line() == "sent"

        def is_quiet():
            """What a card holds when its supervisor is killed is the one loss with no count."""
            books = daemon.books()
            return books.received + books.upstream_dropped.total() >= sent - lost_upstream

        peer.bind(BACK)
        assert consumer.line() == "ready"
        lost_upstream, heard = 0, Counter()
        for _ in range(size(24, 300)):
            burst()
            fault = rng.choice(["reload"] * 8 + ["kill the worker", "restart", "kill"])
            if fault == "reload":
                reload(daemon, **drawn_keys(rng, rig))
                continue
            wait_until(is_quiet, what=daemon.books)
            if fault == "kill the worker":
                worker = daemon.status(audit=True)["interfaces"][0]["worker_pid"]
                os.kill(worker, signal.SIGKILL)
                wait_until(lambda old=worker: daemon.worker_pid() not in (None, old))
            else:
                wait_until(lambda: manager.stored)
                lost_upstream += daemon.books().upstream_dropped.total()
                daemon.stop(signal.SIGKILL if fault == "kill" else signal.SIGTERM)
                change(daemon, **drawn_keys(rng, rig))
                burst()
                daemon.start()

        consumer.tell(f"report {sent}")
        got, lost, upstream, accepted, unsure, drops = json.loads(consumer.line())
        assert len(set(got)) == len(got) > sent / 2 and set(got) <= set(range(sent))
        assert len(got) + lost + upstream == sent

        books = daemon.settled_books()
        counted = sum(drops.values()) + books.tx_dropped["restart"]
        peer.settimeout(20)
        while len(set(accepted) - heard.keys()) > counted:
            heard[int.from_bytes(peer.recv(100), "little")] += 1
        peer.setblocking(False)
        with suppress(BlockingIOError):
            while True:
                heard[int.from_bytes(peer.recv(100), "little")] += 1
        assert set(heard.values()) == {1} and heard.keys() <= {*accepted, *unsure}
        assert len(accepted) > len(unsure) > 0 and "Traceback" not in daemon.log
