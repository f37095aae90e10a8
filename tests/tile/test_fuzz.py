import json
import signal
import subprocess
import sys

from tests.support.needs import size
from tests.support.programs import ROOT

PROMISED_SLACK = 64  # see tiled.wire.parse


def fuzz(what, count, slack=PROMISED_SLACK):
    command = sys.executable, "-m", "tests.tile.fuzz", what, str(count), str(slack)
    return subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, timeout=280)


def test_ten_million_mutant_frames_are_read_within_their_chunks_and_all_counted():
    done = fuzz("frames", 10_000_000)
    assert done.returncode == 0
    books = json.loads(done.stdout)
    dropped = books["rx_dropped"]
    assert books["rx_packets"][0] == 10_000_000 == books["published"] + sum(dropped.values())
    reached = "malformed", "checksum", "fragment", "bad_source", "bad_tunnel", "no_channel"
    assert min(books["published"], *(dropped[reason] for reason in reached)) > 1000
    assert books["chunks"]["misplaced"] == 0


def test_the_guard_pages_catch_a_read_past_the_end():
    assert fuzz("frames", 100_000, slack=0).returncode == -signal.SIGSEGV


def test_mutant_send_rings_are_read_within_their_control_block_and_all_counted():
    done = fuzz("sends", size(100_000, 3_000_000))
    assert done.returncode == 0
    books = json.loads(done.stdout)
    (fast, _, local), dropped = books["tx_packets"], books["tx_dropped"]
    assert books["accepted"] == fast + local + sum(dropped.values())
    reached = "malformed", "too_large", "bad_source", "kernel_refused"
    assert min(fast, local, *(dropped[reason] for reason in reached)) > 100
