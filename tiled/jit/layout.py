"""Memory layouts, written once and read from both Python and compiled code."""

import ctypes
import inspect
from collections.abc import Iterator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Any, ClassVar, Final, Protocol, Self, TypeVar, get_args

CACHE_LINE: Final = 64

U8 = Annotated[int, ctypes.c_uint8]
U16 = Annotated[int, ctypes.c_uint16]
U32 = Annotated[int, ctypes.c_uint32]
I16 = Annotated[int, ctypes.c_int16]
I32 = Annotated[int, ctypes.c_int32]
I64 = Annotated[int, ctypes.c_int64]
BE16 = Annotated[int, ctypes.c_uint16.__ctype_be__]
BE32 = Annotated[int, ctypes.c_uint32.__ctype_be__]
BE64 = Annotated[int, ctypes.c_int64.__ctype_be__]

Item = TypeVar("Item")


class Array(Protocol[Item]):
    """A field of fixed length. Compiled code does not check the index."""

    def __getitem__(self, index: int) -> Item: ...
    def __setitem__(self, index: int, value: Item) -> None: ...
    def __iter__(self) -> Iterator[Item]: ...
    def __len__(self) -> int: ...


class _Word(ctypes.Structure):
    """A word that another thread, process or device also uses.

    Compiled code makes exactly one access for each call, with the ordering that the method
    names. From Python the accesses are whole but unordered.
    """

    value: int

    def load(self) -> int:
        return self.value

    def store(self, value: int) -> None:
        self.value = value

    acquire = load
    release = store


class Atomic(_Word):
    _fields_ = (("value", ctypes.c_int64),)


class Atomic32(_Word):
    _fields_ = (("value", ctypes.c_uint32),)


@dataclass(frozen=True)
class _Placement:
    ctype: Any = None
    new_line: bool = False


def _ctype(kind: Any) -> Any:
    return kind if isinstance(kind, type) else get_args(kind)[1]


def array(item: Any, length: int, *, new_line: bool = False) -> Any:
    """Declare an `Array` field of integers, atomics or layouts."""
    return _Placement(_ctype(item) * length, new_line)


def new_line() -> Any:
    """Start this field on a cache line of its own."""
    return _Placement(new_line=True)


def round_up(value: int, step: int) -> int:
    return -(-value // step) * step


if TYPE_CHECKING:
    from _ctypes import _PyCStructType as _StructureMeta
else:
    _StructureMeta = type(ctypes.Structure)


class LayoutMeta(_StructureMeta):
    """Turns annotations into fields, aligned as C aligns them unless `packed`."""

    def __new__(mcs, name: str, bases: Any, namespace: Any, **_: Any) -> Any:
        return super().__new__(mcs, name, bases, namespace)

    def __init__(
        cls, name: str, bases: Any, namespace: Any, *, size: int = 0, packed: bool = False
    ) -> None:
        super().__init__(name, bases, namespace)
        if bases == (ctypes.Structure,):
            return
        fields: list[tuple[str, Any]] = []
        described: dict[str, tuple[int, Any]] = {}
        offset = 0

        def pad_to(end: int) -> int:
            if end > offset:
                fields.append((f"_pad{offset}", ctypes.c_uint8 * (end - offset)))
            return end

        for field, kind in inspect.get_annotations(cls, eval_str=True).items():
            placement = namespace.get(field, _Placement())
            ctype = placement.ctype or _ctype(kind)
            natural = 1 if packed else ctypes.alignment(ctype)
            offset = pad_to(round_up(offset, CACHE_LINE if placement.new_line else natural))
            fields.append((field, ctype))
            described[field] = (offset, ctype)
            offset += ctypes.sizeof(ctype)
        if size and offset > size:
            raise TypeError(f"{name} takes {offset} bytes, above its size of {size}")
        pad_to(size)
        if packed:
            cls._pack_, cls._layout_ = 1, "ms"
        cls._fields_ = fields
        cls.FIELDS = described
        cls.SIZE = ctypes.sizeof(cls)  # type: ignore[arg-type]


class Layout(ctypes.Structure, metaclass=LayoutMeta):
    """A record in memory: `class Slot(Layout, size=32)`, with one annotation for each field.

    `Slot()` allocates one, zeroed. `Slot.at(address)` views memory that someone else keeps alive.
    """

    SIZE: ClassVar[int]
    FIELDS: ClassVar[dict[str, tuple[int, Any]]]  # offset and ctypes type, by name

    if TYPE_CHECKING:

        def __init_subclass__(cls, *, size: int = 0, packed: bool = False) -> None: ...

    @classmethod
    def at(cls, address: int, index: int = 0) -> Self:
        """The record at `address`, or number `index` of an array that starts there."""
        record: Self = cls.from_address(address + index * cls.SIZE)
        return record


def offset_of(layout: type[Layout], field: str) -> int:
    """For plain Python, and for constants that compiled code uses."""
    return layout.FIELDS[field][0]


def address_of(record: Any) -> int:
    """Where a layout, array or atomic starts. Works in compiled code too."""
    return ctypes.addressof(record)
