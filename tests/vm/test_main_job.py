"""A feed and an instrument, on a ConnectX, under the shipped unit: scripts/test-vm --systemd

TILED_TEST_CAPTURE may name a capture of one of IEX's feeds. Else the test writes a small one.
"""

import os
import random
import socket
import struct
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import spead2
import spead2.recv
import spead2.send

import tiled
from tests.captures.files import write_frames
from tests.feeds.exchanges import iex
from tests.support.rig import HOST, PEER
from tests.support.rig_card import MODELS, card_rig
from tests.vm.soft_roce import Guest
from tests.vm.test_cards import check_host
from tests.vm.test_systemd import CONFIG, PATIENCE, installed, journal, put, run, unit
from tiled import formats
from tiled.abi.protocol import Status
from tiled.client import control
from tiled.providers.mlx5.selftest.frames import Datagram
from tiled.supervisor.state.steering import group_mac

__all__ = ["installed"]

pytestmark = [
    pytest.mark.timeout(1500),
    pytest.mark.parametrize("card", MODELS),
    pytest.mark.skipif(not Path("/run/systemd/system").exists(), reason="needs --systemd"),
]
SPEAD_PORT, TIME, VOLTAGES, HEAPS, HEAP_BYTES, ROWS = 7148, 0x1600, 0x4300, 64, 8192, 8
IEX_HEADER = struct.Struct("<14xH8xq8x")  # the number of messages, and the first one's
SERVED = """
[[interface]]
name = "eth0"

[[channel]]
name = "feed"
ports = [{port}]
groups = ["{group}"]
depth = 4096

[[channel]]
name = "voltages"
ports = [7148]
depth = 1024
"""


def small_capture(path):
    chance, frames, sequence, group = random.Random(1), [], 1, "233.252.0.1"
    for number in range(500):
        messages = [chance.randbytes(chance.randint(10, 80)) for _ in range(chance.randint(1, 15))]
        datagram = Datagram(
            bytes(6), PEER[socket.AF_INET], group, 10378, payload=iex(sequence, messages)
        )
        frames.append((number, group_mac(socket.inet_aton(group)) + b"\2" + bytes(datagram)[7:]))
        sequence += len(messages)
    return write_frames(path, frames)


def play(rig, capture):
    """A capture whose addresses were changed afterwards has wrong checksums."""
    rig.peer.run(
        "tcpreplay-edit",
        "--fixcsum",
        "--pps=500",
        "--timer=nano",
        "-i",
        rig.wire,
        capture,
        timeout=PATIENCE,
    )
    items, chance = spead2.send.ItemGroup(), np.random.default_rng(1)
    items.add_item(TIME, "time", "", (), format=[("u", 40)])
    items.add_item(VOLTAGES, "voltages", "", (HEAP_BYTES,), dtype=np.uint8)
    with rig.peer.entered():
        to, pace = [(HOST[socket.AF_INET], SPEAD_PORT)], spead2.send.StreamConfig(rate=1e6)
        stream = spead2.send.UdpStream(spead2.ThreadPool(), to, pace)
    for tick in range(HEAPS):
        items["time"].value, items["voltages"].value = (
            tick,
            chance.integers(0, 256, HEAP_BYTES, np.uint8),
        )
        stream.send_heap(items.get_heap())
    stream.send_heap(items.get_end())


def by_plain_sockets(rig, capture, group, port, count):
    """The messages, each with its number, and the heaps as spead2 puts them together."""
    with rig.host.socket() as feed, rig.host.socket() as voltages:
        feed.bind((group, port))
        membership = socket.inet_aton(group) + socket.inet_aton(HOST[socket.AF_INET])
        feed.setsockopt(socket.IPPROTO_IP, socket.IP_ADD_MEMBERSHIP, membership)
        voltages.bind(("", SPEAD_PORT))
        play(rig, capture)
        messages = []
        for packet in (feed.recv(9999) for _ in range(count)):
            (number, first), at = IEX_HEADER.unpack_from(packet), IEX_HEADER.size
            for sequence in range(first, first + number):
                length = int.from_bytes(packet[at : at + 2], "little")
                messages.append((sequence, packet[at + 2 : at + 2 + length]))
                at += 2 + length
        stream, items = spead2.recv.Stream(spead2.ThreadPool()), spead2.ItemGroup()
        stream.add_udp_reader(voltages)
        heaps = [items["voltages"].value.copy() for heap in stream if items.update(heap)]
    return messages, np.array(heaps)


def test_messages_and_blocks_are_those_of_a_plain_socket(card, installed, tmp_path):
    capture = os.environ.get("TILED_TEST_CAPTURE") or small_capture(tmp_path / "feed.pcap")
    with tiled.open_pcap(capture) as file:
        (group, port), count = (batch := file.recv_batch()).source(0).local, len(batch)
        with pytest.raises(EOFError):
            while True:
                count += len(file.recv_batch())
    with Guest() as guest, card_rig(card, host=guest) as rig, ExitStack() as stack:
        guest.ip(f"route add default via {PEER[socket.AF_INET]}")  # back to the capture's sender
        messages, heaps = by_plain_sockets(rig, capture, group, port, count)
        assert len(messages) > count and len(heaps) == HEAPS

        put(CONFIG, SERVED.format(group=group, port=port))
        stack.callback(run, "systemctl stop tiled")
        run("systemctl start tiled")
        (interface,) = control.report(None, Status())["interfaces"]
        assert interface["provider"] == "mlx5", journal()
        worker = Path(f"/proc/{interface['worker_pid']}")
        assert worker.owner() == "tiled" and "Seccomp:\t2" in (worker / "status").read_text()

        lines = [stack.enter_context(tiled.attach(name)) for name in ("feed", "voltages")]
        play(rig, capture)
        feed, ours = tiled.feed(lines[:1], formats.IEX_TP), []
        while len(ours) < len(messages):
            some = feed.recv_messages(timeout=PATIENCE)
            ours += zip(some.sequences.tolist(), some.payloads(), strict=True)
        assert ours == messages
        blocks = tiled.assemble(lines[1], formats.spead(TIME), ROWS, HEAP_BYTES, timeout=None)
        assert np.array_equal(np.concatenate([block.data.copy() for block in blocks]), heaps)

        (tile,) = control.report(None, Status())["tiles"]
        assert tile["rx_packets"]["fast"] == tile["received"] > count
        assert not any(tile["events"].values()) and unit("NRestarts") == "0"
        print(f"{count} packets, {len(messages)} messages, {len(heaps)} heaps")
        check_host(rig)
