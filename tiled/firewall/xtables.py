"""The matches and targets of iptables, from their structures in linux/netfilter/xt_*.h.

iptables-legacy and iptables-nft hand the kernel the same ones.
"""

import struct
from collections.abc import Callable, Iterator
from typing import Final

from tiled.firewall import ranges, rules
from tiled.firewall.ranges import Ranges, between
from tiled.firewall.rules import MAYBE, NEVER, Action, Fib, Step, Test, native

RTN_LOCAL, RTN_MULTICAST = 2, 5
NONZERO: Final[Ranges] = [1, ranges.TOP]

# They hold only for another protocol, or with an IPv6 extension header, which no fast frame has.
ABSENT: Final = frozenset(
    ["tcp", "icmp", "icmp6", "sctp", "dccp", "esp", "ah", "mh", "rt", "frag", "hbh", "dst", "srh"]
)
# They change nothing, and test what differs from packet to packet or is never announced.
UNPREDICTABLE: Final = frozenset(
    [
        "bpf",
        "cgroup",
        "cpu",
        "devgroup",
        "dscp",
        "ecn",
        "eui64",
        "hl",
        "ipv6header",
        "ipvs",
        "length",
        "mac",
        "owner",
        "physdev",
        "realm",
        "set",
        "string",
        "time",
        "tos",
        "ttl",
        "u32",
    ]
)
OF_THE_FLOW: Final = frozenset(("connbytes", "connmark", "helper"))
LIMITS: Final = frozenset(
    ["connlimit", "hashlimit", "limit", "nfacct", "quota", "recent", "statistic"]
)
TARGETS: Final = {
    "REJECT": rules.REJECT,
    "NOTRACK": rules.NOTRACK,
    "NFQUEUE": Action("opaque", "queues them for a program"),
    **dict.fromkeys(("LOG", "NFLOG", "TRACE", "AUDIT"), rules.LOG),
    **dict.fromkeys(("DNAT", "REDIRECT", "NETMAP"), rules.DNAT),
    **dict.fromkeys(("SNAT", "MASQUERADE"), rules.SNAT),
    **dict.fromkeys(("MARK", "CONNMARK", "DSCP", "TOS", "TTL", "HL", "CLASSIFY"), rules.CHANGE),
}


def inverted_if(invert: int, values: Ranges) -> Ranges:
    return ranges.complement(values) if invert else values


def _udp(info: bytes, revision: int, size: int) -> Iterator[Step]:
    *bounds, invert = struct.unpack_from("=4HB", info)
    for field, (first, last), bit in (
        (rules.DESTINATION_PORT, bounds[2:], 2),
        (rules.SOURCE_PORT, bounds[:2], 1),
    ):
        if (first, last, invert & bit) != (0, 0xFFFF, 0):
            yield Test(field, inverted_if(invert & bit, between(first, last)))


def _multiport(info: bytes, revision: int, size: int) -> Iterator[Step]:
    which, count, *ports = struct.unpack_from("=BB15H", info)
    *starts_range, invert = struct.unpack_from("=16B", info, 32) if revision else bytes(16)
    spans, at = [], 0
    while at < count:
        last = at + bool(starts_range[at])
        spans.append(between(ports[at], ports[last]))
        at = last + 1
    if which > 1:  # either port
        yield MAYBE
    else:
        field = rules.DESTINATION_PORT if which else rules.SOURCE_PORT
        yield Test(field, inverted_if(invert, ranges.union(spans)))


def _in_states(states: int, invert: int) -> Test:
    return Test(rules.CT_STATE, inverted_if(invert, NONZERO), native(states))


def _conntrack(info: bytes, revision: int, size: int) -> Iterator[Step]:
    by_state, by_alias, untracked = 1, 1 << 13, 1 << 8
    wanted, invert, states = struct.unpack_from("=HHH" if revision > 1 else "=HHB", info, 146)
    if wanted & by_state:  # SNAT and DNAT never hold, since translated flows are the kernel's
        yield _in_states(states & 0xF | bool(states & untracked) * rules.UNTRACKED, invert & 1)
    if wanted & ~(by_state | by_alias):
        yield Test(rules.CT_OTHER, ranges.EVERYTHING)


def _state(info: bytes, revision: int, size: int) -> Iterator[Step]:
    yield _in_states(struct.unpack_from("=I", info)[0], 0)


def _addrtype(info: bytes, revision: int, size: int) -> Iterator[Step]:
    source, destination, flags = struct.unpack_from("=HHI", info)
    if not revision:
        flags = bool(flags) | bool(struct.unpack_from("=I", info, 8)[0]) << 1
    for address, wanted, bit in (rules.SOURCE, source, 1), (rules.DESTINATION, destination, 2):
        if size == 16 and wanted not in (0, 1 << RTN_LOCAL, 1 << RTN_MULTICAST):
            yield MAYBE  # for IPv6 the other types overlap
        elif wanted:
            types = (native(kind) for kind in range(16) if wanted >> kind & 1)
            values = inverted_if(flags & bit, ranges.merged((each, each + 1) for each in types))
            yield Test(Fib("type", address, bool(flags & 0xC)), values)


def _mark(info: bytes, revision: int, size: int) -> Iterator[Step]:
    mark, mask, invert = struct.unpack_from("=IIB", info)
    yield Test(rules.MARK, inverted_if(invert, between(native(mark), native(mark))), native(mask))


def _pkttype(info: bytes, revision: int, size: int) -> Iterator[Step]:
    kind, invert = struct.unpack_from("=II", info)
    yield Test(rules.PACKET_TYPE, inverted_if(invert, between(kind, kind)))


def _iprange(info: bytes, revision: int, size: int) -> Iterator[Step]:
    *bounds, flags = struct.unpack_from("=16s16s16s16sB", info)
    numbers = [int.from_bytes(each[:size]) for each in bounds]
    for field, both, bit in (rules.SOURCE, numbers[:2], 1), (rules.DESTINATION, numbers[2:], 2):
        if flags & bit:
            yield Test(field, inverted_if(flags & bit << 4, between(*both)))


def _rpfilter(info: bytes, revision: int, size: int) -> Iterator[Step]:
    loose, accept_local, invert = (info[0] & bit for bit in (1, 4, 8))
    route = Test(Fib("exists", rules.SOURCE, not loose), inverted_if(invert, NONZERO))
    yield MAYBE if accept_local else route


def _policy(info: bytes, revision: int, size: int) -> Iterator[Step]:
    """What IPsec touches is never on the fast path."""
    wants_none = struct.unpack_from("=H", info, 304)[0] & 4
    if not wants_none:
        yield NEVER


MATCHES: Final[dict[str, Callable[[bytes, int, int], Iterator[Step]]]] = {
    "udp": _udp,
    "multiport": _multiport,
    "conntrack": _conntrack,
    "state": _state,
    "addrtype": _addrtype,
    "mark": _mark,
    "pkttype": _pkttype,
    "iprange": _iprange,
    "rpfilter": _rpfilter,
    "policy": _policy,
}
NEWEST_REVISION: Final = {"multiport": 1, "conntrack": 3, "addrtype": 1, "mark": 1, "iprange": 1}


def match(name: str, revision: int, info: bytes, size: int) -> tuple[Step, ...]:
    """`size` is that of an address."""
    if name in MATCHES and revision <= NEWEST_REVISION.get(name, 0):
        return tuple(MATCHES[name](info, revision, size))
    if name == "comment":
        return ()
    if name in ABSENT:
        return (NEVER,)
    if name in UNPREDICTABLE:
        return (MAYBE,)
    if name in OF_THE_FLOW:
        return (Test(rules.CT_OTHER, ranges.EVERYTHING),)
    return (rules.LIMIT if name in LIMITS else rules.not_understood(f"the match {name!r}"),)


def target(name: str, info: bytes) -> Action:
    if name == "CT" and struct.unpack_from("=H", info)[0] & 3:  # --notrack
        return rules.NOTRACK
    return TARGETS.get(name) or rules.not_understood(f"the target {name!r}")
