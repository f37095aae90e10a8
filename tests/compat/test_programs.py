"""A program that follows the release's manual keeps working, or is told the upgrade step."""

import sys
from functools import partial

import pytest

from tests.compat.versions import HERE
from tests.support.daemon import PORT

PROGRAMS = HERE / "programs"
TO = "127.0.0.1", PORT


def test_a_consumer_of_the_whole_api_runs_on_todays_code(today, daemon):
    with today.python(daemon, PROGRAMS / "consumer.py") as process:
        assert process.finish() == "done"


def test_the_releases_clients_are_refused_with_the_cure(release, daemon, tmp_path):
    echo = release.compile_c(release.root / "examples/consumer.c", tmp_path / "consumer")
    environment = daemon.environment | release.variables
    for command, cure in [
        ([sys.executable, PROGRAMS / "consumer.py"], "Install the same version"),
        ([echo, "test"], "Compile with the tiled.h of its version"),
    ]:
        assert cure in daemon.host.run(*command, env=environment, check=False, timeout=280).stderr


@pytest.fixture(scope="module")
def daemons(release, daemon):
    """One of each version, on one host."""
    with release.daemon(daemon.host, channels=[]) as old:
        yield {"release": old, "today": daemon}


@pytest.fixture(params=[("release", "today"), ("today", "release")], ids="-calls-".join)
def pair(request, daemons):
    """What starts a program of the calling version, and what starts one of the serving version."""
    return [partial(request.getfixturevalue(name).python, daemons[name]) for name in request.param]


def test_calls_and_segments_cross_versions(pair):
    calling, serving = pair
    with serving(PROGRAMS / "server.py") as server:
        with calling(PROGRAMS / "caller.py", *server.line().split()) as caller:
            assert caller.finish() == "done"
        assert server.finish() == f"filled {sum(range(1 << 17))}"


def test_what_numba_cached_under_the_release_does_no_harm(release, today, host, tmp_path):
    (script := tmp_path / "cached.py").write_text((PROGRAMS / "cached.py").read_text())
    said = []
    for version in release, today, today:
        with (
            version.daemon(host) as daemon,
            version.python(daemon, script) as process,
            host.socket() as peer,
        ):
            assert process.line() == "attached"
            peer.sendto(b"hello", TO)
            said.append(process.finish())
            assert peer.recv(100) == b"hello"
    assert (said[0], said[1][0], said[2]) == ("1 compiled", "1", "1 cached")
