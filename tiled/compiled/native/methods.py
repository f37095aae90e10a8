"""The methods that a channel and a batch have in a user's `@njit` function."""

# mypy: allow-untyped-decorators

from collections.abc import Callable
from typing import Any, Final

import numpy as np
from numba import njit, types
from numba.core.errors import TypingError
from numba.extending import overload, overload_attribute, overload_method

from tiled.abi import session as state
from tiled.abi.layout import IPV6, SEND_HAS_TOS, SEND_TOS_SHIFT, TO_MANY, Send
from tiled.abi.session import FAILED, MAX_COMPILED_BATCH, Packet, Session, ThreadContext, TxRequest
from tiled.client.batch import PUBLIC_FLAGS
from tiled.client.numba_types import BatchType, ChannelType
from tiled.client.waiting import wait
from tiled.compiled.callbacks import SetAside
from tiled.compiled.native import intrinsics as kinds
from tiled.compiled.native.intrinsics import bytes_at, memory_of
from tiled.compiled.peers import Peer
from tiled.errors import ShortPacket
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import Function
from tiled.jit.layout import address_of
from tiled.ring import reading, writing
from tiled.wire.addresses import tos_of

_FOR_EVER_NS: Final = 1 << 62
_NO_WRAPPERS: Final = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_INLINED: Final = {"forceinline": True, **_NO_WRAPPERS}
_inline: Callable[[Function], Function] = njit(forceinline=True, **_NO_WRAPPERS)
_MOST_CHANNELS: Final = 62
_contexts = raw.stack(8 * _MOST_CHANNELS)
_request, _header = raw.stack(TxRequest.SIZE), raw.stack(Send.SIZE)


@_inline
def _checked(result: int) -> int:
    if result == FAILED:
        raise SetAside
    return result


@_inline
def _ask(context: int, request: int) -> int:
    return _checked(raw.call_pointer(ThreadContext.at(context).ask_python, context, request))


@_inline
def _nanoseconds(seconds: float | None) -> int:
    if seconds is None:
        return _FOR_EVER_NS
    if not seconds >= 0:
        raise ValueError("timeout and spin must be at least 0")
    return int(min(seconds * 1e9, _FOR_EVER_NS))


@_inline
def _bounded(count: Any) -> int:
    """Of any kind of number. A large unsigned one would turn negative as a word."""
    return MAX_COMPILED_BATCH if count > MAX_COMPILED_BATCH else int(np.int64(count))


@overload_method(ChannelType, "recv_batch", jit_options=_INLINED, strict=False)
def _recv_batch(
    channel: Any, limit: Any = 1024, timeout: Any = None, spin: Any = 0.0, minimum: Any = 1
) -> Any:
    def recv_batch(
        channel: Any, limit: int = 1024, timeout: Any = None, spin: Any = 0.0, minimum: int = 1
    ) -> Any:
        if not (limit >= 1 and minimum >= 1):
            raise ValueError("limit and minimum must be at least 1")
        most, least = _bounded(limit), _bounded(minimum)
        at, context = channel._context, ThreadContext.at(channel._context)
        times = _nanoseconds(timeout), _nanoseconds(spin)
        count = _checked(raw.call_pointer(context.receive, at, most, times[0], times[1], least))
        words = at, context.session, context.packets, count, context.origin, context.generation
        return kinds.make_batch(words)

    return recv_batch


@overload(wait, strict=False)
def _wait(channels: Any, timeout: Any = None, spin: Any = 0.0) -> Any:
    def wait_for_any(channels: Any, timeout: Any = None, spin: Any = 0.0) -> Any:
        if not 0 < len(channels) <= _MOST_CHANNELS:
            raise ValueError("give from 1 to 62 channels to wait for")
        contexts = _contexts()
        for index in range(len(channels)):
            raw.store64(contexts + 8 * index, channels[index]._context)
        call, times = ThreadContext.at(channels[0]._context).wait_for_any, _nanoseconds(timeout)
        ready = _checked(raw.call_pointer(call, contexts, len(channels), times, _nanoseconds(spin)))
        return [channels[index] for index in range(len(channels)) if ready >> index & 1]

    return wait_for_any


@overload_attribute(ChannelType, "lost", strict=False)
def _lost(channel: Any) -> Any:
    return lambda channel: _ask(channel._context, state.COUNT_LOST)


@overload_attribute(ChannelType, "upstream_lost", strict=False)
def _upstream_lost(channel: Any) -> Any:
    return lambda channel: _ask(channel._context, state.COUNT_UPSTREAM_LOST)


@overload_attribute(ChannelType, "outages", strict=False)
def _outages(channel: Any) -> Any:
    return lambda channel: _ask(channel._context, state.COUNT_OUTAGES)


@overload_attribute(ChannelType, "max_datagram", strict=False)
def _max_datagram(channel: Any) -> Any:
    return lambda channel: Session.at(ThreadContext.at(channel._context).session).max_datagram


@overload(len, jit_options=_INLINED, strict=False)
def _len(batch: Any) -> Any:
    return (lambda batch: batch._count) if isinstance(batch, BatchType) else None


@_inline
def _check_fresh(batch: Any) -> None:
    if raw.unlikely(Session.at(batch._session).generation != batch._generation):
        _ask(batch._context, state.STALE)
        raise SetAside  # never reached; a loop that cannot go on here compiles better


@_inline
def _packet(batch: Any, index: int) -> Packet:
    _check_fresh(batch)
    if raw.unlikely(not raw.below(index, batch._count)):
        raise IndexError("the batch has no packet with that index")
    return Packet.at(batch._packets, index)


def _of_a_packet(function: Any) -> Any:
    """Make a method of a batch from a function of it and an index."""
    method = overload_method(BatchType, function.__name__[1:], jit_options=_INLINED, strict=False)
    return method(lambda batch, index: function)


@_of_a_packet
def _length(batch: Any, index: int) -> int:
    return _packet(batch, index).length


@_of_a_packet
def _timestamp(batch: Any, index: int) -> int:
    return _packet(batch, index).timestamp


@_of_a_packet
def _flags(batch: Any, index: int) -> int:
    return _packet(batch, index).flags & PUBLIC_FLAGS


@_of_a_packet
def _tos(batch: Any, index: int) -> int:
    packet = _packet(batch, index)
    return tos_of(batch._origin + packet.offset - packet.ip_back, packet.flags & IPV6 != 0)


@_of_a_packet
def _payload(batch: Any, index: int) -> Any:
    """Python's `view`. numba keeps that name for arrays."""
    packet = _packet(batch, index)
    return bytes_at(batch._origin + packet.offset, packet.length)


@_of_a_packet
def _frame(batch: Any, index: int) -> Any:
    packet = _packet(batch, index)
    start = batch._origin + packet.offset - packet.frame_back
    return bytes_at(start, packet.frame_back + packet.length)


@_of_a_packet
def _source(batch: Any, index: int) -> Peer:
    packet = _packet(batch, index)
    high, low, local_high, local_low, ports = reading.reply_words(batch._origin, packet)
    if packet.flags & TO_MANY:  # a group cannot be the source of an answer
        local_high = local_low = 0
    return Peer(high, low, local_high, local_low, ports & 0xFFFF, ports >> 16 & 0xFFFF, ports >> 32)


def _reader(name: str, number_at: Any) -> None:
    @overload_method(BatchType, name, jit_options=_INLINED, strict=False)
    def typed(batch: Any, index: Any, kind: Any, offset: Any = 0) -> Any:
        number = getattr(kind, "instance_type", None)
        if not isinstance(number, types.Integer | types.Float):
            raise TypingError(f"{name} takes a type of number, such as np.uint32 or np.float64")
        size = number.bitwidth // 8

        def read(batch: Any, index: int, kind: Any, offset: int = 0) -> Any:
            packet, start = _packet(batch, index), int(np.int64(offset))
            if raw.unlikely(start < 0 or start > packet.length - size):
                raise ShortPacket("the packet ends before that number does. Look at its length.")
            return number_at(batch._origin + packet.offset + start, kind)

        return read


_reader("read", kinds.little_endian_at)
_reader("read_be", kinds.big_endian_at)


def _require(is_so: bool, message: str) -> None:
    if not is_so:
        raise TypingError(message)


def _is_contiguous(buffer: Any) -> bool:
    return isinstance(buffer, types.Buffer) and buffer.layout == "C"


def _check_rows(rows: Any, lengths: Any) -> None:
    _require(
        _is_contiguous(rows) and (rows.ndim > 1 or isinstance(rows.dtype, types.Record)),
        "payloads must be a contiguous 2-D array, or an array of records",
    )
    _require(
        _is_absent(lengths)
        or (_is_contiguous(lengths) and (lengths.ndim, lengths.dtype) == (1, types.int64)),
        "lengths must be a contiguous array of int64",
    )


def _check_peer(to: Any) -> None:
    is_peer = getattr(to, "instance_class", None) is Peer
    _require(is_peer, "give an address from batch.source(i) or tiled.compiled.peer(...)")


def _is_absent(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


@overload_method(BatchType, "scatter", strict=False)
def _scatter(batch: Any, out: Any, rows: Any, offset: Any = 0) -> Any:
    _check_rows(out, None)
    _require(out.mutable, "out must be writable")

    def scatter(batch: Any, out: Any, rows: Any, offset: int = 0) -> None:
        if len(rows) != len(batch) or not 0 <= offset <= 0xFFFF:
            raise ValueError("give a row for each packet, and an offset from 0 to 65535")
        skipped = int(np.int64(offset))
        start, size = memory_of(out)
        width = size // max(len(out), 1)
        for index in range(len(batch)):
            packet, row = _packet(batch, index), np.int64(rows[index])
            if row >= len(out) or rows[index] != row:
                raise IndexError("out has no such row")
            if row >= 0:
                if packet.length < skipped + width:
                    raise ShortPacket("the packet ends before its row does. Look at its length.")
                raw.copy(start + row * width, batch._origin + packet.offset + skipped, width)
        kinds.keep_until_here(out)

    return scatter


@_inline
def _put_heads(request: TxRequest, heads: Any) -> None:
    if heads is not None:
        if len(heads) != request.count:
            raise ValueError("headers must have a row for each payload")
        request.heads, size = memory_of(heads)
        request.head_width = request.head_step = size // max(request.count, 1)


@_inline
def _put_rows(request: TxRequest, rows: Any, lengths: Any) -> None:
    request.count = len(rows)
    request.rows, size = memory_of(rows)
    request.width = size // max(request.count, 1)
    if lengths is not None:
        if len(lengths) != request.count:
            raise ValueError("lengths must have one number for each row")
        request.lengths = memory_of(lengths)[0]


@_inline
def _marks(tos: int | None, scope: int) -> int:
    if tos is None:
        return 0
    if not 0 <= tos <= 0xFF or scope >> SEND_TOS_SHIFT:
        raise ValueError("tos must be from 0 to 255, and an interface's index below 8388608")
    return SEND_HAS_TOS | int(np.int64(tos)) << SEND_TOS_SHIFT


@_inline
def _put_peer(request: TxRequest, at: int, to: Peer, marks: int) -> None:
    request.headers, header = at, Send.at(at)
    header.destination_high, header.destination_low = to.high, to.low
    header.source_high, header.source_low = to.local_high, to.local_low
    header.destination_port, header.source_port = to.port, to.local_port
    header.interface = to.scope | marks


@_inline
def _send(channel: Any, request: TxRequest, timeout: float | None, kept: Any) -> int:
    send, timeout_ns = ThreadContext.at(channel._context).send, _nanoseconds(timeout)
    sent = raw.call_pointer(send, channel._context, address_of(request), timeout_ns)
    kinds.keep_until_here(kept)
    return _checked(sent)


@overload_method(ChannelType, "sendto", strict=False)
def _sendto(channel: Any, data: Any, address: Any, timeout: Any = None, tos: Any = None) -> Any:
    _check_peer(address)
    if isinstance(data, types.Array) and data.layout != "C":
        return lambda channel, data, address, timeout=None, tos=None: channel.sendto(
            np.ascontiguousarray(data), address, timeout, tos
        )
    _require(_is_contiguous(data), "data must be an array, or bytes")

    def sendto(
        channel: Any, data: Any, address: Peer, timeout: Any = None, tos: Any = None
    ) -> bool:
        request = writing.new_request(_request())
        request.count = 1
        request.rows, request.width = memory_of(data)
        _put_peer(request, _header(), address, _marks(tos, address.scope))
        return _send(channel, request, timeout, data) == 1

    return sendto


@overload_method(ChannelType, "send_batch", strict=False)
def _send_batch(
    channel: Any,
    payloads: Any,
    address: Any,
    timeout: Any = None,
    lengths: Any = None,
    tos: Any = None,
    headers: Any = None,
) -> Any:
    _check_rows(payloads, lengths)
    _check_peer(address)
    if not _is_absent(headers):
        _check_rows(headers, None)

    def send(
        channel: Any,
        payloads: Any,
        address: Peer,
        timeout: Any = None,
        lengths: Any = None,
        tos: Any = None,
        headers: Any = None,
    ) -> int:
        request = writing.new_request(_request())
        _put_rows(request, payloads, lengths)
        _put_heads(request, headers)
        _put_peer(request, _header(), address, _marks(tos, address.scope))
        return _send(channel, request, timeout, (payloads, lengths, headers))

    return send


@overload_method(ChannelType, "reply", strict=False)
def _reply(
    channel: Any,
    batch: Any,
    payloads: Any = None,
    timeout: Any = None,
    lengths: Any = None,
    tos: Any = None,
) -> Any:
    _require(isinstance(batch, BatchType), "reply takes a batch from recv_batch")
    if not (_is_absent(payloads) and _is_absent(lengths)):
        _check_rows(payloads, lengths)

    def reply(
        channel: Any,
        batch: Any,
        payloads: Any = None,
        timeout: Any = None,
        lengths: Any = None,
        tos: Any = None,
    ) -> int:
        if batch._session != ThreadContext.at(channel._context).session:
            raise TypeError("reply takes a batch from this channel. For others, use sendto.")
        if batch._count:
            _check_fresh(batch)
        request = writing.new_request(_request())
        request.packets, request.origin, request.count = batch._packets, batch._origin, batch._count
        request.marks = _marks(tos, 0)
        request.kind = state.PACKETS if payloads is None else state.ROWS
        if payloads is not None:
            if len(payloads) != batch._count:
                raise ValueError("there must be one row for each packet of the batch")
            _put_rows(request, payloads, lengths)
        return _send(channel, request, timeout, (payloads, lengths))

    return reply
