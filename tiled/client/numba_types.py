"""How numba holds a channel and a batch.

The index that numba keeps for a user's `cache=True` function names these two classes by this
module's path. It cannot be read if they move.
"""

# mypy: allow-untyped-decorators

import hashlib
from pathlib import Path
from typing import Any, Final

from numba import types
from numba.core import cgutils
from numba.extending import (
    NativeValue,
    make_attribute_wrapper,
    models,
    register_model,
    unbox,
)

from tiled.client import numba_context
from tiled.jit.lowering import POINTER

BATCH_FIELDS: Final = ("context", "session", "packets", "count", "origin", "generation")

_INLINED_FROM: Final = ("abi", "client", "jit", "ring", "wire")


def _revision() -> str:
    """In the types' names, so that numba's cache misses once the code that it inlined changes."""
    folders = (Path(__file__).parents[1] / each for each in _INLINED_FROM)
    sources = b"".join(path.read_bytes() for each in folders for path in sorted(each.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


_REVISION: Final = _revision()


class ChannelType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(f"tiled.Channel({_REVISION})")


class BatchType(types.Type):  # type: ignore[misc]
    """Plain words, so that reading a packet counts no references."""

    def __init__(self) -> None:
        super().__init__(f"tiled.compiled.Batch({_REVISION})")


CHANNEL, BATCH = ChannelType(), BatchType()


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
    enter = c.pyapi.unserialize(c.pyapi.serialize_object(numba_context.enter))
    pair = c.pyapi.call_function_objargs(enter, [channel])
    c.pyapi.decref(enter)
    failed = cgutils.is_null(c.builder, pair)
    with c.builder.if_then(c.builder.not_(failed)):
        native.context = c.pyapi.long_as_longlong(c.pyapi.tuple_getitem(pair, 0))
        kept = c.pyapi.tuple_getitem(pair, 1)
        native.meminfo = c.pyapi.nrt_meminfo_new_from_pyobject(POINTER(None), kept)
        c.pyapi.decref(pair)
    return NativeValue(native._getvalue(), is_error=failed)
