"""A queue pair that only libmlx5's own post and poll calls touch."""

import ctypes
import select
import struct
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Final

from tiled.abi.layout import PAGE
from tiled.errors import ResourceError
from tiled.jit.layout import address_of, round_up
from tiled.providers.base import CardFault, Link
from tiled.providers.mlx5.device import NEEDS_NET_RAW, OpenPort, open_port
from tiled.providers.mlx5.layout import BLOCK, MAX_INLINE_FRAME
from tiled.providers.mlx5.probe import TAGGED_HEADER, find_port
from tiled.providers.mlx5.selftest.frames import packed
from tiled.providers.mlx5.selftest.ours import NAP, request_at
from tiled.rdma import verbs
from tiled.shm.mapping import Mapping

DEPTH: Final = 256
SPEC_ETH, SPEC_IPV6, SPEC_IPV4_EXT = 0x20, 0x31, 0x32  # from infiniband/verbs.h


def specification(kind: int, form: str, field: bytes, alignment: int) -> bytes:
    """A flow specification of plain verbs. It matches the one field that `form` does not skip."""
    body = (
        bytes(-6 % alignment) + struct.pack(form, field) + struct.pack(form, b"\xff" * len(field))
    )
    body += bytes(-(6 + len(body)) % 4)
    return struct.pack("=IH", kind, 6 + len(body)) + body


class Witness:
    def __init__(self, stack: ExitStack, port: OpenPort, link: Link) -> None:
        self._stack, self._port, self._mac = stack, port, link.mac
        self._size, context = link.mtu + TAGGED_HEADER, port.device.context
        self._memory = memory = Mapping(round_up((DEPTH + 1) * self._size, PAGE))  # the last sends
        where = memory.address, memory.size, verbs.ACCESS_LOCAL_WRITE
        self._region = port.device.register("pin memory for libmlx5", {}, *where)
        stack.callback(self._region.close)
        names = "ibv_create_comp_channel", "ibv_destroy_comp_channel"
        self._channel = port.make(stack, {}, *names, context)
        self._sent, self._received = (
            port.make(stack, {}, "ibv_create_cq", "ibv_destroy_cq", context, DEPTH, 0, channel, 0)
            for channel in (0, self._channel)
        )
        attributes = verbs.IbvQpInitAttrEx(send_cq=self._sent, recv_cq=self._received)
        attributes.max_send_wr = attributes.max_recv_wr = DEPTH
        attributes.max_send_sge = attributes.max_recv_sge = 1
        attributes.max_inline_data = MAX_INLINE_FRAME
        self._qp = port.make_qp(stack, {}, attributes)
        port.start_qp(self._qp)
        self._ring = verbs.layout_of(self._qp, verbs.Mlx5dvQp)
        self._blocks, self._request = 0, b""
        for slot in range(DEPTH):
            self._post("post_recv", slot, self._size)

    def _buffer(self, slot: int) -> int:
        return self._memory.address + slot * self._size

    def _post(self, how: str, slot: int, length: int, flags: int = 0) -> None:
        segment = verbs.IbvSge(self._buffer(slot), length, self._region.key)
        request = verbs.IbvSendWr(slot, 0, address_of(segment), 1, verbs.WR_SEND, flags)
        verbs.do("post through libmlx5", how, self._qp, request, ctypes.c_void_p())

    def add_flow(self, *specifications: bytes) -> None:
        """It has a lower priority than tiled's rules."""
        body = b"".join(specifications)
        head = verbs.IbvFlowAttr(size=verbs.IbvFlowAttr.SIZE + len(body), priority=1)
        head.num_of_specs, head.port = len(specifications), self._port.port.number
        whole = ctypes.create_string_buffer(bytes(head) + body)
        what = f"add a flow rule to {self._port.port.device}"
        flow = verbs.make(what, NEEDS_NET_RAW, "create_flow", self._qp, whole)
        self._stack.callback(verbs.call, "destroy_flow", flow)

    def catch(self, source: str) -> None:
        """Take the frames from this address that no rule of ours takes first."""
        ip = (SPEC_IPV6, "16s24x") if ":" in source else (SPEC_IPV4_EXT, "4s8x")
        ethernet = specification(SPEC_ETH, "6s10x", self._mac, 2)
        self.add_flow(ethernet, specification(*ip, packed(source), 4))

    def _poll(self, cq: int, deadline: float) -> verbs.IbvWc | None:
        while verbs.status_of("poll_cq", cq, 1, done := verbs.IbvWc()) < 1:
            if time.monotonic() > deadline:
                return None
            time.sleep(NAP)
        if done.status:
            raise CardFault(f"libmlx5's own request failed with status {done.status}.")
        return done

    def send(self, frames: Sequence[bytes], flags: int = 0, timeout: float = 2.0) -> None:
        for frame in frames:
            ctypes.memmove(self._buffer(DEPTH), frame, len(frame))
            self._post("post_send", DEPTH, len(frame), flags | verbs.SEND_SIGNALED)
            self._request = request_at(self._ring.sq_buf, self._ring.sq_wqe_cnt, self._blocks)
            self._blocks += -(-len(self._request) // BLOCK)
            if self._poll(self._sent, time.monotonic() + timeout) is None:
                raise CardFault(
                    f"libmlx5's own send did not complete within {timeout} s. The port may need "
                    "more than 18 bytes of each frame inline: see `devlink dev eswitch show`."
                )

    def arm(self) -> None:
        verbs.do("ask for a wake-up", "req_notify_cq", self._received, 0)

    def wait(self, timeout: float) -> bool:
        """Follows `arm`. Return whether the card woke us."""
        if not select.select([verbs.IbvCompChannel.at(self._channel).fd], [], [], timeout)[0]:
            return False
        verbs.call("ibv_get_cq_event", self._channel, ctypes.c_void_p(), ctypes.c_void_p())
        verbs.call("ibv_ack_cq_events", self._received, 1)
        return True

    def last_wqe(self) -> bytes:
        return self._request

    def receive(self, count: int, timeout: float = 2.0) -> list[bytes]:
        frames: list[bytes] = []
        deadline = time.monotonic() + timeout
        while len(frames) < count and (done := self._poll(self._received, deadline)) is not None:
            frames.append(ctypes.string_at(self._buffer(done.wr_id), done.byte_len))
            self._post("post_recv", done.wr_id, self._size)
        return frames


@contextmanager
def open_witness(link: Link) -> Iterator[Witness]:
    with open_port(find_port(link)) as port, ExitStack() as stack:
        if port.eswitch_source():
            raise ResourceError(
                f"{link.name} is in switchdev mode, where a test's frames would leave the host. "
                "Test a virtual function of the card instead."
            )
        yield Witness(stack, port, link)
