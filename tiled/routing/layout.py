"""The tables in shared memory: written by the mirror, read by every tile.

Routes are in one trie for each table. All else is a record, which may hold a list, in one
hash table under (kind, number, address). Records name each other by offset. Here an address is a
128-bit number in two words, and an IPv4 one is `::ffff:a.b.c.d`.
"""

from typing import Final

from tiled.jit.layout import I32, I64, U8, U16, U32, Array, Atomic, Layout, array, new_line

MIB: Final = 1 << 20
SPAN: Final = 512 * MIB  # address space: only the pages in use take memory
MAX_RECORD_BYTES: Final = MIB
FILE_BYTES: Final = SPAN + 2 * MAX_RECORD_BYTES  # any record at any offset lies inside the file

IPV4, IPV6, RECORDS = range(3)  # the arenas; the first two also number the families
ARENAS: Final = ((256 * MIB, 512 * MIB), (64 * MIB, 256 * MIB), (MIB, 64 * MIB))
MAPPED: Final = 0xFFFF << 32  # the low word of ::ffff:0.0.0.0

RECORD_BUCKETS: Final = 1 << 15
FIB_INFO_BUCKETS: Final = 1 << 14
MAX_TABLES: Final = 4096  # for each family
MAX_HOPS: Final = 256
MAX_CHAIN: Final = 8192  # a reader gives up on a longer list: it may be reading a torn one
MAX_BORDERS: Final = 1 << 14
WANTED_SLOTS: Final = 256
RECENT_SLOTS: Final = 1024
NARROW_SLOTS: Final = 1024
TRANSLATED_SLOTS: Final = 1 << 16
BUFFER_BYTES: Final = 1 << 17
STRIDE: Final = 4  # address bits for each level of a trie
FANOUT: Final = 1 << STRIDE
MAX_LEVELS: Final = 128 // STRIDE + 1

# From linux/rtnetlink.h and linux/fib_rules.h.
RTN_UNICAST, RTN_LOCAL, RTN_MULTICAST = 1, 2, 5
RTN_BLACKHOLE, RTN_UNREACHABLE, RTN_PROHIBIT, RTN_THROW = range(6, 10)
RT_SCOPE_UNIVERSE, RT_SCOPE_LINK = 0, 253
RT_TABLE_DEFAULT, RT_TABLE_MAIN, RT_TABLE_LOCAL = 253, 254, 255
FR_ACT_TO_TBL, FR_ACT_GOTO, FR_ACT_NOP = 1, 2, 3
FR_ACT_UNREACHABLE, FR_ACT_PROHIBIT = 7, 8
LOOPBACK_INDEX: Final = 1

# The kinds of record:   number, address -> content
(
    SETTINGS,  # -> Settings
    LINK,  # link -> LinkFact
    OWN,  # 0 or link, address -> Word: the link that has it, or SEVERAL
    SOURCES4,  # link -> Source list, in the kernel's order. Link 0: for links without their own.
    SOURCES6,  # link -> Source list. Link 0: those of every link.
    LABELS,  # -> Label list
    RULES,  # family -> RuleFact list
    NEXTHOP,  # id -> Hop list; empty for a blackhole
    NEIGHBOUR,  # link, address -> NeighbourFact
    EXCEPTION,  # 0, address -> Word: the path MTU, or 0 if only the kernel knows the way
    MEMBER,  # link, group -> nothing
    POLICIES,  # family -> Selector list, of outbound IPsec policies
    VLAN,  # carrier, VLAN id -> Word: the link
    TUNNEL,  # key + 1, (local, remote) -> Word: the link, or 0 if it is the kernel's to unwrap
) = range(14)
SEVERAL: Final = -1


class Record(Layout, size=32):
    """Its content follows it."""

    next: U32
    size: U32
    key: I64  # the number, above eight bits of kind
    high: I64
    low: I64


class Word(Layout):
    value: I64


class Settings(Layout):
    ttl: U8
    blind: U8  # IPsec policies cannot be read
    all_groups: U8  # any group may have a local listener
    odd_sources: U8  # an IPv6 address is optimistic or a home address
    stock_rules: U8  # the IPv4 rules are the three that every host starts with
    source_rules: U8  # an IPv6 rule looks at the source
    discovers_mtu: U8  # IPv4 packets get "don't fragment"
    labels_flows: U8  # IPv6 packets get a flow label
    stateless_labels: U8  # from the upper half of the range
    label_secret: I64


OTHER_LINK, ETHERNET, GRE = range(3)


class LinkRecord(Layout):
    kind: U8  # OTHER_LINK too while it is down
    hop_limit: U8
    own_sources_only: U8  # use_oif_addrs_only
    mac: Array[int] = array(U8, 6)
    carrier: U32  # for a tunnel, the link that it is bound to, or 0
    vlan: I32
    mtu: U32
    mtu6: U32
    local: U32
    remote: U32
    key: I64
    tos: I32
    ttl: U8
    discovers_mtu: U8
    ignores_df: U8


class Source(Layout):
    high: I64
    low: I64
    link: U32
    length: U8
    scope: U8  # IPv4 only
    preferred: U8  # IPv6: not deprecated
    private: U8  # IPv6: temporary or not, as its link prefers
    subnet: U32  # IPv4: the address that `length` applies to; the peer's, if it has one


class Prefix(Layout):
    high: I64
    low: I64
    mask_high: I64
    mask_low: I64


class Label(Layout):
    prefix: Prefix
    link: U32
    label: U32


class Selector(Layout):
    destination: Prefix
    source: Prefix
    protocol: I64  # 0: any


class RuleRecord(Layout):
    destination: Prefix
    source: Prefix
    target: U32  # a table, or the position of the rule to go to
    interface: I32  # 0: any
    suppress: I32  # ignore a route whose prefix is this long or shorter
    action: U8
    tos: U8
    protocol: U8
    never: U8  # it selects only forwarded packets, or a link that is gone
    inverted: U8
    partial: U8  # it also selects on something that we do not know


class NeighbourRecord(Layout):
    mac: Array[int] = array(U8, 6)
    stale: U8


class Hop(Layout, size=24):
    high: I64  # the gateway; both words 0: on link
    low: I64
    link: U32
    weight: U16
    dead: U16


# FibInfo.flags
UNMODELLED: Final = 1
UNKNOWN_HOPS: Final = 2  # too many to hold
OVERSHADOWS: Final = 4  # source-specific or expired: no answer for this prefix is safe


class FibInfo(Layout, size=48):
    """All of a route but its prefix and metric, shared by the routes that agree. Hops follow."""

    next: U32
    users: U32
    digest: I64  # of what tells routes apart and is not kept. From here on, FibInfos are compared.
    source_high: I64
    source_low: I64
    nexthop: U32
    mtu: U16
    hops: U16
    type: U8
    scope: U8
    ttl: U8
    preference: U8  # of an IPv6 router: higher is better
    flags: U8


# Entry.flags
SIBLING: Final = 1  # one hop of an IPv6 multipath route: the kernel too keeps a route for each
REPLAYED: Final = 2  # replaced by an event that the dump may already have included


class Entry(Layout, size=16):
    """A route. A node lists its own by length, longest first, then in the kernel's order."""

    next: U32
    fib_info: U32
    metric: U32
    length: U8
    bits: U8  # the prefix's bits after the node's
    tos: U8
    flags: U8


class Node(Layout, size=32):
    """Holds the prefixes of `depth` to `depth + STRIDE - 1` bits under its key.

    If it `branches`, FANOUT offsets of deeper nodes follow. Levels that would neither hold a route
    nor branch are left out.
    """

    high: I64  # an IPv4 key is in the top 32 bits
    low: I64
    entries: U32
    depth: U8
    branches: U8


class Root(Layout):
    table: U32
    node: U32


class Wanted(Layout, size=32):
    """A neighbour that a tile missed, or used while stale. Tiles overwrite each other here."""

    high: I64
    low: I64
    link: U32
    resolve: U32  # the kernel path may choose another hop, and so never resolve this one
    check: I64  # the sum of the others, so that a mix of two requests is seen


class Hints(Layout):
    """See `native.hints`.

    A slot of `translated` holds the last round in which a tile or conntrack named one of its flows.
    A round starts with each dump of conntrack, and a whole dump makes earlier rounds void.
    """

    changes: Atomic
    translates: Atomic  # the host may have NAT
    round: Atomic
    oldest_round: Atomic
    any_translated: Atomic = new_line()  # set with a slot, and cleared before a dump
    narrow: Array[Atomic] = array(Atomic, NARROW_SLOTS, new_line=True)  # expiry, hash and MTU
    translated: Array[int] = array(U32, TRANSLATED_SLOTS)


class Header(Layout):
    generation: Atomic  # odd during a change
    doubt: Array[int] = array(U32, 2)  # by family: why every answer is KERNEL, or 0
    any_wanted: Atomic = new_line()
    in_use: Atomic  # set by tiles and cleared by the mirror, which polls less while it is clear
    wanted: Array[Wanted] = array(Wanted, WANTED_SLOTS, new_line=True)
    recent: Array[int] = array(I64, RECENT_SLOTS)  # IPv4 flows: source << 32 | destination
    roots: Array[Root] = array(Root, 2 * MAX_TABLES)
    buckets: Array[int] = array(U32, RECORD_BUCKETS)
    hints: Hints = new_line()


# The rest is private to the mirror.

SIZE_CLASSES: Final = 40


class Arena(Layout):
    top: I64
    end: I64
    free: Array[int] = array(U32, SIZE_CLASSES)


# Family.state
LIVE, REPLAYING, LOADING, UNSURE, FULL = range(5)


class Family(Layout):
    state: I64  # REPLAYING: the events may be older than the dump. From UNSURE on: no events.
    routes: I64
    expiry: I64  # when the first route expires, on the monotonic clock; 0 for never
    border_count: I64
    borders: Array[int] = array(U32, MAX_BORDERS)  # the IPv4 keys at which the dump paused
    fib_infos: Array[int] = array(U32, FIB_INFO_BUCKETS)


class Message(Layout):
    """A parsed route message."""

    family: I64
    table: I64
    high: I64
    low: I64
    length: I64
    tos: I64
    metric: I64
    multipath: I64
    expires: I64  # in hundredths of a second
    fib_info: FibInfo
    hops: Array[Hop] = array(Hop, MAX_HOPS)


class Editor(Layout):
    tables: I64
    arenas: Array[Arena] = array(Arena, 3)
    families: Array[Family] = array(Family, 2)
    message: Message
    buffer: I64  # BUFFER_BYTES, for one datagram
    position: I64  # of the next message in it
    filled: I64


# What `pump` returns, if not minus an errno.
MORE, OTHER_MESSAGE, INTERRUPTED = range(1, 4)
