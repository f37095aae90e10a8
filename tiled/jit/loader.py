"""Puts an object file into this process.

LLVM's own loader costs 70 MB and a fifth of a second in every process. Our objects are simple
(position independent, no writable data), so on x86-64 we link them ourselves.
"""

import ctypes
import mmap
import os
import struct
from collections.abc import Callable
from typing import Any, Final, NamedTuple

from tiled.jit.machine import ARCH

_SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS = 2, 4, 8
_SHF_WRITE, _SHF_ALLOC = 1, 2
_R_X86_64_PC32, _R_X86_64_PLT32 = 2, 4
_JUMP_TO_NEXT_WORD: Final = bytes.fromhex("ff2500000000")  # jmp *0(%rip)
_PREFIX: Final = "export."

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mmap.restype = ctypes.c_ssize_t
_libc.mmap.argtypes = [ctypes.c_void_p, ctypes.c_size_t, *[ctypes.c_int] * 3, ctypes.c_long]


class _Section(NamedTuple):
    name: int
    type: int
    flags: int
    address: int
    offset: int
    size: int
    link: int
    info: int
    alignment: int
    entry_size: int


def _link(elf: bytes) -> tuple[bytearray, dict[str, int]]:
    """Lay out and relocate an ELF object. Return the image and each symbol's offset in it."""
    (table,), (count,) = struct.unpack_from("<Q", elf, 0x28), struct.unpack_from("<H", elf, 0x3C)
    sections = [
        _Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * index))
        for index in range(count)
    ]

    def content(section: _Section) -> bytes:
        return elf[section.offset : section.offset + section.size]

    image, starts = bytearray(), {}
    for index, section in enumerate(sections):
        if section.flags & _SHF_ALLOC:
            if section.flags & _SHF_WRITE or section.type == _SHT_NOBITS:
                raise NotImplementedError("writable data")
            image += bytes(-len(image) % max(section.alignment, 64))
            starts[index] = len(image)
            image += content(section)

    symbols = next(section for section in sections if section.type == _SHT_SYMTAB)
    names = content(sections[symbols.link])
    offsets, by_name = [], {}
    for start, _, _, home, value, _ in struct.iter_unpack("<IBBHQQ", content(symbols)):
        name = names[start : names.index(0, start)].decode()
        if home == 0 and name:  # a C function of this process, too far for a relative call
            target = ctypes.cast(_libc[name], ctypes.c_void_p).value
            by_name[name] = len(image)
            image += _JUMP_TO_NEXT_WORD + struct.pack("<Q", target)
        else:
            by_name[name] = starts.get(home, 0) + value
        offsets.append(by_name[name])

    for section in sections:
        if section.type == _SHT_RELA and section.info in starts:
            for place, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
                if kind not in (_R_X86_64_PC32, _R_X86_64_PLT32):
                    raise NotImplementedError(f"relocation {kind}")
                place += starts[section.info]
                struct.pack_into("<i", image, place, offsets[symbol] + addend - place)
    return image, by_name


def _load_ourselves(elf: bytes) -> Callable[[str], int]:
    image, offsets = _link(elf)
    # Through a file, so that no page is ever both writable and executable.
    with open(os.memfd_create("tiled-code"), "wb", buffering=0) as file:
        file.write(image)
        protection = mmap.PROT_READ | mmap.PROT_EXEC
        base: int = _libc.mmap(None, len(image), protection, mmap.MAP_PRIVATE, file.fileno(), 0)
    if base == -1:
        raise OSError(ctypes.get_errno(), "cannot map compiled code")
    return lambda name: base + offsets[name]


def _load_with_llvm(elf: bytes) -> Callable[[str], int]:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(elf))
    engine.finalize_object()
    return lambda name: int(engine.get_function_address(name))


class Library:
    """Exported functions, as attributes. They take ints, and release the interpreter lock."""

    def __init__(self, elf: bytes, exports: dict[str, int]) -> None:
        self._exports = exports
        try:
            self._locate = (_load_ourselves if ARCH == "x86_64" else _load_with_llvm)(elf)
        except (NotImplementedError, OSError):
            self._locate = _load_with_llvm(elf)

    def address(self, name: str) -> int:
        """Where the export's C entry point is."""
        return self._locate(_PREFIX + name)

    def holding_lock(self, name: str, result: Any = ctypes.c_int64) -> Callable[..., Any]:
        """The export as a call that keeps the interpreter lock: cheaper, if it is short."""
        kind = ctypes.PYFUNCTYPE(result, *[ctypes.c_int64] * self._exports[name])
        return kind(self.address(name))

    def __getattr__(self, name: str) -> Callable[..., int]:
        if name not in self._exports:
            raise AttributeError(f"no export named {name}")
        kind = ctypes.CFUNCTYPE(ctypes.c_int64, *[ctypes.c_int64] * self._exports[name])
        function = kind(self.address(name))
        setattr(self, name, function)
        return function
