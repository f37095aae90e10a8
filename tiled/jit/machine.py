"""What differs between CPUs: features, system-call numbers and inline assembly."""

import os
from typing import Final, NamedTuple

ARCH: Final = os.uname().machine
ARCHES: Final = ("x86_64", "aarch64")
GENERIC_CPU: Final = "generic"


class Assembly(NamedTuple):
    text: str
    constraints: str = "~{memory}"


# The device barriers are the twins of those in rdma-core's util/udma_barrier.h. Each carries its
# name as a comment, so that it can be found in emitted assembly.
ASSEMBLY: Final = {
    "x86_64": {
        "to_device": Assembly("/* to_device */"),
        "from_device": Assembly("lfence /* from_device */"),
        "flush_mmio": Assembly("sfence /* flush_mmio */"),
        "pause": Assembly("pause"),
        "syscall": Assembly(
            "syscall", "={rax},{rax},{rdi},{rsi},{rdx},{r10},{r8},{r9},~{rcx},~{r11},~{memory}"
        ),
    },
    "aarch64": {
        "to_device": Assembly("dsb st /* to_device */"),
        "from_device": Assembly("dsb ld /* from_device */"),
        "flush_mmio": Assembly("dsb st /* flush_mmio */"),
        "pause": Assembly("yield"),
        "syscall": Assembly("svc #0", "={x0},{x8},{x0},{x1},{x2},{x3},{x4},{x5},~{memory}"),
    },
}

_NUMBERS: Final = {  # in the order of ARCHES
    "bpf": (321, 280),
    "epoll_pwait": (281, 22),
    "futex": (202, 98),
    "getsockopt": (55, 209),
    "mbind": (237, 235),
    "ppoll": (271, 73),
    "read": (0, 63),
    "recvfrom": (45, 207),
    "recvmmsg": (299, 243),
    "recvmsg": (47, 212),
    "sched_yield": (24, 124),
    "sendmmsg": (307, 269),
    "sendto": (44, 206),
    "write": (1, 64),
}


def syscall_number(name: str) -> int:
    return _NUMBERS[name][ARCHES.index(ARCH)]


def cpu_features() -> str:
    """The kernel's line that lists this CPU's, or nothing if /proc hides it."""
    try:
        with open("/proc/cpuinfo") as lines:
            return next((line for line in lines if line.startswith(("flags", "Features"))), "")
    except OSError:
        return ""
