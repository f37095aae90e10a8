"""Replies under NAT, the two fixed settings of `fast_path`, and a channel's own filter."""

import ipaddress
import random
from socket import AF_INET

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

import tiled
from tests.firewall.twins import decisions
from tests.neighbour.network import chain, expect, nft
from tests.routing.traffic import ask, mac_of, reach_fast_path, tapped
from tests.support.daemon import PORT, prepared, running
from tests.support.providers import FAST, PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until
from tiled.config import from_dict

REDIRECT = chain("prerouting", f"udp dport 443 redirect to :{PORT}", "nat")


@pytest.mark.parametrize("provider", FAST)
@pytest.mark.parametrize("family", HOST)
def test_replies_to_translated_datagrams_alone_leave_through_the_kernel(provider, family):
    with rig_for(provider) as rig, running(rig) as daemon, daemon.attach(reconnect=None) as channel:
        with rig.peer.socket(family) as direct, rig.peer.socket(family) as translated:
            reach_fast_path(daemon, direct, (HOST[family], PORT), channel)
            nft(rig.host, REDIRECT)
            decisions(daemon)
            translated.connect((HOST[family], 443))
            for _ in range(5):
                translated.send(b"ping")
                channel.sendto(b"pong", (client := channel.recvfrom(timeout=20)[1]))
                assert translated.recv(100) == b"pong"
            assert daemon.settled_books().kernel_path_reasons["translated"] == 5

            # Conntrack remembers the flow for a new daemon, which has seen no datagram of it.
            daemon.stop()
            ask(daemon.start(), PEER[family])
            channel.sendto(b"later", client)
            channel.flush(20)
            assert translated.recv(100) == b"later"
            reach_fast_path(daemon, direct, (HOST[family], PORT), channel)


def test_a_flow_that_only_came_by_the_kernel_returns_to_the_fast_path():
    with rig_for("xdp") as rig, prepared(rig, max_datagram=4000) as daemon:
        nft(rig.host, REDIRECT)
        with daemon.start().attach() as channel, rig.peer.socket() as client:
            reach_fast_path(daemon, client, (HOST[AF_INET], PORT), channel)
            client.sendto(bytes(3000), (HOST[AF_INET], PORT))  # in fragments
            channel.sendto(b"answer", channel.recvfrom(timeout=20)[1])
            assert client.recv(100) == b"answer"
            reach_fast_path(daemon, client, (HOST[AF_INET], PORT), channel)


@pytest.mark.parametrize("provider", FAST)
def test_fast_path_false_goes_through_the_firewall_and_true_goes_round_it(provider):
    own, peer = HOST[AF_INET], PEER[AF_INET]
    channels = [
        {"name": "wide", "ports": [PORT, 9001], "fast_path": True},
        {"name": "test", "ports": PORT, "address": own, "fast_path": False},
    ]
    with rig_for(provider) as rig, running(rig, channels) as daemon, rig.peer.socket() as client:
        client.bind(("", 7000))
        with daemon.attach() as guarded, daemon.attach("wide") as wide:
            reach_fast_path(daemon, client, (own, 9001), wide)
            nft(
                rig.host,
                chain("input", "udp length 9 drop") + chain("output", "udp length 10 drop"),
            )
            decisions(daemon)
            for payload in b"1", b"one":
                client.sendto(payload, (own, PORT))
                client.sendto(payload, (own, 9001))
                wide.sendto(payload, (own, PORT))
            assert (expect(guarded, 2), expect(wide, 2)) == ([b"one"] * 2, [b"1", b"one"])
            guarded.send_batch([b"22", b"two"], (peer, 7000))
            assert expect(client, 1) == [b"two"] and guarded.send_drops == {"firewall_denied": 1}
        assert daemon.settled_books().kernel_path_reasons["fast_path_off"] == 3


def random_networks(chance, version, count):
    bits, start = (32, 0x0A << 24) if version == 4 else (128, 0x20010DB8 << 96)
    kind = ipaddress.IPv4Network if version == 4 else ipaddress.IPv6Network
    for _ in range(count):
        spread = chance.randint(1, bits * 3 // 4)
        length = chance.randint(max(bits - spread + 6, bits // 2) if spread > 6 else bits, bits)
        yield kind((start | chance.getrandbits(spread), length), strict=False)


@pytest.mark.parametrize("provider", PROVIDERS)
def test_sources_admit_just_what_ipaddress_says(provider):
    chance = random.Random(1)
    networks = [each for version in (4, 6) for each in random_networks(chance, version, 500)]
    edges = [
        edge
        for each in chance.sample(networks, 250)
        for edge in (each[0] - 1, each[0], each[-1], each[-1] + 1)
    ]
    admitted = [str(edge) for edge in edges if any(edge in each for each in networks)]
    with rig_for(provider) as rig, running(rig, sources=[*map(str, networks)]) as daemon:
        rig.host.sysctl("net/ipv4/conf/all/rp_filter", 0)
        ethernet = Ether(src=mac_of(rig.peer, rig.wire), dst=mac_of(rig.host, rig.interface))
        own, other = HOST.values()
        with daemon.attach() as channel, tapped(rig.peer, rig.wire) as wire:
            frames = [
                bytes(ethernet / header / UDP(dport=PORT) / str(edge))
                for number, edge in enumerate(edges)
                for options in [[b"\1\1\1\0"] * (number % 7 == 0)]  # those are not in runs
                for header in [
                    IP(src=str(edge), dst=own, options=options)
                    if edge.version == 4
                    else IPv6(src=str(edge), dst=other)
                ]
            ]
            for start in range(0, len(frames), 100):
                for frame in frames[start : start + 100]:
                    wire.send(frame)
                wait_until(lambda start=start: daemon.books().received == start + 100)
            assert sorted(each.decode() for each in expect(channel, len(admitted))) == sorted(
                admitted
            )
        assert daemon.settled_books().rx_dropped == {"source_denied": len(edges) - len(admitted)}
    assert 400 < len(admitted) < 800


def test_sources_hold_for_local_senders_and_change_with_a_reload(host):
    with running(host, sources="127.0.0.2") as daemon, daemon.attach() as channel:
        with daemon.bind() as neighbour, host.socket() as plain:
            plain.bind(("127.0.0.3", 0))

            def heard(count):
                plain.sendto(b"socket", ("127.0.0.1", PORT))
                for source in "127.0.0.2", "127.0.0.3":
                    neighbour.sendto(source.encode(), ("127.0.0.1", PORT), source=source)
                return sorted(expect(channel, count))

            assert heard(1) == [b"127.0.0.2"]
            daemon.config["channel"][0]["sources"] = ["127.0.0.3/32", "::1"]
            daemon.write_config()
            daemon.command("reload")
            assert heard(2) == [b"127.0.0.3", b"socket"]


@pytest.mark.parametrize(
    ("keys", "said"),
    [
        ({"sources": ["example.org"]}, "'example.org' is not a network"),
        ({"sources": ["192.0.2.0/33"]}, "is not a network"),
        ({"sources": ["192.0.2.7/24"]}, 'Write "192.0.2.0/24"'),
        ({"sources": ["fe80::%eth0/64"]}, "names an interface"),
        ({"sources": []}, "empty"),
        ({"sources": ["233.252.0.0/24"]}, "Move those to 'groups'"),
        ({"sources": ["2001:db8::/32"], "address": "0.0.0.0"}, "only from IPv4"),
        ({"sources": ["10.0.0.0/8"], "groups": ["ff05::1"]}, "only from IPv6"),
        (
            {"sources": ["10.0.0.0/8"], "groups": [{"group": "232.1.1.1", "source": "192.0.2.7"}]},
            "only from 192.0.2.7",
        ),
    ],
)
def test_sources_that_are_no_networks_or_match_nothing_are_refused(keys, said):
    with pytest.raises(tiled.ConfigError, match=f"channel.'a'.sources: .*{said}"):
        from_dict({"channel": [{"name": "a", "ports": 1, **keys}]})
