"""The release's examples, run on today's code."""

import asyncio
import random
import signal
import socket
import struct

import numpy as np
import pytest
from aioquic.asyncio import connect
from aioquic.quic.configuration import QuicConfiguration

from tests.support.daemon import PORT
from tests.support.needs import need_tool

TO = "127.0.0.1", PORT
ECHOES = "echo.py", "echo_numba.py", "consumer.c"
LAST_LINES = {"rpc_calls.py": "ZeroDivisionError", "segments_grid.py": "now read-only"}
OTHERS = "feed_gaps.py", "samples_numba.py", "quic_server.py"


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


def test_feed_gaps(example, daemon):
    group = "239.1.1.1"
    with example("feed_gaps.py", group, 9500, "lo") as process, daemon.host.socket() as peer:
        assert process.line() == f"joined {group}"
        peer.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, socket.inet_aton(TO[0]))
        for number, kind in (1, b"Q"), (4, b"Q"), (5, b"E"):
            peer.sendto(struct.pack(">Qc", number, kind), (group, 9500))
        assert process.finish().splitlines() == [
            "gap: 2 to 3",
            "3 received, 2 in gaps, 0 late, 0 lost in our ring",
        ]


def test_samples(example, daemon, tmp_path):
    samples, file = np.arange(1000, dtype="<i2"), tmp_path / "samples.npy"
    with example("samples_numba.py", "test", 1000, file) as process, daemon.host.socket() as peer:
        process.line()
        for start in 500, 0:
            peer.sendto(struct.pack(">q", start) + samples[start:][:500].tobytes(), TO)
        assert process.finish() == "1000 samples, 0 missing"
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
