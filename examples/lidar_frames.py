"""An Ouster lidar's frames, as images of range. It takes the profile RNG19_RFL8_SIG16_NIR16.

python examples/lidar_frames.py CHANNEL|CAPTURE BEAMS COLUMNS FOLDER

A packet has 16 columns. The frame's number is in the packet's header, and the first column's
number follows that. So the frame is the counter, each packet of a frame is a source, and the whole
packet is kept as the row.
"""

import os
import sys

import numpy as np

import tiled

name, beams, columns, folder = sys.argv[1], int(sys.argv[2]), int(sys.argv[3]), sys.argv[4]
PIXEL = np.dtype(
    [("range", "<u4"), ("reflectivity", "<u2"), ("signal", "<u2"), ("near_ir", "<u2"), ("", "V2")]
)
COLUMN = np.dtype([("time", "<u8"), ("id", "<u2"), ("status", "<u2"), ("pixels", PIXEL, beams)])
PACKET = np.dtype([("header", "V32"), ("columns", COLUMN, 16), ("footer", "V32")])

frames = tiled.formats.counter(
    (2, 2), order="little", source=(40, 2), source_step=16, sources=columns // 16, header=0
)
with tiled.open_pcap(name, ports=7502) if os.path.isfile(name) else tiled.attach(name) as channel:
    for frame in tiled.assemble(channel, frames, columns // 16, PACKET.itemsize, window=2):
        scan = frame.data.view(PACKET)["columns"].ravel()
        is_valid = scan["status"] & 1  # 0 for the columns of a lost packet too
        millimetres = (scan["pixels"]["range"] & 0x7FFFF).T * is_valid
        np.save(f"{folder}/{frame.run}_{frame.index:08}", millimetres)
        print(f"frame {frame.index} has {is_valid.sum()} of {columns} columns", flush=True)
