"""tiled selftest"""

import logging
import platform
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Final

import msgspec

from tiled.cli.options import Json, print_json
from tiled.cli.selftest_sandbox import check_in_sandbox
from tiled.cli.selftest_xdp import XdpSelfTest
from tiled.config.schema import XdpMode
from tiled.errors import ResourceError
from tiled.host import rdma_devices, resolve_interface
from tiled.host.links import describe_interface
from tiled.providers.base import Link, Outcome
from tiled.providers.mlx5.probe import find_port, is_mlx5, link_named
from tiled.providers.mlx5.selftest.checks import SelfTest
from tiled.version import __version__

TRY_XDP: Final = "To test AF_XDP, run `tiled selftest INTERFACE --peer ADDRESS`."


def _only_card() -> str:
    names = [device.name for device in rdma_devices() if is_mlx5(device)]
    if not names:
        raise ResourceError(
            f"there is no mlx5 card to test. `tiled devices` lists what there is. {TRY_XDP}"
        )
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
        "libraries": _libraries(),
        "card": f"{device.name}, {device.model}, board {device.board}, firmware {device.firmware}",
        "port": f"{port.number}, {link.name}, {port.rate}, MTU {link.mtu}",
        "queues": f"{card.mode}, completions of {queues.received.entry_size} bytes",
    }


def _then_in_sandbox(test: SelfTest, stack: ExitStack, link: Link) -> Iterator[Outcome]:
    outcomes = test.run()
    yield (first := next(outcomes))
    yield from outcomes
    stack.close()
    if first.result == "ok":
        yield check_in_sandbox(link)


def main(
    interface: str | None = None,
    /,
    *,
    peer: str | None = None,
    xdp_mode: XdpMode = "auto",
    json: Json = False,
) -> int:
    """Check an mlx5 card against libmlx5, or AF_XDP on any card against a peer.

    Parameters
    ----------
    interface
        An interface, an RDMA device or a PCI address. Default: the only mlx5 card.
    peer
        Test AF_XDP, with the address of a host behind that interface that answers pings.
    xdp_mode
        The mode to test AF_XDP in.
    """
    logging.basicConfig(format="%(message)s")
    if interface is None and peer is not None:
        raise ResourceError(
            "name the interface that leads to the peer. `tiled devices` lists them."
        )
    link = link_named(resolve_interface(_only_card() if interface is None else interface))
    if peer is None:
        try:
            find_port(link)
        except ResourceError as error:
            raise ResourceError(f"{error} {TRY_XDP}") from None
    if not describe_interface(link.name).running:
        raise ResourceError(f"{link.name} has no link. Set it up, and plug in its cable.")
    outcomes = []
    with ExitStack() as stack:
        if peer is None:
            test = SelfTest(stack, link)
            facts, checks = _facts(link, test), _then_in_sandbox(test, stack, link)
        else:
            xdp_test = XdpSelfTest(stack, link, peer, xdp_mode)
            facts, checks = xdp_test.facts, xdp_test.run()
        facts = {
            "tiled": f"{__version__}, Python {platform.python_version()}",
            "kernel": f"{platform.release()} on {platform.machine()}",
            **facts,
        }
        if not json:
            print(*(f"{label:<12} {value}" for label, value in facts.items()), "", sep="\n")
        for outcome in checks:
            outcomes.append(outcome)
            if not json:
                print(f"{outcome.check:<12} {outcome.result:<8} {outcome.detail}", flush=True)
    failed = [outcome.check for outcome in outcomes if outcome.result == "FAILED"]
    if json:
        print_json({**facts, "checks": msgspec.to_builtins(outcomes), "passed": not failed})
    elif failed:
        print(f"\nFailed: {', '.join(failed)}. Please report this, with all of the above.")
    else:
        print("\nNo check failed.")
    return 1 if failed else 0
