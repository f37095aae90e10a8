"""Asks the host who is who. A name service can be slow, so the running daemon asks in a thread."""

import asyncio
import errno
import grp
import os
import pwd
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from tiled.config import ChannelConfig, DaemonConfig
from tiled.errors import ConfigError
from tiled.supervisor.state.access import Access, Credentials, People

SO_PEERGROUPS: Final = 59
MAX_GROUPS_BYTES: Final = 1024  # all that Python's getsockopt can return


def _groups_of(uid: int, gid: int) -> list[int]:
    with suppress(KeyError):
        return os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
    return []


async def credentials_of(link: socket.socket) -> Credentials:
    pid, uid, gid = struct.unpack("iII", link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12))
    try:
        packed = link.getsockopt(socket.SOL_SOCKET, SO_PEERGROUPS, MAX_GROUPS_BYTES)
        groups = list(memoryview(packed).cast("I"))
    except OSError as error:
        if error.errno != errno.ERANGE:
            raise
        groups = await asyncio.to_thread(_groups_of, uid, gid)
    return Credentials(uid, pid, frozenset([gid, *groups]))


def _people(names: Iterable[str], key: str) -> People:
    users: set[int] = set()
    groups: set[int] = set()
    for written in names:
        is_group, name = written.startswith("@"), written.removeprefix("@")
        try:
            if name.isascii() and name.isdecimal():
                number = int(name)
            else:
                number = grp.getgrnam(name).gr_gid if is_group else pwd.getpwnam(name).pw_uid
        except KeyError:
            kind = "group" if is_group else "user"
            raise ConfigError(
                f"{key}: this host has no {kind} {name!r}. Make it ({kind}add), or give a "
                "numeric id. A group is written with @ in front."
            ) from None
        (groups if is_group else users).add(number)
    return People(frozenset(users), frozenset(groups))


def allowed_on(channel: ChannelConfig) -> People | None:
    key = f"channel.{channel.name!r}.allow"
    return None if channel.allow is None else _people(channel.allow, key)


def access_of(config: DaemonConfig) -> Access:
    trusted = _people(config.trusted, "daemon.trusted")
    return Access(config, trusted, _people(config.bind_allow, "daemon.bind_allow"))
