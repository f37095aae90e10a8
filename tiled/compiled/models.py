"""How numba holds a channel and a batch, and how it takes a channel as an argument."""

# mypy: allow-untyped-decorators

from typing import Any, Final

from numba import types
from numba.core import cgutils
from numba.extending import NativeValue, make_attribute_wrapper, models, register_model, unbox

from tiled.client.numba_types import BatchType, ChannelType
from tiled.compiled.callbacks import enter
from tiled.jit.lowering import POINTER

BATCH_FIELDS: Final = ("context", "session", "packets", "count", "origin", "generation")


@register_model(ChannelType)
class _ChannelModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        members = [("meminfo", types.MemInfoPointer(types.voidptr)), ("context", types.int64)]
        super().__init__(manager, kind, members)


@register_model(BatchType)
class _BatchModel(models.StructModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: Any) -> None:
        super().__init__(manager, kind, [(name, types.int64) for name in BATCH_FIELDS])


make_attribute_wrapper(ChannelType, "context", "_context")
for _name in BATCH_FIELDS:
    make_attribute_wrapper(BatchType, _name, f"_{_name}")


@unbox(ChannelType)
def _unbox_channel(kind: Any, channel: Any, c: Any) -> Any:
    native = cgutils.create_struct_proxy(kind)(c.context, c.builder)
    function = c.pyapi.unserialize(c.pyapi.serialize_object(enter))
    pair = c.pyapi.call_function_objargs(function, [channel])
    c.pyapi.decref(function)
    failed = cgutils.is_null(c.builder, pair)
    with c.builder.if_then(c.builder.not_(failed)):
        native.context = c.pyapi.long_as_longlong(c.pyapi.tuple_getitem(pair, 0))
        kept = c.pyapi.tuple_getitem(pair, 1)
        native.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(POINTER(None), kept)
        c.pyapi.decref(pair)
    return NativeValue(native._getvalue(), is_error=failed)
