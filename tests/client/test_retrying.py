"""A first attach goes on where the daemon is slow. Both clients."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait

import pytest

import tiled
from tests.client import c_client
from tests.support.daemon import running
from tests.support.freezing import freeze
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


def test_no_time_out_outlasts_a_daemon_that_is_slow_to_answer(open_channel, host):
    with running(host) as daemon, ThreadPoolExecutor() as pool:
        freeze(daemon.process.pid)
        try:
            patient = pool.submit(open_channel, daemon.run_dir, None)
            with pytest.raises(TimeoutError, match="no answer"):
                open_channel(daemon.run_dir, 0)
            assert not wait([patient], 0.5).done
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        assert patient.result()
