"""An opened port: its context, its protection domain and what it can do."""

import errno
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import Any, Final

from msgspec import Struct

from tiled.host import Port
from tiled.jit.layout import address_of
from tiled.providers.mlx5.addresses import IbvContext, struct_of
from tiled.providers.mlx5.library import attempt, pyverbs

# From infiniband/verbs.h and mlx5dv.h. pyverbs moved its own copies between releases.
DEVICE_RAW_IP_CSUM: Final = 1 << 26
QPT_RAW_PACKET: Final = 8
ACCESS_LOCAL_WRITE: Final = 1
SEND_SIGNALED, SEND_INLINE, SEND_IP_CSUM = 2, 8, 16
CONTEXT_MASK_TUNNEL_OFFLOADS: Final = 1 << 3
TUNNELED_OFFLOAD_GRE: Final = 1 << 1

NEEDS_NET_RAW: Final = {errno.EPERM: "That takes CAP_NET_RAW, outside any user namespace."}


class Capabilities(Struct, frozen=True):
    checksums: bool
    clock_khz: int  # 0 if the card gives no timestamps
    gre: bool  # it matches and hashes the headers inside GRE
    max_table: int  # how many entries an indirection table may have
    max_depth: int


@dataclass(frozen=True)
class OpenPort:
    port: Port
    context: Any
    struct: IbvContext
    domain: Any
    capabilities: Capabilities

    @property
    def pointer(self) -> int:
        return address_of(self.struct)


def closing(stack: ExitStack, thing: Any) -> Any:
    """Have `stack` close a pyverbs object."""

    def close() -> None:
        with suppress(pyverbs().Error):  # a dead card refuses; closing the device frees it all
            thing.close()

    stack.callback(close)
    return thing


def _capabilities(context: Any) -> Capabilities:
    attributes = context.query_device_ex()
    tunnels = context.query_mlx5_device(CONTEXT_MASK_TUNNEL_OFFLOADS).tunnel_offload_caps
    clock_khz = attributes.hca_core_clock if attributes.completion_timestamp_mask else 0
    try:
        context.query_rt_values_ex()
    except pyverbs().Error:  # with pages above 4 kB, the kernel does not share the card's clock
        clock_khz = 0
    return Capabilities(
        checksums=bool(attributes.orig_attr.device_cap_flags & DEVICE_RAW_IP_CSUM),
        clock_khz=clock_khz,
        gre=bool(tunnels & TUNNELED_OFFLOAD_GRE),
        max_table=attributes.rss_caps.max_rwq_indirection_table_size,
        max_depth=attributes.orig_attr.max_qp_wr,
    )


@contextmanager
def open_port(port: Port) -> Iterator[OpenPort]:
    verbs = pyverbs()
    unseen = (
        "libibverbs does not list it. Install ibverbs-providers, and check that /dev/infiniband "
        "is there: a container must be given it."
    )
    denied = "Give the daemon's user access to /dev/infiniband/uverbs*."
    with ExitStack() as stack:
        with attempt(
            f"open {port.device}", {-1: unseen, errno.EACCES: denied, errno.EPERM: denied}
        ):
            attributes = verbs.mlx5dv.Mlx5DVContextAttr()
            context = closing(stack, verbs.mlx5dv.Mlx5Context(attributes, port.device))
        struct = struct_of(context, IbvContext, cmd_fd=context.cmd_fd)
        os.set_blocking(struct.async_fd, False)
        with attempt(f"set up {port.device}"):
            domain = closing(stack, verbs.pd.PD(context))
            capabilities = _capabilities(context)
        yield OpenPort(port, context, struct, domain, capabilities)
