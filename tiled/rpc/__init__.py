"""Calls over a channel: each runs at most once, whatever the network does. See docs/rpc.md.

`client` and `server` are the Python half, which `endpoint` joins to the compiled half. Start
reading that at `native.engine`.
"""

from tiled.rpc.client import Client
from tiled.rpc.errors import NoHandler, PeerDead, PeerRestarted, ReadFailed, RemoteError, RpcError
from tiled.rpc.server import Server
from tiled.rpc.wire import MAX_MESSAGE

__all__ = [
    "MAX_MESSAGE",
    "Client",
    "NoHandler",
    "PeerDead",
    "PeerRestarted",
    "ReadFailed",
    "RemoteError",
    "RpcError",
    "Server",
]
