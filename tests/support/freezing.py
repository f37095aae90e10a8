"""Stops a process, and knows that it has stopped."""

import os
import signal
from contextlib import contextmanager, suppress
from pathlib import Path

from tests.support.waiting import wait_until


def _runs(thread):
    with suppress(FileNotFoundError, ProcessLookupError):
        return (thread / "stat").read_text().rpartition(") ")[2][0] not in "TZX"


def freeze(pid):
    """SIGSTOP goes to one thread, and the others run on until that one gets a CPU."""
    os.kill(pid, signal.SIGSTOP)
    threads = Path(f"/proc/{pid}/task")
    wait_until(lambda: not any(map(_runs, threads.iterdir())), what=f"process {pid} to stop")


def thaw(pid):
    """It may have been killed meanwhile."""
    with suppress(ProcessLookupError):
        os.kill(pid, signal.SIGCONT)


@contextmanager
def frozen(pid):
    freeze(pid)
    try:
        yield pid
    finally:
        thaw(pid)
