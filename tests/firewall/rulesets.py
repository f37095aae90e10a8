"""Random rulesets for the hosts of `twins.py`, in the languages of nft and of iptables."""

from typing import NamedTuple

from tests.firewall.twins import GROUPS, LOCAL_PORTS, NAT_SOURCE, NAT_TARGET, SERVICE_PORTS

NETWORKS = {
    4: [
        *("192.0.2.2", "192.0.2.3", "192.0.2.0/24", "192.0.2.0/25", "192.0.2.128/26"),
        *("192.0.2.2/31", "198.51.100.0/22", "192.0.0.0/8", "127.0.0.0/8", "203.0.113.0/24"),
    ],
    6: [
        *("2001:db8::2", "2001:db8::3", "2001:db8::/64", "2001:db8::2/127", "2001:db8:f::/48"),
        *("2001:db8::/32", "::1", "2001:db8:e::/47"),
    ],
}
APART = {  # no two overlap, as nft wants of a set
    4: ["192.0.2.2", "192.0.2.3", "192.0.2.100-192.0.2.140", "198.51.100.0/24", "127.0.0.1"],
    6: ["2001:db8::2", "2001:db8::3-2001:db8::9", "2001:db8:f::/64", "::1"],
}
SINGLE = {
    4: ["192.0.2.2", "192.0.2.3", "192.0.2.130", "198.51.100.2", "192.0.2.1"],
    6: ["2001:db8::2", "2001:db8::3", "2001:db8:f::2", "2001:db8::1"],
}
OWN = {4: ["192.0.2.1", GROUPS[4], "224.0.0.0/4"], 6: ["2001:db8::1", GROUPS[6], "ff00::/8"]}
STATES = ["new", "established", "established,related", "new,established", "invalid", "untracked"]
HOOKS = {"prerouting": True, "input": True, "output": False, "postrouting": False}  # is inbound
CHAINS = 3  # for each direction. One jumps only to those after it.


class Ruleset(NamedTuple):
    tool: str  # nft, iptables-nft or iptables-legacy
    texts: dict  # by the program that loads it. IFACE stands for the host's interface.


class _Writer:
    def __init__(self, chance):
        self.chance, self.pick = chance, chance.choice

    def sometimes(self, share):
        return self.chance.random() < share

    def some(self, items):
        return self.chance.sample(items, self.chance.randint(1, min(3, len(items))))

    def ports(self):
        return self.pick([*map(str, LOCAL_PORTS), "9000-9001", "9001-9100", "1-9000", "53", "22"])

    def peer_port(self, inbound):
        """A rule that names the address and the port of a client is left out of the promise."""
        return self.pick([*SERVICE_PORTS, *[7000, 7001] * inbound])

    def action(self, inbound, depth):
        jumps = [f"{'in' if inbound else 'out'}{each}" for each in range(depth + 1, CHAINS)]
        if jumps and self.sometimes(0.3):
            return self.pick(["jump", "jump", "goto"]), self.pick(jumps)
        kinds = ["accept"] * 7 + ["drop"] * 6 + ["return"] * 2 + ["reject", "log", "limit", "mark"]
        return self.pick(kinds), None

    def chain(self, inbound, depth, hook=None):
        rules = [self.rule(inbound, depth) for _ in range(self.chance.randint(0, 4))]
        if hook and self.sometimes(0.4):
            rules.insert(0, self.stateful)
        return rules


class _Nft(_Writer):
    stateful = "ct state established,related accept"

    def __init__(self, chance):
        super().__init__(chance)
        self.sets = []

    def address_set(self, version, elements, flags="flags interval;"):
        name = f"s{len(self.sets)}"
        listed = ", ".join(elements)
        self.sets.append(
            f"set {name} {{ type ipv{version}_addr; {flags} elements = {{ {listed} }} }}"
        )
        return f"@{name}"

    def match(self, kind, inbound, version):
        ip, negation = "ip6" if version == 6 else "ip", "!= " * self.sometimes(0.25)
        peer, own = ("s", "d") if inbound else ("d", "s")
        way, some = "i" if inbound else "o", self.some
        pairs = (f"{each} . {self.pick(LOCAL_PORTS)}" for each in some(SINGLE[version]))
        spans = (f"{each} . {self.ports()}" for each in some(APART[version]))
        return {
            "port": lambda: f"udp {own}port {negation}{self.ports()}",
            "ports": lambda: f"th {own}port {negation}{{ {self.pick(LOCAL_PORTS)}, 100-200 }}",
            "both ports": lambda: (
                f"udp {peer}port {self.peer_port(inbound)} udp {own}port {self.pick(LOCAL_PORTS)}"
            ),
            "peer port": lambda: f"udp {peer}port {negation}{self.peer_port(inbound)}",
            "compare": lambda: f"udp {own}port {self.pick(['<', '<=', '>', '>='])} 9001",
            "network": lambda: f"{ip} {peer}addr {negation}{self.pick(NETWORKS[version])}",
            "list": lambda: f"{ip} {peer}addr {negation}{{ {', '.join(some(APART[version]))} }}",
            "set": lambda: (
                f"{ip} {peer}addr {negation}{self.address_set(version, some(APART[version]))}"
            ),
            "hash": lambda: (
                f"{ip} {peer}addr {negation}{self.address_set(version, some(SINGLE[version]), '')}"
            ),
            "pairs": lambda: f"{ip} {peer}addr . udp {own}port {negation}{{ {', '.join(pairs)} }}",
            "spans": lambda: f"{ip} {peer}addr . udp {own}port {{ {', '.join(spans)} }}",
            "own": lambda: f"{ip} {own}addr {negation}{self.pick(OWN[version])}",
            "link": lambda: (
                f"{way}if{self.pick(['', 'name'])} {negation}{self.pick(['lo', 'IFACE'])}"
            ),
            "state": lambda: f"ct state {self.pick(STATES)}",
            "type": lambda: f"fib daddr type {negation}{self.pick(['local', 'multicast'])}",
            "family": lambda: f"meta nfproto ipv{version}",
            "protocol": lambda: (
                f"meta l4proto {negation}{self.pick(['tcp', 'udp', '{ tcp, udp }'])}"
            ),
            "length": lambda: f"udp length > {self.chance.randint(17, 22)}",
            "mark": lambda: f"meta mark {negation}1",
        }[kind]()

    def rule(self, inbound, depth):
        kinds = ["port"] * 4 + ["network"] * 3 + ["state", "link"] * 2
        kinds += ["ports", "both ports", "peer port", "compare", "list", "set", "hash", "pairs"]
        kinds += ["spans", "own", "type", "family", "protocol", "length", "mark"]
        version, own = self.pick([4, 6]), "d" if inbound else "s"
        chosen = list(dict.fromkeys(self.some(kinds)))
        if "protocol" in chosen:  # nft refuses a protocol beside another's fields
            chosen = [each for each in chosen if each in ("protocol", "network", "state", "link")]
        matches = " ".join(self.match(each, inbound, version) for each in chosen)
        kind, target = self.action(inbound, depth)
        if "protocol" in chosen and kind == "limit":
            kind = "drop"
        if self.sometimes(0.15) and "protocol" not in chosen:
            ip, peer = "ip6" if version == 6 else "ip", "s" if inbound else "d"
            key, keys = self.pick(
                [
                    (f"{ip} {peer}addr", APART[version]),
                    (f"udp {own}port", list(LOCAL_PORTS)),
                    ("ct state", ["new", "established", "invalid"]),
                    (
                        f"{ip} {peer}addr . udp {own}port",
                        [f"{each} . 9000" for each in SINGLE[version]],
                    ),
                ]
            )
            verdicts = [
                "accept",
                "drop",
                "return",
                "continue",
                *[f"{kind} {target}"] * 3 * bool(target),
            ]
            elements = ", ".join(f"{each} : {self.pick(verdicts)}" for each in self.some(keys))
            return f"{matches * self.sometimes(0.5)} {key} vmap {{ {elements} }}"
        action = {
            "limit": f"udp {own}port 9000-9001 limit rate 1/hour burst 3 packets accept",
            "mark": "meta mark set 1",
            "log": "log group 7",
            "reject": "reject" if inbound else "drop",
        }.get(kind, f"{kind} {target or ''}")
        return f"{matches} {'counter' * self.sometimes(0.3)} {action}"

    def nat(self):
        version = self.pick([4, 6])
        ip = "ip6" if version == 6 else "ip"
        source, service = self.match("network", True, version), self.pick(SERVICE_PORTS)
        peers, one = self.match("network", False, version), f"{ip} daddr {SINGLE[version][1]}"
        dnat, snat = f"dnat {ip} to {NAT_TARGET[version]}", f"snat {ip} to {NAT_SOURCE[version]}"
        hook, rule = self.pick(
            [
                ("prerouting", f"{source} fib daddr type local udp dport 9000 redirect to :9001"),
                ("prerouting", "udp dport 53 redirect to :9001"),
                ("output", f"{one} udp dport {service} {dnat}"),
                ("output", f"{one} udp sport 9000 {dnat}"),
                ("postrouting", f"oifname IFACE {peers} {snat}"),
                ("postrouting", "ip saddr 172.17.0.0/16 masquerade"),
            ]
        )
        return f"chain translate {{ type nat hook {hook} priority -100; {rule}; }}"

    def write(self, with_nat):
        chains = []
        for inbound in True, False:
            for depth in reversed(range(CHAINS)):
                rules = "\n".join(self.chain(inbound, depth))
                chains.append(f"chain {'in' if inbound else 'out'}{depth} {{\n{rules}\n}}")
        for number, hook in enumerate(
            self.pick(list(HOOKS) + ["input"] * 3) for _ in range(self.chance.randint(1, 3))
        ):
            policy = "drop" if self.sometimes(0.25 if HOOKS[hook] else 0.1) else "accept"
            rules = "\n".join(self.chain(HOOKS[hook], -1, hook))
            head = f"type filter hook {hook} priority {number}; policy {policy};"
            chains.append(f"chain base{number} {{ {head}\n{rules}\n}}")
        if self.sometimes(0.1):
            hook, own = self.pick([("prerouting", "d"), ("output", "s")])
            chains.append(
                f"chain raw {{ type filter hook {hook} priority raw; udp {own}port 9000 notrack; }}"
            )
        if self.sometimes(0.1):
            rule = f"{self.match('network', True, self.pick([4, 6]))} udp dport {self.ports()} drop"
            chains.append(
                f"chain wire {{ type filter hook ingress device IFACE priority 0; {rule}; }}"
            )
        if with_nat:
            chains.append(self.nat())
        body = "\n".join(self.sets + chains)
        return f"flush ruleset\ntable inet t {{\n{body}\n}}\n"


class _Iptables(_Writer):
    stateful = "-m conntrack --ctstate RELATED,ESTABLISHED -j ACCEPT"

    def __init__(self, chance, version):
        super().__init__(chance)
        self.version = version

    def match(self, kind, inbound):
        negation, version = "! " * self.sometimes(0.25), self.version
        peer, own = ("s", "d") if inbound else ("d", "s")
        span = "-".join(SINGLE[version][1:3])
        states, link = self.pick(STATES).upper(), self.pick(["lo", "IFACE", "l+", "docker0"])
        return {
            "port": f"-m udp {negation}--{own}port {self.ports().replace('-', ':')}",
            "ports": f"-m multiport {negation}--{own}ports 22,{self.pick(LOCAL_PORTS)},100:200",
            "peer port": f"-m udp {negation}--{peer}port {self.peer_port(inbound)}",
            "network": f"{negation}-{peer} {self.pick(NETWORKS[version])}",
            "span": f"-m iprange {negation}--{'src' if inbound else 'dst'}-range {span}",
            "own": f"{negation}-{own} {self.pick(OWN[version])}",
            "link": f"{negation}-{'i' if inbound else 'o'} {link}",
            "state": self.pick(
                [f"-m conntrack {negation}--ctstate {states}", f"-m state --state {states}"]
            ),
            "type": f"-m addrtype {negation}--dst-type {self.pick(['LOCAL', 'MULTICAST'])}",
            "cast": f"-m pkttype {negation}--pkt-type multicast"
            if inbound
            else "-m comment --comment out",
            "length": f"-m length --length 0:{self.chance.randint(37, 42) + 20 * (version == 6)}",
            "mark": f"-m mark {negation}--mark 1/1",
        }[kind]

    def rule(self, inbound, depth):
        kinds = ["port"] * 4 + ["network"] * 3 + ["state", "link"] * 2
        kinds += ["ports", "peer port", "span", "own", "type", "cast", "length", "mark"]
        matches = " ".join(self.match(each, inbound) for each in dict.fromkeys(self.some(kinds)))
        kind, target = self.action(inbound, depth)
        own, limit = "d" if inbound else "s", "-m limit --limit 1/hour --limit-burst 3"
        action = {
            "jump": f"-j {target}",
            "goto": f"-g {target}",
            "limit": f"-m multiport --{own}ports 9000,9001 {limit} -j ACCEPT",
            "mark": "-j MARK --set-mark 1",
            "log": "-j NFLOG --nflog-group 7",
        }.get(kind, f"-j {kind.upper()}")
        return (
            f"-p udp {matches} {action}" if self.sometimes(0.9) else "-p tcp --dport 9000 -j DROP"
        )

    def write(self, with_nat):
        lines, rules = ["*filter"], []
        for name, inbound in ("INPUT", True), ("OUTPUT", False):
            lines.append(
                f":{name} {'DROP' if self.sometimes(0.2 if inbound else 0.05) else 'ACCEPT'} [0:0]"
            )
            rules += [f"-A {name} {each}" for each in self.chain(inbound, -1, name)] * (
                inbound or self.sometimes(0.5)
            )
            for depth in range(CHAINS):
                lines.append(f":{(own := ('in' if inbound else 'out') + str(depth))} - [0:0]")
                rules += (f"-A {own} {each}" for each in self.chain(inbound, depth))
        version, service = self.version, self.pick(SERVICE_PORTS)
        sources, peers = self.match("network", True), self.match("network", False)
        one = f"-d {SINGLE[version][1]} --dport {service}"
        translations = [
            f"-A PREROUTING -p udp --dport 9000 {sources} -j REDIRECT --to-ports 9001",
            f"-A OUTPUT -p udp {one} -j DNAT --to {NAT_TARGET[version]}",
            f"-A POSTROUTING -o IFACE {peers} -j SNAT --to {NAT_SOURCE[version]}",
        ]
        nat = [self.pick(translations)] * with_nat
        return "\n".join([*lines, *rules, "COMMIT", "*nat", *nat, "COMMIT", ""])


def random_ruleset(chance, tool, with_nat):
    if tool == "nft":
        return Ruleset(tool, {"nft": _Nft(chance).write(with_nat)})
    programs = {4: f"{tool}-restore", 6: f"{tool.replace('ip', 'ip6')}-restore"}
    return Ruleset(
        tool, {name: _Iptables(chance, each).write(with_nat) for each, name in programs.items()}
    )
