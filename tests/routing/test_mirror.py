"""The mirror follows the kernel: what it announces, what it does not, and too much at once."""

import ctypes
import itertools
import os
import socket
import threading
from collections import Counter

import pytest
from scapy.layers.inet import ICMP, IP, UDP
from scapy.layers.inet6 import ICMPv6ND_RA, ICMPv6NDOptMTU, ICMPv6PacketTooBig, IPv6
from scapy.layers.l2 import Ether

from tests.routing.mirrored import mirrored, show, words
from tests.support.needs import size
from tests.support.waiting import wait_until
from tiled.errors import BadAddress
from tiled.host import netlink
from tiled.routing import follower, unannounced
from tiled.routing.follower import Follower
from tiled.routing.host import number, packed

FAR = {4: "198.51.100.7", 6: "2001:db8:f::7"}
NEAR = {4: "192.0.2.", 6: "2001:db8::"}
either_family = pytest.mark.parametrize("version", [4, 6])


def many_routes(verb, count):
    return [
        f"route {verb} 10.{number >> 16}.{number >> 8 & 255}.{number & 255}/32 via 192.0.2.11"
        for number in range(count)
    ]


def inject(rig, packet):
    with rig.peer.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
        mac = show(rig.host, "link", "show", "eth0")[0]["address"]
        wire.sendto(bytes(Ether(src="02:00:00:00:00:10", dst=mac) / packet), ("wire0", 0))


@either_family
def test_a_new_gateway_and_a_new_mac_are_used_with_no_rebuild(view, version):
    far, gateway = FAR[version], f"{NEAR[version]}11"
    before = view.generation()
    view.host.ip(f"route replace default via {gateway}")
    view.wait_for(far, path="fast", gateway=gateway, mac="02:00:00:00:00:11")
    assert view.generation() != before
    view.host.ip(f"neigh replace {gateway} lladdr 02:00:00:00:00:99 dev eth0")
    view.wait_for(far, path="fast", mac="02:00:00:00:00:99")
    view.host.ip(f"neigh del {gateway} dev eth0")
    view.wait_for(far, path="kernel", reason="no_neighbour")
    assert view.rebuilds() == {}


@pytest.mark.parametrize(
    ("cause", "removal"),
    [
        ("link", "link set side down"),
        ("address", "address flush side"),
        ("nexthop", "nexthop flush"),
    ],
)
def test_routes_that_the_kernel_removes_silently_go(view, cause, removal):
    view.change(
        "link add side up type veth",
        "link set veth0 up",
        "address add 10.9.0.1/24 dev side",
    )
    wait_until(lambda: view.mirror.link("side").running)
    view.change(
        "nexthop add id 1 via 10.9.0.2 dev side",
        f"route add {FAR[4]} " + ("nhid 1" if cause == "nexthop" else "via 10.9.0.2"),
    )
    assert view.ask(FAR[4]).interface == "side"
    view.host.ip(removal)
    view.wait_for(FAR[4], path="fast", interface="eth0")
    assert cause in view.rebuilds()


def test_a_link_that_no_route_uses_causes_no_rebuild(view):
    view.change("link add idle type veth", "link set idle mtu 1400")
    assert view.mirror.link("idle").mtu == 1400
    view.change("link del idle")
    assert view.mirror.link("idle") is None
    assert view.rebuilds() == {}
    wait_until(lambda: view.host_changes)


def test_an_overflow_rebuilds_the_tables(rig, monkeypatch):
    monkeypatch.setattr(netlink, "EVENT_BUFFER_BYTES", 4096)
    held, turn = threading.Lock(), Follower.turn

    def turn_unless_held(follower):
        with held:
            return turn(follower)

    monkeypatch.setattr(Follower, "turn", turn_unless_held)
    with mirrored(rig.host) as view:
        count = view.mirror.statistics()["entries"]["ipv4_routes"]
        with held:
            rig.host.ip(*many_routes("replace", 5000), *many_routes("del", 2000))
        view.catch_up()
        assert "overflow" in view.rebuilds()
        assert view.mirror.statistics()["entries"]["ipv4_routes"] == count + 3000
        assert view.ask("10.0.0.1").gateway == "192.0.2.10"
        assert view.ask("10.0.19.0").gateway == "192.0.2.11"


def test_routes_that_change_during_a_dump_end_up_right(rig, tmp_path):
    count = size(20_000, 200_000)
    rig.host.ip(*many_routes("add", count))
    (tmp_path / "removals").write_text("\n".join(many_routes("del", count)[::2]))
    with (
        rig.host.popen("ip", "-batch", tmp_path / "removals") as remover,
        mirrored(rig.host) as view,
    ):
        while remover.poll() is None:  # each forces another dump
            rig.host.ip("address add 192.0.2.77/24 dev eth0", "address del 192.0.2.77/24 dev eth0")
        view.catch_up()
        routes = rig.host.run("ip", "-4", "route", "show", "table", "all").stdout.splitlines()
        assert view.mirror.statistics()["entries"]["ipv4_routes"] == len(routes)
        gateways = [view.ask(f"10.0.{n >> 8}.{n & 255}").gateway for n in range(5000)]
        assert gateways == ["192.0.2.10", "192.0.2.11"] * 2500


def test_full_tables_send_by_the_kernel_until_there_is_room(rig):
    with mirrored(rig.host, route_bytes=64 << 10) as view:
        rig.host.ip(*many_routes("add", 5000))
        view.wait_for(FAR[4], path="kernel", reason="mirror_full")
        view.wait_for(FAR[6], path="fast")
        assert view.mirror.statistics()["behind"]
        rig.host.ip(*many_routes("del", 4900))
        view.wait_for(FAR[4], path="fast")
        assert view.rebuilds()["full"]


def test_a_slow_mirror_is_distrusted_only_if_events_wait_for_it(view, monkeypatch):
    doubts, numbers = [], itertools.count()
    monkeypatch.setattr(follower, "MAX_LAG", 0)
    monkeypatch.setattr(Follower, "_distrust", lambda _: doubts.append(1))

    def doubts_after(count):
        macs = [f"02:00:00:01:{n >> 8:02x}:{n & 255:02x}" for n in itertools.islice(numbers, count)]
        doubts.clear()
        view.host.ip(*(f"neigh replace 192.0.2.10 lladdr {mac} dev eth0" for mac in macs))
        view.catch_up()
        assert view.ask(FAR[4]).mac == macs[-1]
        return len(doubts)

    wait_until(lambda: not doubts_after(1), timeout=10)  # the kernel may have news of its own
    wait_until(lambda: doubts_after(100) > 10)


def test_removed_routes_give_their_room_back(rig):
    with mirrored(rig.host, route_bytes=64 << 10) as view:
        for block in range(20):
            prefixes = [f"10.{block}.{n}.{n}/32 mtu {600 + 250 * block + n}" for n in range(250)]
            for verb in ("add", "del"):
                view.change(*(f"route {verb} {prefix} via 192.0.2.11" for prefix in prefixes))
        assert view.ask(FAR[4]).path == "fast"
        assert view.rebuilds() == {}


@either_family
def test_a_tile_never_sees_half_a_change(view, version, tmp_path):
    ways = {(f"{NEAR[version]}{host}", f"02:00:00:00:00:{host}", 1300 + host) for host in (10, 11)}
    lines = [f"route replace default via {gateway} mtu {mtu}" for gateway, _, mtu in ways]
    view.change(lines[0])
    (tmp_path / "flips").write_text("\n".join(lines * size(15_000, 200_000)))
    seen = Counter()
    with view.host.popen("ip", "-batch", tmp_path / "flips") as flipper:
        while flipper.poll() is None:
            seen.update(view.distinct_answers(FAR[version], 5000))
    answers = {(a.gateway, a.mac, a.mtu) for a in seen if a.reason != "mirror_behind"}
    assert answers <= ways and seen


def test_multipath_keeps_a_flow_on_one_hop_and_follows_the_weights(view):
    for version, far in FAR.items():
        hops = f"nexthop via {NEAR[version]}10 weight 1 nexthop via {NEAR[version]}11 weight 3"
        view.change(f"route add {far} {hops}")
        picks = [view.ask(far, flow_hash=flow).gateway for flow in range(0, 8000, 2)]
        assert picks == [view.ask(far, flow_hash=flow).gateway for flow in range(0, 8000, 2)]
        assert picks.count(f"{NEAR[version]}11") / len(picks) == pytest.approx(0.75, abs=0.03)


@either_family
def test_a_hop_that_the_kernel_might_never_use_is_resolved(view, version):
    far = FAR[version]
    view.change(f"route add {far} nexthop via {NEAR[version]}2 nexthop via {NEAR[version]}10")
    wait_until(lambda: {view.ask(far, flow_hash=flow).path for flow in range(32)} == {"fast"})


@either_family
def test_a_neighbour_that_only_tiles_use_is_probed_and_its_new_mac_learned(rig, view, version):
    peer = f"{NEAR[version]}2"
    rig.host.sysctl(f"net/ipv{version}/neigh/eth0/delay_first_probe_time", 1)
    rig.host.sysctl(f"net/ipv{version}/neigh/eth0/retrans_time_ms", 50)
    view.change(f"neigh add {peer} lladdr 02:00:00:00:00:77 dev eth0 nud stale")
    assert view.ask(peer).mac == "02:00:00:00:00:77"
    view.wait_for(peer, reason="no_neighbour")  # nobody answered the probes

    with rig.host.socket(socket.AF_INET if version == 4 else socket.AF_INET6) as kernel_path:
        kernel_path.sendto(b"", (peer, 9))
    view.wait_for(peer, path="fast", mac=show(rig.peer, "link", "show", "wire0")[0]["address"])


@either_family
def test_a_path_mtu_is_learned_and_forgotten(rig, view, version):
    far, own = FAR[version], f"{NEAR[version]}1"
    assert view.ask(far).mtu == 1500
    with rig.host.socket(socket.AF_INET if version == 4 else socket.AF_INET6) as owner:
        owner.bind(("", 9000))
        udp = UDP(sport=9000, dport=1) / bytes(32)
        if version == 4:
            error = ICMP(type=3, code=4, nexthopmtu=1300) / IP(src=own, dst=far, flags="DF")
            inject(rig, IP(src="192.0.2.10", dst=own) / error / udp)
        else:
            error = ICMPv6PacketTooBig(mtu=1300) / IPv6(src=own, dst=far)
            inject(rig, IPv6(src="2001:db8::10", dst=own) / error / udp)
        view.wait_for(far, path="fast", mtu=1300)
    assert view.ask(far + "0").mtu == 1500
    rig.host.run("ip", f"-{version}", "route", "flush", "cache")
    view.wait_for(far, path="fast", mtu=1500)


def test_a_redirected_destination_is_left_to_the_kernel(rig, view):
    for name in ("all", "eth0"):
        rig.host.sysctl(f"net/ipv4/conf/{name}/accept_redirects", 1)
    assert view.ask(FAR[4]).path == "fast"
    with rig.host.socket() as owner:
        owner.bind(("", 9000))
        quoted = IP(src="192.0.2.1", dst=FAR[4]) / UDP(sport=9000, dport=1)
        redirect = ICMP(type=5, code=1, gw="192.0.2.11") / quoted
        inject(rig, IP(src="192.0.2.10", dst="192.0.2.1") / redirect)
        view.wait_for(FAR[4], path="kernel", reason="unmodelled_route")


def test_an_expired_route_is_not_used(view):
    view.host.sysctl("net/ipv6/route/gc_interval", 600)  # only its removal is announced
    view.change(f"route add {FAR[6]} via 2001:db8::11 expires 1")
    wait_until(lambda: view.ask(FAR[6]).gateway != "2001:db8::11", timeout=10)


def test_settings_are_followed(view):
    view.host.sysctl("net/ipv4/ip_default_ttl", 33)
    view.host.sysctl("net/ipv6/conf/eth0/hop_limit", 44)
    view.host.sysctl("net/ipv6/conf/eth0/mtu", 1400)
    view.wait_for(FAR[4], ttl=33, mtu=1500)
    view.wait_for(FAR[6], ttl=44, mtu=1400)


def test_a_routers_advertised_mtu_is_followed(rig, view):
    view.change("route del ::/0", "neigh add fe80::1 lladdr 02:00:00:00:00:10 dev eth0")
    for mtu in (1400, 1300):
        advertisement = ICMPv6ND_RA(prf=0) / ICMPv6NDOptMTU(mtu=mtu)
        inject(rig, IPv6(src="fe80::1", dst="ff02::1", hlim=255) / advertisement)
        view.wait_for(FAR[6], path="fast", gateway="fe80::1", mtu=mtu)
        view.change("address add fd00::1/64 dev lo", "address del fd00::1/64 dev lo")  # a dump


def test_address_labels_choose_the_source(view):
    view.change("address add fd00::1/64 dev eth0")
    assert view.ask(FAR[6]).source == "2001:db8::1"
    view.host.run("ip", "addrlabel", "add", "prefix", f"{FAR[6]}/128", "label", "5")  # as fc00::/7
    assert show(view.host, "route", "get", FAR[6])[0]["prefsrc"] == "fd00::1"
    view.wait_for(FAR[6], source="fd00::1")


@pytest.mark.parametrize(
    ("group", "mac"), [("239.129.2.3", "01:00:5e:01:02:03"), ("ff05::1:2", "33:33:00:01:00:02")]
)
def test_a_group_goes_by_the_kernel_only_while_the_host_listens(view, group, mac):
    view.wait_for(group, path="fast", mac=mac)
    address = f"{group}/{128 if ':' in group else 32} dev eth0 autojoin"
    view.host.ip(f"address add {address}")
    view.wait_for(group, path="kernel", reason="local_listener")
    assert not view.code.is_local(view.tables, *words(group))
    view.host.ip(f"address del {address}")
    view.wait_for(group, path="fast")


@either_family
def test_an_ipsec_policy_takes_only_what_it_selects(view, version):
    far = FAR[version]
    template = f"tmpl src {NEAR[version]}1 dst {NEAR[version]}10 proto esp mode tunnel"
    anywhere = "0.0.0.0/0" if version == 4 else "::/0"
    view.change(f"xfrm policy add src {anywhere} dst {far} proto tcp dir out {template}")
    assert view.ask(far).path == "fast"
    view.host.ip(f"xfrm policy add src {anywhere} dst {far} dir out {template}")
    view.wait_for(far, path="kernel", reason="ipsec")
    assert view.ask(far + "0").path == "fast"
    view.host.ip("xfrm policy flush")
    view.wait_for(far, path="fast")
    view.host.ip("xfrm policy setdefault out block")
    view.wait_for(far, path="kernel", reason="ipsec")


def test_a_rule_on_marks_takes_only_what_it_could_affect(view):
    view.change(f"route add {FAR[4]} via 192.0.2.11 table 7", "rule add fwmark 1 lookup 7")
    assert view.ask(FAR[4]).reason == "unmodelled_rule"
    assert view.ask("198.51.100.8").path == "fast"


def test_without_net_admin_only_local_answers_are_given(rig):
    def drop_capabilities():
        header, sets = (ctypes.c_uint32 * 2)(0x20080522, 0), (ctypes.c_uint32 * 6)()
        assert ctypes.CDLL(None).capset(header, sets) == 0

    with mirrored(rig.host, prepare=drop_capabilities) as view:
        assert view.ask(FAR[4])[:2] == ("kernel", "no_net_admin")
        assert view.ask("192.0.2.1").path == "local"


def test_a_closed_mirror_answers_kernel(rig):
    with mirrored(rig.host) as view:
        before = view.generation()
    assert view.ask(FAR[4])[:2] == ("kernel", "mirror_behind")
    assert view.generation() != before


def test_own_addresses_are_known(view):
    def is_local(text):
        return view.code.is_local(view.tables, *words(text))

    assert all(map(is_local, ["192.0.2.1", "2001:db8::1", "127.0.0.1", "127.9.9.9", "::1"]))
    assert not any(map(is_local, ["192.0.2.2", "192.0.2.255", "2001:db8::2", "0.0.0.0", "::"]))
    view.change("address del 192.0.2.1/24 dev eth0")
    assert not is_local("192.0.2.1")


def test_ask_describes_the_way_and_refuses_nonsense(view):
    assert view.mirror.ask(FAR[4]) == {
        "path": "fast",
        "interface": "eth0",
        "gateway": "192.0.2.10",
        "source": "192.0.2.1",
        "mac": "02:00:00:00:00:10",
        "mtu": 1500,
        "reason": None,
        "carrier": view.mirror.link("eth0").index,
    }
    assert view.mirror.ask(f"::ffff:{FAR[4]}") == view.mirror.ask(FAR[4])
    assert view.mirror.ask("fe80::9%eth0")["source"].startswith("fe80::")
    assert view.mirror.ask(f"fe80::9%{view.mirror.link('eth0').index}")["interface"] == "eth0"
    assert view.mirror.ask(FAR[4], "203.0.113.1")["reason"] == "unknown_source"
    for question, complaint in [
        (("example.org",), "not an IP address"),
        (("fe80::9%nope",), "names no interface"),
        (("fe80::9%999",), "names no interface"),
        ((FAR[4], "2001:db8::1"), "one IP version"),
    ]:
        with pytest.raises(BadAddress, match=complaint):
            view.mirror.ask(*question)


def test_links_of_other_kinds_and_with_odd_names_are_followed(view):
    odd = os.fsdecode(b'caf\xe9"')
    view.host.run("ip", "link", "add", "name", odd, "up", "type", "bridge")
    view.host.run("ip", "rule", "add", "oif", odd, "prohibit")
    view.change(
        "tuntap add tun0 mode tun",
        "link add vx0 up type vxlan id 1 dstport 4789",
        "link add mv0 up link eth0 type macvlan",
        "link set tun0 up",
        f"route add {FAR[4]} dev tun0",
    )
    assert view.mirror.link(odd).kind == "bridge"
    assert view.ask(FAR[4])[:3] == ("kernel", "unmodelled_link", "tun0")


@pytest.mark.parametrize("name", ["wide\u2003gap", "two\u2028lines"])
def test_groups_are_followed_on_a_link_whose_name_python_would_split(view, name):
    view.host.run("ip", "link", "add", "name", name, "up", "type", "veth")
    view.host.ip("link set veth0 up")
    wait_until(lambda: "fe80" in view.host.run("ip", "address", "show", "dev", name).stdout)
    view.catch_up()
    view.wait_for("ff05::1:2", path="fast")
    with view.host.entered():
        members, index = unannounced.read_members(), socket.if_nametoindex(name)
    assert {(index, number(packed(group))) for group in ("ff02::1", "224.0.0.1")} <= members


def test_a_poll_that_fails_is_tried_again(view, monkeypatch, caplog):
    monkeypatch.setattr(unannounced, "ERROR_PAUSE", 0.01)
    with monkeypatch.context() as broken:
        broken.setattr(unannounced, "read_members", lambda: int("not a number"))
        wait_until(lambda: "not a number" in caplog.text, timeout=10)
    view.host.sysctl("net/ipv4/ip_default_ttl", 33)
    view.wait_for(FAR[4], ttl=33)


def test_a_link_that_is_down_does_not_make_every_poll_look_like_a_change(view):
    view.change("link add idle type veth")

    def polls_publish_nothing():
        host = view.mirror.host
        view.catch_up()
        return view.mirror.host is host

    wait_until(polls_publish_nothing, timeout=10)
