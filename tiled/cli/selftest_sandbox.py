"""The last check of `tiled selftest`: some of the others again, in a worker's sandbox."""

import os
import subprocess
import sys
from contextlib import ExitStack

import msgspec

from tiled.children import command_for
from tiled.config import InterfaceConfig
from tiled.providers.base import Link, Outcome
from tiled.providers.mlx5.probe import link_named, probe
from tiled.providers.mlx5.selftest.checks import SelfTest
from tiled.worker.sandbox import close_sandbox


def check_in_sandbox(link: Link) -> Outcome:
    """In a process of its own, since a sandbox never opens again."""
    command = command_for(__name__, link.name)
    done = subprocess.run(command, capture_output=True, text=True, errors="replace")
    if done.returncode:
        return Outcome("sandbox", "FAILED", done.stderr.strip()[-2000:])
    outcomes = msgspec.json.decode(done.stdout, type=list[Outcome])
    if failed := [f"{each.check}: {each.detail}" for each in outcomes if each.result == "FAILED"]:
        return Outcome("sandbox", "FAILED", "; ".join(failed))
    return Outcome(
        "sandbox", "ok", ", ".join(each.check for each in outcomes if each.result == "ok")
    )


def main() -> None:
    link = link_named(sys.argv[1])
    stack = ExitStack()  # never closed: a teardown needs more than the sandbox allows
    test, needs = SelfTest(stack, link), probe(link, InterfaceConfig(link.name))
    close_sandbox(needs.steering_capabilities, needs.system_calls)
    os.write(1, msgspec.json.encode(list(test.run_again())))
    os._exit(0)
