"""Makes one tile's queues: a receive work queue, and a queue pair that only sends."""

import ctypes
import errno
import os
import resource
from contextlib import ExitStack, suppress
from typing import Final

from tiled.abi.frames import BORROWED, CHECKSUM_GOOD, HARDWARE_TIME, SEND_CHECKSUM
from tiled.abi.layout import PAGE
from tiled.errors import ResourceError
from tiled.jit import once
from tiled.jit.layout import address_of
from tiled.providers.base import Needs, TileMemory
from tiled.providers.mlx5 import backlog
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.device import OpenPort
from tiled.providers.mlx5.layout import CompletionQueue, Cqe, DataSegment, Queues, WqeHeader
from tiled.providers.mlx5.tuning import Tuning
from tiled.rdma import verbs
from tiled.rdma.verbs import Mlx5dvCq, Mlx5dvQp, Mlx5dvRwq, layout_of
from tiled.shm.mapping import Mapping, mib

WQ_ATTR_STATE, WQS_READY, CQ_HAS_PARENT_DOMAIN = 1, 1, 2
LONGEST_INLINE: Final = (mlx5.MAX_SEGMENTS - 3) * mlx5.SEGMENT - 4  # by libmlx5's reckoning
CQ_MASK_COMPRESSED, CQ_MASK_CQE_SIZE, WQ_MASK_STRIDING = 1, 4, 1
LOWER_THE_DEPTHS: Final = {errno.EINVAL: "It may not take so many. Lower rx_depth and tx_depth."}


def _require_shape(what: str, found: tuple[int, int], wanted: tuple[int, int]) -> None:
    if found != wanted:
        raise ResourceError(
            "libmlx5 made a {} of {} entries of {} bytes, where tiled asked for {} of {}. ".format(
                what, *found, *wanted
            )
            + "Unset MLX5_RWQ_SIGNATURE and MLX5_QP_SIGNATURE; if they are not set, report this."
        )


@once
def _lock_limit() -> int:
    """The sandbox would not let it be read."""
    return resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]


def memory_cures(size: int, who: str = "Each tile") -> dict[int, str]:
    limit = _lock_limit()
    if limit == resource.RLIM_INFINITY:
        return {}
    cure = (
        f"{who} pins {mib(size)}, and the locked-memory limit is {mib(limit)} for all of "
        "them. Raise LimitMEMLOCK in the systemd unit (ulimit -l in a shell), or lower a "
        "channel's depth."
    )
    return {errno.ENOMEM: cure, errno.EPERM: cure}


class TileVerbs:
    """Teardown runs from the bottom of `__init__` up, so DMA stops before memory is unpinned."""

    def __init__(
        self,
        stack: ExitStack,
        port: OpenPort,
        tuning: Tuning,
        needs: Needs,
        memory: TileMemory,
        number: int,
    ) -> None:
        self._stack, self._port, self._tuning, self._memory = stack, port, tuning, memory
        self._where, self._cures = f"tile {number} on {port.port.device}", memory_cures(memory.size)
        self.queues = queues = Queues(events=memory.events)
        can = port.capabilities
        queues.state.offloads_checksum = can.checksums
        queues.receive_flags = CHECKSUM_GOOD * can.checksums | BORROWED * tuning.strides
        queues.receive_flags |= HARDWARE_TIME * bool(can.clock_khz and tuning.timestamps)
        queues.has_sessions, queues.has_strides = not tuning.timestamps, tuning.strides
        queues.lkey = self._pin("pool", memory.pool, memory.size)
        self.work_queue = self._make_receive_queue(needs, number)
        self._make_send_queue(needs)

    def _pin(self, name: str, start: int, size: int) -> int:
        """A completion is still written after its frame: its own memory keeps strict order."""
        access = verbs.ACCESS_LOCAL_WRITE | verbs.ACCESS_RELAXED_ORDERING * self._tuning.for_rate
        what = f"pin the {name} of {self._where}"
        region = self._port.device.register(what, self._cures, start, size, access)
        self._stack.callback(region.close)
        return region.key

    def _make(self, maker: str, closer: str, *arguments: object) -> int:
        cures, context = self._cures | LOWER_THE_DEPTHS, self._port.device.context
        return self._port.make(self._stack, cures, maker, closer, context, *arguments)

    def _make_completions(
        self, record: CompletionQueue, attributes: verbs.IbvCqInitAttrEx, compressed: bool = False
    ) -> tuple[int, Mlx5dvCq]:
        """libmlx5 adds one entry to those asked for, and then rounds up to a power of two."""
        own = verbs.Mlx5dvCqInitAttr(cqe_comp_res_format=mlx5.MINI_HASH, cqe_size=Cqe.SIZE)
        if self._tuning.strides and self._port.capabilities.stride_indexes:
            own.cqe_comp_res_format = mlx5.MINI_STRIDE_INDEX  # the pairing that DPDK uses
        if compressed:
            is_narrow = not self._port.capabilities.wide_compression
            own.comp_mask = CQ_MASK_COMPRESSED | CQ_MASK_CQE_SIZE * is_narrow
        cq = self._make("mlx5dv_create_cq", "ibv_destroy_cq", attributes, own)
        found = layout_of(cq, Mlx5dvCq)
        record.entries = found.buf + found.cqe_size - Cqe.SIZE
        record.entry_size, record.count, record.record = found.cqe_size, found.cqe_cnt, found.dbrec
        return cq, found

    def _receive_buffers(self, needs: Needs) -> list[DataSegment]:
        """The pool's chunks; or strides for as many of the longest frames, in private memory."""
        if not self._tuning.strides:
            size, key, chunks = needs.max_frame, self.queues.lkey, self._memory.rx_chunks
            return [DataSegment(size, key, chunk) for chunk in chunks]
        size = mlx5.STRIDE << mlx5.STRIDES_SHIFT
        count = mlx5.striding_requests(needs.rx_chunks, needs.max_frame)
        self._strides = area = Mapping(count * size + PAGE)
        self.queues.strides = area.address
        key = self._pin("strides", area.address, area.size)
        return [DataSegment(size, key, area.address + index * size) for index in range(count)]

    def _make_receive_queue(self, needs: Needs, number: int) -> int:
        port, queues, strides = self._port, self.queues, self._tuning.strides
        buffers = self._receive_buffers(needs)
        channel = self._make("ibv_create_comp_channel", "ibv_destroy_comp_channel")
        queues.wake_fd = verbs.IbvCompChannel.at(channel).fd
        os.set_blocking(queues.wake_fd, False)
        entries = len(buffers) << mlx5.STRIDES_SHIFT * strides
        vector = number % port.struct.num_comp_vectors
        wanted = verbs.IbvCqInitAttrEx(cqe=entries - 1, channel=channel, comp_vector=vector)
        area, room = self._memory.tx_area, needs.queue_chunks * needs.stride
        wanted.parent_domain = backlog.lend_to_libmlx5(self._stack, port, area, room)
        wanted.comp_mask = CQ_HAS_PARENT_DOMAIN
        cq, found = self._make_completions(queues.received, wanted, self._tuning.compression)
        queues.progress = backlog.begin(area, queues.received, strides, self._memory.received)
        queues.completion_number, queues.arm_register = found.cqn, found.cq_uar + mlx5.CQ_DOORBELL
        # Destroying it waits until every event that was read has been acknowledged.
        self._stack.callback(lambda: verbs.call("ibv_ack_cq_events", cq, queues.wake_ups))

        attributes = verbs.IbvWqInitAttr(
            max_wr=len(buffers), max_sge=1, pd=port.device.domain, cq=cq
        )
        own = verbs.Mlx5dvWqInitAttr(
            WQ_MASK_STRIDING * strides, mlx5.STRIDE_SHIFT, mlx5.STRIDES_SHIFT
        )
        wq = self._make("mlx5dv_create_wq", "destroy_wq", attributes, own)
        verbs.do(
            "start a receive queue", "modify_wq", wq, verbs.IbvWqAttr(WQ_ATTR_STATE, WQS_READY)
        )
        ring, size = layout_of(wq, Mlx5dvRwq), mlx5.SEGMENT * (1 + strides)
        _require_shape("receive queue", (ring.wqe_cnt, ring.stride), (len(buffers), size))
        queues.receive_ring, queues.rq_doorbell_record = ring.buf, ring.dbrec
        requests = b"".join(bytes(each).rjust(size, b"\0") for each in buffers)
        ctypes.memmove(ring.buf, requests, len(requests))
        # No barrier is needed: the card reads none of this before a rule leads to the queue.
        ctypes.c_uint32.__ctype_be__.from_address(ring.dbrec).value = len(buffers)
        return wq

    def _make_send_queue(self, needs: Needs) -> None:
        port, queues, depth = self._port, self.queues, needs.tx_chunks - needs.queue_chunks
        blocks = min(depth * (4 if self._tuning.multi_packet else 2), mlx5.MAX_DEPTH)
        cq, _ = self._make_completions(queues.sent, verbs.IbvCqInitAttrEx(cqe=depth - 1))
        attributes = verbs.IbvQpInitAttrEx(
            send_cq=cq, recv_cq=cq, max_send_wr=blocks, max_send_sge=1
        )
        qp = port.make_qp(self._stack, self._cures | LOWER_THE_DEPTHS, attributes)
        port.start_qp(qp)
        ring = layout_of(qp, Mlx5dvQp)
        _require_shape("send queue", (ring.sq_wqe_cnt, ring.sq_stride), (blocks, mlx5.BLOCK))
        self._marks = (ctypes.c_int64 * blocks)()
        queues.send_ring, queues.send_mask, queues.marks = (
            ring.sq_buf,
            blocks - 1,
            address_of(self._marks),
        )
        queues.sq_doorbell_record = ring.dbrec + mlx5.SND_DBR
        queues.register, queues.blueflame_half = ring.bf_reg, ring.bf_size
        queues.buffers, queues.buffer_mask, queues.stride = (
            self._memory.tx_area + needs.queue_chunks * needs.stride,
            depth - 1,
            needs.stride,
        )
        queues.inline_header = header = self._learn_inline_header(qp)
        queues.multi_packet = (
            self._tuning.multi_packet and not header and self._takes_long_requests(cq)
        )
        segments = 4 if header else 3  # control, Ethernet (two with a header), and data
        for head in queues.heads:
            head.index_opcode, head.inline_length = mlx5.OPCODE_SEND, header
            head.number_segments = verbs.IbvQp.at(qp).qp_num << 8 | segments
        queues.heads[SEND_CHECKSUM].offloads = mlx5.ETH_WQE_CHECKSUMS << 24

    def _takes_long_requests(self, cq: int) -> bool:
        """No call tells the card's max_wqe_sz_sq, but libmlx5 makes no queue that exceeds it."""
        wanted = verbs.IbvQpInitAttrEx(send_cq=cq, recv_cq=cq, max_send_wr=1)
        wanted.max_inline_data = LONGEST_INLINE
        with suppress(verbs.VerbsError), ExitStack() as trial:
            self._port.make_qp(trial, {}, wanted)
            return True
        return False

    def _learn_inline_header(self, qp: int) -> int:
        """No call tells how much of a frame this card needs in the request, but libmlx5 knows.

        Asked to inline more than the queue allows, it writes the request's head and then gives
        up, with no doorbell. Without a clear answer the header goes inline.
        """
        head = WqeHeader.at(self.queues.send_ring)
        head.inline_length = mlx5.L2_INLINE_HEADER
        too_long = verbs.IbvSge(self.queues.buffers, 4 * mlx5.BLOCK, self.queues.lkey)
        request = verbs.IbvSendWr(sg_list=address_of(too_long), num_sge=1, opcode=verbs.WR_SEND)
        request.send_flags = verbs.SEND_INLINE
        if not verbs.status_of("post_send", qp, request, ctypes.c_void_p()):
            raise ResourceError("libmlx5 sent a frame that it had to refuse. Report this.")
        return mlx5.L2_INLINE_HEADER if head.inline_length else 0

    def chunks_held(self) -> list[int]:
        if self._tuning.strides:  # it has no use for them
            return list(self._memory.rx_chunks)
        ring, count = self.queues.receive_ring, self.queues.received.count
        return [DataSegment.at(ring, slot).address for slot in range(count)]

    def count(self, event: str) -> None:
        """Only for the events that the compiled half does not count."""
        ctypes.c_int64.from_address(self.queues.events + 8 * mlx5.EVENTS.index(event)).value += 1
