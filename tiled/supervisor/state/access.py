"""Who is on the other end of a control connection, and what the config lets them do."""

import errno
import grp
import os
import pwd
import socket
import struct
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from typing import Final

from tiled.config import ChannelConfig, DaemonConfig
from tiled.errors import AccessDenied, ConfigError
from tiled.supervisor.resources.privileges import lowest_open_port

SO_PEERGROUPS: Final = 59
MAX_GROUPS_BYTES: Final = 1024  # all that Python's getsockopt can return


@dataclass(frozen=True)
class Peer:
    uid: int
    pid: int = 0
    groups: frozenset[int] = frozenset()

    @classmethod
    def of(cls, link: socket.socket) -> "Peer":
        credentials = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 12)
        pid, uid, gid = struct.unpack("iII", credentials)
        try:
            packed = link.getsockopt(socket.SOL_SOCKET, SO_PEERGROUPS, MAX_GROUPS_BYTES)
            groups = list(memoryview(packed).cast("I"))
        except OSError as error:
            if error.errno != errno.ERANGE:
                raise
            groups = []
            with suppress(KeyError):
                groups = os.getgrouplist(pwd.getpwuid(uid).pw_name, gid)
        return cls(uid, pid, frozenset([gid, *groups]))

    @property
    def is_admin(self) -> bool:
        return self.uid in (0, os.geteuid())


@dataclass(frozen=True)
class People:
    users: frozenset[int] = frozenset()
    groups: frozenset[int] = frozenset()

    @classmethod
    def named(cls, names: Iterable[str], key: str) -> "People":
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
        return cls(frozenset(users), frozenset(groups))

    def __contains__(self, peer: Peer) -> bool:
        return peer.is_admin or peer.uid in self.users or not self.groups.isdisjoint(peer.groups)


def allowed_on(channel: ChannelConfig) -> People | None:
    """None stands for the trusted users."""
    key = f"channel.{channel.name!r}.allow"
    return None if channel.allow is None else People.named(channel.allow, key)


class Access:
    def __init__(self, config: DaemonConfig) -> None:
        self.config = config
        self.trusted = People.named(config.trusted, "daemon.trusted")
        self._binders = People.named(config.bind_allow, "daemon.bind_allow")

    def may_bind(self, peer: Peer) -> bool:
        return peer in self._binders

    def check_bind(self, peer: Peer, ports: Iterable[int]) -> None:
        if not self.may_bind(peer):
            raise AccessDenied(
                f"user {peer.uid} may not open channels. Add the user to bind_allow in [daemon], "
                "and run `tiled reload`."
            )
        lowest = lowest_open_port()
        if peer not in self.trusted and any(0 < port < lowest for port in ports):
            raise AccessDenied(f"only trusted users may open a port below {lowest}. Pick another.")
