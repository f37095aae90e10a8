"""A compiled module that uses every kind of field and primitive."""

import time

from tests.jit.sample_layout import Pair, Record
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, options, routine
from tiled.jit.layout import address_of
from tiled.jit.machine import syscall_number

SYS_WRITE = syscall_number("write")
FACTOR = int(options.get("factor", "1"))
scratch = raw.stack(16)


@inline
def scaled(value: int) -> int:
    return value * FACTOR


@routine
def split(value: int) -> tuple[int, int]:
    return value & 0xFF, raw.shift_right(value, 56)


@export
def fill_in(record: Record, value: int) -> int:
    record.small = value
    record.signed = -value
    record.network = value
    record.shared.release(scaled(value))
    low, high = split(-1)
    record.pairs[1].left = low
    Pair.at(address_of(record.pairs), 1).right = high + Pair.SIZE
    for index in range(3):
        record.octets[index] += index + 1
    return record.small + record.signed + record.shared.acquire()


@export
def write_word(fd: int, value: int) -> int:
    word = scratch()
    raw.store_be64(word, value)
    return raw.syscall(SYS_WRITE, fd, word, 8)


@export
def copy_then_tell_time(target: int, source: int, length: int) -> int:
    raw.copy(target, source, length)
    return raw.clock_ns(time.CLOCK_MONOTONIC)


@export
def ring_doorbell(register: int) -> None:
    raw.barrier_to_device()
    raw.store64_once(register, 1)
    raw.flush_mmio()


@export
def is_index(index: int, length: int) -> bool:
    return raw.likely(raw.below(index, length))


@export
def has_a_greater_successor(value: int) -> bool:
    return value + 1 > value
