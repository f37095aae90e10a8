"""Serves calls and one segment, until its input ends. Prints its port and a descriptor."""

import sys

import numpy as np

import tiled

channel = tiled.bind(depth=4096)
with tiled.rpc.Server(channel) as server, tiled.segments.Exporter(server) as exporter:
    server.handler(1)(lambda request: request[::-1])
    server.handler(2)(lambda _: 1 // 0)
    memory = np.zeros(1 << 17, np.int64)
    segment = exporter.create(memory).publish(7, {"127.0.0.1": "rw"}, key=b"sixteen bytes...")
    segment.on_signal(lambda note, _: print(note.decode(), memory.sum()), ["127.0.0.1"])
    server.start()
    print(channel.ports[0], segment.descriptor("127.0.0.1"))
    sys.stdin.read()
