"""The Python half of `native.numba_calls`: one thread's use of a channel from compiled code."""

import ctypes
import threading
import weakref
from typing import Final

from tiled.abi import session as state
from tiled.abi.session import MAX_COMPILED_BATCH, Packet, ThreadContext
from tiled.client.batch import stale_batch
from tiled.client.calls import library
from tiled.client.channel import Channel, port_of
from tiled.client.port import Port
from tiled.client.waiting import sleep_on
from tiled.errors import TiledError
from tiled.jit.layout import address_of

_errors: Final = threading.local()
_ERROR: Final = "error"


class SetAside(Exception):
    """Compiled code can raise only a class. Making this one raises the error set aside."""

    def __init__(self) -> None:
        error: BaseException | None = vars(_errors).pop(_ERROR, None)
        raise error or TiledError("a channel failed in a thread that numba started")


class Callbacks:
    def __init__(self, port: Port) -> None:
        self._port = weakref.ref(port)  # which keeps this, and is kept by compiled code
        self._packets = (Packet * MAX_COMPILED_BATCH)()
        self.context = context = ThreadContext(session=port.address)
        self.address = address_of(context)
        context.packets, context.serve = address_of(self._packets), id(self)
        context.errors, context.error_name = id(_errors), id(_ERROR)
        context.is_main_thread = threading.current_thread() is threading.main_thread()
        context.is_offline = port.is_offline
        for name in "receive", "send", "wait_for_any", "ask_python":
            setattr(context, name, library().address(name))
        port.connection.share()

    def __call__(self, request: int) -> int:
        port, context = self._port(), self.context
        assert port is not None
        connection = port.connection
        match request:
            case state.WAIT_FOR_PACKETS:
                deadline, since = context.deadline / 1e9, context.since / 1e9
                port.wait_for_packets(deadline, since, context.minimum)
                if connection.is_down:  # the channel may end, so what is there is taken first
                    context.minimum = 1
            case state.WAIT_FOR_ANY:
                others = (ctypes.c_int64 * context.other_count).from_address(context.others)
                served = (
                    ctypes.cast(ThreadContext.at(at).serve, ctypes.py_object) for at in others
                )
                ports = [each.value._port() for each in served]
                sleep_on(ports, context.deadline / 1e9, context.since / 1e9)
            case state.WAIT_FOR_ROOM:
                return int(port.wait_for_room(context.deadline / 1e9, context.since / 1e9))
            case state.BEFORE_SENDING:
                port.before_sending()
            case state.AFTER_SENDING:
                port.after_sending()
            case state.COUNT_LOST:
                return connection.lost
            case state.COUNT_UPSTREAM_LOST:
                return connection.counts.upstream_lost
            case state.COUNT_OUTAGES:
                return connection.outages
            case state.REFUSE:
                port.refuse(context.longest)
            case state.BAD_LENGTHS:
                raise ValueError("lengths must be from 0 to the bytes in a row")
            case state.STALE:
                connection.check_open()
                raise stale_batch()
        return 0


def enter(channel: Channel) -> tuple[int, object]:
    """The address of this thread's `ThreadContext`, and what must outlive its use."""
    port = port_of(channel)
    callbacks = getattr(port.threads, "callbacks", None)
    if callbacks is None:
        callbacks = port.threads.callbacks = Callbacks(port)
    return callbacks.address, (channel, callbacks)
