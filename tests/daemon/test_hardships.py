"""The supervisor near its limits, and when things are taken from under it."""

import fcntl
import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace

import pytest

import tiled
from tests.daemon.test_reload import reload
from tests.daemon.test_restarts import in_thread
from tests.daemon.test_supervision import IS_WORKER, managed, on_start
from tests.support.daemon import PORT, TILED, prepared, running
from tests.support.freezing import freeze
from tests.support.needs import need_tool, size
from tests.support.programs import program
from tests.support.traffic import LOOPBACK, read_all, read_numbers, send_numbers
from tests.support.waiting import wait_until
from tiled.abi import protocol
from tiled.client import control
from tiled.jit.folder import cache_folder

NOBODY = 65534


def channels(count, **keys):
    small = {"depth": 64, "max_datagram": 64}
    return [{"name": f"c{n}", "ports": PORT + n, **small, **keys} for n in range(count)]


def launching_through(daemon, host, *prefix):
    def popen(*command, **options):
        return host.popen(*prefix, *command, **options)

    daemon.host = SimpleNamespace(popen=popen, run=host.run, socket=host.socket)


def replace_worker(daemon, interface=0):
    os.kill(worker := daemon.worker_pid(interface), signal.SIGKILL)
    wait_until(lambda: daemon.worker_pid(interface) not in (worker, None), 100, lambda: daemon.log)
    daemon.settled_books()


def test_at_the_descriptor_limit_requests_are_refused_and_workers_live_and_are_replaced(host):
    with prepared(host, channels(120)) as daemon, ExitStack() as stack:
        launching_through(daemon, host, need_tool("prlimit"), "--nofile=700:700")
        worker, attached = daemon.start().worker_pid(), []
        with pytest.raises(tiled.ResourceError, match="LimitNOFILE"):
            for number in range(120):
                attached.append(stack.enter_context(daemon.attach(f"c{number}")))
        assert "LimitNOFILE" in reload(daemon, *channels(120, depth=128), check=False).stderr
        assert len(attached) > 20 and daemon.worker_pid() == worker
        replace_worker(daemon)
        send_numbers(daemon, host, [1])
        assert read_all(attached[0]) == [1]
        while attached:
            attached.pop().close()
        assert "remade: c0" in reload(daemon, *channels(120, depth=128)).stdout


def test_a_channel_with_most_of_the_descriptors_can_be_changed(host):
    wide = {"name": "test", "ports": f"{PORT}-{PORT + 249}", "depth": 64}
    with prepared(host, [wide]) as daemon:
        launching_through(daemon, host, need_tool("prlimit"), "--nofile=700:700")
        worker = daemon.start().worker_pid()
        assert "changed: test" in reload(daemon, wide | {"dscp": 10}).stdout
        assert daemon.worker_pid() == worker


def test_a_config_that_leaves_no_descriptors_for_a_new_worker_is_refused(host):
    with prepared(host, channels(120)) as daemon:
        limited = need_tool("prlimit"), "--nofile=420:420", *TILED, "run", "-c", daemon.file
        done = host.run(*limited, env=daemon.environment, check=False)
        assert done.returncode == 1 and "kept back to replace workers" in done.stderr
        assert not daemon.segments()


def test_the_most_channels_are_remade_and_the_most_consumers_outlive_a_worker(host):
    with prepared(host, channels(2047)) as daemon, ExitStack() as stack:
        daemon.start()
        worker = daemon.worker_pid()
        assert "c2046" in reload(daemon, *channels(2047, depth=128)).stdout
        for number in range(size(500, 4096)):
            link = stack.enter_context(control.connect(daemon.run_dir)[0])
            protocol.close_all(control.ask(link, protocol.Attach(f"c{number % 2047}", "sender"))[1])
        with daemon.attach("c0") as consumer:
            assert daemon.worker_pid() == worker
            replace_worker(daemon)
            send_numbers(daemon, host, [1])
            assert read_all(consumer) == [1]


def test_a_refused_attach_leaves_a_name_its_place(host):
    source = """
    try:
        tiled.attach("test")
    except tiled.InUse as error:
        print("user_memory" in str(error))
    """
    keys = {"depth": 4096, "max_consumers": 1, "allow": [str(NOBODY)]}
    with running(host, daemon={"user_memory": "1 MiB"}, **keys) as daemon:
        daemon.attach(name="keeper").close()
        send_numbers(daemon, host, range(100))
        with program(daemon, source, uid=NOBODY) as stranger:
            assert stranger.line() == "True"
        with daemon.attach(name="keeper") as keeper:
            assert read_all(keeper) == list(range(100))


@pytest.mark.parametrize("stopped", ["daemon", "worker"])
def test_an_attach_that_timed_out_is_forgotten(host, stopped):
    with running(host, depth=64) as daemon:
        pid = daemon.process.pid if stopped == "daemon" else daemon.worker_pid()
        freeze(pid)
        with pytest.raises(TimeoutError):
            daemon.attach(name="impatient", timeout=0.01)
        os.kill(pid, signal.SIGCONT)
        daemon.settled_books()
        wait_until(lambda: not daemon.consumers(), what=daemon.consumers)


@contextmanager
def one_of_two_without_a_worker(host):
    host.ip("link add one up type veth peer name two", "link set two up")
    interfaces = [{"name": name, "provider": "socket"} for name in ("one", "two")]
    with prepared(host, interfaces=interfaces, depth=64) as daemon:
        flag = on_start(daemon, f"while {IS_WORKER} and flag.exists(): time.sleep(0.02)")
        worker = daemon.start().worker_pid()
        flag.touch()
        os.kill(worker, signal.SIGKILL)
        wait_until(lambda: daemon.worker_pid() is None)
        yield daemon, flag


def test_an_interface_with_no_worker_holds_up_no_request_and_catches_up(host):
    with one_of_two_without_a_worker(host) as (daemon, flag):
        daemon.bind(PORT + 1, interface="two", timeout=5).close()
        assert "added: c1" in reload(daemon, *daemon.config["channel"], channels(2)[1]).stdout
        with daemon.attach(timeout=5) as consumer, daemon.bind(PORT + 2, timeout=5) as own:
            with host.socket() as client:  # loopback belongs to the first interface's tile
                for number in range(100):
                    client.sendto(number.to_bytes(8, "little"), (LOOPBACK, PORT))
                client.sendto(b"own", (LOOPBACK, PORT + 2))
            flag.unlink()
            assert own.recvfrom(timeout=60)[0] == b"own"
            wait_until(lambda: daemon.books().received == 101)
            assert (read_numbers(consumer, 64), consumer.lost) == (list(range(64)), 36)


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGCONT], ids=["dies", "goes on"])
def test_an_attach_that_waits_for_a_worker_is_listed_once_packets_reach_it(host, how):
    with running(host, depth=64) as daemon, ThreadPoolExecutor() as pool:
        send_numbers(daemon, host, range(10))
        segments = len(daemon.segments())
        freeze(worker := daemon.worker_pid())
        attaching = pool.submit(daemon.attach)
        wait_until(lambda: len(daemon.segments()) > segments)
        listed = daemon.consumers()
        os.kill(worker, how)
        assert not listed
        wait_until(daemon.consumers)
        send_numbers(daemon, host, [10])
        with attaching.result() as consumer:
            assert (read_all(consumer), consumer.lost) == ([10], 0)


def test_requests_during_reloads_never_have_to_try_again(host):
    with running(host, channels(1)) as daemon:

        def remake(stop):
            for depth in [128, 64] * 500:
                daemon.config["channel"] = channels(1, depth=depth)
                daemon.write_config()
                if stop.is_set() or not control.report(daemon.run_dir, protocol.Reload())["remade"]:
                    return

        with in_thread(remake):
            for _ in range(200):  # as the C client asks, with no second try of its own
                with control.connect(daemon.run_dir)[0] as link:
                    protocol.close_all(control.ask(link, protocol.Attach("c0"))[1])


def test_removed_names_and_run_directory_stop_nothing_and_clean_takes_nothing_live(host):
    with running(host, depth=64) as daemon, daemon.attach() as first:
        segments = daemon.segments()
        freeze(daemon.process.pid)  # or it would have the directory back first
        shutil.rmtree(daemon.run_dir)
        for command in ["clean"], ["run", "-c", daemon.file]:
            done = daemon.command(*command, check=False)
            assert done.returncode == 1 and "already running" in done.stderr
        assert daemon.segments() == segments
        daemon.process.send_signal(signal.SIGCONT)
        for path in segments:
            path.unlink()
        with daemon.attach(timeout=10) as second, daemon.attach(observe=True) as third:
            replace_worker(daemon)
            send_numbers(daemon, host, [1])
            assert read_all(first) == read_all(second) == read_all(third) == [1]
        wait_until(lambda: "RemoveIPC" in daemon.log)


def test_a_worker_is_replaced_after_the_compile_cache_is_removed(host, tmp_path):
    with prepared(host, depth=64) as daemon:
        shutil.copytree(cache_folder(), tmp_path / "cache")
        daemon.environment["TILED_CACHE_DIR"] = str(tmp_path / "cache")
        with daemon.start().attach() as consumer:
            shutil.rmtree(tmp_path / "cache")
            os.kill(daemon.worker_pid(), signal.SIGKILL)
            daemon.attach(observe=True, timeout=5).close()
            with host.socket() as client:
                client.sendto(b"meanwhile", (LOOPBACK, PORT))
            assert consumer.recvfrom(timeout=200)[0] == b"meanwhile"


@pytest.mark.parametrize("log", ["full", "unread", "closed"])
def test_a_log_that_takes_nothing_stops_nothing(host, log):
    reader, writer = os.pipe()
    fcntl.fcntl(writer, fcntl.F_SETPIPE_SZ, 4096)
    os.write(writer, bytes(4096))
    with prepared(host, depth=64) as daemon, open(reader, "rb", 0) as pipe, open(writer, "wb"):
        if log == "unread":
            pipe.close()
        shell = "sh", "-c", f'exec "$@" {"<&- >&- 2>&-" * (log == "closed")}', "sh"
        command = *shell, *TILED, "run", "-c", daemon.file
        daemon.process = host.popen(*command, env=daemon.environment, stderr=writer)
        with daemon.attach(timeout=100) as consumer:
            replace_worker(daemon)
            send_numbers(daemon, host, [1])
            assert read_all(consumer) == [1]
        if log == "full":
            pipe.read(4096)
            daemon.command("reload")
            assert b"the log had no room for " in pipe.read(4096)
        assert daemon.stop() == 0


def test_systemd_can_start_a_daemon_that_stored_the_most_sockets(host):
    """Linux takes no variable above 128 KiB."""
    wide = {"name": "test", "ports": f"{PORT}-{PORT + 3999}", "depth": 64}
    with prepared(host, [wide]) as daemon, managed(daemon) as manager, host.socket() as client:
        with daemon.start().attach() as consumer:
            wait_until(lambda: len(manager.stored) == 8000, 60)
            assert len(":".join(manager.stored)) * 16384 / 8000 < 128 << 10  # the unit's most
            daemon.stop(signal.SIGKILL)
            client.sendto(b"meanwhile", (LOOPBACK, PORT + 3999))
            daemon.start()
            assert consumer.recvfrom(timeout=30)[0] == b"meanwhile"
