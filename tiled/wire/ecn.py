"""ECN through a tunnel, as RFC 6040 and the kernel's include/net/inet_ecn.h have it."""

from tiled.abi import formats as f
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.wire.addresses import tos_of
from tiled.wire.checksum import fold, sum_bytes


@inline
def encapsulate(outer_tos: int, inner_tos: int) -> int:
    ecn = inner_tos & f.ECN
    return outer_tos & ~f.ECN | (f.ECT_0 if ecn == f.CE else ecn)


@inline
def decapsulate(outer: int, ip: int, six: bool) -> bool:
    """Carry a router's mark over to the inner header. False if the packet must be dropped."""
    mark, inner = tos_of(outer, False) & f.ECN, tos_of(ip, six) & f.ECN
    if inner == f.NOT_ECT:
        return mark != f.CE
    if mark == f.CE or (mark == f.ECT_1 and inner == f.ECT_0):
        raw.store8(ip + 1, raw.load8(ip + 1) ^ (inner ^ mark) << (4 if six else 0))
        if not six:
            raw.store16(ip + f.IPV4_CHECKSUM, 0)
            total = sum_bytes(ip, 4 * (raw.load8(ip) & 0xF))
            raw.store16(ip + f.IPV4_CHECKSUM, fold(total) ^ 0xFFFF)
    return True
