"""Channels inside `numba.njit` functions: pass one as an argument. See docs/consumers.md.

@njit(nogil=True)
def echo(channel):
    while True:
        channel.reply(channel.recv_batch())
"""

from typing import Final

import tiled.compiled.native.methods  # noqa: F401  (registers them with numba)
from tiled.client.numba_types import CHANNEL
from tiled.compiled.peers import Peer, peer

__all__ = ["Peer", "channel_type", "peer"]

channel_type: Final = CHANNEL  # for an explicit signature, or a jitclass's field
