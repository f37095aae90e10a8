"""A first attach goes on where the daemon is slow, or says to ask again. Both clients."""

import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager

import pytest

import tiled
from tests.client import c_client
from tests.support.daemon import running
from tiled.abi import protocol
from tiled.client import control


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    """tiled.h, with 1 s in place of the 30 that it waits for an answer."""
    folder = tmp_path_factory.mktemp("c")
    header = shutil.copytree(c_client.INCLUDE, folder / "include") / "tiled/control.h"
    usual, text = "#define TILED_ANSWER_SECONDS 30", header.read_text()
    assert usual in text
    header.write_text(text.replace(usual, "#define TILED_ANSWER_SECONDS 1"))
    return c_client.load(folder, folder / "include/tiled.h")


@pytest.fixture(params=["attach", "bind", "c"])
def open_channel(request, library, monkeypatch):
    monkeypatch.setattr(control, "ANSWER_SECONDS", 1.0)

    def open_and_close(run_dir, timeout):
        if request.param == "c":
            opened = c_client.Channel(library, run_dir, timeout_ms=-1 if timeout is None else 0)
        elif request.param == "bind":
            opened = tiled.bind(run_dir=run_dir, timeout=timeout)
        else:
            opened = tiled.attach("test", run_dir=run_dir, timeout=timeout)
        with opened:
            return True

    return open_and_close


@contextmanager
def reloading(daemon, folder, refusals):
    """A run directory that answers as a daemon does in a reload, and then leads to `daemon`."""
    path = folder / protocol.SOCKET_NAME

    def refuse():
        for left in reversed(range(refusals)):
            try:
                link, _ = listener.accept()
            except OSError:
                return
            with link:
                link.recv(4096)
                if not left:
                    (folder / "link").symlink_to(daemon.run_dir / protocol.SOCKET_NAME)
                    (folder / "link").replace(path)
                refusal = protocol.Refused("ChannelClosed", "a reload has just changed it.")
                list(protocol.sending(link, refusal))

    with ThreadPoolExecutor() as pool, socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(path))
        listener.listen()
        pool.submit(refuse)
        try:
            yield folder
        finally:
            listener.shutdown(socket.SHUT_RDWR)


def test_a_request_that_a_reload_overtook_is_made_again(open_channel, shared, tmp_path):
    with reloading(shared, tmp_path, 3) as run_dir:
        assert open_channel(run_dir, 0)


def test_reloads_without_end_do_not_hold_a_caller_for_ever(open_channel, shared, tmp_path):
    with reloading(shared, tmp_path, 1 << 60) as run_dir:
        with pytest.raises(OSError, match=r"a reload|no answer"):
            open_channel(run_dir, 0)


def test_no_time_out_outlasts_a_daemon_that_is_slow_to_answer(open_channel, host):
    with running(host) as daemon, ThreadPoolExecutor() as pool:
        daemon.process.send_signal(signal.SIGSTOP)
        try:
            patient = pool.submit(open_channel, daemon.run_dir, None)
            with pytest.raises(TimeoutError, match="no answer"):
                open_channel(daemon.run_dir, 0)
            assert not wait([patient], 0.5).done
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        assert patient.result()
