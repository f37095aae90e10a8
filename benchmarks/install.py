"""A consumer on a fresh install, with only NumPy and msgspec: its first attach, and its memory."""

import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from benchmarks.harness import compare
from tests.client.talk import Talk, numbered
from tests.support.daemon import running
from tests.support.netns import Namespace
from tests.support.programs import ROOT, Program

PACKETS = 20_000
ATTACH = "import tiled; tiled.attach('test').close()"
CONSUME = f"""
import tiled
with tiled.attach("test") as channel:
    print("attached", flush=True)
    read = 0
    while read + channel.lost < {PACKETS}:
        read += len(channel.recv_batch().records("<u8"))
    print("done", flush=True)
    input()
"""


def own_megabytes(pid):
    """Resident, without the named shared memory: pools, rings, counters and status blocks."""
    total = 0
    for region in re.split(r"\n(?=[0-9a-f]+-)", Path(f"/proc/{pid}/smaps").read_text()):
        if "/dev/shm/tiled-" not in region.partition("\n")[0]:
            total += int(re.search(r"^Rss: +(\d+)", region, re.MULTILINE)[1])
    return total * 1024 / 1e6


def installed(wheel, folder):
    """By pip, as docs/consumers.md says. Returns the interpreter."""
    subprocess.run([sys.executable, "-m", "venv", folder], check=True)
    python = folder / "bin/python"
    pip = python, "-m", "pip", "install", "--quiet", "--disable-pip-version-check"
    subprocess.run([*pip, "--no-deps", wheel, "numpy", "msgspec"], check=True)
    return python


def seconds_to_attach(python, options):
    began = time.perf_counter()
    subprocess.run([python, "-c", ATTACH], check=True, **options)
    return time.perf_counter() - began


def megabytes_in_use(daemon, python, options):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with Program([python, "-c", CONSUME], **pipes, **options) as consumer, Talk(daemon) as talk:
        consumer.line()
        talk.send(*numbered(PACKETS, size=1000))
        consumer.line()
        megabytes = own_megabytes(consumer.pid)
        consumer.tell()
    return megabytes


def run(quick):
    first, later, megabytes = [], [], []
    with (
        tempfile.TemporaryDirectory(prefix="tiled-bench-") as made,
        Namespace() as host,
        running(host) as daemon,
    ):
        build = "uv", "build", "--quiet", "--wheel", "--python", sys.executable, "--out-dir", made
        subprocess.run([*build, ROOT], check=True)
        (wheel,) = Path(made).glob("*.whl")
        for number in range(3 if quick else 5):
            python = installed(wheel, home := Path(made, str(number)))
            variables = {"PATH": os.defpath, "HOME": home, "TILED_RUN_DIR": daemon.run_dir}
            options = {"env": variables, "cwd": home}
            seconds = [seconds_to_attach(python, options) for _ in range(4)]
            first.append(seconds[0])
            later.append(sorted(seconds[1:])[1])
            megabytes.append(megabytes_in_use(daemon, python, options))
    name = "start Python and attach, on a fresh install"
    yield compare(name, "a later start", first, later, unit="s", at_most=1.5)
    name, limits = "a consumer's memory beyond its rings", [50] * len(megabytes)
    yield compare(name, "50 MB", megabytes, limits, unit="MB", at_most=1)
