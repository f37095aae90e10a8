"""The `packet` that a handler gets. Each access is checked against its length."""

from collections.abc import Callable
from typing import Any, Final, cast

import numba
from llvmlite import ir
from numba import types
from numba.core.errors import TypingError
from numba.core.imputils import lower_cast, lower_setattr
from numba.cpython.tupleobj import tuple_to_tuple
from numba.extending import intrinsic, models, overload_attribute, overload_method, register_model
from numba.np.arrayobj import make_array, populate_array

from tiled.errors import BadAddress
from tiled.handlers.declaration import ENDPOINT, Endpoint, endpoint
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import Function
from tiled.jit.layout import I64, Layout
from tiled.jit.lowering import POINTER, WORD, View
from tiled.wire.addresses import ends_of, is_link_local

_INLINED: Final = {"jit_options": {"forceinline": True}}
ENDPOINT_TYPE: Final = types.NamedUniTuple(types.int64, len(Endpoint._fields), Endpoint)


def inline(function: Function) -> Function:
    """Unlike the tile's own code, such a function may raise."""
    options = {"no_cpython_wrapper": True, "no_cfunc_wrapper": True, "forceinline": True}
    return cast(Function, numba.njit(_nrt=False, **options)(function))


class Fields(Layout):
    """It lives on the stack, and so in registers. What a handler does not use costs nothing."""

    data: I64  # the payload: in its frame, or in `scratch` once it has grown
    length: I64
    original: I64  # the payload in its frame
    ip: I64
    six: I64
    interface: I64
    timestamp: I64
    scratch: I64
    longest: I64
    has_grown: I64
    may_differ: I64  # it was written, or may have been
    shard: I64
    has_destination: I64
    high: I64  # of that destination
    low: I64
    port: I64
    scope: I64


class PacketType(types.Type):  # type: ignore[misc]
    """A pointer to `Fields`, none of which a handler can name."""

    mutable = True

    def __init__(self) -> None:
        super().__init__("packet")


PACKET: Final = PacketType()
register_model(PacketType)(models.OpaqueModel)


@intrinsic  # type: ignore[untyped-decorator]
def _fields(_: Any, packet: Any) -> Any:
    return View(Fields)(packet), lambda _, __, ___, arguments: arguments[0]


@intrinsic  # type: ignore[untyped-decorator]
def _bytes_at(_: Any, address: Any, length: Any) -> Any:
    kind = types.Array(types.uint8, 1, "C")

    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        made, start = make_array(kind)(context, builder), builder.inttoptr(arguments[0], POINTER)
        populate_array(made, start, [arguments[1]], [WORD(1)], WORD(1), meminfo=None)
        return made._getvalue()

    return kind(types.int64, types.int64), emit


@inline
def _place(fields: Fields, offset: int, size: int) -> int:
    if raw.unlikely(offset < 0 or offset > fields.length - size):
        raise IndexError("beyond the packet")
    return fields.data + offset


def _number_type(kind: Any) -> Any:
    number = getattr(kind, "dtype", None)
    if not isinstance(number, types.Integer | types.Float) or isinstance(kind, types.Array):
        raise TypingError("give a NumPy type first, such as np.uint16, and then the offset")
    return number


def _reader(number: Any, swaps: bool) -> Any:
    def emit(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        bits = ir.IntType(number.bitwidth)
        value = builder.load(builder.inttoptr(arguments[0], bits.as_pointer()), align=1)
        value = builder.bswap(value) if swaps and number.bitwidth > 8 else value
        return builder.bitcast(value, context.get_value_type(number))

    return intrinsic(lambda _, address: (number(types.int64), emit))


def _writer(number: Any, swaps: bool) -> Any:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        value = context.cast(builder, arguments[1], signature.args[1], number)
        value = builder.bitcast(value, ir.IntType(number.bitwidth))
        value = builder.bswap(value) if swaps and number.bitwidth > 8 else value
        builder.store(value, builder.inttoptr(arguments[0], value.type.as_pointer()), align=1)
        return context.get_dummy_value()

    return intrinsic(lambda _, address, value: (types.none(types.int64, value), emit))


def _define_access(suffix: str, swaps: bool) -> None:
    def read(packet: Any, kind: Any, offset: Any) -> Any:
        number = _number_type(kind)
        load, size = _reader(number, swaps), number.bitwidth // 8
        if not isinstance(offset, types.Integer):
            raise TypingError(f"an offset must be an integer, not {offset}")

        def run(packet: Any, kind: Any, offset: Any) -> Any:
            return load(_place(_fields(packet), types.int64(offset), size))

        return run

    def write(packet: Any, kind: Any, offset: Any, value: Any) -> Any:
        number = _number_type(kind)
        store, size = _writer(number, swaps), number.bitwidth // 8
        if not isinstance(offset, types.Integer):
            raise TypingError(f"an offset must be an integer, not {offset}")
        if not isinstance(value, types.Integer | types.Float | types.Boolean):
            raise TypingError(f"the value must be a number, not {value}")

        def run(packet: Any, kind: Any, offset: Any, value: Any) -> Any:
            store(_place(_fields(packet), types.int64(offset), size), value)
            _fields(packet).may_differ = 1

        return run

    overload_method(PacketType, f"read{suffix}", **_INLINED)(read)
    overload_method(PacketType, f"write{suffix}", **_INLINED)(write)


_define_access("", swaps=False)
_define_access("_be", swaps=True)


@inline
def _resize(fields: Fields, length: int) -> None:
    """What follows a payload may be another channel's, so it grows elsewhere, and by zeros."""
    if raw.unlikely(not raw.below(length, fields.longest + 1)):
        raise ValueError("no datagram of this channel has that length")
    if length > fields.length:
        if not fields.has_grown:
            raw.copy(fields.scratch, fields.data, fields.length)
            fields.data, fields.has_grown = fields.scratch, 1
        raw.fill(fields.data + fields.length, 0, length - fields.length)
    fields.length = length


@overload_method(PacketType, "resize", **_INLINED)
def _resize_method(packet, length):  # type: ignore[no-untyped-def]
    if not isinstance(length, types.Integer):
        raise TypingError(f"a length must be an integer, not {length}")
    return lambda packet, length: _resize(_fields(packet), types.int64(length))


def _attribute(get: Callable[[Fields], Any]) -> None:
    compiled = inline(get)
    overload_attribute(PacketType, get.__name__, **_INLINED)(
        lambda packet: lambda packet: compiled(_fields(packet))
    )


@_attribute
def length(fields: Fields) -> int:
    return fields.length


@_attribute
def timestamp(fields: Fields) -> int:
    return fields.timestamp


@_attribute
def shard(fields: Fields) -> int:
    return fields.shard


@_attribute
def payload(fields: Fields) -> Any:
    fields.may_differ = 1
    return _bytes_at(fields.data, fields.length)


@_attribute
def source(fields: Fields) -> Endpoint:
    high, low, _, _, ports = ends_of(fields.original, fields.ip, fields.six != 0, 0)
    return Endpoint(high, low, ports & 0xFFFF, fields.interface * is_link_local(high))


@_attribute
def destination(fields: Fields) -> Endpoint:
    if fields.has_destination:
        return Endpoint(fields.high, fields.low, fields.port, fields.scope)
    _, _, high, low, ports = ends_of(fields.original, fields.ip, fields.six != 0, 0)
    return Endpoint(high, low, ports >> 16, fields.interface * is_link_local(high))


def _set_shard(fields: Fields, value: int) -> None:
    fields.shard = value


def _set_destination(fields: Fields, to: Endpoint) -> None:
    if not (raw.below(to.port - 1, 0xFFFF) and raw.below(to.scope, 1 << 23) and to.high | to.low):
        raise ValueError("no address")
    fields.has_destination = 1
    fields.high, fields.low, fields.port, fields.scope = to


def _define_setter(name: str, setter: Callable[[Fields, Any], None]) -> None:
    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        wanted = types.none(View(Fields), signature.args[1])
        compiled = inline(setter)
        compiled.compile(wanted.args)  # type: ignore[attr-defined]
        result = compiled.overloads[wanted.args]  # type: ignore[attr-defined]
        context.add_linking_libs([result.library])
        context.call_internal(builder, result.fndesc, result.signature, arguments)

    lower_setattr(PacketType, name)(emit)


_define_setter("shard", _set_shard)
_define_setter("destination", _set_destination)


@lower_cast(types.Tuple, types.NamedUniTuple)  # type: ignore[untyped-decorator]
def _from_host_and_port(context: Any, builder: Any, given: Any, wanted: Any, value: Any) -> Any:
    """`("192.0.2.1", 9000)`, whose host must be a constant."""
    if wanted != ENDPOINT_TYPE or len(given) != 2:
        return tuple_to_tuple(context, builder, given, wanted, value)
    if not isinstance(given[0], types.StringLiteral) or not isinstance(given[1], types.Integer):
        raise TypingError("a destination's host must be a constant. Use tiled.endpoint for others")
    try:
        high, low, _, scope = endpoint((given[0].literal_value, 1))
    except BadAddress:
        raise TypingError(f"{given[0].literal_value!r} is not a numeric address") from None
    port = context.cast(builder, builder.extract_value(value, 1), given[1], types.int64)
    return context.make_tuple(builder, wanted, [WORD(high), WORD(low), port, WORD(scope)])


@lower_cast(types.Record, types.NamedUniTuple)  # type: ignore[untyped-decorator]
def _from_record(context: Any, builder: Any, given: Any, wanted: Any, value: Any) -> Any:
    """A field of a table, of the type `tiled.ENDPOINT`."""
    if wanted != ENDPOINT_TYPE or given.dtype != ENDPOINT:
        raise TypingError("a record that is a destination must have the type tiled.ENDPOINT")
    words = builder.bitcast(value, WORD.as_pointer())
    loaded = [builder.load(builder.gep(words, [WORD(at)]), align=1) for at in range(len(wanted))]
    return context.make_tuple(builder, wanted, loaded)
