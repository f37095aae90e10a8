"""Soft-RoCE in the guest. It works only in the first network namespace, so both ends are there."""

import os
import re
from contextlib import contextmanager
from pathlib import Path

from tests.support.daemon import running
from tests.support.netns import Namespace

HERE, DEVICE = "192.0.2.2", "rxe0"


class Guest(Namespace):
    def __init__(self):
        assert os.environ.get("TILED_VM"), "this changes the links of the machine that it runs on"
        self.fd = os.open("/proc/self/ns/net", os.O_RDONLY)
        self.path = f"/proc/{os.getpid()}/fd/{self.fd}"


@contextmanager
def soft_roce():
    """Yields a running daemon."""
    with Guest() as guest:
        guest.run("modprobe", "--all", "rdma_rxe", "ib_uverbs", "dummy")
        guest.ip("link set lo up", "link add roce up mtu 4200 type dummy")
        guest.ip(f"address add {HERE}/24 dev roce")
        guest.run("rdma", "link", "add", DEVICE, "type", "rxe", "netdev", "roce")
        try:
            with running(guest) as daemon:
                yield daemon
        finally:
            # Deleting it would wait for this process, which keeps the device open.
            guest.ip("address flush dev roce", "link set roce down")


def pinned(pid="self"):
    """In kB, by the kernel's books."""
    return int(re.search(r"VmPin:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
