"""Lays rules out as the compiled card reads them."""

import ctypes
from typing import NamedTuple

from tests.card import layout
from tests.card.layout import Match, Rule, Table
from tiled.jit.layout import address_of

ENABLE_BITS = 4  # one for each 64 bytes of a Match


class Entry(NamedTuple):
    value: bytes  # these two are a Match each
    mask: bytes
    targets: tuple[int, ...] = ()  # addresses, as is `table`
    table: int = 0
    drops: bool = False
    tag: int = 0


def addresses(records):
    """An array of their addresses, ended by 0."""
    listed = [each if isinstance(each, int) else address_of(each) for each in records]
    return (ctypes.c_int64 * (len(listed) + 1))(*listed)


def enabled_part(mask, enable):
    """The card heeds a part of a mask only if its bit is set."""
    parts = (mask[64 * part :][:64] if enable >> part & 1 else b"" for part in range(ENABLE_BITS))
    return b"".join(part.ljust(64, b"\0") for part in parts)


def is_within(value, mask):
    return not int.from_bytes(value, "little") & ~int.from_bytes(mask, "little")


class FlowTable:
    def __init__(self):
        self.record = Table()

    def fill(self, entries):
        self._targets = [addresses(entry.targets) for entry in entries]
        self._rules = (Rule * len(entries))()
        for rule, entry, targets in zip(self._rules, entries, self._targets, strict=True):
            ctypes.memmove(address_of(rule), entry.value + entry.mask, 2 * Match.SIZE)
            rule.drops, rule.tag, rule.table = entry.drops, entry.tag, entry.table
            rule.targets = address_of(targets)
            # As mlx5e's en_fs.c has it, "no customer tag" means no tag of either kind.
            if rule.mask.outer.flags & ~rule.value.outer.flags & layout.CUSTOMER_TAG:
                rule.mask.outer.flags |= layout.SERVICE_TAG
        self.record.rules, self.record.count = address_of(self._rules), len(entries)
