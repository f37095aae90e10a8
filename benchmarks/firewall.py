"""What obeying the firewall costs: for each packet, and for each change of a large ruleset."""

import ctypes
import os
import random
import socket
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle

from scapy.layers.inet import IP, UDP
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import Ether

from benchmarks import loop
from benchmarks.harness import compare, two_cpus
from tests.firewall.tools import TOOLS, kube_proxy
from tests.firewall.twins import decisions
from tests.neighbour.network import chain, nft
from tests.support.daemon import PORT, running
from tests.support.rig import HOST, PEER, veth_rig
from tiled.cli.checks.firewall import read_host
from tiled.firewall.survey import Request
from tiled.firewall.watcher import UNREAD, read_once
from tiled.routing.host import packed

RULES, ADDRESSES = 20_000, 100_000
SENDERS = 100


def _verdicts_under(tool):
    """For a daemon with an open port and a closed one. Also returns its link's index."""
    start, opening = TOOLS[tool]
    with veth_rig("xdp") as rig, start(rig.host) as shell:
        rig.host.ip(*(f"route add default via {each}" for each in PEER.values()))
        shell(opening.format(port=PORT))
        with rig.host.entered():
            request = Request(read_host(), (rig.interface,), 0b11 << PORT)
            return read_once(request), request.host.named(rig.interface).index


def _per_packet(tool, rounds):
    verdicts, link = _verdicts_under(tool)
    table = ctypes.create_string_buffer(verdicts.inbound_table) if verdicts.inbound_table else None
    for family, own in HOST.items():
        assert (b"", 1 << PORT) in verdicts.steerable(link, packed(own), 1 << PORT)
        header, stem = (IP, "192.0.2.") if family == socket.AF_INET else (IPv6, "2001:db8::")
        ethernet = Ether(src="02:00:00:00:00:02", dst="02:00:00:00:00:01")
        frames = [
            bytes(ethernet / header(src=f"{stem}{2 + each}", dst=own) / UDP(dport=PORT) / bytes(64))
            for each in range(SENDERS)
        ]
        with loop.fed_tile(64) as bare:
            for chunk, frame in zip(bare.all_chunks(), cycle(frames)):
                ctypes.memmove(chunk, frame, len(frame))
            bare.queue.length, bare.tile.interface = len(frames[0]), link

            def side(used, bare=bare):
                def receive(batches):
                    bare.wiring.set_verdicts(True, used)
                    return loop.ours(bare)(batches)

                return receive

            samples = loop.contest(rounds, obeying=side(table), bare=side(None))
        added = [one - other for one, other in zip(*samples.values(), strict=True)]
        name = f"loop in memory, added for an open port under {tool}, {header.__name__}"
        notes = {"with no firewall": statistics.median(samples["bare"])}
        yield compare(name, "1 ns", added, [1] * rounds, unit=loop.UNIT, at_most=1, notes=notes)


def _addresses(chance, count):
    numbers = chance.sample(range(11 << 24, 100 << 24), count)
    return [socket.inet_ntoa(each.to_bytes(4)) for each in numbers]


def _load_blocklist(host, chance):
    """Every rule concerns the channel's port, and names an address of its own."""
    rules = (f"ip saddr {each} udp dport {PORT} counter drop" for each in _addresses(chance, RULES))
    nft(
        host,
        "table inet many { chain input { type filter hook input priority 1;\n"
        + "\n".join(rules)
        + "\n}; }\n",
    )


def _load_kube_proxy(host, chance):
    host.run("iptables-nft-restore", input=kube_proxy(RULES // 9), timeout=600)


def _per_change(title, load, rounds):
    """First with nothing kept. Then from a change of one element until the tiles act on it."""
    chance, afresh, took, slowest = random.Random(1), [], [], []
    with veth_rig("xdp") as rig, running(rig) as daemon, ThreadPoolExecutor(1) as pool:

        def until_known():
            while UNREAD.otherwise.effect in str(found := decisions(daemon)):
                pass
            assert found["test"][0]["path"] == "partial", found
            return time.monotonic()

        listed = ", ".join(_addresses(chance, ADDRESSES))
        nft(rig.host, f"table inet t {{ set s {{ type ipv4_addr; elements = {{ {listed} }}; }}; }}")
        nft(rig.host, chain("input", "ip saddr @s drop"))
        load(rig.host, chance)
        until_known()
        with rig.host.entered():
            request = Request(read_host(), (rig.interface,), 1 << PORT)
            for _ in range(rounds):
                began = time.monotonic()
                assert read_once(request).inbound_table
                afresh.append(time.monotonic() - began)
        for number in range(rounds):
            time.sleep(1)
            nft(rig.host, f"add element inet t s {{ 10.0.0.{number} }}")
            began, waits = time.monotonic(), []
            known = pool.submit(until_known)
            while not waits or not known.done():
                asked = time.monotonic()
                daemon.status()
                waits.append(time.monotonic() - asked)
                time.sleep(0.05)
            took.append(known.result() - began)
            slowest.append(max(waits))
    what = f"{ADDRESSES:,} addresses and {RULES:,} rules of {title}"
    yield compare(
        f"reading and judging {what}", "a second", afresh, [1] * rounds, unit="s", at_most=1
    )
    name = f"following a change among {what}"
    notes = {"slowest answer to status meanwhile, s": statistics.median(slowest)}
    yield compare(name, "a second", took, [1] * rounds, unit="s", at_most=1, notes=notes)


def run(quick):
    for title, load in ("a blocklist", _load_blocklist), ("kube-proxy", _load_kube_proxy):
        yield from _per_change(title, load, 3 if quick else 9)
    loop.driver()
    os.sched_setaffinity(0, {two_cpus()[0]})
    for tool in ["firewalld"] if quick else list(TOOLS)[:4]:
        yield from _per_packet(tool, 7 if quick else 21)
