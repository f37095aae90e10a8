"""tiled route"""

from typing import Annotated

from cyclopts import Parameter

from tiled.abi.protocol import Route
from tiled.cli.options import ConfigFile, Json, RunDir, print_json, run_dir_of
from tiled.client import control


def main(
    address: Annotated[str, Parameter(help="An IP address; a link-local one as fe80::2%eth0.")],
    /,
    *,
    source: Annotated[str | None, Parameter(help="Send from this address of the host.")] = None,
    json: Json = False,
    run_dir: RunDir = None,
    config: ConfigFile = None,
) -> None:
    """Show what a tile would do with a datagram to an address."""
    answer = control.report(run_dir_of(run_dir, config), Route(address, source))
    if json:
        print_json(answer)
    else:
        print(*(f"{key:<10} {value}" for key, value in answer.items() if value), sep="\n")
