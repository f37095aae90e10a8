"""Turns what we know of the host into the records that compiled look-ups read."""

from collections import defaultdict
from collections.abc import Callable, Iterable

from tiled.host.links import LinkInfo
from tiled.routing.host import (
    IFA_F_DEPRECATED,
    IFA_F_SECONDARY,
    IFA_F_TEMPORARY,
    WORD,
    Address,
    Host,
    number,
)
from tiled.routing.ipsec import Policy
from tiled.routing.layout import (
    ETHERNET,
    GRE,
    IPV4,
    IPV6,
    LINK,
    OWN,
    RT_SCOPE_LINK,
    SEVERAL,
    SOURCES4,
    SOURCES6,
    TUNNEL,
    VLAN,
    LinkRecord,
    Selector,
    Source,
    Word,
)
from tiled.routing.policy import prefix
from tiled.routing.tables import Records
from tiled.routing.unannounced import Tuning

TuningOf = Callable[[LinkInfo], Tuning]


def word(value: int) -> bytes:
    return bytes(Word(value))


def _link(host: Host, link: LinkInfo, tuning_of: TuningOf) -> bytes:
    tuning = tuning_of(link)
    record = LinkRecord(mtu=link.mtu, mtu6=tuning.mtu6, hop_limit=tuning.hop_limit, vlan=link.vlan)
    record.own_sources_only = tuning.own_sources_only
    if not link.running:
        return bytes(record)
    if (carrier := host.carrier_of(link)) and carrier.running:
        record.kind, record.carrier = ETHERNET, carrier.index
        for position, octet in enumerate(link.mac):
            record.mac[position] = octet
    elif (tunnel := link.tunnel) and tunnel.plain and not link.in_vrf:
        record.kind, record.carrier, record.key = GRE, tunnel.link, tunnel.out_key
        record.local, record.remote = int.from_bytes(tunnel.local), int.from_bytes(tunnel.remote)
        record.ttl, record.tos = tunnel.ttl, tunnel.tos
        record.discovers_mtu, record.ignores_df = tunnel.discovers_mtu, tunnel.ignores_df
    return bytes(record)


def _owners(addresses: Iterable[Address]) -> Records:
    owners: dict[tuple[int, int], int] = {}
    for address in addresses:
        value = number(address.address)
        owners[address.link, value] = address.link
        if owners.setdefault((0, value), address.link) != address.link:
            owners[0, value] = SEVERAL
    return {key: word(link) for key, link in owners.items()}


def _sources(host: Host, tuning_of: TuningOf) -> dict[int, Records]:
    lists: dict[int, dict[int, bytearray]] = {
        kind: defaultdict(bytearray) for kind in (SOURCES4, SOURCES6)
    }
    for address in host.addresses:
        value, tuning = number(address.address), tuning_of(host.links[address.link])
        source = Source(high=value >> 64, low=value & WORD, link=address.link)
        source.length, source.scope = address.length, address.scope
        if len(address.address) == 16:
            source.preferred = not address.flags & IFA_F_DEPRECATED
            source.private = bool(address.flags & IFA_F_TEMPORARY) == tuning.prefers_temporary
            for link in (0, address.link):
                lists[SOURCES6][link] += bytes(source)
        elif not address.flags & IFA_F_SECONDARY:
            source.subnet = int.from_bytes(address.peer)
            if address.scope != RT_SCOPE_LINK:
                lists[SOURCES4][0] += bytes(source)
            if tuning.routes_localnet:
                source.scope = min(source.scope, RT_SCOPE_LINK)
            lists[SOURCES4][address.link] += bytes(source)
    return {
        kind: {(link, 0): bytes(sources) for link, sources in by_link.items()}
        for kind, by_link in lists.items()
    }


def host_records(host: Host, tuning_of: TuningOf) -> dict[int, Records]:
    """By kind."""
    links = host.links.values()
    return {
        LINK: {(link.index, 0): _link(host, link, tuning_of) for link in links},
        OWN: _owners(host.addresses),
        VLAN: {
            (link.parent, link.vlan): word(link.index)
            for link in links
            if link.parent and link.up and host.carrier_of(link)
        },
        TUNNEL: {
            (key + 1, int.from_bytes(local) << 64 | int.from_bytes(remote)): word(
                link.index if link else 0
            )
            for (local, remote, key), link in host.receiving_tunnels().items()
        },
        **_sources(host, tuning_of),
    }


def policy_records(policies: Iterable[Policy]) -> Records:
    selectors: dict[int, bytearray] = defaultdict(bytearray)
    for policy in policies:
        if policy.outbound:
            destination = prefix(policy.destination, policy.destination_length)
            selector = Selector(destination, prefix(policy.source, policy.source_length))
            selector.protocol = policy.protocol
            selectors[IPV4 if len(policy.source) == 4 else IPV6] += bytes(selector)
    return {(family, 0): bytes(content) for family, content in selectors.items()}
