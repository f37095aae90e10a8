"""Direct calls to libibverbs and libmlx5, whose structs and operations are a stable ABI."""

import ctypes
import os
from collections.abc import Mapping
from typing import Any, Final, TypeVar

from tiled.errors import ResourceError
from tiled.jit import once
from tiled.jit.layout import I32, I64, U8, U16, U32, Array, Layout, address_of, array

Record = TypeVar("Record", bound=Layout)
Cures = Mapping[int, str]  # advice for the errnos whose cause is known

LIBRARIES: Final = {"ibv": "libibverbs.so.1", "mlx5dv": "libmlx5.so.1"}

# What verbs.h makes inline has no symbol. These are its places from struct ibv_context:
# after it for the oldest, and before it, in struct verbs_context, for the rest.
OPERATIONS: Final = {
    "poll_cq": 96,
    "req_notify_cq": 104,
    "post_send": 208,
    "post_recv": 216,
    "create_flow": -80,
    "destroy_flow": -96,
    "query_device_ex": -104,
    "query_rt_values": -128,
    "modify_wq": -144,
    "destroy_wq": -152,
    "create_rwq_ind_table": -160,
    "destroy_rwq_ind_table": -168,
    "alloc_parent_domain": -208,
}

QPT_RAW_PACKET: Final = 8
ACCESS_LOCAL_WRITE, ACCESS_REMOTE_WRITE, ACCESS_REMOTE_READ, ACCESS_REMOTE_ATOMIC = 1, 2, 4, 8
ACCESS_RELAXED_ORDERING: Final = 1 << 20
SEND_SIGNALED, SEND_INLINE, SEND_IP_CSUM = 2, 8, 16
WR_SEND, WR_RDMA_READ = 2, 4


class IbvContext(Layout):
    device: I64
    ops: Array[int] = array(I64, 32)
    cmd_fd: I32
    async_fd: I32
    num_comp_vectors: I32


class IbvPd(Layout):
    context: I64


class IbvMr(Layout):
    context: I64
    pointers: Array[int] = array(I64, 3)
    handle: U32
    lkey: U32
    rkey: U32


class IbvCompChannel(Layout):
    context: I64
    fd: I32


class IbvQp(Layout):
    context: I64
    pointers: Array[int] = array(I64, 5)
    handle: U32
    qp_num: U32


class IbvAsyncEvent(Layout, size=16):
    element: I64
    event_type: I32


class IbvDeviceAttrEx(Layout, size=400):
    skipped: Array[int] = array(U32, 29)
    device_cap_flags: U32
    skipped_more: Array[int] = array(U32, 36)
    completion_timestamp_mask: I64
    hca_core_clock: I64
    skipped_last: Array[int] = array(U32, 6)
    max_rwq_indirection_table_size: U32


class IbvValuesEx(Layout):
    comp_mask: U32
    seconds: I64
    raw_clock: I64


class IbvCqInitAttrEx(Layout, size=56):
    cqe: U32
    cq_context: I64
    channel: I64
    comp_vector: U32
    wc_flags: I64
    comp_mask: U32
    flags: U32
    parent_domain: I64


class IbvParentDomainInitAttr(Layout, size=48):
    pd: I64
    td: I64
    comp_mask: U32
    alloc: I64
    free: I64


class IbvWqInitAttr(Layout, size=48):
    wq_context: I64
    wq_type: U32
    max_wr: U32
    max_sge: U32
    pd: I64
    cq: I64


class IbvWqAttr(Layout, size=20):
    attr_mask: U32
    wq_state: U32


class IbvRwqIndTableInitAttr(Layout, size=24):
    log_ind_tbl_size: U32
    ind_tbl: I64


class IbvQpInitAttrEx(Layout, size=136):
    qp_context: I64
    send_cq: I64
    recv_cq: I64
    srq: I64
    max_send_wr: U32
    max_recv_wr: U32
    max_send_sge: U32
    max_recv_sge: U32
    max_inline_data: U32
    qp_type: U32
    sq_sig_all: I32
    comp_mask: U32
    pd: I64
    xrcd: I64
    create_flags: U32
    rwq_ind_tbl: I64
    rx_hash_function: U8
    rx_hash_key_len: U8
    rx_hash_key: I64
    rx_hash_fields_mask: I64


class IbvQpAttr(Layout, size=144):
    qp_state: U32
    skipped: Array[int] = array(U8, 125)
    port_num: U8


class IbvFlowAttr(Layout):
    comp_mask: U32
    type: U32
    size: U16
    priority: U16
    num_of_specs: U8
    port: U8
    flags: U32


class IbvSge(Layout):
    addr: I64
    length: U32
    lkey: U32


class IbvSendWr(Layout, size=128):
    """Up to `num_sge`, it is a receive's too."""

    wr_id: I64
    next: I64
    sg_list: I64
    num_sge: I32
    opcode: U32
    send_flags: U32
    imm_data: U32
    remote_addr: I64
    rkey: U32


class IbvWc(Layout, size=48):
    wr_id: I64
    status: U32
    opcode: U32
    vendor_err: U32
    byte_len: U32


# The mlx5dv structs grow with each release, behind a mask of the optional fields.
class Mlx5dvContext(Layout, size=256):
    version: U8
    flags: I64
    comp_mask: I64
    cqe_comp_max_num: U32
    cqe_comp_supported_format: U32
    sw_parsing_caps: I64
    min_single_stride_log_num_of_bytes: U32
    max_single_stride_log_num_of_bytes: U32
    min_single_wqe_log_num_of_strides: U32
    max_single_wqe_log_num_of_strides: U32
    striding_supported_qpts: U32
    tunnel_offloads_caps: U32


class Mlx5dvCqInitAttr(Layout, size=24):
    comp_mask: I64
    cqe_comp_res_format: U8
    flags: U32
    cqe_size: U16


class Mlx5dvWqInitAttr(Layout, size=24):
    comp_mask: I64
    single_stride_log_num_of_bytes: U32
    single_wqe_log_num_of_strides: U32


class Mlx5dvQpInitAttr(Layout, size=40):
    comp_mask: I64
    create_flags: U32


class Mlx5dvFlowMatcherAttr(Layout, size=64):
    type: U32
    flags: U32
    priority: U16
    match_criteria_enable: U8
    match_mask: I64


class Mlx5dvFlowActionAttr(Layout, size=32):
    type: U32
    qp: I64


class Mlx5dvPort(Layout, size=40):
    flags: I64
    vport: U16
    steering_addresses: Array[int] = array(I64, 2)
    metadata: U32
    metadata_mask: U32


class Mlx5dvCq(Layout, size=128):
    buf: I64
    dbrec: I64
    cqe_cnt: U32
    cqe_size: U32
    cq_uar: I64
    cqn: U32


class Mlx5dvRwq(Layout, size=128):
    buf: I64
    dbrec: I64
    wqe_cnt: U32
    stride: U32


class Mlx5dvQp(Layout, size=256):
    dbrec: I64
    sq_buf: I64
    sq_wqe_cnt: U32
    sq_stride: U32
    rq_buf: I64
    rq_wqe_cnt: U32
    rq_stride: U32
    bf_reg: I64
    bf_size: U32


_OBJECT_SLOTS: Final = {
    Mlx5dvQp: 0,
    Mlx5dvCq: 1,
    Mlx5dvRwq: 3,
}  # in struct mlx5dv_obj, and its mask
_FUNCTION: Final = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5, use_errno=True)


class VerbsError(ResourceError):
    """A verbs call failed."""

    def __init__(self, what: str, code: int, cures: Cures | None = None, cause: str = "") -> None:
        cure = (cures or {}).get(
            code, "`dmesg` may say more, and `tiled selftest` checks the card."
        )
        super().__init__(f"cannot {what}: {os.strerror(code) if code > 0 else cause}. {cure}")
        self.code = code

    def __reduce__(self) -> tuple[Any, ...]:
        return ResourceError, self.args


@once
def library(prefix: str) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(LIBRARIES[prefix])
    except OSError as error:
        raise ResourceError(
            f"the mlx5 provider needs rdma-core, and {error}. Install the distribution's "
            "ibverbs-providers (or libibverbs) package."
        ) from None


def address_of_function(name: str) -> int:
    return (
        ctypes.cast(library(name.lstrip("_").partition("_")[0])[name], ctypes.c_void_p).value or 0
    )


def operation_at(context: int, name: str) -> int:
    return ctypes.c_int64.from_address(context + OPERATIONS[name]).value


def call(name: str, *arguments: Any) -> int:
    """An exported function, or one of `OPERATIONS` of the object that comes first.

    Arguments are numbers, or ctypes objects to point to. `int` results need `status_of`.
    """
    words = [each if isinstance(each, int) else address_of(each) for each in arguments]
    if name in OPERATIONS:
        is_context = name.startswith(("query_", "alloc_")) or name == "create_rwq_ind_table"
        context = words[0] if is_context else _context_of(name, words[0])
        function = operation_at(context, name)
    else:
        function = address_of_function(name)
    ctypes.set_errno(0)
    result: int = _FUNCTION(function)(*words, *[0] * (5 - len(words)))
    return result


def _context_of(name: str, thing: int) -> int:
    """Each object starts with its context, but a flow has a mask before that."""
    return ctypes.c_int64.from_address(thing + 8 * (name == "destroy_flow")).value


def status_of(name: str, *arguments: Any) -> int:
    return ctypes.c_int32(call(name, *arguments)).value


def make(what: str, cures: Cures | None, name: str, *arguments: Any) -> int:
    """For a function that returns a pointer."""
    if not (made := call(name, *arguments)):
        raise VerbsError(what, ctypes.get_errno() or -1, cures, "libibverbs gave no cause")
    return made


def do(what: str, name: str, *arguments: Any) -> None:
    """For a function that returns an errno."""
    if code := status_of(name, *arguments):
        raise VerbsError(what, abs(code))


def layout_of(thing: int, result: type[Record]) -> Record:
    """Ask libmlx5 where a queue is."""
    found, slot = result(), _OBJECT_SLOTS[result]
    request = (ctypes.c_uint64 * 32)()
    request[2 * slot], request[2 * slot + 1] = thing, address_of(found)
    do("find a queue's memory", "mlx5dv_init_obj", request, 1 << slot)
    return found
