"""The release's processes and today's work together."""

import signal
from contextlib import ExitStack
from socket import AF_INET

import pytest

import tiled
from tests.compat.versions import HERE
from tests.daemon.test_supervision import managed
from tests.rpc.relay import relay
from tests.support.daemon import PORT, prepared
from tests.support.rig import HOST, veth_rig
from tests.support.waiting import wait_until

PROGRAMS = HERE / "programs"
TO = "127.0.0.1", PORT


def test_the_releases_python_client_on_todays_daemon(release, daemon):
    with release.python(daemon, PROGRAMS / "consumer.py") as process:
        assert process.finish() == "done"


def test_todays_python_client_on_the_releases_daemon(release, today, host):
    with release.daemon(host) as daemon, today.python(daemon, PROGRAMS / "consumer.py") as process:
        assert process.finish() == "done"


@pytest.mark.parametrize("pair", [("release", "today"), ("today", "release")], ids="-calls-".join)
def test_calls_and_segments(pair, daemon, request):
    calling, serving = map(request.getfixturevalue, pair)
    with serving.python(daemon, PROGRAMS / "server.py") as server:
        with calling.python(daemon, PROGRAMS / "caller.py", *server.line().split()) as caller:
            assert caller.finish() == "done"
        assert server.finish() == f"filled {sum(range(1 << 17))}"


@pytest.mark.parametrize("pair", [("release", "today"), ("today", "release")], ids="-calls-".join)
def test_calls_run_exactly_once_across_a_bad_network(pair, daemon, request):
    calling, serving = map(request.getfixturevalue, pair)
    with serving.python(daemon, PROGRAMS / "counting.py") as server:
        with (
            relay(daemon.host, "127.0.0.1", ("127.0.0.1", int(server.line())), seed=1) as address,
            calling.python(daemon, PROGRAMS / "counting.py", str(address[1])) as caller,
        ):
            assert caller.finish() == "0 packed"
        assert server.finish() == "5000 ran, 1 time at most, 0 packed"


def test_what_the_releases_exporter_lacks_is_named(release, daemon):
    with release.python(daemon, PROGRAMS / "server.py") as server, daemon.bind() as channel:
        with tiled.segments.connect(channel, server.line().split()[1]) as remote:
            with pytest.raises(tiled.VersionMismatch, match="no atomics"):
                remote.fetch_add(0, 1)


def test_what_numba_cached_under_the_release_does_no_harm(release, today, daemon, tmp_path):
    (script := tmp_path / "cached.py").write_text((PROGRAMS / "cached.py").read_text())
    said = []
    for version in release, today, today:
        with version.python(daemon, script) as process, daemon.host.socket() as peer:
            assert process.line() == "attached"
            peer.sendto(b"hello", TO)
            said.append(process.finish())
            assert peer.recv(100) == b"hello"
    assert (said[0], said[1][0], said[2]) == ("1 compiled", "1", "1 cached")


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL], ids=lambda each: each.name)
def test_todays_daemon_adopts_the_releases_memory_under_live_consumers(
    how, release, today, host, tmp_path
):
    echo = release.compile_c(release.root / "examples/consumer.c", tmp_path / "consumer")
    with release.daemon(host, depth=64) as daemon, host.socket() as peer, ExitStack() as stack:

        def exchange(*payloads):
            for payload in payloads:
                peer.sendto(payload, TO)
                assert peer.recv(100) == payload

        def read(count):
            for reader in readers:
                reader.tell(str(count))
            (said,) = {reader.line() for reader in readers}
            return said

        readers = []
        for name, version in ("old", release), ("new", today):
            readers.append(
                stack.enter_context(version.python(daemon, PROGRAMS / "resuming.py", name))
            )
            assert readers[-1].line() == "attached"
        in_c = stack.enter_context(release.started(daemon, echo, "test"))
        assert in_c.line() == f"echoing on port {PORT}"
        daemon.attach(name="away").close()
        exchange(b"read", b"unread")
        assert read(1) == "read lost=0"

        daemon.stop(how)
        today.start_daemon(daemon)
        exchange(b"later")
        # The consumers have not come back yet, and only the release's rings hold "unread".
        assert read(2) == "unread later lost=0"
        for reader in readers:
            reader.tell("1")
        wait_until(lambda: [each["state"] for each in daemon.consumers()].count("attached") == 3)
        exchange(b"last")
        assert [reader.finish() for reader in readers] == ["last lost=0\noutages=1"] * 2
        with daemon.attach(name="away") as away:
            assert away.recv_batch().payloads() == [b"read", b"unread", b"later", b"last"]
        in_c.send_signal(signal.SIGINT)
        assert in_c.finish() == "4 answered, 0 lost"
        assert "Traceback" not in daemon.log


def frames_and_places(daemon):
    """Counters move to a larger segment, and keep their values."""
    return [path for path in daemon.segments() if "-counters-" not in path.name]


@pytest.mark.parametrize("mtu", [1500, 3000])
def test_the_releases_xdp_pools_and_stored_sockets_serve_on(release, today, mtu):
    """The release sized those pools by another rule, and gave its sockets longer names."""
    with (
        veth_rig("xdp", mtu=mtu) as rig,
        prepared(rig, depth=64) as daemon,
        managed(daemon) as manager,
        rig.peer.socket() as peer,
    ):
        to = HOST[AF_INET], PORT
        with release.start_daemon(daemon).attach() as consumer:
            peer.sendto(b"before", to)
            wait_until(lambda: daemon.books().published)
            segments, names = frames_and_places(daemon), set(manager.stored)
            daemon.stop()
            peer.sendto(b"between", to)
            today.start_daemon(daemon)
            wait_until(lambda: daemon.books().published == 2)
            peer.sendto(b"after", to)
            got = [consumer.recvfrom(timeout=10)[0] for _ in range(3)]
            assert (
                got == [b"before", b"between", b"after"] and frames_and_places(daemon) == segments
            )
            assert daemon.settled_books().rx_packets == {"fast": 2, "kernel": 1}
            wait_until(lambda: len(manager.stored) == 2 and names.isdisjoint(manager.stored))
