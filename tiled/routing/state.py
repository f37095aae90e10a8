"""All that the mirror knows but routes and neighbours: how it is dumped and published."""

import os
from typing import Final

from pyroute2.netlink.rtnl import RTM_GETADDR, RTM_GETLINK, RTM_GETRULE
from pyroute2.netlink.rtnl.fibmsg import fibmsg
from pyroute2.netlink.rtnl.ifaddrmsg import ifaddrmsg
from pyroute2.netlink.rtnl.ifinfmsg import ifinfmsg

from tiled.host.links import LinkInfo, parse_link
from tiled.host.netlink import Netlink
from tiled.routing import layout
from tiled.routing.host import IFA_F_HOMEADDRESS, IFA_F_OPTIMISTIC, Address, Host, parse_address
from tiled.routing.ipsec import Policy
from tiled.routing.messages import FAMILIES, encode, family_of
from tiled.routing.policy import (
    STOCK_RULES,
    nexthop_id,
    nexthop_members,
    nhmsg,
    parse_nexthops,
    parse_rules,
)
from tiled.routing.records import host_records, policy_records, word
from tiled.routing.tables import Tables
from tiled.routing.unannounced import Unannounced

RTM_GETNEXTHOP: Final = 106
RTEXT_FILTER_SKIP_STATS: Final = 8


class State:
    def __init__(self) -> None:
        self.links: dict[int, LinkInfo] = {}
        self.addresses: list[Address] = []
        self.rules: list[list[bytes] | None] = [None, None]  # None: no policy routing
        self.nexthops: dict[int, bytes] = {}
        self.policies: tuple[Policy, ...] = ()
        self.blind = False  # to IPsec policies
        self.host = Host()  # as last published
        self._label_secret = int.from_bytes(os.urandom(7))

    def load_links(self, netlink: Netlink) -> None:
        request = encode(ifinfmsg, {"IFLA_EXT_MASK": RTEXT_FILTER_SKIP_STATS})
        links = map(parse_link, netlink.dump(RTM_GETLINK, request))
        self.links = {link.index: link for link in links if link}

    def load_addresses(self, netlink: Netlink) -> None:
        dump = netlink.dump(RTM_GETADDR, encode(ifaddrmsg))
        self.addresses = [parse_address(each) for each in dump if family_of(each) in FAMILIES]

    def load_rules(self, netlink: Netlink) -> None:
        for index, family in enumerate(FAMILIES):
            self.rules[index] = netlink.dump_if_supported(
                RTM_GETRULE, encode(fibmsg, family=family)
            )

    def load_nexthops(self, netlink: Netlink) -> None:
        dump = netlink.dump(RTM_GETNEXTHOP, encode(nhmsg))
        self.nexthops = {nexthop_id(message): message for message in dump}

    def nexthops_with(self, member: int) -> list[int]:
        """A next-hop object, and the groups that it is in."""
        groups = (key for key, each in self.nexthops.items() if member in nexthop_members(each))
        return list({member, *groups})

    def publish(self, tables: Tables, unannounced: Unannounced) -> None:
        host = Host.of(self.links, self.addresses)
        for kind, records in host_records(host, unannounced.tuning_of).items():
            tables.replace(kind, records)
        rules = [None if dump is None else parse_rules(dump, host) for dump in self.rules]
        lists = [STOCK_RULES if each is None else b"".join(map(bytes, each)) for each in rules]
        tables.replace(layout.RULES, {(family, 0): each for family, each in enumerate(lists)})
        nexthops = parse_nexthops(self.nexthops.values())
        tables.replace(layout.NEXTHOP, {(key, 0): hops for key, hops in nexthops.items()})
        tables.replace(layout.POLICIES, policy_records(self.policies))

        members, exceptions = unannounced.members, unannounced.exceptions
        tables.replace(layout.MEMBER, dict.fromkeys(members or (), b""))
        tables.replace(layout.EXCEPTION, {(0, to): word(mtu) for to, mtu in exceptions.items()})
        tables.put(layout.LABELS, 0, 0, unannounced.labels)
        settings = layout.Settings(
            **unannounced.defaults._asdict(),
            label_secret=self._label_secret,
            blind=self.blind,
            all_groups=members is None,
            odd_sources=any(
                len(address.address) == 16
                and address.flags & (IFA_F_OPTIMISTIC | IFA_F_HOMEADDRESS)
                for address in host.addresses
            ),
            stock_rules=lists[layout.IPV4] == STOCK_RULES,
            source_rules=any(rule.source.mask_high for rule in rules[layout.IPV6] or ()),
        )
        tables.put(layout.SETTINGS, 0, 0, bytes(settings))
        self.host = host
