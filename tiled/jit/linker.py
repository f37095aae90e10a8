"""Links one position-independent ELF object, for x86-64 or AArch64.

Relocations are named and computed as in each CPU's ELF ABI.
"""

import mmap
import struct
from collections.abc import Callable, Iterable
from typing import Final, NamedTuple

from tiled.errors import ResourceError
from tiled.jit.layout import CACHE_LINE
from tiled.jit.machine import ARCH

_SHT_SYMTAB, _SHT_RELA, _SHT_NOBITS = 2, 4, 8
_SHF_WRITE, _SHF_ALLOC = 1, 2
_EM_X86_64, _EM_AARCH64 = 62, 183

# Each symbol has a stub: 8 bytes that jump to the address in the next 8. Those are its GOT entry.
STUB_SIZE, _GOT_ENTRY = 16, 8
_JUMPS: Final = {
    _EM_X86_64: bytes.fromhex("ff2502000000 cccc"),  # jmp *2(%rip)
    _EM_AARCH64: bytes.fromhex("50000058 00021fd6"),  # ldr x16, .+8; br x16
}

# A field's encoder takes the target's address, its own address, and the 32 bits that are there.
Encoder = Callable[[int, int, int], bytes]


def _absolute64(target: int, place: int, old: int) -> bytes:
    return struct.pack("<Q", target)


def _relative(layout: str) -> Encoder:
    return lambda target, place, old: struct.pack(layout, target - place)


def _branch26(target: int, place: int, old: int) -> bytes:
    return struct.pack("<I", old | (target - place) >> 2 & 0x3FFFFFF)


def _page21(target: int, place: int, old: int) -> bytes:
    pages = (target >> 12) - (place >> 12)
    return struct.pack("<I", old | (pages & 3) << 29 | (pages >> 2 & 0x7FFFF) << 5)


def _low12(shift: int) -> Encoder:
    return lambda target, place, old: struct.pack("<I", old | (target & 0xFFF) >> shift << 10)


# What a relocation points at: the symbol; the same, or its stub if it is external; its GOT entry.
_SYMBOL, _CALL, _GOT = range(3)
_RELOCATIONS: Final[dict[int, dict[int, tuple[int, Encoder]]]] = {
    _EM_X86_64: {
        1: (_SYMBOL, _absolute64),  # R_X86_64_64
        2: (_SYMBOL, _relative("<i")),  # PC32
        4: (_CALL, _relative("<i")),  # PLT32
        9: (_GOT, _relative("<i")),  # GOTPCREL
        41: (_GOT, _relative("<i")),  # GOTPCRELX
        42: (_GOT, _relative("<i")),  # REX_GOTPCRELX
    },
    _EM_AARCH64: {
        257: (_SYMBOL, _absolute64),  # R_AARCH64_ABS64
        260: (_SYMBOL, _relative("<q")),  # PREL64
        261: (_SYMBOL, _relative("<i")),  # PREL32
        275: (_SYMBOL, _page21),  # ADR_PREL_PG_HI21
        277: (_SYMBOL, _low12(0)),  # ADD_ABS_LO12_NC
        278: (_SYMBOL, _low12(0)),  # LDST8_ABS_LO12_NC
        282: (_CALL, _branch26),  # JUMP26
        283: (_CALL, _branch26),  # CALL26
        284: (_SYMBOL, _low12(1)),  # LDST16_ABS_LO12_NC
        285: (_SYMBOL, _low12(2)),  # LDST32_ABS_LO12_NC
        286: (_SYMBOL, _low12(3)),  # LDST64_ABS_LO12_NC
        299: (_SYMBOL, _low12(4)),  # LDST128_ABS_LO12_NC
        311: (_GOT, _page21),  # ADR_GOT_PAGE
        312: (_GOT, _low12(3)),  # LD64_GOT_LO12_NC
    },
}


class _Section(NamedTuple):  # Elf64_Shdr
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


class Image(NamedTuple):
    base: int
    content: bytearray
    data_start: int  # a page boundary: code and constants lie below it, writable data from it on
    symbols: dict[str, int]  # addresses


def stubs_for(addresses: Iterable[int]) -> bytes:
    """STUB_SIZE bytes of code for each address, which jump there."""
    jump = _JUMPS[_EM_X86_64 if ARCH == "x86_64" else _EM_AARCH64]
    return b"".join(struct.pack("<8sQ", jump, address) for address in addresses)


def link(
    elf: bytes, reserve: Callable[[int], int], find: Callable[[str], int], *, movable: bool = False
) -> Image:
    """`reserve(size)` gives the page-aligned address to link for, and `find` that of a C symbol.

    A `movable` image holds no address, so it runs wherever its distance to those symbols is kept.
    """
    machine, table, count = struct.unpack_from("<18xH20xQ12xH", elf)
    sections = [
        _Section(*struct.unpack_from("<IIQQQQIIQQ", elf, table + 64 * index))
        for index in range(count)
    ]

    def content(section: _Section) -> bytes:
        if section.type == _SHT_NOBITS:
            return bytes(section.size)
        return elf[section.offset : section.offset + section.size]

    def place_sections(flags: int) -> None:
        for index, section in enumerate(sections):
            if section.flags & (_SHF_ALLOC | _SHF_WRITE) == flags:
                image.extend(bytes(-len(image) % max(section.alignment, CACHE_LINE)))
                starts[index] = len(image)
                image.extend(content(section))

    symbol_table = next(section for section in sections if section.type == _SHT_SYMTAB)
    names = content(sections[symbol_table.link])
    symbols = list(struct.iter_unpack("<I2xHQ8x", content(symbol_table)))
    image, starts = bytearray(STUB_SIZE * len(symbols)), dict[int, int]()
    place_sections(_SHF_ALLOC)
    image.extend(bytes(-len(image) % mmap.PAGESIZE))
    data_start = len(image)
    place_sections(_SHF_ALLOC | _SHF_WRITE)
    base = reserve(len(image))

    targets, by_name = [], {}
    for index, (name_start, home, value) in enumerate(symbols):
        name, stub = names[name_start : names.index(0, name_start)].decode(), STUB_SIZE * index
        is_external = bool(name) and not home
        address = by_name[name] = find(name) if is_external else base + starts.get(home, 0) + value
        struct.pack_into("<8sQ", image, stub, _JUMPS[machine], address)
        call = base + stub if is_external and not movable else address
        targets.append((address, call, base + stub + _GOT_ENTRY))

    for section in sections:
        if section.type == _SHT_RELA and section.info in starts:
            for place, kind, symbol, addend in struct.iter_unpack("<QIIq", content(section)):
                if kind not in _RELOCATIONS[machine]:
                    raise ResourceError(
                        f"cannot link compiled code: it has a relocation of type {kind}. Install "
                        "the llvmlite that tiled's uv.lock names, and report this."
                    )
                via, encode = _RELOCATIONS[machine][kind]
                if movable and (via == _GOT or encode is _absolute64):
                    raise ResourceError("it keeps the address of a function or of a constant")
                place += starts[section.info]
                old = int.from_bytes(image[place : place + 4], "little")
                field = encode(targets[symbol][via] + addend, base + place, old)
                image[place : place + len(field)] = field
    return Image(base, image, data_start, by_name)
