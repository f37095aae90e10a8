"""tiled exec"""

from typing import Annotated

from cyclopts import Parameter, validators

from tiled.cli.options import Flag, RunDir
from tiled.config.schema import MAX_DATAGRAM, MAX_DEPTH
from tiled.errors import ConfigError
from tiled.exec.launch import launch


def main(
    *command: Annotated[str, Parameter(allow_leading_hyphen=True)],
    run_dir: RunDir = None,
    verbose: Flag = False,
    configured_only: Flag = False,
    spin_us: Annotated[int, Parameter(validator=validators.Number(gte=0, lte=10**6))] = 0,
    depth: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=MAX_DEPTH))] = 1024,
    max_datagram: Annotated[
        int, Parameter(validator=validators.Number(gte=1, lte=MAX_DATAGRAM))
    ] = MAX_DATAGRAM,
) -> int:
    """Run an unmodified program, with its UDP sockets on the fast path.

    Parameters
    ----------
    command
        The program and its arguments, after `--`.
    verbose
        Say which path each socket has, and why.
    configured_only
        Leave every socket to the kernel but those on a port of a channel in the config.
    spin_us
        How long a blocking receive polls its ring before it sleeps.
    depth
        The least depth of a socket's ring. SO_RCVBUF raises it.
    max_datagram
        Saves memory on ports of the program's own: the fast path drops and counts larger ones.
    """
    if not command:
        raise ConfigError("give a program to run, as in `tiled exec -- iperf3 -s`.")
    settings = {"VERBOSE": verbose, "CONFIGURED_ONLY": configured_only, "SPIN_US": spin_us}
    return launch(command, run_dir, settings | {"DEPTH": depth, "MAX_DATAGRAM": max_datagram})
