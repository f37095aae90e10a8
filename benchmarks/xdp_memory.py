"""The kernel's memory for a veth with 64 queues, beyond the pools, and what `tiled check` expects.

It is the growth of /proc/meminfo's figures for the kernel's own use while the daemon starts.
"""

import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Final

from benchmarks.harness import Result, compare
from tests.support.daemon import prepared
from tests.support.rig import veth_rig

QUEUES, LIMIT_MIB = 64, 64
KINDS: Final = ("SUnreclaim", "VmallocUsed", "PageTables", "Percpu")


def _kernel_mib() -> float:
    time.sleep(1)  # the kernel frees a socket's memory a moment after it is closed
    lines = (line.split() for line in Path("/proc/meminfo").read_text().splitlines())
    return sum(int(words[1]) for words in lines if words[0][:-1] in KINDS) / 1024


def run(quick: bool) -> Iterator[Result]:
    for tiles in [1] if quick else [1, 4]:
        with veth_rig("xdp", queues=QUEUES, tiles=tiles) as rig, prepared(rig) as daemon:
            checked = json.loads(daemon.command("check", "-c", daemon.file, "--json").stdout)
            before = _kernel_mib()
            daemon.start()
            grown = _kernel_mib() - before
        name = f"xdp, kernel memory for {QUEUES} queues and {tiles} tile{'s' * (tiles > 1)}"
        notes = {"what tiled check expects": checked["memory"]["kernel"] / (1 << 20)}
        yield compare(name, "the limit", [grown], [LIMIT_MIB], unit="MiB", at_most=1, notes=notes)
