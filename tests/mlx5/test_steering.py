"""Which frames the rules take, and to which tile."""

import errno
import socket
import struct
from collections import defaultdict

import pytest
from scapy.layers.inet import IP, UDP, fragment
from scapy.layers.inet6 import IPv6
from scapy.layers.l2 import GRE, Dot1AD, Dot1Q, Ether

from tests.mlx5 import inside
from tests.mlx5.bench import PATIENCE, PORT, V4, V6, open_bench
from tests.support.rig import HOST, PEER
from tiled.providers.mlx5.selftest.frames import packed

GROUP, GROUP_MAC = "239.1.1.1", "01:00:5e:01:01:01"
INNER = {V4: ("10.0.0.2", "10.0.0.1"), V6: ("fd00::2", "fd00::1")}


def taken(bench, ours, frames):
    """The names of the frames that reach the tile. The provider must also catch `PORT`."""
    end = bench.datagram(b"the end")
    bench.put_on_wire([*frames.values(), end])
    names, found = {bytes(frame): name for name, frame in frames.items()}, set()
    while (frame := ours.receive(1, PATIENCE)[0].data) != end:
        found.add(names[frame])
    return found


def tunnel_rule(bench, family, **fields):
    ends = {"tunnel_local": packed(HOST[V4]), "tunnel_remote": packed(PEER[V4])}
    return bench.rule(address=packed(INNER[family][1]), **ends, **fields)


def in_tunnel(bench, family, key=7, port=PORT, remote=PEER[V4], **options):
    source, destination = INNER[family]
    inner = (IP if family == V4 else IPv6)(src=source, dst=destination) / UDP(dport=port, chksum=0)
    gre = GRE() if key is None else GRE(key_present=1, key=key, **options)
    return bench.ether() / IP(src=remote, dst=HOST[V4]) / gre / inner


def test_rules_take_only_what_is_ours(bench):
    def udp(port, head=None, **ip):
        return (head or bench.ether()) / IP(**{"dst": HOST[V4], **ip}) / UDP(dport=port)

    group = {"address": packed(GROUP), "mac": bytes.fromhex(GROUP_MAC.replace(":", ""))}
    rules = [
        bench.rule(),
        bench.rule(9099, 9110),
        bench.rule(9200, 9200, V6),
        bench.rule(9300, 9300, vlan=5),
        bench.rule(9400, 9400, source=packed(PEER[V4]), **group),
        tunnel_rule(bench, V4, tunnel_key=7),
        tunnel_rule(bench, V4, first=9500, last=9500, tunnel_key=0),
        tunnel_rule(bench, V6),
    ]
    to_group = Ether(dst=GROUP_MAC, src="02:00:00:00:00:02")
    wanted = {
        **{f"port {port}": udp(port) for port in range(9099, 9111)},
        "IPv6": bench.datagram(port=9200, family=V6),
        "VLAN": udp(9300, bench.ether(5)),
        "group": udp(9400, to_group, dst=GROUP, src=PEER[V4]),
        "GRE": in_tunnel(bench, V4),
        "GRE with the key 0": in_tunnel(bench, V4, 0, port=9500),
        "IPv6 in GRE with no key": in_tunnel(bench, V6, None),
    }
    unwanted = {
        "port below": udp(9098),
        "port above": udp(9111),
        "to be forwarded": udp(9100, dst="198.51.100.1"),
        "another MAC": udp(9100, Ether(dst="02:00:00:00:00:09", src="02:00:00:00:00:02")),
        "IPv4 to the IPv6 port": udp(9200),
        "another IPv6 address": bench.ether() / IPv6(dst="2001:db8::9") / UDP(dport=9200),
        "another VLAN": udp(9300, bench.ether(6)),
        "no VLAN": udp(9300),
        "another sender to the group": udp(9400, to_group, dst=GROUP, src="192.0.2.9"),
        "a VLAN where the rule has none": udp(9100, bench.ether(5)),
        "a service VLAN where it has none": udp(9100, bench.ether() / Dot1AD(vlan=5)),
        "a second tag": udp(9300, bench.ether(5) / Dot1Q(vlan=7)),
        "a key where the rule has none": in_tunnel(bench, V6, 0),
        "no key where it has the key 0": in_tunnel(bench, V4, None, port=9500),
        "a sequence number": in_tunnel(bench, V4, seqnum_present=1),
        "another key": in_tunnel(bench, V4, 8),
        "another remote": in_tunnel(bench, V4, remote="192.0.2.9"),
        "another inner port": in_tunnel(bench, V4, port=PORT + 1),
    }
    with bench.ours(*rules) as ours:
        assert taken(bench, ours, wanted | unwanted) == set(wanted)


def test_rules_change_while_frames_flow_and_the_ports_that_stay_lose_none(bench):
    frames = bench.numbered(4000)
    with bench.ours(depth=4096) as ours:
        for step in range(20):  # each step has `PORT` in another range
            bench.put_on_wire(frames[200 * step : 200 * step + 200])
            ours.steer([bench.rule(PORT - 8 * (step % 3), PORT + (1 << step % 5) - 1)])
        assert [frame.data for frame in ours.receive(4000, PATIENCE)] == frames
        ours.steer([])
        assert bench.nic.counters()["rules"] == 0
        with bench.socket() as kernel:
            bench.put_on_wire([bench.datagram(b"handed back")])
            assert kernel.recv(99) == b"handed back"


@pytest.mark.parametrize("tunnelled", [False, True], ids=["plain", "in one GRE tunnel"])
def test_a_thousand_flows_spread_over_two_tiles_each_in_order(each_bench, tunnelled):
    bench = each_bench
    rules = [
        tunnel_rule(bench, f, tunnel_key=7) if tunnelled else bench.rule(family=f) for f in INNER
    ]
    with bench.ours(*rules, tiles=2, depth=4096) as ours:
        for family in INNER:
            model = in_tunnel(bench, family) if tunnelled else bench.datagram(b"", family=family)
            head, tail = bytes(model)[:-8], bytes(model)[-6:]
            bench.put_on_wire(
                head + struct.pack("!H", 2000 + flow) + tail + bytes([turn])
                for turn in range(3)
                for flow in range(1000)
            )
            flows = defaultdict(list)
            for frame in ours.receive(3000, PATIENCE):
                flows[frame.tile, frame.data[-9:-7]].append(frame.data[-1])
            assert list(flows.values()) == 1000 * [[0, 1, 2]]
            assert 400 < sum(tile for tile, _ in flows) < 600


def test_three_tiles_get_equal_shares(bench):
    with bench.ours(tiles=3) as ours:
        frame = bench.datagram()
        bench.put_on_wire(frame[:34] + port.to_bytes(2) + frame[36:] for port in range(900))
        tiles = [frame.tile for frame in ours.receive(900, PATIENCE)]
        assert all(250 < tiles.count(tile) < 350 for tile in range(3))


@pytest.mark.parametrize("each_bench", ["older"], indirect=True)
def test_multicast_that_this_host_sent_does_not_come_back_through_the_card(each_bench):
    bench = each_bench
    group = bench.rule(address=packed(GROUP), mac=bytes.fromhex(GROUP_MAC.replace(":", "")))
    with bench.ours(bench.rule(), group) as ours, bench.rig.host.socket() as local:
        local.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, packed(HOST[V4]))
        local.sendto(b"by the kernel", (GROUP, PORT))
        to_group = IP(src=HOST[V4], dst=GROUP) / UDP(dport=PORT)
        ours.send([bytes(Ether(dst=GROUP_MAC, src=bench.mac) / to_group)], timeout=PATIENCE)
        copies = 0
        while copies < 2:  # the card has turned them round by the time they are on the cable
            copies += bench.cable.recv(999).startswith(group.mac)
        from_afar = Ether(dst=GROUP_MAC, src="02:00:00:00:00:02") / to_group
        assert taken(bench, ours, {"from afar": from_afar}) == {"from afar"}


def test_no_fragment_is_taken(each_bench):
    bench = each_bench
    whole = IP(src=PEER[V4], dst=HOST[V4]) / UDP(dport=PORT) / (3000 * PORT.to_bytes(2))
    tunnel = in_tunnel(bench, V4) / bytes(3000)
    packets = [*fragment(whole, 1400), *fragment(tunnel[IP], 1400)]
    packets += [
        IP(src=PEER[V4], dst=HOST[V4]) / GRE(key_present=1, key=7) / each
        for each in fragment(tunnel[GRE].payload, 1400)
    ]
    pieces = {number: bench.ether() / piece for number, piece in enumerate(packets)}
    with bench.ours(bench.rule(), tunnel_rule(bench, V4, tunnel_key=7)) as ours:
        assert taken(bench, ours, pieces) == set()


def test_in_switchdev_mode_another_ports_frames_are_not_taken(bench):
    bench.nic.enter_switchdev(own=1, source=2)
    with bench.ours() as ours, bench.socket() as kernel:
        bench.put_on_wire([bench.datagram(b"from a virtual function")])
        assert kernel.recv(99) == b"from a virtual function"
        bench.nic.enter_switchdev(own=1, source=1)
        assert taken(bench, ours, {"ours": bench.datagram()}) == {"ours"}


def test_a_refused_rule_is_counted_and_tried_again(bench):
    rules = [bench.rule(), bench.rule(9100, 9100)]
    with bench.ours() as ours:
        bench.nic.refuse(command="create_matched_flow", error=errno.ENOSPC)
        ours.steer(rules)
        assert (ours.events(), bench.nic.counters()["rules"]) == ({"rule_refused": 1}, 1)
        bench.nic.refuse(command="create_matched_flow", error=0)
        ours.steer(rules)
        assert bench.nic.counters()["rules"] == 2
        ours.do(inside.give_up, "net_raw")
        ours.steer([bench.rule(9200, 9200)])
        assert (ours.events(), bench.nic.counters()["rules"]) == ({"rule_refused": 2}, 0)


def test_a_card_that_cannot_look_inside_gre_leaves_tunnels_to_the_kernel():
    with open_bench("bare") as bench, bench.ours(bench.rule(), tunnel_rule(bench, V4)) as ours:
        assert taken(bench, ours, {"GRE": in_tunnel(bench, V4)}) == set()
        assert ours.events() == {"rule_refused": 1}
