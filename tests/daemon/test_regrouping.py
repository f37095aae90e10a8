"""Joins and leaves, which change only a part of a channel, end where a bind would."""

import random
import socket

import pytest

import tiled
from tests.support.daemon import running
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until
from tiled.host import proc

GROUPS = [f"239.{high}.0.{low}" for high in (1, 129) for low in range(5)]  # pairs share a MAC
PORTS = 17000, 17001
PLACES = [(group, port) for group in GROUPS for port in PORTS]


def heard(rig, channel, expected):
    with rig.peer.socket() as sender:
        own = socket.inet_aton(PEER[socket.AF_INET])
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, own)
        for index, place in enumerate(PLACES):
            sender.sendto(bytes([index]), place)
    found = []

    def has_all():
        batch = channel.recv_batch(timeout=0.05)
        for payload, flags in zip(batch.payloads(), batch.flags, strict=True):
            assert bool(flags & tiled.KERNEL_PATH) == (rig.path == "kernel")
            found.append(PLACES[payload[0]])
        return len(found) >= len(expected)

    wait_until(has_all)
    return sorted(found)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_after_any_joins_and_leaves_and_a_restart_it_hears_just_its_groups(provider):
    chance, joined = random.Random(3), {PLACES[0], PLACES[1]}
    with rig_for(provider, tiles=2) as rig, running(rig, depth=64) as daemon:
        first = [{"group": group, "port": port} for group, port in sorted(joined)]
        with daemon.bind(groups=first, depth=64) as channel:
            for step in range(40):
                place = chance.choice(PLACES)
                if place not in joined:
                    channel.join(*place)
                    joined.add(place)
                elif len(joined) > 1:
                    channel.leave(*place)
                    joined.remove(place)
                assert heard(rig, channel, joined) == sorted(joined), step
                with rig.host.entered():
                    members = {socket.inet_ntoa(g) for _, g in proc.joined_groups() if g[0] == 239}
                assert members == {group for group, _ in joined}
                assert set(channel.ports) == {port for _, port in joined}
            rules = daemon.status()["interfaces"][0]["rules"]
            daemon.stop()
            daemon.start()
            wait_until(lambda: not len(channel.recv_batch(timeout=0.05)) and channel.outages)
            channel.join(*min(joined))
            assert daemon.status()["interfaces"][0]["rules"] == rules
            assert heard(rig, channel, joined) == sorted(joined)


def test_a_part_is_refused_as_the_whole_would_be_and_sees_other_listeners():
    with rig_for("xdp") as rig, running(rig, depth=64) as daemon:
        with (
            daemon.bind(PORTS[0], groups=GROUPS[:2], depth=64) as channel,
            daemon.bind(PORTS[0], groups=GROUPS[2], depth=64, name="other"),
            rig.host.socket() as listener,
        ):
            channel.join(GROUPS[3])
            with pytest.raises(tiled.InUse, match="is in both"):
                channel.join(GROUPS[2])
            with pytest.raises(tiled.ConfigError, match="with and without a source"):
                channel.join(GROUPS[3], source=PEER[socket.AF_INET])
            with pytest.raises(tiled.ConfigError, match="has not joined"):
                channel.leave(GROUPS[4])
            rules = daemon.status()["interfaces"][0]["rules"]
            request = socket.inet_aton(GROUPS[4]) + socket.inet_aton(HOST[socket.AF_INET])
            listener.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, request)
            channel.join(GROUPS[4])
            assert daemon.status()["interfaces"][0]["rules"] == rules
