"""Teaches numba the layouts: a record is a pointer, and a field is a load or a store."""

import ctypes
import operator
import sys
from typing import Any

from llvmlite import ir
from numba import types
from numba.core.imputils import lower_constant
from numba.core.typing.templates import (
    AbstractTemplate,
    AttributeTemplate,
    infer_getattr,
    infer_global,
    signature,
)
from numba.extending import (
    NativeValue,
    lower_builtin,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    typeof_impl,
    unbox,
)

from tiled.jit.layout import Atomic, Atomic32, Layout, LayoutMeta, address_of

BYTE, WORD = ir.IntType(8), ir.IntType(64)
POINTER = BYTE.as_pointer()


class View(types.Type):  # type: ignore[misc]
    """A pointer to a layout, an array or an atomic."""

    mutable = True

    def __init__(self, ctype: Any) -> None:
        self.ctype = ctype
        super().__init__(f"{ctype.__module__}.{ctype.__qualname__}")

    @property
    def key(self) -> Any:
        return self.ctype


class LayoutClass(types.Type):  # type: ignore[misc]
    """The class itself, as in `Slot.at(...)`."""

    def __init__(self, layout: type[Layout]) -> None:
        self.layout = layout
        super().__init__(f"class {layout.__module__}.{layout.__qualname__}")

    @property
    def key(self) -> Any:
        return self.layout


register_model(View)(models.OpaqueModel)
register_model(LayoutClass)(models.OpaqueModel)
typeof_impl.register(Layout)(lambda record, _: View(type(record)))
typeof_impl.register(LayoutMeta)(lambda layout, _: LayoutClass(layout))
lower_constant(LayoutClass)(lambda context, *_: context.get_dummy_value())


@unbox(View)  # type: ignore[untyped-decorator]
def _unbox(_: View, record: Any, c: Any) -> Any:
    locate = c.pyapi.unserialize(c.pyapi.serialize_object(address_of))
    number = c.pyapi.call_function_objargs(locate, [record])
    pointer = c.pyapi.long_as_voidptr(number)
    c.pyapi.decref(number)
    c.pyapi.decref(locate)
    return NativeValue(pointer, is_error=c.pyapi.c_api_error())


def _is_integer(ctype: Any) -> bool:
    return not issubclass(ctype, ctypes.Structure | ctypes.Array)


def _numba_type(ctype: Any) -> Any:
    return types.int64 if _is_integer(ctype) else View(ctype)


def _is_swapped(ctype: Any) -> bool:
    native = ctype.__ctype_le__ if sys.byteorder == "little" else ctype.__ctype_be__
    return ctypes.sizeof(ctype) > 1 and ctype is not native


def read(builder: Any, pointer: Any, ctype: Any, ordering: str | None = None) -> Any:
    """Load an integer of type `ctype` and widen it. Anything larger stays a pointer."""
    if not _is_integer(ctype):
        return pointer
    size = ctypes.sizeof(ctype)
    typed = builder.bitcast(pointer, ir.IntType(8 * size).as_pointer())
    value = builder.load_atomic(typed, ordering, size) if ordering else builder.load(typed, align=1)
    if _is_swapped(ctype):
        value = builder.bswap(value)
    signed = ctype(-1).value < 0
    return builder.sext(value, WORD) if signed else builder.zext(value, WORD)


def write(builder: Any, pointer: Any, ctype: Any, value: Any, ordering: str | None = None) -> None:
    """Narrow an int64 to `ctype` and store it."""
    size = ctypes.sizeof(ctype)
    value = builder.trunc(value, ir.IntType(8 * size))
    if _is_swapped(ctype):
        value = builder.bswap(value)
    typed = builder.bitcast(pointer, value.type.as_pointer())
    if ordering:
        builder.store_atomic(value, typed, ordering, size)
    else:
        builder.store(value, typed, align=1)


def _method(owner: Any, key: str, result: Any) -> Any:
    class Method(AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: Any, _: Any) -> Any:
            return signature(result, *[types.int64] * len(args), recvr=self.this)

    Method.key = key
    return types.BoundFunction(Method, owner)


@infer_getattr
class _ViewAttributes(AttributeTemplate):  # type: ignore[misc]
    key = View

    def generic_resolve(self, view: View, name: str) -> Any:
        if view.ctype in (Atomic, Atomic32) and name in ("load", "acquire", "store", "release"):
            result = types.int64 if name in ("load", "acquire") else types.none
            return _method(view, f"atomic.{name}", result)
        field = getattr(view.ctype, "FIELDS", {}).get(name)
        return _numba_type(field[1]) if field else None


@infer_getattr
class _ClassAttributes(AttributeTemplate):  # type: ignore[misc]
    key = LayoutClass

    def generic_resolve(self, owner: LayoutClass, name: str) -> Any:
        if name == "at":
            return _method(owner, "layout.at", View(owner.layout))
        return types.int64 if name == "SIZE" else None


lower_getattr_generic(LayoutClass)(lambda _, __, owner, *___: WORD(owner.layout.SIZE))


@lower_builtin("layout.at", LayoutClass, types.VarArg(types.Integer))  # type: ignore[untyped-decorator]
def _at(_: Any, builder: Any, sig: Any, args: Any) -> Any:
    pointer = builder.inttoptr(args[1], POINTER)
    if len(args) == 2:
        return pointer
    return builder.gep(pointer, [builder.mul(args[2], WORD(sig.args[0].layout.SIZE))])


@lower_getattr_generic(View)  # type: ignore[untyped-decorator]
def _get_field(_: Any, builder: Any, view: View, pointer: Any, name: str) -> Any:
    offset, ctype = view.ctype.FIELDS[name]
    return read(builder, builder.gep(pointer, [WORD(offset)]), ctype)


@lower_setattr_generic(View)  # type: ignore[untyped-decorator]
def _set_field(_: Any, builder: Any, sig: Any, args: Any, name: str) -> None:
    offset, ctype = sig.args[0].ctype.FIELDS[name]
    write(builder, builder.gep(args[0], [WORD(offset)]), ctype, args[1])


def _atomic(ordering: str) -> Any:
    def access(context: Any, builder: Any, sig: Any, args: Any) -> Any:
        ctype = sig.args[0].ctype._fields_[0][1]
        if len(args) == 1:
            return read(builder, args[0], ctype, ordering)
        write(builder, args[0], ctype, args[1], ordering)
        return context.get_dummy_value()

    return access


lower_builtin("atomic.load", View)(_atomic("monotonic"))
lower_builtin("atomic.acquire", View)(_atomic("acquire"))
lower_builtin("atomic.store", View, types.Integer)(_atomic("monotonic"))
lower_builtin("atomic.release", View, types.Integer)(_atomic("release"))


def _is_array(kind: Any) -> bool:
    return isinstance(kind, View) and issubclass(kind.ctype, ctypes.Array)


@infer_global(operator.getitem)
class _GetItem(AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: Any, _: Any) -> Any:
        if _is_array(args[0]):
            return signature(_numba_type(args[0].ctype._type_), args[0], types.int64)
        return None


@infer_global(operator.setitem)
class _SetItem(AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: Any, _: Any) -> Any:
        if _is_array(args[0]) and _is_integer(args[0].ctype._type_):
            return signature(types.none, args[0], types.int64, types.int64)
        return None


def _item(context: Any, builder: Any, sig: Any, args: Any) -> Any:
    ctype = sig.args[0].ctype._type_
    pointer = builder.gep(args[0], [builder.mul(args[1], WORD(ctypes.sizeof(ctype)))])
    if len(args) == 2:
        return read(builder, pointer, ctype)
    write(builder, pointer, ctype, args[2])
    return context.get_dummy_value()


lower_builtin(operator.getitem, View, types.Integer)(_item)
lower_builtin(operator.setitem, View, types.Integer, types.Integer)(_item)


@infer_global(address_of)
class _AddressOf(AbstractTemplate):  # type: ignore[misc]
    def generic(self, args: Any, _: Any) -> Any:
        return signature(types.int64, *args) if isinstance(args[0], View) else None


lower_builtin(address_of, View)(lambda _, builder, __, args: builder.ptrtoint(args[0], WORD))
