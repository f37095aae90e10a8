"""tiled compile"""

import logging
import os
import sys
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Final

from tiled import jit
from tiled.abi import placing
from tiled.cli.options import ConfigFile, Flag
from tiled.config import load
from tiled.errors import ResourceError
from tiled.exec import preload
from tiled.handlers.compiling import compile_handlers
from tiled.jit.folder import INSTALLED, INSTALLED_ONLY
from tiled.routing import tables
from tiled.worker.runner import warm_loop

PROVIDERS: Final = ("mlx5", "xdp", "socket")
FOR_DAEMON: Final = (tables.MODULE, placing.MODULE, "tiled.providers.mlx5.native.selftest")
FOR_COMMANDS: Final = ("tiled.client.native.builtins", "tiled.captures.native.exports")


def main(
    *,
    service: Flag = False,
    config: ConfigFile = None,
) -> None:
    """Compile for this CPU into the installation, where every user finds it.

    Given a config, it also compiles the handlers named there.

    Parameters
    ----------
    service
        Only what the daemon runs.
    """
    logging.basicConfig(format="%(message)s")
    os.umask(0o022)
    os.environ[INSTALLED_ONLY] = "1"
    try:
        INSTALLED.mkdir(exist_ok=True)
    except OSError as error:
        raise ResourceError(
            f"cannot make {INSTALLED}: {error.strerror}. Run this as the user who installed tiled."
        ) from error
    modules = FOR_DAEMON if service else (*FOR_DAEMON, *FOR_COMMANDS)
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        jobs: list[Future[Any]] = [pool.submit(warm_loop, provider) for provider in PROVIDERS]
        jobs += [pool.submit(jit.warm, module) for module in modules]
        for job in jobs:
            job.result()
    if config:
        compile_handlers(load(config).channel)
    if not service:
        try:
            preload.library()
        except ResourceError as error:  # nothing else needs a C compiler
            print(f"tiled: left out the library of `tiled exec`: {error}", file=sys.stderr)
