"""Chooses the compile cache's folder. Its files get executed, so nobody else may change them."""

import logging
import os
import stat
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Final

from tiled.errors import ResourceError
from tiled.jit.lazy import once

log = logging.getLogger("tiled")

# What `tiled compile` fills. Every user reads it before a cache of their own.
INSTALLED: Final = Path(sys.prefix, "tiled-compiled")
# Set to 1, no other folder is used: the service's user then cannot choose what its workers run.
INSTALLED_ONLY: Final = "TILED_INSTALLED_ONLY"


class NotInstalled(ResourceError):
    """Only installed code may be used, and something would have to be compiled."""


class _NotPrivate(Exception):
    """Says who else could change the folder."""


def _candidates() -> Iterator[Path]:
    for variable in ("TILED_CACHE_DIR", "CACHE_DIRECTORY"):
        if os.environ.get(variable):
            yield Path(os.environ[variable]).absolute()
    home = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    with suppress(OSError):  # many services have no home
        if home.is_absolute() and home.parent.stat().st_uid == os.geteuid():
            yield home / "tiled"
    yield Path(os.environ.get("TMPDIR") or "/tmp", f"tiled-cache-{os.geteuid()}").absolute()


def _make_private(folder: Path, *, only_check: bool = False) -> None:
    """Check each folder from the root down, and make those that are missing."""
    # In a user namespace, root's files show another owner.
    trusted = {os.geteuid(), 0, os.stat("/").st_uid}
    for path in *reversed(folder.parents), folder:
        if not os.path.lexists(path):
            if only_check:
                return
            path.mkdir(mode=0o700, exist_ok=True)
        facts = path.lstat()
        if facts.st_uid not in trusted:
            raise _NotPrivate(f"{path} belongs to user {facts.st_uid}")
        # Others cannot move what we own in a sticky folder, such as /tmp.
        is_sticky_parent = facts.st_mode & stat.S_ISVTX and path != folder
        is_shared = facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and stat.S_ISDIR(facts.st_mode)
        if is_shared and not is_sticky_parent:
            raise _NotPrivate(f"others can write {path}")


@once
def _warn(folder: Path, cause: str) -> None:
    log.warning(
        "%s is not used for compiled code: %s. "
        "Change that, or set TILED_CACHE_DIR to a folder that only this user can write.",
        folder,
        cause,
    )


@once
def _warn_of_installed() -> None:
    log.warning(
        "%s is not used: someone other than the owner of tiled's files can change it. "
        "Remove it, and run `sudo tiled compile`.",
        INSTALLED,
    )


def installed_folder() -> Path | None:
    """INSTALLED, if it is there and only those can write it who could change tiled itself."""
    try:
        facts = INSTALLED.stat()
    except OSError:
        return None
    owners = 0, os.stat(__file__).st_uid
    if facts.st_uid in owners and not facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH):
        return INSTALLED
    _warn_of_installed()
    return None


def has_cache_folder() -> bool:
    """Whether `cache_folder` would find or make one. This makes none."""
    if os.environ.get(INSTALLED_ONLY) == "1":
        return installed_folder() is not None
    for candidate in _candidates():
        with suppress(OSError, _NotPrivate):
            for path in candidate, candidate.resolve():
                _make_private(path, only_check=True)
            nearest = next(each for each in (path, *path.parents) if each.exists())
            if nearest.is_dir() and os.access(nearest, os.W_OK):
                return True
    return False


def cache_folder() -> Path:
    """The first candidate that we can write, and that nobody else can write or replace."""
    if os.environ.get(INSTALLED_ONLY) == "1":
        if installed_folder() and os.access(INSTALLED, os.W_OK):
            return INSTALLED
        raise NotInstalled(
            f"{INSTALLED} lacks usable code for this CPU and this version, and this process may "
            "not add it there. Run `sudo tiled compile`, or build the container's image again."
        )
    for candidate in _candidates():
        try:
            _make_private(candidate)
            _make_private(folder := candidate.resolve())
            if os.access(folder, os.W_OK):
                return folder
            _warn(candidate, "this user cannot write it")
        except (OSError, _NotPrivate) as error:
            _warn(candidate, str(error))
    raise ResourceError(
        "there is no private folder for compiled code. Set TILED_CACHE_DIR to a folder that only "
        "this user can write, below folders that only this user and root can write."
    )
