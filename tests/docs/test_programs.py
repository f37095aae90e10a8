"""Each Python block of the manual. A test unpacks its page's blocks, so it fails on a new one.

A block runs in this process, with the names that the text around it takes for granted.
"""

import ast
import asyncio
import contextlib
import struct
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import numba
import numpy as np
import pandas
import pyarrow
import pytest
import spead2
import spead2.send

import tiled
from tests.captures.files import channel_of, udp_frame
from tests.docs import PAGES, blocks
from tests.feeds.exchanges import mold
from tests.support.daemon import running
from tests.support.netns import Namespace
from tests.support.rig import veth_rig
from tests.support.waiting import wait_until

PORTS = {"quotes": 9001, "calls": 9000, "memory": 9002}
SCHEMA = """<messageSchema id="1" version="0">
  <types>
    <composite name="messageHeader">
      <type name="blockLength" primitiveType="uint16"/>
      <type name="templateId" primitiveType="uint16"/>
      <type name="schemaId" primitiveType="uint16"/>
      <type name="version" primitiveType="uint16"/>
    </composite>
    <composite name="groupSizeEncoding">
      <type name="blockLength" primitiveType="uint16"/>
      <type name="numInGroup" primitiveType="uint16"/>
    </composite>
  </types>
  <message name="MDIncrementalRefreshBook46" id="46">
    <group name="NoMDEntries" id="268"><field name="Size" id="271" type="int32"/></group>
  </message>
</messageSchema>"""


@pytest.fixture(scope="module")
def daemon():
    channels = [{"name": name, "ports": port, "depth": 4096} for name, port in PORTS.items()]
    with veth_rig("socket") as rig, running(rig, channels) as made:
        yield made


class Reader(dict):
    """The names that one page's blocks share."""

    def run(self, block, **names):
        self.update(names)
        flags = ast.PyCF_ALLOW_TOP_LEVEL_AWAIT
        return eval(compile(block, "<manual>", "exec", flags), self)


@pytest.fixture
def reader(daemon, monkeypatch, tmp_path):
    """On the daemon's host, in a folder of its own. What the blocks opened is closed at the end."""
    monkeypatch.setenv("TILED_RUN_DIR", str(daemon.run_dir))
    monkeypatch.chdir(tmp_path)
    with daemon.host.entered(), ExitStack() as stack:
        for name in "attach", "bind":
            opener = getattr(tiled, name)
            monkeypatch.setattr(
                tiled, name, lambda *a, f=opener, **k: stack.enter_context(f(*a, **k))
            )
        names = Reader(tiled=tiled, np=np, numba=numba, njit=numba.njit, pytest=pytest)
        names.threads = stack.enter_context(ThreadPoolExecutor())
        yield names
        for each in reversed(list(names.values())):
            if hasattr(each, "__exit__") and hasattr(each, "close"):
                each.close()


def test_every_page_with_python_has_a_test():
    elsewhere = {"README", "tutorial"}  # tests/client/test_readme.py and test_commands.py
    pages = {page for page in PAGES if blocks(page, "python")} - elsewhere
    assert [page for page in pages if f"test_{page}" not in globals()] == []


def test_handlers(reader, tmp_path):
    declaring, steering, testing = blocks("handlers", "python")
    reader.run(declaring, __name__="manual", contextlib=contextlib)
    channel_of(tmp_path / "requests.pcap", [b"\0\x11" + bytes(8), b"\0\x12" + bytes(8)]).close()
    reader.run(testing)
    assert [data[:2] for data, _ in reader["sent"]] == [b"\0\x11"]
    assert reader["verdicts"][1] == ("drop", None)
    with tiled.open_pcap("requests.pcap", handler=reader["answer"]) as channel:
        reader.run(steering, channel=channel)
        assert channel.table.wanted.sum() == 2


def test_consumers(daemon, reader, tmp_path):
    echo, binding, embedded, records, ecn, endpoint, compiled = blocks("consumers", "python")
    to = "127.0.0.1", PORTS["quotes"]
    with daemon.host.socket() as client:
        echoing = reader.threads.submit(reader.run, echo)
        wait_until(lambda: "channel" in reader)
        client.sendto(b"hello", to)
        assert client.recv(100) == b"hello"
        reader["channel"].close()
        assert isinstance(echoing.exception(20), tiled.ChannelClosed)

        channel = tiled.attach("quotes")
        client.sendto(struct.pack(">QI", 7, 100), to)
        reader.run(records, channel=channel)
        assert reader["quotes"].tolist() == [(7, 100)]
        client.sendto(b"marked", to)
        reader.run(ecn, batch=channel.recv_batch(timeout=20))
        assert client.recv(100) == b"marked"

        async def listen():
            heard = asyncio.Queue()
            members = {"datagram_received": lambda _, data, __: heard.put_nowait(data)}
            await reader.run(endpoint, MyProtocol=type("P", (asyncio.DatagramProtocol,), members))
            client.sendto(b"async", to)
            assert await heard.get() == b"async"
            reader.pop("transport").abort()

        asyncio.run(asyncio.wait_for(listen(), 20))

    reader.run(binding.replace("9000", "9100"))  # the rpc page's server has that port
    assert list(reader["feed"].ports) == [9100] and reader["paced"].ports
    with Namespace() as apart, apart.entered():
        reader.run(embedded)
        assert list(reader["channel"].ports) == [9000]

    reader.run(compiled)
    with pytest.raises(EOFError), channel_of(tmp_path / "f", [struct.pack(">Hd", 1, 2.5)]) as file:
        reader["follow"](file, prices := np.zeros(2))
    assert prices.tolist() == [0, 2.5]


def test_feeds(reader, tmp_path, capsys):
    following, decoding = blocks("feeds", "python")
    order = struct.pack(">c23x8sI", b"A", b"ACME    ", 12500)
    a, b = (channel_of(tmp_path / f"{n}", [mold(n, [order])]) for n in (1, 2))
    with pytest.raises(EOFError):
        reader.run(following, line_a=a, line_b=b)
    assert capsys.readouterr().out.count("12500") == 2

    (tmp_path / "templates_FixBinary.xml").write_text(SCHEMA)
    message = struct.pack("<6H2i", 0, 46, 1, 0, 4, 2, 10, 20)
    with channel_of(tmp_path / "sbe", [mold(1, [message])]) as line:
        messages = tiled.feed([line], tiled.formats.MOLDUDP64).recv_messages()
        reader.run(decoding, messages=messages, pandas=pandas, pyarrow=pyarrow)
    assert list(reader["frame"]["Size"]) == reader["table"]["Size"].to_pylist() == [10, 20]


def test_blocks(reader, tmp_path):
    assembling, placing, _needs_a_gpu = blocks("blocks", "python")
    flavour, packets = spead2.Flavour(4, 64, 48, 0), []
    for source in range(4):
        heap, stream = spead2.send.Heap(flavour), spead2.send.BytesStream(spead2.ThreadPool())
        for number, value in (0x1600, 0), (0x4101, source):
            heap.add_item(spead2.Item(number, "", "", (), format=[("u", 48)], value=value))
        heap.add_item(spead2.Item(0x4300, "", "", (64,), np.uint8, value=np.full(64, source)))
        stream.send_heap(heap, cnt=source + 1)
        packets.append(stream.getvalue())
    seen = []

    def process(index, data, present):
        seen.append((index, data[present, 0].tolist()))

    reader.run(assembling, channel=channel_of(tmp_path / "heaps", packets), process=process)
    assert seen == [(0, [0, 1, 2, 3])]

    reader.run(placing)
    with channel_of(tmp_path / "own", [b"\1\2data"]) as file:
        block = next(tiled.assemble(file, reader["place"], state=np.zeros(1)))
        assert (block.index, bytes(block.data[2])) == (1, b"data")


def test_captures(reader, tmp_path):
    reading, testing = blocks("captures", "python")
    section = struct.pack("<IIIHHqI", 0x0A0D0D0A, 28, 0x1A2B3C4D, 1, 0, -1, 28)
    interface = struct.pack("<IIHHIHH4sII", 1, 32, 1, 0, 0, 2, 4, b"eth0", 0, 32)
    frame = udp_frame(b"ping!!")  # a whole number of words
    packet = struct.pack("<7I", 6, 32 + len(frame), 0, 0, 0, len(frame), len(frame))
    content = section + interface + packet + frame + struct.pack("<I", 32 + len(frame))
    (tmp_path / "day_1.pcapng.zst").write_bytes(pyarrow.compress(content, "zstd"))
    reader.run(reading)
    assert len(reader["batch"]) == 1

    def serve(channel):
        while True:
            channel.sendto(b"pong", channel.recvfrom()[1])

    (tmp_path / "requests.pcap").write_bytes(content)
    reader.run(testing, serve=serve)
    reader["test_each_request_is_answered"]()


def test_rpc(reader):
    serving, calling, compiled, arrays = blocks("rpc", "python")
    server = reader.threads.submit(reader.run, serving)
    wait_until(lambda: "shout" in reader or server.done(), 240)
    reader.run(calling)
    assert reader["client"].call(1, b"hello") == b"HELLO"
    reader.run(compiled)
    assert reader["client"].call(2, bytes(5)) == (5).to_bytes(8, "little")
    reader.run(arrays)
    assert reader["zeros"].tolist() == [16] * 100_000
    reader["server"].shutdown()
    server.result(20)


def test_segments(reader):
    exporting, importing, ordering, _needs_rdma = blocks("segments", "python")
    reader.run(exporting)
    reader.run(importing)
    assert reader["prices"].sum() == 15
    reader.run(ordering, first=b"a", second=b"b")
    assert bytes(reader["prices"])[:8193:4096] == b"ab\x01"
