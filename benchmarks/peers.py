"""Starting the C programs of udp_peer.c, and pinning processes."""

import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

from benchmarks.harness import build_c
from tests.support.programs import Program


def pin(pid, *cpus):
    for thread in Path(f"/proc/{pid}/task").iterdir():
        os.sched_setaffinity(int(thread.name), cpus)


@contextmanager
def started(host, cpu, *command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with host.entered():
        process = Program(["taskset", "-c", str(cpu), *map(str, command)], **pipes)
    with process:
        try:
            yield process
        finally:
            process.kill()


def udp_peer(host, cpu, *arguments):
    return started(host, cpu, build_c("udp_peer.c", "-pthread", "-lm"), *arguments)


def numbers_from(host, cpu, *arguments):
    with udp_peer(host, cpu, *arguments) as peer:
        return [int(word) for word in peer.finish().split()]
