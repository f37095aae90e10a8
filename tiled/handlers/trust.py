"""Which files a handler may come from. It runs with the daemon's rights, as the config does."""

import os
import stat
import sys
from pathlib import Path

from tiled.errors import ConfigError
from tiled.jit.artifact import ROOT


def is_installed(path: str) -> bool:
    """Whether whoever can change this file could change tiled itself."""
    folders = sys.prefix, sys.base_prefix, str(ROOT / "tiled")
    return any(Path(path).is_relative_to(each) for each in folders)


def _check_path(path: Path, links_left: int) -> str | None:
    """Each step of it, and of each link on the way. Returns who else could change one."""
    trusted = {os.geteuid(), 0, os.stat("/").st_uid}  # in a user namespace, root has another id
    for step in *reversed(path.parents), path:
        facts = step.lstat()
        if facts.st_uid not in trusted:
            return f"{step} belongs to user {facts.st_uid}"
        if stat.S_ISLNK(facts.st_mode):
            if links_left and (cause := _check_path(step.parent / step.readlink(), links_left - 1)):
                return cause
            continue
        # Others cannot move what we own in a sticky folder, such as /tmp.
        is_sticky = stat.S_ISDIR(facts.st_mode) and facts.st_mode & stat.S_ISVTX
        if facts.st_mode & (stat.S_IWGRP | stat.S_IWOTH) and not is_sticky:
            return f"others can write {step}"
    return None


def check_file(path: str) -> None:
    """Raises unless only root and this process's user can change it, or replace it."""
    try:
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise ConfigError(f"{path} is not a file. Name the file that has the handler.")
        open(path, "rb").close()
        cause = _check_path(Path(path).absolute(), 40)
    except OSError as error:
        raise ConfigError(
            f"{path}: {error.strerror}. Put the handler where the daemon's user can read it, "
            "such as /etc/tiled."
        ) from None
    if cause:
        raise ConfigError(
            f"{path} cannot be trusted with a handler: {cause}. Only root and the daemon's user "
            "may be able to change it. Use chown root and chmod go-w, or move it to /etc/tiled."
        )
