"""One channel's round trips on the kernel path, while another channel of its tile is flooded.

The tile has a core to itself, and all else shares the other. The flood runs there at idle priority,
or the scheduler would be measured. A quiet round has it running too, to a port of nobody's tile.
"""

import os
import socket
from functools import partial

from benchmarks.harness import build_c, compare, interleave, two_cpus
from benchmarks.peers import numbers_from, started, udp_peer
from tests.support.daemon import PORT, running
from tests.support.programs import ROOT
from tests.support.rig import HOST, veth_rig

TILE_CPU, OTHER_CPU = two_cpus()
TO, FLOODED, ELSEWHERE = HOST[socket.AF_INET], PORT + 1, PORT + 2
TRIPS, PAUSE_US = 300, 500  # the pause gives the flood its core


def run(rounds):
    echo = build_c("../examples/consumer.c", f"-I{ROOT}/tiled/include")
    channels = [{"name": "test", "ports": PORT}, {"name": "flooded", "ports": FLOODED}]
    with veth_rig("socket", cpus=TILE_CPU) as rig, running(rig, channels) as daemon:
        place = "env", f"TILED_RUN_DIR={daemon.run_dir}"
        with started(rig.host, OTHER_CPU, *place, echo, "test") as consumer:
            consumer.line()
            with rig.host.socket() as unread:
                unread.setsockopt(socket.SOL_UDP, 104, 1)  # UDP_GRO: it costs the flood as little
                unread.bind(("", ELSEWHERE))

                def median_trip(port, size):
                    with udp_peer(rig.peer, OTHER_CPU, "flood", TO, port, size, 0, 5) as flood:
                        os.sched_setscheduler(flood.pid, os.SCHED_IDLE, os.sched_param(0))
                        trips = "ping", TO, PORT, TRIPS, PAUSE_US
                        return numbers_from(rig.peer, OTHER_CPU, *trips)[0] / 1000

                for size in 64, 1472:
                    before = daemon.books()
                    sides = {
                        port: partial(median_trip, port, size) for port in (FLOODED, ELSEWHERE)
                    }
                    samples = interleave(sides, rounds).values()
                    full = (daemon.books().upstream_dropped - before.upstream_dropped).total()
                    yield compare(
                        f"round trip beside a flood of {size} bytes",
                        "the same when quiet",
                        *samples,
                        unit="µs",
                        at_most=3,
                        notes={"trains that overflowed its socket": full},
                    )
