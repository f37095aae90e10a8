"""Which frames a card takes. tests/vm checks that real VLANs, tunnels and bonds look like these."""

import itertools
from types import SimpleNamespace

from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec import structs

from tiled.config.schema import ChannelConfig, Group
from tiled.host.links import LinkInfo, Tunnel
from tiled.providers.base import Rule, Steering
from tiled.routing.host import IFA_F_TENTATIVE, Address, Host, packed
from tiled.routing.ipsec import Policy
from tiled.supervisor.state.steering import steering_for, toggle_ports

MAC = bytes.fromhex("020000000001")


def link(name, index, **details):
    return LinkInfo(name, index, 1500, **{"mac": MAC, "up": True, "running": True, **details})


def address(index, text, length=32, scope=0, flags=0):
    return Address(index, packed(text), packed(text), length, scope, flags, b"")


def tunnel(name, index, local, key=-1, plain=True):
    ends = packed(local), packed("198.51.100.1")
    return link(name, index, mac=b"", tunnel=Tunnel(*ends, key, key, 0, 0, 0, True, False, plain))


def port_sets(channels):
    made = {}
    for channel in channels:
        toggle_ports(made, channel)
    return made


def steer(channels, links=(), addresses=(), policies=()):
    links = {each.index: each for each in (link("lo", 1, mac=b""), link("eth0", 2), *links)}
    host = Host.of(
        links, [address(1, "127.0.0.1", 8, 254), address(2, "192.0.2.1", 24), *addresses]
    )
    return steering_for(SimpleNamespace(host=host, policies=policies), "eth0", port_sets(channels))


def destinations(steering):
    return {(rule.address, rule.vlan) for rule in steering.rules}


def untagged(*texts):
    return {(packed(text), -1) for text in texts}


ANY_ADDRESS = [ChannelConfig("a", (9000,))]


def test_ports_merge_into_ranges_across_channels():
    channels = [ChannelConfig(n, p, "192.0.2.1") for n, p in (("a", (1, 2, 9)), ("b", (3, 4)))]
    own = packed("192.0.2.1")
    assert steer(channels).rules == (Rule(own, 1, 4, MAC), Rule(own, 9, 9, MAC))


def test_only_addresses_that_the_kernel_would_deliver_here_are_taken():
    addresses = [
        address(1, "203.0.113.5"),
        address(1, "::1", 128, 254),
        address(2, "2001:db8::1", 64),
        address(2, "2001:db8::5", 64, flags=IFA_F_TENTATIVE),
        address(3, "10.0.0.1", 24),
    ]
    steering = steer(ANY_ADDRESS, [link("eth1", 3)], addresses)
    expected = "192.0.2.1", "203.0.113.5", "2001:db8::1"
    assert destinations(steering) == untagged(*expected)


def test_a_port_of_a_bridge_takes_nothing():
    assert steer(ANY_ADDRESS, [link("eth0", 2, master=3), link("br0", 3)]) == Steering()


def test_a_channel_on_another_interface_takes_nothing():
    assert steer([ChannelConfig("a", (1,), interface="eth1")], [link("eth1", 3)]).rules == ()


def test_a_vlan_has_its_own_addresses_and_mac():
    other = bytes.fromhex("020000000002")
    links = [link("v7", 3, kind="vlan", parent=2, vlan=7, mac=other)]
    links += [link("v8", 4, kind="vlan", parent=2, vlan=8, up=False)]
    addresses = [address(3, "10.7.0.1", 31), address(4, "10.8.0.1", 31)]
    channel = ChannelConfig("a", (1,), "10.7.0.1")
    assert steer([channel], links, addresses).rules == (Rule(packed("10.7.0.1"), 1, 1, other, 7),)
    assert {vlan for _, vlan in destinations(steer(ANY_ADDRESS, links, addresses))} == {-1, 7}


def test_groups_are_taken_without_unicast_and_any_source_covers_one_source():
    one = ChannelConfig("a", (1, 2), groups=(Group("232.129.1.1", "192.0.2.7"),))
    every = ChannelConfig("b", (2,), groups=(Group("232.129.1.1"),))
    group, mac = packed("232.129.1.1"), bytes.fromhex("01005e010101")
    expected = Rule(group, 1, 1, mac, source=packed("192.0.2.7")), Rule(group, 2, 2, mac)
    assert steer([one, every]).rules == expected


def test_only_plain_tunnels_that_end_here_are_unwrapped():
    links = [
        tunnel("keyed", 3, "192.0.2.1", key=5),
        tunnel("any", 4, "0.0.0.0", key=6),
        tunnel("checksummed", 5, "192.0.2.1", key=7, plain=False),
        tunnel("shadowed", 6, "0.0.0.0", key=7),
        tunnel("elsewhere", 7, "10.0.0.1", key=8),
    ]
    rules = steer(ANY_ADDRESS, links, [address(3, "10.3.0.1")]).rules
    assert {(rule.tunnel_key, rule.address) for rule in rules if rule.tunnel_local} == {
        (5, packed("10.3.0.1")),
        (5, packed("192.0.2.1")),
        (6, packed("192.0.2.1")),
    }


def test_what_an_ipsec_policy_guards_is_left_to_the_kernel():
    policy = Policy(False, packed("192.0.2.0"), 25, bytes(4), 0, 0)
    assert destinations(steer(ANY_ADDRESS, policies=(policy,))) == set()


def test_a_real_inbound_policy_and_a_new_address_change_the_rules(view):
    def taken():
        return {
            rule.address for rule in steering_for(view.mirror, "eth0", port_sets(ANY_ADDRESS)).rules
        }

    view.change("address add 192.0.2.9/24 dev eth0")
    assert packed("192.0.2.9") in taken()
    view.change("xfrm policy add src 0.0.0.0/0 dst 192.0.2.9 dir in tmpl proto esp")
    assert packed("192.0.2.9") not in taken() and packed("192.0.2.1") in taken()


sources = st.sampled_from([None, "192.0.2.7", "192.0.2.8"])
channels = st.builds(
    ChannelConfig,
    st.just("a"),
    st.lists(st.integers(1, 12), min_size=1).map(tuple),
    st.sampled_from([None, "192.0.2.1", "192.0.2.255"]),
    st.sampled_from([None, "eth0", "t"]),
    st.lists(st.builds(Group, st.just("232.1.1.1"), sources), max_size=2).map(tuple),
)


@settings(derandomize=True, deadline=None)
@given(st.lists(channels, max_size=5))
def test_no_two_rules_overlap(channels):
    links = [tunnel("t", 3, "192.0.2.1"), tunnel("u", 4, "0.0.0.0")]
    rules = steer(channels, links, [address(1, "192.0.2.1")]).rules
    for one, other in itertools.combinations(rules, 2):
        rest = [structs.replace(r, first_port=0, last_port=0, source=b"") for r in (one, other)]
        same_source = one.source == other.source or not (one.source and other.source)
        same_port = one.first_port <= other.last_port and other.first_port <= one.last_port
        assert not (rest[0] == rest[1] and same_source and same_port)
