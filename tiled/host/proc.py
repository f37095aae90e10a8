"""Sysctls and /proc/net, of the calling thread's network namespace."""

import functools
import re
import sys
from collections.abc import Collection
from pathlib import Path
from typing import Final, NamedTuple

NETWORK: Final = Path("/proc/thread-self/net")
TAB: Final = ord("\t")

Endings = Collection[bytes] | None  # of two bytes: addresses with others may be left out
Joined = dict[tuple[int, bytes], int]  # how many users, by link and address


class Memberships(NamedTuple):
    groups: Joined  # sockets, and the kernel itself
    macs: Joined  # the link's own groups, upper devices in any namespace, and packet sockets


def sysctl(name: str, default: int) -> int:
    """One under net/."""
    try:
        with open(f"/proc/sys/net/{name}", "rb", buffering=0) as file:
            return int(file.read(32))
    except (OSError, ValueError):
        return default


def lines(name: str) -> list[bytes]:
    """Not text, which would also split at the Unicode spaces that a link's name may hold."""
    try:
        return (NETWORK / name).read_bytes().splitlines()
    except FileNotFoundError:
        if NETWORK.exists():  # a kernel without IPv6 or multicast
            return []
        raise


def forwards_multicast() -> bool:
    return any(sysctl(f"{family}/conf/all/mc_forwarding", 0) for family in ("ipv4", "ipv6"))


def _listed(name: str, address: int, users: int, endings: Endings) -> Joined:
    wanted = endings and re.compile("|".join(each.hex() for each in endings).encode())
    rows = map(bytes.split, filter(wanted.search, lines(name)) if wanted else lines(name))
    return {(int(row[0]), bytes.fromhex(row[address].decode())): int(row[users]) for row in rows}


@functools.lru_cache(1 << 15)
def _group_and_users(columns: bytes) -> tuple[bytes, int]:
    group, users = columns.split()
    return int(group, 16).to_bytes(4, sys.byteorder), int(users)


def joined_groups(endings: Endings = None) -> Joined:
    found, link = _listed("igmp6", 2, 3, endings), 0
    starts = tuple(b"\t\t\t\t" + each[::-1].hex().upper().encode() for each in endings or [b""])
    for line in lines("igmp")[1:]:
        if line.startswith(starts):
            group, users = _group_and_users(line[: line.rindex(b" ")])
            found[link, group] = users
        elif line[0] != TAB:
            link = int(line.split()[0])
    return found


def read_memberships(endings: Endings = None) -> Memberships:
    return Memberships(joined_groups(endings), _listed("dev_mcast", 4, 2, endings))
