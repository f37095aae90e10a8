"""What a bind of many ports or groups costs beside one of few, and a join among many groups."""

import time
from contextlib import ExitStack
from functools import partial

from benchmarks.harness import compare, interleave
from benchmarks.scaling import REQUESTS, SMALL
from tests.support.daemon import PORT, running
from tests.support.providers import rig_for


def joins(channel):
    began = time.perf_counter()
    for _ in range(REQUESTS // 2):
        channel.join("239.9.9.9")
        channel.leave("239.9.9.9")
    return 1000 * (time.perf_counter() - began) / REQUESTS


def bind_once(daemon, **keys):
    began = time.perf_counter()
    daemon.bind(**SMALL, **keys).close()
    return 1000 * (time.perf_counter() - began)


def run(quick):
    provider, rounds = "xdp", 3 if quick else 7
    with ExitStack() as stack:
        many, few = (
            stack.enter_context(running(stack.enter_context(rig_for(provider)))) for _ in range(2)
        )
        for what, keys_for in (
            ("ports", lambda count: {"ports": f"20000-{19999 + count}"}),
            ("groups", lambda count: {"ports": PORT - 1, "groups": f"239.1.0.0+{count - 1}"}),
        ):
            turns = {count: partial(bind_once, few, **keys_for(count)) for count in (3000, 300)}
            name, samples = f"bind 3,000 {what}, {provider}", interleave(turns, rounds).values()
            yield compare(name, f"300 {what}", *samples, unit="ms", at_most=15)
        turns = {}
        for daemon, count in (many, 3000), (few, 30):
            channel = daemon.bind(PORT - 1, groups=f"239.1.0.0+{count - 1}", **SMALL)
            turns[count] = partial(joins, stack.enter_context(channel))
        name, samples = f"join beside 3,000 groups, {provider}", interleave(turns, rounds).values()
        yield compare(name, "30 groups", *samples, unit="ms", at_most=2)
