"""Finds machine code in the cache, or has it built."""

import fcntl
import functools
import hashlib
import json
import logging
import os
import stat
import sys
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final, NamedTuple

from tiled.children import command_for
from tiled.errors import ResourceError
from tiled.jit.loader import Library
from tiled.jit.machine import ARCH, ARCHES

log = logging.getLogger("tiled")

GENERIC_CPU: Final = "generic"


def digest_of(file: str) -> str:
    try:
        return hashlib.sha256(Path(file).read_bytes()).hexdigest()
    except OSError:
        return ""


class Build(NamedTuple):
    sources: dict[str, str]  # the digest of every file of ours that the compiler imported
    exports: dict[str, int]  # how many arguments each takes
    code: bytes

    def to_bytes(self) -> bytes:
        body = json.dumps([self.sources, self.exports]).encode() + b"\n" + self.code
        return hashlib.sha256(body).digest() + body

    @classmethod
    def read(cls, path: Path) -> "Build | None":
        """The build in `path`, unless it is missing, damaged or older than its source."""
        try:
            content = path.read_bytes()
        except OSError:
            return None
        if hashlib.sha256(content[32:]).digest() != content[:32]:
            return None
        header, _, code = content[32:].partition(b"\n")
        sources, exports = json.loads(header)
        fresh = all(digest_of(file) == digest for file, digest in sources.items())
        return cls(sources, exports, code) if fresh else None


def _candidates() -> Iterator[Path]:
    for variable in ("TILED_CACHE_DIR", "CACHE_DIRECTORY"):
        if os.environ.get(variable):
            yield Path(os.environ[variable])
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if home.is_absolute() and home.parent.is_dir() and home.parent.stat().st_uid == os.geteuid():
        yield home / "tiled"
    yield Path(os.environ.get("TMPDIR") or "/tmp") / f"tiled-cache-{os.geteuid()}"


def cache_folder() -> Path:
    """The first folder that we can write and nobody else can: its files get executed."""
    for folder in _candidates():
        try:
            folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            owners = {folder.lstat().st_uid, folder.stat().st_uid}
            shared = folder.stat().st_mode & (stat.S_IWGRP | stat.S_IWOTH)
        except OSError:
            continue
        if owners <= {os.geteuid(), 0} and not shared and os.access(folder, os.W_OK):
            return folder
    raise ResourceError(
        "there is no private folder for compiled code. "
        "Set TILED_CACHE_DIR to a folder that only this user can write."
    )


@functools.cache
def _cpu() -> tuple[str, str]:
    """The LLVM name of the CPU to compile for (empty for this one), and its key in the cache."""
    if named := os.environ.get("TILED_CPU"):
        return named, named
    try:
        with open("/proc/cpuinfo") as lines:
            return "", next(line for line in lines if line.startswith(("flags", "Features")))
    except (OSError, StopIteration):
        return GENERIC_CPU, GENERIC_CPU


def _compile(module: str, options: dict[str, str], arch: str, path: Path) -> None:
    import subprocess  # slow to import, and a warm start does not need it

    log.warning("compiling %s for this CPU; later starts use the cache in %s", module, path.parent)
    began = time.monotonic()
    request = {
        "module": module,
        "options": options,
        "assembly": arch,
        "cpu": _cpu()[0],
        "path": [str(Path(__file__).parents[2]), *sys.path],
        "output": str(path.with_suffix(".new")),
    }
    environment = {name: value for name, value in os.environ.items() if "NUMBA_" not in name}
    done = subprocess.run(
        command_for("tiled.jit.build"),
        input=json.dumps(request),
        env={**environment, "NUMBA_OPT": "0", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise ResourceError(f"cannot compile {module} into {path.parent}:\n{done.stderr[-6000:]}")
    path.with_suffix(".new").replace(path)
    log.info("compiled %s in %.1f s", module, time.monotonic() - began)


def _build(module: str, options: dict[str, str], arch: str = "") -> Build:
    if ARCH not in ARCHES:
        raise ResourceError(f"tiled runs on {' and '.join(ARCHES)}, and this machine is {ARCH}.")
    key = json.dumps([__file__, options, arch, ARCH, _cpu()[1]], sort_keys=True)
    path = cache_folder() / f"{module}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.bin"
    while (build := Build.read(path)) is None:
        with open(path.with_suffix(".lock"), "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # another process may be compiling the same
            if Build.read(path) is None:
                _compile(module, options, arch, path)
    return build


def warm(module: str, **options: str) -> None:
    """Make sure that the cache holds `module`, without loading it."""
    _build(module, options)


@functools.cache
def load(module: str, **options: str) -> Library:
    """The exports of a compiled module. It reads `options` from `tiled.jit.compiled.options`."""
    build = _build(module, options)
    return Library(build.code, build.exports)


def assembly(module: str, arch: str = ARCH, **options: str) -> str:
    """What `module` compiles to on `arch`, as text."""
    return _build(module, options, arch).code.decode()
