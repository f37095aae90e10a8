"""Deliberate mistakes in the driver, each of which must fail a test. Run with TILED_TEST_FULL=1."""

import os
import shutil
import subprocess
import sys

import pytest

from tests.mlx5.remote import ROOT
from tests.support.needs import FULL

LAPS = "test_queues.py::test_frames_cross_whole_for_several_laps_of_the_rings[{}]"
WRAP = "test_queues.py::test_the_counters_wrap[newer-{}]"

MISTAKES = {  # the file, what it says, what it might have said, and the test that notices
    "the owner bit never flips": (
        "native/queues.py",
        "return 1 if queue.consumed & queue.count else 0",
        "return 0",
        LAPS.format("newer"),
    ),
    "a receive record in the host's byte order": (
        "native/queues.py",
        "raw.swap32(posted & mlx5.WQ_INDEX_MASK))",
        "posted & mlx5.WQ_INDEX_MASK)",
        LAPS.format("newer"),
    ),
    "a wrong key": (
        "native/queues.py",
        "<< 32 | lkey)",
        "<< 32 | lkey ^ 1)",
        LAPS.format("newer"),
    ),
    "one segment too few": (
        "tile.py",
        "4 if header else 3",
        "3 if header else 3",
        LAPS.format("older"),
    ),
    "no doorbell": (
        "native/queues.py",
        "raw.store64_once(queues.register, raw.load64(queues.last_wqe))",
        "pass",
        LAPS.format("newer"),
    ),
    "no send record": (
        "native/queues.py",
        "raw.store32_once(queues.sq_doorbell_record,",
        "raw.store32_once(queues.sq_doorbell_record - 4,",
        LAPS.format("newer"),
    ),
    "no completion asked for": (
        "native/queues.py",
        ".flags = mlx5.WQE_CTRL_CQ_UPDATE",
        ".flags = 0",
        LAPS.format("newer"),
    ),
    "the inline header sent twice": (
        "native/queues.py",
        "DataSegment.at(data).address = start + header",
        "DataSegment.at(data).address = start",
        LAPS.format("older"),
    ),
    "the first half of a 128-byte entry": (
        "tile.py",
        "found.buf + found.cqe_size - Cqe.SIZE",
        "found.buf",
        LAPS.format("newer"),
    ),
    "a consumer index of 16 bits": (
        "native/queues.py",
        "raw.swap32(queue.consumed & mlx5.CQ_INDEX_MASK)",
        "raw.swap32(queue.consumed & 0xFFFF)",
        WRAP.format(16),
    ),
    "an arming index that runs into its command": (
        "native/queues.py",
        "<< 28 | queue.consumed & mlx5.CQ_INDEX_MASK",
        "<< 28 | queue.consumed",
        WRAP.format(24),
    ),
    "an arming sequence number that stands still": (
        "native/queues.py",
        "(queues.wake_ups & 3) << 28",
        "0 << 28",
        "test_queues.py::test_a_sleeper_is_woken_once_for_each_arming[newer]",
    ),
    "a send buffer reused before its completion": (
        "native/queues.py",
        "mask + 1 - (index - queues.completed))",
        "mask + 2 - (index - queues.completed))",
        "test_queues.py::test_a_full_send_queue_takes_no_more_and_overwrites_nothing",
    ),
    "no barrier before the doorbell record": (
        "native/queues.py",
        "names them.\n    raw.barrier_to_device()",
        "names them.",
        "test_barriers.py::test_the_barriers_stand_where_rdma_core_has_them[aarch64]",
    ),
    "no barrier after the owner bit": (
        "native/queues.py",
        "ahead of that byte.\n    raw.barrier_from_device()",
        "ahead of that byte.",
        "test_barriers.py::test_the_barriers_stand_where_rdma_core_has_them[x86_64]",
    ),
    "a tunnel hashed by its outer headers": (
        "steering.py",
        "(HASH_INNER if inner else 0)",
        "0",
        "test_steering.py::test_a_thousand_flows_spread_over_two_tiles_each_in_order"
        "[newer-in one GRE tunnel]",
    ),
}


def test_each_mistake_still_fits_the_source():
    for name, (file, right, _, _) in MISTAKES.items():
        assert (ROOT / "tiled/providers/mlx5" / file).read_text().count(right) == 1, name


@pytest.fixture(scope="module")
def copy(tmp_path_factory):
    folder = tmp_path_factory.mktemp("mistakes")
    for package in "tiled", "tests":
        shutil.copytree(ROOT / package, folder / package, ignore=shutil.ignore_patterns("*.pyc"))
    shutil.copy(ROOT / "pyproject.toml", folder)
    (folder / "cache").mkdir(0o700)
    return folder


def run_in(copy, tests, patience):
    extra = {"TILED_CACHE_DIR": str(copy / "cache"), "TILED_TEST_PATIENCE": str(patience)}
    command = [sys.executable, "-m", "pytest", "-q", *(f"tests/mlx5/{test}" for test in tests)]
    environment = {**os.environ, **extra, "PYTHONDONTWRITEBYTECODE": "1"}
    return subprocess.run(command, cwd=copy, env=environment, capture_output=True, text=True)


@pytest.mark.skipif(not FULL, reason="compiles the driver once for each; set TILED_TEST_FULL=1")
class TestMistakes:
    def test_the_copy_passes_as_it_is(self, copy):
        done = run_in(copy, {test for *_, test in MISTAKES.values()}, patience=3)
        assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout

    @pytest.mark.parametrize("name", MISTAKES)
    def test_a_test_notices(self, copy, name):
        file, right, wrong, test = MISTAKES[name]
        path = copy / "tiled/providers/mlx5" / file
        source = path.read_text()
        path.write_text(source.replace(right, wrong))
        try:
            done = run_in(copy, [test], patience=3)
        finally:
            path.write_text(source)
        assert "1 failed" in done.stdout and "cannot compile" not in done.stdout, done.stdout
