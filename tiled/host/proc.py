"""Sysctls and /proc/net, of the calling thread's network namespace."""

import sys
from pathlib import Path
from typing import Final, NamedTuple

NETWORK: Final = Path("/proc/thread-self/net")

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


def _listed(name: str, address: int, users: int) -> Joined:
    rows = (line.split() for line in lines(name))
    return {(int(row[0]), bytes.fromhex(row[address].decode())): int(row[users]) for row in rows}


def joined_groups() -> Joined:
    found, link = _listed("igmp6", 2, 3), 0
    for line in lines("igmp")[1:]:
        if line.startswith(b"\t"):
            group, users = line.split()[:2]
            found[link, int(group, 16).to_bytes(4, sys.byteorder)] = int(users)
        else:
            link = int(line.split()[0])
    return found


def read_memberships() -> Memberships:
    return Memberships(joined_groups(), _listed("dev_mcast", 4, 2))
