"""tiled firewall"""

import os
import shutil
import subprocess
import textwrap
from typing import Annotated, Final

import msgspec
from cyclopts import Parameter

from tiled.abi.protocol import Firewall
from tiled.cli.options import ConfigFile, Json, RunDir, print_json, run_dir_of
from tiled.client import control
from tiled.firewall.report import Decision, RulePlace

MOST_LISTED: Final = 4
TOOLS: Final = ("nft", "iptables-nft", "ip6tables-nft", "iptables-legacy", "ip6tables-legacy")


def _rule_text(place: RulePlace) -> str | None:
    """As its own tool prints it, if that is installed and this user may ask."""
    tool = shutil.which(
        place.tool, path=os.pathsep.join([*os.get_exec_path(), "/usr/sbin", "/sbin"])
    )
    if not tool or not place.position or place.tool not in TOOLS:
        return None
    if place.tool == "nft":
        arguments = [
            "--handle",
            "--terse",
            "--",
            "list",
            "chain",
            place.family,
            place.table,
            place.chain,
        ]
        if not all(
            name.replace("-", "_").replace(".", "_").isidentifier() for name in arguments[-3:]
        ):
            return None  # nft would parse it as more than a name
    else:
        arguments = ["-t", place.table, "-S", place.chain, str(place.position)]
    listed = subprocess.run([tool, *arguments], capture_output=True, text=True, errors="replace")
    ending = f" # handle {place.handle}" * (place.tool == "nft")
    lines = (line.strip() for line in listed.stdout.splitlines() if line.endswith(ending))
    return next((line.removesuffix(ending) for line in lines), None)


def _some(items: list[str]) -> str:
    more = f" and {len(items) - MOST_LISTED} more" * (len(items) > MOST_LISTED)
    return ", ".join(items[:MOST_LISTED]) + more


def _show(decision: Decision, texts: dict[RulePlace, str | None]) -> None:
    ports = [f"{first}-{last}" if first < last else f"{first}" for first, last in decision.ports]
    where = f"port {_some(ports)} of {_some(list(decision.addresses))}"
    print(f"  {decision.direction:<3} {decision.interface:<8} {decision.path:<7}  {where}")
    if decision.rule and decision.rule not in texts:
        texts[decision.rule] = _rule_text(decision.rule)
    details = {
        "why": decision.reason,
        "rule": decision.rule and texts[decision.rule],
        "cure": decision.cure,
    }
    for heading, text in details.items():
        if text:
            print(textwrap.indent(f"{heading + ':':<5} {text}", 6 * " "))


def main(
    channel: Annotated[str | None, Parameter(help="Only this channel.")] = None,
    /,
    *,
    json: Json = False,
    run_dir: RunDir = None,
    config: ConfigFile = None,
) -> None:
    """Show each channel's path in and out, and the firewall rule that decided it."""
    report = control.report(run_dir_of(run_dir, config), Firewall(channel))
    if json:
        print_json(report)
        return
    texts: dict[RulePlace, str | None] = {}
    for each in report["channels"]:
        print(each["name"])
        for decision in msgspec.convert(each["decisions"], list[Decision]):
            _show(decision, texts)
