"""Unmodified testpmd is the oracle for the formats that libmlx5's own calls do not know."""

import os
import random
import subprocess
from contextlib import contextmanager

import pytest

from tests.mlx5.bench import MARK, PORT, open_bench
from tests.support.needs import need_tool, size
from tests.support.waiting import wait_until

PLAIN = {"rxq_cqe_comp_en": 0, "txq_mpw_en": 0}
STRIDES = {"mprq_en": 1, "rxqs_min_mprq": 1, "mprq_log_stride_num": 9, "mprq_log_stride_size": 8}
MODES = {  # its arguments; and the card's counters that must show the mode
    "plain": (PLAIN, ()),
    "compressed": ({"txq_mpw_en": 0}, ("compressed", "sessions_round_the_end")),
    "striding": (PLAIN | STRIDES, ("strided", "fillers")),
    "striding, compressed": (STRIDES, ("strided", "fillers", "compressed")),
    "multi-packet": ({"rxq_cqe_comp_en": 0}, ("multi_packet", "multi_packet_round_the_end")),
    "multi-packet, inline": (
        {"rxq_cqe_comp_en": 0, "txqs_min_inline": 0},
        ("multi_packet", "multi_packet_round_the_end", "sent_inline"),
    ),
}


def eal_words(devargs, cpus):
    device = ",".join(["0000:3b:00.0", "dv_flow_en=0", *(f"{k}={v}" for k, v in devargs.items())])
    options = "--no-huge -m 256 --no-shconf --no-telemetry --iova-mode=va"
    return *options.split(), "--lcores", cpus, "-a", device


def dpdk_environment(rig, folder):
    return os.environ | rig.environment | {"MLX5_CQE_SIZE": "64", "RUNTIME_DIRECTORY": str(folder)}


@contextmanager
def forwarding(bench, devargs, folder):
    """Yields a function that gives what testpmd has said."""
    cpu, log = min(os.sched_getaffinity(0)), folder / "log"
    command = (
        "nice",
        "stdbuf",
        "-oL",
        need_tool("dpdk-testpmd"),
        *eal_words(devargs, f"(0,1)@{cpu}"),
    )
    options = "-i --flow-isolate-all --total-num-mbufs 4096 --rxd 1024 --txd 512 --burst 64"
    rule = f"flow create 0 ingress pattern eth / ipv4 / udp dst is {PORT} / end actions queue"
    with open(log, "w") as out:
        more = {"stdin": subprocess.PIPE, "stdout": out, "stderr": out, "text": True}
        environment = dpdk_environment(bench.rig, folder)
        process = bench.rig.host.popen(*command, "--", *options.split(), env=environment, **more)
    with process:
        try:
            print(
                f"{rule} index 0 / end", "start", "show rxq info 0 0", sep="\n", file=process.stdin
            )
            process.stdin.flush()
            wait_until(lambda: log.read_text().count("testpmd>") > 3 or process.poll(), 60)
            assert "Burst mode" in log.read_text(), log.read_text()
            yield log.read_text
        finally:
            process.kill()


@pytest.mark.parametrize("decoder", ["Scalar", "Vector"])
@pytest.mark.parametrize("mode", MODES)
def test_testpmd_forwards_frames_unchanged(mode, decoder, tmp_path):
    devargs, counters = MODES[mode]
    devargs, chance = devargs | {"rx_vec_en": int(decoder == "Vector")}, random.Random(1)
    with open_bench("newer") as bench, forwarding(bench, devargs, tmp_path) as said:
        assert ("Vector" in said().partition("Burst mode")[2]) == (decoder == "Vector")
        # The vector decoder reads a session's arrays in a row, so for it none goes round the end.
        bench.nic.behave(late_us=500, ends_sessions=decoder == "Vector")
        if decoder == "Scalar":  # after a session, it keeps only 16 bits of its index
            bench.nic.take_short_index()
        start = MARK + bench.datagram()[6:]
        for _ in range(size(8_000, 100_000) // 400):
            sizes = chance.choices([0, 30, 150, 700, 1400], k=400)
            frames = [start + chance.randbytes(each) for each in sizes]
            bench.put_on_wire(frames)
            assert bench.take_from_wire(len(frames)) == frames
        found = bench.nic.counters()
    unseen = [name for name in counters if not found[name]]
    assert unseen == ["sessions_round_the_end"] * (mode == "compressed" and decoder == "Vector")
    assert not found["errors"]
