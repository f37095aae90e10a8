"""The kernel is the oracle: a program gives the same results with and without the library."""

import os
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.support.daemon import running
from tests.support.needs import need_tool, size
from tests.support.rig import veth_rig
from tiled.exec import preload

SANITIZERS = {
    "plain": "-Wall -Wextra -Werror",
    "ASan and UBSan": "-fsanitize=address,undefined -fno-sanitize-recover=all",
    "TSan": "-fsanitize=thread -Wno-tsan",
}
SETTINGS = [*((kind, "xdp") for kind in SANITIZERS), ("plain", "socket")]
ENVIRONMENT = {
    "ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0:use_sigaltstack=0",
    "TSAN_OPTIONS": "die_after_fork=0:halt_on_error=1",
}


def build(folder, name, flags):
    source, program = Path(__file__).with_name(f"{name}.c"), folder / name
    options = "-g", "-O1", "-D_FORTIFY_SOURCE=2", "-pthread", *flags.split()
    subprocess.run([need_tool("gcc"), *options, source, "-o", program], check=True)
    return program


def run(rig, *command, library="", environment=(), pinned=False):
    """The sanitizers' address ranges are too narrow for some kernels' random ones.

    A sender that moves between CPUs may have its packets reordered, unless it is `pinned`.
    """
    cpus = ("taskset", "-c", str(min(os.sched_getaffinity(0)))) * pinned
    words = *cpus, need_tool("setarch"), "-R", "env", f"LD_PRELOAD={library}", *command
    variables = os.environ | ENVIRONMENT | dict(environment)
    return rig.host.run(*words, rig.peer.path, env=variables, timeout=200)


@contextmanager
def with_second_addresses(provider):
    with veth_rig(provider) as rig:
        rig.host.ip("address add 192.0.2.11/24 dev eth0")
        rig.peer.ip("address add 192.0.2.12/24 dev wire0")
        for host in "192.0.2.1", "192.0.2.11", "2001:db8::1":
            rig.peer.run("ping", "-c1", host)
        rig.host.run("ping", "-c1", "192.0.2.12")
        yield rig


@contextmanager
def kernel_and_library(kind, provider, monkeypatch):
    """Two ways to run a program, and the daemon of the second."""
    monkeypatch.setenv("CC", f"gcc {SANITIZERS[kind]}")
    with (
        with_second_addresses("socket") as plain,
        with_second_addresses(provider) as rig,
        running(rig, ports=[9000, 9001], depth=512) as daemon,
    ):
        ours = partial(run, rig, library=preload.library(), environment=daemon.environment)
        yield partial(run, plain), ours, daemon


@pytest.mark.parametrize(("kind", "provider"), SETTINGS)
def test_random_calls_give_what_the_kernel_gives(kind, provider, tmp_path, monkeypatch):
    program = build(tmp_path, "random_calls", SANITIZERS[kind])
    first, seen = 1000 * SETTINGS.index((kind, provider)), ""
    with kernel_and_library(kind, provider, monkeypatch) as (kernel, ours, daemon):
        for seed in range(first, first + size(2, 60)):
            expected, done = (
                way(program, str(seed), "1000", pinned=True) for way in (kernel, ours)
            )
            assert done.stdout.split("\n-- ") == expected.stdout.split("\n-- "), seed
            seen += done.stdout
        assert daemon.settled_books().published > 500
    assert all(f"\n{each}" in seen for each in ("fork", "exec", "passes", "fread"))


@pytest.mark.parametrize("kind", SANITIZERS)
def test_threads_signals_and_forks(kind, tmp_path, monkeypatch):
    program = build(tmp_path, "concurrent", SANITIZERS[kind])
    with kernel_and_library(kind, "xdp", monkeypatch) as (kernel, ours, daemon):
        assert kernel(program, "9000").stderr == ""
        for port in "9000", "9100":
            before = daemon.settled_books().published
            assert ours(program, port).stderr == ""
            assert daemon.settled_books().published - before > 5000
    if kind == "plain":
        assert all(b"__%s_chk" % name in program.read_bytes() for name in (b"recvfrom", b"read"))
