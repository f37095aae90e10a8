"""Compiles the product before the tests, so that no test's time-out has to cover that."""

import compileall
import os
from concurrent.futures import ThreadPoolExecutor

from tiled.jit import warm
from tiled.worker.runner import warm_loop

MODULES = (
    "tiled.rpc.native.engine",
    "tiled.routing.native.editing",
    "tiled.routing.native.lookup",
    "tiled.client.native.builtins",
    "tiled.segments.native.access",
    "tiled.blocks.native.exports",
    "tiled.blocks.native.in_tile",
    "tiled.captures.native.exports",
    "tiled.feeds.native.exports",
    "tiled.providers.mlx5.native.selftest",
    "tests.virtual_nic.engine",
    "tests.connectx.engine",
)

for package in ("tiled", "tests"):
    compileall.compile_dir(package, quiet=1)
with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
    loops = pool.map(warm_loop, ("socket", "xdp", "mlx5"))
    list(pool.map(warm, MODULES))
    list(loops)
