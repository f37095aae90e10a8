"""A multicast feed handler that finds gaps in sequence numbers, with no Python object per packet.

python examples/feed_gaps.py GROUP PORT INTERFACE

Each packet starts with HEADER. One with the kind END stops the program.
"""

import sys

import numpy as np

import tiled

HEADER = np.dtype([("sequence", ">u8"), ("kind", "u1")])
END = ord("E")


def follow(channel):
    highest, received, missed, late = None, 0, 0, 0
    while True:
        batch = channel.recv_batch(4096)
        headers = batch.records(HEADER, short="zero")[batch.lengths >= HEADER.itemsize]
        if not len(headers):
            continue
        numbers = headers["sequence"].astype(np.int64)
        # The highest number before each packet. So a late or repeated one opens no new gap.
        seen = np.maximum.accumulate(np.r_[numbers[0] - 1 if highest is None else highest, numbers])
        steps, highest = numbers - seen[:-1], seen[-1]
        for index in np.flatnonzero(steps > 1):
            print(f"gap: {seen[index] + 1} to {numbers[index] - 1}", flush=True)
        received += len(numbers)
        missed += (steps[steps > 1] - 1).sum()
        late += np.count_nonzero(steps < 1)
        if (headers["kind"] == END).any():
            return received, missed, late


group, port, interface = sys.argv[1:]
with tiled.bind(int(port), groups=[group], interface=interface) as feed:
    print("joined", group, flush=True)
    received, missed, late = follow(feed)
    print(f"{received} received, {missed} in gaps, {late} late, {feed.lost} lost in our ring")
