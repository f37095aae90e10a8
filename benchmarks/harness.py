"""Measuring side by side, and saying what came of it."""

import functools
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

Sample = TypeVar("Sample")
HERE = Path(__file__).parent
_built = tempfile.TemporaryDirectory(prefix="tiled-bench-")


@dataclass
class Result:
    name: str
    peer: str
    ratio: float  # ours to the peer's: the median of the rounds' own ratios
    target: float | None  # a row without one only informs
    met: bool
    bound: str  # "at most" or "at least"
    ours: float
    theirs: float
    unit: str
    spread: tuple[float, float]  # the lowest and the highest of the rounds' ratios
    notes: dict[str, float | str] = field(default_factory=dict)


class Spoiled(Exception):
    """Noise on the machine spoiled a round."""


def repeated(measure: Callable[[], Sample], tries: int = 5) -> Sample:
    for _ in range(tries - 1):
        try:
            return measure()
        except Spoiled as cause:
            print(f"repeating a round: {cause}", file=sys.stderr)
    return measure()


def interleave(
    contenders: Mapping[str, Callable[[], float]], rounds: int
) -> dict[str, list[float]]:
    """Run each once to warm up, then in turns, so that a noisy moment hits them all."""
    for measure in contenders.values():
        measure()
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for number in range(rounds):
        for name in reversed(list(contenders)) if number % 2 else contenders:
            samples[name].append(contenders[name]())
    return samples


def compare(
    name: str,
    peer: str,
    ours: Sequence[float],
    theirs: Sequence[float],
    *,
    unit: str,
    at_most: float | None = None,
    at_least: float | None = None,
    notes: Mapping[str, float | str] | None = None,
) -> Result:
    """For a fixed limit, such as memory, pass it as `theirs` and name it as the peer.

    With neither `at_most` nor `at_least`, the row has no target, and less is better.
    """
    ratios = [mine / other for mine, other in zip(ours, theirs, strict=True)]
    ratio = statistics.median(ratios)
    if at_least is None:
        target, met, bound = at_most, at_most is None or ratio <= at_most, "at most"
    else:
        target, met, bound = at_least, ratio >= at_least, "at least"
    medians = statistics.median(ours), statistics.median(theirs)
    spread = min(ratios), max(ratios)
    return Result(name, peer, ratio, target, met, bound, *medians, unit, spread, dict(notes or {}))


@functools.cache
def build_c(source: str, *flags: str) -> Path:
    """Compile a peer in this folder with its best settings. Pass -shared for a library."""
    output = Path(tempfile.mkdtemp(dir=_built.name), Path(source).stem)
    command = ["cc", "-O3", "-march=native", "-fPIC", "-o", output, HERE / source, *flags]
    subprocess.run(command, check=True)
    return output


def cpu_seconds(pid: int) -> float:
    """User and kernel time of a process's living threads, to the scheduler's last update."""
    files = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(file.read_text().split()[0]) for file in files) / 1e9


def busy_seconds(*cpus: int) -> float:
    """For differences: the time that those cores were not idle, interrupts and all.

    It suits cores that are mostly busy. A virtual one that idles in short spells is miscounted.
    """
    rows = {row[0]: row for row in map(str.split, Path("/proc/stat").read_text().splitlines())}
    idle = sum(int(rows[f"cpu{cpu}"][4]) + int(rows[f"cpu{cpu}"][5]) for cpu in cpus)
    return len(cpus) * time.monotonic() - idle / os.sysconf("SC_CLK_TCK")


def two_cpus() -> tuple[int, int]:
    """One for what is measured, and one for what feeds it."""
    allowed = sorted(os.sched_getaffinity(0))
    return allowed[-1], allowed[0]
