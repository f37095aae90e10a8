"""Compiles all that the guest's tests load."""

import compileall

from tiled.jit import warm
from tiled.tile.runner import warm_loop

MODULES = (
    "tiled.routing.editing",
    "tiled.routing.lookup",
    "tiled.client.builtins",
    "tests.virtual_nic.engine",
)

for package in ("tiled", "tests"):
    compileall.compile_dir(package, quiet=1)
for module in MODULES:
    warm(module)
for provider in ("socket", "xdp", "mlx5"):
    warm_loop(provider)
