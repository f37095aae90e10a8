"""Network namespaces that have no name, and so vanish with the test that made them."""

import ctypes
import os
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

from tests.support.needs import need_root, need_tool

CLONE_NEWNET = 0x40000000
SO_RCVBUFFORCE = 33
libc = ctypes.CDLL(None, use_errno=True)


def _check(result):
    if result:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _current():
    return os.open("/proc/thread-self/ns/net", os.O_RDONLY)


@contextmanager
def _coming_back():
    home = _current()
    try:
        yield
    finally:
        _check(libc.setns(home, CLONE_NEWNET))
        os.close(home)


class Namespace:
    """A host, with loopback up. `path` names it for `ip link set ... netns`."""

    def __init__(self):
        need_root()
        need_tool("ip")
        with _coming_back():
            _check(libc.unshare(CLONE_NEWNET))
            self.fd = _current()
        self.path = f"/proc/{os.getpid()}/fd/{self.fd}"
        self.sysctl("net/ipv6/conf/default/accept_dad", 0)
        self.ip("link set lo up")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        os.close(self.fd)

    @contextmanager
    def entered(self):
        """Sockets, threads and processes that this thread makes meanwhile are on this host."""
        with _coming_back():
            _check(libc.setns(self.fd, CLONE_NEWNET))
            yield

    def run(self, *command, check=True, timeout=60, **options):
        with self.entered():
            done = subprocess.run(
                command, capture_output=True, text=True, timeout=timeout, **options
            )
        assert not (check and done.returncode), f"{command}: {done.stdout}{done.stderr}"
        return done

    def popen(self, *command, **options):
        with self.entered():
            return subprocess.Popen(command, **options)

    def ip(self, *lines):
        """Run each line as an `ip` command, and return what they print."""
        return self.run("ip", "-batch", "-", input="\n".join(lines) + "\n").stdout

    def sysctl(self, name, value):
        with self.entered():
            Path("/proc/sys", name).write_text(str(value))

    def socket(self, family=socket.AF_INET, kind=socket.SOCK_DGRAM, protocol=0):
        """A socket with a large receive buffer and a time-out."""
        with self.entered():
            made = socket.socket(family, kind, protocol)
        made.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 32 << 20)
        made.settimeout(20)
        return made
