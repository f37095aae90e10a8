"""tiled recv, tiled send and tiled capture."""

import random
import re
import signal
import struct
import subprocess
import time
from socket import AF_INET, AF_INET6

import pytest

from tests.client.talk import Talk, numbered, started
from tests.daemon.test_echo import warm_up
from tests.support.daemon import PORT, TILED, running
from tests.support.freezing import freeze
from tests.support.needs import need_tool
from tests.support.programs import echoing
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST
from tests.support.waiting import wait_until

BINARY = {"text": False, "stderr": subprocess.PIPE}


@pytest.mark.parametrize(
    ("options", "printed"),
    [([], b"ab\xff"), (["--format=lines"], b"ab\n\n\xff\n"), (["--format=hex"], b"6162\n\nff\n")],
)
def test_recv_writes_as_many_as_it_was_told(shared, talk, options, printed):
    wait_until(lambda: not shared.consumers())
    with started(shared, *TILED, "recv", "test", "--count", "3", *options, **BINARY) as process:
        wait_until(shared.consumers)
        shared.attach().close()  # once this is answered, the tiles know of the other too
        talk.send(b"ab", b"", b"\xff", b"one too many")
        assert process.finish() + b"\n" * bool(options) == printed


def test_recv_waits_for_a_daemon_that_has_gone_as_long_as_it_was_told(host):
    with (
        running(host) as daemon,
        started(daemon, *TILED, "recv", "test", "--reconnect=0", **BINARY) as hasty,
        started(daemon, *TILED, "recv", "test", "--reconnect=inf", "-n1", **BINARY) as patient,
    ):
        wait_until(lambda: len(daemon.consumers()) == 2)
        daemon.attach().close()  # once this is answered, so are they
        daemon.stop(signal.SIGKILL)
        assert hasty.wait(20) == 1 and b"daemon" in hasty.stderr.read()
        with Talk(daemon.start()) as talk:
            wait_until(lambda: "attached" in [each["state"] for each in daemon.consumers()])
            talk.send(b"back")
        assert patient.finish() == b"back"


def test_recv_under_a_name_resumes_and_a_time_out_fails_a_count(host):
    with running(host) as daemon, Talk(daemon) as talk:
        daemon.attach(name="me").close()
        talk.send(b"a", b"b", b"c")
        assert daemon.command("recv", "test", "--name=me", "-n", "2").stdout == "ab"
        short = daemon.command("recv", "test", "--name=me", "-n", "2", "--timeout=0", check=False)
    assert (short.stdout, short.returncode) == ("c", 1) and "only 1 of 2" in short.stderr


@pytest.mark.parametrize(
    ("options", "text", "sent"),
    [
        ([], "a\n\nb", [b"a\n", b"\n", b"b"]),
        (["--format=lines", "--count=2"], "a\n\nb\n", [b"a", b""]),
        (["--format=hex"], "00ff\n", [b"\0\xff"]),
        (["--size=1000"], "a\n" * 50_100, [b"a\n" * 500] * 100 + [b"a\n" * 100]),
    ],
    ids=["raw", "lines", "hex", "size"],
)
def test_send_cuts_its_input(shared, channel, talk6, options, text, sent):
    shared.command("send", "test", f"[::1]:{talk6.address[1]}", *options, input=text)
    assert talk6.receive(len(sent)) == sent and talk6.hears_nothing_else(channel)


@pytest.mark.parametrize(
    ("arguments", "text", "status", "cause"),
    [
        (["send", "test", "::1:9"], "", 2, "is not HOST:PORT"),
        (["send", "test", "127.0.0.1:70000"], "", 2, "is not an address"),
        (["send", "test", "127.0.0.1:9", "--format=hex"], "zz\n", 2, "line 1"),
        (["send", "test", "127.0.0.1:9"], "a" * 400_000, 1, "--size"),
        (["send", "test", "192.0.2.99:9"], "a\n", 1, "1 no_route"),
        (["recv", "tset"], "", 1, "no channel"),
        (["capture", "test", "-w", "/nonexistent/file"], "", 1, "No such file"),
    ],
    ids=lambda value: value[:16] if isinstance(value, str) else "",
)
def test_a_mistake_gets_one_line(shared, arguments, text, status, cause):
    done = shared.command(*arguments, input=text, check=False)
    assert (done.returncode, done.stderr.count("\n")) == (status, 1) and cause in done.stderr


def decoded(capture, *fields):
    checks = "-o udp.check_checksum:TRUE -o ip.check_checksum:TRUE -r - -T fields"
    command = [need_tool("tshark"), "-n", *checks.split(), *(f"-e{field}" for field in fields)]
    printed = subprocess.run(command, input=capture, capture_output=True, check=True).stdout
    return [line.split("\t") for line in printed.decode().splitlines()]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_tshark_reads_both_directions_from_a_capture(provider):
    payloads = [random.Random(size).randbytes(size) for size in (1, 2, 333, 1400)]
    with rig_for(provider) as rig, running(rig) as daemon, echoing(daemon):
        clients = {family: rig.peer.socket(family) for family in (AF_INET, AF_INET6)}
        for family, client in clients.items():
            warm_up(rig, daemon, client, family)
        with started(daemon, *TILED, "capture", "test", "-w", "-", "-n", "16", **BINARY) as process:
            assert b"capturing" in process.stderr.readline()
            began = time.time()
            for family, client in clients.items():
                with client:
                    for payload in payloads:
                        client.sendto(payload, (HOST[family], PORT))
                        assert client.recv(2000) == payload
            capture = process.stdout.read()
            assert process.wait() == 0
    fields = "frame.packet_flags_direction udp.payload udp.checksum.status ip.checksum.status"
    rows = decoded(capture, *fields.split(), "frame.time_epoch", "udp.srcport")
    received, sent = ([row for row in rows if int(row[0], 16) == way] for way in (1, 2))
    for half in received, sent:
        assert [bytes.fromhex(row[1]) for row in half] == payloads * 2
        assert [row[3] for row in half] == ["1"] * 4 + [""] * 4
    # A frame from the fast path is as it came, and veth leaves its checksum unfinished.
    assert {row[2] for row in (sent if provider == "xdp" else rows)} == {"1"}
    assert {row[5] for row in sent} == {str(PORT)}
    assert all(began - 1 < float(row[4]) < time.time() for row in rows)
    assert any(not row[4].endswith("000") for row in rows)


def test_a_capture_of_all_shards_holds_nobody_back_and_counts_what_it_missed(host, tmp_path):
    file, keys = tmp_path / "all.pcapng", {"shard_by": {"offset": 0, "bytes": 1}, "depth": 64}
    with (
        running(host, shards=2, **keys) as daemon,
        Talk(daemon) as talk,
        started(daemon, *TILED, "capture", "test", "-w", file, **BINARY) as process,
    ):
        process.stderr.readline()
        freeze(process.pid)
        talk.send(*numbered(1000))
        assert daemon.books().published == 1000
        process.send_signal(signal.SIGINT)
        process.send_signal(signal.SIGCONT)
        process.finish()
        kept, lost = map(int, re.findall(rb"\d+", process.stderr.read()))
    rows = decoded(file.read_bytes(), "udp.payload", "frame.drop_count")
    assert kept == len(rows) >= 100 and kept + lost == 1000
    assert {each.hex() for each in numbered(100, 900)} <= {row[0] for row in rows}
    assert sum(int(row[1] or 0) for row in rows) == lost
    assert struct.pack("<HHQ", 7, 8, lost) in file.read_bytes()[-64:]  # isb_osdrop
