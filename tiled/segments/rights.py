"""Access lists, keys and descriptors."""

import hmac
import ipaddress
import re
from collections.abc import Iterable, Mapping
from typing import Final, NamedTuple

from tiled.errors import ConfigError
from tiled.segments import wire

_DESCRIPTOR: Final = re.compile(
    r"tiled-segment://(?:\[([^\]]+)\]|([^:/]+)):(\d{1,5})/(\d{1,10})/(r|w|rw)/([0-9a-f]{32})"
)


def bits_of(rights: str) -> int:
    if rights not in wire.RIGHTS:
        raise ConfigError(f"rights are 'r', 'w', 'rw' or '', not {rights!r:.40}.")
    return wire.RIGHTS.index(rights)


class AccessList:
    """The longest prefix that holds an address decides, and one that none holds has no rights."""

    def __init__(self, entries: Mapping[str, str]) -> None:
        if not isinstance(entries, Mapping):
            raise ConfigError("access maps addresses to rights, such as {'192.0.2.0/24': 'rw'}.")
        self._entries = []
        for where, rights in entries.items():
            try:
                network = ipaddress.ip_network(str(where))
            except ValueError as error:
                raise ConfigError(
                    f"{error}. Give an address or a network, such as '192.0.2.0/24'."
                ) from None
            self._entries.append((network, bits_of(rights)))
        self._entries.sort(key=lambda entry: -entry[0].prefixlen)

    @classmethod
    def of_hosts(cls, hosts: Iterable[str]) -> "AccessList":
        return cls(dict.fromkeys([hosts] if isinstance(hosts, str) else hosts, "rw"))

    def rights_of(self, host: str) -> int:
        address = ipaddress.ip_address(host.partition("%")[0])
        return next((rights for network, rights in self._entries if address in network), 0)


def checked_key(key: bytes) -> bytes:
    if not isinstance(key, bytes) or len(key) < wire.KEY_BYTES:
        raise ConfigError(
            f"a key is at least {wire.KEY_BYTES} random bytes, such as secrets.token_bytes(16)."
        )
    return key


def proof_for(key: bytes, segment_id: int, rights: int) -> bytes:
    """What a peer shows for these rights. It gives away neither `key` nor any other rights."""
    label = b"tiled.segments" + segment_id.to_bytes(4, "little") + bytes([rights])
    return hmac.digest(key, label, "sha256")[: wire.PROOF_BYTES]


class Descriptor(NamedTuple):
    address: tuple[str, int]
    segment_id: int
    rights: int
    proof: bytes

    def __str__(self) -> str:
        host, port = self.address
        place = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        rights = wire.RIGHTS[self.rights]
        return f"tiled-segment://{place}/{self.segment_id}/{rights}/{self.proof.hex()}"

    @classmethod
    def parse(cls, text: str) -> "Descriptor":
        found = _DESCRIPTOR.fullmatch(text.strip()) if isinstance(text, str) else None
        if not found or int(found[4]) > wire.MAX_ID:  # the message must not repeat a proof
            raise ConfigError("that is not a segment's descriptor. Segment.descriptor() makes one.")
        address = found[1] or found[2], int(found[3])
        return cls(address, int(found[4]), bits_of(found[5]), bytes.fromhex(found[6]))
