"""How numba holds a channel and a batch, and what `tiled.compiled` cannot say in Python."""

# mypy: allow-untyped-decorators

from typing import Any, Final

from numba import types
from numba.core import cgutils
from numba.extending import (
    NativeValue,
    intrinsic,
    make_attribute_wrapper,
    models,
    register_model,
    unbox,
)
from numba.np.arrayobj import make_array, populate_array

from tiled.client import visits
from tiled.jit.lowering import POINTER, WORD

BATCH_FIELDS: Final = ("visit", "session", "packets", "count", "origin", "generation")
BYTES: Final = types.Array(types.uint8, 1, "C", readonly=True)


class ChannelType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__("tiled.Channel")


class BatchType(types.Type):  # type: ignore[misc]
    """Plain words, so that reading a packet counts no references."""

    def __init__(self) -> None:
        super().__init__("tiled.compiled.Batch")


CHANNEL, BATCH = ChannelType(), BatchType()


@register_model(ChannelType)
class _ChannelModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        members = [("meminfo", types.MemInfoPointer(types.voidptr)), ("visit", types.int64)]
        super().__init__(manager, kind, members)


@register_model(BatchType)
class _BatchModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, [(name, types.int64) for name in BATCH_FIELDS])


make_attribute_wrapper(ChannelType, "visit", "_visit")
for _name in BATCH_FIELDS:
    make_attribute_wrapper(BatchType, _name, f"_{_name}")


@unbox(ChannelType)
def _unbox_channel(kind: Any, channel: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    enter = c.pyapi.unserialize(c.pyapi.serialize_object(visits.enter))
    pair = c.pyapi.call_function_objargs(enter, [channel])
    c.pyapi.decref(enter)
    failed = cgutils.is_null(c.builder, pair)
    with c.builder.if_then(c.builder.not_(failed)):
        native.visit = c.pyapi.long_as_longlong(c.pyapi.tuple_getitem(pair, 0))
        kept = c.pyapi.tuple_getitem(pair, 1)
        native.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(POINTER(None), kept)
        c.pyapi.decref(pair)
    return NativeValue(native._getvalue(), is_error=failed)


@intrinsic
def make_batch(_: Any, words: Any) -> Any:
    """From a tuple in the order of BATCH_FIELDS."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, cgutils.unpack_tuple(builder, args[0]))

    return BATCH(types.UniTuple(types.int64, len(BATCH_FIELDS))), emit


@intrinsic
def bytes_at(_: Any, address: Any, length: Any) -> Any:
    """A read-only array that owns nothing. `View.keep_range` makes that safe."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = make_array(BYTES)(context, builder)
        data = builder.inttoptr(args[0], POINTER)
        populate_array(array, data, [args[1]], [WORD(1)], WORD(1), meminfo=None)
        return array._getvalue()

    return BYTES(types.int64, types.int64), emit


@intrinsic
def memory_of(_: Any, buffer: Any) -> Any:
    """The address and the size of a contiguous array, or of bytes."""
    pair = types.UniTuple(types.int64, 2)

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = make_array(buffer)(context, builder, args[0])
        size = builder.mul(array.nitems, array.itemsize)
        return context.make_tuple(builder, pair, [builder.ptrtoint(array.data, WORD), size])

    return pair(buffer), emit


@intrinsic
def keep_until_here(_: Any, value: Any) -> Any:
    """numba frees an array after its last use, and does not count its address as one."""
    return types.none(value), lambda context, *_: context.get_dummy_value()


def _number_at(*, swapped: bool) -> Any:
    def number_at(_: Any, address: Any, kind: Any) -> Any:
        number = kind.instance_type

        def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            bits = context.get_value_type(types.Integer.from_bitwidth(number.bitwidth))
            value = builder.load(builder.inttoptr(args[0], bits.as_pointer()), align=1)
            if swapped and number.bitwidth > 8:
                value = builder.bswap(value)
            return builder.bitcast(value, context.get_value_type(number))

        return number(types.int64, kind), emit

    return intrinsic(number_at)


little_endian_at, big_endian_at = _number_at(swapped=False), _number_at(swapped=True)
