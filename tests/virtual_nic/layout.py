"""The card's state. Python fills it in between two runs of the engine, so nothing is locked."""

from tiled.jit.layout import BE16, BE32, I16, I32, I64, U8, Array, Layout, array

OFF, READY, BROKEN = range(3)  # WorkQueue.state
MAX_FRAME = 16384
MAX_SESSION = 64
MAX_REGIONS = 4096
NEVER_ARMED = 0xFFFFFFFF

# Syndromes.
LENGTH_ERROR, OPERATION_ERROR, PROTECTION_ERROR, FLUSHED = 1, 2, 4, 5

# enum mlx5_rx_hash_fields
HASH_SRC_IPV4, HASH_DST_IPV4 = 1, 2  # those of IPv6 are two bits higher
HASH_TCP, HASH_SRC_UDP, HASH_DST_UDP, HASH_INNER = 0x30, 0x40, 0x80, 1 << 31


class Region(Layout):
    key: I64
    domain: I64
    start: I64  # in the program
    length: I64
    local: I64  # the same memory, in the model
    writable: I64


class CompletionQueue(Layout):
    number: I64
    context: I64
    entries: I64
    count: I64
    entry_size: I64
    record: I64
    arm_register: I64
    channel: I64  # a descriptor, or -1
    user_handle: I64
    events: I64  # how many were sent; its low two bits are the arming sequence number
    staged: I64  # entries of 64 bytes wait here, twice `count` of them, until they are due
    produced: I64
    published: I64
    due: I64
    overrun: I64
    mini_format: I64  # enum mlx5_ib_cqe_comp_res_format; 0 if it does not compress


class WorkQueue(Layout):
    number: I64
    user_index: I64
    context: I64
    domain: I64
    completions: I64
    ring: I64
    count: I64
    stride: I64
    record: I64
    state: I64
    consumed: I64
    inject: I64  # a syndrome for a request to come
    inject_after: I64
    starved_since: I64
    # Only for a striding queue.
    strides: I64
    stride_size: I64
    shift: I64
    strides_used: I64
    last_flags: I64  # a filler has them too, so that it can be compressed
    # Only for sending.
    register: I64
    last_rings: Array[int] = array(I64, 2)
    rung: I64  # one past the index that the newest doorbell named
    due: I64


class Headers(Layout, size=56):
    dst_port: BE16
    src_port: BE16
    protocol: U8
    ip_version: U8
    ether_type: BE16
    dst_mac: Array[int] = array(U8, 6)
    vlan_tag: BE16
    src_mac: Array[int] = array(U8, 6)
    tagged: U8
    src_ip: Array[int] = array(U8, 16)
    dst_ip: Array[int] = array(U8, 16)


class Match(Layout, size=120):
    """What a rule can see of a frame."""

    outer: Headers
    inner: Headers
    gre_key: BE32
    gre_protocol: BE16


class Target(Layout):
    """Where a rule leads: one receive queue, or a table of them and a hash."""

    context: I64
    queues: I64
    count: I64
    fields: I64
    tunnels: I64
    own_unicast: I64  # takes frames that its own context sent
    own_multicast: I64
    key: Array[int] = array(U8, 40)


class Rule(Layout):
    value: Match
    mask: Match
    target: I64  # 0 drops
    twin: I64  # the next rule that is just the same, and gets a copy


class Counters(Layout):
    received: I64
    sent: I64
    sent_inline: I64
    checksums_filled: I64
    to_host: I64
    out_of_buffer: I64
    oversize: I64
    dropped_by_rule: I64
    errors: I64
    merged: I64
    wake_ups: I64
    compressed: I64  # completions
    sessions_round_the_end: I64
    strided: I64
    fillers: I64
    multi_packet: I64  # frames
    multi_packet_round_the_end: I64  # requests
    blueflame: I64
    bus_bytes: I64
    bus_transactions: I64


class Watch(Layout):
    fd: I32
    events: I16
    seen: I16


class Card(Layout):
    watches: Array[Watch] = array(Watch, 3)
    wire: I64
    host: I64
    link_socket: I64
    link_request: Array[int] = array(U8, 40)  # a struct ifreq with the host's interface in it
    mac: Array[int] = array(U8, 8)
    max_frame: I64
    enabled: I64  # the host's interface is up
    unplugged: I64

    inline_header: I64
    catches_first_fragment: I64
    checksums: I64
    multi_packet: I64
    turns_round: I64
    clock_khz: I64
    clock_page: I64
    clock_origin: I64

    random: I64
    late_ns: I64  # the most by which a send or a completion is held back
    merges: I64
    takes_short_index: I64  # it reads 16 of the 24 bits of a completion queue's record
    ends_sessions: I64  # at the ring's end
    patience_ns: I64  # how long the wire pauses for a receive queue that is empty
    ignores_hash: I64
    frozen: I64  # sends are left where they are

    rules: I64
    rule_count: I64
    send_queues: I64  # each of these three is an array of addresses, ended by 0
    receive_queues: I64
    completion_queues: I64
    regions: Array[Region] = array(Region, MAX_REGIONS)

    now: I64
    cycles: I64
    last_busy: I64
    alarm: I64  # Python has something to do
    counters: Counters
    match: Match
    fetched: I64  # part of the frame in `outgoing` was not in its request
    held: I64  # the length of a frame in `incoming` that waits for a buffer
    incoming: Array[int] = array(U8, MAX_FRAME + 64)
    outgoing: Array[int] = array(U8, MAX_FRAME + 64)
