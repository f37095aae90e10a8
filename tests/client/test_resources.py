"""What a process keeps of a channel after `close` and `fork`, and how often it maps a pool."""

import os
import re
import signal
from contextlib import ExitStack
from pathlib import Path

import pytest
from numba import njit

import tiled
from tests.client import c_client
from tests.client.talk import started
from tests.support.daemon import running
from tests.support.programs import program
from tests.support.waiting import wait_until

NOBODY = 65534
SEGMENT = r"/dev/shm/tiled-\S+|memfd:tiled-control"


def mapped(pid="self"):
    return re.findall(SEGMENT, Path(f"/proc/{pid}/maps").read_text())


def opened(pid="self"):
    links = (Path(f"/proc/{pid}/fd", name) for name in os.listdir(f"/proc/{pid}/fd"))
    return sorted(os.readlink(link) for link in links if link.is_symlink())


def use_plainly(channel):
    channel.fileno()
    return channel.recv_batch(timeout=0).lengths


def use_compiled(channel):
    return njit(lambda channel: len(channel.recv_batch(1, 0.0)))(channel)


def use_for_calls(channel):
    return tiled.rpc.Server(channel), tiled.rpc.Client(channel, ("127.0.0.1", 7))


@pytest.mark.parametrize("use", [use_plainly, use_compiled, use_for_calls])
def test_a_closed_channel_keeps_no_memory_and_no_descriptor(shared, use):
    with shared.bind() as channel:
        use(channel)  # loads its code
    before = mapped(), opened()
    with shared.bind() as channel:
        _kept = use(channel)
        assert len(mapped()) > len(before[0])
    wait_until(lambda: set(mapped()) <= set(before[0]) and set(opened()) <= set(before[1]))


def test_what_a_user_keeps_mapped_counts_against_its_quota(host):
    source = """
        kept = []
        try:
            for _ in range(20):
                with tiled.bind(depth=1024) as channel:
                    kept.append((channel, channel.recv_batch(timeout=0).pool))
        except tiled.InUse as error:
            print(len(kept), error)
        kept = [channel for channel, _ in kept]
        for _ in range(20):
            with tiled.bind(depth=1024) as channel:
                kept.append(channel)
        print("done")
    """
    with running(host, daemon={"user_memory": "8 MiB", "bind_allow": NOBODY}) as daemon:
        with program(daemon, source, uid=NOBODY) as process:
            count, _, message = process.line().partition(" ")
            assert 2 <= int(count) <= 4 and "drop its batches" in message
            assert process.finish() == "done"


PARENT = """
import os, signal
channel = tiled.attach("test", name="n")
batch, server = channel.recv_batch(timeout=0), tiled.rpc.Server(channel)
if not os.fork():
    print(os.getpid())
signal.pause()
"""
PARENT_IN_C = r"""
#include <tiled.h>
int main(void) {
    tiled_channel channel;
    tiled_options options = tiled_defaults();
    options.name = "n";
    if (tiled_attach(&channel, "test", &options)) return 1;
    if (!fork() && tiled_wait(&channel, 0) == -EBADF) printf("%d\n", getpid()), fflush(stdout);
    return pause();
}
"""


@pytest.mark.parametrize("language", ["python", "c"])
@pytest.mark.parametrize("restarts", [False, True])
def test_a_child_does_not_keep_its_dead_parents_name(host, tmp_path, language, restarts):
    with running(host) as daemon:
        if language == "c":
            parent = started(daemon, c_client.build(tmp_path / "parent", PARENT_IN_C))
        else:
            parent = program(daemon, PARENT)
        with parent as process:
            child = int(process.line())
            try:
                assert language == "c" or mapped(child) == []
                if restarts:
                    daemon.stop()
                process.kill(), process.wait()
                if restarts:
                    daemon.start()
                daemon.attach(name="n").close()
            finally:
                os.kill(child, signal.SIGKILL)


def test_a_pool_is_mapped_once_for_all_its_channels(host, tmp_path):
    channels = [{"name": f"c{n}", "ports": 9000 + n, "depth": 64} for n in range(8)]
    library = c_client.load(tmp_path)
    with running(host, channels) as daemon, ExitStack() as stack:
        (pool,) = (str(path) for path in daemon.segments() if "-pool-" in path.name)
        for each in channels[:4]:
            stack.enter_context(daemon.attach(each["name"]))
            stack.enter_context(daemon.attach(each["name"], observe=True))
        assert mapped().count(pool) == 1
        for each in channels[4:]:
            stack.enter_context(c_client.Channel(library, daemon.run_dir, each["name"]))
        assert mapped().count(pool) == 2
        stack.close()
        assert mapped().count(pool) == 0
