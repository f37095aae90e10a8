"""Replaces this process with a program that has the library preloaded."""

import os
import re
import shutil
import signal
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Final

from elftools.common.exceptions import ELFError
from elftools.elf.elffile import ELFFile

from tiled.abi import protocol
from tiled.abi.protocol import Find
from tiled.client import control
from tiled.errors import NoDaemon, ResourceError
from tiled.exec import preload

CANNOT_RUN, NOT_FOUND = 126, 127  # as a shell's
GO_SECTIONS: Final = (".go.buildinfo", ".note.go.buildid")


def _why_unreached(path: str) -> str | None:
    """Why the library will not see this program's calls, if that can be told from its file."""
    facts = os.stat(path)
    if (facts.st_mode & 0o4000 and facts.st_uid != os.getuid()) or (
        facts.st_mode & 0o2000 and facts.st_gid != os.getgid()
    ):
        return "is set-user-ID or set-group-ID, and so loads no library of ours"
    with suppress(OSError):
        if os.getuid() and os.getxattr(path, "security.capability"):
            return "has file capabilities, and so loads no library of ours"
    with suppress(OSError, ELFError), open(path, "rb") as file:
        program = ELFFile(file)
        if any(program.get_section_by_name(name) for name in GO_SECTIONS):
            return "is a Go program, and makes its own system calls"
        if not any(each["p_type"] == "PT_INTERP" for each in program.iter_segments()):
            return "is linked statically, and makes its own system calls"
        if program.elfclass != 64:
            return "is a 32-bit program, and cannot load the library"
    return None


def _ask_daemon(run_dir: Path | None) -> tuple[Path, list[int]]:
    """Its folder and its configured ports. With no daemon, the program goes on with the kernel."""
    try:
        link, folder = control.connect(run_dir)
    except NoDaemon as error:
        print(f"tiled exec: {error} Until then, sockets stay with the kernel.", file=sys.stderr)
        return protocol.given_run_dir(run_dir) or protocol.SYSTEM_RUN_DIR, []
    link.close()
    # A daemon of another version refuses now, and says why.
    return folder, control.report(folder, Find(0)).get("ports", [])


def _loadable_library() -> bytes:
    path = preload.library()
    if re.search(r"[\s:]", str(path)) or os.statvfs(path).f_flag & os.ST_NOEXEC:
        raise ResourceError(
            f"a library cannot be preloaded from {path.parent}. Set TILED_CACHE_DIR to a folder "
            "with no space or colon in its path, on a file system that is not mounted noexec."
        )
    return bytes(path)


def _given_environment() -> dict[bytes, bytes]:
    """Python changes its own, for the locale's sake."""
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    return {name: value for name, _, value in (each.partition(b"=") for each in entries) if name}


def launch(command: Sequence[str], run_dir: Path | None, settings: Mapping[str, int]) -> int:
    """Returns only if the program cannot run, with the status that a shell would give."""
    folder, ports = _ask_daemon(run_dir)
    if not (path := shutil.which(command[0])):
        print(f"tiled: {command[0]!r} was not found, or this user cannot run it.", file=sys.stderr)
        return CANNOT_RUN if "/" in command[0] and os.path.exists(command[0]) else NOT_FOUND
    if cause := _why_unreached(path):
        print(
            f"tiled exec: {command[0]} {cause}. Its sockets stay with the kernel.", file=sys.stderr
        )
    environment = _given_environment()
    libraries = environment.get(b"LD_PRELOAD", b"").replace(b":", b" ").split()
    environment[b"LD_PRELOAD"] = b":".join(dict.fromkeys([*libraries, _loadable_library()]))
    environment[b"TILED_RUN_DIR"] = bytes(folder)
    environment[b"TILED_EXEC_NAME"] = protocol.abstract_name(folder).encode()
    environment[b"TILED_EXEC_PORTS"] = ",".join(map(str, ports)).encode()
    environment.setdefault(b"UV_USE_IO_URING", b"0")  # or libuv would wait round the library
    for name, value in settings.items():
        environment[f"TILED_EXEC_{name}".encode()] = b"%d" % value
    for ignored in signal.SIGPIPE, signal.SIGXFSZ:  # by Python, and an exec would keep that
        signal.signal(ignored, signal.SIG_DFL)
    try:
        os.execve(path, [*command], environment)
    except OSError as error:
        print(f"tiled: cannot run {command[0]!r}: {error.strerror}.", file=sys.stderr)
        return CANNOT_RUN
