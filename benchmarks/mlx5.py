"""The mlx5 provider beside C over libmlx5, in cache, on queues filled beforehand.

The virtual NIC fills them first. It is then stopped, and its entries are replayed between two
timings. A doorbell is a store to memory here; on a card it costs both sides more.
"""

import os
import time
from functools import partial

from benchmarks import mlx5_dpdk
from benchmarks.harness import build_c, compare, interleave, two_cpus
from benchmarks.mlx5_sides import open_contest
from tests.mlx5.bench import open_bench
from tests.mlx5.recovery import FAULTS, Echo, seconds_to_recover
from tests.mlx5.remote import remote
from tests.support.daemon import running
from tests.support.rig_mlx5 import mlx5_rig

PEER, CALLS = "C over libmlx5", ("classic", "extended")
SIZES = 64, 512, 1472, 8972
SETTINGS = {"MLX5_SINGLE_THREADED": "1", "MLX5_CQE_SIZE": "64"}  # no locks; the usual entries
WORK = {  # the side's method, its direction, and the target
    "receive queue": ("receive_only", "receive", 0.5),
    "send queue": ("send_only", "send", 0.5),
    "receive to ring": ("receive_to_ring", "receive", 0.35),
    "ring to send": ("ring_to_send", "send", 0.35),
}
MODEL_RATE, RECOVERY_SECONDS = 100_000, 2.0


def beside_libmlx5(profile, size, names, rounds):
    library, cpu = str(build_c("mlx5_peer.c", "-shared", "-libverbs", "-lmlx5")), two_cpus()[0]
    with open_bench(profile, mtu=max(1500, size + 28)) as bench:
        model = bench.nic.process.pid
        arguments = bench.link, library, model, size
        with remote(bench.rig, open_contest, *arguments, environment=SETTINGS) as contest:
            os.sched_setaffinity(contest.process.pid, {cpu})
            for name in names:
                work, direction, target = WORK[name]
                sides = {s: partial(getattr(contest, direction), s, work) for s in ("ours", *CALLS)}
                samples = interleave(sides, rounds)
                title = f"mlx5 {name}, {size} bytes" + ", inline header" * (profile == "older")
                calls = mlx5_dpdk.best(samples, CALLS)
                how = {"unit": "ns a packet", "at_most": target, "notes": {"its calls": calls}}
                yield compare(title, PEER, samples["ours"], samples[calls], **how)


def model_rate(rounds):
    """From the wire to a queue and from a queue to the wire, for each second of the model's CPU."""
    with open_bench("newer") as bench, bench.ours(depth=4096) as ours:
        incoming, outgoing = bench.numbered(4000), 4000 * [bench.outgoing(0)]

        def spent():
            with open(f"/proc/{bench.nic.process.pid}/schedstat") as file:
                return int(file.read().split()[0]) / 1e9

        def measure():
            before = spent()
            bench.put_on_wire(incoming)
            assert len(ours.receive(len(incoming), 20)) == len(incoming)
            ours.send(outgoing, timeout=20)
            bench.take_from_wire(len(outgoing))
            return 2 * len(incoming) / (spent() - before)

        rates = interleave({"model": measure}, rounds)["model"]
    floor = [MODEL_RATE] * rounds
    return compare(
        "virtual NIC", "100,000 a second", rates, floor, unit="frames a second", at_least=1
    )


def recovery(faults):
    seconds = {}
    with (
        mlx5_rig() as rig,
        running(rig) as daemon,
        daemon.attach() as channel,
        rig.peer.socket() as client,
    ):
        echo = Echo(rig, channel, client)
        for fault in faults:
            time.sleep(1.1)  # the supervisor slows down for a worker that keeps dying young
            seconds[fault] = seconds_to_recover(daemon, echo, fault)
    worst = max(seconds, key=seconds.get)
    notes = {"faults": str(len(seconds)), "slowest": worst, "quickest": min(seconds.values())}
    name, ours = "mlx5 back on the fast path after a fault, at worst", [seconds[worst]]
    return compare(name, "2 s", ours, [RECOVERY_SECONDS], unit="s", at_most=1, notes=notes)


def run(quick):
    rounds = 7 if quick else 41
    yield from mlx5_dpdk.run(quick)
    yield from beside_libmlx5("newer", SIZES[0], WORK, rounds)
    if not quick:
        yield from beside_libmlx5("older", SIZES[0], ["send queue", "ring to send"], rounds)
        for size in SIZES[1:]:
            yield from beside_libmlx5("newer", size, ["receive to ring", "ring to send"], 11)
    yield model_rate(3 if quick else 15)
    yield recovery(["work queue", "removal"] if quick else FAULTS)
