"""Random routing set-ups, changes to them, and questions about them.

Addresses come from small pools, so that prefixes nest and collide. The kernel refuses some of the
commands, which is fine: whatever it ends up with is what the mirror must show.
"""

import ipaddress
from typing import NamedTuple

LINKS = range(4)
TABLES = ("main",) * 5 + ("10", "11", "1000")
REFUSALS = ("blackhole", "unreachable", "prohibit", "throw")
GATEWAYS = (2, 3, 4)
NEXTHOPS = {4: range(1, 5), 6: range(11, 14)}  # for routes; the last is a group
# An IPv6 next hop that is also used alone takes its source from whichever route came first.
MEMBERS = {4: range(1, 4), 6: range(14, 16)}
GROUPS = {4: ("239.1.2.3", "232.200.0.9", "224.0.0.1", "224.0.0.9"), 6: ("ff05::7", "ff02::1")}


class Question(NamedTuple):
    destination: str
    source: str | None
    interface: str | None
    tos: int


def on_link(version, link, host):
    return f"10.{link}.0.{host}" if version == 4 else f"2001:db8:{link + 1}::{host}"


def subnet(version):
    return 24 if version == 4 else 64


class RandomHost:
    """With `odd`, it also uses features that the fast path leaves to the kernel."""

    def __init__(self, random, odd):
        self.random, self.odd, self.added, self.defaults = random, odd, [], 0
        self.far = {4: self._relatives("172.20.0.0", 32), 6: self._relatives("2001:db8:f::", 128)}

    def _relatives(self, first, bits):
        found = [int(ipaddress.ip_address(first))]
        for _ in range(40):
            spread = self.random.randrange(1, bits * 3 // 4)
            found.append(self.random.choice(found) ^ self.random.getrandbits(spread))
        kind = ipaddress.IPv4Address if bits == 32 else ipaddress.IPv6Address
        return [str(kind(number)) for number in found]

    def chance(self, probability):
        return self.random.random() < probability

    def maybe(self, probability, text):
        return f" {text}" if self.chance(probability) else ""

    def pick(self, *choices):
        return self.random.choice(choices)

    def address(self, version):
        if self.chance(0.75):
            return self.pick(*self.far[version])
        return on_link(version, self.pick(*LINKS), self.pick(1, 2, 3, 9, 77, 255))

    def own(self, version):
        return on_link(version, self.pick(*LINKS), 9 if self.chance(0.1) else 1)

    def prefix(self, version, address=None):
        bits = 32 if version == 4 else 128
        length = self.pick(0, bits, *(self.random.randint(bits // 4, bits) for _ in range(7)))
        return str(ipaddress.ip_network((address or self.address(version), length), strict=False))

    def hop(self, version, link=None):
        link = self.pick(*LINKS) if link is None else link
        if self.chance(0.12):
            return f"via {'inet6 ' if version == 4 else ''}fe80::{self.pick(*GATEWAYS)} dev e{link}"
        return f"via {on_link(version, link, self.pick(*GATEWAYS))} dev e{link}"

    def furnish(self, link):
        """All that a link loses by going down."""
        yield f"link set e{link} up"
        for version in (4, 6):
            yield f"address replace {on_link(version, link, 1)}/{subnet(version)} dev e{link}"
        known = [on_link(version, link, host) for version in (4, 6) for host in GATEWAYS]
        known += [f"fe80::{host}" for host in GATEWAYS] + self.far[4][:20] + self.far[6][:20]
        for number, address in enumerate(known):
            yield f"neigh replace {address} dev e{link} lladdr 02:00:00:00:0{link}:{number:02x}"

    def set_up(self):
        for link in LINKS:
            yield f"link add e{link} mtu {self.pick(1500, 1400, 9000)} type veth peer name p{link}"
            yield f"link set p{link} addrgenmode none up"
            yield from self.furnish(link)
        for make, most in ((self.extra_address, 6), (self.nexthop, 24), (self.route, 90)):
            for _ in range(self.random.randint(most // 3, most)):
                yield from make(self.pick(4, 6))
        for _ in range(self.pick(0, 3, 10)):
            yield from self.rule(self.pick(4, 6))

    def change(self):
        makers = (self.route,) * 10 + (self.undo,) * 6 + (self.rule, self.nexthop, self.neighbour)
        if self.chance(0.5):  # these cause a rebuild, which would hide a wrong edit in place
            makers += (self.link, self.link, self.extra_address, self.lose_address)
        for _ in range(self.random.randint(1, 20)):
            yield from self.pick(*makers)(self.pick(4, 6))

    def extra_address(self, version):
        link = self.pick(*LINKS)
        if version == 4:
            choices = [f"10.{link}.0.9/24", f"10.{link}.0.9/30", f"10.{link}.1.1/24"]
            choices += [f"169.254.{link}.1/24 scope link", f"10.{link}.2.1 peer 10.{link}.0.4/32"]
        else:
            choices = [f"{on_link(6, link, 9)}/{self.pick(64, 126)}", f"fd00:{link + 1}::1/64"]
            choices += [f"2001:db8:f:{link + 1}::1/64 noprefixroute", f"fec0:{link + 1}::1/64"]
            choices = [choice + self.maybe(0.3, "preferred_lft 0") for choice in choices]
        address = self.pick(*choices)
        yield f"address add {address} dev e{link}"
        self.added.append(f"address del {address.split()[0]} dev e{link}")

    def lose_address(self, version):
        link = self.pick(*LINKS)
        yield f"address del {on_link(version, link, 1)}/{subnet(version)} dev e{link}"
        if self.chance(0.6):
            yield from self.furnish(link)

    def link(self, _):
        link, what = self.pick(*LINKS), self.random.randrange(6)
        if what == 0:
            yield f"link set e{link} mtu {self.pick(1300, 1500, 4000)}"
        elif what == 1:
            yield f"link set {self.pick('e', 'p')}{link} down"
        else:
            if what == 2:
                yield f"link set e{link} down"
            elif what == 3:
                yield f"link del e{link}"
                yield f"link add e{link} type veth peer name p{link}"
            yield f"link set p{link} addrgenmode none up"
            yield from self.furnish(link)

    def neighbour(self, version):
        link = self.pick(*LINKS)
        name = f"{on_link(version, link, self.pick(*GATEWAYS))} dev e{link}"
        mac = f"02:01:00:00:00:{self.random.randrange(256):02x}"
        yield self.pick(f"neigh del {name}", *[f"neigh replace {name} lladdr {mac}"] * 3)

    def nexthop(self, version):
        *singles, group = NEXTHOPS[version]
        link, identity = self.pick(*LINKS), self.pick(*singles, *MEMBERS[version])
        if self.chance(0.3):
            members = self.random.sample(MEMBERS[version], 2)
            yield f"nexthop replace id {group} group {members[0]},{self.pick(1, 3)}/{members[1]}"
        elif self.chance(0.1):
            yield f"nexthop del id {identity}"
        elif version == 4 and self.chance(0.2):
            yield f"nexthop replace id {identity} {self.pick('blackhole', f'dev e{link}')}"
        else:
            gateway = on_link(version, link, self.pick(*GATEWAYS))
            yield f"nexthop replace id {identity} via {gateway} dev e{link}"

    def route(self, version):
        prefix, metric = self.prefix(version), self.pick(1, 1, 5, 20)
        table = self.pick(*TABLES, *["default", "local"] * self.odd)
        if self.added and self.chance(0.3):  # a prefix that is there already
            old = self.pick(*self.added).split()
            if old[0] == "route" and (":" in old[2]) == (version == 6):
                prefix, table = old[2], old[4]
        if prefix == "0.0.0.0/0" and not self.odd:
            self.defaults = metric = self.defaults + 1
        name = f"{prefix} table {table} metric {metric}"
        if version == 4 and self.chance(0.05) and (self.odd or prefix != "0.0.0.0/0"):
            name += " tos 0x10"
        verb = self.pick("add", "add", "replace", "replace", "append", "prepend")
        self.added.append(f"route del {name}")
        if self.chance(0.15):
            yield f"route {verb} {self.pick(*REFUSALS)} {name}"
            return
        options = self.maybe(0.15, f"src {self.own(version)}") + self.maybe(0.1, "hoplimit 9")
        options += self.maybe(0.15, f"mtu {self.pick(1280, 1290)}")
        if version == 6:
            options += self.maybe(0.2, f"pref {self.pick('low', 'high')}")
        if self.odd:
            options += self.maybe(0.05, "encap ip id 1 dst 10.0.0.2") + self.maybe(
                0.03, "mtu lock 1281"
            )
            if version == 6:
                options += self.maybe(0.05, f"from {self.prefix(6, self.own(6))}")
            if self.chance(0.05):
                yield f"route {verb} local {name} dev lo"
        hops = [self.hop(version) for _ in range(self.pick(2, 3))]
        several = " ".join(f"nexthop {hop} weight {self.pick(1, 2)}" for hop in hops)
        ways = [hops[0]] * 4 + [several, f"nhid {self.pick(*NEXTHOPS[version])}"] * 2
        way = self.pick(*ways, f"dev e{self.pick(*LINKS)}")
        if version == 6 and way != several and "via" not in way:
            # A dump hides such a route if it lies between the hops of a multipath route.
            name = f"{prefix} table {table} metric {metric + 1}"
            self.added.append(f"route del {name}")
        elif version == 6 and options:
            # Nor does it show what differs between those hops, so none is added to this route.
            verb, name = "replace", f"{prefix} table {table} metric {metric + 2}"
            self.added.append(f"route del {name}")
        if "nhid" in way:
            options = ""  # the kernel uses the metrics of whichever route used the object first
        yield f"route {verb} {name}{options} {way}"
        if way == several:
            self.added.append(f"route del {name} {hops[1]}")

    def rule(self, version):
        everywhere = "0.0.0.0/0" if version == 4 else "::/0"
        source = self.prefix(version, self.own(version)) if self.chance(0.5) else everywhere
        selectors = f"from {source}" + self.maybe(0.5, f"to {self.prefix(version)}")
        selectors += self.maybe(0.1, f"oif e{self.pick(*LINKS)}") + self.maybe(0.1, "tos 0x10")
        selectors += self.maybe(0.1, f"iif {self.pick('lo', 'e0')}")
        selectors += self.maybe(0.1, f"ipproto {self.pick('udp', 'tcp')}")
        if self.odd:
            selectors += self.maybe(0.4, self.pick("fwmark 1", "dport 1-500", "uidrange 7-7"))
        priority = self.random.randint(1, 20)
        lookup = f"lookup {self.pick(*TABLES[4:])}" + self.maybe(0.2, "suppress_prefixlength 16")
        action = self.pick(
            *[lookup] * 12, *REFUSALS[:3], f"goto {priority + self.pick(1, 3)}", "nop"
        )
        inversion = self.maybe(0.1, "not")
        yield f"-{version} rule add priority {priority}{inversion} {selectors} {action}"
        self.added.append(f"-{version} rule del priority {priority}")

    def undo(self, _):
        if self.added:
            yield self.added.pop(self.random.randrange(len(self.added)))

    def question(self):
        version = self.pick(4, 6)
        destination = self.address(version)
        source = self.own(version) if self.chance(0.35) else None
        interface = f"e{self.pick(*LINKS)}" if self.chance(0.15) else None
        if self.chance(0.06):
            destination = self.pick(*GROUPS[version], *["fe80::2"] * (version == 6))
            if destination.startswith(("ff02", "fe80")):
                interface = f"e{self.pick(*LINKS)}"
        elif version == 6 and source:
            interface = None  # `ip route get` cannot ask as a socket that is bound to a link
        return Question(destination, source, interface, self.pick(0, 0, 0, 0x10))
