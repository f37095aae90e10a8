"""Reads `groups`: each with its own port or not, alone or as a range."""

import ipaddress
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, Final

from msgspec import structs

from tiled.config import values
from tiled.config.ranges import Ranges
from tiled.config.schema import MAX_PORTS, Group
from tiled.config.values import Invalid, shown

Address = ipaddress.IPv4Address | ipaddress.IPv6Address

_PORT: Final = values.integer(1, 65535)
_WITH_PORT: Final = re.compile(r"\[(.*)\](\+\d+|/\d+)?(?::(\d+))?|([^:]*):(\d+)")
_TABLE: Final = values.table(
    Group, {"group": values.text, "source": values.unicast, "port": _PORT, "interface": values.name}
)


def _range(written: str) -> tuple[Address, int]:
    """The first group and the count of: one group; one and so many more, as `+3`; or a prefix."""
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
    return first, count


def _entry(value: Any) -> tuple[Group, Address, int]:
    """What its groups have in common, the first of them, and their count."""
    given = _TABLE(value) if isinstance(value, Mapping) else Group(values.text(value))
    written, port = given.group.strip(), given.port
    if parts := _WITH_PORT.fullmatch(written):
        written, own = parts[4] or f"{parts[1] or ''}{parts[2] or ''}", parts[3] or parts[5]
        if own and port and _PORT(own) != port:
            raise Invalid(f"{shown(given.group)} has a port, and so does the key 'port'. Keep one.")
        port = _PORT(own) if own else port
    return structs.replace(given, group="", port=port), *_range(written)


def groups(value: Any) -> tuple[Group, ...]:
    """They are counted before any range is listed."""
    seen = defaultdict[tuple[Group, int], Ranges](Ranges)
    parts: list[tuple[Group, type[Address], range]] = []
    total = 0
    for common, first, count in map(_entry, values.entries(value)):
        for new in seen[common, first.version].add(range(int(first), int(first) + count)):
            parts.append((common, type(first), new))
            total += len(new)
        if total > MAX_PORTS:
            raise Invalid(f"there are more than {MAX_PORTS} groups, which is the limit.")
    return tuple(
        structs.replace(common, group=str(kind(number)))
        for common, kind, numbers in parts
        for number in numbers
    )
