"""Readers of single values. Each takes what people write and returns the one spelling of it."""

import difflib
import ipaddress
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Final, Literal, TypeVar

from tiled.config.ranges import Ranges
from tiled.config.schema import MAX_ENTRIES, MAX_PORTS, MAX_SOURCES, Rate

Value = TypeVar("Value")
Reader = Callable[[Any], Value]

MAX_NAME_BYTES: Final = 128
_PREFIXES: Final = {"": 0, "k": 1, "m": 2, "g": 3, "t": 4}


class Invalid(Exception):
    """A value cannot be used. `keys` grows outwards as the error leaves each table."""

    def __init__(self, cause: str, *keys: str) -> None:
        self.cause, self.keys = cause, keys

    def __str__(self) -> str:
        return f"{'.'.join(self.keys)}: {self.cause}" if self.keys else self.cause


def shown(value: Any) -> str:
    text = str(value).lower() if isinstance(value, bool) else repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def nearest(word: str, known: Iterable[str]) -> str:
    """A sentence that suggests one of `known`, or lists them."""
    known = list(known)
    by_lower = {name.lower(): name for name in known}
    if close := difflib.get_close_matches(word[:MAX_NAME_BYTES].lower(), by_lower, 1):
        return f"Did you mean {by_lower[close[0]]!r}?"
    more = ", ..." if len(known) > 20 else ""
    return f"Known: {', '.join(known[:20])}{more}." if known else "There are none."


def integer(low: int, high: int) -> Reader[int]:
    def read(value: Any) -> int:
        if isinstance(value, str) and re.fullmatch(r"\s*[0-9]{1,20}\s*", value):
            value = int(value)
        if isinstance(value, float) and value.is_integer():
            value = int(value)
        if isinstance(value, bool) or not hasattr(value, "__index__") or not low <= value <= high:
            raise Invalid(f"{shown(value)} is not a whole number from {low} to {high}.")
        return int(value)

    return read


def power_of_two(low: int, high: int) -> Reader[int]:
    def read(value: Any) -> int:
        number = integer(low, high)(value)
        if number & (number - 1):
            above = 1 << number.bit_length()
            raise Invalid(f"{number} is not a power of two. Use {above // 2} or {above}.")
        return number

    return read


def boolean(value: Any) -> bool:
    if isinstance(value, str):
        value = {"true": True, "false": False}.get(value.strip().lower(), value)
    if not isinstance(value, bool):
        raise Invalid(f"{shown(value)} is not true or false.")
    return value


def boolean_or_auto(value: Any) -> bool | str:
    if isinstance(value, str) and value.strip().lower() == "auto":
        return "auto"
    try:
        return boolean(value)
    except Invalid:
        raise Invalid(f'{shown(value)} is not "auto", true or false.') from None


def text(value: Any) -> str:
    if hasattr(value, "__fspath__"):
        value = value.__fspath__()
    if not isinstance(value, str) or not value.strip() or "\0" in value:
        raise Invalid(f"{shown(value)} is not usable text. Write some between quotes.")
    return value


def name(value: Any) -> str:
    written = text(value)
    visible = written.replace("\N{ZERO WIDTH JOINER}", "")  # a part of many emoji
    if not visible.isprintable() or len(written.encode()) > MAX_NAME_BYTES:
        raise Invalid(f"{shown(value)} is not printable text of at most {MAX_NAME_BYTES} bytes.")
    return written


def principal(value: Any) -> str:
    """A user, or a group after `@`, by name or id."""
    return name(str(value) if type(value) is int and value >= 0 else value).strip()


def choice(*choices: str) -> Reader[str]:
    def read(value: Any) -> str:
        word = value.strip().lower().replace("_", "-") if isinstance(value, str) else None
        if word not in choices:
            raise Invalid(f"{shown(value)} is not one of {', '.join(choices)}.")
        return word

    return read


def entries(value: Any) -> Sequence[Any]:
    """Those of a list, or one value in place of a list."""
    if not isinstance(value, list | tuple | range):
        return [value]
    if value[MAX_ENTRIES:]:
        raise Invalid(f"the list has more than {MAX_ENTRIES} entries, which is the limit.")
    return value


def several(read_one: Reader[Value]) -> Reader[tuple[Value, ...]]:
    return lambda value: tuple(map(read_one, entries(value)))


def table(kind: Callable[..., Value], readers: Mapping[str, Reader[Any]]) -> Reader[Value]:
    fields: tuple[str, ...] = kind.__struct_fields__  # type: ignore[attr-defined]
    required = fields[: len(fields) - len(kind.__struct_defaults__)]  # type: ignore[attr-defined]

    def read(value: Any) -> Value:
        if not isinstance(value, Mapping):
            raise Invalid(f"{shown(value)} is not a table with keys such as {fields[0]!r}.")
        for key in value:
            if key not in readers:
                raise Invalid(f"unknown key {shown(key)}. {nearest(str(key), readers)}")
        for key in required:
            if value.get(key) is None:
                raise Invalid(f"the key {key!r} is missing. Add it.")
        found = {}
        for key, item in value.items():
            try:
                if item is not None:
                    found[key] = readers[key](item)
            except Invalid as error:
                raise Invalid(error.cause, key, *error.keys) from None
        return kind(**found)

    return read


def ports(value: Any, lowest: int = 1) -> tuple[int, ...]:
    port = integer(lowest, 65535)
    found, seen = list[int](), Ranges()
    for item in entries(value):
        ends = item.split("-") if isinstance(item, str) and item.count("-") == 1 else [item, item]
        first, last = map(port, ends)
        if first > last:
            raise Invalid(f'{shown(item)} runs backwards. Write "{last}-{first}".')
        new = seen.add(range(first, last + 1))
        if len(found) + sum(map(len, new)) > MAX_PORTS:
            raise Invalid(f"there are more than {MAX_PORTS} ports, which is the limit.")
        found += (number for part in new for number in part)
    if not found:
        raise Invalid("the list is empty. Give at least one port.")
    return tuple(found)


def _without_scope(value: Any, parse: Callable[[str], Value], what: str) -> Value:
    try:
        parsed = parse(text(value).strip())
    except ValueError:
        raise Invalid(f"{shown(value)} is not {what}.") from None
    if "%" in value:
        raise Invalid(f"{shown(value)} names an interface. Move that to the key 'interface'.")
    return parsed


def _ip(value: Any) -> ipaddress.IPv4Address | ipaddress.IPv6Address:
    address = _without_scope(value, ipaddress.ip_address, "an IPv4 or IPv6 address")
    return getattr(address, "ipv4_mapped", None) or address


def unicast(value: Any) -> str:
    address = _ip(value)
    if address.is_multicast:
        raise Invalid(f"{address} is a multicast group, and belongs in 'groups'.")
    return str(address)


def multicast(value: Any) -> str:
    address = _ip(value)
    if not address.is_multicast:
        raise Invalid(f"{address} is not a multicast group: those are in 224.0.0.0/4 and ff00::/8.")
    return str(address)


def _network(value: Any) -> str:
    given = _without_scope(value, ipaddress.ip_interface, 'a network such as "192.0.2.0/24"')
    network = given.network
    if given.ip != network.network_address:
        raise Invalid(f'{shown(value)} has host bits. Write "{network}", or "{given.ip}" alone.')
    if mapped := getattr(given.ip, "ipv4_mapped", None):
        return f"{mapped}/{network.prefixlen - 96}"
    return str(network)


def networks(value: Any) -> tuple[str, ...]:
    found = tuple(dict.fromkeys(several(_network)(value)))
    if len(found) > MAX_SOURCES:
        raise Invalid(f"there are {len(found)}, and the limit is {MAX_SOURCES}. Use wider ones.")
    return found


def listen(value: Any) -> str | Literal[False]:
    if value is False or (isinstance(value, str) and value.strip().lower() == "false"):
        return False
    written = str(value).strip()
    parts = re.fullmatch(r"(?:(\[[^\]]+\]|[^:\[\]\s]*):)?([0-9]{1,5})", written)
    if not parts or int(parts[2]) > 65535:
        raise Invalid(f'{shown(value)} is not like "127.0.0.1:9750", "[::]:9750" or false.')
    host = "127.0.0.1" if parts[1] is None else parts[1] or "0.0.0.0"
    return f"{host}:{int(parts[2])}"


def _scaled(value: Any, units: str) -> tuple[float, int, str] | None:
    """The number, the power of its prefix, and the unit."""
    pattern = rf"([0-9]{{1,15}}(?:\.[0-9]+)?)\s*([kmgt]?)({units})"
    parts = re.fullmatch(pattern, str(value).strip().lower())
    return (float(parts[1]), _PREFIXES[parts[2]], parts[3]) if parts else None


def size(value: Any) -> int:
    parts = _scaled(value, "ib|b|")
    if not parts:
        raise Invalid(f'{shown(value)} is not a size such as "512 MiB", or a number of bytes.')
    number, power, unit = parts
    return min(int(number * (1000 if unit == "b" else 1024) ** power), 1 << 62)


def _nanoseconds(value: Any) -> int:
    """Below 0 if it is no time."""
    parts = re.fullmatch(
        r"([0-9]{1,15}(?:\.[0-9]+)?)\s*([num]?)s",
        str(value).strip().casefold().replace("\N{GREEK SMALL LETTER MU}", "u"),
    )
    return round(float(parts[1]) * 1000 ** ["n", "u", "m", ""].index(parts[2])) if parts else -1


def duration(value: Any) -> int:
    """In nanoseconds."""
    if not 1000 <= (found := _nanoseconds(value)) <= 10 * 10**9:
        raise Invalid(f'{shown(value)} is not a time from 1 us to 10 s, such as "20 ms".')
    return found


def delay(value: Any) -> int:
    """In nanoseconds."""
    found = 0 if str(value) == "0" else _nanoseconds(value)
    if found and not 20_000 <= found <= 100 * 10**6:
        raise Invalid(f'{shown(value)} is not 0 or a time from 20 us to 100 ms, such as "200 us".')
    return found


def rate(value: Any) -> Rate:
    if str(value).rstrip().endswith("Bps"):
        raise Invalid(f'{shown(value)} may mean bytes. Give it in bits, as in "200 Mbit/s".')
    parts = _scaled(value, "bit/s|bps|pps|packets/s|")
    per_second = int(parts[0] * 1000 ** parts[1]) if parts else 0
    in_bits = parts is not None and parts[2].startswith("b")
    if not (1000 if in_bits else 1) <= per_second <= 10**13:
        raise Invalid(f'{shown(value)} is not a rate such as 50000 (packets) or "200 Mbit/s".')
    return Rate(per_second, "bits" if in_bits else "packets")


def handler(value: Any) -> str:
    home, _, function = text(value).strip().rpartition(":")
    is_module = not home.endswith(".py") and all(map(str.isidentifier, home.split(".")))
    if not function.isidentifier() or not (home.startswith("/") or is_module):
        raise Invalid(
            f"{shown(value)} names no function. Write '/etc/tiled/edge.py:answer', with an "
            "absolute path, or 'package.module:answer'."
        )
    return f"{home}:{function}"
