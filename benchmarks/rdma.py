"""Gets and puts of 1 MiB on Soft-RoCE beside perftest, in one guest under QEMU.

perftest keeps 128 requests in flight. Our puts are in a barrier, and our gets wait one by one.
"""

import json
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any, Final

import numpy as np

import tiled
from benchmarks.harness import Result, compare, interleave
from tests.support.programs import ROOT, program
from tests.support.waiting import wait_until
from tests.vm.soft_roce import DEVICE, HERE, soft_roce
from tiled.rdma.paths import path_to

SIZE, COUNT, PORT, MARK = 1 << 20, 40, 18515, "result: "
EXPORTER: Final = f"""
segment = tiled.segments.Exporter(tiled.bind(), rdma=True).create(bytearray({SIZE}))
print(segment.publish(1, {{"{HERE}": "rw"}}).descriptor("{HERE}"))
input()
"""


def _perftest(name: str) -> float:
    index = path_to(HERE, DEVICE).gid_index
    command = f"{name} -d {DEVICE} -x {index} -p {PORT} -s {SIZE} -n {COUNT} -F -N".split()
    with subprocess.Popen(command, stdout=subprocess.DEVNULL):
        wait_until(lambda: f":{PORT:X} 00000000:0000 0A" in Path("/proc/net/tcp").read_text())
        table = subprocess.check_output([*command, HERE], text=True)
    (row,) = (line.split() for line in table.splitlines() if line.split()[:1] == [str(SIZE)])
    return float(row[3])  # its MB is 2**20 bytes


def _timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return COUNT / (time.perf_counter() - began)


def measure(remote: Any, rounds: int) -> Iterator[Result]:
    data, out = np.random.default_rng(1).integers(0, 256, SIZE, np.uint8), np.empty(SIZE, np.uint8)

    def puts() -> None:
        with remote.barrier():
            for _ in range(COUNT):
                remote.put(0, data)

    def gets() -> None:
        for _ in range(COUNT):
            remote.get_into(0, out)

    for name, work, peer in ("puts", puts, "ib_write_bw"), ("gets", gets, "ib_read_bw"):
        ways = {"ours": lambda work=work: _timed(work), peer: lambda peer=peer: _perftest(peer)}
        rates = interleave(ways, rounds)
        title = f"segments: 1 MiB {name} on Soft-RoCE, under QEMU"
        yield compare(title, peer, rates["ours"], rates[peer], unit="MiB/s", at_least=0.9)
    assert (out == data).all()


def in_guest(quick: bool) -> Iterator[Result]:
    command = sys.executable, "-m", "tests.vm", "--kernel", "6.18", "--run"
    inside = sys.executable, "-m", "benchmarks.rdma", "3" if quick else "7"
    done = subprocess.run([*command, *inside], cwd=ROOT, stdout=subprocess.PIPE, text=True)
    assert not done.returncode, done.stdout
    for line in done.stdout.splitlines():
        if line.startswith(MARK):
            yield Result(**json.loads(line.removeprefix(MARK)))


if __name__ == "__main__":
    with soft_roce() as daemon, program(daemon, EXPORTER) as exporter, daemon.bind() as channel:
        with tiled.segments.connect(channel, exporter.line(), rdma=True) as connected:
            for result in measure(connected, int(sys.argv[1])):
                print(MARK + json.dumps(asdict(result)))
