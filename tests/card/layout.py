"""The card's state. Python fills it in between two runs of the engine, so nothing is locked."""

from tiled.jit.layout import BE16, BE32, I16, I32, I64, U8, Array, Layout, array, new_line

OFF, READY, BROKEN = range(3)  # WorkQueue.state
MAX_FRAME = 16384
MAX_SESSION = 64
MAX_SEGMENTED = 66 << 10  # of a send that the card cuts into frames
MAX_REGIONS = 16384
MAX_WINDOWS = 32
NEVER_ARMED = 0xFFFFFFFF

# Syndromes.
LENGTH_ERROR, OPERATION_ERROR, PROTECTION_ERROR, FLUSHED = 1, 2, 4, 5

# enum mlx5_rx_hash_fields
HASH_SRC_IPV4, HASH_DST_IPV4 = 1, 2  # those of IPv6 are two bits higher
HASH_SRC_TCP, HASH_DST_TCP, HASH_SRC_UDP, HASH_DST_UDP = 0x10, 0x20, 0x40, 0x80
HASH_INNER = 1 << 31

# Region.mode: the card's own four, and memory that lies in one piece in the model.
PHYSICAL, PAGE_LIST, KEY_LIST, FIXED_KEY_LIST, CONTIGUOUS = range(5)
# enum mlx5_ib_cqe_comp_res_format
MINI_HASH, MINI_SUM, MINI_STRIDE_INDEX = 1, 2, 4
# Headers.flags
CUSTOMER_TAG, SERVICE_TAG, IS_FRAGMENT, VERSION_SHIFT = 0x8000, 0x4000, 0x2000, 9
SECOND_CUSTOMER_TAG, SECOND_SERVICE_TAG = 0x8000, 0x2000  # Match.second_tags


class Region(Layout):
    """A memory key."""

    key: I64  # 0 if there is none here
    is_free: I64  # it waits for a request that registers memory with it
    domain: I64
    start: I64  # as requests address it
    length: I64  # -1 for all addresses
    writable: I64
    remote_rights: I64
    may_change: I64
    mode: I64
    page_shift: I64
    local: I64  # in the model: the memory if that is CONTIGUOUS, and else the list
    list_size: I64


class Window(Layout):
    start: I64
    end: I64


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
    mini_format: I64  # 0 if it does not compress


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
    # Only for receiving.
    is_linked: I64  # each request names the next, which is then `head`
    head: I64
    strips_tags: I64
    out_of_buffer: I64
    # Only for a striding queue.
    strides: I64
    stride_size: I64
    shift: I64
    strides_used: I64
    last_flags: I64  # a filler has them too, so that it can be compressed
    # Only for sending.
    register: I64
    opcode: I64  # of the request that is being carried out
    is_pair: I64  # a queue pair's, which only registers memory
    last_rings: Array[int] = array(I64, 2)
    rung: I64  # one past the index that the newest doorbell named
    due: I64


class Headers(Layout, size=64):
    """struct mlx5_ifc_fte_match_set_lyr_2_4_bits. An IPv4 address is in the last four bytes."""

    src_mac: Array[int] = array(U8, 6)
    ether_type: BE16
    dst_mac: Array[int] = array(U8, 6)
    vlan_tag: BE16
    protocol: U8
    traffic_class: U8
    flags: BE16
    tcp_src_port: BE16
    tcp_dst_port: BE16
    hops: BE32
    udp_src_port: BE16
    udp_dst_port: BE16
    src_ip: Array[int] = array(U8, 16)
    dst_ip: Array[int] = array(U8, 16)


class Match(Layout, size=256):
    """What a rule can see of a frame: the start of struct mlx5_ifc_fte_match_param_bits."""

    outer: Headers
    gre_flags: U8
    unseen: Array[int] = array(U8, 11)
    second_tags: BE16
    gre_protocol: BE16
    gre_key: BE32
    inner: Headers = new_line()
    unseen_too: Array[int] = array(U8, 44)
    source_metadata: BE32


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
    drops: I64
    tag: I64
    targets: I64  # an array of addresses, ended by 0. Each gets a copy.
    table: I64  # where the frame goes on, or 0


class Table(Layout):
    rules: I64
    count: I64
    miss: I64  # the table for a frame that no rule takes, or 0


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
    bad_requests: I64  # errors that no test asked for
    last_syndrome: I64
    wire_in: I64
    wire_in_bytes: I64
    wire_out: I64
    wire_out_bytes: I64
    segmented: I64
    registrations: I64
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
    host: I64  # takes the frames that no rule does; -1 where the driver has rules of its own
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
    reports_sums: I64  # each completion has the sum of its frame, which only mlx5e reads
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
    scrambles_fillers: I64  # their index, which neither DPDK nor mlx5e reads
    frozen: I64  # sends are left where they are

    root: I64  # a Table, or 0
    source_metadata: I64  # by which an e-switch in switchdev mode names the port
    send_queues: I64  # each of these three is an array of addresses, ended by 0
    receive_queues: I64
    completion_queues: I64
    regions: Array[Region] = array(Region, MAX_REGIONS)
    physical: I64  # where the host's physical address 0 is in the model
    windows: Array[Window] = array(Window, MAX_WINDOWS)  # the physical addresses that have memory

    now: I64
    cycles: I64
    last_busy: I64
    alarm: I64  # Python has something to do
    counters: Counters
    match: Match
    fetched: I64  # part of the frame in `outgoing` was not in its request
    held: I64  # the length of a frame in `incoming` that waits for a buffer
    incoming: Array[int] = array(U8, MAX_FRAME + 64)
    outgoing: Array[int] = array(U8, MAX_SEGMENTED + 64)
    segment: Array[int] = array(U8, MAX_FRAME + 64)
    untagged: Array[int] = array(U8, MAX_FRAME + 64)
