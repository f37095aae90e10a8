"""Programs under `tiled exec`."""

import subprocess
import sys
import textwrap
from collections import Counter
from contextlib import contextmanager

from tests.support.daemon import TILED
from tests.support.programs import Program
from tests.support.waiting import wait_until
from tiled.abi.protocol import Firewall
from tiled.client import control


def under(daemon, *command, options=(), environment=None, **more):
    """Run it to its end."""
    words = *TILED, "exec", *options, "--", *command
    return daemon.host.run(*words, env=daemon.environment | (environment or {}), **more)


@contextmanager
def started(daemon, *command, options=(), **more):
    """It is killed at the end."""
    words = *TILED, "exec", *options, "--", *map(str, command)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with daemon.host.entered():
        process = Program(words, env=daemon.environment, **pipes | more)
    with process:
        try:
            yield process
        finally:
            process.kill()


def python(source):
    """The command for a program that knows nothing of tiled."""
    start = "import errno, os, struct, sys, time\nfrom socket import *\n"
    return sys.executable, "-u", "-c", start + textwrap.dedent(source)


def programs_of(daemon):
    """By channel."""
    channels = daemon.status()["channels"]
    return {each["name"]: [one["program"] for one in each["consumers"]] for each in channels}


def sockets_of(daemon, port=None):
    return [each for each in daemon.status()["sockets"] if port in (None, each["port"])]


def until_paths(daemon, port, *paths):
    """Until the sockets on that port have just these."""

    def found():
        return sorted(each["path"] for each in sockets_of(daemon, port))

    wait_until(lambda: found() == sorted(paths), 60, lambda: sockets_of(daemon))
    control.report(daemon.run_dir, Firewall())  # which is answered once the cards and tiles know


def lost_by(daemon, name="python"):
    programs = daemon.status()["programs"]
    return +Counter(next((each["lost"] for each in programs if each["name"] == name), {}))
