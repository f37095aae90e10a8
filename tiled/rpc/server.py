"""`Server`."""

import inspect
import logging
import math
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Final, Self, TypeVar

from tiled.abi.session import HEADER_BYTES
from tiled.errors import ChannelClosed, InUse
from tiled.port import Address, Channel, deadline_after, received_address, too_large, uninterrupted
from tiled.rpc import wire
from tiled.rpc.endpoint import CREDITS, SPIN_SECONDS, Endpoint, Memory, compiled, nanoseconds, whole
from tiled.rpc.errors import Refusal
from tiled.rpc.handshake import Handshakes
from tiled.rpc.layout import MAX_LINKS, QUEUE_DEPTH, Handler, Waiting

log = logging.getLogger("tiled.rpc")

Function = TypeVar("Function", bound=Callable[..., Any])
LONGEST_LEASE: Final = 86400.0
STOP_POLL_SECONDS: Final = 0.001


def _to_response(result: Any) -> bytes:
    if result is None:
        return b""
    try:
        view = memoryview(result)
    except TypeError:
        raise TypeError(
            f"a handler returns bytes, another buffer or None, not {type(result).__name__}"
        ) from None
    if view.nbytes > wire.MAX_MESSAGE:
        raise too_large(
            f"a response of {view.nbytes} bytes is above the {wire.MAX_MESSAGE} of a message. "
            "Return it in parts."
        )
    return view.tobytes()


def _describe(error: BaseException) -> bytes:
    if isinstance(error, Refusal):
        return error.text.encode(errors="replace")
    text = ""
    with suppress(Exception):  # its __str__ is the handler's code too
        text = str(error)
    return f"{type(error).__name__}: {text}".encode(errors="replace")


def _retire(endpoint: Endpoint, *kept_until_now: object) -> None:
    with endpoint.event_lock:
        compiled.stop_serving(endpoint.address)
        endpoint.notify()
        for request_type in range(wire.REQUEST_TYPES):
            endpoint.engine.handlers[request_type] = Handler()
        endpoint.listener = None


class Server:
    """Answers the calls that come to a channel. Its handlers run one at a time."""

    def __init__(
        self,
        channel: Channel,
        *,
        max_sessions: int = 65536,
        window: int = 1024,
        credits: int = CREDITS,
        memory: int = 256 << 20,
        session_timeout: float = 60.0,
        spin: float = SPIN_SECONDS,
        rdma: bool | str = False,
    ) -> None:
        self._endpoint = endpoint = Endpoint.of(channel)
        self._spin = nanoseconds("spin", spin, 0, 0.1)
        budget = whole("memory", memory, 1, 1 << 60)
        self._handshakes = Handshakes(
            endpoint,
            whole("max_sessions", max_sessions, 1, MAX_LINKS),
            whole("window", window, 1, wire.MAX_WINDOW),
            whole("credits", credits, 1, 1 << 16),
            nanoseconds("session_timeout", session_timeout, 0.25, LONGEST_LEASE),
            rdma,
        )
        self._handlers: dict[int, object] = {}  # keeps alive what the engine calls
        self._claims: dict[int, object] = {}  # the one call that serves, under the key 0
        self._serving_thread: int | None = None
        self._stopping: object = None  # the claim that `shutdown` has asked to end
        queue, scratch = Memory(QUEUE_DEPTH * Waiting.SIZE), Memory(wire.MAX_MESSAGE + 1)
        self._memory = queue, scratch
        with endpoint.event_lock:
            if endpoint.listener:
                raise InUse(f"{channel.name!r} already has a server. Add handlers to that one.")
            engine, endpoint.listener = endpoint.engine, self._handshakes
            engine.queue, engine.scratch, engine.budget = queue.address, scratch.address, budget
            engine.to_response = id(_to_response)
        self._retire = weakref.finalize(self, _retire, endpoint, self._memory)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _check_open(self) -> None:
        if not self._retire.alive:
            raise ChannelClosed("the server is closed. Make a new one.")

    def _check_free(self, request_type: int) -> None:
        self._check_open()
        if request_type in self._handlers:
            raise InUse(f"request type {request_type} already has a handler. Use another type.")

    def _install(self, request_type: int, handler: Handler, keep: object) -> None:
        with self._endpoint.event_lock:
            self._check_free(request_type)
            self._handlers[request_type] = keep
            self._endpoint.engine.handlers[request_type] = handler

    def handler(self, request_type: int) -> Callable[[Function], Function]:
        """Decorates the handler of a type from 0 to 255: a Python function, or an `@njit` one."""
        if callable(request_type):
            raise TypeError("give the request type: @server.handler(1)")
        request_type = whole("a request type", request_type, 0, wire.REQUEST_TYPES - 1)

        def register(function: Function) -> Function:
            if not callable(function) or inspect.iscoroutinefunction(function):
                raise TypeError(f"a handler is a plain or @njit function, not {function!r:.80}")
            if hasattr(function, "py_func") and hasattr(function, "targetoptions"):
                from tiled.rpc.njit import wrap  # imports numba, as the caller has

                native = wrap(function)
                self._install(request_type, Handler(native=native.address), native)
            else:
                self._install(request_type, Handler(function=id(function)), function)
            return function

        return register

    @property
    def caller(self) -> Address:
        """In a handler: where its request came from."""
        session = self._endpoint.engine.invocation.session
        if not session or self._serving_thread != threading.get_ident():
            raise RuntimeError("only a handler has a caller")
        route = bytes(self._endpoint.link(session).route)[:HEADER_BYTES]
        if self._endpoint.link(session).session != session:
            raise ConnectionResetError("the caller has closed its session")
        return received_address(route + bytes(8))

    def stats(self) -> dict[str, int]:
        """Its sessions and their memory, and the channel's counters."""
        engine = self._endpoint.engine
        sizes = {"slot_bytes": engine.slot_bytes, "message_bytes": engine.held}
        return {"sessions": len(self._handshakes.sessions), **sizes, **self._endpoint.counters()}

    def _run_handlers(self) -> None:
        address = self._endpoint.address
        try:
            compiled.run_handlers(address)
        except BaseException as error:
            text = _describe(error)
            status = error.status if isinstance(error, Refusal) else wire.RAISED
            compiled.answer_failure(address, status, id(text))
            if not isinstance(error, Exception):
                raise
            if status == wire.RAISED:
                log.info("a handler raised", exc_info=True)

    def _claim(self, token: object) -> None:
        """One atomic step, so whoever holds `token` can tell afterwards whether it took effect."""
        self._check_open()
        if self._claims.setdefault(0, token) is not token:
            raise InUse("the server is already being served. Call shutdown() first.")
        self._endpoint.engine.is_serving = 1  # no sooner, or a client could find a handler missing

    def _serve(self, token: object, deadline: float) -> None:
        endpoint, engine = self._endpoint, self._endpoint.engine

        def has_work() -> bool:
            return engine.queue_head != engine.queue_tail or self._stopping is token

        try:
            self._claim(token)
            self._serving_thread = threading.get_ident()
            while endpoint.wait(has_work, deadline, self._spin) and self._stopping is not token:
                self._run_handlers()
                if time.monotonic() >= deadline:
                    break
        finally:  # with no call, at which a signal handler could raise
            if 0 in self._claims and self._claims[0] is token:
                self._serving_thread = None
                del self._claims[0]

    def serve(self, seconds: float | None) -> None:
        """Serve for a while. With 0, only what has already come."""
        self._serve(object(), deadline_after(seconds))

    def serve_forever(self) -> None:
        """Serve until `shutdown` or `close`."""
        self.serve(None)

    def start(self) -> Self:
        """Serve in a thread of its own."""
        token = object()

        def run() -> None:
            with suppress(ChannelClosed):
                self._serve(token, math.inf)

        def claim_and_start() -> None:
            self._claim(token)
            threading.Thread(target=run, name="tiled-rpc-server", daemon=True).start()

        uninterrupted(claim_and_start)
        return self

    def shutdown(self) -> None:
        """Stop serving, once the handler that runs has returned. Sessions stay."""
        while (token := self._claims.get(0)) is not None:
            self._stopping = token
            if self._serving_thread == threading.get_ident():
                return
            self._endpoint.notify()
            time.sleep(STOP_POLL_SECONDS)

    def close(self) -> None:
        """Stop serving, and tell the clients. The channel stays open."""
        if not self._endpoint.port.is_closed:  # in the child of a fork, no thread would stop
            self.shutdown()
        self._retire()
