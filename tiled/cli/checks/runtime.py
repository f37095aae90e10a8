"""Checks of this Python and its security policy. A child tries what a daemon would do."""

import ctypes
import importlib
import mmap
import os
import subprocess
import sys
from collections.abc import Iterator

import msgspec

from tiled import libc
from tiled.children import command_for
from tiled.cli.checks.finding import Finding
from tiled.config import Config
from tiled.errors import ResourceError
from tiled.jit.folder import has_cache_folder
from tiled.worker.sandbox import close_sandbox

DAEMONS_MODULES = ("tiled.jit.build", "tiled.routing.mirror", "tiled.supervisor.serving.web")


def _python() -> Finding:
    try:
        for name in DAEMONS_MODULES:
            importlib.import_module(name)
    except (ImportError, OSError, AttributeError) as error:
        text = f"the daemon's libraries do not load ({error}). Install tiled again, with pip."
        return Finding("Python", "problem", text)
    versions = (f"{name} {sys.modules[name].__version__}" for name in ("numba", "llvmlite"))
    return Finding("Python", "ok", f"{sys.version.split()[0]}, with {' and '.join(versions)}")


def _system_calls() -> Finding:
    step = "call pidfd_open"
    try:
        os.close(libc.pidfd_open(os.getpid()))
        step = "call memfd_create"
        with open(libc.memfd_create("tiled-code"), "wb") as file:
            file.truncate(mmap.PAGESIZE)
            step, how = "map a memfd for execution", mmap.PROT_READ | mmap.PROT_EXEC
            mmap.mmap(file.fileno(), 0, mmap.MAP_PRIVATE, how).close()
    except OSError as error:
        text = (
            f"this process cannot {step}: {error.strerror}. tiled needs Linux 5.10, and a "
            "seccomp, SELinux or AppArmor profile that allows this."
        )
        return Finding("system calls", "problem", text)
    return Finding("system calls", "ok", "compiled code can be mapped, and workers watched")


def _sandbox() -> Finding:
    try:
        ctypes.CDLL("libseccomp.so.2")
        cure = None
    except OSError:
        cure = "sudo apt install libseccomp2"
    try:
        close_sandbox((), ())
    except ResourceError as error:
        return Finding("sandbox", "problem", str(error), cure)
    return Finding("sandbox", "ok", "a worker can close it")


def main() -> None:
    checks = _python, _system_calls, *[_sandbox] * ("sandbox" in sys.argv)
    os.write(1, msgspec.json.encode([check() for check in checks]))
    os._exit(0)  # a teardown needs more than the sandbox allows


def examine(config: Config) -> Iterator[Finding]:
    command = command_for(__name__, *["sandbox"] * config.daemon.sandbox)
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        text = f"a trial process ended with status {done.returncode}: {done.stderr.strip()[-500:]}"
        yield Finding("Python", "problem", text)
    else:
        yield from msgspec.json.decode(done.stdout, type=list[Finding])
    if not config.daemon.sandbox:
        yield Finding("sandbox", "advice", "it is off. Remove sandbox = false from [daemon].")
    if has_cache_folder():
        yield Finding("compile cache", "ok", "this user has a private folder for it")
    else:
        text = (
            "there is no private folder for it. Set TILED_CACHE_DIR to one that only this user "
            "can write, below folders that only this user and root can write."
        )
        yield Finding("compile cache", "problem", text)
