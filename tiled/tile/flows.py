"""Decides once for each flow how its datagrams leave, and prepares its headers."""

from typing import Final

from tiled.abi import formats as f
from tiled.abi.counters import TX_BAD_SOURCE, TX_MALFORMED, TX_NO_ROUTE
from tiled.abi.frames import SEND_CHECKSUM, SEND_HASH_SHIFT, QueueState
from tiled.abi.layout import Send
from tiled.abi.peers import SLOW_IN, SLOW_OUT
from tiled.abi.routes import (
    ABOVE_MTU,
    DROP,
    FAST,
    FAST_PATH_OFF,
    FIREWALL,
    KERNEL,
    LOCAL,
    LOCAL_LISTENER,
    NO_FAST_PATH,
    OTHER_INTERFACE,
    TRANSLATED,
    UNKNOWN_SOURCE,
    Route,
)
from tiled.abi.tile import FLOWS, IDENTS, WAITING, Binding, Flow, Tile, TileChannel, TxSockets
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.ring.sends import own_tos, scope_of
from tiled.routing.layout import LOOPBACK_INDEX
from tiled.routing.native.hints import hints_of, is_translated, narrowed
from tiled.routing.native.lookup import generation, is_local, resolve
from tiled.tile.delivery import find_binding
from tiled.tile.firewall import awaits_steering, needs_kernel
from tiled.wire.addresses import flow_hash, is_ipv4, is_loopback, is_multicast, mapped
from tiled.wire.build import write_ip, write_ipv4, write_udp
from tiled.wire.checksum import sum_addresses, sum_plain_ipv4
from tiled.wire.ecn import encapsulate

EPOCH_NS: Final = 1_000_000_000  # asking again tells the mirror that a neighbour is in use
LOOPBACK_IPV4: Final = 0x0100007F


@inline
def expire_flows(tile: Tile) -> None:
    """Start a new epoch if the routes or the hints have changed.

    A change counts once it is whole. Until then the mirror has no answers, so every flow would
    take the kernel path for a moment, and be reordered.
    """
    tables = tile.tables
    current = (generation(tables) & ~1) + hints_of(tables).changes.acquire() if tables else 0
    if current != tile.generation or tile.now >= tile.epoch_ends:
        tile.generation, tile.epoch_ends = current, tile.now + EPOCH_NS
        tile.epoch += 1


@inline
def header_of(flow: Flow) -> Send:
    """The tile's own copy of what the consumer wrote, without the length."""
    return Send.at(address_of(flow.key))


@inline
def _choose_source(channel: TileChannel, flow: Flow) -> bool:
    """False unless the channel may send from there."""
    header = header_of(flow)
    flow.fd = -1
    for index in range(channel.tx_port_count):
        endpoint = TxSockets.at(channel.tx_sockets, index)
        if header.source_port == endpoint.port or header.source_port == 0:
            flow.source_port, flow.fd = endpoint.port, endpoint.fd6 if flow.six else endpoint.fd4
            break
    high, low = header.source_high, header.source_low
    if channel.address_high | channel.address_low:
        if high | low and (high, low) != (channel.address_high, channel.address_low):
            return False
        high, low = channel.address_high, channel.address_low
    flow.source_high, flow.source_low = high, low
    if high | low and (is_ipv4(high, low) == flow.six or is_multicast(high, low)):
        return False
    return flow.fd >= 0


@inline
def _ask(tile: Tile, channel: TileChannel, flow: Flow, ports: int, hashed: int) -> Route:
    header, query, route = header_of(flow), tile.query, tile.route
    high, low = header.destination_high, header.destination_low
    has_source = flow.source_high | flow.source_low != 0
    route.path, route.reason = KERNEL, NO_FAST_PATH
    route.source_high, route.source_low = flow.source_high, flow.source_low
    if channel.kernel_only:
        route.reason = FAST_PATH_OFF
    elif tile.tables and is_translated(tile.tables, (high, low), ports):
        route.reason = TRANSLATED
    elif is_loopback(high, low) and not channel.interface:  # known with no mirror
        route.reason = LOCAL_LISTENER
        if not has_source:
            route.source_low = low if flow.six else mapped(LOOPBACK_IPV4)
        if is_loopback(route.source_high, route.source_low):
            route.path, route.interface = LOCAL, LOOPBACK_INDEX
    elif (
        tile.tables and has_source and not is_local(tile.tables, flow.source_high, flow.source_low)
    ):
        route.reason = UNKNOWN_SOURCE  # the kernel knows whether to allow it
    elif tile.tables:
        query.destination_high, query.destination_low = high, low
        query.source_high, query.source_low = flow.source_high, flow.source_low
        query.interface = channel.interface if channel.interface else scope_of(header)
        query.tos, query.flow_hash = own_tos(header, channel.tos) & ~f.ECN, hashed
        resolve(tile.tables, query, route)
    return route


@inline
def _write_tunnel(route: Route, ip: int, six: bool, tos: int, ttl: int) -> int:
    """Returns where the inner IP header starts. `write_ip` sets GRE's type only with no key."""
    raw.store_be16(ip - 2, f.TYPE_IPV4)
    write_ipv4(
        ip,
        route.tunnel_source,
        route.tunnel_destination,
        f.PROTOCOL_GRE,
        encapsulate(tos if route.tunnel_tos < 0 else route.tunnel_tos, tos),
        route.tunnel_ttl if route.tunnel_ttl else ttl,
        f.DONT_FRAGMENT if route.tunnel_dont_fragment else 0,
    )
    gre, has_key = ip + f.IPV4, route.tunnel_key >= 0
    raw.store_be16(gre, has_key * f.GRE_HAS_KEY)
    raw.store_be16(gre + 2, f.TYPE_IPV6 if six else f.TYPE_IPV4)
    return gre + f.GRE + 4 * has_key


@inline
def _write_template(channel: TileChannel, flow: Flow, route: Route) -> None:
    header, frame, six = header_of(flow), address_of(flow.template), flow.six != 0
    destination = header.destination_high, header.destination_low
    ttl, tos = channel.ttl if channel.ttl else route.ttl, own_tos(header, channel.tos)
    if is_multicast(destination[0], destination[1]):
        ttl = channel.multicast_ttl
    raw.copy(frame, address_of(route.macs), f.ETHERNET_TYPE)
    ip = frame + f.ETHERNET
    flow.outer = 0
    if route.path == FAST and route.vlan >= 0:
        raw.store_be32(frame + f.ETHERNET_TYPE, f.TYPE_VLAN << 16 | route.vlan)
        ip += f.VLAN_TAG
    if route.path == FAST and route.tunnelled:
        flow.outer = ip - frame
        ip = _write_tunnel(route, ip, six, tos, ttl)
    extra = route.flow_label if six else route.dont_fragment * f.DONT_FRAGMENT
    udp = write_ip(ip, six, (route.source_high, route.source_low), destination, tos, ttl, extra)
    if flow.outer and route.tunnel_key >= 0:
        raw.store_be32(ip - 4, route.tunnel_key)
    write_udp(udp, flow.source_port, header.destination_port, 0)
    flow.ip, flow.header_length = ip - frame, udp + f.UDP - frame
    flow.ip_sum = sum_plain_ipv4(ip)
    flow.udp_sum = sum_addresses(ip, six) + raw.load32(udp)


@inline
def _choose_ident(tile: Tile, flow: Flow, route: Route) -> None:
    """As the kernel does: a counter for each destination, which moves at random while it rests."""
    destination = route.tunnel_destination if flow.outer else header_of(flow).destination_low
    ident = tile.idents[flow_hash(tile.secret, destination, 0) & (IDENTS - 1)]
    now = tile.now // 1_000_000
    rested, ident.last_used = now - ident.last_used, now
    spread = rested // 4 + 1 if ident.counter else 1 << 16
    ident.counter += flow_hash(tile.secret, tile.now, destination) % spread
    flow.ident = address_of(ident)


@routine
def _decide(tile: Tile, channel: TileChannel, flow: Flow) -> None:
    header = header_of(flow)
    flow.channel, flow.epoch, flow.room = address_of(channel), tile.epoch, channel.max_datagram
    flow.sender_number = flow.source_port = 0
    flow.six = not is_ipv4(header.destination_high, header.destination_low)
    flow.path, flow.reason = DROP, TX_BAD_SOURCE if header.destination_port else TX_MALFORMED
    if not header.destination_port or not _choose_source(channel, flow):
        return
    ports = flow.source_port << 16 | header.destination_port
    hashed = flow_hash(header.destination_high, header.destination_low, ports)
    route = _ask(tile, channel, flow, ports, hashed)
    if route.path == DROP:
        flow.reason = TX_NO_ROUTE
        return
    to = header.destination_high, header.destination_low
    if awaits_steering(tile, channel, to, ports):
        flow.path = WAITING
        return
    flow.path, flow.reason = KERNEL, route.reason if tile.queues else NO_FAST_PATH
    if route.path == KERNEL or (route.path == FAST and not tile.queues):
        return
    _write_template(channel, flow, route)
    source = route.source_high, route.source_low
    is_filtered = needs_kernel(tile, channel, SLOW_OUT, route.interface, (source, to), ports)
    if route.path == LOCAL:
        ip = address_of(flow.template) + flow.ip
        flow.binding = find_binding(
            tile, ip, flow.six != 0, header.destination_port, route.interface
        )
        flow.path, flow.reason = (LOCAL if flow.binding else KERNEL), LOCAL_LISTENER
        if flow.binding:
            receiver = TileChannel.at(Binding.at(flow.binding).channel)
            its_ports = header.destination_port << 16 | flow.source_port
            if receiver.kernel_only:
                flow.path, flow.reason = KERNEL, FAST_PATH_OFF
            elif is_filtered or needs_kernel(
                tile, receiver, SLOW_IN, route.interface, (to, source), its_ports
            ):
                flow.path, flow.reason = KERNEL, FIREWALL
        flow.source_high, flow.source_low = source
    elif route.carrier != tile.interface:
        flow.reason = OTHER_INTERFACE
    elif is_filtered:
        flow.reason = FIREWALL
    else:
        flow.path, flow.reason = FAST, ABOVE_MTU  # the reason of any that exceed `room`
        longest = min(narrowed(tile.tables, to, route.mtu, tile.now) + flow.ip, tile.max_frame)
        _choose_ident(tile, flow, route)
        flow.room = min(flow.room, longest - flow.header_length)
        offloaded = QueueState.at(tile.queues).offloads_checksum != 0 and not flow.outer
        flow.submit_flags = hashed << SEND_HASH_SHIFT | offloaded * SEND_CHECKSUM


@inline
def find_flow(tile: Tile, channel: TileChannel, record: int, previous: Flow) -> Flow:
    """The flow of a `Send`. The consumer may be rewriting that, so each word is read once."""
    high, low = raw.load64_once(record), raw.load64_once(record + 8)
    source_high, source_low = raw.load64_once(record + 16), raw.load64_once(record + 24)
    ports = raw.load64_once(record + 32)
    flow = previous
    for attempt in range(2):
        key = flow.key
        differs = (key[0] ^ high) | (key[1] ^ low) | (key[2] ^ source_high) | (key[3] ^ source_low)
        differs |= (
            (key[4] ^ ports) | (flow.channel ^ address_of(channel)) | (flow.epoch ^ tile.epoch)
        )
        if raw.likely(differs == 0):
            return flow
        if attempt == 0:
            hashed = flow_hash(high ^ source_low, low, ports ^ address_of(channel))
            flow = tile.flows[hashed & (FLOWS - 1)]
    key = flow.key
    key[0], key[1], key[2], key[3], key[4] = high, low, source_high, source_low, ports
    _decide(tile, channel, flow)
    return flow
