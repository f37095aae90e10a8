"""Linux capabilities, by their short names ("net_raw"). Each thread has its own sets."""

import ctypes
import os
from collections.abc import Iterable
from typing import Final, NamedTuple

NAMES: Final = (  # in the order of their numbers, in linux/capability.h
    *("chown", "dac_override", "dac_read_search", "fowner", "fsetid", "kill", "setgid", "setuid"),
    *("setpcap", "linux_immutable", "net_bind_service", "net_broadcast", "net_admin", "net_raw"),
    *("ipc_lock", "ipc_owner", "sys_module", "sys_rawio", "sys_chroot", "sys_ptrace", "sys_pacct"),
    *("sys_admin", "sys_boot", "sys_nice", "sys_resource", "sys_time", "sys_tty_config", "mknod"),
    *("lease", "audit_write", "audit_control", "setfcap", "mac_override", "mac_admin", "syslog"),
    *("wake_alarm", "block_suspend", "audit_read", "perfmon", "bpf", "checkpoint_restore"),
)
_VERSION_3: Final = 0x20080522
_LOW: Final = 0xFFFFFFFF

_STARTED_AS_ROOT: Final = os.geteuid() == 0  # the daemon may have become its `user` since

_libc = ctypes.CDLL(None, use_errno=True)
_libc.prctl.argtypes = [ctypes.c_int, *[ctypes.c_ulong] * 4]


class Sets(NamedTuple):
    effective: int
    permitted: int
    inheritable: int


def mask(names: Iterable[str]) -> int:
    return sum({1 << NAMES.index(name) for name in names})


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def prctl(option: int, first: int = 0, second: int = 0) -> int:
    return _checked(_libc.prctl(option, first, second, 0, 0))


def current() -> Sets:
    words = (ctypes.c_uint32 * 6)()  # the low halves of the three sets, then the high ones
    _checked(_libc.capget((ctypes.c_uint32 * 2)(_VERSION_3), words))
    return Sets(*(words[index] | words[index + 3] << 32 for index in range(3)))


def change(sets: Sets) -> None:
    """The kernel also takes from the ambient set whatever is no longer inheritable."""
    words = (ctypes.c_uint32 * 6)(*(bits & _LOW for bits in sets), *(bits >> 32 for bits in sets))
    _checked(_libc.capset((ctypes.c_uint32 * 2)(_VERSION_3), words))


def missing(wanted: Iterable[str]) -> list[str]:
    """Those of the capabilities that this process lacks."""
    held = current().effective
    return [name for name in dict.fromkeys(wanted) if not held & mask([name])]


def spelled(names: Iterable[str]) -> str:
    return ", ".join(f"CAP_{name.upper()}" for name in dict.fromkeys(names))


def command_with(wanted: Iterable[str]) -> str | None:
    """The shell command that runs the daemon as this user, with these capabilities.

    There is none for root, which lacks one only if whatever started it has taken that away.
    """
    if os.geteuid() == 0:
        return None
    added = ",".join(f"+{name}" for name in dict.fromkeys(wanted))
    return (
        f'sudo setpriv --reuid="$(id -u)" --regid="$(id -g)" --init-groups --inh-caps={added} '
        f'--ambient-caps={added} "$(command -v tiled)" run'
    )


def cure(wanted: Iterable[str]) -> str:
    """The sentence that says how to run with all of these capabilities."""
    wanted = list(wanted)
    lacking = missing(wanted)
    if _STARTED_AS_ROOT:
        return (
            f"Whatever started tiled has taken away {spelled(lacking)}. Add that to "
            "CapabilityBoundingSet in the systemd unit, or with --cap-add for a container."
        )
    return (
        f"Grant {spelled(lacking)}: run tiled as root, from its systemd unit (see "
        f"AmbientCapabilities there), or with `{command_with(wanted)}`."
    )
