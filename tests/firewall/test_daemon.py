"""A daemon under a firewall: what gets through, how soon a change holds, and what it says."""

import asyncio
import ctypes
import ipaddress
import json
import os
import random
import re
import signal
import socket
import struct
import threading
from pathlib import Path
from socket import AF_INET, AF_INET6

import pytest
from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

import tiled
from tests.daemon.test_access import ALLOWED, TRUSTED, outcomes
from tests.exec.running import python, started, under, until_paths
from tests.firewall.twins import decisions
from tests.neighbour.network import chain, drain, expect, nft
from tests.neighbour.test_firewall import random_networks
from tests.routing.traffic import ask, echo_once, exchange_fast, mac_of, reach_fast_path, tapped
from tests.support.daemon import PORT, TILED, prepared, running
from tests.support.freezing import freeze
from tests.support.needs import need, need_tool
from tests.support.programs import program
from tests.support.providers import FAST, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until
from tiled.config import from_dict
from tiled.firewall import watcher
from tiled.firewall.survey import Request
from tiled.providers.xdp import bpf
from tiled.providers.xdp.device import KERNEL

OWN, TO = HOST[AF_INET], (HOST[AF_INET], PORT)
STATEFUL = chain("input", "policy drop; iif lo accept; ct state established,related accept")
UNIT = Path(__file__).parents[2] / "systemd/tiled.service"


def path_in(daemon):
    """As the daemon has it now. Unlike `decisions`, this does not make it look."""
    rows = daemon.status()["channels"][0]["firewall"]
    mine = (each for each in rows if each["direction"] == "in" and each["interface"] != "lo")
    return next((each["path"] for each in mine if OWN in each["addresses"]), "fast")


def await_path(daemon, path):
    wait_until(lambda: path_in(daemon) == path, what=lambda: decisions(daemon))
    daemon.settled_books()  # and so the worker has been told


def assert_denied(daemon, client, channel):
    before = daemon.books().rx_dropped["firewall_denied"]
    for _ in range(20):
        client.sendto(b"unwelcome", TO)
    wait_until(lambda: daemon.books().rx_dropped["firewall_denied"] == before + 20)
    assert b"unwelcome" not in drain(channel, 0)


@pytest.mark.parametrize("provider", FAST)
def test_no_rule_is_bypassed_while_a_daemon_or_a_worker_starts(provider):
    with rig_for(provider) as rig, prepared(rig) as daemon, rig.peer.socket() as client:
        nft(rig.host, chain("input", f"udp dport {PORT} drop"))
        done = threading.Event()

        def knock():
            for _ in range(100_000):
                client.sendto(b"knock", TO)
                if done.wait(0.002):
                    return

        def denies_more():
            before = daemon.books().rx_dropped["firewall_denied"]
            wait_until(lambda: daemon.books().rx_dropped["firewall_denied"] > before)

        (knocker := threading.Thread(target=knock)).start()
        try:
            daemon.start()
            denies_more()
            os.kill(first := daemon.worker_pid(), 9)
            wait_until(lambda: daemon.worker_pid() not in (first, None))
            denies_more()
        finally:
            done.set()
            knocker.join()
        assert daemon.settled_books().published == 0


def test_changes_are_followed_though_nobody_asks():
    elements = "table inet t { set s { type ipv4_addr; flags timeout; }; }\n"
    with rig_for("xdp") as rig, running(rig) as daemon, daemon.attach() as channel:
        with rig.peer.socket() as client:
            nft(rig.host, elements + chain("input", "ip saddr @s drop"))
            exchange_fast(daemon, client, TO, channel, 5)
            nft(rig.host, f"add element inet t s {{ {PEER[AF_INET]} }}")
            await_path(daemon, "partial")
            assert_denied(daemon, client, channel)
            nft(
                rig.host,
                f"flush set inet t s; add element inet t s {{ {PEER[AF_INET]} timeout 1s }}",
            )
            await_path(daemon, "fast")  # which the kernel does not announce
            exchange_fast(daemon, client, TO, channel, 5)

            for change, path in ("-A", "closed"), ("-D", "fast"):
                rig.host.run(
                    need_tool("iptables-legacy"), change, "INPUT", "-p", "udp", "-j", "DROP"
                )
                await_path(daemon, path)
            rig.host.run("tc", "qdisc", "add", "dev", "eth0", "clsact")
            dropper = "bpf", "da", "bytecode", "1,6 0 0 2"  # return TC_ACT_SHOT
            rig.host.run(
                "tc", "filter", "add", "dev", "eth0", "ingress", "protocol", "ip", *dropper
            )
            await_path(daemon, "kernel")
            client.sendto(b"unwelcome", TO)
            assert drain(channel) == []
            rig.host.run("tc", "qdisc", "del", "dev", "eth0", "clsact")
            await_path(daemon, "fast")


def test_verdicts_are_withdrawn_while_a_change_takes_long_to_judge(host, monkeypatch):
    may_go_on, judge = threading.Event(), watcher.Watcher._judge

    async def follow():
        changed = asyncio.Event()
        with host.entered():
            following = watcher.Watcher(changed.set)
        following.set_request(Request(ports=1 << PORT))
        await following.look_now()
        assert following.verdicts.is_open
        monkeypatch.setattr(
            watcher.Watcher, "_judge", lambda *args: may_go_on.wait(20) and judge(*args)
        )
        changed.clear()
        nft(host, chain("input", "drop"))
        await asyncio.wait_for(changed.wait(), 20)
        assert following.verdicts is watcher.UNREAD
        may_go_on.set()
        await following.look_now()
        assert following.verdicts.at(1, b"\x7f\0\0\1", PORT).verdict.denied

        monkeypatch.setattr(watcher.Watcher, "_judge", lambda *_: 1 / 0)
        nft(host, "flush ruleset")
        await following.look_now()
        assert "ZeroDivisionError" in following.verdicts.otherwise.effect
        monkeypatch.undo()
        await following.look_now()
        assert following.verdicts.is_open
        await following.close()

    assert watcher.POLL_SECONDS + watcher.STALE_SECONDS < 1
    asyncio.run(follow())


def test_a_bpf_program_on_a_tcx_hook_is_seen():
    need(KERNEL >= (6, 6), "Linux 6.6")
    sched_cls, tcx_ingress = 3, 46
    code = ctypes.create_string_buffer(struct.pack("=B3xiB7x", 0xB7, 0, 0x95))  # return 0
    at = ctypes.addressof(code)
    with rig_for("xdp") as rig, running(rig) as daemon:
        with rig.host.entered():
            loaded = bpf._bpf(bpf.PROG_LOAD, "2I2Q", sched_cls, 2, at, at + 16)
            index = socket.if_nametoindex("eth0")
            link = bpf._bpf(bpf.LINK_CREATE, "4I", loaded, index, tcx_ingress, 0)
            os.close(loaded)
        await_path(daemon, "kernel")
        os.close(link)
        await_path(daemon, "fast")


@pytest.mark.parametrize("mode", [1, 2])
def test_rp_filter_keeps_out_what_it_keeps_from_a_socket(mode):
    chance = random.Random(mode)
    ways = ["via 192.0.2.2", "dev other", "nexthop via 192.0.2.2 nexthop via 198.18.0.2"]

    def some_address():
        return f"10.{chance.randrange(4)}.{chance.randrange(4) << 6}.{chance.randrange(2)}"

    def some_network():
        return f"10.{chance.randrange(4)}.{chance.randrange(4) << 6}.0/{chance.choice([18, 24])}"

    with rig_for("xdp") as rig, running(rig) as daemon, daemon.attach() as channel:
        rig.host.ip(
            "link add other up type veth",
            "link set veth0 up",
            "address add 198.18.0.1/24 dev other",
        )
        rig.host.sysctl("net/ipv4/conf/eth0/rp_filter", mode)
        ethernet = Ether(src=mac_of(rig.peer, rig.wire), dst=mac_of(rig.host, rig.interface))
        with rig.host.socket() as plain, tapped(rig.peer, rig.wire) as wire:
            plain.bind(("", 9001))
            for number in range(12):
                table, wide = chance.choice(["main", "7"]), f"10.{chance.randrange(4)}.0.0/16"
                suppression = chance.choice(["", "suppress_prefixlength 16"])
                kind = chance.choice(["blackhole", "throw", "unreachable"])
                selector = chance.choice(
                    [
                        f"to {wide}",
                        f"from {OWN} to {wide}",
                        "fwmark 1",
                        f"not to {wide}",
                        "iif other",
                    ]
                )
                rig.host.ip(
                    f"route replace {wide} table {table} {chance.choice(ways)}",
                    f"route replace {some_network()} table {table} {chance.choice(ways)}",
                    f"route replace {kind} {some_network()} table {table}",
                    f"rule add priority {100 - number} {selector} lookup 7 {suppression}",
                )
                decisions(daemon)
                sources, before = (
                    sorted({some_address() for _ in range(40)}),
                    daemon.books().received,
                )
                for source in sources:
                    for port in 9001, PORT:
                        wire.send(
                            bytes(ethernet / IP(src=source, dst=OWN) / UDP(dport=port) / source)
                        )
                total = before + len(sources)
                wait_until(lambda total=total: daemon.settled_books().received == total)
                assert drain(channel, 0) == drain(plain, 0)
        books = daemon.settled_books()
        assert (
            books.rx_packets.keys() == {"fast"}
            and books.published
            and books.rx_dropped["firewall_denied"]
        )


@pytest.mark.parametrize("provider", FAST)
def test_replies_to_a_redirected_datagram_come_from_where_it_was_sent(provider):
    service = "203.0.113.9", 53
    rule = f"ip daddr {service[0]} udp dport 53 dnat ip to {PEER[AF_INET]}:7000"
    with rig_for(provider) as rig, prepared(rig) as daemon, rig.peer.socket() as server:
        rig.host.ip(f"route add default via {PEER[AF_INET]}")
        nft(rig.host, chain("output", rule, "nat"))
        server.bind(("", 7000))
        with daemon.start().attach(reconnect=None) as channel, rig.peer.socket() as client:
            reach_fast_path(daemon, client, TO, channel)
            channel.sendto(b"question", service)
            server.sendto(b"answer", asker := server.recvfrom(100)[1])
            payload, source = channel.recvfrom(timeout=20)
            assert (payload, source[0], source[1]) == (b"answer", *service)
            assert "sent from this port" in daemon.command("firewall").stdout

            daemon.stop()
            ask(daemon.start(), PEER[AF_INET])
            server.sendto(b"later", asker)
            assert channel.recvfrom(timeout=20)[1][0] == service[0]


def test_a_program_under_exec_gets_no_more_and_no_less_than_without():
    server = """
        s = socket(AF_INET, SOCK_DGRAM); s.bind(("", 11211)); print("bound")
        print(s.recv(99).decode())
    """
    client = f"""
        s = socket(AF_INET, SOCK_DGRAM); s.settimeout(20)
        for size in 100, 3000, 100, 3000:
            s.sendto(b"%d" % size, ("{PEER[AF_INET]}", 7000))
            print(len(s.recv(9999)))
    """
    with rig_for("xdp") as rig, running(rig) as daemon, rig.peer.socket() as peer:
        nft(rig.host, STATEFUL)
        peer.bind(("", 7000))
        decisions(daemon)
        with started(daemon, *python(server)) as serving, rig.host.socket() as local:
            assert serving.stdout.readline() == "bound\n"
            until_paths(daemon, 11211, "kernel")
            for _ in range(5):
                peer.sendto(b"from the network", (OWN, 11211))
            daemon.settled_books()
            local.sendto(b"from this host", (OWN, 11211))
            assert serving.stdout.readline() == "from this host\n"

        def serve():
            for _ in range(4):
                size, asker = peer.recvfrom(99)
                peer.sendto(bytes(int(size)), asker)

        (answering := threading.Thread(target=serve)).start()
        assert under(daemon, *python(client)).stdout.split() == ["100", "3000"] * 2
        answering.join()


def test_a_bound_channel_is_judged_before_it_is_handed_over():
    with rig_for("xdp") as rig, running(rig) as daemon, rig.peer.socket() as client:
        nft(rig.host, STATEFUL + "add rule inet t input udp dport 9100 accept")
        decisions(daemon)
        with daemon.bind(9100) as opened, daemon.bind(9101) as shut:
            client.sendto(b"shut", (OWN, 9101))
            echo_once(client, (OWN, 9100), opened)
            assert daemon.settled_books().rx_packets == {"fast": 1} and drain(shut) == []


def test_the_local_path_obeys_on_a_daemon_with_no_interface(host):
    with running(host) as daemon, daemon.attach() as channel, daemon.bind() as neighbour:
        for rules, arrives, path in (("udp dport 1 drop", 1, "local"), ("drop", 0, "kernel")):
            nft(host, chain("input", rules))
            decisions(daemon)
            before = daemon.books()
            neighbour.sendto(b"hello", ("127.0.0.1", PORT))
            neighbour.flush(20)
            assert len(expect(channel, arrives)) == arrives
            assert daemon.settled_books().tx_packets - before.tx_packets == {path: 1}


def test_every_report_names_the_path_the_rule_and_the_cure():
    cure = f"nft insert rule inet t input udp dport {PORT} accept"
    with rig_for("xdp") as rig, running(rig, metrics=True) as daemon:

        def doctor():
            said = daemon.command("doctor", "-c", daemon.file, "--json", check=False).stdout
            return [each for each in json.loads(said) if each["check"] == "firewall"]

        nft(rig.host, chain("input", f"iif eth0 udp dport {PORT} limit rate 5/second accept"))
        shown = daemon.command("firewall", "test").stdout
        assert re.search(r"in +eth0 +kernel +port 9000 of 192.0.2.1", shown)
        assert 'rule: iif "eth0" udp dport 9000 limit rate 5/second' in shown
        for text in shown, daemon.command("status").stdout, daemon.log, str(doctor()):
            assert "rule 1 (handle 2) of nft chain inet t input" in text and cure in text
        (first, *_) = json.loads(daemon.command("firewall", "--json").stdout)["channels"][0][
            "decisions"
        ]
        assert (first["path"], first["rule"]["handle"], first["cure"]) == ("kernel", 2, cure)
        metric = 'tiled_channel_firewall_path{{channel="test",direction="in",path="{}"}} 1'
        assert metric.format("kernel") in daemon.scrape()[1]

        rig.host.run("sh", "-ec", cure)
        assert {each["path"] for each in decisions(daemon)["test"]} == {"fast"}
        assert metric.format("fast") in daemon.scrape()[1] and "fast path again" in daemon.log
        assert [each["level"] for each in doctor()] == ["ok"]
        refused = daemon.command("firewall", "other", check=False)
        assert refused.returncode and "no channel 'other'" in refused.stderr


def started_with(daemon, *capabilities):
    """Only these capabilities, and so no right to read root's files unless they give it."""
    kept = ",".join(["-all", *(f"+{each}" for each in capabilities)])
    prefix = [
        need_tool("setpriv"),
        *(f"--{each}={kept}" for each in ("bounding-set", "inh-caps", "ambient-caps")),
    ]
    command = *prefix, *TILED, "run", "-c", daemon.file
    with open(daemon.log_file, "a") as log:
        daemon.process = daemon.host.popen(*command, env=daemon.environment, stderr=log)
    wait_until(lambda: "ready:" in daemon.log or daemon.process.poll(), 240)
    return daemon


@pytest.mark.parametrize("has_the_units_capabilities", [True, False])
def test_legacy_rules_are_seen_by_a_daemon_that_may_not_open_their_list(has_the_units_capabilities):
    (line,) = re.findall(r"^AmbientCapabilities=(.*)", UNIT.read_text(), re.MULTILINE)
    capabilities = {each.removeprefix("CAP_").lower() for each in line.split()}
    capabilities -= set() if has_the_units_capabilities else {"dac_read_search"}
    with rig_for("xdp") as rig, prepared(rig) as daemon, rig.peer.socket() as client:
        with rig.host.entered():  # to this root, they are what root's are to another user
            for name in "ip_tables_names", "ip6_tables_names":
                os.chown(f"/proc/thread-self/net/{name}", 54321, 54321)
        with started_with(daemon, *capabilities, "ipc_lock").attach() as channel:
            rig.host.run(need_tool("iptables-legacy"), "-A", "INPUT", "-p", "udp", "-j", "DROP")
            await_path(daemon, "closed")
            assert_denied(daemon, client, channel)
        if has_the_units_capabilities:
            assert rig.host.run("cat", "/proc/net/ip_tables_names").stdout.split() == ["filter"]
            status = Path(f"/proc/{daemon.process.pid}/status").read_text()
            assert not int(re.search(r"CapPrm:\t(\w+)", status)[1], 16) & 1 << 2


def test_without_cap_net_admin_mlx5_takes_nothing_that_ipsec_might_refuse():
    with rig_for("mlx5") as rig, prepared(rig) as daemon, rig.peer.socket() as client:
        with started_with(daemon, "net_raw", "ipc_lock").attach() as channel:
            echo_once(client, TO, channel)
            rig.host.ip(f"xfrm policy add dst {OWN} dir in action block")
            client.sendto(b"in clear", TO)
            assert drain(channel) == [] and daemon.settled_books().rx_packets == {"kernel": 1}
        assert (
            "lacks CAP_NET_ADMIN" in daemon.log
            and "lacks CAP_NET_ADMIN" in daemon.command("firewall").stdout
        )


def test_auto_is_the_default_and_a_wrong_word_is_refused():
    config = from_dict(
        {"channel": [{"name": "a", "ports": 1}, {"name": "b", "ports": 2, "fast_path": True}]}
    )
    assert [each.fast_path for each in config.channel] == ["auto", True]
    with pytest.raises(tiled.ConfigError, match='is not "auto", true or false'):
        from_dict({"channel": [{"name": "a", "ports": 1, "fast_path": "always"}]})


def test_only_a_trusted_user_may_bypass_and_only_while_trusted(host):
    people = {"trusted": [TRUSTED], "bind_allow": [ALLOWED, TRUSTED]}
    binds = [f"tiled.bind(fast_path={each!r})" for each in ("auto", False, True)]
    with running(host, daemon=people) as daemon:
        assert outcomes(daemon, *binds, uid=ALLOWED) == ["ok", "ok", "AccessDenied"]
        assert outcomes(daemon, *binds, uid=TRUSTED) == ["ok"] * 3
        source = "kept = tiled.bind(9100, fast_path=True); print('bound'); input()"
        with program(daemon, source, uid=TRUSTED) as user:
            assert user.line() == "bound" and "port-9100" in decisions(daemon)
            daemon.config["daemon"]["trusted"] = []
            daemon.write_config()
            daemon.command("reload")
            assert "port-9100" not in decisions(daemon)


@pytest.mark.parametrize("shards", [1, 2])  # a channel with shards takes no runs
@pytest.mark.parametrize("version", [4, 6])
def test_in_a_burst_from_many_sources_just_those_of_a_set_are_dropped(version, shards):
    chance = random.Random(version)
    networks = list(ipaddress.collapse_addresses(random_networks(chance, version, 300)))
    edges = [
        edge + step
        for each in chance.sample(networks, 60)
        for edge in (each[0], each[-1])
        for step in (-2, -1, 0, 1, 2)
    ]
    allowed = [str(edge) for edge in edges if not any(edge in each for each in networks)]
    header, family, name = (IP, AF_INET, "ip") if version == 4 else (IPv6, AF_INET6, "ip6")
    with rig_for("xdp") as rig, running(rig, shards=shards, shard_by="port") as daemon:
        nft(rig.host, chain("input", f"{name} saddr {{ {', '.join(map(str, networks))} }} drop"))
        decisions(daemon)
        ethernet = Ether(src=mac_of(rig.peer, rig.wire), dst=mac_of(rig.host, rig.interface))
        frames = [
            bytes(ethernet / header(src=str(each), dst=HOST[family]) / UDP(dport=PORT) / str(each))
            for each in edges
        ]
        with daemon.attach(shard=0) as channel, tapped(rig.peer, rig.wire) as wire:
            freeze(worker := daemon.worker_pid())  # so that batches are full
            for frame in frames:
                wire.send(frame)
            os.kill(worker, signal.SIGCONT)
            wait_until(lambda: daemon.settled_books().received == len(frames))
            assert [each.decode() for each in drain(channel, 0)] == allowed
        assert daemon.books().rx_dropped == {"firewall_denied": len(edges) - len(allowed)}
    assert 100 < len(allowed) < 500
