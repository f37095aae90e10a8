"""A consumer's first moments: what it loads, and from how many threads."""

import pytest

from tests.support.programs import program

EVERYTHING = """
import ctypes, sys
from pathlib import Path
of_ctypes = Path("/proc/self/maps").read_text().count(" rwx")  # its import makes one on 3.14
with tiled.bind() as near, tiled.bind() as far, tiled.segments.Exporter(far) as exporter:
    descriptor = exporter.create(bytearray(b"abc")).publish(1, {"127.0.0.1": "r"})
    with tiled.segments.connect(near, descriptor.descriptor("127.0.0.1")) as remote:
        assert remote.get(0, 3) == b"abc"
tiled.aio, tiled.attach("test").recv_batch(timeout=0)
maps = Path("/proc/self/maps").read_text()
has_rwx = maps.count(" rwx") > of_ctypes
print(sorted({"numba", "llvmlite"} & sys.modules.keys()), "llvm" in maps.lower(), has_rwx)
"""

# PR_SET_MDWE, as systemd's MemoryDenyWriteExecute sets it. Children inherit it.
DENY = """
import ctypes
assert ctypes.CDLL(None).prctl(65, *map(ctypes.c_ulong, (1, 0, 0, 0))) == 0, "needs Linux 6.3"
"""

AT_ONCE = """
import sys, threading
from concurrent.futures import ThreadPoolExecutor
sys.setswitchinterval(1e-5)

def echo():
    with tiled.bind(depth=64) as channel:
        channel.sendto(b"x", ("127.0.0.1", channel.ports[0]))
        channel.fileno()
        assert channel.recv_batch(timeout=20).payloads() == [b"x"]

def serve():
    with tiled.rpc.Server(tiled.bind(depth=64)) as server:
        server.serve(0)

def export():
    tiled.segments.Exporter(tiled.bind(depth=64)).close()

def run(use):
    start.wait()
    use()

uses = [export, serve, echo, lambda: tiled.aio, lambda: tiled.embedded] * 2
start = threading.Barrier(len(uses))
with ThreadPoolExecutor(len(uses)) as pool:
    list(pool.map(run, uses))
print("done")
"""

# Holds the import of tiled.rpc open until another thread has begun to import tiled.segments.
OVERLAPPING_IMPORTS = """
import sys, threading, time
from concurrent.futures import ThreadPoolExecutor
import tiled.client.channel
inside = threading.Event()

def pause(frame, event, _):
    if frame.f_globals.get("__name__") == "tiled.rpc" and not inside.is_set():
        inside.set()
        time.sleep(0.5)

def first():
    sys.settrace(pause)
    return tiled.rpc.Client

with ThreadPoolExecutor() as pool:
    found = [pool.submit(first), pool.submit(lambda: inside.wait() and tiled.segments.Exporter)]
    print(*(each.result().__name__ for each in found))
"""

FORK_DURING_SET_UP = """
import os, signal, sys, threading
import tiled.rpc
inside, may_go_on = threading.Event(), threading.Event()

def pause(frame, event, _):
    if frame.f_code.co_qualname == "Endpoint.__init__":
        inside.set()
        may_go_on.wait()

def first():
    sys.settrace(pause)
    tiled.rpc.Server(tiled.bind(depth=64)).close()

threading.Thread(target=first).start()
assert inside.wait(60)
if not os.fork():
    signal.alarm(20)
    tiled.rpc.Server(tiled.bind(depth=64)).close()
    os._exit(0)
may_go_on.set()
print(os.wait()[1])
"""


def test_a_consumer_loads_no_llvm(shared):
    with program(shared, EVERYTHING) as process:
        assert process.finish() == "[] False False"


@pytest.mark.parametrize("cache", ["warm", "cold"])
def test_a_consumer_works_where_executable_memory_is_denied(shared, cache, tmp_path, monkeypatch):
    if cache == "cold":
        monkeypatch.setenv("TILED_CACHE_DIR", str(tmp_path))
    source = EVERYTHING if cache == "warm" else 'tiled.attach("test").recv_batch(timeout=0)'
    with program(shared, DENY + source) as process:
        process.finish()


def test_the_first_uses_may_come_from_many_threads_at_once(shared):
    for _ in range(5):
        with program(shared, AT_ONCE) as process:
            assert process.finish() == "done"


def test_two_threads_may_import_the_libraries_at_once(shared):
    with program(shared, OVERLAPPING_IMPORTS) as process:
        assert process.finish() == "Client Exporter"


def test_a_fork_during_another_threads_set_up_leaves_the_child_free_to_do_its_own(shared):
    with program(shared, FORK_DURING_SET_UP) as process:
        assert process.finish() == "0"
