"""Compiled code: how it is written, built, cached and loaded.

A *compiled module* imports `tiled.jit.compiled` and `tiled.jit.intrinsics`, and so numba. Plain
Python never imports one. It calls `load("the.module")`, which compiles the module in a child
process the first time and afterwards maps cached machine code, with neither numba nor LLVM in
the process. A wheel brings the code of a consumer's modules along: see `prebuilt`.
What both halves need (layouts, constants) lives in a third, plain module:

    # layout.py
    class Queue(Layout):
        head: Atomic
        mask: I64
        mac: Array[int] = array(U8, 6)

    # queue.py
    @inline
    def entry(queue: Queue, index: int) -> Entry:
        return Entry.at(queue.entries, index & queue.mask)

    @export
    def peek(queue: Queue) -> int:
        return entry(queue, queue.head.acquire()).length

    # setup.py
    queue = Queue()
    load("package.queue").peek(address_of(queue))

Every integer in compiled code is an int64, addresses too, and overflow wraps. Write a constant of
2**63 or more as its negative twin, and use `shift_right` for an unsigned shift. Compiled code
cannot allocate, raise or use arrays.
"""

from tiled.jit.cache import assembly, load, warm
from tiled.jit.lazy import once
from tiled.jit.loader import Library

__all__ = ["Library", "assembly", "load", "once", "warm"]
