"""A queue pair that only libmlx5's own post and poll calls touch."""

import select
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any, Final

from tiled.providers.base import CardFault, Link
from tiled.providers.mlx5.addresses import DvQp, IbvChannel, IbvQp, layout_of, struct_of
from tiled.providers.mlx5.device import (
    ACCESS_LOCAL_WRITE,
    NEEDS_NET_RAW,
    QPT_RAW_PACKET,
    SEND_SIGNALED,
    OpenPort,
    closing,
    open_port,
)
from tiled.providers.mlx5.layout import BLOCK, MAX_INLINE_FRAME
from tiled.providers.mlx5.library import attempt, pyverbs
from tiled.providers.mlx5.probe import TAGGED_HEADER, find_port
from tiled.providers.mlx5.selftest.ours import NAP, request_at

DEPTH: Final = 256


class Witness:
    def __init__(self, stack: ExitStack, port: OpenPort, link: Link) -> None:
        verbs = pyverbs()
        self._stack, self._port, self._mac = stack, port, link.mac
        self._size = link.mtu + TAGGED_HEADER
        size = (DEPTH + 1) * self._size  # the last buffer is for sending
        self._region = closing(stack, verbs.mr.MR(port.domain, size, ACCESS_LOCAL_WRITE))
        self._sent = closing(stack, verbs.cq.CQ(port.context, DEPTH))
        self._channel = closing(stack, verbs.cq.CompChannel(port.context))
        self._received = closing(stack, verbs.cq.CQ(port.context, DEPTH, None, self._channel))
        limits = verbs.qp.QPCap(DEPTH, DEPTH, 1, 1, MAX_INLINE_FRAME)
        attributes = verbs.qp.QPInitAttr(
            QPT_RAW_PACKET, scq=self._sent, rcq=self._received, cap=limits, sq_sig_all=0
        )
        self._qp = closing(stack, verbs.qp.QP(port.domain, attributes))
        self._qp.to_rts(verbs.qp.QPAttr(port_num=port.port.number))
        self._ring = layout_of(struct_of(self._qp, IbvQp, qp_num=self._qp.qp_num), DvQp)
        self._blocks, self._request = 0, b""
        for slot in range(DEPTH):
            self._post_receive(slot)

    def _segment(self, slot: int, length: int) -> list[Any]:
        return [pyverbs().wr.SGE(self._region.buf + slot * self._size, length, self._region.lkey)]

    def _post_receive(self, slot: int) -> None:
        self._qp.post_recv(pyverbs().wr.RecvWR(slot, 1, self._segment(slot, self._size)))

    def catch(self, source: str, priority: int = 1) -> None:
        """Take the frames from this address that no rule of ours takes first."""
        verbs = pyverbs()
        if ":" in source:
            ip = verbs.spec.Ipv6Spec(dst_ip="::", dst_ip_mask="::", src_ip=source)
        else:
            ip = verbs.spec.Ipv4ExtSpec(src_ip=source)
        attributes = verbs.flow.FlowAttr(2, priority=priority, port=self._port.port.number)
        attributes.specs.extend([verbs.spec.EthSpec(dst_mac=self._mac.hex(":")), ip])
        with attempt("add a flow rule", NEEDS_NET_RAW):
            closing(self._stack, verbs.flow.Flow(self._qp, attributes))

    def _poll(self, cq: Any, deadline: float) -> Any:
        while not (completions := cq.poll(1)[1]):
            if time.monotonic() > deadline:
                return None
            time.sleep(NAP)
        if completions[0].status:
            raise CardFault(f"libmlx5's own request failed with status {completions[0].status}.")
        return completions[0]

    def send(self, frames: Sequence[bytes], flags: int = 0, timeout: float = 2.0) -> None:
        for frame in frames:
            self._region.write(frame, len(frame), DEPTH * self._size)
            segments, wanted = self._segment(DEPTH, len(frame)), flags | SEND_SIGNALED
            with attempt("send through libmlx5"):
                self._qp.post_send(pyverbs().wr.SendWR(num_sge=1, sg=segments, send_flags=wanted))
            self._request = request_at(self._ring.sq_buf, self._ring.sq_wqe_cnt, self._blocks)
            self._blocks += -(-len(self._request) // BLOCK)
            if not self._poll(self._sent, time.monotonic() + timeout):
                raise CardFault(f"libmlx5's own send did not complete within {timeout} s.")

    def arm(self) -> None:
        self._received.req_notify()

    def wait(self, timeout: float) -> bool:
        """Follows `arm`. Return whether the card woke us."""
        if not select.select([struct_of(self._channel, IbvChannel).fd], [], [], timeout)[0]:
            return False
        self._channel.get_cq_event(self._received)
        return True

    def last_wqe(self) -> bytes:
        return self._request

    def receive(self, count: int, timeout: float = 2.0) -> list[bytes]:
        frames: list[bytes] = []
        deadline = time.monotonic() + timeout
        while len(frames) < count and (done := self._poll(self._received, deadline)):
            frames.append(self._region.read(done.byte_len, done.wr_id * self._size))
            self._post_receive(done.wr_id)
        return frames


@contextmanager
def open_witness(link: Link) -> Iterator[Witness]:
    with open_port(find_port(link)) as port, ExitStack() as stack:
        with attempt("make a queue pair for libmlx5", NEEDS_NET_RAW):
            witness = Witness(stack, port, link)
        yield witness
