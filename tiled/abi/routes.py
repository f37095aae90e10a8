"""What the loop asks of `tiled.routing.native.lookup`, and what it is told.

An address is 16 bytes in network order, held as two words. An IPv4 one is `::ffff:a.b.c.d`.
"""

from typing import Final

from tiled.jit.layout import I64, U8, Array, Layout, array

PATHS: Final = ("fast", "kernel", "local", "drop")
FAST, KERNEL, LOCAL, DROP = range(len(PATHS))

# Why a packet does not take the fast path.
REASONS: Final = (
    "none",
    "no_fast_path",  # the tile has only kernel sockets
    "other_interface",
    "above_mtu",
    "mirror_behind",
    "mirror_full",
    "no_neighbour",
    "unmodelled_rule",
    "unmodelled_route",
    "unmodelled_link",
    "ipsec",
    "nested_tunnel",
    "local_listener",  # a local socket may want this datagram, alone or as well as the wire
    "unknown_source",  # the source is not the host's, or the kernel's choice cannot be known
    "no_net_admin",  # without CAP_NET_ADMIN, IPsec policies cannot be seen
    "translated",  # NAT may have changed the peer's datagrams, and must change ours back
    "fast_path_off",
    "firewall",
    "no_route",
    "blackhole",
    "unreachable",
    "prohibit",
)
(
    NONE,
    NO_FAST_PATH,
    OTHER_INTERFACE,
    ABOVE_MTU,
    MIRROR_BEHIND,
    MIRROR_FULL,
    NO_NEIGHBOUR,
    UNMODELLED_RULE,
    UNMODELLED_ROUTE,
    UNMODELLED_LINK,
    IPSEC,
    NESTED_TUNNEL,
    LOCAL_LISTENER,
    UNKNOWN_SOURCE,
    NO_NET_ADMIN,
    TRANSLATED,
    FAST_PATH_OFF,
    FIREWALL,
    NO_ROUTE,  # this one and those after it come with DROP
    BLACKHOLE,
    UNREACHABLE,
    PROHIBIT,
) = range(len(REASONS))


class Query(Layout):
    destination_high: I64
    destination_low: I64
    source_high: I64  # both words 0: choose the source as the kernel would
    source_low: I64
    interface: I64  # as for a socket bound to a device, or a link-local scope; else 0
    tos: I64
    flow_hash: I64  # 32 bits


class Route(Layout):
    """With FAST all is set; with LOCAL, the source and the interface; else `reason`."""

    path: I64
    reason: I64  # an index into REASONS
    source_high: I64
    source_low: I64
    gateway_high: I64  # both words 0: on link
    gateway_low: I64
    interface: I64  # as `ip route get` names it: a tunnel, VLAN or bond too
    carrier: I64  # the interface under any tunnel and VLAN: the one whose tiles can send this
    mtu: I64  # of the inner IP packet
    ttl: I64  # the route's or the host's default, for unicast
    dont_fragment: I64
    flow_label: I64
    vlan: I64  # the 802.1Q tag control field; -1 for none
    macs: Array[int] = array(U8, 12)  # destination, then source
    # For GRE in IPv4. The addresses are four bytes in network order, as `load32` reads them.
    tunnelled: I64
    tunnel_source: I64
    tunnel_destination: I64
    tunnel_key: I64  # -1 for none
    tunnel_ttl: I64  # 0: inherit
    tunnel_tos: I64  # -1: inherit
    tunnel_dont_fragment: I64
