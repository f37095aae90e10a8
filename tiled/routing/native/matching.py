"""Compiled: policy rules and longest-prefix matches, after fib_rules_lookup, fib_table_lookup
and fib6_table_lookup in the kernel."""

from typing import Final

from tiled.abi.routes import (
    BLACKHOLE,
    NO_ROUTE,
    NONE,
    PROHIBIT,
    UNMODELLED_ROUTE,
    UNMODELLED_RULE,
    UNREACHABLE,
)
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import I64, Layout, address_of
from tiled.routing.layout import (
    FR_ACT_GOTO,
    FR_ACT_NOP,
    FR_ACT_PROHIBIT,
    FR_ACT_TO_TBL,
    FR_ACT_UNREACHABLE,
    IPV4,
    MAX_CHAIN,
    MAX_HOPS,
    MAX_LEVELS,
    NEXTHOP,
    OVERSHADOWS,
    RT_TABLE_LOCAL,
    RTN_BLACKHOLE,
    RTN_PROHIBIT,
    RTN_THROW,
    RTN_UNICAST,
    RTN_UNREACHABLE,
    RULES,
    SIBLING,
    STRIDE,
    UNMODELLED,
    Entry,
    FibInfo,
    Hop,
    Node,
    RuleRecord,
)
from tiled.routing.native.reading import (
    at,
    child_slot,
    common_bits,
    count_of,
    covers,
    digit,
    find,
    root_of,
)

DSCP_MASK: Final = 0xFC
LEGACY_TOS_MASK: Final = 0x1C  # all that IPv4 routes and `tos` rules look at
PASS: Final = -1  # this prefix has no usable route: try a shorter one

node_stack = raw.stack(8 * MAX_LEVELS)


class Flow(Layout):
    """One look-up: the question, and the answer as it takes shape."""

    family: I64
    high: I64
    low: I64
    source_high: I64
    source_low: I64
    interface: I64
    strict: I64  # IPv6: only routes through `interface` count
    tos: I64
    protocol: I64
    hash: I64  # 32 bits
    # The route that matched.
    table: I64
    length: I64
    fib_info: I64
    hop: I64
    multipath: I64
    passed: I64  # IPv4: the length of the last route whose next-hop object was on another link
    diverted: I64  # a route in the local table ended the search there, or may have
    # Where that leads.
    link: I64
    gateway_high: I64
    gateway_low: I64
    mtu: I64
    ttl: I64
    multicast: I64


@inline
def hops_of(tables: int, fib_info: FibInfo) -> tuple[int, int]:
    """The address and number of a FibInfo's hops. The address is 0 if they are unknown."""
    if fib_info.nexthop:
        hops = find(tables, NEXTHOP, fib_info.nexthop, 0, 0)
        return hops, min(count_of(hops, Hop.SIZE), MAX_HOPS)
    return address_of(fib_info) + FibInfo.SIZE, min(fib_info.hops, MAX_HOPS)


@routine
def pick_hop(flow: Flow, hops: int, count: int, interface: int) -> int:
    """The first live hop on `interface`, or without one any live hop, by weight. Else 0."""
    total = 0
    for index in range(count):
        hop = Hop.at(hops, index)
        if not hop.dead:
            if hop.link == interface:
                return address_of(hop)
            total += hop.weight
    point = flow.hash * total >> 32
    for index in range(0 if interface else count):
        hop = Hop.at(hops, index)
        point -= 0 if hop.dead else hop.weight
        if point < 0:
            return address_of(hop)
    return 0


@inline
def verdict(fib_info: FibInfo) -> int:
    if fib_info.type == RTN_BLACKHOLE:
        return BLACKHOLE
    if fib_info.type == RTN_UNREACHABLE:
        return UNREACHABLE
    if fib_info.type == RTN_PROHIBIT:
        return PROHIBIT
    if fib_info.type == RTN_THROW:
        return NO_ROUTE
    return UNMODELLED_ROUTE if fib_info.flags & UNMODELLED or fib_info.type > RTN_THROW else NONE


@inline
def matches(entry: Entry, bits: int) -> bool:
    return (entry.bits ^ bits) >> (STRIDE - (entry.length & (STRIDE - 1))) == 0


@routine
def has_rival_default(tables: int, flow: Flow, chosen: Entry) -> bool:
    """Between equal IPv4 default routes, fib_select_default goes by state that it never shows."""
    offset = chosen.next
    for _ in range(MAX_CHAIN):
        if offset == 0:
            return False
        entry = Entry.at(at(tables, offset))
        applies = entry.tos == 0 or entry.tos == flow.tos & LEGACY_TOS_MASK
        unicast = FibInfo.at(at(tables, entry.fib_info)).type == RTN_UNICAST
        if applies and unicast and (chosen.tos != 0 or entry.metric == chosen.metric):
            return True
        offset = entry.next
    return True


@inline
def network4(flow: Flow, length: int) -> int:
    return flow.low & -1 << ((32 - length) & 63)


@inline
def match_node4(tables: int, flow: Flow, offset: int, bits: int) -> int:
    for _ in range(MAX_CHAIN):
        if offset == 0:
            return PASS
        entry = Entry.at(at(tables, offset))
        offset = entry.next
        if not matches(entry, bits) or (entry.tos and entry.tos != flow.tos & LEGACY_TOS_MASK):
            continue
        fib_info = FibInfo.at(at(tables, entry.fib_info))
        flow.length, flow.fib_info = entry.length, address_of(fib_info)
        if flow.passed >= 0 and network4(flow, entry.length) == network4(flow, flow.passed):
            return UNMODELLED_ROUTE  # some kernels then pass all routes with the same address
        if verdict(fib_info) != NONE:
            return verdict(fib_info)
        hops, count = hops_of(tables, fib_info)
        if hops == 0:
            return UNMODELLED_ROUTE
        flow.hop, flow.multipath = pick_hop(flow, hops, count, flow.interface), count > 1
        if flow.hop:
            contested = entry.length == 0 and flow.interface == 0 and count == 1
            return (
                UNMODELLED_ROUTE if contested and has_rival_default(tables, flow, entry) else NONE
            )
        if fib_info.nexthop:
            flow.passed = entry.length
    return UNMODELLED_ROUTE


@routine
def pick_sibling(tables: int, flow: Flow, offset: int, chosen: Entry) -> None:
    """Choose among the live hops of an IPv6 multipath route, in the list from `offset` on."""
    total = point = 0
    for choosing in range(2):
        following = offset
        for _ in range(MAX_CHAIN):
            if following == 0:
                break
            entry = Entry.at(at(tables, following))
            following = entry.next
            hop = Hop.at(at(tables, entry.fib_info) + FibInfo.SIZE)
            same = entry.length == chosen.length and entry.bits == chosen.bits
            if same and entry.metric == chosen.metric and entry.flags & SIBLING and not hop.dead:
                total += hop.weight
                if choosing and total > point:
                    flow.fib_info, flow.hop, flow.multipath = (
                        at(tables, entry.fib_info),
                        address_of(hop),
                        1,
                    )
                    return
        point, total = flow.hash * total >> 32, 0


@routine
def match_node6(tables: int, flow: Flow, start: int, bits: int) -> int:
    """As rt6_select: the best of the lowest metric, or else the best of all the others.

    The kernel also passes over a router that does not answer. We then lack its MAC, and so leave
    the packet to the kernel.
    """
    offset, length = start, -1
    best = best_score = lowest = 0
    settled = False
    for step in range(MAX_CHAIN + 1):
        entry = Entry.at(at(tables, offset))
        if offset == 0 or (best and entry.length != length):
            break
        if step == MAX_CHAIN:
            return UNMODELLED_ROUTE
        offset = entry.next
        if not matches(entry, bits):
            continue
        if entry.length != length:
            length, lowest = entry.length, entry.metric
        fib_info = FibInfo.at(at(tables, entry.fib_info))
        hops, count = hops_of(tables, fib_info)
        if fib_info.flags & OVERSHADOWS or hops == 0:
            return UNMODELLED_ROUTE
        if settled and entry.metric != lowest:
            continue
        if count == 0:
            return BLACKHOLE
        hop = pick_hop(flow, hops, count, flow.interface)
        score = fib_info.preference << 2 | (3 if hop else 1)
        if hop == 0 and not flow.strict:
            hop = pick_hop(flow, hops, count, 0)
        if hop and score > best_score:
            best, best_score, settled = address_of(entry), score, entry.metric == lowest
            flow.length, flow.fib_info, flow.hop, flow.multipath = (
                length,
                address_of(fib_info),
                hop,
                count > 1,
            )
    if best == 0:
        return PASS
    if Entry.at(best).flags & SIBLING and flow.interface == 0:
        pick_sibling(tables, flow, start, Entry.at(best))
    return verdict(FibInfo.at(flow.fib_info))


@routine
def match_table(tables: int, flow: Flow, table: int) -> int:
    """NONE with the flow's route set, or a reason. NO_ROUTE sends the search on to other rules."""
    root = root_of(tables, flow.family, table)
    offset = root.node if root.table == table else 0
    high, low = (flow.low << 32, 0) if flow.family == IPV4 else (flow.high, flow.low)
    nodes, count = node_stack(), 0
    for _ in range(MAX_LEVELS):
        if offset == 0:
            break
        node = Node.at(at(tables, offset))
        raw.store64(nodes + 8 * count, address_of(node))
        count += node.entries != 0
        offset = raw.load32(child_slot(node, digit(high, low, node.depth))) if node.branches else 0

    # The way down skipped levels without a look at the key, so check it on the way back.
    flow.table, flow.passed = table, -1
    while count:
        count -= 1
        node = Node.at(raw.load64(nodes + 8 * count))
        if common_bits(high, low, node.high, node.low) >= node.depth:
            bits = digit(high, low, node.depth)
            if flow.family == IPV4:
                outcome = match_node4(tables, flow, node.entries, bits)
            else:
                outcome = match_node6(tables, flow, node.entries, bits)
            if outcome != PASS:
                return outcome
    flow.length = -1
    return NO_ROUTE


@inline
def selects(rule: RuleRecord, flow: Flow) -> bool:
    """Whether the selectors that we know all match."""
    tos = flow.tos & (LEGACY_TOS_MASK if flow.family == IPV4 else DSCP_MASK)
    if rule.never or (rule.tos and rule.tos != tos):
        return False
    if rule.interface and rule.interface != flow.interface:
        return False
    if rule.protocol and rule.protocol != flow.protocol:
        return False
    source_high, source_low = flow.source_high, flow.source_low
    if flow.family != IPV4 and source_high | source_low == 0 and rule.source.mask_high:
        return False
    return covers(rule.destination, flow.high, flow.low) and covers(
        rule.source, source_high, source_low
    )


@routine
def match_rules(tables: int, flow: Flow) -> int:
    """NONE with the flow's route set, or a reason."""
    rules = find(tables, RULES, flow.family, 0, 0)
    position, count = 0, count_of(rules, RuleRecord.SIZE)
    while position < count:
        rule = RuleRecord.at(rules, position)
        position += 1
        selected = selects(rule, flow)
        unsure = selected and rule.partial != 0
        if (not unsure and selected == (rule.inverted != 0)) or rule.action == FR_ACT_NOP:
            continue
        if rule.action == FR_ACT_TO_TBL:
            outcome = match_table(tables, flow, rule.target)
            if outcome == NO_ROUTE and rule.target == RT_TABLE_LOCAL:
                flow.diverted = flow.length >= 0 or flow.passed >= 0
            suppressible = outcome == NONE and rule.suppress >= 0
            if suppressible and flow.family != IPV4 and FibInfo.at(flow.fib_info).nexthop:
                return UNMODELLED_RULE  # the kernel measures whichever route used the object first
            if outcome == NO_ROUTE or (outcome == NONE and flow.length <= rule.suppress):
                continue  # whether or not it selects the packet, it does not affect it
        elif rule.action == FR_ACT_GOTO and not unsure:
            position = max(position, rule.target)
            continue
        elif rule.action == FR_ACT_UNREACHABLE:
            outcome = UNREACHABLE
        else:
            outcome = PROHIBIT if rule.action == FR_ACT_PROHIBIT else BLACKHOLE
        return UNMODELLED_RULE if unsure else outcome
    return NO_ROUTE
