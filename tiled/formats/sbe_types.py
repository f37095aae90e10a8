"""The types of an SBE schema, each flattened into the numbers and strings that it is made of."""

import math
from dataclasses import dataclass, field, replace
from typing import Final

from tiled.formats.fields import LONGEST
from tiled.formats.schema import Column, Constant
from tiled.formats.xml import Element

MOST_COLUMNS: Final = 4096
_DEEPEST: Final = 16
_PRIMITIVES: Final = {
    "char": ("S", 1),
    **{f"int{8 * size}": ("i", size) for size in (1, 2, 4, 8)},
    **{f"uint{8 * size}": ("u", size) for size in (1, 2, 4, 8)},
    "float": ("f", 4),
    "double": ("f", 8),
}


@dataclass
class Flat:
    """A type's members. Each is named by its path within the type, and a plain type's by ""."""

    size: int = 0
    columns: list[Column] = field(default_factory=list)
    constants: dict[str, Constant] = field(default_factory=dict)

    def add(self, element: Element, name: str, member: "Flat", since: int = 0) -> None:
        """Append a member, at the element's offset if it has one."""
        offset = number(element, "offset", self.size) if member.size else self.size
        if offset < self.size:
            raise element.error(
                f"{name} has offset {offset}, but what comes before it ends at {self.size}."
            )
        for column in member.columns:
            path = name if len(member.columns) == 1 else f"{name}.{column.name}"
            first = max(column.since, since)
            moved = replace(column, name=path, offset=offset + column.offset, since=first)
            self.columns.append(as_optional(moved) if first else moved)
        self.constants |= {f"{name}.{k}".rstrip("."): v for k, v in member.constants.items()}
        self.size = offset + member.size
        if self.size > LONGEST or len(self.columns) + len(self.constants) > MOST_COLUMNS:
            raise element.error(
                f"with {name} this has more than {LONGEST} bytes or {MOST_COLUMNS} columns."
            )


def number(element: Element, name: str, default: int | None = None, most: int = LONGEST) -> int:
    if name not in element.attributes and default is not None:
        return default
    text = element.need(name)
    if not (text.isascii() and text.isdigit() and len(text) <= 20 and int(text) <= most):
        raise element.error(f"{name} must be a whole number from 0 to {most}, not {text!r:.40}.")
    return int(text)


def _range(kind: str, size: int) -> range:
    return range(-(1 << 8 * size - 1), 1 << 8 * size - 1) if kind == "i" else range(1 << 8 * size)


def as_optional(column: Column) -> Column:
    """The column, with its type's usual null value unless it has one."""
    if column.null is not None:
        return column
    if column.kind in "iu":
        values = _range(column.kind, column.size)
        return replace(column, null=values[0] if column.kind == "i" else values.stop - 1)
    return replace(column, null=math.nan if column.kind == "f" else b"")


def _value(element: Element, text: str, kind: str, size: int, is_null: bool = False) -> Constant:
    text = text.strip()
    try:
        if kind == "S":
            is_code = is_null and text.isdigit()  # as in nullValue="0"
            return (bytes([int(text)]) if is_code else text.encode()).rstrip(b"\0")
        if kind == "f":
            return float(text)
        if (value := int(text, 16 if text[:2].lower() == "0x" else 10)) in _range(kind, size):
            return value
    except ValueError:
        pass
    raise element.error(f"{text!r:.40} is not a value of its type.")


class Types:
    """A schema's named types. Each is read when it is first used."""

    def __init__(self, root: Element) -> None:
        self.enums: dict[str, dict[str, Constant]] = {}
        self._elements: dict[str, Element] = {}
        self._flat: dict[str, Flat] = {}
        self._open: list[Element] = []
        for element in (e for part in root.children if part.tag == "types" for e in part.children):
            if self._elements.setdefault(name := element.need("name"), element) is not element:
                raise element.error(f"there is already a type {name}. Rename one of them.")

    def named(self, user: Element, name: str) -> Flat:
        if name in self._elements:
            if name not in self._flat:
                self._flat[name] = self._read(self._elements[name])
            return self._flat[name]
        if name not in _PRIMITIVES:
            raise user.error(f"there is no type {name!r}. Define it in <types>.")
        kind, size = _PRIMITIVES[name]
        return Flat(size, [Column("", 0, size, kind)])

    def _referred(self, element: Element) -> Constant:
        enum, _, name = element.need("valueRef").partition(".")
        self.named(element, enum)
        if name not in self.enums.get(enum, {}):
            raise element.error(f"valueRef names no value of an enum: {enum} has no {name!r}.")
        return self.enums[enum][name]

    def with_presence(self, element: Element, flat: Flat) -> Flat:
        """The type as a field or an enum has it: constant, optional or as it is."""
        presence = element.attributes.get("presence", "required").strip()
        if presence not in ("required", "optional", "constant"):
            raise element.error(
                f"presence must be required, optional or constant, not {presence!r:.40}."
            )
        if presence == "optional":
            return replace(flat, columns=[*map(as_optional, flat.columns)])
        if presence == "required" or not flat.size:
            return flat
        if "valueRef" in element.attributes:
            return Flat(constants={"": self._referred(element)})
        if not element.text.strip() or not flat.columns:
            raise element.error("a constant needs a value. Give it as text, or as valueRef.")
        column = flat.columns[0]
        return Flat(constants={"": _value(element, element.text, column.kind, column.size)})

    def _read(self, element: Element) -> Flat:
        if element in self._open or len(self._open) == _DEEPEST:
            raise element.error(f"this type contains itself, or is more than {_DEEPEST} deep.")
        self._open.append(element)
        if element.tag == "type":
            flat = self._simple(element)
        elif element.tag in ("enum", "set"):
            flat = self._choices(element)
        elif element.tag == "ref":
            flat = self.named(element, element.need("type"))
        elif element.tag == "composite":
            flat = self._composite(element)
        else:
            raise element.error(f"<{element.tag}> is no type, composite, enum, set or ref.")
        self._open.pop()
        return flat

    def _composite(self, element: Element) -> Flat:
        flat, names = Flat(), set()
        for member in element.children:
            if (name := member.need("name")) in names:
                raise member.error(f"there is already a member {name}. Rename one of them.")
            names.add(name)
            flat.add(member, name, self._read(member))
        return flat

    def _simple(self, element: Element) -> Flat:
        if (primitive := element.need("primitiveType")) not in _PRIMITIVES:
            raise element.error(
                f"{primitive!r:.40} is no primitive type. Use one of {', '.join(_PRIMITIVES)}."
            )
        (kind, size), length = _PRIMITIVES[primitive], number(element, "length", 1)
        if kind != "S" and length > MOST_COLUMNS:
            raise element.error(f"an array has at most {MOST_COLUMNS} numbers, not {length}.")
        null = None
        if "nullValue" in element.attributes:
            null = _value(element, element.attributes["nullValue"], kind, size, is_null=True)
        if kind == "S":
            null = null * length if isinstance(null, bytes) else None
            columns = [Column("", 0, length, kind, null)] * bool(length)
        else:
            columns = [Column(str(n), n * size, size, kind, null) for n in range(length)]
        return self.with_presence(element, Flat(size * length, columns))

    def _choices(self, element: Element) -> Flat:
        flat = self.named(element, element.need("encodingType"))
        kinds = "uiS" if element.tag == "enum" else "u"
        if len(flat.columns) != 1 or (column := flat.columns[0]).kind not in kinds:
            raise element.error("encodingType must be one whole number, or for an enum one char.")
        values = self.enums.setdefault(element.need("name"), {})
        for choice in element.children:
            value = _value(choice, choice.text, column.kind, column.size)
            if element.tag == "set" and isinstance(value, int):
                if value >= 8 * column.size:
                    raise choice.error(f"this set has {8 * column.size} bits, and no bit {value}.")
                value = 1 << value
            values[choice.need("name")] = value
        if "nullValue" in element.attributes:
            null = _value(element, element.attributes["nullValue"], column.kind, column.size, True)
            flat = replace(flat, columns=[replace(column, null=null)])
        return self.with_presence(element, flat)
