"""The examples of a lidar's and a camera's frames, on captures that the tests make."""

import struct
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.captures.files import tshark, udp_frame, write_frames

EXAMPLES = Path(__file__).parents[2] / "examples"


def saved_by(example, tmp_path, payloads, port, *arguments):
    frames = ((1000 * n, udp_frame(each, port)) for n, each in enumerate(payloads))
    capture = write_frames(tmp_path / "f", frames)
    command = sys.executable, EXAMPLES / example, capture, *map(str, arguments), tmp_path
    subprocess.run(command, check=True)
    return {path.stem: np.load(path) for path in sorted(tmp_path.glob("*.npy"))}


def test_a_lidars_frames_go_on_over_the_wrap_and_lack_only_lost_columns(tmp_path):
    ranges, payloads = np.random.default_rng(1).integers(1, 1 << 19, (4, 8, 64)), []
    for frame, image in enumerate(ranges):
        for first in range(0, 64, 16):
            columns = b"".join(
                struct.pack("<QHH", 0, column, 1)
                + b"".join(struct.pack("<I8x", pixel | 5 << 24) for pixel in image[:, column])
                for column in range(first, first + 16)
            )
            payloads.append(struct.pack("<HH28x", 1, (65534 + frame) % 65536) + columns + bytes(32))
    del payloads[6]
    ranges[1, :, 32:48] = 0
    saved = saved_by("lidar_frames.py", tmp_path, payloads, 7502, 8, 64)
    assert [*saved] == [f"0_{65534 + frame:08}" for frame in range(4)]
    assert np.array_equal([*saved.values()], ranges)


@pytest.mark.parametrize("is_extended", [False, True])
def test_a_cameras_images_end_with_a_short_packet(tmp_path, is_extended):
    def packet(image, kind, number, data):
        if is_extended:
            return struct.pack(">HHB3xQI", 0, 0, 0x80 | kind, image, number) + data
        return struct.pack(">HHI", 0, (image - 1) % 65535 + 1, kind << 24 | number) + data

    images, payloads = np.random.default_rng(1).integers(0, 256, (5, 30, 40), np.uint8), []
    for image, pixels in enumerate(images, 65533):
        parts = [pixels.tobytes()[at : at + 500] for at in (0, 500, 1000)]
        payloads += [packet(image, 1, 0, struct.pack(">HH32x", 0, 1))]
        payloads += [packet(image, 3, number, part) for number, part in enumerate(parts, 1)]
        payloads += [packet(image, 2, 4, struct.pack(">HHI", 0, 1, 30))]
    del payloads[7]
    saved = saved_by("camera_frames.py", tmp_path, payloads, 20202, 40, 30, 500)
    assert [*saved] == [f"0_{image:08}" for image in (65533, 65535, 65536, 65537)]
    assert np.array_equal([*saved.values()], images[[0, 2, 3, 4]])
    options = ["-d", "udp.port==20202,gvsp", "-Y", "gvsp.payloaddata"]
    theirs = [
        bytes.fromhex(row[0]) for row in tshark(tmp_path / "f", "gvsp.payloaddata", options=options)
    ]
    assert b"".join(theirs[:3]) == images[0].tobytes()
