"""The XDP program, in the kernel, against a plain reading of the rules."""

import random
import socket
import threading
import tracemalloc
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace

import pytest
from scapy.layers.inet import IP, TCP, UDP, IPOption_NOP
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrFragment
from scapy.layers.l2 import GRE, Dot1Q, Ether

from tests.support.needs import need, need_root, size
from tests.support.rig import HOST, veth_rig
from tests.support.waiting import wait_until
from tests.xdp.opened import PORT, link_of, opened, tap, unicast_rules
from tiled.providers.base import Rule, Steering
from tiled.providers.xdp import btf, device, program
from tiled.providers.xdp import rules as rule_maps
from tiled.providers.xdp.device import KERNEL
from tiled.providers.xdp.drivers import DRIVERS
from tiled.providers.xdp.geometry import MULTI_BUFFER
from tiled.routing.host import packed

MAC, GROUP_MAC, OTHER_MAC = "02:00:00:00:00:01", "01:00:5e:01:01:01", "02:00:00:00:01:01"
SENDER_MAC = "02:00:00:00:00:99"
ADDRESSES = {
    4: ["192.0.2.1", "192.0.2.77", "232.1.1.1"],
    6: ["2001:db8::1", "2001:db8::77", "2001:db9::1", "ff3e::1"],
}
SOURCES = {4: ["192.0.2.2", "192.0.2.3"], 6: ["2001:db8::2", "2001:db8::3", "2001:db9::2"]}
TUNNELS = [
    (local, remote, key)
    for local, remote in (("192.0.2.1", "192.0.2.2"), ("192.0.2.1", "192.0.2.3"))
    for key in (-1, 0, 0xFFFFFFFE)
]
PORTS = [0, 8999, 9000, 9001, 9002, 0x2823, 65535]  # 0x2823 is 9000 with its bytes swapped
VLANS = [-1, 0, 100, 4094]
KERNEL_ONLY = ["first fragment", "later fragment", "tcp", "two tags", "extension", "cut short"]
KERNEL_ONLY_IN_TUNNELS = ["gre checksum", "outer fragment", "outer options"]


@dataclass(frozen=True)
class Datagram:
    version: int
    address: str
    source: str
    port: int
    mac: str
    vlan: int
    tunnel: tuple | None
    option_words: int = 0
    oddity: str = ""

    def frame(self, number):
        odd = self.oddity
        packet = Ether(src=SENDER_MAC[:9] + number.to_bytes(3).hex(":"), dst=self.mac)
        if odd == "two tags":
            packet /= Dot1Q(vlan=100) / Dot1Q(vlan=100)
        elif self.vlan >= 0:
            packet /= Dot1Q(vlan=self.vlan, prio=number % 8)
        if self.tunnel:
            local, remote, key = self.tunnel
            options = [IPOption_NOP()] * 4 if odd == "outer options" else []
            packet /= IP(src=remote, dst=local, flags=int(odd == "outer fragment"), options=options)
            keyed = {"key_present": 1, "key": key} if key >= 0 else {}
            packet /= GRE(chksum_present=int(odd == "gre checksum"), **keyed)
        fragment = {"first fragment": (1, 0), "later fragment": (0, 8)}.get(odd)
        if self.version == 4:
            more, offset = fragment or (2 * (number % 2), 0)  # 2 is "do not fragment"
            options = [IPOption_NOP()] * (4 * self.option_words)
            packet /= IP(
                src=self.source, dst=self.address, flags=more, frag=offset, options=options
            )
        else:
            packet /= IPv6(src=self.source, dst=self.address)
            if fragment:
                packet /= IPv6ExtHdrFragment(m=fragment[0], offset=fragment[1])
            if odd == "extension":
                packet /= IPv6ExtHdrDestOpt()
        frame = bytes(packet / (TCP if odd == "tcp" else UDP)(sport=9000, dport=self.port))
        return frame[:-1] if odd == "cut short" else frame

    def is_plain(self):
        ignored = ["", *([] if self.tunnel else KERNEL_ONLY_IN_TUNNELS)]
        return self.oddity in ignored or (self.oddity, self.version) == ("extension", 4)

    def rule(self, from_any):
        local, remote, key = self.tunnel or ("", "", -1)
        return Rule(
            packed(self.address),
            self.port,
            self.port + (self.port == 9000),
            bytes.fromhex(self.mac.replace(":", "")),
            self.vlan,
            b"" if from_any else packed(self.source),
            packed(local) if local else b"",
            packed(remote) if remote else b"",
            key,
        )

    def belongs_to(self, rule):
        mine = self.rule(from_any=not rule.source)
        same = ("address", "mac", "vlan", "source", "tunnel_local", "tunnel_remote", "tunnel_key")
        return rule.first_port <= self.port <= rule.last_port and all(
            getattr(mine, name) == getattr(rule, name) for name in same
        )


def any_datagram(chance, version):
    return Datagram(
        version,
        chance.choice(ADDRESSES[version]),
        chance.choice(SOURCES[version]),
        chance.choice(PORTS),
        chance.choice([MAC, GROUP_MAC, OTHER_MAC]),
        chance.choice(VLANS),
        chance.choice([None, chance.choice(TUNNELS)]),
        chance.choice([0, chance.randrange(11)]),
        chance.choice(KERNEL_ONLY + KERNEL_ONLY_IN_TUNNELS),
    )


def near(chance, datagram):
    """The same, or different in just one field."""
    field = chance.choice([*vars(datagram)][1:] + ["option_words"] * 3)
    other = any_datagram(chance, datagram.version)
    return replace(datagram, **{field: getattr(other, field)})


@pytest.mark.parametrize(
    ("mode", "in_pieces"), [("copy", False), ("copy", True), ("generic", False)]
)
def test_exactly_the_rules_are_redirected_and_the_kernel_gets_the_rest(
    mode, in_pieces, monkeypatch
):
    if in_pieces:  # every frame is then read as one whose first buffer is empty
        need(KERNEL >= MULTI_BUFFER, "Linux 6.6")
        monkeypatch.setattr(program, "SHORTEST_BUFFER", 1000)
    chance = random.Random(mode)
    with veth_rig("xdp") as rig, tap(rig.peer, "wire0") as wire, tap(rig.host, "eth0") as kernel:
        kernel.setblocking(False)
        with opened(rig.host, link_of(rig.host, "eth0"), xdp_mode=mode) as (card, [tile]):
            for _ in range(size(10, 200)):
                models = [replace(any_datagram(chance, v), oddity="") for v in (4, 6) * 6]
                rules = [model.rule(from_any=chance.random() < 0.6) for model in models]
                card.steer(Steering(tuple(rules)))
                datagrams = [near(chance, chance.choice(models)) for _ in range(100)]
                for number, datagram in enumerate(datagrams):
                    wire.send(datagram.frame(number))
                paths = sort_out(tile, kernel, len(datagrams))
                assert set(paths.values()) == {"tile", "kernel"}
                for number, datagram in enumerate(datagrams):
                    owned = datagram.is_plain() and any(map(datagram.belongs_to, rules))
                    assert paths[number] == ("tile" if owned else "kernel"), datagram


def sort_out(tile, kernel, count):
    paths = {}

    def note(frame, path):
        if frame[6:9] == bytes.fromhex(SENDER_MAC[:8].replace(":", "")):
            assert paths.setdefault(int.from_bytes(frame[9:12]), path) == path

    def all_came():
        for frame in tile.receive(256):
            note(frame, "tile")
        try:
            while True:
                note(kernel.recv(4096), "kernel")
        except BlockingIOError:
            return len(paths) == count

    wait_until(all_came, what=lambda: f"{count} frames, not {len(paths)}")
    return paths


def test_a_rule_that_stays_loses_nothing_while_others_change():
    with veth_rig("xdp") as rig, rig.peer.socket() as peer:
        link = link_of(rig.host, "eth0")
        with opened(rig.host, link) as (card, [tile]):
            card.steer(Steering(unicast_rules(link)))
            done, changes = threading.Event(), []

            def churn():
                while not done.is_set():
                    changes.append(1)
                    card.steer(Steering(unicast_rules(link, PORT - len(changes) % 50, PORT + 9)))

            churning = threading.Thread(target=churn)
            churning.start()
            try:
                while len(changes) < 200:
                    for _ in range(20):
                        peer.sendto(b"steady", (HOST[socket.AF_INET], PORT))
                    assert len(tile.collect(20)) == 20
            finally:
                done.set()
                churning.join()


def test_keys_that_share_a_shortcut_are_all_redirected_until_their_rules_go():
    group = Datagram(4, "232.1.1.1", "192.0.2.2", PORT, GROUP_MAC, -1, None)
    rivals = [replace(group, port=PORT + step * rule_maps.SHORTCUTS) for step in range(3)]
    with veth_rig("xdp") as rig, tap(rig.peer, "wire0") as wire, tap(rig.host, "eth0") as kernel:
        kernel.setblocking(False)
        with opened(rig.host, link_of(rig.host, "eth0")) as (card, [tile]):
            for owned in rivals[:1], rivals[:2], rivals[1:2], []:
                card.steer(Steering(tuple(each.rule(from_any=True) for each in owned)))
                for number, each in enumerate(rivals):
                    wire.send(each.frame(number))
                wanted = ["tile" if each in owned else "kernel" for each in rivals]
                assert sort_out(tile, kernel, 3) == dict(enumerate(wanted))


@contextmanager
def stripping_rig():
    """The peer's kernel takes a tag out of each frame that it bridges, as a card would.

    Yields the rig, a socket to send frames with, and one that gets what reaches the host's kernel.
    """
    with veth_rig("xdp") as rig:
        rig.host.run("ethtool", "-K", "eth0", "rxvlan", "on")
        rig.peer.ip(
            "link add switch up type bridge mcast_snooping 0",
            "link add port up master switch type veth peer name feed",
            "link set feed up",
            "link set wire0 master switch",
        )
        wait_until(lambda: rig.peer.run("bridge", "link").stdout.count("forwarding") == 2)
        with tap(rig.peer, "feed") as wire, tap(rig.host, "eth0") as kernel:
            kernel.setblocking(False)
            yield rig, wire, kernel


GROUP = Datagram(4, "232.1.1.1", "192.0.2.2", PORT, GROUP_MAC, -1, None)


def paths_by_vlan(wire, tile, kernel):
    """Of an untagged frame, one with only a priority, and one of another VLAN."""
    for number, vlan in enumerate((-1, 0, 100)):
        wire.send(replace(GROUP, vlan=vlan).frame(number))
    return [path for _, path in sorted(sort_out(tile, kernel, 3).items())]


def test_the_drivers_hint_keeps_another_vlans_frames_from_passing_as_untagged():
    need(KERNEL >= (6, 8), "Linux 6.8")
    with stripping_rig() as (rig, wire, kernel):
        with opened(rig.host, link_of(rig.host, "eth0")) as (card, [tile]):
            card.steer(Steering((GROUP.rule(from_any=True),)))
            assert paths_by_vlan(wire, tile, kernel) == ["tile", "tile", "kernel"]
            assert card.advice == []


@pytest.mark.parametrize("mode", ["generic", "copy"])
def test_with_no_hint_a_card_that_strips_tags_receives_by_the_kernel(mode, monkeypatch):
    monkeypatch.setattr(btf, "function_id", lambda name: 1)  # which the kernel refuses
    with stripping_rig() as (rig, wire, kernel):
        with opened(rig.host, link_of(rig.host, "eth0"), xdp_mode=mode) as (card, [tile]):
            card.steer(Steering((GROUP.rule(from_any=True),)))
            assert paths_by_vlan(wire, tile, kernel) == ["kernel"] * 3
            (advice,) = (each for each in card.advice if "strips VLAN tags" in each.text)

            rig.host.run("sh", "-c", advice.cure)
            rig.peer.run("ethtool", "-K", "wire0", "txvlan", "off")
            card.check()
            assert paths_by_vlan(wire, tile, kernel) == ["tile", "kernel", "kernel"]
            assert advice not in card.advice


def test_a_card_that_filters_vlans_stays_fast_until_it_is_promiscuous(monkeypatch):
    monkeypatch.setitem(DRIVERS, "veth", DRIVERS["veth"]._replace(filters_vlans=True))
    monkeypatch.setattr(device, "_is_on", lambda _, name, feature: feature == b"rx-vlan-filter")
    with stripping_rig() as (rig, wire, kernel):
        with opened(rig.host, link_of(rig.host, "eth0"), xdp_mode="generic") as (card, [tile]):
            card.steer(Steering((GROUP.rule(from_any=True),)))
            for setting, path in ("off", "tile"), ("on", "kernel"), ("off", "tile"):
                rig.host.ip(f"link set eth0 promisc {setting}")
                card.check()
                wire.send(GROUP.frame(0))
                assert sort_out(tile, kernel, 1) == {0: path}


def test_rules_beyond_the_maps_stay_with_the_kernel():
    capacity = rule_maps.Shape(4, long=True).capacity
    with veth_rig("xdp") as rig:
        link = link_of(rig.host, "eth0")
        too_many = Rule(packed("232.1.1.1"), 1, capacity + 3, link.mac, source=packed("192.0.2.2"))
        with opened(rig.host, link) as (card, [tile]), rig.peer.socket() as peer:
            card.steer(Steering((too_many, *unicast_rules(link))))
            assert "3 pairs of address and port on eth0 will not fit" in card.advice[0].text
            peer.sendto(b"served", (HOST[socket.AF_INET], PORT))
            assert tile.collect(1)[0].endswith(b"served")


def test_rules_far_beyond_the_maps_cost_no_memory_and_get_the_room_that_others_leave():
    capacity, ports = rule_maps.Shape(4, long=True).capacity, 4096
    groups = [(0xE8000000 + number).to_bytes(4) for number in range(100)]
    rules = [Rule(group, 1, ports, bytes(6), source=packed("192.0.2.2")) for group in groups]
    need_root()
    with ExitStack() as stack:
        maps = rule_maps.RuleMaps(stack)
        tracemalloc.start()
        stack.callback(tracemalloc.stop)
        assert maps.replace(rules) == len(rules) * ports - capacity
        assert tracemalloc.get_traced_memory()[1] < 1 << 20
        assert maps.replace(rules[-capacity // ports :]) == 0
        assert maps.replace([]) == 0
