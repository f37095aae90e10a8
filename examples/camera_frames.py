"""A GigE Vision camera's images, with 8 bits a pixel. A numba function says where each packet goes.

python examples/camera_frames.py CHANNEL|CAPTURE WIDTH HEIGHT PIXELS_A_PACKET FOLDER

Start the camera with its own tools, and point it at the channel. A packet has GevSCPSPacketSize
less 36 bytes of pixels, or less 48 with extended ids. An image is a leader, such packets, of which
the last is short, and a trailer.
"""

import os
import sys

import numpy as np
from numba import njit

import tiled

name, folder = sys.argv[1], sys.argv[5]
width, height, per_packet = map(int, sys.argv[2:5])
PIXELS, EXTENDED = 3, 0x80


@njit
def number(field):
    value = 0
    for byte in field:
        value = value << 8 | byte
    return value


@njit
def place(payload, packet, latest):
    if len(payload) < 8 or payload[0] & 0x80 or payload[4] & 0x0F != PIXELS:
        return -1, 0, 0  # an error, a leader or a trailer
    if payload[4] & EXTENDED:
        return number(payload[8:16]), number(payload[16:20]) - 1, 20
    image = number(payload[2:4])  # after 65535 comes 1
    latest[0] = image = image + max((latest[0] - image + 32767) // 65535, 0) * 65535
    return image, number(payload[5:8]) - 1, 8


with tiled.open_pcap(name) if os.path.isfile(name) else tiled.attach(name) as channel:
    packets, latest = -(-width * height // per_packet), np.zeros(1, np.int64)
    for frame in tiled.assemble(channel, place, packets, per_packet, window=2, state=latest):
        pixels = frame.data.ravel()[: width * height]
        if frame.lengths.sum() == width * height:
            np.save(f"{folder}/{frame.run}_{frame.index:08}", pixels.reshape(height, width))
        print(
            f"image {frame.index} has {frame.lengths.sum()} of {width * height} pixels", flush=True
        )
