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

from tests.client.talk import example, numbered
from tests.support.daemon import PORT, running
from tests.support.needs import need_tool
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER


@pytest.mark.parametrize("name", ["echo.py", "echo_numba.py"])
def test_echo(shared, talk, name):
    with example(shared, name, "test") as process:
        assert process.line() == "echoing on port 9000"
        talk.send(*numbered(500), b"")
        assert talk.receive(501) == [*numbered(500), b""]
        process.send_signal(signal.SIGINT)
        process.finish()


def test_the_feed_handler_finds_the_gaps():
    group, numbers = "239.1.1.1", [*range(5, 100), *range(103, 500), 101, *range(501, 900)]
    with (
        rig_for("socket") as rig,
        running(rig) as daemon,
        example(daemon, "feed_gaps.py", group, 9500, rig.interface) as process,
        rig.peer.socket() as sender,
    ):
        assert process.line() == f"joined {group}"
        here = socket.inet_aton(PEER[socket.AF_INET])
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, here)
        packets = [struct.pack(">Qc", number, b"Q") for number in numbers]
        for packet in b"runt", *packets, struct.pack(">Qc", 900, b"E"):
            sender.sendto(packet, (group, 9500))
        assert process.finish().splitlines() == [
            "gap: 100 to 102",
            "gap: 500 to 500",
            "893 received, 4 in gaps, 1 late, 0 lost in our ring",
        ]


def test_samples_are_assembled_from_shuffled_packets(shared, talk, tmp_path):
    samples = np.random.default_rng(1).integers(-30_000, 30_000, 100_000, "<i2")
    starts = random.Random(1).sample(range(0, len(samples), 500), 200)
    packets = [struct.pack(">q", start) + samples[start:][:500].tobytes() for start in starts]
    strays = b"runt", struct.pack(">qi", 99_999, 1), struct.pack(">qi", -1, 1)
    with example(shared, "samples_numba.py", "test", len(samples), tmp_path / "s.npy") as process:
        process.line()
        talk.send(*strays, packets[0], *packets)
        assert process.finish() == "100000 samples, 0 missing"
    assert (np.load(tmp_path / "s.npy") == samples).all()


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
    size, certificate, key = 20_000_000, tmp_path / "certificate", tmp_path / "key"
    options = "req -x509 -nodes -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=example.test"
    options += " -addext subjectAltName=DNS:example.test"
    with rig_for(provider) as rig, running(rig) as daemon:
        rig.host.run(need_tool("openssl"), *options.split(), "-out", certificate, "-keyout", key)
        with example(daemon, "quic_server.py", "test", certificate, key) as server:
            assert server.line() == "serving on port 9000"
            with rig.peer.entered():
                content = asyncio.run(asyncio.wait_for(download(certificate, size), 200))
        is_intact = content == random.Random(size).randbytes(size)
        assert is_intact
        assert daemon.settled_books().tx_packets[rig.path] > size / 1500
