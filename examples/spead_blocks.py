"""Four antennas' SPEAD heaps of 8 KiB, as blocks. python examples/spead_blocks.py CHANNEL FOLDER"""

import sys

import numpy as np

import tiled

heaps = tiled.formats.spead(time=0x1600, step=4096, source=0x4101, sources=4)
with tiled.attach(sys.argv[1]) as channel:
    blocks = tiled.assemble(channel, heaps, packets=64)
    print("waiting for heaps, until each antenna has sent its stop", flush=True)
    for block in blocks:
        np.savez(f"{sys.argv[2]}/{block.index:012}", data=block.data, present=block.present)
    print(blocks.stats())
