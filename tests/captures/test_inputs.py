"""Captures that are compressed, flow through a pipe, or are one of a series."""

import asyncio
import io
import os
import random
import select
import socket
import subprocess
import sys
import threading
from contextlib import suppress

import pytest

import tiled
import tiled.aio
from tests.captures.files import by_tiled, datagrams, udp_frame, write_frames
from tests.support.needs import need_tool, size
from tiled.captures import compression

TOOLS = ["gzip", "zstd", "lz4", "xz", "bzip2"]
PAYLOADS = [random.Random(number).randbytes(300) * 3 for number in range(2500)]


def capture(path, payloads=PAYLOADS, start=0):
    return write_frames(path, enumerate(map(udp_frame, payloads), start))


def packed(tool, content, *options):
    small_blocks = ["-B4"] * (tool == "lz4")
    command = need_tool(tool), "-1", "-c", *small_blocks, *options
    return subprocess.run(command, input=content, capture_output=True, check=True).stdout


def until_the_error(source, text):
    found = []
    with tiled.open_pcap(source) as channel, pytest.raises(tiled.BadCapture, match=text):
        while True:
            found += channel.recv_batch().payloads()
    return found


@pytest.mark.parametrize("tool", TOOLS)
def test_a_compressed_file_reads_whole_and_a_broken_one_up_to_the_break(tool, tmp_path):
    plain = capture(tmp_path / "f").read_bytes()
    first, second = packed(tool, plain[:1_000_001]), packed(tool, plain[1_000_001:])
    (tmp_path / "f").write_bytes(first + second)  # as pzstd, pbzip2 and `tiled record` write
    assert [row[3] for row in by_tiled(tmp_path / "f")] == PAYLOADS

    middle = len(second) // 2
    cut = until_the_error(io.BytesIO(first + second[:middle]), f"{tool} stream is cut short")
    assert len(cut) > 1500 and cut == PAYLOADS[: len(cut)]
    assert until_the_error(io.BytesIO(first + second[:-1]), "cut short") == PAYLOADS
    assert until_the_error(io.BytesIO(first + b"\1" * 20 + second), "is damaged") == PAYLOADS[:1043]
    flipped = first + second[:middle] + bytes([second[middle] ^ 0x10]) + second[middle + 1 :]
    assert until_the_error(io.BytesIO(flipped), "damaged")[:1400] == PAYLOADS[:1400]


@pytest.mark.parametrize("kind", compression.COMPRESSIONS, ids=lambda kind: kind.name)
def test_what_a_recording_compresses_the_usual_tool_unpacks(kind):
    content = b"".join(kind.compress(kind.load(), memoryview(each)) for each in PAYLOADS[:2])
    assert packed(kind.name, content, "-d") == b"".join(PAYLOADS[:2])


def test_a_huge_window_is_refused_before_it_is_made(tmp_path):
    plain = capture(tmp_path / "f", [b"x"]).read_bytes()
    xz = bytearray(packed("xz", plain, "-T1"))
    xz[16] = 40  # a dictionary of 4 GiB, in the first block's header
    xz[20:24] = compression.zlib.crc32(xz[12:20]).to_bytes(4, "little")
    for content in packed("zstd", plain, "--long=31"), xz:
        with pytest.raises(tiled.BadCapture, match="window of more than 128 MiB"):
            tiled.open_pcap(io.BytesIO(content))


def test_a_library_is_needed_only_by_its_own_files(tmp_path, monkeypatch):
    plain = capture(tmp_path / "f", [b"x"]).read_bytes()
    monkeypatch.setitem(sys.modules, "lz4.frame", None)
    assert by_tiled(io.BytesIO(packed("gzip", plain)))
    with pytest.raises(tiled.ResourceError, match="pip install lz4"):
        tiled.open_pcap(io.BytesIO(packed("lz4", plain)))


def test_fuzzed_compressed_files_end_in_an_error_of_ours(tmp_path):
    plain, chance = capture(tmp_path / "f", PAYLOADS[:3]).read_bytes(), random.Random(1)
    seeds, refused = [packed(tool, plain) for tool in TOOLS], 0
    for _ in range(size(300, 20_000)):
        content = bytearray(chance.choice(seeds))
        content[int(len(content) * chance.random() ** 4)] ^= 1 << chance.randrange(8)
        refused += 1
        with suppress(tiled.BadCapture):
            assert [row[3] for row in by_tiled(io.BytesIO(content))] == PAYLOADS[:3]
            refused -= 1
    assert refused > 200


@pytest.mark.parametrize("how", ["path", "buffered", "raw", "standard input", *TOOLS])
def test_a_pipes_packets_come_while_its_writer_is_still_there(how, tmp_path, monkeypatch):
    plain = capture(tmp_path / "f", [b"a", b"b", b"c"]).read_bytes()
    parts = [packed(how, each) if how in TOOLS else each for each in (plain[:-9], plain[-9:])]
    reading, writing = os.pipe()
    with open(reading, "rb", -(how != "raw")) as pipe, open(writing, "wb", 0) as writer:
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(pipe))
        writer.write(parts[0])
        given = {"path": f"/dev/fd/{reading}", "standard input": "-"}.get(how, pipe)
        with tiled.open_pcap(given) as channel:
            assert channel.recv_batch().payloads() == [b"a", b"b"]
            assert not channel.recv_batch(timeout=0) and not channel.recv_batch(timeout=0.01)
            with pytest.raises(TimeoutError):
                channel.recvfrom(timeout=0.01)
            assert not tiled.wait([channel], 0.01) and not select.select([channel], [], [], 0)[0]
            writer.write(parts[1])
            assert tiled.wait([channel], 0) and select.select([channel], [], [], 0)[0]
            assert channel.recv_batch().payloads() == [b"c"]
            writer.close()
            assert not datagrams(channel)
        assert not pipe.closed


def test_feeds_blocks_and_a_later_named_pipe_keep_their_timeouts_too(tmp_path):
    mold = [b"session 01" + number.to_bytes(8) + b"\0\1\0\1x" for number in (1, 2)]
    os.mkfifo(tmp_path / "pipe")
    series = [capture(tmp_path / "f", mold[:1]), tmp_path / "pipe"]
    with tiled.open_pcap(series) as channel:
        blocks = tiled.assemble(channel, tiled.formats.counter(10), timeout=0.01)
        assert [block.present.sum() for block in blocks] == [1]
    with tiled.open_pcap(series) as channel:
        feed = tiled.feed(channel, tiled.formats.MOLDUDP64)
        assert len(feed.recv_messages()) == 1 and not feed.recv_messages(0.01)
        threading.Timer(0.01, capture, [tmp_path / "pipe", mold[1:], 1]).start()
        assert feed.recv_messages().sequences.tolist() == [2]


def test_an_empty_pipe_leaves_the_event_loop_free(tmp_path):
    plain = capture(tmp_path / "f", [b"a", b"b"]).read_bytes()

    async def collect(pipe, writer):
        found = asyncio.Queue()

        class Collecting(asyncio.DatagramProtocol):
            def datagram_received(self, data, _):
                found.put_nowait(data)

            def connection_lost(self, error):
                found.put_nowait(error)

        writer.sendall(plain[:-9])
        await tiled.aio.create_datagram_endpoint(Collecting, tiled.open_pcap(pipe))
        first = await found.get()
        writer.sendall(plain[-9:])
        second = await found.get()
        writer.close()
        return first, second, await found.get()

    reader, writer = socket.socketpair()
    with reader, writer, reader.makefile("rb") as pipe:
        assert asyncio.run(collect(pipe, writer)) == (b"a", b"b", None)


def test_a_series_is_one_stream_whatever_each_files_form(tmp_path, caplog):
    names = ["day", *(f"day{number}" for number in range(1, 12))]  # as tcpdump -C names them
    for number, name in enumerate(names):
        path = capture(tmp_path / name, PAYLOADS[2 * number :][:2], number * 2 * 10**9)
        if number < len(TOOLS):
            path.write_bytes(packed(TOOLS[number], path.read_bytes()))
    subprocess.run([need_tool("editcap"), "-F", "pcapng", path, tmp_path / "ng"], check=True)
    (tmp_path / "ng").replace(path)
    (tmp_path / "day12").touch()
    assert [row[3] for row in by_tiled(tmp_path / "day*")] == PAYLOADS[:24] and not caplog.text
    assert len(by_tiled(sorted(tmp_path.iterdir()))) == 24 and "Check their order" in caplog.text
    with pytest.raises(FileNotFoundError, match="dya"):
        tiled.open_pcap([tmp_path / "day", tmp_path / "dya"])


def test_a_cut_file_in_a_series_costs_only_its_own_end(tmp_path):
    first, second = capture(tmp_path / "a", PAYLOADS[:3]), capture(tmp_path / "b", PAYLOADS[3:5])
    first.write_bytes(first.read_bytes()[:-1])
    with tiled.open_pcap([first, second]) as channel:
        assert channel.recv_batch().payloads() == PAYLOADS[:2]
        assert channel.recv_batch().flags.tolist() == [tiled.AFTER_LOSS, 0]
        with pytest.raises(tiled.BadCapture, match="/a' cannot be read to its end"):
            channel.recv_batch()
