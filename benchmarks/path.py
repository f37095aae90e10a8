"""The whole path over a veth: the highest rate at which a Python consumer reads every packet.

The sender has one core. The tile and the consumer share the other, as the C receiver has it alone.
On a veth the receiving kernel's work runs in the sender, which is therefore the usual limit.
"""

import socket
import statistics
import sys
import time
from functools import partial

from benchmarks.harness import compare, cpu_seconds, interleave, two_cpus
from benchmarks.peers import pin, udp_peer
from benchmarks.sockets import CONSUMER
from tests.support.daemon import PORT, running
from tests.support.programs import program
from tests.support.rig import HOST, veth_rig

MEASURED_CPU, FEEDING_CPU = two_cpus()
SECONDS, STEP_DOWN = 0.3, 0.85


def read_by(receiver):
    receiver.tell()
    return int(receiver.line().split()[0])


def lossless(rig, port, size, receiver, parts, costs):
    """Start flat out, and slow down until nothing is lost. `parts` name processes to time."""
    rate = 0
    while True:
        before = read_by(receiver)
        spent = {name: cpu_seconds(pid) for name, pid in parts.items()}
        flood = "flood", HOST[socket.AF_INET], port, size, rate, SECONDS
        with udp_peer(rig.peer, FEEDING_CPU, *flood) as sender:
            sent = int(sender.finish())
        time.sleep(0.03)
        if read_by(receiver) - before == sent:
            break
        print(f"lost some of {sent / SECONDS:,.0f} a second; trying fewer", file=sys.stderr)
        rate = STEP_DOWN * sent / SECONDS
        time.sleep(0.1)
    for name, pid in parts.items():
        costs.setdefault(name, []).append(1e9 * (cpu_seconds(pid) - spent[name]) / sent)
    if not rate:
        costs.setdefault("sender", []).append(1e9 * SECONDS / sent)
    return sent / SECONDS


def contest(provider, size, rounds, merged=False):
    """Trains are cut apart before any receiver sees them, unless `merged`. XDP never gets one."""
    segmentation = "tx-udp-segmentation", "on" if merged else "off"
    with veth_rig(provider, cpus=MEASURED_CPU, wait="sleep", rx_depth=8192) as rig:
        rig.peer.run("ethtool", "-K", rig.wire, *segmentation)
        rig.peer.run("ping", "-c1", HOST[socket.AF_INET])
        with (
            running(rig) as daemon,
            program(daemon, CONSUMER, imports="import sys, threading") as consumer,
            veth_rig("socket") as plain,
            udp_peer(plain.host, MEASURED_CPU, "drain", PORT, *[size] * merged) as loop,
        ):
            assert consumer.line() == "ready"
            pin(consumer.pid, MEASURED_CPU)
            plain.peer.run("ethtool", "-K", plain.wire, *segmentation)
            plain.peer.run("ping", "-c1", HOST[socket.AF_INET])
            parts, costs = {"tile": daemon.worker_pid(), "consumer": consumer.pid}, {}
            sides = {
                "ours": partial(lossless, rig, PORT, size, consumer, parts, costs),
                "theirs": partial(lossless, plain, PORT, size, loop, {}, {}),
            }
            samples = interleave(sides, rounds)
    notes = {f"{name}'s ns a packet": statistics.median(each) for name, each in costs.items()}
    name, unit = f"veth to a Python consumer on {provider}, {size} bytes", "packets a second"
    name, peer = name + ", merged" * merged, "a C recvmmsg loop" + " with UDP_GRO" * merged
    return compare(name, peer, *samples.values(), unit=unit, at_least=1, notes=notes)


def run(quick):
    for size in [64] if quick else [64, 1472]:
        for provider in "xdp", "socket":
            yield contest(provider, size, 3 if quick else 7)
    for provider in () if quick else ("xdp", "socket"):
        yield contest(provider, 1472, 5, merged=True)
