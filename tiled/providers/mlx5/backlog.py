"""Counts the frames that a receive queue held when its worker died.

The kernel destroys a dead worker's queues, and the card's own counters for them would need DEVX.
So the completion queue lies in the tile's pool, which outlives the worker and its supervisor.
The pool's first own page is a `Backlog`, and the entries follow.
"""

import ctypes
import os
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Final

from tiled.abi.layout import PAGE
from tiled.jit.layout import offset_of, round_up
from tiled.providers.mlx5 import layout as mlx5
from tiled.providers.mlx5.device import OpenPort
from tiled.providers.mlx5.layout import Backlog, CompletionQueue, Cqe
from tiled.rdma import verbs

MAGIC: Final = int.from_bytes(b"backlog1")
FRAMES_MASK: Final = (1 << 64 - mlx5.PROGRESS_SHIFT) - 1
FILLER: Final = 1 << 31  # in a byte count

# From infiniband/verbs.h and mlx5dv.h.
HAS_ALLOCATORS, USE_DEFAULT = 1, -1
RESOURCE_CQ: Final = 1 << 32 | 5
_Allocate: Final = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * 5)
_Free: Final = ctypes.CFUNCTYPE(None, *[ctypes.c_int64] * 4)


def room_for(entries: int) -> int:
    """In bytes. libmlx5 takes the size of an entry from the environment."""
    size = 2 * Cqe.SIZE if os.environ.get("MLX5_CQE_SIZE") == "128" else Cqe.SIZE
    return PAGE + round_up(entries * size, PAGE)


def lend_to_libmlx5(stack: ExitStack, port: OpenPort, area: int, room: int) -> int:
    """A parent domain. A completion queue that is made in it has its entries in the area."""

    def allocate(_domain: int, _context: int, size: int, _alignment: int, resource: int) -> int:
        if resource != RESOURCE_CQ:
            return USE_DEFAULT
        return area + PAGE if PAGE + size <= room else 0

    Backlog.at(area).magic = 0
    functions = _Allocate(allocate), _Free(lambda *_: None)
    stack.callback(lambda: functions)  # libmlx5 calls them until the queue is destroyed
    wanted = verbs.IbvParentDomainInitAttr(pd=port.device.domain, comp_mask=HAS_ALLOCATORS)
    wanted.alloc, wanted.free = (ctypes.cast(f, ctypes.c_void_p).value or 0 for f in functions)
    return port.make(
        stack, {}, "alloc_parent_domain", "ibv_dealloc_pd", port.device.context, wanted
    )


def begin(area: int, queue: CompletionQueue, has_strides: bool, received: int) -> int:
    """For an empty queue. Returns the address at which the tile must note its progress."""
    record = Backlog.at(area)
    record.received_before, record.progress = received, 0
    record.count, record.entry_size, record.has_strides = queue.count, queue.entry_size, has_strides
    record.magic = MAGIC
    return area + offset_of(Backlog, "progress")


def _byte_counts(area: int) -> Iterator[int]:
    """Of the completions that the tile had not finished with."""
    record = Backlog.at(area)

    def slot(index: int) -> int:
        return area + PAGE + (index % record.count + 1) * record.entry_size - Cqe.SIZE

    index = first = record.progress & mlx5.CQ_INDEX_MASK
    while index < first + record.count:
        cqe = Cqe.at(slot(index))
        is_written = cqe.op_own & mlx5.CQE_OWNER == bool(index & record.count)
        if not is_written or cqe.op_own >> 4 == mlx5.CQE_INVALID:
            return
        is_session = cqe.op_own & mlx5.CQE_COMPRESSED == mlx5.CQE_COMPRESSED
        count = max(1, min(cqe.byte_count, record.count)) if is_session else 1
        for number in range(count if is_session else 0):
            array, place = divmod(number, mlx5.MINIS_IN_A_SLOT)
            mini = slot(index + max(array * mlx5.MINIS_IN_A_SLOT, 1)) + mlx5.MINI_SIZE * place
            yield int.from_bytes(ctypes.string_at(mini + 4, 4))
        if not is_session and cqe.op_own >> 4 == mlx5.CQE_RESP_SEND:
            yield cqe.byte_count
        index += count


def abandoned_frames(area: int, received: int) -> int:
    """How many frames the last worker's queue was given, beyond those counted in `received`."""
    record = Backlog.at(area)
    if record.magic != MAGIC:
        return 0
    waiting = sum(not (record.has_strides and each & FILLER) for each in _byte_counts(area))
    given = record.received_before + (record.progress >> mlx5.PROGRESS_SHIFT) + waiting
    unread = given - received & FRAMES_MASK
    # The tile counts a failed request as it reads it, and those that wait are not counted here.
    return unread if unread <= 2 * record.count else 0
