"""Random hosts, changing while they are mirrored: every answer is checked by `ip route get`."""

import itertools
import json
import random
import re
from collections import Counter

import pytest

from tests.routing.mirrored import mirrored, show
from tests.routing.random_host import RandomHost
from tests.support.needs import size
from tests.support.netns import Namespace

SET_UPS = size(24, 200)
ROUNDS, QUESTIONS = 5, 100
PORTS_TO_TRY = 120  # to see every hop of a multipath route


def run_all(host, lines):
    """Whether or not the kernel accepts each."""
    for flag, batch in itertools.groupby(lines, lambda line: re.match(r"(-\d )?", line)[0]):
        text = "".join(line.removeprefix(flag) + "\n" for line in batch)
        done = host.run("ip", *flag.split(), "-force", "-batch", "-", input=text, check=False)
        assert not re.search("garbage|is wrong|Usage", done.stderr), done.stderr


def route_get(host, questions, extras):
    """The kernel's answers; None where it refuses."""
    lines = [
        f"route get {question.destination} ipproto udp tos {question.tos:#x} {extra}"
        + (f" from {question.source}" if question.source else "")
        + (f" oif {question.interface}" if question.interface else "")
        for question, extra in zip(questions, extras, strict=True)
    ]
    done = host.run("ip", "-json", "-force", "-batch", "-", input="\n".join(lines), check=False)
    refused = {int(line) - 1 for line in re.findall(r"Command failed -:(\d+)", done.stderr)}
    answers = [json.loads(line)[0] for line in done.stdout.splitlines() if "{" in line]
    assert len(answers) + len(refused) == len(lines), done.stderr
    answers = iter(answers)
    return [None if index in refused else next(answers) for index in range(len(lines))]


class Kernel:
    """What `ip` shows of a host."""

    def __init__(self, host):
        self.links = {link["ifname"]: link for link in show(host, "address")}
        self.macs = {(n["dev"], n["dst"]): n.get("lladdr") for n in show(host, "neigh")}
        self.nexthops = show(host, "nexthop")
        self.suppresses = any("suppress_prefixlen" in rule for rule in show(host, "-6", "rule"))
        self.groups = {
            (link["ifname"], group.get("address"))
            for link in show(host, "maddress")
            for group in link["maddr"]
        }

    def addresses(self, name=None):
        links = [self.links[name]] if name else self.links.values()
        return [address["local"] for link in links for address in link["addr_info"]]

    def agrees(self, question, ours, theirs):
        """Whether an answer that a tile would act on is the kernel's."""
        if theirs is None or ours.path == "drop":
            return theirs is None and ours.path == "drop"
        if ours.source != (question.source or theirs.get("prefsrc")):
            return False
        if ours.path == "local" or theirs.get("type") == "local":
            return ours.path == theirs.get("type")
        gateway = theirs.get("gateway") or theirs.get("via", {}).get("host")
        if (ours.interface, ours.gateway) != (theirs["dev"], gateway):
            return False
        metrics = (theirs.get("metrics") or [{}])[0]
        mtu = self.links[theirs["dev"]]["mtu"]
        if (ours.mtu, ours.ttl) != (min(mtu, metrics.get("mtu", mtu)), metrics.get("hoplimit", 64)):
            return False
        if theirs.get("type") == "multicast" or question.destination.startswith("ff"):
            joined = (theirs["dev"], question.destination) in self.groups
            return ours.mac.startswith(("01:00:5e", "33:33")) and not joined
        mac = self.macs.get((theirs["dev"], gateway or question.destination))
        return "encap" not in theirs and mac == (ours.mac if ours.path == "fast" else None)

    def excuses(self, question, ours, theirs):
        """Whether a host with only the features that we model has cause for the kernel path."""
        if ours.reason == "unmodelled_link":
            name = ours.interface or question.interface
            return self.links[name]["operstate"] != "UP"
        if ours.reason == "local_listener":
            joined = (ours.interface, question.destination) in self.groups
            return joined or theirs.get("type") in ("broadcast", "anycast")
        if ours.reason == "unknown_source":
            if question.source:
                return question.source not in self.addresses()
            if self.nexthops and any(each.startswith("169.254") for each in self.addresses()):
                return True  # a next-hop object may have chosen its source for another scope
            # The link must borrow an address, and more than one other could lend it.
            return theirs.get("prefsrc") not in self.addresses(theirs["dev"])
        ipv6 = ":" in question.destination
        if ours.reason == "unmodelled_rule":
            tries_again_with_a_source = theirs is None and not question.source
            return ipv6 and (tries_again_with_a_source or (self.nexthops and self.suppresses))
        if ours.reason == "unmodelled_route":
            if question.interface and self.nexthops and not ipv6:
                return True  # kernels differ in what they try after a next hop on another link
            return is_group(question) and ("gateway" in theirs or "via" in theirs)
        return False


def is_group(question):
    return question.destination.startswith(("ff", "22", "23"))


def is_unanswered(host, ours):
    entries = show(host, "neigh", "show", "dev", ours.interface)
    return any(entry["dst"] == ours.gateway and "lladdr" not in entry for entry in entries)


def check_round(view, maker, tally):
    """Return the wrong answers; None if the kernel was still at work on its own."""
    host, questions = view.host, [maker.question() for _ in range(QUESTIONS)]
    view.catch_up()
    generation, kernel = view.generation(), Kernel(host)
    answers = [view.ask(*each, flow_hash=maker.random.getrandbits(32)) for each in questions]
    # A rule that we do not model must not matter to an answer that we give.
    unseen = ("", "mark 1", "dport 100", "uid 7") if maker.odd else ("",)
    extras = [maker.pick(*unseen) for _ in questions]
    wrong, counts = [], Counter()
    for question, extra, ours, theirs in zip(
        questions, extras, answers, route_get(host, questions, extras), strict=True
    ):
        acted_on = ours.path != "kernel" or ours.reason == "no_neighbour"
        counts[ours.path if ours.path != "kernel" else ours.reason] += 1
        judge = kernel.agrees if acted_on else kernel.excuses
        if (maker.odd and not acted_on) or judge(question, ours, theirs):
            continue
        if ours.reason == "no_neighbour" and is_unanswered(host, ours):
            continue  # the kernel passes over such a hop, and we have left the packet to it
        ports = [f"{extra} sport {port + 1}" for port in range(PORTS_TO_TRY)]
        others = route_get(host, [question] * len(ports), ports)
        if not any(judge(question, ours, other) for other in others):
            wrong.append(f"{question} {extra}\n  ours: {ours}\n  the kernel's: {theirs}")
    view.catch_up()
    if view.generation() != generation:
        return None
    tally.update(counts)
    return wrong


def check_set_up(seed, tally):
    maker = RandomHost(random.Random(seed), odd=seed % 4 == 3)
    with Namespace() as host:
        for family in ("ipv4", "ipv6"):
            host.sysctl(f"net/{family}/fib_multipath_hash_policy", 1)  # so that ports pick a hop
            host.sysctl(f"net/{family}/conf/all/ignore_routes_with_linkdown", maker.pick(0, 1))
        host.sysctl("net/ipv4/nexthop_compat_mode", maker.pick(0, 1, 1))
        host.sysctl("net/ipv4/conf/all/promote_secondaries", maker.pick(0, 1))
        lines = list(maker.set_up())
        before = maker.pick(0, len(lines) // 2, len(lines))  # the rest comes as events
        run_all(host, lines[:before])
        with mirrored(host) as view:
            run_all(host, lines[before:])
            for _ in range(ROUNDS):
                while (wrong := check_round(view, maker, tally)) is None:
                    pass
                if wrong:
                    shown = (("route", "show", "table", "all"), ("rule",), ("address",))
                    state = [host.run("ip", f"-{v}", *what).stdout for v in "46" for what in shown]
                    print(*state, host.ip("nexthop"), *lines, sep="\n")
                    pytest.fail(f"seed {seed}:\n" + "\n".join(wrong[:5]), pytrace=False)
                lines = list(maker.change())
                run_all(host, lines)


@pytest.mark.timeout(1800)
def test_no_answer_differs_from_the_kernels():
    tally = Counter()
    for seed in range(SET_UPS):
        check_set_up(seed, tally)
    print(dict(tally.most_common()))
    assert tally.total() == SET_UPS * ROUNDS * QUESTIONS
    assert tally["fast"] > tally.total() // 3
    assert tally["drop"] and tally["local"]
