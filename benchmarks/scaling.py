"""What an attach and a bind cost among many channels or consumers, beside among few."""

import resource
import statistics
import time
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import compare, interleave
from tests.support.daemon import PORT, running
from tests.support.providers import rig_for
from tiled.abi import protocol
from tiled.client import control

SMALL = {"depth": 64, "max_datagram": 64}
REQUESTS = 30
DESCRIPTORS = 5  # that the daemon holds for a consumer with one tile


def populated(stack, provider, channels, consumers):
    """The consumers are spread over the channels, and the last channel has none."""
    config = [
        {"name": str(n), "ports": PORT + n, "max_consumers": 64, **SMALL} for n in range(channels)
    ]
    daemon = stack.enter_context(running(stack.enter_context(rig_for(provider)), config))
    for number in range(consumers):  # as a client asks, less the memory that it would map
        link = stack.enter_context(control.connect(daemon.run_dir)[0])
        protocol.close_all(control.ask(link, protocol.Attach(str(number % (channels - 1))))[1])
    return {
        "attach": partial(daemon.attach, str(channels - 1)),
        "bind": partial(daemon.bind, PORT - 1, **SMALL),
    }


def milliseconds(request):
    """From the call until the daemon has taken back what it gave."""
    times = []
    for _ in range(REQUESTS):
        began = time.perf_counter()
        request().close()
        times.append(time.perf_counter() - began)
    return 1000 * statistics.median(times)


def run(provider, rounds):
    """With too few descriptors for 4,000 consumers, the rows' names say how many there were."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    consumers = min(4000, (limit - 1000) // DESCRIPTORS)
    for many, few, what in (
        ((2000, 0), (200, 0), "channels"),
        ((200, consumers), (200, 200), "consumers"),
    ):
        with ExitStack() as stack:
            sides = [populated(stack, provider, *counts) for counts in (many, few)]
            for kind in "attach", "bind":
                turns = {n: partial(milliseconds, side[kind]) for n, side in enumerate(sides)}
                name = f"{kind} among {max(many):,} {what}, {provider}"
                samples = interleave(turns, rounds).values()
                yield compare(name, f"200 {what}", *samples, unit="ms", at_most=2)
