"""What the kernel asks of whoever sets up AF_XDP, and the true cause when it refuses."""

import errno
import functools
import os
import resource
from pathlib import Path
from typing import Final

from tiled.errors import ResourceError
from tiled.host import capabilities
from tiled.providers.xdp import bpf
from tiled.providers.xdp.assembler import Assembler, Register
from tiled.providers.xdp.device import KERNEL
from tiled.providers.xdp.program import DATA, DATA_END, XDP_PASS
from tiled.shm.mapping import mib

# The first kernels in which:
MAPS_ARE_NOT_LOCKED_MEMORY: Final = (5, 11)
CAP_BPF_MAY_COMPARE_POINTERS: Final = (6, 6)  # also 6.1.53, which a distribution's uname may hide

WHOLE_UID_MAP: Final = ["0", "0", "4294967295"]


@functools.cache
def needs_perfmon() -> bool:
    """An older verifier lets only CAP_PERFMON check a frame's length. This asks it."""
    if KERNEL >= CAP_BPF_MAY_COMPARE_POINTERS:
        return False
    code = Assembler()
    code.load(Register.R2, 4, Register.R1, DATA)
    code.load(Register.R3, 4, Register.R1, DATA_END)
    code.do(Register.R0, "=", XDP_PASS)
    with code.when(Register.R2, ">", Register.R3):
        code.exit()
    code.exit()
    held = capabilities.current()
    stronger = capabilities.mask(["perfmon", "sys_admin"])
    capabilities.change(held._replace(effective=held.effective & ~stronger))
    try:
        os.close(bpf.load_program(code.finish(), 0))
    except OSError as error:  # any other error says that we may not even ask
        return error.errno == errno.EACCES or KERNEL < (6, 1)
    finally:
        capabilities.change(held)
    return False


def setup_capabilities() -> tuple[str, ...]:
    return ("net_raw", "net_admin", "bpf", *["perfmon"] * needs_perfmon())


def not_permitted(name: str, error: OSError) -> ResourceError:
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if capabilities.missing(setup_capabilities()):
        cause = f"a capability is missing. {capabilities.cure(setup_capabilities())}"
    elif Path("/proc/self/uid_map").read_text().split() != WHOLE_UID_MAP:
        cause = (
            "tiled runs in a user namespace, whose capabilities do not count for BPF. Run it in "
            'the host\'s (--userns=host for a container), or set provider = "socket".'
        )
    elif KERNEL < MAPS_ARE_NOT_LOCKED_MEMORY and limit != resource.RLIM_INFINITY:
        cause = (
            f"this kernel counts BPF maps against the locked-memory limit, which is {mib(limit)}. "
            "Set LimitMEMLOCK=infinity in the systemd unit (`ulimit -l unlimited` in a shell)."
        )
    else:
        cause = (
            f"tiled has every capability that it needs, yet the kernel says: {error.strerror}. "
            'Allow bpf(2) in the seccomp, SELinux or AppArmor profile, or set provider = "socket".'
        )
    return ResourceError(f"AF_XDP on {name} is not permitted: {cause}")
