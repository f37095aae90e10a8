"""Gives a user's `@njit` handler a C entry point. Only such a handler makes us import numba."""

import inspect
from typing import Any, Final

import numba
from numba import types
from numba.core.errors import NumbaError
from numba.extending import intrinsic

from tiled.jit.layout import offset_of
from tiled.rpc.layout import Invocation
from tiled.rpc.wire import MAX_MESSAGE

WORDS: Final = Invocation.SIZE // 8
REQUEST, REQUEST_LENGTH, RESPONSE, RESPONSE_LENGTH = (
    offset_of(Invocation, field) // 8
    for field in ("request", "request_length", "response", "response_length")
)
_INVOCATION: Final = types.CPointer(types.int64)


@intrinsic  # type: ignore[untyped-decorator]
def _pointer(_: Any, address: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.inttoptr(args[0], context.get_value_type(signature.return_type))

    return types.CPointer(types.uint8)(types.int64), emit


def _filling(handler: Any) -> Any:
    """The handler as one of `(request, response)` that returns a length."""
    if len(inspect.signature(handler.py_func).parameters) != 1:
        return handler

    def fill(request: Any, response: Any) -> int:
        result = handler(request).ravel().view(numba.uint8)
        if len(result) <= len(response):
            response[: len(result)] = result
        return len(result)

    return numba.njit(fill)


def _raising_in_python(function: Any, releases_lock: bool) -> Any:
    """Calls `function`. If that raises, sets Python's exception and gives -1, else 0."""
    built = function.overloads[(_INVOCATION,)]

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        python = context.get_python_api(builder)
        context.add_linking_libs([built.library])
        thread = python.save_thread() if releases_lock else None
        status, _ = context.call_internal_no_propagate(builder, built.fndesc, built.signature, args)
        if releases_lock:
            python.restore_thread(thread)
        with builder.if_then(status.is_error, likely=False):
            after = builder.append_basic_block("raised")
            context.call_conv.raise_error(builder, python, status)
            builder.branch(after)
            builder.position_at_end(after)
        return builder.sext(status.is_error, context.get_value_type(types.int64))

    return intrinsic(lambda _, invocation: (types.int64(_INVOCATION), emit))


def wrap(handler: Any) -> Any:
    """An object whose `address` suits `Handler.native`."""
    fill = _filling(handler)

    def run(invocation: Any) -> None:
        words = numba.carray(invocation, WORDS)
        request = numba.carray(_pointer(words[REQUEST]), words[REQUEST_LENGTH])
        length = fill(request, numba.carray(_pointer(words[RESPONSE]), MAX_MESSAGE))
        if not 0 <= length <= MAX_MESSAGE:
            raise ValueError("the handler's response is not from 0 to 16777215 bytes long")
        words[RESPONSE_LENGTH] = length | 0  # refuses a float, when it is compiled

    try:
        running = numba.njit(types.none(_INVOCATION))(run)
    except NumbaError as error:
        raise TypeError(
            f"cannot compile {handler.__name__} as a handler. It takes (request, response), both "
            "arrays of uint8, and returns the response's length; or it takes (request) and "
            "returns an array."
        ) from error
    guarded = _raising_in_python(running, bool(handler.targetoptions.get("nogil")))
    native = numba.cfunc(types.int64(types.int64, _INVOCATION))(lambda _, words: guarded(words))
    native.kept = running  # the exceptions that it raises live in its environment
    return native
