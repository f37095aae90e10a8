"""Our end of a socket's rings."""

import socket
from typing import Final

from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.providers.xdp.layout import Descriptor, Ring

DONT_WAIT: Final = int(socket.MSG_DONTWAIT)
INDEX_MASK: Final = 0xFFFFFFFF


@inline
def waiting(ring: Ring) -> int:
    """How many entries the kernel has put in. The acquire makes them, and their frames, ours."""
    return (raw.load32_acquire(ring.producer) - ring.position) & INDEX_MASK


@inline
def untaken(ring: Ring) -> int:
    """How many of our entries the kernel has yet to read."""
    return (ring.position - raw.load32_once(ring.consumer)) & INDEX_MASK


@inline
def next_descriptor(ring: Ring) -> Descriptor:
    ring.position += 1
    return Descriptor.at(ring.entries, (ring.position - 1) & ring.mask)
