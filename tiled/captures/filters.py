"""The packets that a user wants of a capture."""

import ctypes
from collections.abc import Iterable
from typing import Any, Final

from tiled.abi.formats import address_words
from tiled.abi.networks import table_of
from tiled.captures import layout as c
from tiled.captures.layout import Reader, Wanted
from tiled.captures.library import library
from tiled.config import values
from tiled.config.groups import groups as read_groups
from tiled.errors import ConfigError
from tiled.jit.layout import address_of

DIRECTIONS: Final = {"in": c.INBOUND, "out": c.OUTBOUND, "both": c.UNMARKED}


def _texts(given: Any) -> list[str]:
    is_many = isinstance(given, Iterable) and not isinstance(given, str)
    is_network = hasattr(given, "prefixlen")
    return [*map(str, given)] if is_many and not is_network else [str(given)]


def _name_key(name: str | None) -> int:
    text = ctypes.create_string_buffer((name or "").encode())
    return int(library().name_key(address_of(text), len(text))) if name else 0


class Filters:
    def __init__(
        self, ports: Any, groups: Any, sources: Any, interface: Any, direction: Any
    ) -> None:
        try:
            self.ports = () if ports is None else values.ports(_texts(ports))
            self.groups = () if groups is None else read_groups(groups)
            self.sources = () if sources is None else values.networks(_texts(sources))
            self.direction = DIRECTIONS[values.choice(*DIRECTIONS)(direction)]
            self.name = values.name(interface) if isinstance(interface, str) else None
            is_number = interface is not None and self.name is None
            self.number = values.integer(0, 0xFFFFFFFF)(interface) if is_number else None
        except values.Invalid as error:
            raise ConfigError(f"open_pcap: {error}") from None
        for key, given, found in (
            ("groups", groups, self.groups),
            ("sources", sources, self.sources),
        ):
            if given is not None and not found:
                raise ConfigError(f"open_pcap: {key} is empty. Leave it out to take all.")

    @property
    def names(self) -> set[str]:
        """Of all the interfaces that are asked for."""
        return {*filter(None, [self.name, *(group.interface for group in self.groups)])}

    def install(self, reader: Reader) -> None:
        """The reader then points into memory that lasts as long as this object does."""
        self._groups = (Wanted * len(self.groups))(
            *(
                Wanted(
                    *address_words(each.group),
                    each.port or 0,
                    *address_words(each.source),
                    _name_key(each.interface),
                )
                for each in self.groups
            )
        )
        reader.groups, reader.group_count = address_of(self._groups), len(self.groups)
        ctypes.memset(address_of(reader.ports), not self.ports, len(reader.ports))
        for port in self.ports:
            reader.ports[port] = 1
        if self.sources:
            self._networks = ctypes.create_string_buffer(table_of(self.sources))
            reader.networks = address_of(self._networks)
        reader.has_ports, reader.wanted_direction = bool(self.ports), self.direction
        reader.wanted_name = _name_key(self.name)
        reader.wanted_number = 0 if self.number is None else self.number + 1
