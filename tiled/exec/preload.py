"""Builds the library that `tiled exec` preloads. Its source starts at `library/library.c`."""

import hashlib
import os
import shlex
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import Final

from tiled.errors import ResourceError
from tiled.jit.folder import cache_folder, installed_folder

SOURCE: Final = Path(__file__).resolve().with_name("library")
INCLUDE: Final = SOURCE.parents[1] / "include"
PREBUILT: Final = "libtiled-exec-{}.so"
OPTIONS: Final = ("-std=gnu11", "-O2", "-g", "-shared", "-fPIC", "-fvisibility=hidden", "-pthread")


def _file_name(compiler: str) -> str:
    digest = hashlib.sha256(os.fsencode(" ".join((compiler, *OPTIONS, os.uname().machine))))
    for path in sorted([*SOURCE.glob("*.[ch]"), *INCLUDE.rglob("*.h")]):
        digest.update(path.read_bytes())
    return PREBUILT.format(digest.hexdigest()[:16])


def _compile(compiler: str, target: Path) -> None:
    words = shlex.split(compiler)
    if not words or not shutil.which(words[0]):
        raise ResourceError(
            f"`tiled exec` builds a small library on first use, and there is no compiler "
            f"{compiler!r}. Install one (on Debian: apt install gcc libc6-dev), or name it in CC."
        )
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        built = Path(folder, target.name)
        command = [*words, *OPTIONS, f"-I{INCLUDE}", f"{SOURCE}/library.c", f"-o{built}", "-ldl"]
        done = subprocess.run(command, capture_output=True, text=True, errors="replace")
        if done.returncode:
            raise ResourceError(
                f"{compiler} cannot build the library of `tiled exec`. It needs the C library's "
                f"headers (on Debian: apt install libc6-dev). It said:\n{done.stderr[-3000:]}"
            )
        built.replace(target)


def library() -> Path:
    """The installed one, or one from the cache, where it is built if need be."""
    compiler = os.environ.get("CC") or "cc"
    name = _file_name(compiler)
    if (installed := installed_folder()) and (installed / name).exists():
        return installed / name
    path = cache_folder() / name
    if not path.exists():
        _compile(compiler, path)
    return path
