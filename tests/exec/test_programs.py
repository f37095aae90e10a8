"""Other people's programs, unmodified, on each provider."""

import asyncio
import json
import random
import re
import socket
import subprocess
from contextlib import contextmanager

import pytest

from tests.client.test_examples import download, make_certificate
from tests.exec.running import programs_of, python, started, under
from tests.support.daemon import PORT, running
from tests.support.needs import need, need_tool
from tests.support.netns import Namespace
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST, PEER
from tests.support.waiting import wait_until

HOST4, HOST6, PEER4 = HOST[socket.AF_INET], HOST[socket.AF_INET6], PEER[socket.AF_INET]


@pytest.fixture(scope="module", params=PROVIDERS)
def place(request):
    with rig_for(request.param) as rig, running(rig) as daemon:
        rig.peer.run("ping", "-c1", HOST4)
        yield rig, daemon


@contextmanager
def carrying(place, *, received=0, sent=0):
    """At least so many packets must take the provider's own path."""
    rig, daemon = place
    before = daemon.settled_books()
    yield
    after = daemon.settled_books()
    assert (after.rx_packets - before.rx_packets)[rig.path] >= received
    assert (after.tx_packets - before.tx_packets)[rig.path] >= sent
    wait_until(lambda: programs_of(daemon) == {"test": []}, what=lambda: programs_of(daemon))


def until_attached(daemon, name):
    wait_until(lambda: programs_of(daemon)["test"] == [name], 120, lambda: programs_of(daemon))


def until_listening(host, kind):
    wait_until(lambda: host.run("ss", f"-Hln{kind}").stdout, 120)


@contextmanager
def on_the_peer(rig, kind, *command):
    with rig.peer.popen(*map(str, command), stdout=subprocess.DEVNULL) as process:
        try:
            until_listening(rig.peer, kind)
            yield
        finally:
            process.kill()


IPERF = "-u", "-J", "-b", "5M", "-l", "1000", "-k", "300"


def check_iperf(report):
    streams = [each["udp"] for each in json.loads(report)["end"]["streams"]]
    assert all(each["packets"] >= 250 and not each["lost_packets"] for each in streams)


@pytest.mark.parametrize("more", [("-4",), ("-6", "-P", "2"), ("-4", "-R")], ids=" ".join)
def test_iperf3_as_the_server(place, more):
    rig, daemon = place
    command = need_tool("iperf3"), "-s", "-1", "-p", PORT
    counts = {"sent" if "-R" in more else "received": 250}
    with carrying(place, **counts), started(daemon, *command) as server:
        until_listening(rig.host, "t")
        host = HOST6 if "-6" in more else HOST4
        options = (*IPERF[:-1], "600") if "-P" in more else IPERF
        check_iperf(rig.peer.run("iperf3", "-c", host, "-p", str(PORT), *options, *more).stdout)
        server.finish()


def test_iperf3_as_the_client(place):
    """Its port is of the kernel's choosing, and goes on the fast path once it has had traffic."""
    rig, daemon = place
    fast = carrying(place, received=(rig.path == "fast"))
    with fast, on_the_peer(rig, "t", need_tool("iperf3"), "-s", "-1"):
        options = "-u", "-J", "-b", "1M", "-l", "1000", "-k", "300", "-R"
        check_iperf(under(daemon, "iperf3", "-c", PEER4, *options).stdout)


def sockperf(mode, host):
    return need_tool("sockperf"), mode, "-i", host, "-p", str(PORT), "-t", "1", "--mps", "2000"


def check_ping_pong(report):
    assert "dropped messages = 0; # duplicated messages = 0; # out-of-order messages = 0" in report
    assert int(re.search(r"Valid Duration.*ReceivedMessages=(\d+)", report)[1]) > 20


def test_sockperf_as_the_server(place):
    rig, daemon = place
    with carrying(place, received=500, sent=20):
        with started(daemon, need_tool("sockperf"), "server", "-p", PORT) as server:
            until_attached(daemon, "sockperf")
            reports = [rig.peer.run(*sockperf(mode, HOST4)).stdout for mode in ("pp", "tp")]
            wait_until(lambda: daemon.consumers()[0]["lag"] == 0)
            server.send_signal(2)
            handled = int(re.search(r"Total (\d+) messages received", server.finish())[1])
    check_ping_pong(reports[0])
    assert handled > int(re.search(r"Total of (\d+) messages sent", reports[1])[1]) > 200


def test_sockperf_as_the_client(place):
    rig, daemon = place
    with carrying(place, received=(rig.path == "fast")):
        with on_the_peer(rig, "u", need_tool("sockperf"), "server", "-p", PORT):
            check_ping_pong(under(daemon, *sockperf("pp", PEER4)).stdout)
            assert "Summary: Message Rate" in under(daemon, *sockperf("tp", PEER4)).stdout


def test_dnsmasq_answers_dig(place):
    """It binds as root, becomes another user, and goes on in the child of a fork."""
    rig, daemon = place
    options = f"-C /dev/null -R -h -p {PORT} --host-record=a.test,192.0.2.9 --log-facility=-"
    with carrying(place, received=2, sent=1):
        pid_file = daemon.run_dir.parent / "dnsmasq.pid"
        command = need_tool("dnsmasq"), *options.split(), f"--pid-file={pid_file}"
        with started(daemon, *command, stdout=None, stderr=subprocess.DEVNULL) as launcher:
            assert launcher.wait(120) == 0
        try:
            for host in HOST4, HOST6:
                query = need_tool("dig"), "+short", "-p", str(PORT), f"@{host}", "a.test"
                assert rig.peer.run(*query).stdout == "192.0.2.9\n"
            assert programs_of(daemon) == {"test": ["dnsmasq"] * 2}  # one for each IP version
            local = "dig", "+short", "-p", str(PORT), "@127.0.0.1", "a.test"
            assert under(daemon, *local).stdout == "192.0.2.9\n"
        finally:
            subprocess.run(["kill", pid_file.read_text().strip()], check=True)


SOCKETSERVER = """
import socketserver
class Upper(socketserver.DatagramRequestHandler):
    def handle(self):
        self.wfile.write(self.rfile.read().upper())
socketserver.{kind}(("", 9000), Upper).serve_forever()
"""


@pytest.mark.parametrize("kind", ["UDPServer", "ThreadingUDPServer", "ForkingUDPServer"])
def test_socketserver(place, kind):
    rig, daemon = place
    with carrying(place, received=50, sent=45), rig.peer.socket() as client:
        with started(daemon, *python(SOCKETSERVER.format(kind=kind))):
            until_attached(daemon, "python")
            for number in range(50):
                client.sendto(b"word %d" % number, (HOST4, PORT))
                assert client.recvfrom(99) == (b"WORD %d" % number, (HOST4, PORT))


QUIC = """
import asyncio, random
from aioquic.asyncio import serve
from aioquic.quic.configuration import QuicConfiguration
async def answer(reader, writer):
    size = int(await reader.readline())
    writer.write(random.Random(size).randbytes(size))
    writer.write_eof()
async def main():
    configuration = QuicConfiguration(is_client=False, alpn_protocols=["bytes"])
    configuration.load_cert_chain(*sys.argv[1:])
    async with asyncio.TaskGroup() as tasks:
        handle = lambda *stream: tasks.create_task(answer(*stream))
        await serve("::", 9000, configuration=configuration, stream_handler=handle)
        await asyncio.Future()
asyncio.run(main())
"""


def test_aioquic_on_plain_asyncio(place, tmp_path):
    (rig, daemon), size = place, 2_000_000
    files = make_certificate(rig.host, tmp_path)
    with carrying(place, sent=size // 1500), started(daemon, *python(QUIC), *files):
        until_attached(daemon, "python")
        with rig.peer.entered():
            content = asyncio.run(asyncio.wait_for(download(files[0], size), 200))
    is_intact = content == random.Random(size).randbytes(size)
    assert is_intact


def test_cpythons_own_tests_pass(tmp_path):
    suite = "/usr/bin/python3", "-m", "test", "-v", "test_socket", "-m", "*UDP*", "-i", "*UDPLITE*"
    with Namespace() as plain, rig_for("xdp") as rig, running(rig) as daemon:
        expected = plain.run(*suite, check=False, cwd=tmp_path).stdout
        need("result: success" in expected.lower(), "CPython's tests")
        done = under(daemon, *suite, cwd=tmp_path, timeout=280)
    ran = [int(re.search(r"Ran (\d+) tests", each)[1]) for each in (expected, done.stdout)]
    assert ran[0] == ran[1] > 100 and "result: success" in done.stdout.lower()
