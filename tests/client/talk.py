"""The other end: an ordinary UDP socket on the daemon's host."""

import os
import select
import socket
import subprocess
import sys
from contextlib import contextmanager

from tests.support.daemon import PORT
from tests.support.programs import ROOT, Program
from tests.support.waiting import wait_until

LOOPBACK = {socket.AF_INET: "127.0.0.1", socket.AF_INET6: "::1"}


def numbered(count, first=0, size=8):
    return [
        number.to_bytes(8, "little").ljust(size, b".") for number in range(first, first + count)
    ]


def is_readable(channel, timeout=0):
    return bool(select.select([channel], [], [], timeout)[0])


class Talk:
    def __init__(self, daemon, family=socket.AF_INET):
        self.daemon, self.socket = daemon, daemon.host.socket(family)
        self.socket.bind((LOOPBACK[family], 0))
        self.address, self.to = self.socket.getsockname()[:2], (LOOPBACK[family], PORT)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.socket.close()

    def send(self, *payloads, to=None):
        """Returns once the tile has dealt with them all."""
        for start in range(0, len(payloads), 1024):
            some = payloads[start : start + 1024]
            total = self._handled() + len(some)
            for payload in some:
                self.socket.sendto(payload, to or self.to)
            wait_until(lambda wanted=total: self._handled() >= wanted)

    def _handled(self):
        books = self.daemon.books()
        return books.published + books.rx_dropped.total()

    def receive(self, count):
        return [self.socket.recv(65536) for _ in range(count)]

    def hears_nothing_else(self, channel):
        channel.sendto(b"the end", self.address)
        return self.receive(1) == [b"the end"]


@contextmanager
def started(daemon, *command, **options):
    """A program that finds the daemon. Killed at the end."""
    environment = {**os.environ, "TILED_RUN_DIR": str(daemon.run_dir)}
    options = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, **options}
    with Program(command, env=environment, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def example(daemon, name, *arguments):
    return started(daemon, sys.executable, ROOT / "examples" / name, *map(str, arguments))
