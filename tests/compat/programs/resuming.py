"""A consumer with the name in its argument. For each line of input, it reads that many packets."""

import sys

import tiled

with tiled.attach("test", name=sys.argv[1], reconnect=None) as channel:
    print("attached")
    for line in sys.stdin:
        payloads = [channel.recvfrom(timeout=60)[0].decode() for _ in range(int(line))]
        print(*payloads, f"lost={channel.lost}")
    print(f"outages={channel.outages}")
