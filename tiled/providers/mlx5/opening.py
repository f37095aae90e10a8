"""The device, its protection domain, memory regions and events: by pyverbs where that imports, and
else by direct calls. Queues and rules are always made directly, since pyverbs lacks some."""

import ctypes
import errno
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any, Final, NamedTuple, Protocol

from tiled.errors import ResourceError
from tiled.rdma import verbs
from tiled.rdma.library import UnknownLayout, pyverbs, struct_of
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


class Device(Protocol):
    through: str  # for `status`
    context: int  # the addresses of the C structs
    domain: int

    def register(self, what: str, cures: Cures, start: int, size: int, access: int) -> Region: ...

    def next_event(self) -> int | None:
        """Its type. None if there is none, as after the device's removal."""


class _Direct:
    def __init__(self, stack: ExitStack, name: str, why: str) -> None:
        self.through, what = f"direct calls, since {why}", f"open {name}"
        count = ctypes.c_int()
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
        if verbs.status_of("ibv_get_async_event", self.context, event := verbs.IbvAsyncEvent()):
            return None
        verbs.call("ibv_ack_async_event", event)
        return event.event_type


class _Pyverbs:
    through = "pyverbs"

    def __init__(self, stack: ExitStack, name: str, package: Any) -> None:
        self._package = package
        with self._attempt(f"open {name}", _CURES):
            self._context = package.mlx5dv.Mlx5Context(package.mlx5dv.Mlx5DVContextAttr(), name)
            stack.callback(self._close, self._context)
            self._domain = package.pd.PD(self._context)
            stack.callback(self._close, self._domain)
        self.context = struct_of(self._context, verbs.IbvContext, cmd_fd=self._context.cmd_fd)
        self.domain = struct_of(self._domain, verbs.IbvPd, context=self.context)

    @contextmanager
    def _attempt(self, what: str, cures: Cures) -> Iterator[None]:
        try:
            yield
        except self._package.Error as error:
            raise VerbsError(what, getattr(error, "error_code", -1), cures, str(error)) from error

    def _close(self, thing: Any) -> None:
        with suppress(self._package.Error):  # a dead card refuses; closing the device frees it all
            thing.close()

    def register(self, what: str, cures: Cures, start: int, size: int, access: int) -> Region:
        with self._attempt(what, cures):
            made = self._package.mr.MR(self._domain, size, access, start)
        return Region(made.lkey, partial(self._close, made))

    def next_event(self) -> int | None:
        try:
            event = self._context.get_async_event()
        except self._package.Error:
            return None
        event.ack()
        return int(event.event_type)


def open_device(stack: ExitStack, name: str) -> Device:
    # Without this, nothing can be destroyed once its device has been removed.
    os.environ.setdefault("RDMAV_ALLOW_DISASSOC_DESTROY", "1")
    try:
        package = pyverbs()
    except ResourceError as error:
        return _Direct(stack, name, str(error))
    try:
        with ExitStack() as attempt:
            device = _Pyverbs(attempt, name, package)
            stack.push(attempt.pop_all())
    except UnknownLayout as error:
        return _Direct(stack, name, str(error))
    return device
