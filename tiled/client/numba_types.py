"""The numba types of a channel and a batch. `tiled.compiled` gives them their meaning.

The index that numba keeps for a user's `cache=True` function names these two classes by this
module's path. It cannot be read if they move.
"""

import hashlib
from pathlib import Path
from typing import Final

from numba import types

_INLINED_FROM: Final = ("abi", "client", "compiled", "jit", "ring", "wire")


def _revision() -> str:
    """In the types' names, so that numba's cache misses once the code that it inlined changes."""
    folders = (Path(__file__).parents[1] / each for each in _INLINED_FROM)
    sources = b"".join(path.read_bytes() for each in folders for path in sorted(each.rglob("*.py")))
    return hashlib.sha256(sources).hexdigest()[:12]


_REVISION: Final = _revision()


class ChannelType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(f"tiled.Channel({_REVISION})")


class BatchType(types.Type):  # type: ignore[misc]
    """Plain words, so that reading a packet counts no references."""

    def __init__(self) -> None:
        super().__init__(f"tiled.compiled.Batch({_REVISION})")


CHANNEL, BATCH = ChannelType(), BatchType()
