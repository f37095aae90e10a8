"""Every field of our frames, beside those of a plain socket on the same host."""

import random
import socket
from collections import Counter
from itertools import pairwise
from socket import AF_INET, AF_INET6

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Ether

from tests.neighbour.network import FAR, behind_a_narrow_hop, chain, drain, expect, nft
from tests.routing.traffic import ask, family_of, frame_with, reach_fast_path, tapped
from tests.support.daemon import PORT, running
from tests.support.providers import FAST, PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until

HOSTS, COUNT = 200, 3
DESTINATIONS = (*PEER.values(), *FAR.values(), "233.252.0.1", "ff05::db8:1")


def randomise(rig, chance):
    def pick(*choices):
        return chance.choice(choices)

    for name, value in {
        "ipv4/ip_default_ttl": pick(64, chance.randint(1, 255)),
        "ipv4/ip_no_pmtu_disc": pick(0, 0, 1, 2, 3),
        "ipv6/auto_flowlabels": pick(0, 1, 1, 2, 3),
        "ipv6/flowlabel_state_ranges": pick(0, 1),
        f"ipv6/conf/{rig.interface}/hop_limit": pick(64, chance.randint(1, 255)),
    }.items():
        rig.host.sysctl(f"net/{name}", value)
    lines = []
    for family, second in (AF_INET, "192.0.2.9"), (AF_INET6, "2001:db8::9"):
        for to in FAR[family], "233.252.0.1" if family == AF_INET else "ff05::db8:1":
            options = pick("", f"hoplimit {chance.randint(1, 255)} ") + pick("", f"src {second} ")
            options += pick("", "", "mtu 1300 ", "mtu lock 1300 ") + pick("", "features ecn ")
            way = f"via {PEER[family]}" if to in FAR.values() else f"dev {rig.interface}"
            kind = "multicast " * to.startswith("ff") + to + " table local" * to.startswith("ff")
            lines.append(f"route replace {kind} {options}{way}")
    rig.host.ip(*lines)


def plain_socket(rig, to, ttl, tos):
    made = rig.host.socket(family_of(to))
    if made.family == AF_INET:
        options = [
            (0, socket.IP_TOS, tos),
            (0, socket.IP_TTL, ttl),
            (0, socket.IP_MULTICAST_TTL, ttl),
        ]
    else:
        hops = socket.IPV6_UNICAST_HOPS, socket.IPV6_MULTICAST_HOPS
        options = [(41, socket.IPV6_TCLASS, tos), *((41, name, ttl) for name in hops)]
    for level, name, value in options:
        if value is not None:
            made.setsockopt(level, name, value)
    return made


def fields_of(frames, stateless):
    """What must be equal. A field that the kernel picks at random is replaced by its rule."""
    packets = [Ether(frame) for frame in frames]
    first, ip = packets[0], packets[0].payload
    found = {**first.fields, **ip.fields, **first[UDP].fields, "sport": None}
    found["chksum"] = all(packet[UDP].chksum for packet in packets)
    if IP in first:
        steps = [(b[IP].id - a[IP].id) % 65536 for a, b in pairwise(packets)]
        found["id"] = all(0 < step < 1000 for step in steps)
    else:
        labels = {packet.payload.fl for packet in packets}
        found["fl"] = len(labels), bool(ip.fl), stateless and ip.fl >> 19
    return found


@pytest.mark.parametrize("provider", FAST)
def test_on_random_hosts_our_frames_are_a_plain_sockets(provider):
    chance, seen, labels = random.Random(1), Counter(), set()
    with rig_for(provider) as rig, running(rig) as daemon, tapped(rig.peer, rig.wire) as wire:
        rig.host.ip(
            f"address add 192.0.2.9/24 dev {rig.interface}",
            f"address add 2001:db8::9/64 dev {rig.interface} nodad preferred_lft 0",
        )
        nft(
            rig.peer,
            chain("input", "udp dport 7000-7999 drop"),
        )
        with daemon.attach() as usual, daemon.bind(ttl=9, dscp=46) as marked:
            for family in HOST:
                with rig.peer.socket(family) as client:
                    reach_fast_path(daemon, client, (HOST[family], PORT), usual)
            for number in range(HOSTS):
                randomise(rig, chance)
                ask(daemon, FAR[AF_INET])
                with rig.host.entered(), open("/proc/sys/net/ipv6/flowlabel_state_ranges") as file:
                    stateless = int(file.read())
                for to in chance.sample(DESTINATIONS, 3):
                    channel, ttl, tos = chance.choice([(usual, None, 0), (marked, 9, 46 << 2)])
                    own_tos = chance.choice([None, chance.randrange(256)])
                    payload = b"host %d " % number + chance.randbytes(chance.randrange(20, 1100))
                    address, sides = (to, 7000 + number), []
                    with plain_socket(rig, to, ttl, tos if own_tos is None else own_tos) as plain:
                        for end, keys in (plain, {}), (channel, {"tos": own_tos}):
                            frames = []
                            for _ in range(COUNT):
                                end.sendto(payload, address, **keys)
                                frames.append(frame_with(wire, payload))
                            sides.append(fields_of(frames, stateless))
                    assert sides[1] == sides[0], f"host {number}, to {to}"
                    seen[str(sides[0].get("flags")), sides[0].get("fl")] += 1
                    labels.add(getattr(Ether(frames[0]).payload, "fl", 0))
        paths = daemon.settled_books().tx_packets
    assert len(seen) == 5, seen  # with and without DF; with no label, any label, a stateless one
    assert len(labels) > 100 and paths["fast"] > 0.85 * paths.total()


@pytest.mark.parametrize("provider", PROVIDERS)
def test_without_discovery_a_router_fragments_on_either_path(provider):
    with rig_for(provider) as rig, behind_a_narrow_hop(rig) as far, running(rig) as daemon:
        nft(
            rig.peer,
            chain("output", "ip protocol icmp drop"),
        )
        rig.host.sysctl("net/ipv4/ip_no_pmtu_disc", 1)
        with far.socket() as server, daemon.bind(fast_path=False) as slow, daemon.attach() as fast:
            server.bind(("", 7000))
            for channel in slow, fast:

                def passes(channel=channel):
                    channel.sendto(bytes(1400), (FAR[AF_INET], 7000))
                    return drain(server, 0.1)

                wait_until(passes)
                payloads = [b"%4d" % number * 350 for number in range(200)]
                channel.send_batch(payloads, (FAR[AF_INET], 7000))
                assert sorted(expect(server, len(payloads))) == payloads
        assert daemon.settled_books().tx_packets[rig.path] >= 200
