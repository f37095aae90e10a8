"""Reads the nftables ruleset over netlink, with what iptables-nft wrote. Needs CAP_NET_ADMIN."""

import errno
import functools
import math
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Final

from tiled.firewall import rules
from tiled.firewall.expressions import Attributes, Decoder, items_of, number_of, text_of
from tiled.firewall.rules import MAX_RULES, Chain, Hook, Packets, Rule, Ruleset, Table, Unreadable
from tiled.firewall.sets import NftSet
from tiled.host.netfilter import NETLINK_NETFILTER, NFGENMSG, attributes_of
from tiled.host.netlink import HEADER, Interrupted, Netlink, attribute, attributes

MAX_SET_BYTES: Final = 16 << 20  # of all sets together, as the kernel lists them

# From linux/netfilter/nfnetlink.h and nf_tables.h.
NFNLGRP_NFTABLES: Final = 7
GET_TABLE, GET_CHAIN, GET_RULE, GET_SET, GET_ELEMENTS, GET_GENERATION = (
    10 << 8 | kind for kind in (1, 4, 7, 10, 13, 16)
)
TABLE: Final = 1  # the attribute that names it, in every message
TABLE_FLAGS, DORMANT = 2, 1
CHAIN_NAME, CHAIN_HOOK, CHAIN_POLICY, CHAIN_TYPE = 3, 4, 5, 7
HOOK_NUMBER, HOOK_PRIORITY, HOOK_DEVICE, HOOK_DEVICES, DEVICE_PREFIX = 1, 2, 3, 4, 2
RULE_CHAIN, RULE_HANDLE, RULE_EXPRESSIONS = 2, 3, 4
SET_NAME, SET_FLAGS, SET_KEY_LENGTH, ELEMENTS = 2, 3, 5, 3
SET_INTERVAL: Final = 0x4
# The bridge and arp families see nothing that the fast path takes from them.
FAMILIES: Final = {1: "inet", 2: "ip", 5: "netdev", 10: "ip6"}
IP_HOOKS: Final[dict[int, Hook]] = {
    0: "prerouting",
    1: "input",
    3: "output",
    4: "postrouting",
    5: "ingress",
}
NETDEV_HOOKS: Final[dict[int, Hook]] = {0: "ingress", 1: "egress"}

TableKey = tuple[int, bytes]  # the family and the name
SetKey = tuple[TableKey, bytes]
Stamp = tuple[bytes, ...]
RawRules = list[tuple[bytes, bytes]]  # each one's handle and expressions


def stamp_of(kernel: Netlink) -> Stamp:
    """A value that changes with the ruleset. Empty on a kernel without nftables."""
    try:
        (answer,) = kernel.request(GET_GENERATION, NFGENMSG.pack(0))
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        return ()
    # A table that goes with the process that owns it leaves the generation as it is.
    return attributes_of(answer)[1], *kernel.dump(GET_TABLE, NFGENMSG.pack(0))


def _devices(hook: Attributes) -> Iterator[str]:
    if HOOK_DEVICE in hook:
        yield text_of(hook[HOOK_DEVICE])
    listed = hook.get(HOOK_DEVICES, b"")
    is_prefix = DEVICE_PREFIX in attributes(listed)  # then take them all as prefixes
    yield from (text_of(each) + "*" * is_prefix for each in items_of(listed))


class Reading:
    """The ruleset at one moment. Raises Interrupted if it changes meanwhile, and Unreadable."""

    def __init__(self, earlier: "Reading | None" = None) -> None:
        self._tables: dict[TableKey, Table] = {}
        self._rules: defaultdict[tuple[int, bytes, bytes], RawRules] = defaultdict(list)
        self._sets: dict[SetKey, NftSet] = {}
        self._decoders: dict[tuple[Packets, str], Decoder] = {}
        for key, old in earlier._decoders.items() if earlier else ():
            self._decoders.setdefault(key, Decoder(*key)).inherit(old)
        self._began = time.monotonic()
        with Netlink(NETLINK_NETFILTER) as kernel:
            self.stamp = stamp_of(kernel)
            for message in self.stamp[1:]:
                family, found = message[HEADER.size], attributes_of(message)
                if family in FAMILIES and not number_of(found, TABLE_FLAGS) & DORMANT:
                    table = Table(FAMILIES[family], text_of(found[TABLE]))
                    self._tables[family, found[TABLE]] = table
            every_rule = self._read_tables(kernel, earlier) if self._tables else b""
            if stamp_of(kernel) != self.stamp:
                raise Interrupted(errno.EINTR, "the ruleset changed while it was being read")
        self.ruleset = Ruleset.of(
            self._tables.values(), lambda name: b"\0%b\0" % name in every_rule
        )

    def expiry(self) -> float:
        """When an element that was looked at times out, which the kernel does not announce."""
        return self._began + min((each.lifetime for each in self._sets.values()), default=math.inf)

    def _listed(self, kernel: Netlink, kind: int) -> Iterator[tuple[TableKey, Attributes]]:
        for message in kernel.stream(kind, NFGENMSG.pack(0)):
            found = attributes_of(message)
            if (key := (message[HEADER.size], found[TABLE])) in self._tables:
                yield key, found

    def _read_rules(self, kernel: Netlink) -> bytes:
        """Returns all their expressions."""
        every: list[bytes] = []
        for (family, table), found in self._listed(kernel, GET_RULE):
            if len(every) == MAX_RULES:
                raise Unreadable(f"nftables has more than {MAX_RULES:,} rules")
            every.append(found.get(RULE_EXPRESSIONS, b""))
            self._rules[family, table, found[RULE_CHAIN]].append((found[RULE_HANDLE], every[-1]))
        return b"".join(every)

    def _decode(self, family: str, raw: RawRules, packets: Packets) -> list[Rule]:
        if (packets, family) not in self._decoders:
            self._decoders[packets, family] = Decoder(packets, family)
        steps_of = self._decoders[packets, family].steps_of
        return [
            Rule(steps, position, int.from_bytes(handle))
            for position, (handle, expressions) in enumerate(raw, 1)
            if (steps := steps_of(expressions))
        ]

    def _read_chains(self, kernel: Netlink) -> None:
        for key, found in self._listed(kernel, GET_CHAIN):
            table, raw = self._tables[key], self._rules.get((*key, found[CHAIN_NAME]), [])
            decode = functools.partial(self._decode, table.family, raw)
            chain = Chain(table, text_of(found[CHAIN_NAME]), decode)
            table.chains[chain.name] = chain
            if CHAIN_HOOK in found and (raw or not number_of(found, CHAIN_POLICY)):
                hook = attributes(found[CHAIN_HOOK])
                hooks = NETDEV_HOOKS if table.family == "netdev" else IP_HOOKS
                chain.hook = hooks.get(number_of(hook, HOOK_NUMBER))
                chain.priority = int.from_bytes(hook[HOOK_PRIORITY], signed=True)
                chain.policy = rules.ACCEPT if number_of(found, CHAIN_POLICY) else rules.DROP
                chain.is_nat = text_of(found[CHAIN_TYPE]) == "nat"
                chain.devices = tuple(_devices(hook))

    def _filled_by_packets(self) -> set[SetKey]:
        """The sets that rules add to. No message tells of such an element."""
        return {
            ((family, table), attributes(expression[2])[1])
            for (family, table, _), raw in self._rules.items()
            for _, expressions in raw
            if b"dynset\0" in expressions
            for expression in map(attributes, items_of(expressions))
            if expression[1] == b"dynset\0"
        }

    def _read_sets(self) -> dict[SetKey, NftSet]:
        room, sets = MAX_SET_BYTES, {}
        with Netlink(NETLINK_NETFILTER) as kernel:
            for key, found in list(self._listed(kernel, GET_SET)):
                names, lists = attribute(TABLE, key[1]) + attribute(SET_NAME, found[SET_NAME]), []
                for message in kernel.stream(GET_ELEMENTS, NFGENMSG.pack(key[0]) + names):
                    lists.append(attributes_of(message).get(ELEMENTS, b""))
                    if (room := room - len(lists[-1])) < 0:
                        raise Unreadable(f"nftables has over {MAX_SET_BYTES >> 20} MiB of sets")
                has_intervals = bool(number_of(found, SET_FLAGS) & SET_INTERVAL)
                sets[key, found[SET_NAME]] = NftSet(
                    number_of(found, SET_KEY_LENGTH), has_intervals, lists
                )
        return sets

    def _read_tables(self, kernel: Netlink, earlier: "Reading | None") -> bytes:
        """Returns the expressions of all rules."""
        with ThreadPoolExecutor(1) as helper:  # the kernel takes as long over sets as we over rules
            sets = helper.submit(self._read_sets)
            every_rule = self._read_rules(kernel)
            self._read_chains(kernel)
        unknowable = self._filled_by_packets() if b"dynset\0" in every_rule else set()
        for key, new in sets.result().items():
            old = earlier._sets.get(key) if earlier else None
            self._sets[key] = (
                old if old and old.lifetime == math.inf and new.is_same_as(old) else new
            )
            self._sets[key].is_known = key not in unknowable
            self._tables[key[0]].sets[text_of(key[1])] = self._sets[key]
        return every_rule
