"""64-byte frames between two processes, a core each: our ring, beside DPDK's memif.

testpmd's txonly writes each frame and rxonly reads none; ours writes, checks and reads each one.
Ours has the default `batch`. memif has the burst that suits it best, with or without zero copy.
Neither side has huge pages.
"""

import ctypes
import mmap
import os
import re
import signal
import subprocess
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from pathlib import Path

from benchmarks.harness import compare, interleave, two_cpus
from benchmarks.loop import fed_tile
from tests.support.waiting import wait_until
from tiled import jit
from tiled.abi.layout import TileStatus
from tiled.abi.session import RxRing as Source
from tiled.abi.session import Session
from tiled.config import InterfaceConfig
from tiled.host.capabilities import prctl
from tiled.jit.layout import address_of
from tiled.worker.main import PR_SET_PDEATHSIG

PRODUCER_CPU, CONSUMER_CPU = two_cpus()
DEPTH, COUNT, BATCH = 1024, 25_600_000, InterfaceConfig("").batch


def ours():
    code = jit.load("benchmarks.ring_driver", queues="benchmarks.ring_queues")
    with fed_tile(64 - 42, depth=DEPTH, batch=BATCH) as bare, mmap.mmap(-1, 4096) as control:
        (producer,), status = bare.wiring.producers(), TileStatus()
        template = ctypes.create_string_buffer(ctypes.string_at(bare.all_chunks()[0], 64))
        cursor = ctypes.addressof(ctypes.c_char.from_buffer(control))
        bare.queue.template, producer.status = address_of(template), address_of(status)
        producer.limit, producer.cursor, producer.control = DEPTH, cursor, cursor + 2048
        if not (child := os.fork()):
            prctl(PR_SET_PDEATHSIG, signal.SIGKILL)  # or it would spin for ever
            os.sched_setaffinity(0, {CONSUMER_CPU})
            source = Source(
                ring=producer.ring, mask=producer.mask, base=producer.base, release=cursor
            )
            session = Session(source_count=1, sources=address_of(source))
            os._exit(code.consume(address_of(session), 0, COUNT) != COUNT)
        os.sched_setaffinity(0, {PRODUCER_CPU})
        run = partial(code.produce, address_of(bare.tile), address_of(producer))
        run(1000)  # until the consumer is up
        began = time.perf_counter()
        run(COUNT // BATCH - 1000)
        rate = (COUNT - 1000 * BATCH) / (time.perf_counter() - began)
        os.sched_setaffinity(0, {PRODUCER_CPU, CONSUMER_CPU})
        # The producer waits for room, so a loss here is a fault, and never noise.
        assert os.waitpid(child, 0)[1] == 0 and bare.counters.published == COUNT
    return rate / 1e6


def memif(burst, zero_copy=False):
    """The best of its own counts for each second."""
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        for role, mode, cpu in (
            ("server", "rxonly", CONSUMER_CPU),
            ("client", "txonly", PRODUCER_CPU),
        ):
            device = f"net_memif0,role={role},socket={folder}/memif,socket-abstract=no,rsize=10"
            device += ",zero-copy=yes" * (zero_copy and role == "client")
            command = (
                f"stdbuf -oL dpdk-testpmd --lcores 0@{cpu},1@{cpu} --no-huge -m 256 --no-pci "
                f"--no-shconf --no-telemetry "
                f"{'--single-file-segments' * zero_copy} --vdev {device} "
                f"-- --total-num-mbufs 8192 "
                f"--burst {burst} --mbcache 512 --forward-mode {mode} --stats-period 1"
            )
            log = stack.enter_context(open(Path(folder, role), "w"))
            environment = os.environ | {"RUNTIME_DIRECTORY": folder}
            process = subprocess.Popen(command.split(), env=environment, stdout=log, stderr=log)
            stack.enter_context(process)
            stack.callback(process.kill)
            wait_until(Path(folder, "memif").exists, what=Path(folder, role).read_text)

        def rates():
            found = re.findall(r"Rx-pps:\s+([1-9]\d*)", Path(folder, "server").read_text())
            return len(found) >= 2 and [int(rate) / 1e6 for rate in found]

        return max(wait_until(rates, what=Path(folder, "client").read_text))


def run(quick):
    ways = [(burst, way) for burst in ([256] if quick else [32, 64, 256]) for way in (False, True)]
    burst, zero_copy = max(ways, key=lambda way: memif(*way))
    sides = {"ours": ours, "memif": partial(memif, burst, zero_copy)}
    yield compare(
        "ring between two processes, 64-byte frames",
        "DPDK memif",
        *interleave(sides, 3 if quick else 15).values(),
        unit="million packets a second",
        at_least=2,
        notes={"its burst": str(burst), "zero copy": str(zero_copy)},
    )
