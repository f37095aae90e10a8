"""Groups as feeds have them, and the keys that go with them."""

import signal
import socket
import time

import pytest

import tiled
from tests.client import c_client
from tests.client.talk import Talk, numbered
from tests.support.daemon import running
from tests.support.netns import Namespace
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import veth_rig
from tests.support.waiting import wait_until
from tiled import config

PLACES = [(f"239.10.0.{n}", port) for n in range(6) for port in (17000, 17001)]


def heard(rig, receive, source="192.0.2.2"):
    """Sends to each of PLACES, and returns the indexes of those that arrive."""
    with rig.peer.socket() as sender:
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(source))
        for index, place in enumerate(PLACES):
            sender.sendto(bytes([index]), place)
    found = []
    while more := receive():
        found += more
    return sorted(each[0] for each in found)


def payloads(channel):
    return lambda: channel.recv_batch(timeout=0.5).payloads()


@pytest.mark.parametrize("provider", PROVIDERS)
def test_groups_with_ports_and_ranges_are_counted_each(provider):
    groups = ["239.10.0.0+1:17000", "239.10.0.2/31:17001", {"group": "239.10.0.5", "port": 17000}]
    with (
        rig_for(provider) as rig,
        running(rig, [{"name": "test", "groups": groups}], metrics=True) as daemon,
        daemon.attach() as channel,
    ):
        began = time.time()
        assert heard(rig, payloads(channel)) == [0, 2, 5, 7, 10]
        assert daemon.settled_books().rx_packets == {rig.path: 5}
        rows = daemon.status()["channels"][0]["subscriptions"]
        assert sorted((row["group"], row["port"]) for row in rows) == [
            PLACES[n] for n in (0, 2, 5, 7, 10)
        ]
        assert all(
            row["packets"] == 1 and began - 1 < row["last_arrival"] < time.time() for row in rows
        )
        assert daemon.scrape()[1].count("\ntiled_group_packets_total{") == 5
        assert "239.10.0.5:17000" in daemon.command("status").stdout


@pytest.mark.parametrize("provider", PROVIDERS)
def test_joins_and_leaves_take_effect_and_outlast_a_restart(provider):
    with (
        rig_for(provider) as rig,
        running(rig) as daemon,
        daemon.bind(17000, groups=["239.10.0.0"], interface=rig.interface) as channel,
    ):
        channel.join("239.10.0.1+1", port=17001)
        channel.join("239.10.0.4", source="192.0.2.2")
        channel.join("239.10.0.5", source="192.0.2.99")
        assert heard(rig, payloads(channel)) == [0, 3, 5, 8]
        channel.leave("239.10.0.0"), channel.leave("239.10.0.2")
        for mistake in lambda: channel.join("10.0.0.1"), lambda: channel.leave("239.9.9.9"):
            with pytest.raises(tiled.ConfigError):
                mistake()
        assert heard(rig, payloads(channel)) == [3, 8] and channel.lost == 0
        daemon.stop(signal.SIGKILL)
        daemon.start()
        channel.join("239.10.0.3")
        assert heard(rig, payloads(channel)) == [3, 6, 8]
        with daemon.attach() as configured, pytest.raises(tiled.TiledError, match="bind"):
            configured.join("239.10.0.0")


def test_c_joins_and_leaves(tmp_path):
    library = c_client.load(tmp_path)
    with (
        rig_for("socket") as rig,
        running(rig) as daemon,
        c_client.Channel(library, daemon.run_dir, 17000, '{"interface": "eth0"}') as channel,
    ):
        channel.call("join", b"239.10.0.1+1:17001")
        channel.call("leave", b"239.10.0.2")
        daemon.stop(signal.SIGKILL)
        daemon.start()
        channel.call("join", b"239.10.0.3")
        assert heard(rig, lambda: channel.payloads(99, 500)) == [3, 6]
        with pytest.raises(OSError, match="multicast"):
            channel.call("join", b"10.0.0.1")


@pytest.mark.parametrize("provider", ["socket", "xdp"])
def test_one_channel_takes_from_several_interfaces_and_from_no_other(provider):
    with veth_rig(provider) as rig:
        for n in 1, 2:
            rig.host.ip(f"link add eth{n} up type veth peer name wire{n} netns {rig.peer.path}")
            rig.host.ip(f"address add 10.{n}.0.1/24 dev eth{n}")
            rig.peer.ip(f"link set wire{n} up", f"address add 10.{n}.0.2/24 dev wire{n}")
        interfaces = [{"name": f"eth{n}", "provider": provider} for n in range(3)]
        groups = ["239.10.0.0:17000", {"group": "239.10.0.1:17000", "interface": "eth1"}]
        keys = {"name": "test", "interface": ["eth0", "eth1"], "groups": groups}
        with running(rig, [keys], interfaces=interfaces) as daemon, daemon.attach() as channel:
            sources = "192.0.2.2", "10.1.0.2", "10.2.0.2"
            assert [heard(rig, payloads(channel), each) for each in sources] == [[0], [0, 2], []]
            assert daemon.settled_books().rx_packets == {rig.path: 3}


def test_the_series_for_groups_are_bounded():
    keys = {"name": "test", "groups": ["239.10.0.0+599:17000"]}
    with rig_for("socket") as rig, running(rig, [keys], metrics=True) as daemon:
        text = daemon.scrape()[1]
    assert text.count("\ntiled_group_packets_total{") == 512
    assert "tiled_groups_without_series 88" in text


def test_depth_as_memory():
    with Namespace() as host, running(host, depth="1 MiB", max_datagram=1800) as daemon:
        assert daemon.status()["channels"][0]["depth"] == 512
        with daemon.bind(depth="64 KiB", max_datagram=64):
            assert daemon.status()["channels"][1]["depth"] in (128, 256)


def test_a_longer_burst_makes_up_for_a_pause():
    with Namespace() as host, running(host) as daemon, Talk(daemon) as talk:
        with daemon.bind(send_rate=2, send_burst="10 s") as channel:
            channel.send_batch(numbered(60), talk.address)
            wait_until(lambda: daemon.books().sent >= 20, timeout=5)
            assert daemon.books().sent < 35
            daemon.stop(signal.SIGKILL)
            channel._port.close(flush=False)


@pytest.mark.parametrize(
    ("keys", "text"),
    [
        ({"groups": ["239.1.1.1"]}, "give each group its port"),
        ({"groups": ["239.1.1.1/30:7"]}, "host bits"),
        ({"groups": ["239.255.255.255+1:7"]}, "past the last"),
        ({"groups": ["224.0.0.0/4:7"]}, "limit"),
        ({"groups": ["239.1.1.1:70000"]}, "70000"),
        ({"ports": 7, "interface": []}, "names"),
        ({"ports": 7, "send_burst": "20"}, "20 ms"),
    ],
)
def test_mistakes(keys, text):
    with pytest.raises(tiled.ConfigError, match=text):
        config.from_dict({"channel": [{"name": "x", **keys}]})
