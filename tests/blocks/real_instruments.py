"""Checks `assemble` on real instruments' captures, beside their makers' code.

python -m tests.blocks.real_instruments ouster CAPTURE METADATA
python -m tests.blocks.real_instruments difi CAPTURE PACKETS_PER_SECOND CERTIFICATION_FOLDER

The first needs ouster-sdk, and the second construct. There are samples in ouster-lidar/ouster-sdk
and DIFI-Consortium/DIFI-Certification, on GitHub.
"""

import importlib
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import tiled
from tests.captures.files import tshark

EXAMPLE = Path(__file__).parents[2] / "examples/lidar_frames.py"


def ouster(capture, metadata):
    """For any profile: our rows, through the SDK's reader of one packet, make the SDK's frames."""
    from ouster.sdk import core, open_source

    source = open_source(capture, meta=[metadata])
    (info,), theirs = source.sensor_info, [each[0] for each in source]
    form, width = core.PacketFormat(info), info.format.columns_per_frame
    is_legacy = "LEGACY" in str(info.format.udp_profile_lidar)
    counter = (
        (10, 2) if is_legacy else (4, 4) if "FUSA" in str(info.format.udp_profile_lidar) else (2, 2)
    )
    rows = {"source": (8 if is_legacy else 40, 2), "source_step": 16, "sources": width // 16}
    how = tiled.formats.counter(counter, order="little", header=0, **rows)
    with tiled.open_pcap(capture, ports=info.config.udp_port_lidar or 7502) as channel:
        blocks = tiled.assemble(channel, how, width // 16, form.lidar_packet_size)
        ours = [(each.index, each.data.copy(), each.present) for each in blocks]
    assert [index for index, *_ in ours] == [each.frame_id for each in theirs] != []
    for (_, data, present), scan in zip(ours, theirs, strict=True):
        for name in {*form.fields} & {*scan.fields}:
            image = np.hstack([form.packet_field(name, row) for row in data])
            assert np.array_equal(image * (scan.status & 1), scan.field(name)), name
        assert not (scan.status & 1)[~present.repeat(16)].any()
    print(f"{len(ours)} frames of {blocks.stats()['placed']} packets agree in {[*form.fields]}")
    if str(info.format.udp_profile_lidar).endswith("RNG19_RFL8_SIG16_NIR16"):
        with tempfile.TemporaryDirectory() as folder:
            shape = str(info.format.pixels_per_column), str(width)
            subprocess.run([sys.executable, EXAMPLE, capture, *shape, folder], check=True)
            images = [np.load(path) for path in sorted(Path(folder).iterdir())]
        assert np.array_equal(images, [scan.field("RANGE") for scan in theirs])
        print("and so do the example's images")


def difi(capture, rate, folder):
    """Beside the packet definitions of the DIFI Consortium's certification tools."""
    sys.path.insert(0, folder)
    definition = importlib.import_module("packet_definitions.difi_data_v1_1").difi_data_definition
    payloads = [bytes.fromhex(row[0]) for row in tshark(capture, "udp.payload")]
    theirs = [definition.parse(each) for each in payloads if each and each[0] >> 4 == 1]
    with tiled.open_pcap(capture) as channel:
        blocks = tiled.assemble(channel, tiled.formats.vita49(float(rate)), 16)
        ours = {
            16 * block.index + row: bytes(block.data[row, : block.lengths[row]])
            for block in blocks
            for row in np.flatnonzero(block.present).tolist()
        }
    assert [*ours.values()] == [each.payload for each in theirs] != []
    counts = {(row - each.header.seqNum) % 16 for row, each in zip(ours, theirs, strict=True)}
    assert len(counts) == 1, "the rows do not follow the packets' own counts"
    print(f"{len(ours)} packets agree, with {max(ours) - min(ours) + 1 - len(ours)} lost between")


if __name__ == "__main__":
    {"ouster": ouster, "difi": difi}[sys.argv[1]](*sys.argv[2:])
