"""Compiled: look-ups in a row, so that no call from Python is timed."""

from tiled.abi.routes import FAST, Query, Route
from tiled.jit.compiled import export
from tiled.routing.native.lookup import resolve


@export
def look_up(tables: int, queries: int, count: int, rounds: int, route: Route) -> int:
    """Return how many took the fast path."""
    fast = 0
    for _ in range(rounds):
        for index in range(count):
            resolve(tables, Query.at(queries, index), route)
            fast += route.path == FAST
    return fast
