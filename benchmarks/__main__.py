"""Runs the benchmarks, each in a process of its own."""

import argparse
import importlib
import json
import os
import platform
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path

from benchmarks import release
from benchmarks.harness import Result

NAMES = (
    "host",
    "moderation",
    "loop",
    "consumer",
    "socket",
    "xdp",
    "mlx5",
    "ring",
    "path",
    "latency",
    "handlers",
    "routes",
    "firewall",
    "daemon",
    "rpc",
    "feeds",
    "streams",
    "exec",
)
PARTS = "install", "lists", "dpdk", "calls"  # of `daemon`, `mlx5` and `rpc`; can be asked for alone
MODULES = {"socket": "sockets", "dpdk": "mlx5_dpdk"}


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    model = next(
        (line.partition(": ")[2] for line in lines if "model name" in line), platform.machine()
    )
    cores = len(os.sched_getaffinity(0))
    return f"{model}, {cores} cores, Linux {platform.release()}, Python {platform.python_version()}"


def describe(result: Result) -> str:
    low, high = result.spread
    notes = "".join(
        f"; {key} {value:,.4g}" if isinstance(value, float) else f"; {key} {value}"
        for key, value in result.notes.items()
    )
    verdict = target = ""
    if result.target is not None:
        verdict = "met" if result.met else "MISSED"
        target = f"; target {result.bound} {result.target:.3g}"
    return (
        f"{verdict:6} {result.name}: {result.ratio:.3g} "
        f"({low:.3g} to {high:.3g}) of {result.peer}{target}\n"
        f"       {result.ours:,.4g} against {result.theirs:,.4g} {result.unit}{notes}"
    )


def run_here(name: str, quick: bool) -> None:
    """Results go to standard output, and whatever the peers print to standard error."""
    with open(os.dup(1), "w", buffering=1) as results:
        os.dup2(2, 1)
        for result in importlib.import_module(f"benchmarks.{MODULES.get(name, name)}").run(quick):
            print(json.dumps(asdict(result), default=lambda number: number.item()), file=results)


def main() -> int:
    parser = argparse.ArgumentParser("scripts/bench", description="tiled beside its peers.")
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"of {', '.join(NAMES + PARTS)}")
    parser.add_argument("--quick", action="store_true", help="fewer rounds and cases")
    parser.add_argument("--json", action="store_true", help="print a list of results")
    parser.add_argument("--chart", metavar="FILE", help="also draw the results, as SVG")
    parser.add_argument("--release", action="store_true", help="run the last release's too")
    parser.add_argument("--here", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := set(options.names) - {*NAMES, *PARTS}:
        parser.error(f"there is no benchmark {min(unknown)!r}. There are: {', '.join(NAMES)}.")
    if options.here:
        run_here(options.names[0], options.quick)
        return 0

    report = sys.stderr if options.json else sys.stdout
    print(machine(), file=report, flush=True)
    results, broken = [], []
    for name in options.names or NAMES:
        command = [sys.executable, "-m", "benchmarks", "--here", name, *["--quick"] * options.quick]
        before = release.results_of_release(name, options.quick) if options.release else {}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as child:
            for line in child.stdout or ():
                new = Result(**json.loads(line))
                results.append(release.beside(new, before[new.name]) if new.name in before else new)
                print(describe(results[-1]), file=report, flush=True)
        broken += [name] * bool(child.returncode)
    if options.json:
        print(json.dumps([asdict(each) | {"machine": machine()} for each in results], indent=2))
    if options.chart:
        from benchmarks.chart import draw

        draw(results, machine(), options.chart)
    if broken:
        print(f"These did not run to their end: {', '.join(broken)}.", file=sys.stderr)
    return 1 if broken else 0


if __name__ == "__main__":
    sys.exit(main())
