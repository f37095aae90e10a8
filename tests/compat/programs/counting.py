"""With no argument, serves and counts how often each call runs. With a port, makes the calls."""

import sys
from collections import Counter

import tiled

channel, runs = tiled.bind(depth=4096), Counter()
if len(sys.argv) > 1:
    window = tiled.rpc.wire.MAX_WINDOW  # the widest that this end knows
    address = "127.0.0.1", int(sys.argv[1])
    with tiled.rpc.Client(channel, address, window=window, peer_timeout=60) as client:
        requests = [b"%d" % number for number in range(5000)]
        assert client.call_many(1, requests) == requests
        print(client.stats().get("packed", 0), "packed")
else:
    with tiled.rpc.Server(channel, window=tiled.rpc.wire.MAX_WINDOW) as server:
        server.handler(1)(lambda request: runs.update([request]) or request)
        server.start()
        print(channel.ports[0])
        sys.stdin.read()
        packed = server.stats().get("packed", 0)
        print(f"{len(runs)} ran, {max(runs.values())} time at most, {packed} packed")
