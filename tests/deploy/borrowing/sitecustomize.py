"""Spares `tiled compile` twenty minutes in the guest. It is on PYTHONPATH while a test installs.

The code comes from scripts/test-vm's cache, which holds what the same sources compiled to outside
the guest, for the same CPU. `tiled compile` does the rest for real.
"""

import os
import sys
from pathlib import Path

CHECKOUT = str(Path(__file__).parents[3])


def borrow():
    from tiled.jit import cache

    installed = str(Path(cache.__file__).parents[2])

    def find(module, options, *_):
        needed = [f"{installed}/{name.replace('.', '/')}.py" for name in options.values()]
        for path in Path(os.environ["TILED_CACHE_DIR"]).glob(f"{module}-*.bin"):
            build = cache.Build.from_bytes(path.read_bytes())
            moved = {file.replace(CHECKOUT, installed): sum for file, sum in build.sources.items()}
            is_same = all(cache.digest_of(file) == digest for file, digest in moved.items())
            if is_same and all(file in moved for file in needed) and build.code[:4] == b"\x7fELF":
                return build._replace(sources=moved).to_bytes()
        raise AssertionError(f"scripts/test-vm has not compiled {module} with {options}")

    cache._compile = find


if sys.orig_argv[-1] == "compile":
    borrow()
