"""The card's parser, its checksums and its hash."""

from tests.card import layout
from tests.card.layout import Card, Headers, Match, Target
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, routine
from tiled.jit.layout import address_of

IPV4, IPV6, VLAN, SERVICE_VLAN = 0x0800, 0x86DD, 0x8100, 0x88A8
TCP, UDP, FRAGMENT, GRE = 6, 17, 44, 47
GRE_CHECKSUM, GRE_KEY, GRE_SEQUENCE = 0x8000, 0x2000, 0x1000
L3_OK, L4_OK = 2, 4  # as in a completion's hds_ip_ext
INNER_L3_SUM, INNER_L4_SUM, L3_SUM, L4_SUM = 0x10, 0x20, 0x40, 0x80  # as in a request's cs_flags
FIN_AND_PUSH = 0x09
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
def transport_sum(headers: Headers, start: int, length: int) -> int:
    pseudo = ones_sum(address_of(headers.src_ip), 32, headers.protocol + length)
    return ones_sum(start, length, pseudo)


@routine
def version_of(headers: Headers) -> int:
    return headers.flags >> layout.VERSION_SHIFT & 15


@routine
def parse_ethernet(match: Match, frame: int, end: int) -> int:
    """Look past up to two tags. Return where the next header starts."""
    headers, at = match.outer, frame + 12
    raw.copy(address_of(headers.dst_mac), frame, 6)
    raw.copy(address_of(headers.src_mac), frame + 6, 6)
    if raw.load_be16(at) in (VLAN, SERVICE_VLAN) and at + 6 <= end:
        headers.flags = layout.CUSTOMER_TAG if raw.load_be16(at) == VLAN else layout.SERVICE_TAG
        headers.vlan_tag = raw.load_be16(at + 2)
        at += 4
    if raw.load_be16(at) in (VLAN, SERVICE_VLAN) and at + 6 <= end:
        is_customers = raw.load_be16(at) == VLAN
        match.second_tags = (
            layout.SECOND_CUSTOMER_TAG if is_customers else layout.SECOND_SERVICE_TAG
        )
        at += 4
    headers.ether_type = raw.load_be16(at)
    return at + 2


@routine
def parse_ip(card: Card, headers: Headers, kind: int, ip: int, end: int) -> tuple[int, int]:
    """Return where the payload starts (0 if it cannot be found) and its length (0 if not whole)."""
    fragment = 0  # the offset, then the "more" bit
    if kind == IPV4 and ip + 20 <= end and raw.load8(ip) >> 4 == 4 and raw.load8(ip) & 15 >= 5:
        headers.flags |= 4 << layout.VERSION_SHIFT
        headers.traffic_class, headers.protocol = raw.load8(ip + 1), raw.load8(ip + 9)
        raw.copy(address_of(headers.src_ip) + 12, ip + 12, 4)
        raw.copy(address_of(headers.dst_ip) + 12, ip + 16, 4)
        payload, stop = ip + 4 * (raw.load8(ip) & 15), ip + raw.load_be16(ip + 2)
        fragment = (raw.load_be16(ip + 6) & 0x1FFF) << 1 | raw.load8(ip + 6) >> 5 & 1
    elif kind == IPV6 and ip + 40 <= end and raw.load8(ip) >> 4 == 6:
        headers.flags |= 6 << layout.VERSION_SHIFT
        headers.traffic_class, headers.protocol = raw.load_be16(ip) >> 4, raw.load8(ip + 6)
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
    headers.flags |= layout.IS_FRAGMENT if fragment else 0
    if fragment > 1 or (fragment and not card.catches_first_fragment) or payload + 4 > end:
        return 0, 0
    ports = raw.load_be16(payload), raw.load_be16(payload + 2)
    if headers.protocol == TCP:
        headers.tcp_src_port, headers.tcp_dst_port = ports
    elif headers.protocol == UDP:
        headers.udp_src_port, headers.udp_dst_port = ports
    return payload, 0 if fragment or not payload <= stop <= end else stop - payload


@routine
def verify(headers: Headers, ip: int, payload: int, length: int) -> int:
    if not payload:
        return 0
    good = L3_OK if version_of(headers) == 6 or ones_sum(ip, payload - ip, 0) == 0xFFFF else 0
    is_udp = headers.protocol == UDP and length >= 8 and raw.load_be16(payload + 4) == length
    if is_udp and raw.load16(payload + 6) == 0:
        return good | (L4_OK if version_of(headers) == 4 else 0)
    if is_udp or (headers.protocol == TCP and length >= 20):
        return good | (L4_OK if transport_sum(headers, payload, length) == 0xFFFF else 0)
    return good


@routine
def parse_outer(card: Card, frame: int, length: int) -> tuple[int, int, int]:
    """Start `card.match` anew. Return the IP header's address, and what `parse_ip` does."""
    outer = card.match.outer
    raw.fill(address_of(card.match), 0, Match.SIZE)
    ip = parse_ethernet(card.match, frame, frame + length)
    payload, size = parse_ip(card, outer, outer.ether_type, ip, frame + length)
    return ip, payload, size


@routine
def parse_gre(card: Card, gre: int, end: int) -> tuple[int, int, int]:
    """The same for the packet in a tunnel."""
    match, flags = card.match, raw.load_be16(gre)
    present = flags & (GRE_CHECKSUM | GRE_KEY | GRE_SEQUENCE)
    match.gre_flags, match.gre_protocol = present >> 8, raw.load_be16(gre + 2)
    if flags & GRE_KEY:
        match.gre_key = raw.load_be32(gre + (8 if flags & GRE_CHECKSUM else 4))
    ip = gre + 4 + 4 * raw.count_ones(present)
    payload, size = parse_ip(card, match.inner, match.gre_protocol, ip, end)
    return ip, payload, size


@routine
def parse(card: Card, frame: int, length: int) -> tuple[int, int]:
    """Fill in `card.match`. Return which checksums hold, without and with a look into GRE."""
    ip, payload, size = parse_outer(card, frame, length)
    card.match.source_metadata = card.source_metadata
    good = verify(card.match.outer, ip, payload, size)
    if not payload or card.match.outer.protocol != GRE:
        return good, good
    ip, payload, size = parse_gre(card, payload, frame + length)
    return good, verify(card.match.inner, ip, payload, size) & (good | L4_OK)


@routine
def fill_in(headers: Headers, ip: int, payload: int, size: int, flags: int) -> None:
    if flags & L3_SUM and payload and version_of(headers) == 4:
        raw.store16(ip + 10, 0)
        raw.store_be16(ip + 10, ~ones_sum(ip, payload - ip, 0))
    field = 6 if headers.protocol == UDP else 16
    if flags & L4_SUM and size >= field + 2 and headers.protocol in (TCP, UDP):
        raw.store16(payload + field, 0)
        total = transport_sum(headers, payload, size)
        raw.store_be16(payload + field, total if total == 0xFFFF else ~total)


@routine
def fill_checksums(card: Card, frame: int, length: int, flags: int) -> None:
    ip, payload, size = parse_outer(card, frame, length)
    fill_in(card.match.outer, ip, payload, size, flags)
    if flags & (INNER_L3_SUM | INNER_L4_SUM) and payload and card.match.outer.protocol == GRE:
        ip, payload, size = parse_gre(card, payload, frame + length)
        fill_in(card.match.inner, ip, payload, size, flags << 2)


@routine
def headers_length(card: Card, frame: int, length: int) -> int:
    """Of a large TCP or UDP send. 0 for any other, since tunnels are not segmented here."""
    payload, protocol = parse_outer(card, frame, length)[1], card.match.outer.protocol
    if not payload or protocol not in (TCP, UDP):
        return 0
    return payload - frame + (4 * (raw.load8(payload + 12) >> 4) if protocol == TCP else 8)


@routine
def cut_segment(card: Card, length: int, headers: int, offset: int, size: int) -> int:
    """Make a frame of `card.outgoing` from `offset` on, in `card.segment`. Return its length."""
    frame, count = address_of(card.segment), min(size, length - offset)
    raw.copy(frame, address_of(card.outgoing), headers)
    raw.copy(frame + headers, address_of(card.outgoing) + offset, count)
    (ip, payload, _), end = parse_outer(card, frame, headers + count), frame + headers + count
    if version_of(card.match.outer) == 4:
        raw.store_be16(ip + 2, end - ip)
        raw.store_be16(ip + 4, raw.load_be16(ip + 4) + (offset - headers) // size)
    else:
        raw.store_be16(ip + 4, end - ip - 40)
    if card.match.outer.protocol == UDP:
        raw.store_be16(payload + 4, end - payload)
    else:
        raw.store_be32(payload + 4, raw.load_be32(payload + 4) + offset - headers)
        if offset + count < length:
            raw.store8(payload + 13, raw.load8(payload + 13) & ~FIN_AND_PUSH)
    return headers + count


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
    data, length, version = hash_input(), 0, version_of(headers)
    size = 4 if version == 4 else 16
    addresses = target.fields if version == 4 else target.fields >> 2
    if version and addresses & layout.HASH_SRC_IPV4:
        raw.copy(data + length, address_of(headers.src_ip) + 16 - size, size)
        length += size
    if version and addresses & layout.HASH_DST_IPV4:
        raw.copy(data + length, address_of(headers.dst_ip) + 16 - size, size)
        length += size
    if length == 0:
        return 0
    ports = target.fields if headers.protocol == TCP else target.fields >> 2
    if headers.protocol in (TCP, UDP) and ports & layout.HASH_SRC_TCP:
        raw.store_be16(data + length, headers.tcp_src_port | headers.udp_src_port)
        length += 2
    if headers.protocol in (TCP, UDP) and ports & layout.HASH_DST_TCP:
        raw.store_be16(data + length, headers.tcp_dst_port | headers.udp_dst_port)
        length += 2
    return toeplitz(address_of(target.key), data, length)
