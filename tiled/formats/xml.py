"""Reads an XML file into elements that know their line. It expands and fetches no entity."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Final
from xml.parsers import expat

from tiled.errors import ConfigError

LARGEST: Final = 16 << 20  # bytes, of a file and all that it includes
_DEEPEST: Final = 64
_MOST_FILES: Final = 64
_INCLUDE: Final = "http://www.w3.org/2001/XInclude include"


@dataclass(eq=False)
class Element:
    tag: str  # without its namespace
    attributes: dict[str, str]
    path: Path
    line: int
    text: str = ""
    children: list["Element"] = field(default_factory=list)

    def error(self, cause: str) -> ConfigError:
        return ConfigError(f"{self.path}, line {self.line}: {cause}")

    def need(self, name: str) -> str:
        if not (value := self.attributes.get(name, "").strip()):
            raise self.error(f"<{self.tag}> has no {name}. Add that attribute.")
        return value


class _Reader:
    def __init__(self, folder: Path) -> None:
        self._folder, self._bytes_left, self._files_left = folder, LARGEST, _MOST_FILES

    def _included(self, include: Element, depth: int) -> Element:
        name = include.need("href")
        path = (include.path.parent / name).resolve()
        if "://" in name or not path.is_relative_to(self._folder):
            raise include.error(
                f"{name!r} is not in the schema's folder, and nothing else is included. "
                "Copy it there, and name it by its file name."
            )
        self._files_left -= 1
        if self._files_left < 0:
            raise include.error(f"more than {_MOST_FILES} files are included. Look for a circle.")
        try:
            return self.read(path, depth)
        except OSError as error:
            raise include.error(f"cannot include {name!r}: {error.strerror}.") from error

    def read(self, path: Path, depth: int = 0) -> Element:
        with open(path, "rb") as file:
            content = file.read(self._bytes_left + 1)
        self._bytes_left -= len(content)
        if self._bytes_left < 0:
            raise ConfigError(f"{path} is too large: a schema has at most {LARGEST >> 20} MiB.")
        parser, stack = expat.ParserCreate(namespace_separator=" "), [Element("", {}, path, 1)]

        def here(tag: str = "") -> Element:
            return Element(tag.rpartition(" ")[2], {}, path, parser.CurrentLineNumber)

        def start(tag: str, attributes: dict[str, str]) -> None:
            element = here(tag)
            element.attributes = attributes
            if depth + len(stack) > _DEEPEST:
                raise element.error(f"elements and includes are more than {_DEEPEST} deep.")
            is_include = tag == _INCLUDE
            stack[-1].children.append(
                self._included(element, depth + len(stack)) if is_include else element
            )
            stack.append(element)

        def add_text(text: str) -> None:
            if not stack[-1].children:
                stack[-1].text += text

        def refuse_entities(*_: object) -> None:
            raise here().error("entities are never expanded or fetched. Remove the DOCTYPE.")

        def check_doctype(_: str, system: str | None, public: str | None, has_subset: int) -> None:
            if system or public or has_subset:
                refuse_entities()

        parser.buffer_text = True
        parser.StartElementHandler, parser.EndElementHandler = start, lambda _: stack.pop()
        parser.CharacterDataHandler, parser.StartDoctypeDeclHandler = add_text, check_doctype
        try:
            parser.Parse(content, True)
        except ConfigError:
            raise
        except (expat.ExpatError, LookupError, ValueError) as error:  # the last two: its encoding
            cause = str(error).partition(": line")[0]
            raise here().error(f"this is not well-formed XML: {cause}.") from None
        return stack[0].children[0]


def read_xml(path: Path) -> Element:
    """The root element. XInclude may name files in the same folder, or below it."""
    return _Reader(path.resolve().parent).read(path)
