"""The process's limits, and the descriptors that are kept back from channels and consumers."""

import os
import resource
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from tiled.abi.tile import MAX_FDS
from tiled.errors import ResourceError
from tiled.host import capabilities
from tiled.shm.descriptor import Descriptor
from tiled.supervisor.state.interfaces import InterfacePlan

SPARE_FOR_REQUESTS: Final = 16  # connections that can still ask for status, or be told why not
SPARE_FOR_THE_HOST: Final = 32  # the routing mirror, netlink, files that are open for a moment
SPARE_FOR_A_WORKER: Final = 16  # to start one beside the old one, and 3 more for each tile
SPARE_FOR_A_CARD: Final = 128  # a worker has our limit, and opens a socket for each queue


def raise_limits() -> None:
    if not capabilities.missing(["ipc_lock"]):  # which does not cover BPF maps on Linux 5.10
        with suppress(ValueError):
            resource.setrlimit(resource.RLIMIT_MEMLOCK, (resource.RLIM_INFINITY,) * 2)
    for limit in resource.RLIMIT_NOFILE, resource.RLIMIT_MEMLOCK:
        hard = resource.getrlimit(limit)[1]
        with suppress(ValueError, OSError):
            resource.setrlimit(
                limit, (min(hard, MAX_FDS) if limit == resource.RLIMIT_NOFILE else hard, hard)
            )


def most_scrapers() -> int:
    return min(256, resource.getrlimit(resource.RLIMIT_NOFILE)[0] // 16)


def kept_back(interfaces: Iterable[InterfacePlan]) -> int:
    for_workers = sum(
        SPARE_FOR_A_WORKER + 3 * len(each.tiles) + SPARE_FOR_A_CARD * (each.provider != "socket")
        for each in interfaces
    )
    return 2 * SPARE_FOR_REQUESTS + SPARE_FOR_THE_HOST + most_scrapers() + for_workers


def set_allowance(interfaces: Iterable[InterfacePlan]) -> None:
    """Once the daemon has opened all that its start needs."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    needed = len(os.listdir("/proc/self/fd")) + kept_back(interfaces)
    if needed > limit:
        raise ResourceError(
            f"this config needs {needed} descriptors, with those kept back to replace workers, and "
            f"the limit is {limit}. Raise LimitNOFILE in the systemd unit (ulimit -n in a shell)."
        )
    Descriptor.allowance = Descriptor.held + limit - needed
