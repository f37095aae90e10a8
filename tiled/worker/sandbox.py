"""What a worker may still do once it is set up: few capabilities, and few system calls."""

import ctypes
import errno
import logging
import mmap
import os
import signal
import termios
import threading
from collections.abc import Callable, Iterable
from typing import Any, Final

from tiled.errors import ResourceError
from tiled.host import capabilities

log = logging.getLogger("tiled")

VIOLATION_STATUS: Final = 128 + signal.SIGSYS

ALLOWED: Final = (
    # Descriptors that it already has, or is sent.
    *("read", "readv", "pread64", "write", "writev", "pwrite64", "lseek", "close", "dup", "fcntl"),
    *("fstat", "newfstatat", "statx", "stat", "lstat", "fstatfs", "flock", "getcwd"),
    *("recvfrom", "recvmsg", "recvmmsg", "sendto", "sendmsg", "sendmmsg", "shutdown"),
    *("getsockopt", "setsockopt", "getsockname", "getpeername"),
    # Waiting and waking.
    *("epoll_create1", "epoll_ctl", "epoll_wait", "epoll_pwait", "epoll_pwait2", "eventfd2"),
    *("poll", "ppoll", "select", "pselect6", "futex", "sched_yield", "restart_syscall"),
    *("nanosleep", "clock_nanosleep", "clock_gettime", "clock_getres", "gettimeofday", "time"),
    # Memory.
    *("brk", "munmap", "mremap", "madvise", "mbind"),
    # Its own threads and signals.
    *("exit", "exit_group", "getpid", "getppid", "gettid", "getuid", "geteuid", "getrandom"),
    *("getrusage", "getcpu", "sched_getaffinity", "set_robust_list", "rseq", "capget", "capset"),
    *("rt_sigaction", "rt_sigprocmask", "rt_sigreturn", "sigaltstack"),
)

# The C library and Python's tracebacks try these by themselves, and do without.
REFUSED: Final = {
    **dict.fromkeys(("open", "openat", "readlink", "readlinkat"), errno.EACCES),
    "clone3": errno.ENOSYS,  # a filter cannot read its flags; the C library then uses clone
}

_WORD: Final = 0xFFFFFFFF
_CLONE_THREAD: Final = 0x10000
_PR_SET_NAME, _PR_GET_NAME = 15, 16
_SIOCETHTOOL: Final = 0x8946
_IOCTL_FAMILY, _RDMA_IOCTLS = 0xFF00, 0x1B00
_BPF_MAP_UPDATE_ELEM, _BPF_MAP_DELETE_ELEM = 2, 3
_SA_SIGINFO: Final = 4
_SI_SYSCALL_OFFSET: Final = 24

Condition = tuple[int, int, int]  # an argument's number, a mask, and the value under the mask


def _one_of(argument: int, *values: int) -> list[Condition]:
    return [(argument, _WORD, value) for value in values]


def _conditions(asked: set[str]) -> dict[str, list[Condition]]:
    """Calls that are allowed only in part: when one of their conditions holds."""
    harmless = termios.FIONBIO, termios.FIONREAD, termios.FIOCLEX, termios.TCGETS, _SIOCETHTOOL
    conditions = {
        "mmap": [(2, mmap.PROT_EXEC, 0)],
        "mprotect": [(2, mmap.PROT_EXEC, 0)],
        "clone": [(0, _CLONE_THREAD, _CLONE_THREAD)],
        "tgkill": _one_of(0, os.getpid()),
        "kill": _one_of(0, os.getpid()),
        "prctl": _one_of(0, _PR_SET_NAME, _PR_GET_NAME),
        "ioctl": _one_of(1, *harmless),
    }
    if "ioctl" in asked:
        conditions["ioctl"].append((1, _IOCTL_FAMILY, _RDMA_IOCTLS))
    if "bpf" in asked:
        conditions["bpf"] = _one_of(0, _BPF_MAP_UPDATE_ELEM, _BPF_MAP_DELETE_ELEM)
    return conditions


_Handler = ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_void_p, ctypes.c_void_p)
_installed: list[Any] = []  # keeps the handler's code alive


class _SignalAction(ctypes.Structure):
    _fields_ = (
        ("handler", _Handler),
        ("mask", ctypes.c_ulong * 16),
        ("flags", ctypes.c_int),
        ("restorer", ctypes.c_void_p),
    )


def _report_violations(name_of: Callable[[int], str]) -> None:
    """Python's own handlers run later, on the main thread, and are not told which call it was."""

    def report(_signal: int, info: int, _context: int) -> None:
        try:
            log.critical(
                "sandbox violation: thread %s made the system call %s, so the worker ends. This "
                "is a bug or an attack. To run without the sandbox, set sandbox = false in "
                "[daemon].",
                threading.current_thread().name,
                name_of(ctypes.c_int.from_address(info + _SI_SYSCALL_OFFSET).value),
                stack_info=True,
                stacklevel=2,
            )
        finally:
            os._exit(VIOLATION_STATUS)

    action = _SignalAction(handler=_Handler(report), flags=_SA_SIGINFO)
    _installed.append(action)
    ctypes.CDLL(None).sigaction(signal.SIGSYS, ctypes.byref(action), None)


def _keep_in_this_thread(names: Iterable[str]) -> None:
    kept = capabilities.current().permitted & capabilities.mask(names)
    capabilities.change(capabilities.Sets(kept, kept, 0))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGSYS])  # or a violation dies unnamed


def drop_thread_capabilities() -> None:
    """For a tile's thread, before its loop."""
    _keep_in_this_thread(())


def close_sandbox(keep_capabilities: Iterable[str], system_calls: Iterable[str]) -> None:
    """Keep only those capabilities in this thread, and filter the calls of every thread.

    No file opens afterwards, so every module must have been imported.
    """
    way_out = "or set sandbox = false in [daemon]."
    try:
        import pyseccomp as seccomp
    except (ImportError, OSError, RuntimeError) as error:
        raise ResourceError(
            f"the sandbox needs libseccomp ({error}). Install it (`apt install libseccomp2`, "
            f"`dnf install libseccomp`), {way_out}"
        ) from error

    def name_of(number: int) -> str:
        try:
            return str(seccomp.resolve_syscall(seccomp.Arch.NATIVE, number).decode())
        except ValueError:
            return f"number {number}"

    rules = seccomp.SyscallFilter(seccomp.TRAP)
    try:
        rules.set_attr(seccomp.Attr.ACT_BADARCH, seccomp.KILL_PROCESS)
        rules.set_attr(seccomp.Attr.CTL_TSYNC, 1)
    except OSError as error:  # libseccomp has asked the kernel what it supports
        raise ResourceError(
            f"the sandbox cannot use seccomp(2) here ({error.strerror}). "
            f"Allow that call in the profile that tiled runs under, {way_out}"
        ) from error

    def add(action: int, name: str, *arguments: Any) -> None:
        number = seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)
        if number >= 0:  # not every CPU has every call, nor does every libseccomp know it
            rules.add_rule(action, number, *arguments)

    asked = set(system_calls)
    conditions = _conditions(asked)
    for name in {*ALLOWED, *asked} - conditions.keys():
        add(seccomp.ALLOW, name)
    for name, alternatives in conditions.items():
        for argument, mask, value in alternatives:
            add(seccomp.ALLOW, name, seccomp.Arg(argument, seccomp.MASKED_EQ, mask, value))
    for name in REFUSED.keys() - asked:
        add(seccomp.ERRNO(REFUSED[name]), name)
    # The C library forks with its allocator locked, where a report would hang.
    add(seccomp.ERRNO(errno.EPERM), "clone", seccomp.Arg(0, seccomp.MASKED_EQ, _CLONE_THREAD, 0))

    _report_violations(name_of)
    _keep_in_this_thread(keep_capabilities)
    try:
        rules.load()
    except OSError as error:
        raise ResourceError(
            f"the kernel refuses the sandbox's filter ({error.strerror}). "
            f"Use a kernel with CONFIG_SECCOMP_FILTER, {way_out}"
        ) from error
