"""Assemble a digitiser's packets into an array, in a numba function that never returns to Python.

python examples/samples_numba.py CHANNEL SAMPLES OUTPUT.npy

A packet is the index of its first sample, as a big-endian 64-bit number, and then little-endian
16-bit samples. Packets may come in any order, twice, or not at all.
"""

import sys

import numpy as np
from numba import njit

import tiled

HEADER = 8
QUIET_SECONDS = 2.0


@njit(nogil=True)
def assemble(channel, samples, is_filled):
    """Returns how many samples are missing, once none is or the sender has gone quiet."""
    missing = len(samples)
    while missing:
        batch = channel.recv_batch(1024, QUIET_SECONDS if missing < len(samples) else np.inf)
        if not len(batch):
            break
        for index in range(len(batch)):
            count = (batch.length(index) - HEADER) // 2
            first = batch.read_be(index, np.int64) if count > 0 else -1
            if not 0 <= first <= len(samples) - count:
                continue  # not one of ours
            for at in range(count):
                samples[first + at] = batch.read(index, np.int16, HEADER + 2 * at)
                missing -= not is_filled[first + at]
                is_filled[first + at] = True
    return missing


name, length, output = sys.argv[1:]
samples, is_filled = np.zeros(int(length), np.int16), np.zeros(int(length), np.bool_)
with tiled.attach(name) as channel:
    assemble(channel, samples[:0], is_filled[:0])  # compiles now, and not while packets wait
    print("assembling on port", channel.ports[0], flush=True)
    missing = assemble(channel, samples, is_filled)
np.save(output, samples)
print(f"{len(samples) - missing} samples, {missing} missing")
