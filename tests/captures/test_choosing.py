"""Interfaces, directions, copies on `any`, and the losses that a file records."""

import io
import signal
import subprocess
from contextlib import suppress

import pytest

import tiled
from tests.captures.files import (
    by_tiled,
    cooked,
    packet_block,
    section,
    statistics_block,
    tshark,
    udp_frame,
    write_frames,
)
from tests.support.needs import need_tool
from tests.support.rig import HOST, PEER, veth_rig
from tests.support.waiting import wait_until


def payloads(source, **filters):
    return b"".join(row[3] for row in by_tiled(source, **filters))


@pytest.mark.parametrize("link", ["LINUX_SLL2", "LINUX_SLL"])
def test_tcpdump_on_any_of_a_bridged_host_gives_what_its_socket_got(link, tmp_path):
    file, host, peer = tmp_path / "f", next(iter(HOST.values())), next(iter(PEER.values()))
    command = need_tool("tcpdump"), "-i", "any", "-y", link, "-U", "--immediate-mode", "-Z", "root"
    with veth_rig("socket") as rig, rig.host.socket() as ours, rig.peer.socket() as theirs:
        for step in "link add br0 type bridge", "addr flush eth0", "link set eth0 master br0":
            rig.host.ip(step)
        rig.host.ip(f"addr add {host}/24 dev br0")
        rig.host.ip("link set br0 up")
        rig.peer.ip("neigh flush all")
        ours.bind(("", 9000))
        options = {"stderr": subprocess.PIPE, "text": True}
        with rig.host.popen(*command, "-s", "2000", "-w", file, "ip", **options) as tcpdump:
            while "listening" not in tcpdump.stderr.readline():
                pass
            got = []
            for payload in b"same", b"same", b"in fragments" * 400, b"last":
                theirs.sendto(payload, (host, 9000))
                data, address = ours.recvfrom(9000)
                got.append(data)
                ours.sendto(b"answer" + payload[:4], address)
            wait_until(lambda: file.read_bytes().count(b"answerlast") == 2)
            tcpdump.send_signal(signal.SIGINT)
    assert address[0] == peer and file.read_bytes().count(b"same") == 8
    assert [row[3] for row in by_tiled(file)] == got
    assert [row[3] for row in by_tiled(file, direction="out")] == [
        b"answer" + each[:4] for each in got
    ]
    assert len(by_tiled(file, direction="both")) == 8


def test_copies_on_any_may_come_in_bursts_and_a_true_repeat_is_no_copy(tmp_path):
    packets = [udp_frame(bytes([n % 100]))[14:] for n in range(1000)]
    bursts = [packets[first : first + 250] for first in range(0, 1000, 250)]
    frames = [cooked(each, interface) for burst in bursts for interface in (2, 3) for each in burst]
    path = write_frames(tmp_path / "f", enumerate(frames), 276)
    assert payloads(path) == payloads(path, interface=3) == bytes(range(100)) * 10
    assert payloads(path, interface=4) == b""
    with pytest.raises(tiled.ConfigError, match="Give its index"):
        tiled.open_pcap(path, interface="eth0")


def test_a_repeat_that_the_older_header_cannot_tell_from_a_copy_is_kept_and_said(tmp_path, caplog):
    path = write_frames(tmp_path / "f", enumerate([cooked(udp_frame(b"x")[14:])] * 2), 113)
    assert payloads(path) == b"xx" and "LINUX_SLL2" in caplog.text


def test_interfaces_and_directions_of_a_pcapng(tmp_path, caplog):
    marks = {b"a": (0, 1), b"b": (1, 1), b"c": (0, 2), b"d": (1, 0)}
    blocks = [packet_block(udp_frame(data), at, way=way) for data, (at, way) in marks.items()]
    path = tmp_path / "f"
    path.write_bytes(section("eth0", "eth1") + b"".join(blocks))
    assert tshark(path, "frame.interface_name", "frame.packet_flags_direction")[2] == [
        "eth0",
        "0x00000002",
    ]
    assert payloads(path) == b"abd" and payloads(path, direction="both") == b"abcd"
    assert payloads(path, interface="eth1") == payloads(path, interface=1) == b"bd"
    assert payloads(path, direction="out") == b"c" and "1 frame with no direction" in caplog.text
    with pytest.raises(tiled.ConfigError, match=r"no interface 'eth2'\. It has 'eth0', 'eth1'"):
        payloads(path, interface="eth2")
    assert not payloads(io.BytesIO(section("eth0") + blocks[2]))
    assert 'direction="both"' in caplog.text


def losses(*files, **filters):
    """How many were lost, and the packets that say so."""
    marked = b""
    with tiled.open_pcap(map(io.BytesIO, files), **filters) as channel:
        with suppress(EOFError):
            while True:
                batch = channel.recv_batch()
                marked += b"".join(batch[batch.flags & tiled.AFTER_LOSS != 0].payloads())
        return channel.lost, marked


def packet(data, dropped=0, interface=0, port=9000):
    return packet_block(udp_frame(data, port), interface, dropped)


def test_a_loss_counts_once_and_marks_the_next_packet_that_is_given():
    blocks = packet(b"a"), packet(b"b", 5, port=1), packet(b"c"), packet(b"d", 7, 1)
    file = section("x", "y") + b"".join(blocks) + statistics_block(9, 6) + statistics_block(8, 7, 1)
    assert losses(file) == (13, b"bd")
    assert losses(file, ports=9000) == (13, b"cd")
    assert losses(file, interface="y") == (7, b"d")
    assert losses(file, file) == (26, b"bdabd")


def test_statistics_that_go_on_from_file_to_file_count_once():
    first = section("x") + packet(b"a") + statistics_block(4, 3, began=77)
    second = section("x") + packet(b"b") + statistics_block(7, 5, began=77)
    assert losses(first, second) == (5, b"b")


def test_a_rotated_recording_of_the_first_release_counted_from_its_first_file():
    start = section("x", program="tiled 0.1")
    first = start + packet(b"a", 2) + statistics_block(6, 5)  # 3 more, that the next packet tells
    second = start + packet(b"b", 3) + statistics_block(11, 9)
    assert losses(first, second) == (9, b"ab")
    assert losses(second) == (3, b"b")
