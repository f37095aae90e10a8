"""Routing rules, next-hop objects and address labels, from netlink messages to records."""

import functools
import os
from collections.abc import Iterable
from typing import Any, Final

from pyroute2.netlink import nlmsg
from pyroute2.netlink.rtnl.fibmsg import fibmsg

from tiled.routing.host import WORD, Host, number, packed
from tiled.routing.layout import (
    FR_ACT_GOTO,
    FR_ACT_NOP,
    FR_ACT_TO_TBL,
    LOOPBACK_INDEX,
    RT_TABLE_DEFAULT,
    RT_TABLE_LOCAL,
    RT_TABLE_MAIN,
    Hop,
    Label,
    Prefix,
    RuleRecord,
)
from tiled.routing.messages import decode

FIB_RULE_INVERT, FIB_RULE_IIF_DETACHED, FIB_RULE_OIF_DETACHED = 0x2, 0x8, 0x10
FIB_RULE_FIND_SADDR: Final = 0x10000
# Anything else, such as a mark (which a firewall may set), a port or a user, makes a rule partial.
UNDERSTOOD: Final = {
    f"FRA_{name}"
    for name in (
        *("DST", "SRC", "IIFNAME", "OIFNAME", "IP_PROTO", "TUN_ID", "L3MDEV", "SUPPRESS_PREFIXLEN"),
        *("TABLE", "GOTO", "PRIORITY", "FLOW", "PROTOCOL", "PAD"),
    )
}
STOCK_RULES: Final = b"".join(
    bytes(RuleRecord(target=table, suppress=-1, action=FR_ACT_TO_TBL))
    for table in (RT_TABLE_LOCAL, RT_TABLE_MAIN, RT_TABLE_DEFAULT)
)
GROUP_MEMBER_BYTES: Final = 8  # struct nexthop_grp


class nhmsg(nlmsg):  # type: ignore[misc]
    fields = (("family", "B"), ("scope", "B"), ("protocol", "B"), ("reserved", "B"), ("flags", "I"))
    nla_map = (
        (1, "NHA_ID", "uint32"),
        (2, "NHA_GROUP", "cdata"),
        (4, "NHA_BLACKHOLE", "flag"),
        (5, "NHA_OIF", "uint32"),
        (6, "NHA_GATEWAY", "cdata"),
        (8, "NHA_ENCAP", "cdata"),
    )


class ifaddrlblmsg(nlmsg):  # type: ignore[misc]
    fields = (
        *(("family", "B"), ("reserved", "B"), ("length", "B"), ("flags", "B")),
        *(("index", "I"), ("sequence", "I")),
    )
    nla_map = ((1, "IFAL_ADDRESS", "ip6addr"), (2, "IFAL_LABEL", "uint32"))


def prefix(address: bytes, length: int) -> Prefix:
    if length == 0:
        return Prefix()
    value, mask = number(address), -1 << 8 * len(address) - length
    return Prefix(high=value >> 64, low=value & WORD, mask_high=mask >> 64, mask_low=mask & WORD)


@functools.lru_cache(maxsize=4096)
def _decoded(kind: type[nlmsg], message: bytes) -> Any:
    return decode(kind, message)


def _rule(rule: Any, host: Host, positions: dict[int, int]) -> RuleRecord:
    def selector(name: str, length: int) -> Prefix:
        return prefix(packed(rule.get_attr(name)), length) if length else Prefix()

    suppress = rule.get_attr("FRA_SUPPRESS_PREFIXLEN")
    record = RuleRecord(
        destination=selector("FRA_DST", rule["dst_len"]),
        source=selector("FRA_SRC", rule["src_len"]),
        target=rule.get_attr("FRA_TABLE") or rule["table"],
        suppress=-1 if suppress is None else suppress,
        action=rule["action"],
        tos=rule["tos"],
        protocol=rule.get_attr("FRA_IP_PROTO") or 0,
        inverted=bool(rule["flags"] & FIB_RULE_INVERT),
        partial=any(attribute[0] not in UNDERSTOOD for attribute in rule["attrs"]),
        never=bool(
            rule["flags"] & (FIB_RULE_IIF_DETACHED | FIB_RULE_OIF_DETACHED)
            or rule.get_attr("FRA_TUN_ID")
            or rule.get_attr("FRA_L3MDEV")
        ),
    )
    if rule["flags"] & FIB_RULE_FIND_SADDR:
        record.source, record.partial = Prefix(), True
    for attribute in ("FRA_IIFNAME", "FRA_OIFNAME"):
        if name := rule.get_attr(attribute):
            if (link := host.named(os.fsdecode(name))) is None:
                record.partial = True  # one of a link's alternative names
            elif attribute == "FRA_OIFNAME":
                record.interface = link.index
            elif link.index != LOOPBACK_INDEX:  # where the host's own packets come from
                record.never = True
    if record.action == FR_ACT_GOTO:
        record.target = positions.get(rule.get_attr("FRA_GOTO"), 0)
        record.action = FR_ACT_GOTO if record.target else FR_ACT_NOP
    return record


def parse_rules(messages: list[bytes], host: Host) -> list[RuleRecord]:
    """The rules of one family."""
    rules = [_decoded(fibmsg, message) for message in messages]
    positions: dict[int, int] = {}
    for position, rule in enumerate(rules):
        positions.setdefault(rule.get_attr("FRA_PRIORITY") or 0, position)
    return [_rule(rule, host, positions) for rule in rules]


def nexthop_id(message: bytes) -> int:
    return int(_decoded(nhmsg, message).get_attr("NHA_ID"))


def nexthop_members(message: bytes) -> dict[int, int]:
    """The weight of each member of a group, by id. A single next hop is its own member."""
    group = _decoded(nhmsg, message).get_attr("NHA_GROUP") or b""
    members = (group[at : at + 6] for at in range(0, len(group), GROUP_MEMBER_BYTES))
    weights = {
        int.from_bytes(member[:4], "little"): min(int.from_bytes(member[4:], "little") + 1, 0xFFFF)
        for member in members
    }
    return weights or {nexthop_id(message): 1}


def parse_nexthops(messages: Iterable[bytes]) -> dict[int, bytes]:
    """The hops of each object that we model."""
    by_id = {nexthop_id(message): message for message in messages}

    def hop(member: int, weight: int) -> bytes | None:
        nexthop = _decoded(nhmsg, by_id[member]) if member in by_id else None
        if nexthop is None or nexthop.get_attr("NHA_ENCAP") is not None:
            return None
        if nexthop.get_attr("NHA_BLACKHOLE"):
            return b""
        gateway, link = number(nexthop.get_attr("NHA_GATEWAY") or b""), nexthop.get_attr("NHA_OIF")
        return link and bytes(Hop(high=gateway >> 64, low=gateway & WORD, link=link, weight=weight))

    found = {}
    for identity, message in by_id.items():
        hops = [hop(*member) for member in nexthop_members(message).items()]
        if None not in hops:
            found[identity] = b"".join(filter(None, hops))
    return found


def parse_label(message: bytes) -> bytes:
    label = _decoded(ifaddrlblmsg, message)
    covered = prefix(packed(label.get_attr("IFAL_ADDRESS")), label["length"])
    return bytes(Label(prefix=covered, link=label["index"], label=label.get_attr("IFAL_LABEL")))
