"""The mirror and steering, on the kernel's own GRE, VLAN, bond and VRF devices."""

import socket
from collections import Counter

import pytest

from tests.routing import test_mirror
from tests.routing.mirrored import show
from tests.routing.test_differential import check_set_up
from tests.support.needs import size
from tests.support.waiting import wait_until
from tiled.routing.host import packed
from tiled.supervisor.state.steering import Claim, steering_for

pytestmark = pytest.mark.vm
CHANNELS = {Claim(None, fast_path=True): 1 << 9000}


def as_loaded(address):
    return int.from_bytes(socket.inet_aton(address), "little")


def add_tunnel(view, name, options, number):
    view.change(
        f"link add {name} up type gre {options}", f"address add 10.{number}.0.1/24 dev {name}"
    )


def receiver(view, local, remote, key):
    index = view.code.tunnel_interface(view.tables, as_loaded(local), as_loaded(remote), key)
    return view.mirror.host.links[index].name if index else None


def test_a_route_into_a_tunnel_gives_both_headers(view):
    add_tunnel(view, "t1", "local 192.0.2.1 remote 198.51.100.1 ikey 5 okey 6 ttl 9 tos 0x20", 1)
    route = view.route("10.1.0.2")
    assert view.ask("10.1.0.2")[:6] == ("fast", "none", "t1", None, "10.1.0.1", "02:00:00:00:00:10")
    assert (route.tunnelled, route.tunnel_key, route.tunnel_ttl, route.tunnel_tos) == (
        1,
        6,
        9,
        0x20,
    )
    ends = as_loaded("192.0.2.1"), as_loaded("198.51.100.1")
    assert (route.tunnel_source, route.tunnel_destination) == ends
    assert (route.carrier, route.mtu) == (view.mirror.link("eth0").index, 1472)

    view.change("route add 198.51.100.1 via 192.0.2.11 mtu 1400", "link set t1 type gre okey 7")
    route = view.route("10.1.0.2")
    assert (route.mtu, route.tunnel_key, route.macs[5]) == (1372, 7, 0x11)

    add_tunnel(view, "t2", "remote 198.51.100.2 tos inherit", 2)
    route = view.route("10.2.0.2")
    assert (route.tunnel_source, route.tunnel_key, route.tunnel_tos) == (ends[0], -1, -1)


def test_tunnels_that_we_cannot_build_go_by_the_kernel(view):
    add_tunnel(view, "plain", "remote 198.51.100.1", 1)
    add_tunnel(view, "nested", "remote 10.1.0.2", 2)
    add_tunnel(view, "checked", "remote 198.51.100.3 csum", 3)
    add_tunnel(view, "numbered", "remote 198.51.100.4 seq", 4)
    add_tunnel(view, "any", "local 192.0.2.1 key 9", 5)
    view.change(
        "link add six up type ip6gre remote 2001:db8:f::1 local 2001:db8::1",
        "address add 10.6.0.1/24 dev six",
        "link add ipip up type ipip remote 198.51.100.7",
        "address add 10.7.0.1/24 dev ipip",
    )
    reasons = [view.ask(f"10.{number}.0.2").reason for number in range(1, 8)]
    assert reasons == ["none", "nested_tunnel", *["unmodelled_link"] * 5]
    view.change("xfrm policy add src 0.0.0.0/0 dst 198.51.100.1 proto gre dir out tmpl proto esp")
    assert view.ask("10.1.0.2").reason == "ipsec"


def test_only_a_configured_tunnel_takes_a_packet(view):
    add_tunnel(view, "keyed", "local 192.0.2.1 remote 198.51.100.1 key 0", 1)
    add_tunnel(view, "open", "remote 198.51.100.2", 2)
    assert receiver(view, "192.0.2.1", "198.51.100.1", 0) == "keyed"
    assert receiver(view, "192.0.2.1", "198.51.100.2", -1) == "open"
    assert receiver(view, "192.0.2.1", "198.51.100.1", -1) is None
    assert receiver(view, "192.0.2.1", "198.51.100.2", 0) is None
    assert receiver(view, "192.0.2.1", "198.51.100.3", -1) is None
    assert receiver(view, "192.0.2.9", "198.51.100.2", -1) is None
    view.change("link set keyed down", "link del open")
    assert receiver(view, "192.0.2.1", "198.51.100.1", 0) is None
    assert receiver(view, "192.0.2.1", "198.51.100.2", -1) is None


def test_a_plain_vlan_is_tagged_and_others_go_by_the_kernel(view):
    kinds = ["eth0 type vlan id 7", "eth0 type vlan id 8 protocol 802.1ad", "v0 type vlan id 9"]
    kinds.append("eth0 type vlan id 10 egress-qos-map 0:3")
    for number, kind in enumerate(kinds):
        view.change(
            f"link add v{number} up link {kind}",
            f"address add 10.{number}.0.1/24 dev v{number}",
            f"neigh add 10.{number}.0.2 lladdr 02:00:00:00:00:07 dev v{number}",
        )
    view.wait_for("10.0.0.2", path="fast", interface="v0")
    carrier, route = view.mirror.link("eth0").index, view.route("10.0.0.2")
    assert (route.vlan, route.carrier) == (7, carrier)
    assert {view.ask(f"10.{number}.0.2").reason for number in (1, 2, 3)} == {"unmodelled_link"}
    found = [view.code.vlan_interface(view.tables, carrier, vlan) for vlan in (7, 8, 9)]
    assert found == [view.mirror.link("v0").index, 0, 0]
    assert {rule.vlan for rule in steering_for(view.mirror, "eth0", CHANNELS).rules} == {-1, 7}


def test_a_vrf_is_left_to_the_kernel_and_the_rest_stays_fast(view):
    view.change(
        "link add red up type vrf table 9",
        "link add inside up master red type dummy",
        "address add 10.9.0.1/24 dev inside",
    )
    assert view.ask("10.9.0.1").gateway == show(view.host, "route", "get", "10.9.0.1")[0]["gateway"]
    assert view.ask("10.9.0.1").path == "fast"
    assert view.ask("10.9.0.2", interface="inside").reason == "unmodelled_link"
    assert packed("10.9.0.1") not in {
        r.address for r in steering_for(view.mirror, "eth0", CHANNELS).rules
    }


@pytest.mark.parametrize("mode", ["active-backup", "802.3ad lacp_rate fast"])
def test_the_members_that_carry_a_bond_are_followed(rig, view, mode):
    for name in "ab":
        rig.host.ip(f"link add {name}0 type veth peer name {name}0 netns {rig.peer.path}")
    for host in (rig.host, rig.peer):
        host.ip(
            f"link add bond0 up type bond miimon 50 mode {mode}",
            *(f"link set {name}0 master bond0" for name in "ab"),
        )
    view.catch_up()
    a, b = (view.mirror.link(f"{name}0").index for name in "ab")
    assert view.mirror.link("bond0").members == (a, b)

    def active():
        return steering_for(view.mirror, "bond0", CHANNELS).active_members

    wait_until(lambda: active() == ((a,) if mode == "active-backup" else (a, b)), 60, active)
    rig.peer.ip("link set a0 down")
    wait_until(lambda: active() == (b,), 60, active)


def test_a_path_mtu_that_this_kernel_leaves_out_of_dumps_is_learned(rig, view):
    test_mirror.test_a_path_mtu_is_learned_and_forgotten(rig, view, 4)


@pytest.mark.timeout(1000)
def test_no_answer_differs_from_this_kernels_either():
    tally = Counter()
    for seed in range(size(2, 24)):
        check_set_up(seed, tally)
    assert tally["fast"] > tally.total() // 3
