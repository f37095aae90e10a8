"""tiled selftest"""

import logging
import platform
from contextlib import ExitStack
from pathlib import Path

import msgspec

from tiled import __version__
from tiled.cli.options import Json, print_json
from tiled.devices import rdma_devices, resolve_interface
from tiled.devices.links import describe_interface
from tiled.errors import ResourceError
from tiled.providers.base import Link
from tiled.providers.mlx5.library import find_pyverbs
from tiled.providers.mlx5.probe import find_port, is_mlx5, link_named
from tiled.providers.mlx5.selftest.checks import SelfTest


def _only_card() -> str:
    names = [device.name for device in rdma_devices() if is_mlx5(device)]
    if not names:
        raise ResourceError("there is no mlx5 card to test. `tiled devices` lists what there is.")
    if len(names) > 1:
        raise ResourceError(f"there are several cards: {', '.join(names)}. Name one of them.")
    return names[0]


def _libraries() -> str:
    """Their file names carry the release of rdma-core."""
    names = {line.rpartition("/")[2] for line in Path("/proc/self/maps").read_text().splitlines()}
    return ", ".join(
        sorted(name for name in names if name.startswith(("libibverbs.so", "libmlx5")))
    )


def _facts(link: Link, test: SelfTest) -> dict[str, str]:
    port, card, queues = find_port(link), test.ours.card, test.ours.queues[0]
    device = next(each for each in rdma_devices() if each.name == port.device)
    return {
        "tiled": f"{__version__}, Python {platform.python_version()}",
        "kernel": f"{platform.release()} on {platform.machine()}",
        "libraries": f"{_libraries()}, {find_pyverbs()}",
        "card": f"{device.name}, {device.model}, board {device.board}, firmware {device.firmware}",
        "port": f"{port.number}, {link.name}, {port.rate}, MTU {link.mtu}",
        "queues": f"{card.mode}, completions of {queues.received.entry_size} bytes",
    }


def main(interface: str | None = None, /, *, json: Json = False) -> int:
    """Check an mlx5 card against libmlx5, with frames that it sends to itself.

    Parameters
    ----------
    interface
        An interface, an RDMA device or a PCI address. Default: the only card.
    """
    logging.basicConfig(format="%(message)s")
    link = link_named(resolve_interface(_only_card() if interface is None else interface))
    find_port(link)
    if not describe_interface(link.name).has_link:
        raise ResourceError(f"{link.name} has no link. Set it up, and plug in its cable.")
    outcomes = []
    with ExitStack() as stack:
        test = SelfTest(stack, link)
        facts = _facts(link, test)
        if not json:
            print(*(f"{label:<11} {value}" for label, value in facts.items()), "", sep="\n")
        for outcome in test.run():
            outcomes.append(outcome)
            if not json:
                print(f"{outcome.check:<11} {outcome.result:<8} {outcome.detail}", flush=True)
    failed = [outcome.check for outcome in outcomes if outcome.result == "FAILED"]
    if json:
        print_json({**facts, "checks": msgspec.to_builtins(outcomes), "passed": not failed})
    elif failed:
        print(f"\nFailed: {', '.join(failed)}. Please report this, with all of the above.")
    else:
        print("\nNo check failed.")
    return 1 if failed else 0
