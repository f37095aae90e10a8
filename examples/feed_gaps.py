"""A handler for Nasdaq's ITCH, on any number of lines, with no Python object for each message.

python examples/feed_gaps.py LINE...

A line is a channel's name, or a capture file. It ends with the day's last message, or the files.
"""

import sys
from contextlib import ExitStack, suppress
from pathlib import Path

import numpy as np

import tiled

HEAD = [("kind", "S1"), ("stock", ">u2"), ("tracking", ">u2"), ("time", "V6")]
EVENT = np.dtype([*HEAD, ("code", "S1")])
ORDER = np.dtype([*HEAD, ("order", ">u8"), ("side", "S1"), ("shares", ">u4")])

with ExitStack() as stack, suppress(EOFError):
    lines = [(tiled.open_pcap if Path(n).is_file() else tiled.attach)(n) for n in sys.argv[1:]]
    feed, shares = tiled.feed(map(stack.enter_context, lines), tiled.formats.MOLDUDP64), 0
    print("following", len(lines), "lines", flush=True)
    while True:
        messages = feed.recv_messages()
        while feed.gaps:
            print("gap: {1} from {0}".format(*feed.gaps.pop(0)), flush=True)
        kinds = messages.records("S1", short="zero")
        shares += messages[kinds == b"A"].records(ORDER)["shares"].sum(dtype=int)
        if b"C" in messages[kinds == b"S"].records(EVENT)["code"]:
            break
print(f"{shares} shares were offered, and {feed.stats()['missing']} messages are missing")
