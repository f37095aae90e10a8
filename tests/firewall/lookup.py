"""Compiled: a tile's look-up of a peer, for a test to call."""

from tiled.jit.compiled import export
from tiled.wire.peers import lists_peer


@export
def is_listed(
    table: int, key: int, high: int, low: int, peer_high: int, peer_low: int, ports: int
) -> bool:
    return lists_peer(table, key, (high, low), (peer_high, peer_low), ports, True)
