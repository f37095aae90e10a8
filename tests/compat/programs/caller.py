"""Uses what server.py serves. Its arguments are what that printed."""

import random
import sys

import numpy as np

import tiled

address, descriptor = ("127.0.0.1", int(sys.argv[1])), sys.argv[2]
channel = tiled.bind(depth=4096)
with tiled.rpc.Client(channel, address, peer_timeout=60) as client:
    requests = [random.Random(size).randbytes(size) for size in (0, 1, 1456, 1457, 1_000_000)]
    assert client.call_many(1, requests) == [request[::-1] for request in requests]
    (raised,) = client.call_many(2, [b""], return_exceptions=True)
    assert isinstance(raised, tiled.rpc.RemoteError) and raised.name == "ZeroDivisionError"
    assert isinstance(client.call_many(3, [b""], return_exceptions=True)[0], tiled.rpc.NoHandler)

with tiled.segments.Importer(channel, address, peer_timeout=60) as importer:
    assert [(each.id, each.size) for each in importer.segments()] == [(7, 1 << 20)]
    assert importer.connect(7, b"sixteen bytes...").get(0, 8) == bytes(8)
    try:
        importer.connect(7, b"not the right key")
        sys.exit("a wrong key was taken")
    except tiled.AccessDenied:
        pass

with tiled.segments.connect(channel, descriptor, peer_timeout=60) as remote:
    there = remote.array(np.int64)
    with remote.barrier():
        there[:] = np.arange(1 << 17)
        remote.signal(b"filled")
    assert (there[::3] == np.arange(0, 1 << 17, 3)).all()
print("done")
