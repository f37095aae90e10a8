"""Compiled: from a destination to a link, a gateway and a source, for each family.

After ip_route_output_key_hash_rcu and ip6_dst_lookup_tail in the kernel. Each function returns
NONE, IS_LOCAL or a reason.
"""

from typing import Final

from tiled.abi.routes import (
    LOCAL_LISTENER,
    NO_ROUTE,
    NONE,
    UNKNOWN_SOURCE,
    UNMODELLED_ROUTE,
    UNMODELLED_RULE,
)
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.routing.layout import (
    IPV4,
    MAPPED,
    MAX_HOPS,
    OWN,
    RT_SCOPE_LINK,
    RT_SCOPE_UNIVERSE,
    RT_TABLE_DEFAULT,
    RT_TABLE_LOCAL,
    RT_TABLE_MAIN,
    RTN_LOCAL,
    RTN_MULTICAST,
    RTN_UNICAST,
    SEVERAL,
    FibInfo,
    Hop,
    Settings,
    Word,
)
from tiled.routing.native.matching import Flow, hops_of, match_rules, match_table
from tiled.routing.native.reading import find, root_of
from tiled.routing.native.sources import SCOPE_LINK, choose_source6, scope6, source4

IS_LOCAL: Final = -1
ALL_ONES: Final = 0xFFFFFFFF
LOOPBACK_ADDRESS: Final = MAPPED | 0x7F000001
LOOPBACK_NET: Final = LOOPBACK_ADDRESS >> 24
LINK_LOCAL_GROUPS: Final = 0xE00000  # 224.0.0.0/24

spare_flow = raw.stack(Flow.SIZE)


@inline
def owner_of(tables: int, link: int, high: int, low: int) -> int:
    """The link that has this address, SEVERAL or 0. With a `link`, only that one counts."""
    if high == 0 and low >> 24 == LOOPBACK_NET:
        low = LOOPBACK_ADDRESS  # its whole network is the host's
    record = find(tables, OWN, link, high, low)
    return Word.at(record).value if record else 0


@inline
def follow(flow: Flow) -> None:
    fib_info, hop = FibInfo.at(flow.fib_info), Hop.at(flow.hop)
    flow.link, flow.gateway_high, flow.gateway_low = hop.link, hop.high, hop.low
    flow.mtu, flow.ttl = fib_info.mtu, fib_info.ttl


@routine
def depends_on_history(tables: int, flow: Flow, outcome: int) -> bool:
    """Until someone first changes an IPv4 rule, the kernel searches `local` and `main` as one
    table, and goes on to `default` after any refusal. It does not show whether anyone has."""
    if flow.diverted or (outcome > NO_ROUTE and root_of(tables, IPV4, RT_TABLE_DEFAULT).node):
        return True
    if flow.table != RT_TABLE_LOCAL or flow.length == 32:
        return False
    other = Flow.at(spare_flow())
    raw.copy(address_of(other), address_of(flow), Flow.SIZE)
    match_table(tables, other, RT_TABLE_MAIN)
    return other.length >= flow.length or other.passed >= 0


@inline
def on_link4(tables: int, flow: Flow, link: int) -> int:
    flow.link = link
    if flow.source_low == MAPPED:
        flow.source_low = source4(tables, link, 0, RT_SCOPE_LINK)
    return NONE if flow.source_low else UNKNOWN_SOURCE


@routine
def source_for_hop(tables: int, fib_info: FibInfo, hop: Hop) -> int:
    gateway = hop.low & ALL_ONES if hop.high == 0 else 0
    if fib_info.nexthop == 0:
        return source4(tables, hop.link, gateway, fib_info.scope)
    # A next-hop object remembers the choice that was made for any one of its routes.
    source = source4(tables, hop.link, gateway, RT_SCOPE_UNIVERSE)
    return source if source == source4(tables, hop.link, gateway, RT_SCOPE_LINK) else 0


@routine
def prefer_hop_of_source(tables: int, flow: Flow, fib_info: FibInfo) -> None:
    """Of several hops, take one that would itself have chosen this source, as newer kernels do."""
    if source_for_hop(tables, fib_info, Hop.at(flow.hop)) == flow.source_low:
        return
    for index in range(min(fib_info.hops, MAX_HOPS)):
        hop = Hop.at(flow.fib_info + FibInfo.SIZE, index)
        if not hop.dead and source_for_hop(tables, fib_info, hop) == flow.source_low:
            flow.hop = address_of(hop)
            return


@routine
def step4(tables: int, flow: Flow, settings: Settings) -> int:
    destination = flow.low & ALL_ONES
    flow.multicast = destination >> 28 == 0xE
    if destination == ALL_ONES:
        return LOCAL_LISTENER  # the kernel loops every broadcast back
    if destination >> 24 == 0:
        return UNMODELLED_ROUTE
    if flow.source_high == 0 and flow.source_low & ~MAPPED == 0:
        flow.source_low = MAPPED  # as rules see it
    else:
        owner = owner_of(tables, 0, flow.source_high, flow.source_low)
        if owner == 0 or flow.source_high != 0 or flow.source_low >> 32 != MAPPED >> 32:
            return UNKNOWN_SOURCE
        if flow.multicast and flow.interface == 0:
            return UNKNOWN_SOURCE if owner == SEVERAL else on_link4(tables, flow, owner)
    if flow.interface and flow.multicast:
        if destination >> 8 == LINK_LOCAL_GROUPS:
            return on_link4(tables, flow, flow.interface)
        if flow.source_low == MAPPED:
            flow.source_low = source4(tables, flow.interface, 0, RT_SCOPE_UNIVERSE)
            if flow.source_low == 0:
                return UNKNOWN_SOURCE

    outcome = match_rules(tables, flow)
    if settings.stock_rules and depends_on_history(tables, flow, outcome):
        return UNMODELLED_ROUTE
    if outcome >= NO_ROUTE and flow.interface:
        flow.multipath = 0
        return on_link4(tables, flow, flow.interface)
    if outcome != NONE:
        return outcome
    fib_info = FibInfo.at(flow.fib_info)
    if fib_info.type == RTN_LOCAL and not flow.multicast:
        if flow.source_low == MAPPED:
            flow.source_low = fib_info.source_low if fib_info.source_low else flow.low
        return IS_LOCAL
    if fib_info.type != RTN_UNICAST and not (flow.multicast and fib_info.type == RTN_MULTICAST):
        return LOCAL_LISTENER
    if flow.multipath and flow.interface == 0 and flow.source_low != MAPPED:
        prefer_hop_of_source(tables, flow, fib_info)
    follow(flow)
    if flow.multicast and flow.length < 4:  # a route not meant for groups gives only its link
        flow.gateway_high = flow.gateway_low = flow.mtu = flow.ttl = 0
    if flow.source_low == MAPPED:
        preferred = fib_info.source_low
        flow.source_low = (
            preferred if preferred else source_for_hop(tables, fib_info, Hop.at(flow.hop))
        )
    return NONE if flow.source_low else UNKNOWN_SOURCE


@routine
def step6(tables: int, flow: Flow, settings: Settings) -> int:
    flow.multicast = raw.shift_right(flow.high, 56) == 0xFF
    scope, loopback = scope6(flow.high, flow.low), flow.high == 0 and flow.low == 1
    if not loopback and (flow.high == 0 or scope < SCOPE_LINK):
        return UNMODELLED_ROUTE
    if not loopback and scope == SCOPE_LINK and flow.interface == 0:
        return UNMODELLED_ROUTE
    given = flow.source_high | flow.source_low != 0
    if given:
        scoped = flow.source_high != 0 and scope6(flow.source_high, flow.source_low) == SCOPE_LINK
        if (scoped and flow.interface == 0) or (flow.source_high == 0 and flow.source_low != 1):
            return UNKNOWN_SOURCE
        if not owner_of(tables, flow.interface * scoped, flow.source_high, flow.source_low):
            return UNKNOWN_SOURCE
    flow.strict = not given or flow.multicast or scope == SCOPE_LINK

    outcome = match_rules(tables, flow)
    if outcome >= NO_ROUTE and not given and settings.source_rules:
        return UNMODELLED_RULE  # the kernel picks a source and tries again
    elsewhere = outcome >= NO_ROUTE or (outcome == NONE and Hop.at(flow.hop).link != flow.interface)
    if flow.interface and not flow.strict and elsewhere:
        return UNMODELLED_ROUTE  # a socket bound to the interface and one that names it differ here
    if outcome != NONE:
        return outcome
    fib_info = FibInfo.at(flow.fib_info)
    if not given:
        flow.source_high, flow.source_low = fib_info.source_high, fib_info.source_low
    chosen = flow.source_high | flow.source_low != 0
    if fib_info.type == RTN_LOCAL and not flow.multicast:
        if not chosen:
            flow.source_high, flow.source_low = flow.high, flow.low
        own = owner_of(tables, Hop.at(flow.hop).link, flow.high, flow.low)
        return IS_LOCAL if chosen or own else LOCAL_LISTENER
    if fib_info.type != RTN_UNICAST and not (flow.multicast and fib_info.type == RTN_MULTICAST):
        return LOCAL_LISTENER
    follow(flow)
    if chosen:
        return NONE
    hops, _ = hops_of(tables, fib_info)  # of a next-hop group, the first decides the source
    home = Hop.at(hops if hops else flow.hop).link
    return (
        NONE if not settings.odd_sources and choose_source6(tables, flow, home) else UNKNOWN_SOURCE
    )
