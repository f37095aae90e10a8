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
    depth: Annotated[int, Parameter(validator=validators.Number(gte=1, lte=MAX_DEPTH))] = 512,
    max_datagram: Annotated[
        int, Parameter(validator=validators.Number(gte=1, lte=MAX_DATAGRAM))
    ] = MAX_DATAGRAM,
) -> int:
    """Run an unmodified program, with its UDP sockets on channels.

    Parameters
    ----------
    command
        The program and its arguments, after `--`.
    verbose
        Say which sockets were taken, and why others were not.
    configured_only
        Take only sockets that bind a port of a channel in the config.
    spin_us
        How long a blocking receive polls its ring before it sleeps.
    depth
        Of each channel that is opened for the program.
    max_datagram
        Of each channel that is opened for the program.
    """
    if not command:
        raise ConfigError("give a program to run, as in `tiled exec -- iperf3 -s`.")
    settings = {"VERBOSE": verbose, "CONFIGURED_ONLY": configured_only, "SPIN_US": spin_us}
    return launch(command, run_dir, settings | {"DEPTH": depth, "MAX_DATAGRAM": max_datagram})
