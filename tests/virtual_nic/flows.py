"""Turns a flow's specifications into a rule, refusing what the kernel's mlx5_ib refuses."""

import errno
import struct

from tests.virtual_nic.connection import require
from tests.virtual_nic.layout import Rule

ETHERNET, IPV4, IPV6, TCP, UDP, GRE, INNER, DROP = 0x20, 0x30, 0x31, 0x40, 0x41, 0x51, 0x100, 0x1001
LAST_PRIORITY = 7
MULTICAST_PRIORITY = LAST_PRIORITY + 1  # the kernel keeps multicast rules in a later table

# The fields of each filter. One named "" is a field that the model cannot match on.
FILTERS = {
    ETHERNET: ("!6s6sHH", "dst_mac", "src_mac", "ether_type", "vlan_tag"),
    IPV4: ("!4s4sB3s", "src_ip", "dst_ip", "protocol", ""),
    IPV6: ("!16s16s4sB3s", "src_ip", "dst_ip", "", "protocol", ""),
    TCP: ("!HH", "dst_port", "src_port"),
    UDP: ("!HH", "dst_port", "src_port"),
    GRE: ("!2sHI", "", "gre_protocol", "gre_key"),
}
IMPLIED = {
    IPV4: ("ip_version", 4),
    IPV6: ("ip_version", 6),
    TCP: ("protocol", 6),
    UDP: ("protocol", 17),
    GRE: ("protocol", 47),
}


def _set(record, name, value):
    if isinstance(value, bytes):
        getattr(record, name)[: len(value)] = value
    else:
        setattr(record, name, value)


def _add(rule, kind, body):
    side = "inner" if kind & INNER else "outer"
    kind &= ~INNER
    require(kind in FILTERS)
    values, masks = getattr(rule.value, side), getattr(rule.mask, side)
    form, *names = FILTERS[kind]
    half, size = len(body) // 2, struct.calcsize(form)
    require(not any(a & ~b for a, b in zip(body[:half], body[half:], strict=False)))
    require(half <= size)
    value, mask = (
        struct.unpack(form, part.ljust(size, b"\0")) for part in (body[:half], body[half:])
    )
    for name, field, field_mask in zip(names, value, mask, strict=True):
        if not name:
            require(not any(field_mask), errno.EOPNOTSUPP)
        elif field_mask:
            _set(rule.value if kind == GRE else values, name, field)
            _set(rule.mask if kind == GRE else masks, name, field_mask)
    if masks.vlan_tag:  # there is no way to ask for untagged frames
        values.tagged = masks.tagged = 1
    if kind in IMPLIED:
        name, number = IMPLIED[kind]
        require(not getattr(masks, name) or getattr(values, name) == number)
        _set(values, name, number)
        _set(masks, name, 0xFF)
    if masks.ether_type and masks.ip_version:
        require(values.ether_type == {4: 0x0800, 6: 0x86DD}[values.ip_version])


def parse_flow(attributes, target):
    """Return the rule and its rank: lower ranks are tried first."""
    kind, size, priority, count, port, flags = struct.unpack_from("=IHHB2xBI", attributes)
    require(kind == 0 and not flags, errno.EOPNOTSUPP)
    require(port == 1)
    require(priority <= LAST_PRIORITY, errno.ENOMEM)
    rule, rest = Rule(target=target), attributes[16 : 16 + size]
    for index in range(count):
        kind, size = struct.unpack_from("=IH", rest)
        if kind == DROP:
            rule.target = 0
        else:
            _add(rule, kind, rest[8:size])
        outer = rule.value.outer
        if index == 0 and (outer.dst_mac[0] & rule.mask.outer.dst_mac[0] & 1):
            priority = MULTICAST_PRIORITY
        if index == 0 and kind == IPV4 and outer.dst_ip[0] >> 4 == 0xE:
            priority = MULTICAST_PRIORITY
        rest = rest[size:]
    require(not rest)
    return rule, priority
