"""What `numba_methods` cannot say in Python."""

# mypy: allow-untyped-decorators

from typing import Any, Final

from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from numba.np.arrayobj import make_array, populate_array

from tiled.client.numba_types import BATCH
from tiled.compiled.models import BATCH_FIELDS
from tiled.jit.lowering import POINTER, WORD

BYTES: Final = types.Array(types.uint8, 1, "C", readonly=True)


@intrinsic
def make_batch(_: Any, words: Any) -> Any:
    """From a tuple in the order of BATCH_FIELDS."""

    def emit(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return cgutils.make_anonymous_struct(builder, cgutils.unpack_tuple(builder, args[0]))

    return BATCH(types.UniTuple(types.int64, len(BATCH_FIELDS))), emit


@intrinsic
def bytes_at(_: Any, address: Any, length: Any) -> Any:
    """A read-only array that owns nothing. `Region.keep_range` makes that safe."""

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
