"""The kernel is the oracle: a program gives the same results with and without the library."""

import os
import subprocess
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import pytest

from tests.support.daemon import running
from tests.support.needs import need_tool, size
from tests.support.netns import Namespace
from tiled.exec import preload

SANITIZERS = {
    "plain": "-Wall -Wextra -Werror",
    "ASan and UBSan": "-fsanitize=address,undefined -fno-sanitize-recover=all",
    "TSan": "-fsanitize=thread -Wno-tsan",
}
ENVIRONMENT = {
    "ASAN_OPTIONS": "verify_asan_link_order=0:detect_leaks=0:use_sigaltstack=0",
    "TSAN_OPTIONS": "die_after_fork=0:halt_on_error=1",
}


def build(folder, name, flags):
    source, program = Path(__file__).with_name(f"{name}.c"), folder / name
    options = "-g", "-O1", "-D_FORTIFY_SOURCE=2", "-pthread", *flags.split()
    subprocess.run([need_tool("gcc"), *options, source, "-o", program], check=True)
    return program


def run(host, *command, library="", environment=(), pinned=False):
    """The sanitizers' address ranges are too narrow for some kernels' random ones.

    A sender that moves between CPUs may have its packets reordered, unless it is `pinned`.
    """
    cpus = ("taskset", "-c", str(min(os.sched_getaffinity(0)))) * pinned
    words = *cpus, need_tool("setarch"), "-R", "env", f"LD_PRELOAD={library}", *command
    return host.run(*words, env=os.environ | ENVIRONMENT | dict(environment), timeout=100)


@contextmanager
def kernel_and_library(kind, monkeypatch):
    """Two ways to run a program, and the daemon of the second."""
    monkeypatch.setenv("CC", f"gcc {SANITIZERS[kind]}")
    with Namespace() as plain, Namespace() as host, running(host) as daemon:
        environment = daemon.environment | {"TILED_EXEC_DEPTH": "128"}
        ours = partial(run, host, library=preload.library(), environment=environment)
        yield partial(run, plain), ours, daemon


@pytest.mark.parametrize("kind", SANITIZERS)
def test_random_calls_give_what_the_kernel_gives(kind, tmp_path, monkeypatch):
    program = build(tmp_path, "random_calls", SANITIZERS[kind])
    first = 1000 * list(SANITIZERS).index(kind)
    with kernel_and_library(kind, monkeypatch) as (kernel, ours, daemon):
        for seed in range(first, first + size(4, 100)):
            expected, done = (
                way(program, str(seed), "1500", pinned=True) for way in (kernel, ours)
            )
            assert "stays with the kernel" not in done.stderr
            assert done.stdout.split("\n-- ") == expected.stdout.split("\n-- "), seed
        assert daemon.settled_books().published > 4000


@pytest.mark.parametrize("kind", SANITIZERS)
def test_threads_signals_and_forks(kind, tmp_path, monkeypatch):
    program = build(tmp_path, "concurrent", SANITIZERS[kind])
    with kernel_and_library(kind, monkeypatch) as (kernel, ours, daemon):
        assert kernel(program).stderr == ours(program).stderr == ""
        assert daemon.settled_books().published > 12_000
    if kind == "plain":
        assert all(b"__%s_chk" % name in program.read_bytes() for name in (b"recvfrom", b"read"))
