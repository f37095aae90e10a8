"""Reads `groups`: each with its own port or not, alone or as a range."""

import ipaddress
import re
from collections.abc import Iterator, Mapping
from typing import Any, Final

from msgspec import structs

from tiled.config import values
from tiled.config.schema import MAX_PORTS, Group
from tiled.config.values import Invalid, shown

_PORT: Final = values.integer(1, 65535)
_WITH_PORT: Final = re.compile(r"\[(.*)\](\+\d+|/\d+)?(?::(\d+))?|([^:]*):(\d+)")
_TABLE: Final = values.table(
    Group, {"group": values.text, "source": values.unicast, "port": _PORT, "interface": values.name}
)


def _range(written: str) -> list[str]:
    """One group; a group and so many more, as `+3`; or a prefix."""
    parts = re.fullmatch(r"(.*?)(?:([+/])([0-9]{1,9}))?", written, re.DOTALL)
    assert parts is not None
    first, count = ipaddress.ip_address(values.multicast(parts[1])), 1
    if parts[2] == "+":
        count += int(parts[3])
    elif parts[2]:
        count <<= first.max_prefixlen - values.integer(0, first.max_prefixlen)(parts[3])
        if int(first) % count:
            start = type(first)(int(first) - int(first) % count)
            raise Invalid(f'{shown(written)} has host bits. Write "{start}/{parts[3]}".')
    if count > MAX_PORTS:
        raise Invalid(f"{shown(written)} has more groups than the limit of {MAX_PORTS}.")
    if int(first) + count > 1 << first.max_prefixlen or not (first + (count - 1)).is_multicast:
        raise Invalid(f"{shown(written)} runs past the last multicast group.")
    return [str(first + number) for number in range(count)]


def _expand(value: Any) -> Iterator[Group]:
    given = _TABLE(value) if isinstance(value, Mapping) else Group(values.text(value))
    written, port = given.group.strip(), given.port
    if parts := _WITH_PORT.fullmatch(written):
        written, own = parts[4] or f"{parts[1] or ''}{parts[2] or ''}", parts[3] or parts[5]
        if own and port and _PORT(own) != port:
            raise Invalid(f"{shown(given.group)} has a port, and so does the key 'port'. Keep one.")
        port = _PORT(own) if own else port
    return (structs.replace(given, group=group, port=port) for group in _range(written))


def groups(value: Any) -> tuple[Group, ...]:
    found: dict[Group, None] = {}
    for item in value if isinstance(value, list | tuple) else [value]:
        found.update(dict.fromkeys(_expand(item)))
        if len(found) > MAX_PORTS:
            raise Invalid(f"there are more than {MAX_PORTS} groups, which is the limit.")
    return tuple(found)
