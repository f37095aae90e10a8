"""The supervisor's user and capabilities."""

import logging
import os
import pwd
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Final

from tiled.errors import ResourceError
from tiled.host import capabilities
from tiled.host.capabilities import Sets, prctl

log = logging.getLogger("tiled")

PR_SET_KEEPCAPS, PR_CAPBSET_DROP, PR_SET_NO_NEW_PRIVS, PR_CAP_AMBIENT = 8, 24, 38, 47
PR_CAP_AMBIENT_RAISE: Final = 2
MASK_BITS: Final = 64


def lowest_open_port() -> int:
    """A port below this one needs CAP_NET_BIND_SERVICE."""
    with suppress(OSError), open("/proc/sys/net/ipv4/ip_unprivileged_port_start") as setting:
        return int(setting.read())
    return 1024


def account_of(user: str) -> pwd.struct_passwd:
    with suppress(KeyError, ValueError):
        return pwd.getpwnam(user)
    if user.isdecimal() and int(user) < (1 << 32) - 1:
        with suppress(KeyError):
            return pwd.getpwuid(int(user))
        return pwd.struct_passwd((user, "", int(user), int(user), "", "/", ""))
    raise ResourceError(
        f"there is no user {user!r}. Make one (`useradd --system NAME`), "
        "or change `user` in [daemon]."
    )


def _switch_to(account: pwd.struct_passwd) -> None:
    if lacking := capabilities.missing(["setuid", "setgid"]):
        raise ResourceError(
            f"cannot become the user {account.pw_name!r} without CAP_{lacking[0].upper()}. "
            "Grant that, start tiled as that user, or remove `user` from [daemon]."
        )
    prctl(PR_SET_KEEPCAPS, 1)
    os.initgroups(account.pw_name, account.pw_gid)
    os.setresgid(*[account.pw_gid] * 3)
    os.setresuid(*[account.pw_uid] * 3)
    prctl(PR_SET_KEEPCAPS, 0)
    os.environ.update(HOME=account.pw_dir, USER=account.pw_name, LOGNAME=account.pw_name)


def _unreadable_code() -> str | None:
    for path in (os.path.realpath(sys.executable), sys.executable, os.__file__, __file__):
        try:
            os.close(os.open(path, os.O_RDONLY))
        except PermissionError:
            return path
        except OSError:
            continue  # a frozen or zipped module
    return None


def become(user: str | None, keep: Iterable[str]) -> None:
    """Switch to `user`, and keep only those capabilities, for this process and what it starts.

    One that the process lacks is passed over. Capabilities belong to a thread, so call this
    before any other thread starts.
    """
    if user is not None and (account := account_of(user)).pw_uid != os.geteuid():
        _switch_to(account)
    held = capabilities.current().permitted
    kept = held & capabilities.mask(keep)

    capabilities.change(Sets(kept, held, 0))
    reading = capabilities.mask(["dac_read_search"])
    if held & reading and (path := _unreadable_code()):
        log.warning(
            "user %d cannot read %s, so the supervisor keeps CAP_DAC_READ_SEARCH to start "
            "workers. To avoid that, install tiled and its Python where all may read them, as "
            "scripts/install does.",
            os.geteuid(),
            path,
        )
        kept |= reading

    bits = [(bit, bool(kept >> bit & 1)) for bit in range(MASK_BITS)]
    if held & capabilities.mask(["setpcap"]):
        capabilities.change(Sets(held, held, 0))
        for bit in (bit for bit, stays in bits if not stays):
            with suppress(OSError):  # beyond the last one that this kernel has
                prctl(PR_CAPBSET_DROP, bit)
    capabilities.change(Sets(kept, kept, kept))
    for bit in (bit for bit, stays in bits if stays):
        prctl(PR_CAP_AMBIENT, PR_CAP_AMBIENT_RAISE, bit)
    prctl(PR_SET_NO_NEW_PRIVS, 1)  # or root would get the rest back with each exec
