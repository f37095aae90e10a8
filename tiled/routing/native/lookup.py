"""Compiled: what the loop asks of the tables. `tables` is where this process has mapped them."""

from socket import IPPROTO_GRE, IPPROTO_UDP
from typing import Final

from tiled.abi.formats import FLOW_LABEL, STATELESS_LABEL
from tiled.abi.routes import (
    DROP,
    FAST,
    IPSEC,
    KERNEL,
    LOCAL,
    LOCAL_LISTENER,
    MIRROR_BEHIND,
    NESTED_TUNNEL,
    NO_NEIGHBOUR,
    NO_NET_ADMIN,
    NO_ROUTE,
    NONE,
    UNKNOWN_SOURCE,
    UNMODELLED_LINK,
    UNMODELLED_ROUTE,
    Query,
    Route,
)
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import address_of
from tiled.routing.layout import (
    ETHERNET,
    EXCEPTION,
    GRE,
    IPV4,
    IPV6,
    LINK,
    LOOPBACK_INDEX,
    MAPPED,
    MEMBER,
    NEIGHBOUR,
    OTHER_LINK,
    OWN,
    POLICIES,
    RECENT_SLOTS,
    SETTINGS,
    TUNNEL,
    VLAN,
    WANTED_SLOTS,
    Header,
    LinkRecord,
    NeighbourRecord,
    Selector,
    Settings,
    Word,
)
from tiled.routing.native.matching import Flow
from tiled.routing.native.reading import count_of, covers, find, mix
from tiled.routing.native.resolve import (
    ALL_ONES,
    IS_LOCAL,
    LOOPBACK_ADDRESS,
    LOOPBACK_NET,
    step4,
    step6,
)

ATTEMPTS: Final = 8  # a change to one route or record lasts well under a microsecond
PAUSES: Final = 16
UDP, GRE_PROTOCOL = int(IPPROTO_UDP), int(IPPROTO_GRE)
GRE_OVERHEAD, GRE_KEY_BYTES = 24, 4
MAX_MTU: Final = 0xFFFF
ABSENT: Final = -2

inner_flow, outer_flow = raw.stack(Flow.SIZE), raw.stack(Flow.SIZE)


@inline
def remember(tables: int, flow: Flow) -> None:
    """The kernel lists an IPv4 path MTU only once it has used it. The mirror will make it."""
    word = flow.source_low << 32 | flow.low & ALL_ONES
    slot = address_of(Header.at(tables).recent) + 8 * (mix(0, word) & (RECENT_SLOTS - 1))
    if raw.load64_once(slot) != word:
        raw.store64_once(slot, word)


@inline
def under_ipsec(tables: int, flow: Flow) -> bool:
    policies = find(tables, POLICIES, flow.family, 0, 0)
    for index in range(count_of(policies, Selector.SIZE)):
        policy = Selector.at(policies, index)
        if (
            (policy.protocol == 0 or policy.protocol == flow.protocol)
            and covers(policy.destination, flow.high, flow.low)
            and covers(policy.source, flow.source_high, flow.source_low)
        ):
            return True
    return False


@routine
def find_fib_info(tables: int, flow: Flow, settings: Settings) -> tuple[int, int]:
    """Route one IP packet. Return NONE and the address of its link's record, or a reason."""
    doubt = Header.at(tables).doubt[flow.family]
    if doubt:
        return doubt, 0
    if flow.interface:
        bound = find(tables, LINK, flow.interface, 0, 0)
        if bound == 0 or LinkRecord.at(bound).kind == OTHER_LINK:
            return UNMODELLED_LINK, 0
    outcome = (
        step4(tables, flow, settings) if flow.family == IPV4 else step6(tables, flow, settings)
    )
    if outcome != NONE:
        flow.link = LOOPBACK_INDEX if outcome == IS_LOCAL else 0
        return outcome, 0
    found = find(tables, LINK, flow.link, 0, 0)
    link = LinkRecord.at(found)
    if found == 0 or link.kind == OTHER_LINK:
        return UNMODELLED_LINK, 0
    if Header.at(tables).in_use.load() == 0:
        Header.at(tables).in_use.store(1)
    if flow.source_high == 0 and (flow.source_low >> 24 == LOOPBACK_NET or flow.source_low == 1):
        return UNKNOWN_SOURCE, 0
    if settings.blind or under_ipsec(tables, flow):
        return NO_NET_ADMIN if settings.blind else IPSEC, 0
    if flow.multicast:
        if settings.all_groups or find(tables, MEMBER, flow.link, flow.high, flow.low):
            return LOCAL_LISTENER, 0
        if flow.gateway_high | flow.gateway_low:
            return UNMODELLED_ROUTE, 0

    if flow.mtu == 0:
        flow.mtu = link.mtu if flow.family == IPV4 else link.mtu6
    flow.mtu = min(flow.mtu, link.mtu, MAX_MTU)
    if flow.ttl == 0:
        flow.ttl = settings.ttl if flow.family == IPV4 else link.hop_limit
    exception = find(tables, EXCEPTION, 0, flow.high, flow.low)
    if exception:
        flow.mtu = min(flow.mtu, Word.at(exception).value)
    if flow.family == IPV4:
        remember(tables, flow)
    return NONE if flow.mtu else UNMODELLED_ROUTE, found


@inline
def want(tables: int, flow: Flow, high: int, low: int) -> None:
    header = Header.at(tables)
    wanted = header.wanted[mix(mix(flow.link, high), low) & (WANTED_SLOTS - 1)]
    check = high + low + flow.link + flow.multipath
    if wanted.check != check:
        wanted.high, wanted.low, wanted.link, wanted.resolve = high, low, flow.link, flow.multipath
        wanted.check = check
        header.any_wanted.release(1)


@inline
def frame(tables: int, flow: Flow, link: LinkRecord, route: Route) -> int:
    route.carrier, route.vlan = link.carrier, link.vlan
    macs = address_of(route.macs)
    raw.copy(macs + 6, address_of(link.mac), 6)
    if flow.multicast:  # RFC 1112 and RFC 2464
        raw.store_be16(macs, 0x0100 if flow.family == IPV4 else 0x3333)
        raw.store_be32(macs + 2, 0x5E000000 | flow.low & 0x7FFFFF if flow.high == 0 else flow.low)
        return NONE
    high, low = flow.gateway_high, flow.gateway_low
    if high | low == 0:
        high, low = flow.high, flow.low
    neighbour = find(tables, NEIGHBOUR, flow.link, high, low)
    if neighbour == 0 or NeighbourRecord.at(neighbour).stale:
        want(tables, flow, high, low)
    if neighbour == 0:
        return NO_NEIGHBOUR
    raw.copy(macs, address_of(NeighbourRecord.at(neighbour).mac), 6)
    return NONE


@inline
def start_flow(memory: int, high: int, low: int, protocol: int, flow_hash: int) -> Flow:
    raw.fill(memory, 0, Flow.SIZE)
    flow = Flow.at(memory)
    flow.family = IPV4 if high == 0 and low >> 32 == MAPPED >> 32 else IPV6
    flow.high, flow.low, flow.protocol = high, low, protocol
    flow.hash = mix(0, flow_hash) & ALL_ONES  # the same hash has already chosen the tile
    return flow


@routine
def answer(tables: int, query: Query, route: Route) -> int:
    """Fill in the route, but for its path and reason. Return NONE, IS_LOCAL or a reason."""
    raw.fill(address_of(route), 0, Route.SIZE)
    route.vlan = route.tunnel_key = -1
    found = find(tables, SETTINGS, 0, 0, 0)
    if found == 0:
        return MIRROR_BEHIND
    settings = Settings.at(found)
    high, low = raw.swap64(query.destination_high), raw.swap64(query.destination_low)
    flow = start_flow(inner_flow(), high, low, UDP, query.flow_hash)
    flow.source_high, flow.source_low = raw.swap64(query.source_high), raw.swap64(query.source_low)
    flow.interface, flow.tos = query.interface, query.tos
    outcome, found = find_fib_info(tables, flow, settings)
    route.interface = flow.link
    if flow.link:
        route.source_high = raw.swap64(flow.source_high)
        route.source_low = raw.swap64(flow.source_low)
        route.gateway_high = raw.swap64(flow.gateway_high)
        route.gateway_low = raw.swap64(flow.gateway_low)
    if outcome != NONE:
        return outcome
    route.mtu, route.ttl, route.dont_fragment = flow.mtu, flow.ttl, settings.discovers_mtu
    if settings.labels_flows:
        ends = mix(mix(settings.label_secret, flow.source_high), flow.source_low)
        route.flow_label = mix(mix(ends, query.flow_hash), ends) >> 20 & FLOW_LABEL
        route.flow_label |= settings.stateless_labels * STATELESS_LABEL

    link = LinkRecord.at(found)
    if link.kind == GRE:
        tunnel, inner_family = link, flow.family
        flow = start_flow(outer_flow(), 0, MAPPED | tunnel.remote, GRE_PROTOCOL, query.flow_hash)
        flow.source_low, flow.interface = MAPPED | tunnel.local, tunnel.carrier
        flow.tos = query.tos if tunnel.tos < 0 else tunnel.tos
        outcome, found = find_fib_info(tables, flow, settings)
        if outcome != NONE:  # a sender sees no error from the outer packet
            return UNMODELLED_ROUTE if outcome == IS_LOCAL or outcome >= NO_ROUTE else outcome
        link = LinkRecord.at(found)
        if link.kind != ETHERNET:
            return NESTED_TUNNEL
        route.tunnelled, route.tunnel_key = 1, tunnel.key
        route.tunnel_source = raw.swap32(flow.source_low)
        route.tunnel_destination = raw.swap32(tunnel.remote)
        route.tunnel_ttl, route.tunnel_tos = tunnel.ttl, tunnel.tos
        inherits_df = inner_family == IPV4 and tunnel.ignores_df == 0 and route.dont_fragment != 0
        route.tunnel_dont_fragment = tunnel.discovers_mtu != 0 or inherits_df
        route.mtu = min(route.mtu, flow.mtu - GRE_OVERHEAD - GRE_KEY_BYTES * (tunnel.key >= 0))
    return frame(tables, flow, link, route)


@export
def generation(tables: int) -> int:
    """Changes whenever an answer may have. Read it before the answer that is kept under it."""
    return Header.at(tables).generation.acquire()


@inline
def unchanged(tables: int, since: int) -> bool:
    raw.fence_acquire()  # what was read before was read before this
    return Header.at(tables).generation.load() == since


@export
def resolve(tables: int, query: Query, route: Route) -> None:
    """How the kernel would send this UDP datagram, or KERNEL if we cannot be sure."""
    outcome = MIRROR_BEHIND
    for _ in range(ATTEMPTS):
        before = generation(tables)
        if before & 1 == 0:
            tentative = answer(tables, query, route)
            if unchanged(tables, before):
                outcome = tentative
                break
        for _ in range(PAUSES):
            raw.pause()
    if outcome in (NONE, IS_LOCAL):
        route.path, route.reason = FAST if outcome == NONE else LOCAL, NONE
    else:
        route.path, route.reason = DROP if outcome >= NO_ROUTE else KERNEL, outcome


@routine
def read_word(tables: int, kind: int, number: int, high: int, low: int) -> int:
    """A record that is one word, or ABSENT. For received frames, so it never waits."""
    value = ABSENT
    for _ in range(ATTEMPTS):
        before = generation(tables)
        record = find(tables, kind, number, high, low)
        value = Word.at(record).value if record else ABSENT
        if unchanged(tables, before):
            break
    return value


@export
def is_local(tables: int, high: int, low: int) -> bool:
    """Whether this is one of the host's own unicast addresses."""
    high, low = raw.swap64(high), raw.swap64(low)
    if high == 0 and low >> 24 == LOOPBACK_NET:
        low = LOOPBACK_ADDRESS
    return read_word(tables, OWN, 0, high, low) != ABSENT


@export
def vlan_interface(tables: int, carrier: int, vlan_id: int) -> int:
    """The index of the VLAN device, or 0."""
    return max(read_word(tables, VLAN, carrier, 0, vlan_id), 0)


@export
def tunnel_interface(tables: int, local: int, remote: int, key: int) -> int:
    """The GRE device that takes this packet, or 0. Addresses are as `load32` reads them."""
    local, remote = raw.swap32(local), raw.swap32(remote)
    if read_word(tables, OWN, 0, 0, MAPPED | local) == ABSENT:
        return 0
    link = read_word(tables, TUNNEL, key + 1, local, remote)
    if link == ABSENT:
        link = read_word(tables, TUNNEL, key + 1, 0, remote)
    return max(link, 0)
