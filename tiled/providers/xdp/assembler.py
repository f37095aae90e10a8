"""Just enough of an assembler for BPF (RFC 9669), on a little-endian host."""

import struct
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Final, Literal


class Register(IntEnum):
    R0, R1, R2, R3, R4, R5, R6, R7, R8, R9, FRAME_POINTER = range(11)


class Label:
    """A place in the program. It may be jumped to before `Assembler.place` sets it."""

    position: int


Operand = Register | int
Size = Literal[1, 2, 4, 8]

_LD, _LDX, _ST, _STX, _JMP, _ALU64 = 0, 1, 2, 3, 5, 7
_FROM_REGISTER: Final = 0x08
_MEMORY, _ATOMIC = 0x60, 0xC0
_TO_BIG_ENDIAN: Final = 0xDC
_CALL, _EXIT = 0x85, 0x95
_PSEUDO_MAP_FD, _PSEUDO_MAP_VALUE = 1, 2
_PSEUDO_KFUNC_CALL: Final = 2
_SIZES: Final = {4: 0x00, 2: 0x08, 1: 0x10, 8: 0x18}
_OPERATIONS: Final = {"+=": 0x00, "|=": 0x40, "&=": 0x50, "<<=": 0x60, ">>=": 0x70, "=": 0xB0}
_CONDITIONS: Final = {"==": 0x10, ">": 0x20, "!=": 0x50, "<=": 0xB0, "signed <": 0xC0}
_OPPOSITES: Final = {"==": "!=", "!=": "==", ">": "<=", "<=": ">"}


class Assembler:
    def __init__(self) -> None:
        self._code: list[tuple[int, int, int | Label, int]] = []

    def _emit(
        self, opcode: int, target: int = 0, source: int = 0, offset: int | Label = 0, value: int = 0
    ) -> None:
        self._code.append((opcode, source << 4 | target, offset, value))

    def _emit_with(self, opcode: int, target: int, operand: Operand, to: int | Label = 0) -> None:
        if isinstance(operand, Register):
            self._emit(opcode | _FROM_REGISTER, target, operand, to)
        else:
            self._emit(opcode, target, 0, to, operand)

    def do(self, target: Register, operation: str, operand: Operand) -> None:
        self._emit_with(_ALU64 | _OPERATIONS[operation], target, operand)

    def point(self, target: Register, base: Register, offset: int) -> None:
        self.do(target, "=", base)
        self.do(target, "+=", offset)

    def load(self, target: Register, size: Size, base: Register, offset: int) -> None:
        self._emit(_LDX | _MEMORY | _SIZES[size], target, base, offset)

    def load_be16(self, target: Register, base: Register, offset: int) -> None:
        self.load(target, 2, base, offset)
        self._emit(_TO_BIG_ENDIAN, target, value=16)

    def load_map(self, target: Register, fd: int) -> None:
        self._emit(_LD | _SIZES[8], target, _PSEUDO_MAP_FD, value=fd)
        self._emit(0)  # the upper half of the constant

    def point_into_array(self, target: Register, fd: int) -> None:
        """At the value of an array map that has only one."""
        self._emit(_LD | _SIZES[8], target, _PSEUDO_MAP_VALUE, value=fd)
        self._emit(0)  # the offset

    def store(self, base: Register, offset: int, word: Register) -> None:
        self._emit(_STX | _MEMORY | _SIZES[8], base, word, offset)

    def add_atomically(self, base: Register, offset: int, word: Register) -> None:
        self._emit(_STX | _ATOMIC | _SIZES[8], base, word, offset)

    def push(self, offset: int, word: Operand) -> None:
        """Store eight bytes on the stack."""
        if isinstance(word, Register):
            self.store(Register.FRAME_POINTER, offset, word)
        else:
            self._emit(_ST | _MEMORY | _SIZES[8], Register.FRAME_POINTER, 0, offset, word)

    def place(self, label: Label) -> None:
        label.position = len(self._code)

    def jump(self, to: Label) -> None:
        self._emit(_JMP, offset=to)

    def jump_if(self, left: Register, condition: str, right: Operand, to: Label) -> None:
        self._emit_with(_JMP | _CONDITIONS[condition], left, right, to)

    @contextmanager
    def when(self, left: Register, condition: str, right: Operand) -> Iterator[None]:
        end = Label()
        self.jump_if(left, _OPPOSITES[condition], right, end)
        yield
        self.place(end)

    def call(self, helper: int) -> None:
        """Takes R1 to R5 and spoils them; the result is in R0."""
        self._emit(_CALL, value=helper)

    def call_kernel(self, function: int) -> None:
        """As `call`, for a function that is named by its number among the kernel's types."""
        self._emit(_CALL, source=_PSEUDO_KFUNC_CALL, value=function)

    def exit(self) -> None:
        self._emit(_EXIT)

    def finish(self) -> bytes:
        code = bytearray()
        for following, (opcode, registers, offset, value) in enumerate(self._code, 1):
            distance = offset.position - following if isinstance(offset, Label) else offset
            code += struct.pack("<BBhi", opcode, registers, distance, value)
        return bytes(code)
