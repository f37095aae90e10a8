"""The few commands of bpf(2) that the provider uses. Each raises OSError as the kernel says."""

import ctypes
import os
import struct
from contextlib import suppress
from typing import Final

from tiled.jit.machine import syscall_number

# enum bpf_cmd, bpf_map_type, bpf_prog_type and bpf_attach_type, in linux/bpf.h
MAP_CREATE: Final = 0
MAP_UPDATE_ELEM: Final = 2
MAP_DELETE_ELEM: Final = 3
PROG_LOAD: Final = 5
PROG_GET_NEXT_ID: Final = 11
PROG_GET_FD_BY_ID: Final = 13
OBJ_GET_INFO_BY_FD: Final = 15
LINK_CREATE: Final = 28
MAP_TYPE_HASH: Final = 1
MAP_TYPE_ARRAY: Final = 2
MAP_TYPE_PERCPU_ARRAY: Final = 6
MAP_TYPE_XSKMAP: Final = 17
PROG_TYPE_XDP: Final = 6
ATTACH_XDP: Final = 37

F_NO_PREALLOC: Final = 1
F_MMAPABLE: Final = 1 << 10
F_XDP_HAS_FRAGS: Final = 1 << 5
F_XDP_DEV_BOUND_ONLY: Final = 1 << 6
XDP_FLAGS_SKB_MODE: Final = 1 << 1
XDP_FLAGS_DRV_MODE: Final = 1 << 2

NAME: Final = "tiled"  # of the program and its maps, as `ip link` and `bpftool` show them
_INFO_NAME: Final = slice(64, 80)  # in struct bpf_prog_info
_LOG_BYTES: Final = 1 << 22

_remembered: dict[int, str | None] = {}
_syscall = ctypes.CFUNCTYPE(ctypes.c_long, *[ctypes.c_long] * 4, use_errno=True)(
    ("syscall", ctypes.CDLL(None))
)


def _bpf(command: int, form: str, *fields: int | bytes) -> int:
    return _call(command, _buffer(struct.pack("=" + form, *fields)))


def _call(command: int, attributes: ctypes.Array[ctypes.c_char]) -> int:
    result: int = _syscall(
        syscall_number("bpf"), command, ctypes.addressof(attributes), len(attributes)
    )
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _buffer(content: bytes) -> ctypes.Array[ctypes.c_char]:
    return ctypes.create_string_buffer(content, len(content))


class Map:
    def __init__(
        self, kind: int, key_size: int, entries: int, flags: int = 0, value_size: int = 4
    ) -> None:
        shape = kind, key_size, value_size, entries, flags
        self.fd = _bpf(MAP_CREATE, "5I8x16s", *shape, NAME.encode())

    def close(self) -> None:
        os.close(self.fd)

    def put(self, key: bytes, value: int | bytes) -> None:
        """A number is stored in 32 bits."""
        memory = _buffer(key + (struct.pack("=I", value) if isinstance(value, int) else value))
        start = ctypes.addressof(memory)
        _bpf(MAP_UPDATE_ELEM, "I4x3Q", self.fd, start, start + len(key), 0)

    def delete(self, key: bytes) -> None:
        memory = _buffer(key)
        _bpf(MAP_DELETE_ELEM, "I4xQ", self.fd, ctypes.addressof(memory))


def load_program(code: bytes, flags: int, name: str = NAME, device: int = 0) -> int:
    """Load an XDP program. If the verifier refuses it, the error has its last words.

    One for a single `device` may call its driver, which the kernel allows only under the GPL.
    """
    instructions, licence = _buffer(code), _buffer(b"GPL\0" if device else b"\0")
    flags |= F_XDP_DEV_BOUND_ONLY if device else 0

    def load(log: int = 0) -> int:
        program = PROG_TYPE_XDP, len(code) // 8, *map(ctypes.addressof, (instructions, licence))
        logging = (1, _LOG_BYTES, log) if log else (0, 0, 0)
        form = "2I2Q 2IQ 4xI16s2I"
        return _bpf(PROG_LOAD, form, *program, *logging, flags, name.encode(), device, ATTACH_XDP)

    try:
        return load()
    except OSError as error:
        log = ctypes.create_string_buffer(_LOG_BYTES)
        try:
            return load(ctypes.addressof(log))
        except OSError:
            verdict = log.value.decode(errors="replace").splitlines()[-3:-1]
            raise OSError(error.errno, "; ".join([str(error.strerror), *verdict])) from None


def attach(program: int, interface: int, *, native: bool) -> int:
    """Attach by a link: the program leaves the interface when that descriptor is closed."""
    mode = XDP_FLAGS_DRV_MODE if native else XDP_FLAGS_SKB_MODE
    return _bpf(LINK_CREATE, "4I", program, interface, ATTACH_XDP, mode)


def program_name(identifier: int) -> str | None:
    """None if the kernel will not say, as it wants CAP_SYS_ADMIN for this."""
    try:
        program = _bpf(PROG_GET_FD_BY_ID, "I", identifier)
    except OSError:
        return _remembered.get(identifier)
    try:
        info = ctypes.create_string_buffer(_INFO_NAME.stop)
        _bpf(OBJ_GET_INFO_BY_FD, "2IQ", program, len(info), ctypes.addressof(info))
        return info.raw[_INFO_NAME].rstrip(b"\0").decode(errors="replace")
    finally:
        os.close(program)


def remember_program_names() -> None:
    """For a process that is about to give up CAP_SYS_ADMIN, and may then have to name one."""
    identifier = 0
    with suppress(OSError):  # after the last one, or at once without the capability
        while True:
            attributes = _buffer(struct.pack("=2I", identifier, 0))
            _call(PROG_GET_NEXT_ID, attributes)
            _, identifier = struct.unpack("=2I", attributes.raw)
            _remembered[identifier] = program_name(identifier)
