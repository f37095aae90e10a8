"""Finds machine code in the install or in the cache, or has it built."""

import fcntl
import hashlib
import importlib.util
import json
import logging
import os
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tiled.children import command_for
from tiled.errors import ConfigError, ResourceError
from tiled.jit import prebuilt
from tiled.jit.artifact import REFUSED, Build, digest_of
from tiled.jit.folder import cache_folder, installed_folder
from tiled.jit.lazy import once
from tiled.jit.loader import Library
from tiled.jit.machine import ARCH, ARCHES, GENERIC_CPU, cpu_features

log = logging.getLogger("tiled")


@once
def _compilers() -> list[str]:
    """Stands for the versions of Python, numba and llvmlite, and imports none of them.

    `importlib.metadata` would add 25 ms to the start of every consumer.
    """
    versions = [sys.implementation.cache_tag]
    for name in "numba", "llvmlite":
        spec = importlib.util.find_spec(name)
        if not spec or not spec.origin:
            raise ResourceError(
                f"tiled has to compile, and {name} is not installed. A consumer needs no compiler "
                "if tiled was installed by pip without -e, and TILED_CPU is not set. A daemon "
                "does: install tiled again, without --no-deps."
            )
        versions.append(digest_of(str(Path(spec.origin).with_name("_version.py"))))
    return versions


@once
def _cpu() -> tuple[str, str]:
    """The LLVM name of the CPU to compile for (empty for this one), and its key in the cache."""
    if named := os.environ.get("TILED_CPU"):
        return named, named
    return ("", features) if (features := cpu_features()) else (GENERIC_CPU, GENERIC_CPU)


def compile_for(
    cpus: Sequence[str], module: str, options: dict[str, str], arch: str
) -> list[Build]:
    """One build for each of those LLVM CPUs, from one translation."""
    import subprocess  # slow to import, and a warm start does not need it

    began = time.monotonic()
    request = {
        "module": module,
        "options": options,
        "assembly": arch,
        "cpus": cpus,
        "path": [str(Path(__file__).parents[2]), *sys.path],
    }
    environment = {name: value for name, value in os.environ.items() if "NUMBA_" not in name}
    done = subprocess.run(
        command_for("tiled.jit.build"),
        input=json.dumps(request).encode(),
        env={**environment, "NUMBA_OPT": "0", "OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
    )
    if done.returncode == REFUSED:
        raise ConfigError(os.fsdecode(done.stdout))
    if done.returncode:
        said = done.stderr[-6000:].decode(errors="replace")
        raise ResourceError(f"cannot compile {module}:\n{said}")
    log.info("compiled %s in %.1f s", module, time.monotonic() - began)
    return [Build.from_bytes(bytes.fromhex(line)) for line in done.stdout.decode().split()]


def _compile(module: str, options: dict[str, str], arch: str) -> bytes:
    return compile_for([_cpu()[0]], module, options, arch)[0].to_bytes()


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keeps out other threads and other processes."""
    with open(path, "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(lock, fcntl.LOCK_UN)  # a fork's copy of the descriptor would keep it


def _store(path: Path, content: bytes) -> None:
    new = path.with_suffix(".new")
    try:
        new.write_bytes(content)
        new.replace(path)
    except FileNotFoundError:
        log.warning("%s was removed meanwhile, so the next start compiles again", path.parent)
    except OSError as error:
        raise ResourceError(
            f"cannot store compiled code in {path.parent}: {error.strerror}. "
            "Make room there, or set TILED_CACHE_DIR to another folder."
        ) from error


def _build(module: str, options: dict[str, str], arch: str = "") -> Build:
    if ARCH not in ARCHES:
        raise ResourceError(f"tiled runs on {' and '.join(ARCHES)}, and this machine is {ARCH}.")
    if not (options or arch or os.environ.get("TILED_CPU")) and (build := prebuilt.find(module)):
        return build
    key = json.dumps([__file__, options, arch, ARCH, _cpu()[1], _compilers()], sort_keys=True)
    name = f"{module}-{hashlib.sha256(key.encode()).hexdigest()[:16]}.bin"
    if (installed := installed_folder()) and (build := Build.read(installed / name)):
        return build
    while True:
        path = cache_folder() / name
        if build := Build.read(path):
            return build
        with ExitStack() as stack:
            try:
                stack.enter_context(_locked(path.with_suffix(".lock")))
            except FileNotFoundError:  # the folder has just been removed
                continue
            if build := Build.read(path):  # whoever held the lock has compiled it
                return build
            log.warning(
                "compiling %s for this CPU; later starts use the cache in %s", module, path.parent
            )
            content = _compile(module, options, arch)
            _store(cache_folder() / name, content)
            return Build.from_bytes(content)


def warm(module: str, **options: str) -> Build:
    """Make sure that `load` will not have to compile `module`, as its sources are now."""
    return _build(module, options)


@once
def load(module: str, **options: str) -> Library:
    """The exports of a compiled module. It reads `options` from `tiled.jit.compiled.options`."""
    build = _build(module, options)
    return Library(build.code, build.exports)


def assembly(module: str, arch: str = ARCH, **options: str) -> str:
    """What `module` compiles to on `arch`, as text."""
    return _build(module, options, arch).code.decode()
