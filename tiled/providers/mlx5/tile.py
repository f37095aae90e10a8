"""Makes one tile's queues: a receive work queue, and a queue pair that only sends."""

import ctypes
import errno
import os
import resource
from contextlib import ExitStack, suppress
from typing import Any, Final

from tiled.errors import ResourceError
from tiled.providers.base import CHECKSUM_GOOD, HARDWARE_TIME, SEND_CHECKSUM, Needs, TileMemory
from tiled.providers.mlx5 import addresses
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.addresses import DvCq, DvQp, DvRwq, IbvCq, layout_of, struct_of
from tiled.providers.mlx5.device import (
    ACCESS_LOCAL_WRITE,
    NEEDS_NET_RAW,
    QPT_RAW_PACKET,
    SEND_INLINE,
    OpenPort,
    closing,
)
from tiled.providers.mlx5.layout import CompletionQueue, Cqe, DataSegment, Queues, WqeHeader
from tiled.providers.mlx5.library import attempt, pyverbs
from tiled.shm.mapping import mib

WQ_ATTR_STATE: Final = 1
WQS_READY: Final = 1


def _require_shape(what: str, found: tuple[int, int], wanted: tuple[int, int]) -> None:
    if found != wanted:
        raise ResourceError(
            "libmlx5 made a {} of {} entries of {} bytes, where tiled asked for {} of {}. ".format(
                what, *found, *wanted
            )
            + "Unset MLX5_RWQ_SIGNATURE and MLX5_QP_SIGNATURE; if they are not set, report this."
        )


def _memory_cures(size: int) -> dict[int, str]:
    limit, _ = resource.getrlimit(resource.RLIMIT_MEMLOCK)
    if limit == resource.RLIM_INFINITY:
        return {}
    cure = (
        f"Each tile pins {mib(size)}, and the locked-memory limit is {mib(limit)} for all of "
        "them. Raise LimitMEMLOCK in the systemd unit (ulimit -l in a shell), or lower a "
        "channel's depth."
    )
    return {errno.ENOMEM: cure, errno.EPERM: cure}


class TileVerbs:
    """Teardown runs from the bottom of `__init__` up, so DMA stops before the pool is unpinned."""

    def __init__(
        self, stack: ExitStack, port: OpenPort, needs: Needs, memory: TileMemory, number: int
    ) -> None:
        self._stack, self._port = stack, port
        self.queues = queues = Queues(events=memory.events)
        capabilities, where = port.capabilities, f"tile {number} on {port.port.device}"
        queues.state.offloads_checksum = capabilities.checksums
        queues.receive_flags |= CHECKSUM_GOOD if capabilities.checksums else 0
        queues.receive_flags |= HARDWARE_TIME if capabilities.clock_khz else 0

        cures = _memory_cures(memory.size)
        with attempt(f"pin the pool of {where}", cures):
            region = pyverbs().mr.MR(port.domain, memory.size, ACCESS_LOCAL_WRITE, memory.pool)
        queues.lkey = closing(stack, region).lkey
        with attempt(f"make the queues of {where}", cures | NEEDS_NET_RAW):
            self.work_queue = self._make_receive_queue(needs.rx_chunks, number)
            self._make_send_queue(needs, memory)
        self._post_chunks(needs, memory)

    def _make_completions(
        self, record: CompletionQueue, depth: int, channel: Any = None, vector: int = 0
    ) -> tuple[Any, IbvCq, DvCq]:
        # libmlx5 adds one entry, and then rounds up to a power of two.
        cq = pyverbs().cq.CQ(self._port.context, depth - 1, None, channel, vector)
        struct = struct_of(
            closing(self._stack, cq), IbvCq, context=self._port.pointer, cqe=depth - 1
        )
        found = layout_of(struct, DvCq)
        record.entries = found.buf + found.cqe_size - Cqe.SIZE
        record.entry_size, record.count, record.record = found.cqe_size, found.cqe_cnt, found.dbrec
        return cq, struct, found

    def _make_receive_queue(self, depth: int, number: int) -> Any:
        verbs, port, queues = pyverbs(), self._port, self.queues
        channel = closing(self._stack, verbs.cq.CompChannel(port.context))
        queues.wake_fd = struct_of(channel, addresses.IbvChannel, context=port.pointer).fd
        os.set_blocking(queues.wake_fd, False)
        vector = number % port.context.num_comp_vectors
        cq, struct, found = self._make_completions(queues.received, depth, channel, vector)
        queues.completion_number, queues.arm_register = found.cqn, found.cq_uar + mlx5.CQ_DOORBELL
        self._stack.callback(lambda: addresses.acknowledge_wake_ups(struct, queues.wake_ups))

        attributes = verbs.wq.WQInitAttr(wq_pd=port.domain, wq_cq=cq, max_wr=depth, max_sge=1)
        wq = closing(self._stack, verbs.wq.WQ(port.context, attributes))
        wq.modify(verbs.wq.WQAttr(attr_mask=WQ_ATTR_STATE, wq_state=WQS_READY))
        ring = layout_of(struct_of(wq, addresses.IbvWq, context=port.pointer, wq_num=wq.wqn), DvRwq)
        _require_shape("receive queue", (ring.wqe_cnt, ring.stride), (depth, mlx5.SEGMENT))
        queues.receive_ring, queues.rq_doorbell_record = ring.buf, ring.dbrec
        return wq

    def _make_send_queue(self, needs: Needs, memory: TileMemory) -> None:
        verbs, port, queues, depth = pyverbs(), self._port, self.queues, needs.tx_chunks
        cq, _, _ = self._make_completions(queues.sent, depth)
        limits = verbs.qp.QPCap(max_send_wr=depth, max_recv_wr=0, max_recv_sge=0)
        attributes = verbs.qp.QPInitAttr(QPT_RAW_PACKET, scq=cq, rcq=cq, cap=limits, sq_sig_all=0)
        qp = closing(self._stack, verbs.qp.QP(port.domain, attributes))
        qp.to_rts(verbs.qp.QPAttr(port_num=port.port.number))
        ring = layout_of(
            struct_of(qp, addresses.IbvQp, context=port.pointer, qp_num=qp.qp_num), DvQp
        )
        _require_shape("send queue", (ring.sq_wqe_cnt, ring.sq_stride), (depth, mlx5.BLOCK))
        queues.send_ring, queues.send_mask = ring.sq_buf, depth - 1
        queues.sq_doorbell_record = ring.dbrec + mlx5.SND_DBR
        queues.register, queues.blueflame_half = ring.bf_reg, ring.bf_size
        queues.buffers, queues.stride = memory.tx_area, needs.stride
        queues.inline_header = header = self._learn_inline_header(qp, memory.tx_area)
        segments = 4 if header else 3  # control, Ethernet (two with a header), and data
        for head in queues.heads:
            head.index_opcode = mlx5.OPCODE_SEND
            head.number_segments, head.inline_length = qp.qp_num << 8 | segments, header
        queues.heads[SEND_CHECKSUM].offloads = mlx5.ETH_WQE_CHECKSUMS << 24

    def _learn_inline_header(self, qp: Any, buffer: int) -> int:
        """No call tells how much of a frame this card needs in the request, but libmlx5 knows.

        Asked to inline more than the queue allows, it writes the request's head and then gives
        up, with no doorbell. Without a clear answer the header goes inline, which always works.
        """
        verbs, head = pyverbs(), WqeHeader.at(self.queues.send_ring)
        head.inline_length = mlx5.L2_INLINE_HEADER
        too_long = verbs.wr.SGE(buffer, 4 * mlx5.BLOCK, self.queues.lkey)
        with suppress(verbs.Error):
            qp.post_send(verbs.wr.SendWR(num_sge=1, sg=[too_long], send_flags=SEND_INLINE))
            raise ResourceError("libmlx5 sent a frame that it had to refuse. Report this.")
        return mlx5.L2_INLINE_HEADER if head.inline_length else 0

    def _post_chunks(self, needs: Needs, memory: TileMemory) -> None:
        for slot, chunk in zip(range(needs.rx_chunks), memory.rx_chunks, strict=True):
            request = DataSegment.at(self.queues.receive_ring, slot)
            request.byte_count, request.lkey = needs.max_frame, self.queues.lkey
            request.address = chunk
        # No barrier is needed: the card reads none of this before a rule leads to the queue.
        record = ctypes.c_uint32.__ctype_be__.from_address(self.queues.rq_doorbell_record)
        record.value = needs.rx_chunks

    def chunks_held(self) -> list[int]:
        ring, count = self.queues.receive_ring, self.queues.received.count
        return [DataSegment.at(ring, slot).address for slot in range(count)]

    def count(self, event: str) -> None:
        """Only for the events that the compiled half does not count."""
        ctypes.c_int64.from_address(self.queues.events + 8 * mlx5.EVENTS.index(event)).value += 1
