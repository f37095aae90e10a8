"""Sockets and containers beside the daemon get what they would get without it."""

import itertools
import random
from contextlib import ExitStack

import pytest

import tiled
from tests.neighbour.network import advice_of, container, drain, expect, listener, shout
from tests.routing.traffic import family_of
from tests.support.daemon import PORT, prepared, running
from tests.support.needs import size
from tests.support.providers import FAST, PROVIDERS, rig_for
from tests.support.waiting import wait_until

GROUPS = ("233.252.0.1", "ff05::db8:1")
FENCE_GROUP, FENCE_PORT = "233.252.0.9", 9003
TEN = [b"%d" % number for number in range(10)]


def path_of(rig, daemon, channel, group):
    before = daemon.settled_books()
    shout(rig, [b"which way"], group, PORT)
    assert channel.recvfrom(timeout=20)[0] == b"which way"
    (path,) = daemon.settled_books().rx_packets - before.rx_packets
    return path


def await_a_look(rig, daemon):
    """Returns once the daemon has read the host's listeners from start to end, and steers by them.

    A listener to FENCE_GROUP comes and goes, and the daemon's advice follows it.
    """
    said = f"{FENCE_GROUP} on {rig.interface} takes the kernel path"
    with listener(rig.host, rig.interface, FENCE_GROUP, FENCE_PORT):
        wait_until(lambda: said in advice_of(daemon))
    wait_until(lambda: said not in advice_of(daemon))
    daemon.settled_books()


@pytest.mark.parametrize("provider", PROVIDERS)
@pytest.mark.parametrize("bound_to", [None, ""])
def test_a_socket_that_came_first_shares_group_and_port(provider, bound_to):
    with rig_for(provider) as rig, ExitStack() as stack:
        plain = [listener(rig.host, rig.interface, g, PORT, bound_to=bound_to) for g in GROUPS]
        daemon = stack.enter_context(running(rig, groups=GROUPS))
        channel = stack.enter_context(daemon.attach())
        for group, other in zip(GROUPS, map(stack.enter_context, plain), strict=True):
            drain(other, 0)  # one on every IPv6 address hears IPv4 too
            shout(rig, TEN, group, PORT)
            assert expect(channel, 10) == expect(other, 10) == TEN


@pytest.mark.parametrize("provider", FAST)
def test_a_group_takes_the_kernel_path_for_as_long_as_another_listens(provider):
    with rig_for(provider) as rig, container(rig) as box, running(rig, groups=GROUPS) as daemon:
        with daemon.attach() as channel:
            for host, who in (rig.host, "another program"), (box, "a container"):
                for group in GROUPS:
                    assert path_of(rig, daemon, channel, group) == "fast"
                    with listener(host, rig.interface, group, PORT) as other:
                        said = f"{group} on {rig.interface} takes the kernel path while {who}"
                        wait_until(lambda said=said: said in advice_of(daemon))
                        assert said in daemon.log
                        daemon.settled_books()
                        shout(rig, TEN, group, PORT)
                        assert expect(channel, 10) == expect(other, 10) == TEN
                    wait_until(lambda: "kernel path while" not in advice_of(daemon))
                    assert path_of(rig, daemon, channel, group) == "fast"


@pytest.mark.parametrize("provider", FAST)
def test_the_daemons_own_sockets_are_no_other_listeners(provider):
    twins = ["233.252.0.1", "233.124.0.1"]  # with one MAC
    with (
        rig_for(provider, tiles=2) as rig,
        running(rig, groups=[*twins, FENCE_GROUP], ports=[PORT, 9001]) as daemon,
    ):
        with daemon.attach() as channel, daemon.bind(9002, groups=twins):
            await_a_look(rig, daemon)
            assert [path_of(rig, daemon, channel, group) for group in twins] == ["fast"] * 2
        await_a_look(rig, daemon)
        assert not [group for group in twins if f"{group} on {rig.interface} takes" in daemon.log]


def test_a_socket_that_does_not_share_is_named_with_the_cure(host):
    with host.socket() as greedy, prepared(host) as daemon:
        host.ip("route add 224.0.0.0/4 dev lo")
        greedy.bind((GROUPS[0], 9001))
        with pytest.raises(tiled.InUse, match="SO_REUSEADDR"):
            daemon.start().bind(9001, groups=[GROUPS[0]])


class World:
    """A host with two containers, whose listeners come and go."""

    def __init__(self, stack, provider):
        self.rig, self._stack, self.listeners = stack.enter_context(rig_for(provider)), stack, {}
        boxes = [stack.enter_context(container(self.rig, number)) for number in (8, 9)]
        self._hosts = [self.rig.host, *boxes]
        to = self.rig.interface, "192.0.2.255", FENCE_PORT
        self._fences = [
            stack.enter_context(listener(host, *to, joins=False)) for host in self._hosts
        ]

    def toggle(self, key):
        where, to, port, is_wild = key
        if key in self.listeners:
            self.listeners.pop(key).close()
        else:
            is_group = not to.endswith(".255")
            options = {"bound_to": "" if is_wild else None, "joins": is_group}
            made = listener(self._hosts[where], self.rig.interface, to, port, **options)
            # Else one that has not joined hears whatever anyone on its host has, tiled or not.
            made.setsockopt(0, 49, 0)  # IP_MULTICAST_ALL
            if family_of(to) != 2:
                made.setsockopt(41, 29, 0)  # IPV6_MULTICAST_ALL
            self.listeners[key] = self._stack.enter_context(made)

    def heard(self):
        """All that was sent before now: a last broadcast has reached each host."""
        shout(self.rig, [b"fence"], "192.0.2.255", FENCE_PORT)
        for fence in self._fences:
            fence.settimeout(20)
            assert fence.recv(100) == b"fence"
        return {key: sorted(drain(each, 0)) for key, each in self.listeners.items()}


@pytest.mark.parametrize("provider", PROVIDERS)
def test_random_neighbours_get_the_same_packets_with_the_daemon_as_without(provider):
    chance, groups = random.Random(provider), [*GROUPS, "233.124.0.1", "233.252.0.2"]
    targets = [(group, port) for group in groups for port in (PORT, 9001)]
    broadcasts = [("192.0.2.255", 9002), ("255.255.255.255", 9002)]
    keys = [(where, *to, wild) for where in range(3) for to in targets for wild in (False, True)]
    keys += [(where, *to, True) for where in (1, 2) for to in broadcasts] * 2
    channels = [
        {"name": "test", "ports": PORT, "groups": [*groups, FENCE_GROUP]},
        {"name": "all", "ports": 9002},
    ]
    with ExitStack() as stack:
        worlds = ours, plain = World(stack, provider), World(stack, "socket")
        daemon = stack.enter_context(running(ours.rig, channels))
        channel, compared = stack.enter_context(daemon.attach()), 0
        rounds, heard = itertools.count(), []

        def hear_alike():
            """The kernel passes multicast to a container in deferred work, which a join or the
            fence can overtake on a crowded host. So one round may differ with no daemon too."""
            number = next(rounds)
            for world in worlds:
                for to, port in *targets, *broadcasts:
                    shout(world.rig, [f"{number} {to} {port}".encode()], to, port)
            wanted = sorted(f"{number} {group} {PORT}".encode() for group in groups)
            assert sorted(expect(channel, len(wanted))) == wanted
            heard[:] = ours.heard(), plain.heard()
            return heard[0] == heard[1]

        for _ in range(size(8, 60)):
            leaving = [key for key in plain.listeners if chance.random() < 0.6]
            for key in *leaving, *chance.sample(keys, 4):
                for world in worlds:
                    world.toggle(key)
            if provider in FAST:
                await_a_look(ours.rig, daemon)
            wait_until(hear_alike, what=lambda: heard)
            compared += sum(map(len, heard[0].values()))
        assert compared > 30 and daemon.settled_books().rx_packets[ours.rig.path]
