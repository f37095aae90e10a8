"""What the config lets a user do."""

import os
from collections.abc import Iterable
from dataclasses import dataclass

from tiled.config import DaemonConfig
from tiled.config.schema import FastPath
from tiled.errors import AccessDenied


@dataclass(frozen=True)
class Credentials:
    """Of the process at the other end of a control connection."""

    uid: int
    pid: int = 0
    groups: frozenset[int] = frozenset()

    @property
    def is_admin(self) -> bool:
        return self.uid in (0, os.geteuid())


@dataclass(frozen=True)
class People:
    users: frozenset[int] = frozenset()
    groups: frozenset[int] = frozenset()

    def __contains__(self, user: Credentials) -> bool:
        return user.is_admin or user.uid in self.users or not self.groups.isdisjoint(user.groups)


@dataclass(frozen=True)
class Access:
    config: DaemonConfig
    trusted: People
    binders: People

    def may_bind(self, user: Credentials) -> bool:
        return user in self.binders

    def may_choose(self, user: Credentials, fast_path: FastPath) -> bool:
        return fast_path is not True or user in self.trusted

    def check_fast_path(self, user: Credentials, fast_path: FastPath) -> None:
        if not self.may_choose(user, fast_path):
            raise AccessDenied(
                "only trusted users may set fast_path to true, which bypasses the firewall. "
                "Leave it out, and see `tiled firewall` for the rule that makes a port fast."
            )

    def check_bind(self, user: Credentials, ports: Iterable[int] = (), lowest: int = 0) -> None:
        """A port below `lowest` is a privileged one."""
        if not self.may_bind(user):
            raise AccessDenied(
                f"user {user.uid} may not open channels. Add the user to bind_allow in [daemon], "
                "and run `tiled reload`."
            )
        if user not in self.trusted and any(0 < port < lowest for port in ports):
            raise AccessDenied(f"only trusted users may open a port below {lowest}. Pick another.")
