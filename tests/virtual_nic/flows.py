"""The kernel's part of steering: from specifications or a matcher to entries of flow tables.

It refuses what mlx5_ib refuses.
"""

import errno
import struct
from collections import defaultdict

from tests.card import layout
from tests.card.layout import Match
from tests.card.tables import Entry, is_within
from tests.virtual_nic.connection import require

ETHERNET, IPV4, IPV6, TCP, UDP, GRE, INNER, DROP = 0x20, 0x30, 0x31, 0x40, 0x41, 0x51, 0x100, 0x1001
LAST_PRIORITY = 7
MULTICAST_PRIORITY = LAST_PRIORITY + 1  # the kernel keeps multicast rules in a later table

# The fields of each filter. One named "" is a field that the model cannot match on.
FILTERS = {
    ETHERNET: ("!6s6sHH", "dst_mac", "src_mac", "ether_type", "vlan_tag"),
    IPV4: ("!4s4sB3s", "src_ip", "dst_ip", "protocol", ""),
    IPV6: ("!16s16s4sB3s", "src_ip", "dst_ip", "", "protocol", ""),
    TCP: ("!HH", "tcp_dst_port", "tcp_src_port"),
    UDP: ("!HH", "udp_dst_port", "udp_src_port"),
    GRE: ("!2sHI", "", "gre_protocol", "gre_key"),
}
VERSIONS, PROTOCOLS = {IPV4: 4, IPV6: 6}, {TCP: 6, UDP: 17, GRE: 47}


def _set(record, name, value):
    if isinstance(value, bytes):
        getattr(record, name)[-len(value) :] = value
    else:
        setattr(record, name, value)


def _add(match, match_mask, kind, body):
    side = "inner" if kind & INNER else "outer"
    kind &= ~INNER
    require(kind in FILTERS)
    values, masks = getattr(match, side), getattr(match_mask, side)
    form, *names = FILTERS[kind]
    half, size = len(body) // 2, struct.calcsize(form)
    require(is_within(body[:half], body[half:]) and half <= size)
    value, mask = (
        struct.unpack(form, part.ljust(size, b"\0")) for part in (body[:half], body[half:])
    )
    for name, field, field_mask in zip(names, value, mask, strict=True):
        if not name:
            require(not any(field_mask), errno.EOPNOTSUPP)
        elif field_mask:
            _set(match if kind == GRE else values, name, field)
            _set(match_mask if kind == GRE else masks, name, field_mask)
    if masks.vlan_tag:  # there is no way to ask for untagged frames
        values.flags |= layout.CUSTOMER_TAG
        masks.flags |= layout.CUSTOMER_TAG
    if kind in VERSIONS:
        require(not masks.ether_type or values.ether_type == {IPV4: 0x0800, IPV6: 0x86DD}[kind])
        values.flags |= VERSIONS[kind] << layout.VERSION_SHIFT
        masks.flags |= 15 << layout.VERSION_SHIFT
    if kind in PROTOCOLS:
        require(not masks.protocol or values.protocol == PROTOCOLS[kind])
        values.protocol, masks.protocol = PROTOCOLS[kind], 0xFF


def rank_of(entry, priority):
    """Lower ranks are tried first."""
    require(priority <= LAST_PRIORITY, errno.ENOMEM)
    value, mask = (Match.from_buffer_copy(each).outer for each in (entry.value, entry.mask))
    return MULTICAST_PRIORITY if value.dst_mac[0] & mask.dst_mac[0] & 1 else priority


def parse_flow(attributes, target):
    """Return the entry and its rank."""
    kind, size, priority, count, port, flags = struct.unpack_from("=IHHB2xBI", attributes)
    require(kind == 0 and not flags, errno.EOPNOTSUPP)
    require(port == 1)
    value, mask, drops, rest = Match(), Match(), False, attributes[16 : 16 + size]
    for _ in range(count):
        kind, size = struct.unpack_from("=IH", rest)
        if kind == DROP:
            drops = True
        else:
            _add(value, mask, kind, rest[8:size])
        rest = rest[size:]
    require(not rest)
    entry = Entry(bytes(value), bytes(mask), (target,), drops=drops)
    return entry, rank_of(entry, priority)


def merged(flows):
    """The entries, in the order in which they are tried. Equal rules share one."""
    alike = defaultdict(list)
    for flow in sorted(flows, key=lambda flow: flow.rank):
        alike[flow.rank, flow.rule.value, flow.rule.mask].append(flow.rule)
    return [
        rules[0]._replace(targets=tuple(target for rule in rules for target in rule.targets))
        for rules in alike.values()
    ]
