"""Each example, run as a user would."""

import asyncio
import random
import signal
import socket
import struct

import numpy as np
import pytest
from aioquic.asyncio import connect
from aioquic.quic.configuration import QuicConfiguration

from tests.captures.files import channel_of
from tests.client.talk import example, numbered
from tests.feeds.exchanges import mold
from tests.support.daemon import PORT, running
from tests.support.needs import need_tool
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST


@pytest.mark.parametrize("name", ["echo.py", "echo_numba.py"])
def test_echo(shared, talk, name):
    with example(shared, name, "test") as process:
        assert process.line() == "echoing on port 9000"
        talk.send(*numbered(500), b"")
        assert talk.receive(501) == [*numbered(500), b""]
        process.send_signal(signal.SIGINT)
        process.finish()


def test_the_feed_handler_runs_on_captures(shared, tmp_path):
    orders = {n: mold(n, [struct.pack(">c19xI12x", b"A", n)]) for n in range(1, 900)}
    for name, lost in ("a", (100, 101, 102, 500)), ("b", (7, 101, 102, 500)):
        channel_of(tmp_path / name, [(n, p) for n, p in orders.items() if n not in lost]).close()
    with example(shared, "feed_gaps.py", tmp_path / "a", tmp_path / "b") as process:
        assert process.finish().splitlines()[1:] == [
            "gap: 2 from 101",
            "gap: 1 from 500",
            f"{sum(orders) - 703} shares were offered, and 3 messages are missing",
        ]


def test_samples_are_assembled_from_shuffled_packets(shared, talk, tmp_path):
    samples = np.random.default_rng(1).integers(-30_000, 30_000, 100_000, "<i2")
    starts = sorted(
        range(0, len(samples), 500), key=lambda at: at + random.Random(at).randrange(20_000)
    )
    packets = [struct.pack(">q", start) + samples[start:][:500].tobytes() for start in starts]
    strays = b"runt", struct.pack(">qi", 99_999, 1), struct.pack(">qi", -1, 1)
    with example(shared, "samples_numba.py", "test", len(samples), tmp_path / "s.npy") as process:
        process.line()
        talk.send(*strays, packets[0], *packets)
        assert process.finish() == "200 packets, 0 missing"
    assert (np.load(tmp_path / "s.npy") == samples).all()


def make_certificate(host, folder):
    certificate, key = folder / "certificate", folder / "key"
    options = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=example.test"
    options += " -addext subjectAltName=DNS:example.test"
    host.run(need_tool("openssl"), *options.split(), "-out", certificate, "-keyout", key)
    return certificate, key


async def download(certificate, size):
    configuration = QuicConfiguration(alpn_protocols=["bytes"], server_name="example.test")
    configuration.load_verify_locations(str(certificate))
    async with connect(HOST[socket.AF_INET], PORT, configuration=configuration) as client:
        reader, writer = await client.create_stream()
        writer.write(b"%d\n" % size)
        writer.write_eof()
        return await reader.read()


@pytest.mark.parametrize("provider", PROVIDERS)
def test_an_aioquic_client_on_a_socket_downloads_20_mb(provider, tmp_path):
    size = 20_000_000
    with rig_for(provider) as rig, running(rig) as daemon:
        certificate, key = make_certificate(rig.host, tmp_path)
        with example(daemon, "quic_server.py", "test", certificate, key) as server:
            assert server.line() == "serving on port 9000"
            with rig.peer.entered():
                content = asyncio.run(asyncio.wait_for(download(certificate, size), 200))
        is_intact = content == random.Random(size).randbytes(size)
        assert is_intact
        assert daemon.settled_books().tx_packets[rig.path] > size / 1500
