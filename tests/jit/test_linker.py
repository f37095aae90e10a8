"""Objects with each kind of reference that LLVM makes, beyond those that our modules have today."""

import ctypes
import struct

import pytest
from llvmlite import binding

import tiled
from tiled.jit import Library
from tiled.jit.linker import link
from tiled.jit.machine import ARCH

DATA = """
@pad = internal global [9000 x i8] zeroinitializer
@counter = internal global i64 40
@zeroed = internal global i64 0
@text = internal constant [4 x i8] c"abc\\00"
@table = internal constant [2 x ptr] [ptr @text, ptr @labs]
@environ = external global ptr
declare i64 @labs(i64)

define i64 @export.count() {
    %old = atomicrmw add ptr @counter, i64 1 monotonic
    %zero = load volatile i64, ptr @zeroed
    store volatile i8 1, ptr @pad
    %sum = add i64 %old, %zero
    ret i64 %sum
}
define ptr @export.entry(i64 %index) {
    %place = getelementptr ptr, ptr @table, i64 %index
    %entry = load ptr, ptr %place
    ret ptr %entry
}
define ptr @export.variable() { ret ptr @environ }
define i64 @export.call(i64 %number) {
    %result = tail call i64 @labs(i64 %number) nobuiltin
    ret i64 %result
}
"""
LOADS = {"i8": 0x11, "i16": 0x2211, "i32": 0x44332211, "i64": 0x7766554433221100}


def compile_for(arch, source):
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    target = binding.Target.from_triple(f"{arch}-unknown-linux-gnu")
    machine = target.create_target_machine(reloc="pic", codemodel="small")
    return machine.emit_object(binding.parse_assembly(source))


def test_data_tables_and_c_symbols_are_linked():
    exports = {"count": 0, "entry": 1, "variable": 0, "call": 1}
    library, libc = Library(compile_for(ARCH, DATA), exports), ctypes.CDLL(None)
    assert [library.count(), library.count(), library.call(-5)] == [40, 41, 5]
    assert ctypes.string_at(library.entry(0)) == b"abc"
    assert library.entry(1) == ctypes.cast(libc.labs, ctypes.c_void_p).value
    assert library.variable() == ctypes.addressof(ctypes.c_void_p.in_dll(libc, "environ"))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("declare void @absent() define void @f() { call void @absent() ret void }", "absent"),
        (
            "@v = internal thread_local(localexec) global i8 0 define ptr @f() { ret ptr @v }",
            "type",
        ),
    ],
)
def test_what_cannot_be_linked_is_an_error(source, cause):
    with pytest.raises(tiled.ResourceError, match=cause):
        Library(compile_for(ARCH, source), {})


def signed(value, bits):
    return (value & (1 << bits) - 1) - ((value >> bits - 1 & 1) << bits)


def run_aarch64(image, address):
    """Follow straight-line code, as the Arm manual decodes it. Returns x0, or where it jumps."""

    def read(at, size):
        assert 0 <= at - image.base <= len(image.content) - size
        return int.from_bytes(image.content[at - image.base :][:size], "little")

    registers = {}
    while (word := read(address, 4)) != 0xD65F03C0:  # ret
        target, source, offset = word & 31, registers.get(word >> 5 & 31), word >> 10 & 0xFFF
        if word & 0x9F000000 == 0x90000000:  # adrp
            pages = signed((word >> 5 & 0x7FFFF) << 2 | word >> 29 & 3, 21)
            registers[target] = (address & -4096) + 4096 * pages
        elif word & 0xFFC00000 == 0x91000000:  # add
            registers[target] = source + offset
        elif word & 0x3FC00000 == 0x39400000:  # ldr, by an offset that counts in its size
            registers[target] = read(source + (offset << (word >> 30)), 1 << (word >> 30))
        elif word & 0xFF000000 == 0x58000000:  # ldr, of a literal
            registers[target] = read(address + 4 * signed(word >> 5, 19), 8)
        elif word & 0xFC000000 == 0x14000000:  # b
            address += 4 * signed(word, 26) - 4
        else:
            assert word & 0xFFFFFC1F == 0xD61F0000, hex(word)  # br
            return source
        address += 4
    return registers[0]


def test_an_object_for_aarch64_is_linked():
    source = DATA + "define ptr @table_at() { ret ptr @table }"
    for kind, value in LOADS.items():
        source += f"""
            @v{kind} = internal global {kind} {value}
            define {kind} @get_{kind}() {{
                %v = load volatile {kind}, ptr @v{kind}
                ret {kind} %v
            }}"""
    outside = {"labs": 0x7F12_3456_0000, "environ": 0x5512_3456_7000}
    image = link(compile_for("aarch64", source), lambda _: 0xFFFF_8765_0000, outside.__getitem__)

    def run(name):
        return run_aarch64(image, image.symbols[name])

    assert {kind: run(f"get_{kind}") for kind in LOADS} == LOADS
    assert (run("export.call"), run("export.variable")) == (outside["labs"], outside["environ"])
    text, function = struct.unpack_from("<QQ", image.content, run("table_at") - image.base)
    assert (image.content[text - image.base :][:4], function) == (b"abc\0", outside["labs"])
