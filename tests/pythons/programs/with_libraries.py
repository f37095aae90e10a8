"""Remote memory over rpc, and a feed: the other code that a wheel brings."""

import struct

import tiled

with tiled.bind(address="127.0.0.1") as near, tiled.bind(address="127.0.0.1") as far:
    with tiled.segments.Exporter(far) as exporter:
        segment = exporter.create(bytearray(b"abc")).publish(1, {"127.0.0.1": "r"})
        with tiled.segments.connect(near, segment.descriptor("127.0.0.1")) as remote:
            assert remote.get(0, 3) == b"abc"

with tiled.bind(address="127.0.0.1") as line:
    feed = tiled.feed(line, tiled.formats.MOLDUDP64)
    line.sendto(struct.pack(">10sQHH2s", b"day", 1, 1, 2, b"hi"), ("127.0.0.1", line.ports[0]))
    assert feed.recv_messages(timeout=60).payloads() == [b"hi"]
