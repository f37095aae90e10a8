"""What pyverbs keeps to itself: its objects' C structs, and through them the queues' addresses."""

import ctypes
import os
from typing import Any, Final, TypeVar

from tiled.errors import ResourceError
from tiled.jit import once
from tiled.jit.layout import I32, I64, U32, Array, Layout, address_of, array
from tiled.providers.mlx5.library import pyverbs

Record = TypeVar("Record", bound=Layout)


class IbvContext(Layout):
    device: I64
    operations: Array[int] = array(I64, 32)
    cmd_fd: I32
    async_fd: I32


class IbvChannel(Layout):
    context: I64
    fd: I32


class IbvCq(Layout):
    context: I64
    channel: I64
    cq_context: I64
    handle: U32
    cqe: I32


class IbvWq(Layout):
    context: I64
    pointers: Array[int] = array(I64, 3)
    wq_num: U32


class IbvQp(Layout):
    context: I64
    pointers: Array[int] = array(I64, 5)
    handle: U32
    qp_num: U32


# The mlx5dv structs end in a mask of optional fields, which stays zero.
class DvCq(Layout, size=128):
    buf: I64
    dbrec: I64
    cqe_cnt: U32
    cqe_size: U32
    cq_uar: I64
    cqn: U32


class DvRwq(Layout, size=128):
    buf: I64
    dbrec: I64
    wqe_cnt: U32
    stride: U32


class DvQp(Layout, size=256):
    dbrec: I64
    sq_buf: I64
    sq_wqe_cnt: U32
    sq_stride: U32
    rq_buf: I64
    rq_wqe_cnt: U32
    rq_stride: U32
    bf_reg: I64
    bf_size: U32


_OBJECT_SLOTS: Final = {DvQp: 0, DvCq: 1, DvRwq: 3}  # in struct mlx5dv_obj, and bits of its mask


def _is_readable(address: int, size: int) -> bool:
    reader, writer = os.pipe()
    try:
        return os.write(writer, (ctypes.c_char * size).from_address(address)) == size
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)


def struct_of(thing: Any, layout: type[Record], **known: int) -> Record:
    """The C struct behind a pyverbs object, whose first own field points to it.

    That is no promise of pyverbs', so the fields in `known` must hold those values.
    """
    field = id(thing) + pyverbs().base.PyverbsCM.__basicsize__
    pointer = ctypes.c_uint64.from_address(field).value
    if pointer and _is_readable(pointer, layout.SIZE):
        record = layout.at(pointer)
        if all(getattr(record, name) == value for name, value in known.items()):
            return record
    raise ResourceError(
        f"this release of pyverbs lays out its {type(thing).__name__} in a way that tiled does "
        'not know. Report it with the version of rdma-core; provider = "xdp" works meanwhile.'
    )


@once
def _library(name: str) -> ctypes.CDLL:
    pyverbs()  # the name then finds the copy that pyverbs has loaded
    return ctypes.CDLL(name)


def layout_of(record: Layout, result: type[Record]) -> Record:
    """Ask `mlx5dv_init_obj` where a queue is."""
    found, slot = result(), _OBJECT_SLOTS[result]
    request = (ctypes.c_uint64 * 32)()
    request[2 * slot], request[2 * slot + 1] = address_of(record), address_of(found)
    if error := _library("libmlx5.so.1").mlx5dv_init_obj(request, ctypes.c_uint64(1 << slot)):
        raise ResourceError(f"libmlx5 does not tell where a queue is: {os.strerror(abs(error))}.")
    return found


def acknowledge_wake_ups(cq: IbvCq, count: int) -> None:
    """Destroying a queue waits for this. pyverbs can acknowledge only events that it has read."""
    _library("libibverbs.so.1").ibv_ack_cq_events(ctypes.byref(cq), ctypes.c_uint(count))
