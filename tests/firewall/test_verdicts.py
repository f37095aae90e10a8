"""What is decided for rules that the kernel holds, with no daemon."""

import socket
import struct

import pytest

from tests.neighbour.network import chain, nft
from tests.support.needs import need_tool
from tests.support.rig import veth_rig
from tiled.cli.checks.firewall import read_host
from tiled.config import ChannelConfig
from tiled.firewall import legacy, nftables, ranges, routes, rules, walk
from tiled.firewall.judge import Snapshot
from tiled.firewall.reader import Reader
from tiled.firewall.report import Reporter
from tiled.firewall.survey import Request, Surveyor
from tiled.firewall.watcher import read_once
from tiled.host.links import LinkInfo, Tunnel
from tiled.host.netlink import attribute
from tiled.routing.host import Address, Host

CHANNEL = ChannelConfig("test", (9000,))
STATEFUL = "policy drop; ct state established,related accept"


@pytest.fixture
def rig():
    with veth_rig("xdp") as made:
        made.host.ip("route add default via 192.0.2.2", "route add default via 2001:db8::2")
        yield made


def surveyed(rig):
    with rig.host.entered():
        request = Request(read_host(), ("eth0",), 1 << 9000)
        return read_once(request), request


def decided(verdicts, request, address="192.0.2.1", interface="eth0"):
    """In and out."""
    rows = Reporter(verdicts, request).decisions(CHANNEL)
    return [each for each in rows if each.interface == interface and address in each.addresses]


def paths(rig, address="192.0.2.1"):
    return " ".join(each.path for each in decided(*surveyed(rig), address))


def run(rig, commands):
    for program, *arguments in map(str.split, commands.split(" && ")):
        rig.host.run(need_tool(program), *arguments)


NFT_CASES = [
    (
        chain("input", "tcp dport 9000 drop; udp dport 53 log; icmp type echo-request drop"),
        "fast fast",
        "",
    ),
    (chain("forward", "drop"), "fast fast", ""),
    (chain("input", "drop").replace("t { chain", "t { flags dormant; chain"), "fast fast", ""),
    (chain("input", f"{STATEFUL}; udp dport 9000 counter accept"), "fast fast", "accepts"),
    (chain("input", "udp length 9 accept"), "fast fast", "accepts"),
    (chain("input", "ip frag-off & 0x1fff != 0 drop; ip saddr 127.0.0.0/8 log"), "fast fast", ""),
    (chain("input", "udp dport 9000 drop"), "closed fast", "drops"),
    (chain("input", "ip saddr 10.0.0.0/8 drop"), "partial fast", "drops"),
    (chain("input", STATEFUL), "kernel kernel", "at most replies"),
    (chain("input", f"{STATEFUL}; ip saddr 192.0.2.0/24 accept"), "partial partial", "drops"),
    (chain("input", f"{STATEFUL}; ip saddr 192.0.0.0/16 accept"), "kernel partial", "drops"),
    (chain("input", "udp length 9 drop"), "kernel fast", "drops"),
    (chain("input", "ip saddr & 0.0.0.1 == 0.0.0.1 drop"), "kernel fast", "drops"),
    (chain("input", "reject"), "kernel fast", "rejects"),
    (chain("input", "log"), "kernel fast", "logs"),
    (chain("input", "limit rate 5/second accept"), "kernel fast", "limit"),
    (chain("input", "meta mark set 1"), "kernel fast", "marks"),
    (chain("input", "ct status assured accept; drop"), "kernel kernel", "drops"),
    (chain("prerouting", "udp dport 9000 tproxy ip to :1"), "kernel fast", "'tproxy', which tiled"),
    (chain("prerouting", "udp dport 9000 redirect to :1", "nat"), "kernel kernel", "translates"),
    (chain("postrouting", "masquerade", "nat"), "kernel kernel", "translates"),
    (chain("output", f"{STATEFUL}"), "kernel kernel", "conntrack must see"),
    (chain("output", "udp dport 53 drop"), "fast partial", ""),
    (
        "table netdev t { chain c { type filter hook ingress device eth0 priority 0; drop; }; }",
        "closed fast",
        "netdev t c",
    ),
    (
        "table netdev t { chain c { type filter hook egress device eth0 priority 0; drop; }; }",
        "fast kernel",
        "",
    ),
    (
        "table inet t { set s { type ipv4_addr; flags dynamic; }; }\n"
        + chain("input", "tcp dport 22 add @s { ip saddr }; ip saddr @s drop"),
        "kernel fast",
        "drops",
    ),
    (
        "table inet t { map m { type inet_service : verdict; }; }\n"
        "add element inet t m { 22 : accept, * : drop }\n" + chain("input", "udp dport vmap @m"),
        "closed fast",
        "drops",
    ),
]
OTHER_CASES = [
    ("iptables-{} -A INPUT -p udp --dport 9000 -j DROP", "closed fast", "rule 1 of iptables-{}"),
    ("iptables-{} -P INPUT DROP", "closed fast", "the policy of iptables-{} chain INPUT"),
    ("ip6tables-{} -P INPUT DROP && iptables-{} -P FORWARD DROP", "fast fast", ""),
    ("iptables-{} -A INPUT -f -j DROP && iptables-{} -A INPUT -s 10.0.0.1", "fast fast", ""),
    ("iptables-{} -A INPUT -m policy --dir in --pol ipsec -j DROP", "fast fast", ""),
    ("iptables-{} -A INPUT -m policy --dir in --pol none -j DROP", "closed fast", "drops"),
    ("iptables-{} -t raw -A PREROUTING -m rpfilter --invert -j DROP", "partial fast", "drops"),
    ("iptables-{} -A INPUT -m recent --set", "kernel fast", "limit"),
    ("iptables-{} -A INPUT -m socket -j DROP", "kernel fast", "'socket', which tiled does not"),
    ("iptables-{} -A INPUT -j NFQUEUE", "kernel fast", "queues"),
    ("iptables-{} -A OUTPUT -m owner --uid-owner 7 -j DROP", "fast kernel", ""),
]


def check(rig, wanted, said):
    """And that the offered cure works."""
    inbound, outbound = decided(*surveyed(rig))
    assert f"{inbound.path} {outbound.path}" == wanted and said in inbound.reason
    if wanted != "fast fast" and "partial" not in wanted:
        rig.host.run("sh", "-ec", inbound.cure or outbound.cure)
        assert paths(rig) == "fast fast"


@pytest.mark.parametrize(("text", "wanted", "said"), NFT_CASES)
def test_rules_of_nft(rig, text, wanted, said):
    nft(rig.host, text + "\n")
    check(rig, wanted, said)


@pytest.mark.parametrize("kind", ["nft", "legacy"])
@pytest.mark.parametrize(("commands", "wanted", "said"), OTHER_CASES)
def test_rules_of_iptables(rig, kind, commands, wanted, said):
    run(rig, commands.replace("{}", kind))
    check(rig, wanted, said.replace("{}", kind))


@pytest.mark.parametrize(
    ("hook", "wanted"), [("ingress", "kernel fast"), ("egress", "fast kernel")]
)
def test_a_tc_filter_has_the_direction_that_it_is_on(rig, hook, wanted):
    run(rig, "tc qdisc add dev eth0 clsact")
    assert paths(rig) == "fast fast"
    run(rig, f"tc filter add dev eth0 {hook} u32 match ip dport 53 0xffff classid 1:1")
    assert paths(rig) == wanted


def test_a_loose_rp_filter_costs_nothing_with_a_default_route(rig):
    rig.host.sysctl("net/ipv4/conf/all/rp_filter", 2)
    assert surveyed(rig)[0].is_open
    rig.host.ip("route del default")
    assert paths(rig) == "partial fast"


def test_a_set_of_many_messages_is_read_whole(rig):
    numbers = range(0x0A000000, 0x0A000000 + 3 * 20_000, 3)
    listed = ", ".join(socket.inet_ntoa(each.to_bytes(4)) for each in numbers)
    nft(rig.host, f"table inet t {{ set s {{ type ipv4_addr; elements = {{ {listed} }}; }}; }}\n")
    nft(rig.host, chain("input", "ip saddr @s drop"))
    verdicts, request = surveyed(rig)
    span = verdicts.at(request.host.named("eth0").index, socket.inet_aton("192.0.2.1"), 9000)
    assert span.verdict.denied == ranges.merged((each, each + 1) for each in numbers)


@pytest.mark.parametrize(
    ("module", "limit", "said"),
    [
        (nftables, "MAX_RULES", "nftables has more than 0 rules"),
        (legacy, "MAX_RULES", "iptables-legacy has more than 0 rules"),
        (nftables, "MAX_SET_BYTES", "MiB of sets"),
        (walk, "MAX_STEPS", "take too long"),
        (routes, "MAX_ROUTES", "more than 0 routes"),
    ],
)
def test_past_a_limit_all_takes_the_kernel_path_and_says_why(rig, monkeypatch, module, limit, said):
    nft(rig.host, chain("input", "udp dport { 1, 9000 } accept"))
    run(rig, "iptables-legacy -A INPUT -j ACCEPT")
    rig.host.sysctl("net/ipv4/conf/all/rp_filter", 2)
    assert paths(rig) == "fast fast"
    monkeypatch.setattr(module, limit, 0)
    verdicts, request = surveyed(rig)
    inbound, _ = decided(verdicts, request)
    assert inbound.path == "kernel" and said in inbound.reason
    link = request.host.named("eth0").index
    assert not any(ports for _, ports in verdicts.steerable(link, b"\xc0\0\2\1", 1 << 9000))


def made_up(chains):
    """Rules that no kernel would take. The first chain is on the input hook."""
    table = rules.Table("inet", "t")
    for name, steps in chains.items():
        table.chains[name] = rules.Chain(table, name, lambda _, s=steps: [rules.Rule(s, 1)])
    first = next(iter(table.chains.values()))
    first.hook, request = "input", Request(ports=1 << 9000)
    verdicts = Surveyor(Snapshot(rules.Ruleset((first,)))).survey(request)
    return decided(verdicts, request, "127.0.0.1", "lo")[0]


@pytest.mark.parametrize("kind", ["jump", "goto"])
def test_a_loop_of_jumps_gives_the_kernel_path(kind):
    inbound = made_up({"a": (rules.Action(kind, "b"),), "b": (rules.Action(kind, "a"),)})
    assert inbound.path == "kernel" and "is in a loop of jumps" in inbound.reason


def test_jumps_too_deep_or_to_nowhere_give_the_kernel_path():
    deep = made_up({f"c{each}": (rules.Action("jump", f"c{each + 1}"),) for each in range(5000)})
    assert deep.path == "kernel" and "too many jumps" in deep.reason
    assert made_up({"a": (rules.Action("jump", "b"),)}).path == "kernel"


@pytest.mark.parametrize("data", [b"", attribute(1, b"\0\0\0\1"), struct.pack("=HH", 900, 3)])
@pytest.mark.parametrize(
    "name", [b"cmp", b"lookup", b"match", b"immediate", b"from\xff\nthe future"]
)
def test_an_expression_that_makes_no_sense_gives_the_kernel_path(name, data):
    raw = attribute(1, attribute(1, name + b"\0") + attribute(2, data))
    inbound = made_up({"a": nftables.Decoder(rules.Packets(4, 17), "inet").steps_of(raw)})
    assert inbound.path == "kernel" and "which tiled does not model" in inbound.reason
    assert inbound.reason.isprintable()


@pytest.mark.parametrize(
    ("text", "wanted"),
    [
        (chain("input", "iifname gre1 udp dport 9000 drop"), {"gre1": "closed"}),
        (chain("input", "meta l4proto gre log"), {"gre1": "kernel"}),
        (chain("output", "meta l4proto gre ip daddr 192.0.2.99 drop"), {}),
        (chain("input", "iifname eth0.7 drop"), {"eth0.7": "closed", "gre1": "kernel"}),
        (
            "table netdev t { chain c { type filter hook ingress device eth0 priority 0; "
            "udp dport 9000 drop; }; }\n",
            {"eth0": "closed", "eth0.7": "closed"},
        ),
    ],
)
def test_a_vlan_and_a_tunnel_pass_the_rules_of_what_carries_them(rig, text, wanted):
    """The links are made up, since not every kernel can make them."""
    nft(rig.host, text)
    with rig.host.entered():
        real, reader = read_host(), Reader()
        reader.has_changed(Request(real, ("eth0",)))
        snapshot = reader.snapshot()
        reader.close()
    card, ends = real.named("eth0"), (b"\xc0\0\2\1", b"\xc0\0\2\2")
    tunnel = Tunnel(*ends, -1, -1, 0, 0, 0, True, False, True)
    links = {
        70: LinkInfo("eth0.7", 70, 1500, card.mac, True, True, "vlan", parent=card.index, vlan=7),
        71: LinkInfo("gre1", 71, 1476, b"", True, True, "gre", tunnel=tunnel),
    }
    added = [Address(each, bytes([10, 0, each, 1]), b"", 24, 0, 0, b"") for each in links]
    host = Host(real.links | links, (*real.addresses, *added))
    request = Request(host, ("eth0",), 1 << 9000)
    rows = Reporter(Surveyor(snapshot).survey(request), request).decisions(CHANNEL)
    assert {
        each.interface: each.path for each in rows if each.path != "fast" and each.direction == "in"
    } == wanted


def test_a_long_list_of_rules_is_judged_as_each_of_them_says(rig):
    listed = [f"ip saddr 10.0.{each}.1 udp dport 9000 drop" for each in range(200)]
    listed[100], listed[101] = "ip saddr 10.0.150.0/23 accept", "ip saddr 10.1.0.1 udp dport 1 drop"
    nft(rig.host, chain("input", "; ".join(listed)))
    verdicts, request = surveyed(rig)
    span = verdicts.at(request.host.named("eth0").index, socket.inet_aton("192.0.2.1"), 9000)
    dropped = (f"10.0.{each}.1" for each in range(200) if each not in (100, 101, 150, 151))
    assert span.verdict.denied == ranges.networks(*dropped)
