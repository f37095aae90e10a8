"""Turns the drop counts in a pcapng into the ring's losses, as a tile would report them.

A loss may be told twice: by the next packet's drop count, and by its interface's statistics.
"""

from typing import Final

from tiled.abi.layout import Ring
from tiled.captures import layout as c
from tiled.captures.layout import Interface, Reader
from tiled.captures.native.choosing import is_chosen_interface
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine

MOST: Final = 1 << 48  # a larger count stands for "unknown"


@inline
def _raise_to(reader: Reader, number: int, lost: int, marks: bool) -> None:
    interface = reader.interfaces[number]
    more, interface.lost = max(lost - interface.lost, 0), max(lost, interface.lost)
    is_any = interface.link == c.COOKED_2 and reader.wanted_number != 0
    if is_any or is_chosen_interface(reader, interface, number):
        dropped = Ring.at(reader.ring).dropped
        dropped.store(min(dropped.load() + more, 1 << 62))
        reader.after_loss |= marks


@routine
def note_drop_count(reader: Reader, number: int, count: int) -> None:
    interface = reader.interfaces[number]
    if count and raw.below(count, MOST):
        interface.told += count
        _raise_to(reader, number, interface.told, True)


@inline
def begin_section(interface: Interface) -> None:
    interface.packets_before, interface.lost_before = interface.packets, interface.lost


@routine
def note_statistics(reader: Reader, number: int, started: int, received: int, dropped: int) -> None:
    """Statistics count from the start of a capture, which may lie in an earlier file."""
    interface = reader.interfaces[number]
    if not started or started != interface.started:
        interface.base, interface.started = interface.lost_before, started
    if reader.is_ours:  # which counts from the start of the file, and once did from the first file
        if received - dropped != interface.packets - interface.packets_before:
            interface.base = 0 if received - dropped == interface.packets else -dropped
        _raise_to(reader, number, interface.base + dropped, False)  # its packets show the places
    else:
        lost = interface.base + dropped
        _raise_to(reader, number, lost, lost > interface.lost)
