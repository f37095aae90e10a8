"""Compiled: which address a packet leaves from, after the kernel's inet_select_addr and
ipv6_dev_get_saddr (RFC 6724)."""

from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.routing.layout import (
    LABELS,
    LINK,
    LOOPBACK_INDEX,
    OWN,
    SOURCES4,
    SOURCES6,
    Label,
    LinkRecord,
    Source,
)
from tiled.routing.native.matching import Flow
from tiled.routing.native.reading import common_bits, count_of, covers, find

SCOPE_LINK, SCOPE_SITE, SCOPE_GLOBAL = 2, 5, 14
ORCHID: Final = 0x2001001  # 2001:10::/28
# A candidate's score has one field for each of the RFC's rules, the first rule highest.
SAME_ADDRESS: Final = 1 << 20
SCOPE_SHIFT: Final = 13
PREFERRED, ON_LINK, SAME_LABEL, PRIVATE, SAME_ORCHID = (1 << bit for bit in range(12, 7, -1))


@routine
def source4(tables: int, link: int, gateway: int, scope: int) -> int:
    """The low word of the source for a hop, or 0. `gateway` is 32 bits, and 0 for none."""
    sources, first = find(tables, SOURCES4, link, 0, 0), 0
    for index in range(count_of(sources, Source.SIZE)):
        source = Source.at(sources, index)
        if source.scope <= scope:
            if gateway == 0 or (gateway ^ source.subnet) >> ((32 - source.length) & 63) == 0:
                return source.low
            first = first if first else source.low
    if first:
        return first
    # The kernel takes the first link that has one, in an order that it shows only for loopback.
    sources, owner = find(tables, SOURCES4, 0, 0, 0), 0
    for index in range(count_of(sources, Source.SIZE)):
        source = Source.at(sources, index)
        if source.scope <= scope and source.link != owner:
            if first:
                return first if owner == LOOPBACK_INDEX else 0
            first, owner = source.low, source.link
    return first


@inline
def scope6(high: int, low: int) -> int:
    top = raw.shift_right(high, 48)
    if top >> 8 == 0xFF:
        return top & 0xF
    if top >> 6 == 0xFE80 >> 6 or (high == 0 and low == 1):
        return SCOPE_LINK
    return SCOPE_SITE if top >> 6 == 0xFEC0 >> 6 else SCOPE_GLOBAL


@routine
def label_of(tables: int, high: int, low: int, link: int) -> int:
    labels = find(tables, LABELS, 0, 0, 0)
    for index in range(count_of(labels, Label.SIZE)):
        label = Label.at(labels, index)
        if (label.link == 0 or label.link == link) and covers(label.prefix, high, low):
            return label.label
    return -1


@inline
def scope_score(scope: int, wanted: int) -> int:
    """The smallest scope that is large enough, else the largest."""
    return (64 - scope if scope >= wanted else 1 + scope) << SCOPE_SHIFT


@routine
def best_source6(tables: int, flow: Flow, home: int, link: int) -> int:
    """Set the flow's source to the best of a link's, or of all. Return its score; 0 for none."""
    sources = find(tables, SOURCES6, link, 0, 0)
    wanted, label = scope6(flow.high, flow.low), label_of(tables, flow.high, flow.low, home)
    best = owner = 0
    tied = False
    for index in range(count_of(sources, Source.SIZE)):
        source = Source.at(sources, index)
        score = scope_score(scope6(source.high, source.low), wanted)
        score += SAME_ADDRESS * (source.high == flow.high and source.low == flow.low)
        score += PREFERRED * source.preferred + PRIVATE * source.private
        score += ON_LINK * (source.link == home)
        score += SAME_LABEL * (label_of(tables, source.high, source.low, source.link) == label)
        score += SAME_ORCHID * ((source.high >> 36 == ORCHID) == (flow.high >> 36 == ORCHID))
        score += min(common_bits(source.high, source.low, flow.high, flow.low), source.length)
        if score > best:
            best, owner, tied = score, source.link, False
            flow.source_high, flow.source_low = source.high, source.low
        elif score == best and source.link != owner and owner != LOOPBACK_INDEX:
            tied = True  # the kernel's order of links decides, and it does not show that
    return 0 if tied else best


@inline
def choose_source6(tables: int, flow: Flow, home: int) -> bool:
    """Set the source of a flow that leaves by the link `home`. False if there is no sure one."""
    link = find(tables, LINK, home, 0, 0)
    own_only = link == 0 or LinkRecord.at(link).own_sources_only != 0
    wanted = scope6(flow.high, flow.low)
    score = best_source6(tables, flow, home, home)
    unbeatable = score >= scope_score(wanted, wanted) + PREFERRED
    if unbeatable and find(tables, OWN, 0, flow.high, flow.low):
        unbeatable = False
    if own_only or unbeatable or flow.multicast or wanted <= SCOPE_LINK:
        return score != 0
    return best_source6(tables, flow, home, 0) != 0
