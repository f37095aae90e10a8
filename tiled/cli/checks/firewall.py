"""What the host's firewall would do with the config's channels."""

from collections.abc import Iterator
from typing import Literal

from tiled.cli.checks.finding import Finding
from tiled.config import Config
from tiled.firewall.report import Reporter
from tiled.firewall.watcher import read_once
from tiled.host.netlink import Netlink
from tiled.routing.host import Host
from tiled.routing.state import State
from tiled.supervisor.plan import Plan
from tiled.supervisor.state.steering import PortSets, request_for, toggle_ports


def read_host() -> Host:
    state = State()
    with Netlink() as kernel:
        state.load_links(kernel)
        state.load_addresses(kernel)
    return Host.of(state.links, state.addresses)


def firewall(config: Config, plan: Plan) -> Iterator[Finding]:
    cards = tuple(each.settings.name for each in plan.interfaces if each.provider != "socket")
    if not cards:
        return
    port_sets: PortSets = {}
    for channel in config.channel:
        toggle_ports(port_sets, channel)
    request = request_for(read_host(), cards, port_sets)
    try:
        verdicts = read_once(request)
    except OSError as error:
        is_refused = isinstance(error, PermissionError)
        why = "only root can see what its rules do" if is_refused else f"cannot read it: {error}"
        yield Finding("firewall", "advice", f"{why}. `tiled firewall` asks a running daemon.")
        return
    reporter, findings = Reporter(verdicts, request), []
    for channel in (each for each in config.channel if each.fast_path == "auto"):
        for each in (each for each in reporter.decisions(channel) if each.path != "fast"):
            cure = each.cure and " && ".join(f"sudo {step}" for step in each.cure.split(" && "))
            level: Literal["ok", "advice"] = "ok" if each.path == "partial" else "advice"
            findings.append(Finding("firewall", level, f"{channel.name}: {each.summary}", cure))
    if not verdicts.spans and not findings:
        findings.append(Finding("firewall", "advice", verdicts.otherwise.effect))
    yield from findings or [Finding("firewall", "ok", "no rule keeps a channel from the fast path")]
