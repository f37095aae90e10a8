"""An opened port, what it can do, and the verbs objects that tiles and the self-test both make."""

import ctypes
import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Final

from msgspec import Struct

from tiled.errors import ResourceError
from tiled.host import Port
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.flows import Source
from tiled.providers.mlx5.opening import Device
from tiled.rdma import verbs
from tiled.rdma.verbs import Cures, IbvContext, IbvQpInitAttrEx

# From infiniband/verbs.h and mlx5dv.h.
DEVICE_RAW_IP_CSUM: Final = 1 << 26
CONTEXT_MASK: Final = 1 | 4 | 8  # CQE_COMPRESION, STRIDING_RQ and TUNNEL_OFFLOADS
FLAG_ENHANCED_MPW, FLAG_CQE_128B_COMP = 1 << 3, 1 << 4
TUNNELED_OFFLOAD_GRE: Final = 1 << 1
VALUES_MASK_RAW_CLOCK: Final = 1
QP_INIT_PD, QP_STATE, QP_PORT = 1, 1, 1 << 5
QPS_INIT, QPS_RTR, QPS_RTS = 1, 2, 3
PORT_HAS_VPORT, PORT_HAS_METADATA = 1, 1 << 4

NEEDS_NET_RAW: Final = {
    errno.EPERM: "That takes CAP_NET_RAW in the host's own user namespace, which the root of a "
    "rootless container does not have."
}


class Capabilities(Struct, frozen=True):
    checksums: bool
    clock_khz: int  # 0 if the card gives no timestamps
    gre: bool  # it matches and hashes the headers inside GRE
    max_table: int  # how many entries an indirection table may have
    max_depth: int
    compression: bool  # of completions of 64 bytes; and of 128
    wide_compression: bool
    stride_indexes: bool  # a compressed completion can name its stride
    strides: bool
    multi_packet: bool


def read_clock(context: int) -> int | None:
    """With pages above 4 kB, the kernel does not share the card's clock."""
    values = verbs.IbvValuesEx(comp_mask=VALUES_MASK_RAW_CLOCK)
    failed = verbs.status_of("query_rt_values", context, values)
    return None if failed or not values.comp_mask else values.raw_clock


@dataclass(frozen=True)
class OpenPort:
    port: Port
    device: Device
    capabilities: Capabilities

    @property
    def struct(self) -> IbvContext:
        return IbvContext.at(self.device.context)

    def make(self, stack: ExitStack, cures: Cures, maker: str, closer: str, *arguments: Any) -> int:
        """A dead card refuses to destroy it, and closing the device then frees it."""
        what = f"make the queues of {self.port.device}"
        made = verbs.make(what, {**cures, **NEEDS_NET_RAW}, maker, *arguments)
        stack.callback(verbs.call, closer, made)
        return made

    def make_qp(
        self, stack: ExitStack, cures: Cures, attributes: IbvQpInitAttrEx, own: Any = 0
    ) -> int:
        attributes.qp_type, attributes.pd = verbs.QPT_RAW_PACKET, self.device.domain
        attributes.comp_mask |= QP_INIT_PD
        names = "mlx5dv_create_qp", "ibv_destroy_qp"
        return self.make(stack, cures, *names, self.device.context, attributes, own)

    def start_qp(self, qp: int) -> None:
        for state in QPS_INIT, QPS_RTR, QPS_RTS:
            attributes = verbs.IbvQpAttr(qp_state=state, port_num=self.port.number)
            mask = QP_STATE | QP_PORT * (state == QPS_INIT)
            verbs.do("start a queue pair", "ibv_modify_qp", qp, attributes, mask)

    def eswitch_source(self) -> Source | None:
        """How the e-switch marks this port's frames, in switchdev mode. No answer means legacy."""
        found = verbs.Mlx5dvPort()
        with suppress(AttributeError):  # rdma-core has the call from release 35
            verbs.call(
                "_mlx5dv_query_port", self.device.context, self.port.number, found, found.SIZE
            )
        if found.flags & PORT_HAS_VPORT:
            mask = found.metadata_mask if found.flags & PORT_HAS_METADATA else 0
            return Source(found.vport, found.metadata & mask, mask)
        if self.port.represents:
            raise ResourceError(
                f"{self.port.interface} is a representor, and its frames cannot be told from other "
                'ports\' here. That takes Linux 5.14 and rdma-core 35. Or set provider = "xdp".'
            )
        return None

    def is_removed(self) -> bool:
        attributes = ctypes.create_string_buffer(64)
        code = verbs.status_of("ibv_query_port", self.device.context, self.port.number, attributes)
        return code == errno.EIO


def _capabilities(context: int) -> Capabilities:
    core, own = verbs.IbvDeviceAttrEx(), verbs.Mlx5dvContext(comp_mask=CONTEXT_MASK)
    verbs.do("query the card", "query_device_ex", context, 0, core, core.SIZE)
    verbs.do("query the card", "mlx5dv_query_device", context, own)
    has_clock = core.completion_timestamp_mask and read_clock(context) is not None
    sizes = own.min_single_stride_log_num_of_bytes, own.max_single_stride_log_num_of_bytes
    counts = own.min_single_wqe_log_num_of_strides, own.max_single_wqe_log_num_of_strides
    return Capabilities(
        checksums=bool(core.device_cap_flags & DEVICE_RAW_IP_CSUM),
        clock_khz=core.hca_core_clock if has_clock else 0,
        gre=bool(own.tunnel_offloads_caps & TUNNELED_OFFLOAD_GRE),
        max_table=core.max_rwq_indirection_table_size,
        max_depth=mlx5.MAX_DEPTH,  # max_qp_wr counts requests of 256 bytes, and bounds neither
        compression=bool(own.cqe_comp_max_num and own.cqe_comp_supported_format & mlx5.MINI_HASH),
        wide_compression=bool(own.flags & FLAG_CQE_128B_COMP),
        stride_indexes=bool(own.cqe_comp_supported_format & mlx5.MINI_STRIDE_INDEX),
        strides=bool(own.striding_supported_qpts >> verbs.QPT_RAW_PACKET & 1)
        and sizes[0] <= mlx5.STRIDE_SHIFT <= sizes[1]
        and counts[0] <= mlx5.STRIDES_SHIFT <= counts[1],
        multi_packet=bool(own.flags & FLAG_ENHANCED_MPW),
    )


@contextmanager
def open_port(port: Port) -> Iterator[OpenPort]:
    with ExitStack() as stack:
        device = Device(stack, port.device)
        os.set_blocking(IbvContext.at(device.context).async_fd, False)
        yield OpenPort(port, device, _capabilities(device.context))
