"""Which of the host's netfilter chains act on its own UDP. Reading them needs CAP_NET_ADMIN."""

import ctypes
import errno
import os
import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from typing import Final, NamedTuple

from tiled.host import proc
from tiled.host.netlink import HEADER, Netlink, attribute, attributes

# From linux/netfilter/nfnetlink.h and nf_tables.h.
NETLINK_NETFILTER: Final = 12
NFGENMSG: Final = struct.Struct("B3x")  # the family
GET_TABLE, GET_CHAIN, GET_RULE, GET_GENERATION = (10 << 8 | kind for kind in (1, 4, 7, 16))
TABLE_NAME, TABLE_FLAGS, DORMANT = 1, 2, 1
CHAIN_TABLE, CHAIN_NAME, CHAIN_HOOK, CHAIN_POLICY, CHAIN_TYPE = 1, 3, 4, 5, 7
RULE_TABLE, RULE_CHAIN, HOOK_NUMBER, GENERATION_ID = 1, 2, 1, 1
FAMILIES: Final = {1: "inet", 2: "ip", 5: "netdev", 10: "ip6"}
NF_DROP, FORWARD = 0, 2

# From linux/netfilter_ipv4/ip_tables.h, and its twin for IPv6.
SO_GET_INFO, SO_GET_ENTRIES = 64, 65
TABLE_INFO: Final = struct.Struct("=32sI5I5III")  # hooks in use, their starts and policies, sizes
ENTRIES_HEAD: Final = struct.Struct("=32sI4x")
CHAINS: Final = ("PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING")
DROP_VERDICT: Final = -NF_DROP - 1
LEGACY: Final = (  # the file of tables, the family, the level, where a policy has its verdict
    ("ip", socket.AF_INET, socket.IPPROTO_IP, 112 + 32),
    ("ip6", socket.AF_INET6, socket.IPPROTO_IPV6, 168 + 32),
)


class Chain(NamedTuple):
    name: str  # with its family and table
    translates: bool


def attributes_of(message: bytes) -> dict[int, bytes]:
    return attributes(message[HEADER.size + NFGENMSG.size :])


def _text(content: bytes) -> str:
    return os.fsdecode(content.rstrip(b"\0"))


def _nftables(kernel: Netlink) -> Iterator[Chain]:
    dormant = {
        (message[HEADER.size], found[TABLE_NAME])
        for message in kernel.dump(GET_TABLE, NFGENMSG.pack(0))
        if int.from_bytes((found := attributes_of(message))[TABLE_FLAGS]) & DORMANT
    }
    for message in kernel.dump(GET_CHAIN, NFGENMSG.pack(0)):
        family, chain = message[HEADER.size], attributes_of(message)
        table, name = chain[CHAIN_TABLE], chain[CHAIN_NAME]
        if CHAIN_HOOK not in chain or family not in FAMILIES or (family, table) in dormant:
            continue
        if int.from_bytes(attributes(chain[CHAIN_HOOK])[HOOK_NUMBER]) == FORWARD:
            continue
        its_rules = attribute(RULE_TABLE, table) + attribute(RULE_CHAIN, name)
        drops = int.from_bytes(chain[CHAIN_POLICY]) == NF_DROP
        if drops or kernel.dump(GET_RULE, NFGENMSG.pack(family) + its_rules):
            title = f"{FAMILIES[family]} {_text(table)} {_text(name)}"
            yield Chain(title, _text(chain[CHAIN_TYPE]) == "nat")


def _ask(asker: socket.socket, level: int, option: int, request: bytes) -> bytes:
    """Python's own getsockopt passes nothing in."""
    answer, size = ctypes.create_string_buffer(request), ctypes.c_int(len(request))
    getsockopt = ctypes.CDLL(None, use_errno=True).getsockopt
    if getsockopt(asker.fileno(), level, option, answer, ctypes.byref(size)):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return answer.raw[: len(request)]


def _legacy_tables() -> Iterator[Chain]:
    """Only those that are listed, since asking for one creates it. Only root may read the list."""
    for prefix, family, level, verdict_at in LEGACY:
        tables: list[bytes] = []
        with suppress(PermissionError):
            tables = proc.lines(f"{prefix}_tables_names")
        for table in tables:
            with socket.socket(family, socket.SOCK_DGRAM) as asker:
                info = _ask(asker, level, SO_GET_INFO, table.ljust(TABLE_INFO.size, b"\0"))
                _, hooks, *offsets, _, size = TABLE_INFO.unpack(info)
                request = ENTRIES_HEAD.pack(table, size) + bytes(size)
                entries = _ask(asker, level, SO_GET_ENTRIES, request)[ENTRIES_HEAD.size :]
            for hook, (start, policy) in enumerate(zip(offsets[:5], offsets[5:], strict=True)):
                if hooks >> hook & 1 and hook != FORWARD:
                    (verdict,) = struct.unpack_from("=i", entries, policy + verdict_at)
                    if start != policy or verdict == DROP_VERDICT:
                        title = f"{prefix}tables-legacy {_text(table)} {CHAINS[hook]}"
                        yield Chain(title, table == b"nat")


class Firewall:
    def __init__(self) -> None:
        self._generation: bytes | None = None
        self._nftables: list[Chain] = []

    def chains(self) -> tuple[Chain, ...]:
        """Those with a rule, or that drop. Raises PermissionError."""
        try:
            with Netlink(NETLINK_NETFILTER) as kernel:
                (answer,) = kernel.request(GET_GENERATION, NFGENMSG.pack(0))
                if (generation := attributes_of(answer)[GENERATION_ID]) != self._generation:
                    self._nftables, self._generation = list(_nftables(kernel)), generation
        except OSError as error:  # a kernel without nftables; or a chain that has just gone
            if error.errno not in (errno.EPROTONOSUPPORT, errno.EINVAL, errno.ENOENT):
                raise
        return (*self._nftables, *_legacy_tables())
