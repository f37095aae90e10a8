"""The supervisor when its host lets it down, with the test as its service manager."""

import fcntl
import os
import signal
import socket
import sys
import textwrap
from contextlib import contextmanager, suppress
from types import SimpleNamespace

from tests.daemon.test_restarts import in_thread
from tests.support.daemon import PORT, prepared
from tests.support.rig import HOST, veth_rig
from tests.support.traffic import LOOPBACK
from tests.support.waiting import wait_until

IS_WORKER = "'tiled.worker.main' in ''.join(sys.orig_argv)"
PASS_ON = """
import os, sys
fds = [*map(int, sys.argv[1].split())]
for to, fd in enumerate(fds, 3):
    os.dup2(fd, to)
    os.close(fd)
os.execve(sys.argv[2], sys.argv[2:], {**os.environ, "LISTEN_PID": str(os.getpid())})
"""


def on_start(daemon, source):
    """Each of the daemon's processes runs `source` first. Returns the path that is its `flag`."""
    folder = daemon.file.parent
    start = f"import os, pathlib, sys, time\nflag = pathlib.Path({str(folder / 'flag')!r})\n"
    (folder / "sitecustomize.py").write_text(start + textwrap.dedent(source))
    daemon.environment["PYTHONPATH"] = str(folder)
    return folder / "flag"


@contextmanager
def managed(daemon):
    """Counts the watchdog's pings, and hands stored descriptors to the next start."""
    manager, host = SimpleNamespace(pings=0, stored={}), daemon.host

    def listen(stop):
        while not stop.is_set():
            with suppress(TimeoutError):
                message, fds, _, _ = socket.recv_fds(listening, 4096, 1)
                fields = dict(line.split("=") for line in message.decode().splitlines())
                manager.pings += "WATCHDOG" in fields
                if "FDSTORE" in fields:
                    manager.stored[fields["FDNAME"]] = fcntl.fcntl(fds[0], fcntl.F_DUPFD, 100)
                if "FDSTOREREMOVE" in fields:
                    fds.append(manager.stored.pop(fields["FDNAME"]))
                for fd in fds:
                    os.close(fd)

    def popen(*command, env, **options):
        fds = list(manager.stored.values())
        env = env | {"LISTEN_FDS": str(len(fds)), "LISTEN_FDNAMES": ":".join(manager.stored)}
        launcher = sys.executable, "-c", PASS_ON, " ".join(map(str, fds))
        return host.popen(*launcher, *command, env=env, pass_fds=fds, **options)

    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listening:
        listening.bind(address := str(daemon.file.parent / "notify"))
        listening.settimeout(0.05)
        daemon.environment |= {"NOTIFY_SOCKET": address, "WATCHDOG_USEC": "30000000"}
        daemon.host = SimpleNamespace(popen=popen)
        with in_thread(listen):
            yield manager
            daemon.stop()
    for fd in manager.stored.values():
        os.close(fd)


def test_the_watchdog_is_fed_while_a_worker_is_slow_to_start_and_not_once_it_fails(host):
    with prepared(host, depth=64) as daemon, managed(daemon) as manager:
        flag = on_start(
            daemon,
            f"""
            while {IS_WORKER} and flag.exists():
                os._exit(7) if flag.read_text() else time.sleep(0.02)
        """,
        )
        worker = daemon.start().worker_pid()
        flag.touch()
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: daemon.worker_pid() is None)
        fed = manager.pings
        wait_until(lambda: manager.pings >= fed + 3, what="the watchdog's pings")
        flag.unlink()
        daemon.settled_books()

        flag.write_text("fail")
        os.kill(daemon.worker_pid(), signal.SIGKILL)
        wait_until(lambda: daemon.log.count("cannot start a worker") >= 2)
        fed, then = manager.pings, daemon.status()["uptime_seconds"]
        wait_until(lambda: daemon.status()["uptime_seconds"] > then + 1.5)
        assert manager.pings == fed


def test_a_worker_that_hangs_before_its_first_word_is_replaced(host):
    source = f"""
        if not {IS_WORKER}:
            import tiled.supervisor.workers.interface
            tiled.supervisor.workers.interface.SILENT_TICKS = 10
        elif flag.exists():
            flag.unlink()
            time.sleep(60)
    """
    with prepared(host, depth=64) as daemon:
        daemon.start().stop()  # so that the impatient one has nothing to compile
        flag = on_start(daemon, source)
        worker = daemon.start().worker_pid()
        flag.touch()
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: daemon.worker_pid() not in (worker, None), 40, "another worker")
        assert "still loading its code after 5 s" in daemon.log


def test_a_changed_interface_gets_its_new_worker_though_the_first_try_fails():
    with veth_rig("xdp") as rig, prepared(rig, depth=64) as daemon:
        flag = on_start(daemon, f"if {IS_WORKER} and flag.exists(): flag.unlink(); os._exit(7)")
        worker = daemon.start().worker_pid()
        flag.touch()
        rig.host.ip("link set eth0 mtu 1400")
        wait_until(lambda: daemon.worker_pid() not in (worker, None), what="another worker")
        assert "cannot start a worker: its status was 7" in daemon.log


def test_an_interface_that_comes_back_is_served_though_an_allowed_group_has_gone():
    source = """
        import grp
        grp.getgrnam = lambda name: {}[name] if flag.exists() else grp.getgrgid(0)
    """
    with veth_rig("socket") as rig, prepared(rig, interface="eth0", allow="@feeds") as daemon:
        flag = on_start(daemon, source)
        with daemon.start().attach() as consumer, rig.peer.socket() as client:
            flag.touch()
            add = f"link add eth0 type veth peer name wire0 netns {rig.peer.path}"
            rig.host.ip("link delete eth0", add)
            rig.bring_up()

            def is_served():
                client.sendto(b"hello", (HOST[socket.AF_INET], PORT))
                return len(consumer.recv_batch(timeout=0.1))

            wait_until(is_served, what=lambda: daemon.log)


def test_what_queues_during_a_restart_reaches_bound_channels_too(host):
    with prepared(host, depth=64) as daemon, managed(daemon) as manager, host.socket() as client:
        with daemon.start().attach() as consumer, daemon.bind(PORT + 1) as own:
            left = daemon.bind(PORT + 2)
            wait_until(lambda: len(manager.stored) == 6)  # IPv4 and IPv6 for each
            daemon.stop(signal.SIGKILL)
            left.close()
            for port in PORT, PORT + 1:
                client.sendto(b"meanwhile", (LOOPBACK, port))
            daemon.start()
            assert [each.recvfrom(timeout=10)[0] for each in (consumer, own)] == [b"meanwhile"] * 2
        wait_until(lambda: len(manager.stored) == 2)
