"""A second witness, which owes nothing to tiled's own declarations of libibverbs' structs."""

import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Any, Final

from tiled.host import Port
from tiled.providers.base import CardFault
from tiled.providers.mlx5.selftest.ours import NAP
from tiled.rdma import verbs

QP_STATE, QP_PORT = 1, 1 << 5
STATES: Final = 1, 2, 3  # INIT, RTR and RTS


def send_by_pyverbs(package: Any, port: Port, frames: Sequence[bytes], timeout: float) -> int:
    """Send them from a queue pair that pyverbs makes. Returns the card's clock rate, in kHz."""
    with ExitStack() as stack:
        context = stack.enter_context(package.device.Context(name=port.device))
        domain = stack.enter_context(package.pd.PD(context))
        memory = stack.enter_context(package.mr.MR(domain, max(map(len, frames)), 1))
        cq = stack.enter_context(package.cq.CQ(context, 4))
        room = package.qp.QPCap(max_send_wr=4)
        wanted = package.qp.QPInitAttr(qp_type=verbs.QPT_RAW_PACKET, scq=cq, rcq=cq, cap=room)
        pair = stack.enter_context(package.qp.QP(domain, wanted))
        for state in STATES:
            change = package.qp.QPAttr(port_num=port.number)
            change.qp_state = state
            pair.modify(change, QP_STATE | QP_PORT * (state == STATES[0]))
        deadline = time.monotonic() + timeout
        for frame in frames:
            memory.write(frame, len(frame))
            piece = package.wr.SGE(memory.buf, len(frame), memory.lkey)
            pair.post_send(package.wr.SendWR(num_sge=1, sg=[piece]))
            while not cq.poll(1)[0]:
                if time.monotonic() > deadline:
                    raise CardFault(f"pyverbs' own sends did not complete within {timeout} s.")
                time.sleep(NAP)
        return int(context.query_device_ex().hca_core_clock)
