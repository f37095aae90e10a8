"""Frames for many channels, shards and families at random, as the kernel would deal them."""

import random
import socket
from collections import defaultdict
from contextlib import ExitStack

import pytest

from tests.support.daemon import running
from tests.support.freezing import frozen
from tests.support.providers import VARIANTS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until

V4, V6, GROUP = socket.AF_INET, socket.AF_INET6, "239.1.1.1"
CHANNELS = [
    *({"name": f"plain{port}", "ports": [port]} for port in range(9000, 9004)),
    {"name": "sharded", "ports": [9004], "shards": 2, "shard_by": {"offset": 3, "bytes": 1}},
    {"name": "copied", "ports": [9005], "max_datagram": 9000},
    {"name": "filtered", "ports": [9006], "sources": ["2001:db8::/64"]},
    {"name": "short", "ports": [9007], "max_datagram": 100},
    {"name": "group", "ports": [9008], "groups": [{"group": GROUP, "source": PEER[V4]}]},
]


@pytest.mark.parametrize("provider", [each for each in VARIANTS if each != "socket"])
def test_each_ring_gets_its_own_frames_in_order(provider):
    chance, expected, refused = random.Random(1), defaultdict(list), defaultdict(int)
    with rig_for(provider) as rig, running(rig, CHANNELS) as daemon, ExitStack() as stack:
        readers = {
            (each["ports"][0], shard): [
                stack.enter_context(daemon.attach(each["name"], shard=shard))
            ]
            for each in CHANNELS
            for shard in range(each.get("shards", 1))
        }
        readers[9001, 0].append(stack.enter_context(daemon.attach("plain9001")))
        senders = {family: stack.enter_context(rig.peer.socket(family)) for family in (V4, V6)}
        senders[V4].setsockopt(0, socket.IP_MULTICAST_IF, socket.inet_aton(PEER[V4]))
        for family in senders:
            rig.peer.run("ping", "-c1", HOST[family])
        for _ in range(4):
            with frozen(daemon.worker_pid()):  # so that its batches are full
                for _ in range(400):
                    port, family = chance.randrange(9000, 9009), chance.choice([V4] * 9 + [V6])
                    family, host = (V4, GROUP) if port == 9008 else (family, HOST[family])
                    payload = chance.randbytes(chance.choice([4, 64, 1200]))
                    senders[family].sendto(payload, (host, port))
                    if port == 9006 and family == V4:
                        refused["source_denied"] += 1
                    elif port == 9007 and len(payload) > 100:
                        refused["too_large"] += 1
                    else:
                        expected[port, payload[3] % 2 * (port == 9004)].append(
                            (payload, PEER[family])
                        )
            for place, wanted in expected.items():
                for reader in readers[place]:
                    got = (reader.recvfrom(timeout=20) for _ in wanted)
                    assert [(payload, source[0]) for payload, source in got] == wanted, place
            expected.clear()
        wait_until(lambda: daemon.books().rx_packets["fast"] == 1600)
        assert daemon.settled_books().rx_dropped == refused
