"""The card's formats, as in rdma-core's infiniband/mlx5dv.h, and a tile's record of its queues."""

from typing import Final

from tiled.abi.frames import QueueState
from tiled.jit.layout import BE16, BE32, BE64, I64, U8, Array, Atomic, Layout, array, new_line

# The high four bits of Cqe.op_own.
CQE_REQ: Final = 0
CQE_RESP_SEND: Final = 2
CQE_REQ_ERR: Final = 13
CQE_RESP_ERR: Final = 14
CQE_INVALID: Final = 15
CQE_OWNER: Final = 1
CQE_COMPRESSED: Final = 3 << 2  # the entry is the title of a session
MINI_HASH, MINI_STRIDE_INDEX = 1, 4  # MLX5DV_CQE_RES_FORMAT_*
MINI_SIZE, MINIS_IN_A_SLOT = 8, 8
CQE_L3_OK: Final = 2
CQE_L4_OK: Final = 4
CQ_INDEX_MASK: Final = 0xFFFFFF
CQ_ARM_DB: Final = 4  # MLX5_CQ_ARM_DB, in bytes
CQ_DOORBELL: Final = 0x20

STRIDE_SHIFT, STRIDES_SHIFT = 8, 9  # a stride's bytes, and a request's strides
STRIDE: Final = 1 << STRIDE_SHIFT

WQ_INDEX_MASK: Final = 0xFFFF
MAX_DEPTH: Final = 1 << 15  # the most that a 16-bit index can tell apart
SND_DBR: Final = 4  # MLX5_SND_DBR, in bytes
OPCODE_SEND, OPCODE_MULTI_PACKET = 0x0A, 0x29
MAX_SEGMENTS: Final = 60
WQE_CTRL_CQ_UPDATE: Final = 0x08
ETH_WQE_CHECKSUMS: Final = 0xC0  # MLX5_ETH_WQE_L3_CSUM and MLX5_ETH_WQE_L4_CSUM
INLINE_SEG: Final = 1 << 31
L2_INLINE_HEADER: Final = 18
SEGMENT: Final = 16  # a WQE's size is counted in these
BLOCK: Final = 64  # MLX5_SEND_WQE_BB: the send queue's index counts these
MAX_INLINE_BLOCKS: Final = 4
MAX_INLINE_FRAME: Final = MAX_INLINE_BLOCKS * BLOCK - 36  # after two segments and a byte count

LOCAL_LENGTH_ERROR: Final = 0x01
BREAKS_THE_QUEUE: Final = (0x02, 0x04, 0x05)  # after any other, only that frame is lost
SYNDROMES: Final = {  # MLX5_CQE_SYNDROME_*
    LOCAL_LENGTH_ERROR: "local_length_error",
    0x02: "local_queue_operation_error",
    0x04: "local_protection_error",
    0x05: "request_flushed",
    0x06: "memory_window_bind_error",
    0x10: "bad_response",
    0x11: "local_access_error",
    0x12: "remote_invalid_request",
    0x13: "remote_access_error",
    0x14: "remote_operation_error",
    0x15: "transport_retries_exceeded",
    0x16: "receiver_not_ready_retries_exceeded",
    0x22: "remote_aborted",
}
FATAL_EVENTS: Final = {  # enum ibv_event_type
    0: "completion_queue_error",
    1: "queue_pair_fatal",
    2: "queue_pair_request_error",
    3: "queue_pair_access_error",
    8: "device_fatal",
    19: "work_queue_fatal",
}
PORT_EVENTS: Final = {9: "port_up", 10: "port_down"}
EVENTS: Final = (
    *SYNDROMES.values(),
    "unknown_syndrome",
    "unexpected_completion",
    "implausible_timestamp",
    *FATAL_EVENTS.values(),
    *PORT_EVENTS.values(),
    "device_removed",
    "send_timeout",
    "rule_refused",
    "send_ring_not_pinned",
)

# QueueState.fault is one of these, above the CQE's vendor code and syndrome.
FAULT_SHIFT: Final = 16
RECEIVE_FAILED: Final = 1
SEND_FAILED: Final = 2
RECEIVE_UNEXPECTED: Final = 3
SEND_UNEXPECTED: Final = 4
CHANNEL_CLOSED: Final = 5


def striding_requests(depth: int, max_frame: int) -> int:
    """A power of two of them that holds about `depth` of the longest frames."""
    needed = depth * (max_frame >> STRIDE_SHIFT) >> STRIDES_SHIFT
    return min(max(4, 1 << (needed - 1).bit_length()), MAX_DEPTH >> 2)


class Cqe(Layout, size=64):
    """struct mlx5_cqe64. An error CQE has its vendor code and syndrome in `timestamp`'s end."""

    _head: I64
    _hash: I64
    _checksum: I64
    _flags: BE32
    hds_ip_ext: U8
    _user_index: I64
    _application: BE32
    byte_count: BE32
    timestamp: BE64
    _queue_number: BE32
    wqe_counter: BE16
    _signature: U8
    op_own: U8


class DataSegment(Layout, size=SEGMENT):
    byte_count: BE32
    lkey: BE32
    address: BE64


class WqeHeader(Layout, size=32):
    """struct mlx5_wqe_ctrl_seg, and the start of struct mlx5_wqe_eth_seg."""

    index_opcode: BE32
    number_segments: BE32
    flags: BE32  # its last byte is fm_ce_se
    immediate: BE32
    offloads: BE64  # its fifth byte is cs_flags
    reserved: BE32
    inline_length: BE16
    inline_start: BE16  # an inline header starts here


class CompletionQueue(Layout):
    entries: I64  # where the first one's fields are: in the second half of a 128-byte CQE
    entry_size: I64
    count: I64
    record: I64
    consumed: I64


PROGRESS_SHIFT: Final = 24


class Backlog(Layout):
    """What the next worker needs to count the frames in a dead one's receive completion queue."""

    magic: I64
    received_before: I64  # by the tile's earlier workers
    # One word, so that it is whole at any instant: the index of the first entry that is not
    # finished with, and above PROGRESS_SHIFT the number of frames before that entry.
    progress: I64
    count: I64
    entry_size: I64
    has_strides: I64


class Queues(Layout):
    """Every index counts up in 64 bits, and is cut to the card's width where the card reads it."""

    state: QueueState
    events: I64
    clock: Atomic  # the address of the current Clock

    received: CompletionQueue  # an entry for each chunk, or each stride, of the receive queue
    receive_ring: I64
    rq_doorbell_record: I64
    receive_flags: I64  # those of HARDWARE_TIME and CHECKSUM_GOOD that the card can give
    wake_fd: I64  # the descriptor of the completion channel
    wake_ups: I64
    completion_number: I64
    arm_register: I64
    progress: I64  # the address of `Backlog.progress`
    has_sessions: I64  # see `native.sessions`, to which the rest belong
    has_strides: I64
    strides: I64  # where the first request's are. Those of the others follow.
    position: I64  # chunks or strides that were taken
    settled: I64  # and of those, by entries that the card may have back
    described: I64  # frames
    sessions: I64  # that were finished
    session_done: I64  # mini entries that were taken

    send_ring: I64 = new_line()
    send_mask: I64
    buffers: I64  # frames take them in turn
    buffer_mask: I64
    stride: I64
    posted: I64
    flushed: I64
    completed: I64
    lkey: I64
    inline_header: I64
    sq_doorbell_record: I64
    register: I64
    blueflame_half: I64  # doorbells alternate between the BlueFlame register's two halves
    blueflame_blocks: I64  # the most that may be copied to it
    multi_packet: I64
    last_wqe: I64  # its index
    marks: I64  # for each block that starts a batch's last WQE, `state.submitted` by then
    sent: CompletionQueue
    heads: Array[WqeHeader] = array(WqeHeader, 2, new_line=True)  # without and with SEND_CHECKSUM
    scratch: Array[int] = array(U8, (MAX_SEGMENTS + 12) * SEGMENT)  # for a WQE at the ring's end
