import pytest

from tests.ops.scripts import output_of, run_python
from tests.support.needs import need_root
from tiled.worker.sandbox import VIOLATION_STATUS

WORKER = """
import ctypes, mmap, os, queue, select, signal, socket, threading, traceback
from tiled.libc import memfd_create
from tiled.logs import configure_logging
from tiled.worker.sandbox import close_sandbox, drop_thread_capabilities
configure_logging("info")
jobs, results = queue.Queue(), queue.Queue()
def tile():
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    drop_thread_capabilities()
    results.put(open("/proc/thread-self/status"))
    results.put(jobs.get()())
threading.Thread(target=tile, name="tile-0", daemon=True).start()
tile_status, own_status = results.get(), open("/proc/thread-self/status")
"""


def test_tile_threads_keep_no_capability_and_the_control_thread_only_its_own():
    need_root()
    said = output_of(
        WORKER,
        """
        close_sandbox(["net_raw"], [])
        for file in tile_status, own_status:
            found = status(file.read())
            print(*(int(found[key], 16) for key in ("CapPrm", "CapEff", "CapInh", "CapAmb")))
            print(found["Seccomp"], found["NoNewPrivs"])
        """,
    )
    net_raw = str(1 << 13)
    assert said == ["0", "0", "0", "0", "2", "1", net_raw, net_raw, "0", "0", "2", "1"]


@pytest.mark.parametrize(
    ("call", "action"),
    [
        ("socket", "socket.socket()"),
        ("execve", "os.execv('/bin/true', ['true'])"),
        ("mmap", "mmap.mmap(-1, 4096, prot=mmap.PROT_READ | mmap.PROT_EXEC)"),
        ("kill", "os.kill(os.getppid(), 0)"),
        ("ioctl", "os.get_terminal_size(1)"),
        ("bpf", "bpf.Map(bpf.MAP_TYPE_HASH, 4, 1)"),
    ],
)
@pytest.mark.parametrize("thread", ["tile-0", "MainThread"])
def test_a_violation_names_the_call_and_ends_the_worker(call, action, thread):
    done = run_python(
        WORKER,
        "from tiled.providers.xdp import bpf",
        "close_sandbox([], ['bpf', 'ioctl'])",
        f"jobs.put(lambda: {action}); results.get(timeout=20)" if thread == "tile-0" else action,
    )
    assert done.returncode == VIOLATION_STATUS
    assert f"thread {thread} made the system call {call}," in done.stderr


def test_a_worker_can_still_do_its_work_but_opens_no_file_and_starts_no_process():
    said = output_of(
        WORKER,
        """
        memory = memfd_create("ring")
        os.ftruncate(memory, 4096)
        near, far = socket.socketpair()
        close_sandbox([], ["memfd_create"])
        socket.send_fds(far, [b"map this"], [memory])
        with select.epoll() as poller:
            poller.register(near)
            poller.poll()
        with mmap.mmap(socket.recv_fds(near, 99, 1)[1][0], 0) as ring:
            print(len(ring))
        os.close(memfd_create("asked for"))
        helper = threading.Thread(target=lambda: print(len(bytearray(1 << 24))))
        helper.start()
        helper.join()
        for refused in (lambda: open(os.devnull), os.fork):
            try:
                refused()
            except OSError:
                print(traceback.format_exc().splitlines()[-1].split(":")[0])
        """,
    )
    assert said == ["4096", str(1 << 24), "PermissionError", "PermissionError"]


def test_a_host_without_libseccomp_is_told_both_ways_out():
    done = run_python(
        WORKER,
        "import ctypes.util; ctypes.util.find_library = lambda name: None",
        "close_sandbox([], [])",
    )
    assert "ResourceError: the sandbox needs libseccomp" in done.stderr
    assert "sandbox = false in [daemon]" in done.stderr
