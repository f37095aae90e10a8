"""An opened device: its context, its protection domain, memory regions and events."""

import ctypes
import errno
import os
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Final, NamedTuple

from tiled.rdma import verbs
from tiled.rdma.verbs import Cures, VerbsError

_DENIED: Final = "Give the daemon's user access to /dev/infiniband/uverbs*."
_CURES: Final = {
    -1: "libibverbs does not list it. Install ibverbs-providers, and check that /dev/infiniband "
    "is there: a container must be given it.",
    errno.EACCES: _DENIED,
    errno.EPERM: _DENIED,
}


class Region(NamedTuple):
    key: int
    close: Callable[[], object]


class Device:
    """`context` and `domain` are the addresses of libibverbs' structs."""

    def __init__(self, stack: ExitStack, name: str) -> None:
        # Without this, nothing can be destroyed once its device has been removed.
        os.environ.setdefault("RDMAV_ALLOW_DISASSOC_DESTROY", "1")
        what, count = f"open {name}", ctypes.c_int()
        if listed := verbs.call("ibv_get_device_list", count):
            stack.callback(verbs.call, "ibv_free_device_list", listed)
        devices = (ctypes.c_int64 * count.value).from_address(listed) if listed else ()
        names = {
            ctypes.string_at(verbs.call("ibv_get_device_name", each)): each for each in devices
        }
        if not (device := names.get(os.fsencode(name))):
            raise VerbsError(what, -1, _CURES, "there is no such device")
        self.context = verbs.make(
            what, _CURES, "mlx5dv_open_device", device, (ctypes.c_int64 * 2)()
        )
        stack.callback(verbs.call, "ibv_close_device", self.context)
        self.domain = verbs.make(f"set up {name}", None, "ibv_alloc_pd", self.context)
        stack.callback(verbs.call, "ibv_dealloc_pd", self.domain)

    def register(self, what: str, cures: Cures, start: int, size: int, access: int) -> Region:
        made = verbs.make(what, cures, "ibv_reg_mr_iova2", self.domain, start, size, start, access)
        return Region(verbs.IbvMr.at(made).lkey, partial(verbs.call, "ibv_dereg_mr", made))

    def next_event(self) -> int | None:
        """Its type. None if there is none, as after the device's removal."""
        if verbs.status_of("ibv_get_async_event", self.context, event := verbs.IbvAsyncEvent()):
            return None
        verbs.call("ibv_ack_async_event", event)
        return event.event_type
