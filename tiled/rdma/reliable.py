"""Reliable connections, on pyverbs: a protection domain, its regions and its queue pairs."""

import errno
import ipaddress
import os
import resource
import secrets
import select
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Final

from tiled.errors import ProtocolError, ResourceError
from tiled.jit import once
from tiled.rdma import verbs
from tiled.rdma.library import pyverbs, struct_of
from tiled.rdma.paths import Path, gid_of
from tiled.rdma.read_only import briefly_writable

PIN_CURE: Final = (
    "Raise its locked-memory limit (`ulimit -l`, or LimitMEMLOCK= in a unit), or give it "
    "CAP_IPC_LOCK."
)
# GID, queue pair, first PSN, LID, MTU, reads at once, and flags.
ADDRESS: Final = struct.Struct("<16sIIHBBB3x")
NUMBERS_REGIONS, LACKS_ATOMICS = 1, 2

# From infiniband/verbs.h. pyverbs has moved them between its modules.
WRITE, READ, COMPARE_AND_SWAP, FETCH_AND_ADD = 0, verbs.WR_RDMA_READ, 5, 6
SUCCESS, REMOTE_ACCESS_ERROR, RETRIES_EXCEEDED = 0, 10, 12
_RELIABLE, _FENCE = 2, 1
_MTU_CODES: Final = range(1, 6)  # 128 << code bytes
# Each try has 134 ms, so a dead peer shows in about a second. Soft-RoCE takes 7 retries as endless.
_ACK_TIMEOUT, _RETRIES, _HOPS = 15, 6, 64
_MOST_READS: Final = 16


@contextmanager
def _attempt(what: str, size: int = 0) -> Iterator[None]:
    try:
        yield
    except pyverbs().Error as error:
        code = getattr(error, "error_code", -1)
        cause, cure = os.strerror(code) if code > 0 else error, "`dmesg` may say more."
        if code == errno.ENOMEM or (size and code == errno.EPERM):
            limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
            cure = f"This process may lock {limit} bytes. {PIN_CURE}"
        elif not size and code in (-1, errno.EACCES, errno.EPERM):
            cure = "Install ibverbs-providers, and give this user access to /dev/infiniband."
        raise ResourceError(f"cannot {what}: {cause}. {cure}") from None


def _try_to_register(domain: Any, start: int, size: int, access: int) -> Any:
    try:
        return pyverbs().mr.MR(domain, size, access, start)
    except pyverbs().Error as error:
        if getattr(error, "error_code", -1) != errno.EFAULT or access & verbs.ACCESS_LOCAL_WRITE:
            raise
    with briefly_writable(start, size):
        return pyverbs().mr.MR(domain, size, access, start)


@once
def _opened(device: str, pid: int) -> Any:
    """A child of a fork must not use its parent's."""
    with _attempt(f"open {device}"):
        return pyverbs().device.Context(name=device)


class Domain:
    """A key works only through the queue pairs of its own domain."""

    def __init__(self, device: str) -> None:
        self.context = _opened(device, os.getpid())
        with _attempt(f"set up {device}"):
            # mlx5_ib has none on a card that cannot answer in the host's byte order.
            self.lacks = (
                0 if self.context.query_device().atomic_caps else verbs.ACCESS_REMOTE_ATOMIC
            )
            self.pd = pyverbs().pd.PD(self.context)

    def register(self, start: int, size: int, access: int) -> Any:
        """It has `lkey`, `rkey` and `close`. Nothing reaches the memory once that has returned."""
        with _attempt(f"pin {size} bytes for RDMA", size):
            return _try_to_register(self.pd, start, size, access & ~self.lacks)

    def close(self) -> None:
        self.pd.close()


class QueuePair:
    """One end. Give its `address` to the other, and `connect` it to the other's."""

    def __init__(self, domain: Domain, path: Path, depth: int, access: int) -> None:
        package, context = pyverbs(), domain.context
        self._domain, self._path, self._access = domain, path, access & ~domain.lacks
        self.flags = NUMBERS_REGIONS | LACKS_ATOMICS * bool(domain.lacks)
        self.peer_flags = 0
        with ExitStack() as stack, _attempt(f"make a queue pair on {path.device}"):
            self._channel = package.cq.CompChannel(context)
            stack.callback(self._channel.close)
            self._cq = package.cq.CQ(context, depth, None, self._channel, 0)
            stack.callback(self._cq.close)
            room = package.qp.QPCap(max_send_wr=depth, max_recv_wr=1)
            wanted = package.qp.QPInitAttr(qp_type=_RELIABLE, scq=self._cq, rcq=self._cq, cap=room)
            self._qp = package.qp.QP(domain.pd, wanted)
            stack.callback(self._qp.close)
            port, device = context.query_port(path.port), context.query_device()
            self._mtu = max(
                code for code in _MTU_CODES[: port.active_mtu] if 128 << code <= max(256, path.mtu)
            )
            self._reads = min(_MOST_READS, device.max_qp_rd_atom, device.max_qp_init_rd_atom)
            self._psn = secrets.randbits(24)
            terms = self._qp.qp_num, self._psn, port.lid, self._mtu, self._reads
            self.address = ADDRESS.pack(path.gid, *terms, self.flags)
            self._context = struct_of(context, verbs.IbvContext, cmd_fd=context.cmd_fd)
            channel = struct_of(self._channel, verbs.IbvCompChannel, context=self._context)
            self._events = select.poll()
            self._events.register(verbs.IbvCompChannel.at(channel).fd, select.POLLIN)
            self.close = stack.pop_all().close

    def connect(self, peer: bytes, host: str | None = None) -> None:
        """On RoCE the peer must be at `host`, if given, or it could aim our card at a third."""
        package, path = pyverbs(), self._path
        gid, number, psn, lid, mtu, reads, self.peer_flags = ADDRESS.unpack(peer)
        if mtu not in _MTU_CODES or not reads or bool(lid) == path.is_roce:
            raise ProtocolError(
                "the peer's RDMA port does not fit ours. Both must be RoCE v2, or InfiniBand."
            )
        if host and path.is_roce and gid != gid_of(host):
            raise ProtocolError(
                f"{host} names an RDMA port at another address. RDMA does not cross NAT."
            )
        wanted = package.qp.QPAttr(port_num=path.port, path_mtu=min(mtu, self._mtu))
        wanted.pkey_index, wanted.qp_access_flags = path.pkey_index, self._access
        wanted.dest_qp_num, wanted.rq_psn, wanted.sq_psn = number, psn, self._psn
        wanted.max_rd_atomic = wanted.max_dest_rd_atomic = min(reads, self._reads)
        wanted.timeout, wanted.retry_cnt, wanted.min_rnr_timer = _ACK_TIMEOUT, _RETRIES, 1
        route = package.addr.GlobalRoute(
            dgid=package.addr.GID(gid.hex(":", 2)), sgid_index=path.gid_index, hop_limit=_HOPS
        )
        wanted.ah_attr = package.addr.AHAttr(
            dlid=lid, port_num=path.port, is_global=int(path.is_roce), gr=route
        )
        with _attempt(f"connect {path.device} to {ipaddress.IPv6Address(gid)}", 1):
            self._qp.to_rts(wanted)

    def structs(self) -> tuple[int, int, int, int]:
        """For compiled code: its ibv_context, ibv_pd, ibv_qp and ibv_cq. Each names the first."""
        things = self._domain.pd, self._qp, self._cq
        pd, qp, cq = (struct_of(each, verbs.IbvPd, context=self._context) for each in things)
        return self._context, pd, qp, cq

    def post(
        self,
        opcode: int,
        local: tuple[int, int, int],
        key: int,
        address: int,
        operands: tuple[int, ...] = (),
        is_fenced: bool = False,
    ) -> None:
        """`local` is an address, a length and a key. Each request gets a completion, in order."""
        package, flags = pyverbs(), verbs.SEND_SIGNALED | _FENCE * is_fenced
        piece = package.wr.SGE(*local)
        request = package.wr.SendWR(opcode=opcode, num_sge=1, sg=[piece], send_flags=flags)
        try:
            if operands:
                request.set_wr_atomic(key, address, *operands)
            else:
                request.set_wr_rdma(key, address)
            with _attempt("post an RDMA request", 1):
                self._qp.post_send(request)
        finally:  # pyverbs frees neither by itself
            request.close()
            piece.close()

    def completions(self, spin: float, deadline: float) -> list[int]:
        """The statuses of some requests. Empty if the deadline comes first."""
        until, is_armed = time.monotonic() + spin, False
        while not (found := self._cq.poll(64)[1]):
            now = time.monotonic()
            if now >= deadline:
                break
            if now < until:
                os.sched_yield()
            elif not is_armed:
                self._cq.req_notify()
                is_armed = True
            elif self._events.poll(min(deadline - now, 1.0) * 1000):
                self._channel.get_cq_event(self._cq)
                self._cq.ack_events(1)
                is_armed = False
        return [each.status for each in found]
