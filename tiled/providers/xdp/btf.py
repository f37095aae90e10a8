"""Finds the kernel's functions for XDP programs, among the types that it describes itself with."""

import functools
import struct
from pathlib import Path
from typing import Final

KERNEL_TYPES: Final = Path("/sys/kernel/btf/vmlinux")
TIMESTAMP, VLAN_TAG = "bpf_xdp_metadata_rx_timestamp", "bpf_xdp_metadata_rx_vlan_tag"

# From linux/btf.h.
BTF_HEADER: Final = struct.Struct("=4x5I")  # its size; the offset and size of types, and of names
BTF_TYPE: Final = struct.Struct("=IHxB4x")  # name, number of members, kind
BTF_KIND_FUNC: Final = 12
_AFTER_TYPE: Final = {1: 4, 3: 12, 14: 4, 17: 4}  # bytes, by kind
_PER_MEMBER: Final = {4: 12, 5: 12, 6: 8, 13: 8, 15: 12, 19: 12}


@functools.cache
def function_id(function: str) -> int:
    """The number by which a program calls it. Raises OSError."""
    data, wanted = KERNEL_TYPES.read_bytes(), function.encode() + b"\0"
    header, types, size, names, _ = BTF_HEADER.unpack_from(data)
    at, number = header + types, 1
    while at < header + types + size:
        name, members, kind = BTF_TYPE.unpack_from(data, at)
        kind &= 0x1F
        if kind == BTF_KIND_FUNC and data.startswith(wanted, header + names + name):
            return number
        at += BTF_TYPE.size + _AFTER_TYPE.get(kind, 0) + members * _PER_MEMBER.get(kind, 0)
        number += 1
    raise FileNotFoundError(f"{KERNEL_TYPES} does not name {function}")
