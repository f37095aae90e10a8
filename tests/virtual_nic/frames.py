"""The card's parser, its checksums and its hash."""

from tests.virtual_nic import layout
from tests.virtual_nic.layout import Card, Headers, Match, Target
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, routine
from tiled.jit.layout import address_of

IPV4, IPV6, VLAN = 0x0800, 0x86DD, 0x8100
TCP, UDP, FRAGMENT, GRE = 6, 17, 44, 47
GRE_CHECKSUM, GRE_KEY, GRE_SEQUENCE = 0x8000, 0x2000, 0x1000
L3_OK, L4_OK = 2, 4  # as in a completion's hds_ip_ext
hash_input = raw.stack(40)


@routine
def ones_sum(start: int, length: int, total: int) -> int:
    for offset in range(0, length - 1, 2):
        total += raw.load_be16(start + offset)
    if length & 1:
        total += raw.load8(start + length - 1) << 8
    while total >> 16:
        total = (total & 0xFFFF) + (total >> 16)
    return total


@routine
def udp_sum(headers: Headers, udp: int, length: int) -> int:
    return ones_sum(udp, length, ones_sum(address_of(headers.src_ip), 32, UDP + length))


@routine
def parse_ethernet(headers: Headers, frame: int, end: int) -> int:
    """Return where the next header starts."""
    raw.copy(address_of(headers.dst_mac), frame, 6)
    raw.copy(address_of(headers.src_mac), frame + 6, 6)
    headers.ether_type = raw.load_be16(frame + 12)
    if headers.ether_type != VLAN or frame + 18 > end:
        return frame + 14
    headers.tagged = 1
    headers.vlan_tag = raw.load_be16(frame + 14)
    headers.ether_type = raw.load_be16(frame + 16)
    return frame + 18


@routine
def parse_ip(card: Card, headers: Headers, kind: int, ip: int, end: int) -> tuple[int, int]:
    """Return where the payload starts (0 if it cannot be found) and its length (0 if not whole)."""
    fragment = 0  # the offset, then the "more" bit
    if kind == IPV4 and ip + 20 <= end and raw.load8(ip) >> 4 == 4 and raw.load8(ip) & 15 >= 5:
        headers.ip_version, headers.protocol = 4, raw.load8(ip + 9)
        raw.copy(address_of(headers.src_ip), ip + 12, 4)
        raw.copy(address_of(headers.dst_ip), ip + 16, 4)
        payload, stop = ip + 4 * (raw.load8(ip) & 15), ip + raw.load_be16(ip + 2)
        fragment = (raw.load_be16(ip + 6) & 0x1FFF) << 1 | raw.load8(ip + 6) >> 5 & 1
    elif kind == IPV6 and ip + 40 <= end and raw.load8(ip) >> 4 == 6:
        headers.ip_version, headers.protocol = 6, raw.load8(ip + 6)
        raw.copy(address_of(headers.src_ip), ip + 8, 32)
        payload, stop = ip + 40, ip + 40 + raw.load_be16(ip + 4)
        while headers.protocol in (0, 43, FRAGMENT, 60) and payload + 8 <= end and fragment < 2:
            size = 8 + 8 * raw.load8(payload + 1)
            if headers.protocol == FRAGMENT:
                size = 8
                fragment = raw.load_be16(payload + 2) >> 3 << 1 | raw.load8(payload + 3) & 1
            headers.protocol = raw.load8(payload)
            payload += size
    else:
        return 0, 0
    if fragment > 1 or (fragment and not card.catches_first_fragment) or payload + 4 > end:
        return 0, 0
    if headers.protocol in (TCP, UDP):
        headers.src_port, headers.dst_port = raw.load_be16(payload), raw.load_be16(payload + 2)
    return payload, 0 if fragment or not payload <= stop <= end else stop - payload


@routine
def verify(headers: Headers, ip: int, payload: int, length: int) -> int:
    if not payload:
        return 0
    good = L3_OK if headers.ip_version == 6 or ones_sum(ip, payload - ip, 0) == 0xFFFF else 0
    if headers.protocol == UDP and length >= 8 and raw.load_be16(payload + 4) == length:
        if raw.load16(payload + 6) == 0:
            return good | (L4_OK if headers.ip_version == 4 else 0)
        return good | (L4_OK if udp_sum(headers, payload, length) == 0xFFFF else 0)
    return good


@routine
def parse(card: Card, frame: int, length: int) -> tuple[int, int]:
    """Fill in `card.match`. Return which checksums hold, without and with a look into GRE."""
    match, end = card.match, frame + length
    raw.fill(address_of(match), 0, Match.SIZE)
    ip = parse_ethernet(match.outer, frame, end)
    payload, size = parse_ip(card, match.outer, match.outer.ether_type, ip, end)
    good = verify(match.outer, ip, payload, size)
    if not payload or match.outer.protocol != GRE:
        return good, good
    flags = raw.load_be16(payload)
    match.gre_protocol = raw.load_be16(payload + 2)
    if flags & GRE_KEY:
        match.gre_key = raw.load_be32(payload + (8 if flags & GRE_CHECKSUM else 4))
    ip = payload + 4 + 4 * raw.count_ones(flags & (GRE_CHECKSUM | GRE_KEY | GRE_SEQUENCE))
    payload, size = parse_ip(card, match.inner, match.gre_protocol, ip, end)
    return good, verify(match.inner, ip, payload, size) & (good | L4_OK)


@routine
def fill_checksums(card: Card, frame: int, length: int, network: int, transport: int) -> None:
    headers = card.match.outer
    raw.fill(address_of(headers), 0, Headers.SIZE)
    ip = parse_ethernet(headers, frame, frame + length)
    payload, size = parse_ip(card, headers, headers.ether_type, ip, frame + length)
    if network and payload and headers.ip_version == 4:
        raw.store16(ip + 10, 0)
        raw.store_be16(ip + 10, ~ones_sum(ip, payload - ip, 0))
    if transport and size >= 8 and headers.protocol == UDP:
        raw.store16(payload + 6, 0)
        total = udp_sum(headers, payload, size)
        raw.store_be16(payload + 6, total if total == 0xFFFF else ~total)


@routine
def toeplitz(key: int, data: int, length: int) -> int:
    result = 0
    for offset in range(length):
        window = raw.load_be32(key + offset) << 8 | raw.load8(key + offset + 4)
        byte = raw.load8(data + offset)
        for bit in range(8):
            result ^= window >> 8 - bit & -(byte >> 7 - bit & 1)
    return result & 0xFFFFFFFF


@export
def flow_hash(target: Target, match: Match) -> int:
    """Fields of a protocol that the frame does not have are left out, as the card leaves them."""
    headers = match.inner if target.fields & layout.HASH_INNER else match.outer
    data, length = hash_input(), 0
    size = 4 if headers.ip_version == 4 else 16
    addresses = target.fields if headers.ip_version == 4 else target.fields >> 2
    if headers.ip_version and addresses & layout.HASH_SRC_IPV4:
        raw.copy(data + length, address_of(headers.src_ip), size)
        length += size
    if headers.ip_version and addresses & layout.HASH_DST_IPV4:
        raw.copy(data + length, address_of(headers.dst_ip), size)
        length += size
    if length == 0:
        return 0
    if headers.protocol == UDP and target.fields & layout.HASH_SRC_UDP:
        raw.store_be16(data + length, headers.src_port)
        length += 2
    if headers.protocol == UDP and target.fields & layout.HASH_DST_UDP:
        raw.store_be16(data + length, headers.dst_port)
        length += 2
    return toeplitz(address_of(target.key), data, length)
