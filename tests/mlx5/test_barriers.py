"""No virtual NIC can miss a barrier, so the emitted assembly is read instead.

rdma-core 44 has, in util/udma_barrier.h and providers/mlx5/{qp,cq}.c:

    poll    read op_own, udma_from_device_barrier, read the rest
    post    write requests, udma_to_device_barrier, write the doorbell record
    send    the same, then mmio_wc_start, write the register, mmio_flush_writes
    arm     write the record, mmio_wc_start, write the register, mmio_flush_writes
"""

import re
from itertools import pairwise

import pytest

from tiled import jit

INSTRUCTIONS = {
    "x86_64": {"to_device": "", "from_device": "lfence", "flush_mmio": "sfence"},
    "aarch64": {"to_device": "dsb st", "from_device": "dsb ld", "flush_mmio": "dsb st"},
}
STORES = {  # to anything but the stack; by width in bits
    "x86_64": [
        (64, r"(movq|movbeq)\s+%r\w+, -?\w*\((?!%rsp)"),
        (32, r"(movl|movbel)\s+(%\w+|\$\d+), -?\w*\((?!%rsp)"),
    ],
    "aarch64": [(64, r"stu?r\s+x\d+, \[(?!sp)"), (32, r"st(r|ur|lr|p)\s+w\d+, (w\d+, )?\[(?!sp)")],
}
BYTE_LOADS = {"x86_64": r"(movzbl|movb)\s+-?\w*\(", "aarch64": r"ldu?rb\s"}


def steps(arch, name):
    """One function's barriers, stores and loads of a byte, in the order of its text."""
    text = jit.assembly("tiled.providers.mlx5.native.selftest", arch)
    module = "receiving" if name == "arm" else "selftest"
    body = re.search(rf"^_ZN\w+\d{module}\d+{name}B\w+:.*?^\.Lfunc_end", text, re.M | re.S)[0]
    found = []
    for line in body.splitlines():
        if barrier := re.search(r"to_device|from_device|flush_mmio", line):
            instruction = " ".join(re.split(r"/\*|#|//", line)[0].split())
            found.append(barrier[0] if instruction == INSTRUCTIONS[arch][barrier[0]] else line)
        found += [f"store{bits}" for bits, form in STORES[arch] if re.search(form, line)]
        found += ["load8"] if re.search(BYTE_LOADS[arch], line) else []
    return " ".join(found)


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_the_barriers_stand_where_rdma_core_has_them(arch):
    assert "store32 to_device store32 flush_mmio store64 flush_mmio" in steps(arch, "flush")
    assert "store32 flush_mmio store64 flush_mmio load8" in steps(arch, "arm")
    assert steps(arch, "refill").count("store32 to_device store32") == 1
    # After the owner byte, and before a frame's length and flags or the queue's index are stored.
    for polling in "receive", "complete":
        before, _, after = steps(arch, polling).partition("from_device")
        assert before.startswith("load8") and "store32" not in before and "store32" in after


@pytest.mark.parametrize("arch", INSTRUCTIONS)
def test_blueflame_is_written_in_words_by_rising_address(arch):
    text = jit.assembly("tiled.providers.mlx5.native.selftest", arch)
    bodies = re.findall(
        r"^_ZN\w+\d(?:copy_to_register|flush)B\w+:.*?^\.Lfunc_end", text, re.M | re.S
    )
    form = {
        "x86_64": r"movq\s+%r\w+, (-?\d*)\((?!%rsp)",
        "aarch64": r"stu?r\s+x\d+, \[x\d+(?:, #(-?\d+))?",
    }
    offsets = [int(each or 0) for each in re.findall(form[arch], "".join(bodies))]
    assert 7 * " 8" in "".join(f" {after - before}" for before, after in pairwise(offsets))
