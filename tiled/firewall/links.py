"""The filters that a link has beside netfilter: those on its `tc` hooks, and `rp_filter`."""

import ctypes
import struct
from collections.abc import Iterable
from typing import Final, NamedTuple

from tiled.host import proc
from tiled.host.links import LinkInfo
from tiled.host.netlink import Netlink
from tiled.jit.machine import syscall_number

# From linux/rtnetlink.h, linux/pkt_sched.h and linux/bpf.h.
RTM_GETTFILTER: Final = 46
TCMSG: Final = struct.Struct("=4xi4xI4x")  # the link, and the parent
TC_PARENTS: Final = {"ingress": 0xFFFFFFF2, "egress": 0xFFFFFFF3}
BPF_PROG_QUERY: Final = 16
QUERY: Final = struct.Struct("=II16xI4x")  # the link, the hook; how many programs are there
TCX_HOOKS: Final = {"ingress": 46, "egress": 47}

Hooks = frozenset[tuple[int, str]]  # a link, and "ingress" or "egress"

_libc: Final = ctypes.CDLL(None)


class SourceCheck(NamedTuple):
    rp_filter: int
    accept_local: bool


def tc_filters(links: Iterable[int]) -> Hooks:
    with Netlink() as kernel:
        return frozenset(
            (link, hook)
            for link in links
            for hook, parent in TC_PARENTS.items()
            if kernel.dump(RTM_GETTFILTER, TCMSG.pack(link, parent))
        )


def _has_tcx_program(link: int, hook: int) -> bool:
    """A kernel before 6.6, which has no such hooks, refuses the question and writes no count."""
    query = ctypes.create_string_buffer(QUERY.pack(link, hook, 0), 128)
    _libc.syscall(syscall_number("bpf"), BPF_PROG_QUERY, query, len(query))
    return bool(QUERY.unpack_from(query.raw)[2])


def tcx_programs(links: Iterable[int]) -> Hooks:
    """Those that are attached with no qdisc. The kernel does not announce them."""
    return frozenset(
        (link, hook)
        for link in links
        for hook, number in TCX_HOOKS.items()
        if _has_tcx_program(link, number)
    )


def source_check(link: LinkInfo) -> SourceCheck:
    def highest(name: str) -> int:
        return max(proc.sysctl(f"ipv4/conf/{each}/{name}", 0) for each in ("all", link.name))

    return SourceCheck(highest("rp_filter"), bool(highest("accept_local")))
