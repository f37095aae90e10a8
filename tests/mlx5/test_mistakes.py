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
RATE = "test_line_rate.py::test_{}"
ROUND = RATE.format("frames_cross_whole_round_the_end_of_each_ring[{}]")

MISTAKES = {  # the file, what it says, what it might have said, and the test that notices
    "the owner bit never flips": (
        "native/completions.py",
        "return 1 if queue.consumed & queue.count else 0",
        "return 0",
        LAPS.format("newer"),
    ),
    "a receive record in the host's byte order": (
        "native/receiving.py",
        "raw.swap32(posted & mlx5.WQ_INDEX_MASK))",
        "posted & mlx5.WQ_INDEX_MASK)",
        LAPS.format("newer"),
    ),
    "a wrong key": (
        "native/requests.py",
        "<< 32 | key)",
        "<< 32 | key ^ 1)",
        LAPS.format("newer"),
    ),
    "one segment too few": (
        "tile.py",
        "4 if header else 3",
        "3 if header else 3",
        LAPS.format("older"),
    ),
    "no doorbell": (
        "native/sending.py",
        "raw.store64_once(queues.register, raw.load64(wqe))",
        "pass",
        LAPS.format("newer"),
    ),
    "no send record": (
        "native/sending.py",
        "raw.store32_once(queues.sq_doorbell_record,",
        "raw.store32_once(queues.sq_doorbell_record - 4,",
        LAPS.format("newer"),
    ),
    "no completion asked for": (
        "native/sending.py",
        ".flags = mlx5.WQE_CTRL_CQ_UPDATE",
        ".flags = 0",
        LAPS.format("newer"),
    ),
    "the inline header sent twice": (
        "native/requests.py",
        "_write_pointer(data, start + header,",
        "_write_pointer(data, start,",
        LAPS.format("older"),
    ),
    "the first half of a 128-byte entry": (
        "tile.py",
        "found.buf + found.cqe_size - Cqe.SIZE",
        "found.buf",
        LAPS.format("newer"),
    ),
    "a consumer index of 16 bits": (
        "native/completions.py",
        "raw.swap32(queue.consumed & mlx5.CQ_INDEX_MASK)",
        "raw.swap32(queue.consumed & 0xFFFF)",
        WRAP.format(16),
    ),
    "an arming index that runs into its command": (
        "native/receiving.py",
        "<< 28 | queue.consumed & mlx5.CQ_INDEX_MASK",
        "<< 28 | queue.consumed",
        WRAP.format(24),
    ),
    "an arming sequence number that stands still": (
        "native/receiving.py",
        "(queues.wake_ups & 3) << 28",
        "0 << 28",
        "test_queues.py::test_a_sleeper_is_woken_once_for_each_arming[newer]",
    ),
    "a send buffer reused before its completion": (
        "native/sending.py",
        "mask + 1 - (index - queues.state.finished))",
        "mask + 2 - (index - queues.state.finished))",
        "test_queues.py::test_a_full_send_queue_takes_no_more_and_overwrites_nothing",
    ),
    "no barrier before the doorbell record": (
        "native/sending.py",
        "names them.\n    raw.barrier_to_device()",
        "names them.",
        "test_barriers.py::test_the_barriers_stand_where_rdma_core_has_them[aarch64]",
    ),
    "no barrier after the owner bit": (
        "native/receiving.py",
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
    "the first array of a session in the title's slot": (
        "native/sessions.py",
        "max(done & ~LAST_MINI, 1)",
        "done & ~LAST_MINI",
        ROUND.format("chunks"),
    ),
    "a title that stays valid": (
        "native/sessions.py",
        "raw.store32_release(address_of(cqe) + OP_OWN - 3, raw.swap32(INVALID))",
        "pass",
        ROUND.format("chunks"),
    ),
    "an array that stays valid": (
        "native/sessions.py",
        "raw.store8(minis + OP_OWN, INVALID)",
        "pass",
        ROUND.format("chunks"),
    ),
    "a filler taken for a frame": (
        "native/sessions.py",
        "Frame.SIZE * (1 - (word >> 31))",
        "Frame.SIZE",
        ROUND.format("strides"),
    ),
    "buffers posted for a half-read session": (
        "native/sessions.py",
        "posted = queues.settled + mask + 1",
        "posted = queues.position + mask + 1",
        RATE.format("a_reader_that_falls_behind_never_overruns_its_completion_queue[chunks]"),
    ),
    "a request that runs off the ring's end": (
        "native/requests.py",
        "if raw.likely(fits) else address_of(queues.scratch)",
        "",
        ROUND.format("strides"),
    ),
    "one request for frames with other offloads": (
        "native/requests.py",
        "SEND_CHECKSUM | SEND_LENT",
        "SEND_LENT",
        RATE.format("frames_with_other_offloads_get_a_request_of_their_own"),
    ),
    "only a request's first block by BlueFlame": (
        "native/sending.py",
        "for block in range(blocks):",
        "for block in range(1):",
        RATE.format("a_lone_request_goes_by_blueflame_and_a_batch_does_not[newer]"),
    ),
    "a send ring unpinned while the card reads it": (
        "pinning.py",
        "each.finished < count",
        "each.finished < 0",
        RATE.format("a_consumer_that_scribbles_or_dies_spoils_only_its_own_payloads[True]"),
    ),
    "a send ring given back while the card reads it": (
        "../../tile/lending.py",
        "if finished >= sender.lent_until:",
        "if finished >= 0:",
        RATE.format("a_send_ring_is_given_back_only_once_the_card_has_read_it"),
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
