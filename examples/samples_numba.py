"""Assemble a digitiser's packets into an array. A numba function says where each goes.

python examples/samples_numba.py CHANNEL SAMPLES OUTPUT.npy

A packet is the index of its first sample, as a big-endian 64-bit number, and then 500
little-endian 16-bit samples. Packets may come out of order, twice, or not at all.
"""

import sys

import numpy as np
from numba import njit

import tiled

HEADER, PER_PACKET, PACKETS = 8, 500, 50
PER_BLOCK = PER_PACKET * PACKETS


@njit
def place(payload):
    first = 0
    for byte in payload[:HEADER]:
        first = first << 8 | byte
    if first % PER_PACKET:
        return -1, 0, 0  # not one of ours
    return first // PER_BLOCK, first % PER_BLOCK // PER_PACKET, HEADER


name, length, output = sys.argv[1:]
samples = np.zeros(int(length), np.int16)
with tiled.attach(name) as channel:
    blocks = tiled.assemble(channel, place, PACKETS, 2 * PER_PACKET, timeout=2.0)
    print("assembling on port", channel.ports[0], flush=True)
    tiled.wait([channel])  # the quiet seconds count from the first packet on
    for block in blocks:
        part = samples[block.index * PER_BLOCK :][:PER_BLOCK]
        part[:] = block.data.view("<i2").ravel()[: len(part)]
np.save(output, samples)
print("{placed} packets, {missing} missing".format(**blocks.stats()))
