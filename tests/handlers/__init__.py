"""Handlers, in real tiles and on captures. The oracles are a model in plain Python, and chronyd."""

import os
import shutil
from functools import cache
from pathlib import Path

from tiled.jit.folder import cache_folder

EXAMPLES = Path(__file__).parents[2] / "examples"


@cache
def installed(source):
    """A copy that nobody else can write, whatever the clone's modes are. It stays compiled."""
    folder = cache_folder() / "test-handlers"
    folder.mkdir(mode=0o700, exist_ok=True)
    copy = folder / Path(source).name
    if not copy.exists() or copy.read_bytes() != Path(source).read_bytes():
        Path(shutil.copyfile(source, new := folder / f"{os.getpid()}.new")).chmod(0o600)
        new.replace(copy)
    return copy
