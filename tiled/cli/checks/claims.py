"""Checks of what a start claims: its users, its run directory and its ports."""

import os
import socket
from collections.abc import Iterator
from pathlib import Path

from tiled.cli.checks.finding import Finding
from tiled.client import control
from tiled.config import Config
from tiled.config.consistency import unicast_addresses
from tiled.errors import TiledError
from tiled.host.capabilities import missing, spelled
from tiled.providers.socket.ports import Place, check_free, has_ipv6
from tiled.supervisor.resources import privileges
from tiled.supervisor.users import access_of, allowed_on
from tiled.words import counted


def users(config: Config) -> Iterator[Finding]:
    try:
        access_of(config.daemon)
        for channel in config.channel:
            allowed_on(channel)
        user = config.daemon.user
        is_another = user and privileges.account_of(user).pw_uid != os.geteuid()
    except TiledError as error:
        yield Finding("users", "problem", str(error))
        return
    if is_another and (lacking := missing(["setuid", "setgid"])):
        text = (
            f"this shell cannot become the user {user!r} without {spelled(lacking)}. "
            "Start tiled as root or as that user."
        )
        yield Finding("users", "problem", text)
    else:
        yield Finding("users", "ok", "all that the config names exist")


def run_directory(folder: Path) -> Iterator[Finding]:
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))
    if nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK):
        yield Finding("run directory", "ok", f"{folder} can be used")
    else:
        text = (
            f"{folder} cannot be used, since {nearest} is not a folder that this user can write. "
            "Start tiled as its owner, or set run_dir in [daemon] to another."
        )
        yield Finding("run directory", "problem", text)


def _is_running(folder: Path) -> bool:
    try:
        control.connect(folder)[0].close()
    except TiledError:
        return False
    return True


def _places(config: Config) -> Iterator[Place]:
    """Those that this shell may bind. The check of capabilities names the others."""
    lowest = privileges.lowest_open_port() if missing(["net_bind_service"]) else 0
    devices, six = {name: index for index, name in socket.if_nameindex()}, has_ipv6()
    for channel in config.channel:
        for device in [devices[name] for name in channel.interfaces if name in devices] or [0]:
            for address in unicast_addresses(channel):
                if six or address != "::" or channel.address:
                    ports = (port for port in channel.ports if port >= lowest)
                    yield from (Place(address, port, device) for port in ports)


def _check_metrics(listen: str) -> Iterator[Finding]:
    host, _, port = listen.rpartition(":")
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.socket(family) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            probe.bind((host.strip("[]"), int(port)))
        yield Finding("metrics", "ok", f"{listen} is free")
    except (OSError, UnicodeError, TypeError) as error:
        text = (
            f"cannot serve them on {listen}: {getattr(error, 'strerror', error)}. "
            "Change listen in [metrics], or set it to false."
        )
        yield Finding("metrics", "problem", text)


def ports(config: Config, folder: Path) -> Iterator[Finding]:
    if _is_running(folder):
        yield Finding("ports", "ok", f"not tried, since a daemon is running in {folder}")
        return
    refusals: dict[int, str] = {}
    for place in _places(config):
        try:
            check_free(place)
        except OSError as error:
            refusals.setdefault(place.port, str(error))
    if refusals:
        first, *others = refusals.values()
        more = f" {counted(len(others), 'other port')} cannot be opened either." * bool(others)
        yield Finding("ports", "problem", first + more)
    else:
        yield Finding("ports", "ok", "no other program has one of the config's")
    if isinstance(config.metrics.listen, str):
        yield from _check_metrics(config.metrics.listen)
