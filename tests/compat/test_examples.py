"""The release's examples, run on today's code."""

import asyncio
import random
import signal
import struct

import numpy as np
import pytest
from aioquic.asyncio import connect
from aioquic.quic.configuration import QuicConfiguration

from tests.blocks.test_instruments import by_spead2, on_a_bad_wire
from tests.captures.files import channel_of
from tests.client.talk import Talk
from tests.feeds.exchanges import mold
from tests.support.daemon import PORT, running
from tests.support.needs import need_tool

TO = "127.0.0.1", PORT
ECHOES = "echo.py", "echo_numba.py", "consumer.c"
LAST_LINES = {"rpc_calls.py": "ZeroDivisionError", "segments_grid.py": "now read-only"}
OTHERS = "feed_gaps.py", "samples_numba.py", "quic_server.py", "spead_blocks.py"


@pytest.fixture
def example(release, today, daemon, tmp_path):
    def start(name, *arguments):
        source = release.root / "examples" / name
        if source.suffix == ".c":
            return today.started(daemon, today.compile_c(source, tmp_path / "a"), *arguments)
        return today.python(daemon, source, *arguments)

    return start


def test_none_is_left_out(release):
    names = {path.name for path in (release.root / "examples").iterdir() if path.is_file()}
    assert names == {*ECHOES, *LAST_LINES, *OTHERS}


@pytest.mark.parametrize("name", ECHOES)
def test_echo(example, daemon, name):
    with example(name, "test") as process, daemon.host.socket() as peer:
        assert process.line() == f"echoing on port {PORT}"
        peer.settimeout(120)  # numba compiles first
        for payload in b"hello", b"", bytes(1472):
            peer.sendto(payload, TO)
            assert peer.recv(2000) == payload
        process.send_signal(signal.SIGINT)
        process.finish()


@pytest.mark.parametrize("name", LAST_LINES)
def test_one_with_a_daemon_of_its_own(example, name):
    with example(name) as process:
        assert process.finish().splitlines()[-1] == LAST_LINES[name]


def test_feed_gaps(example, tmp_path):
    orders = {n: mold(n, [struct.pack(">c19xI12x", b"A", n)]) for n in range(1, 200)}
    for name, lost in ("a", (100, 101, 102)), ("b", (7, 101, 102)):
        channel_of(tmp_path / name, [(n, p) for n, p in orders.items() if n not in lost]).close()
    with example("feed_gaps.py", tmp_path / "a", tmp_path / "b") as process:
        assert process.finish().splitlines()[1:] == [
            "gap: 2 from 101",
            f"{sum(orders) - 203} shares were offered, and 2 messages are missing",
        ]


def test_spead_blocks(release, today, host, tmp_path):
    wire = [packet for _, packet in on_a_bad_wire(8192, 8972)]
    source = release.root / "examples/spead_blocks.py"
    with (
        running(host, max_datagram=8972, depth=1024) as daemon,
        today.python(daemon, source, "test", tmp_path) as process,
        Talk(daemon) as talk,
    ):
        process.line()
        talk.send(*wire)
        process.finish()
    saved = [(int(path.stem), np.load(path)) for path in sorted(tmp_path.glob("*.npz"))]
    ours = [(index, each["data"].tobytes(), each["present"].tolist()) for index, each in saved]
    is_same = ours == by_spead2(wire, 8192)
    assert is_same and len(ours) == 10


def test_samples(example, daemon, tmp_path):
    samples, file = np.arange(1000, dtype="<i2"), tmp_path / "samples.npy"
    with example("samples_numba.py", "test", 1000, file) as process, daemon.host.socket() as peer:
        process.line()
        for start in 500, 0:
            peer.sendto(struct.pack(">q", start) + samples[start:][:500].tobytes(), TO)
        assert process.finish() == "2 packets, 48 missing"
    assert (np.load(file) == samples).all()


def test_quic(example, daemon, tmp_path):
    async def download(size):
        configuration = QuicConfiguration(alpn_protocols=["bytes"], server_name="example.test")
        configuration.load_verify_locations(str(certificate))
        async with asyncio.timeout(60), connect(*TO, configuration=configuration) as client:
            reader, writer = await client.create_stream()
            writer.write(b"%d\n" % size)
            writer.write_eof()
            return await reader.read()

    certificate, key = tmp_path / "certificate", tmp_path / "key"
    options = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=example.test"
    options += " -addext subjectAltName=DNS:example.test"
    daemon.host.run(need_tool("openssl"), *options.split(), "-out", certificate, "-keyout", key)
    with example("quic_server.py", "test", certificate, key) as server, daemon.host.entered():
        assert server.line() == f"serving on port {PORT}"
        assert asyncio.run(download(10_000)) == random.Random(10_000).randbytes(10_000)
