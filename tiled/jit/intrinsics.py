"""Raw memory, ordering and system calls, for compiled code only. Every argument is an int64."""

import ctypes
from collections.abc import Callable
from typing import Any

from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

from tiled.jit.lowering import BYTE, POINTER, WORD, read, write
from tiled.jit.machine import ARCH, ASSEMBLY

binding.initialize_native_asmparser()  # without it, inline assembly aborts the process

Load = Callable[[int], int]
Store = Callable[[int, int], None]
Barrier = Callable[[], None]
_INT = ir.IntType(32)


def _primitive(emit: Callable[..., Any], result: Any = types.int64) -> Any:
    """A function whose calls compile to `emit(builder, *arguments)`."""

    def primitive(*_: int) -> None:
        raise TypeError("this function exists only in compiled code")

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = staticmethod(primitive)

        def generic(self, args: Any, _: Any) -> Any:
            if all(isinstance(arg, types.Integer | types.Boolean) for arg in args):
                return signature(result, *[types.int64] * len(args))
            return None

    def lower(context: Any, builder: Any, _: Any, args: Any) -> Any:
        value = emit(builder, *args)
        return context.get_dummy_value() if result is types.none else value

    infer_global(primitive, types.Function(Typing))
    lower_builtin(primitive, types.VarArg(types.Any))(lower)
    return primitive


def _load(ctype: Any, ordering: str | None = None) -> Any:
    return _primitive(lambda b, at: read(b, b.inttoptr(at, POINTER), ctype, ordering))


def _store(ctype: Any, ordering: str | None = None) -> Any:
    return _primitive(
        lambda b, at, value: write(b, b.inttoptr(at, POINTER), ctype, value, ordering), types.none
    )


def _call(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


# Plain accesses, at any alignment. The compiler may merge, repeat or hoist them.
load8: Load = _load(ctypes.c_uint8)
load16: Load = _load(ctypes.c_uint16)
load32: Load = _load(ctypes.c_uint32)
load64: Load = _load(ctypes.c_int64)
load_be16: Load = _load(ctypes.c_uint16.__ctype_be__)
load_be32: Load = _load(ctypes.c_uint32.__ctype_be__)
load_be64: Load = _load(ctypes.c_int64.__ctype_be__)
store8: Store = _store(ctypes.c_uint8)
store16: Store = _store(ctypes.c_uint16)
store32: Store = _store(ctypes.c_uint32)
store64: Store = _store(ctypes.c_int64)
store_be16: Store = _store(ctypes.c_uint16.__ctype_be__)
store_be32: Store = _store(ctypes.c_uint32.__ctype_be__)
store_be64: Store = _store(ctypes.c_int64.__ctype_be__)

# Exactly one whole access, naturally aligned, for memory that someone else also uses.
load8_once: Load = _load(ctypes.c_uint8, "monotonic")
load32_once: Load = _load(ctypes.c_uint32, "monotonic")
load64_once: Load = _load(ctypes.c_int64, "monotonic")
store32_once: Store = _store(ctypes.c_uint32, "monotonic")
store64_once: Store = _store(ctypes.c_int64, "monotonic")
load32_acquire: Load = _load(ctypes.c_uint32, "acquire")
load64_acquire: Load = _load(ctypes.c_int64, "acquire")
store32_release: Store = _store(ctypes.c_uint32, "release")
store64_release: Store = _store(ctypes.c_int64, "release")
fetch_add: Callable[[int, int], int] = _primitive(  # unordered; returns the word as it was
    lambda b, at, value: b.atomic_rmw("add", b.inttoptr(at, WORD.as_pointer()), value, "monotonic")
)


def _compare_and_swap(builder: Any, address: Any, expected: Any, value: Any) -> Any:
    word = builder.inttoptr(address, WORD.as_pointer())
    return builder.extract_value(builder.cmpxchg(word, expected, value, "seq_cst"), 0)


# (address, expected, value). Returns the word as it was.
compare_and_swap: Callable[[int, int, int], int] = _primitive(_compare_and_swap)


def _swap(bits: int) -> Any:
    return _primitive(lambda b, value: b.zext(b.bswap(b.trunc(value, ir.IntType(bits))), WORD))


swap16: Load = _swap(16)
swap32: Load = _swap(32)
swap64: Load = _swap(64)
shift_right: Callable[[int, int], int] = _primitive(lambda b, value, by: b.lshr(value, by))
count_ones: Load = _primitive(lambda b, value: b.ctpop(value))
leading_zeros: Load = _primitive(lambda b, value: b.ctlz(value, cgutils.false_bit))
trailing_zeros: Load = _primitive(lambda b, value: b.cttz(value, cgutils.false_bit))
below: Callable[[int, int], bool] = _primitive(  # unsigned: 0 <= left < right in one compare
    lambda b, left, right: b.icmp_unsigned("<", left, right), types.boolean
)


def _expect(value: int) -> Any:
    def emit(builder: Any, condition: Any) -> Any:
        bit = builder.trunc(condition, ir.IntType(1))
        return _call(builder, "llvm.expect.i1", bit.type, bit, bit.type(value))

    return _primitive(emit, types.boolean)


likely: Callable[[bool], bool] = _expect(1)
unlikely: Callable[[bool], bool] = _expect(0)


def _copy(how: Any) -> Any:
    def emit(builder: Any, target: Any, source: Any, length: Any) -> None:
        pointers = builder.inttoptr(target, POINTER), builder.inttoptr(source, POINTER)
        how(builder, *pointers, length, 1)

    return _primitive(emit, types.none)


# (target, source, length). A constant length becomes a few vector moves.
copy: Callable[[int, int, int], None] = _copy(cgutils.raw_memcpy)
move: Callable[[int, int, int], None] = _copy(cgutils.raw_memmove)  # the two may overlap
fill: Callable[[int, int, int], None] = _primitive(  # (target, byte, length)
    lambda b, at, byte, length: cgutils.memset(
        b, b.inttoptr(at, POINTER), length, b.trunc(byte, BYTE)
    ),
    types.none,
)


def _differ(builder: Any, left: Any, right: Any, length: Any) -> Any:
    pointers = builder.inttoptr(left, POINTER), builder.inttoptr(right, POINTER)
    return builder.icmp_signed("!=", _call(builder, "bcmp", _INT, *pointers, length), _INT(0))


# (left, right, length). A constant length becomes a few vector compares.
differ: Callable[[int, int, int], bool] = _primitive(_differ, types.boolean)


def summer(size: int) -> Load:
    """`add_up = summer(64)` at module level; `add_up(at)` then sums that many bytes with carries.

    The result is below 2**34, and equals the sum of their 32-bit words modulo 2**32 - 1.
    """
    wide = ir.IntType(128)

    def emit(builder: Any, at: Any) -> Any:
        words, total = builder.inttoptr(at, WORD.as_pointer()), wide(0)
        for index in range(size // 8):
            word = builder.load(builder.gep(words, [WORD(index)]), align=1)
            total = builder.add(total, builder.zext(word, wide))
        low, carries = (
            builder.trunc(total, WORD),
            builder.trunc(builder.lshr(total, wide(64)), WORD),
        )
        halves = builder.add(builder.and_(low, WORD(0xFFFFFFFF)), builder.lshr(low, WORD(32)))
        return builder.add(halves, carries)

    add_up: Load = _primitive(emit)
    return add_up


def _prefetch(for_write: int) -> Any:
    def emit(builder: Any, at: Any) -> None:
        hints = _INT(for_write), _INT(3), _INT(1)  # keep in every cache level; data
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), builder.inttoptr(at, POINTER), *hints)

    return _primitive(emit, types.none)


prefetch: Callable[[int], None] = _prefetch(0)
prefetch_for_write: Callable[[int], None] = _prefetch(1)

# Core against core.
fence_acquire: Barrier = _primitive(lambda b: b.fence("acquire"), types.none)
fence_release: Barrier = _primitive(lambda b: b.fence("release"), types.none)
fence_full: Barrier = _primitive(lambda b: b.fence("seq_cst"), types.none)


def _assemble(builder: Any, name: str, result: Any, *args: Any) -> Any:
    kind = ir.FunctionType(result, [WORD] * len(args))
    return builder.asm(kind, *ASSEMBLY[ARCH][name], args, True)


def _instruction(name: str) -> Any:
    return _primitive(lambda b: _assemble(b, name, ir.VoidType()), types.none)


# Core against device.
barrier_to_device: Barrier = _instruction("to_device")  # udma_to_device_barrier
barrier_from_device: Barrier = _instruction("from_device")  # udma_from_device_barrier
flush_mmio: Barrier = _instruction("flush_mmio")  # mmio_wc_start and mmio_flush_writes
pause: Barrier = _instruction("pause")

# (number, up to six arguments). A failure returns minus the errno.
syscall: Callable[..., int] = _primitive(
    lambda b, *args: _assemble(b, "syscall", WORD, *args, *[WORD(0)] * (7 - len(args)))
)


def external(name: str) -> Callable[..., int]:
    """A C function of this process that takes and returns words."""
    call: Callable[..., int] = _primitive(lambda b, *args: _call(b, name, WORD, *args))
    return call


# (address of a C function of words, its arguments)
call_pointer: Callable[..., int] = _primitive(
    lambda b, at, *args: b.call(
        b.inttoptr(at, ir.FunctionType(WORD, [WORD] * len(args)).as_pointer()), args
    )
)


def _clock(builder: Any, clock: Any) -> Any:
    timespec = cgutils.alloca_once(builder, WORD, size=2)
    _call(builder, "clock_gettime", _INT, builder.trunc(clock, _INT), timespec)
    seconds, nanoseconds = builder.load(timespec), builder.load(builder.gep(timespec, [WORD(1)]))
    return builder.add(builder.mul(seconds, WORD(1_000_000_000)), nanoseconds)


clock_ns: Load = _primitive(_clock)  # takes time.CLOCK_MONOTONIC or the like; no system call


def stack(size: int) -> Callable[[], int]:
    """`scratch = stack(64)` at module level; `scratch()` is then the address of 64 unset bytes.

    They last until the function that called `scratch()` returns.
    """

    def emit(builder: Any) -> Any:
        memory = cgutils.alloca_once(builder, BYTE, size=size)
        memory.align = 16
        return builder.ptrtoint(memory, WORD)

    allocate: Callable[[], int] = _primitive(emit)
    return allocate
