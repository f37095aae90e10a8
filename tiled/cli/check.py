"""tiled check"""

import json
import logging
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Annotated, Any

import msgspec
from cyclopts import Parameter

from tiled import jit
from tiled.cli.options import Json, print_json
from tiled.client.calls import library
from tiled.config import ChannelConfig, Config, Rate, load
from tiled.errors import ConfigError
from tiled.handlers.compiling import compile_handlers
from tiled.host.links import HostLinks
from tiled.routing import tables
from tiled.shm import segment
from tiled.shm.mapping import mib
from tiled.supervisor.plan import Plan, make_plan
from tiled.supervisor.resources import privileges, run_dir
from tiled.supervisor.users import access_of, allowed_on
from tiled.worker.runner import warm_loop


def _ranges(ports: tuple[int, ...]) -> Iterator[int | str]:
    for _, pairs in groupby(enumerate(ports), lambda pair: pair[1] - pair[0]):
        run = [port for _, port in pairs]
        yield from run if len(run) < 3 else [f"{run[0]}-{run[-1]}"]


def _rate(rate: Rate | None) -> int | str | None:
    if rate is None:
        return None
    return f"{rate.per_second} bit/s" if rate.unit == "bits" else rate.per_second


def _time(nanoseconds: int) -> str:
    return f"{nanoseconds / 1e6:f}".rstrip("0").rstrip(".") + " ms"


def _channel(channel: ChannelConfig) -> dict[str, Any]:
    keys: dict[str, Any] = msgspec.to_builtins(channel)
    del keys["ring_memory"]
    keys["ports"], keys["send_rate"] = (
        list(_ranges(channel.ports)) or None,
        _rate(channel.send_rate),
    )
    return keys | {"send_burst": _time(channel.send_burst)}


def _effective(config: Config, plan: Plan, folder: Path) -> dict[str, Any]:
    """In the shape of the file, so that it can be used as one."""
    return {
        "daemon": msgspec.to_builtins(config.daemon) | {"run_dir": str(folder)},
        "metrics": msgspec.to_builtins(config.metrics),
        "interface": [
            msgspec.to_builtins(each.settings)
            | {"provider": each.provider, "max_delay": _time(each.settings.max_delay)}
            for each in plan.interfaces
            if each.link
        ],
        "channel": [_channel(each) for each in plan.channels],
    }


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return f"{{ {', '.join(_pairs(value))} }}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_toml, value))}]"
    return json.dumps(value, ensure_ascii=False)


def _pairs(table: dict[str, Any]) -> list[str]:
    return [f"{key} = {_toml(value)}" for key, value in table.items() if value is not None]


def main(
    *,
    config: Annotated[Path, Parameter(["--config", "-c"], help="The config, in TOML.")],
    json: Json = False,
) -> None:
    """Check a config, print it with its defaults and the memory it needs, and compile its loop."""
    logging.basicConfig(format="%(message)s")
    loaded = load(config)
    try:
        access_of(loaded.daemon)
        for channel in loaded.channel:
            allowed_on(channel)
        compile_handlers(loaded.channel)
    except ConfigError as error:
        raise ConfigError(f"{config}: {error}") from None
    if loaded.daemon.user:
        privileges.account_of(loaded.daemon.user)
    folder = run_dir.choose(loaded.daemon.run_dir)
    in_use = sum(path.lstat().st_size for path in segment.Store(folder).paths())
    plan = make_plan(loaded, HostLinks(), reclaimable=in_use, to_run=False)
    for provider in {each.provider for each in plan.interfaces}:
        warm_loop(provider)
    library()
    if any(each.link for each in plan.interfaces):
        jit.warm(tables.MODULE)

    effective, free = _effective(loaded, plan, folder), segment.space()[1] + in_use
    kernel = sum(each.kernel_memory for each in plan.interfaces)
    advice = [
        one for each in plan.interfaces for one in (*each.advice(loaded.daemon), *each.needs.advice)
    ]
    if json:
        memory = {"now": plan.memory_now, "at_worst": plan.memory_at_worst, "available": free}
        memory["kernel"] = kernel
        print_json({"config": effective, "memory": memory, "advice": msgspec.to_builtins(advice)})
        return
    for key, value in effective.items():
        for table in value if isinstance(value, list) else [value]:
            print(
                f"[[{key}]]" if isinstance(value, list) else f"[{key}]",
                *_pairs(table),
                "",
                sep="\n",
            )
    for each in plan.interfaces:
        for provider, why in each.passed_over.items():
            print(f"# {each.settings.name} will not use {provider}: {' '.join(why.split())}")
        if each.needs.mode:
            print(f"# {each.settings.name} should get {each.needs.mode} mode.")
    for one in advice:
        print(f"# {' '.join(str(one).split())}")
    print(
        f"# The config is valid. Shared memory: {mib(plan.memory_now)} now, "
        f"{mib(plan.memory_at_worst)} at worst (with every consumer), {mib(free)} available."
        + (f" The kernel's own, for the queues: about {mib(kernel)}." if kernel else "")
    )
