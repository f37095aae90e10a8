"""A tile's counters. The tile alone writes them, and they outlive it."""

from typing import Final

from tiled.abi.layout import ICMP_ERRORS, MAX_DROPS, RX_DROPS, TX_DROPS, Header
from tiled.jit.layout import I64, U8, Array, Atomic, Layout, array, new_line

PATHS: Final = ("fast", "kernel", "local")
BY_FAST, BY_KERNEL, BY_LOCAL = range(len(PATHS))
BATCH_BUCKETS: Final = 10  # up to 1, 2, 4, ... 256 packets, and more

(
    RX_RING_FULL,
    RX_TOO_LARGE,
    RX_NO_CHANNEL,
    RX_MALFORMED,
    RX_CHECKSUM,
    RX_FRAGMENT,
    RX_BAD_SOURCE,
    RX_BAD_TUNNEL,
    RX_CARD_ERROR,
    RX_RESTART,
    RX_SOURCE_DENIED,
    RX_FIREWALL_DENIED,
    RX_HANDLER_ERROR,
    RX_HANDLER_OFF,
    RX_HANDLER_BACKLOG,
) = range(len(RX_DROPS))
(
    TX_NO_ROUTE,
    TX_TOO_LARGE,
    TX_BAD_SOURCE,
    TX_MALFORMED,
    TX_KERNEL_REFUSED,
    TX_CONSUMER_GONE,
    TX_RESTART,
    TX_FIREWALL_DENIED,
) = range(len(TX_DROPS))
ICMP_PORT_UNREACHABLE, ICMP_PATH_MTU, ICMP_UNREACHABLE = range(len(ICMP_ERRORS))
GROUP_COUNTS: Final = 8192  # twice the most groups, since a reload has old and new at once
INBOX_BYTES: Final = 256 * 64  # a struct mmsghdr for each datagram of the largest batch


class GroupCount(Layout):
    packets: I64
    last_arrival: I64  # nanoseconds since the epoch


class Counters(Layout):
    """Packets are counted on the way in before they are counted on the way out.

    So a killed tile leaves a difference, which `settle` counts. Bytes are those of UDP payloads.
    """

    header: Header
    worker_pid: I64  # these four are the supervisor's
    restarts: I64
    outage_ns: I64
    abandoned_sends: I64  # left for a remade channel by a consumer that never came back
    heartbeat: Atomic = new_line()  # the monotonic clock at the loop's last turn
    busy_ns: I64
    published: I64
    handled: I64  # dropped, answered or forwarded by a handler
    in_handler: Atomic  # the number of the one that is running; else 0
    accepted: I64
    in_hand: I64  # taken from a send ring, and not yet counted as accepted
    rx_packets: Array[int] = array(I64, len(PATHS))
    rx_bytes: Array[int] = array(I64, len(PATHS))
    tx_packets: Array[int] = array(I64, len(PATHS))
    tx_bytes: Array[int] = array(I64, len(PATHS))
    batches: Array[int] = array(I64, BATCH_BUCKETS)
    sleeps: I64
    naps: I64
    nap_ns: I64  # the interface's `max_delay`, as far as the tile's buffers allow
    missed_wakeups: I64  # frames were there when a sleep timed out
    consumer_wakeups: I64
    unfinished_checksums: I64
    rx_tunnelled: I64
    tx_tunnelled: I64
    rx_dropped: Array[int] = array(I64, MAX_DROPS)
    tx_dropped: Array[int] = array(I64, MAX_DROPS)
    kernel_reasons: Array[int] = array(I64, 32)  # by tiled.abi.routes.REASONS
    events: Array[int] = array(I64, 64)  # the provider's own
    icmp_errors: Array[int] = array(I64, 8)
    too_large_port: I64  # of the last datagram that was above `max_datagram`
    too_large_length: I64
    announcing: Atomic  # equal to `published` from when a batch is counted until its heads are out
    receiving: Atomic  # during a turn on a socket, 1 above the kernel path's count before it
    inbox: Array[int] = array(U8, INBOX_BYTES, new_line=True)  # shows what a killed tile had read
    groups: Array[GroupCount] = array(GroupCount, GROUP_COUNTS)  # the supervisor deals them out


def settle(counters: Counters, in_inbox: int) -> int:
    """Count what the previous tile had in its hands when it died. Returns how many it had received.

    `in_inbox` is the number of messages that the kernel had put there.
    """
    if mark := counters.receiving.load():
        counters.rx_packets[BY_KERNEL] = max(counters.rx_packets[BY_KERNEL], mark - 1 + in_inbox)
        counters.receiving.store(0)
    missing = sum(counters.rx_packets) - counters.published - counters.handled
    missing -= sum(counters.rx_dropped)
    counters.rx_dropped[RX_RESTART] += missing
    counters.accepted, counters.in_hand = counters.accepted + counters.in_hand, 0
    counters.tx_dropped[TX_RESTART] += (
        counters.accepted - sum(counters.tx_packets) - sum(counters.tx_dropped)
    )
    return missing
