"""Compiled: what tiles learn before the mirror does, and tell each other through its tables.

A hint only ever moves datagrams to the kernel path. So one that is wrong, or that shares its slot
with another, costs speed and nothing else.
"""

from typing import Final

from tiled.abi.formats import Words
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.jit.layout import address_of
from tiled.routing.layout import NARROW_SLOTS, TRANSLATED_SLOTS, Header, Hints
from tiled.wire.addresses import flow_hash

NARROW_SECONDS: Final = 10  # by then the mirror has read the path's MTU from the kernel
SECOND: Final = 1_000_000_000


@inline
def hints_of(tables: int) -> Hints:
    return Header.at(tables).hints


@inline
def note_narrow_path(tables: int, to: Words, mtu: int, now: int) -> None:
    hints, hashed = hints_of(tables), flow_hash(to[0], to[1], 0)
    slot = hints.narrow[hashed & (NARROW_SLOTS - 1)]
    word = (now // SECOND + NARROW_SECONDS) << 32 | hashed & 0xFFFF0000 | min(mtu, 0xFFFF)
    if slot.load() != word:
        slot.store(word)
        raw.fence_release()  # pairs with the acquire of `changes`
        raw.fetch_add(address_of(hints.changes), 1)


@inline
def narrowed(tables: int, to: Words, mtu: int, now: int) -> int:
    """`mtu`, or the lower one that an ICMP error has just reported."""
    hashed = flow_hash(to[0], to[1], 0)
    word = hints_of(tables).narrow[hashed & (NARROW_SLOTS - 1)].load()
    holds = (word ^ hashed) & 0xFFFF0000 == 0 and word >> 32 > now // SECOND
    return min(mtu, word & 0xFFFF) if holds else mtu


@inline
def _translated_slot(hints: Hints, high: int, low: int, ports: int) -> int:
    return address_of(hints.translated) + 4 * (flow_hash(high, low, ports) & (TRANSLATED_SLOTS - 1))


@export
def note_translated(tables: int, high: int, low: int, ports: int) -> None:
    """The kernel may have translated this flow. `ports` is ours above the peer's."""
    hints = hints_of(tables)
    slot, current = _translated_slot(hints, high, low, ports), hints.round.load()
    before = raw.load32_once(slot)
    if before != current:
        raw.store32_once(slot, current)
        hints.any_translated.store(1)
        if before < hints.oldest_round.load():
            raw.fence_release()  # pairs with the acquire of `changes`
            raw.fetch_add(address_of(hints.changes), 1)


@inline
def is_translated(tables: int, peer: Words, ports: int) -> bool:
    hints = hints_of(tables)
    if not hints.translates.load():
        return False
    slot = _translated_slot(hints, peer[0], peer[1], ports)
    return raw.load32_once(slot) >= hints.oldest_round.load()
