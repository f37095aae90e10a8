"""`Segment`: the exporter's side of one."""

import operator
import secrets
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from tiled.errors import ConfigError, InUse
from tiled.port import Address, port_of
from tiled.segments import ranges, wire
from tiled.segments.errors import SegmentError
from tiled.segments.layout import Record, Traffic
from tiled.segments.memory import Binding, binding_of, table_of, without
from tiled.segments.pinning import Pins
from tiled.segments.rights import AccessList, Descriptor, bits_of, checked_key, proof_for

if TYPE_CHECKING:
    from tiled.segments.exporter import Exporter

SignalHandler = Callable[[bytes, Address], object]


class PeerInfo(NamedTuple):
    address: tuple[str, int]
    rights: str
    stats: dict[str, int]


def counts_of(traffic: Traffic) -> dict[str, int]:
    return {name: getattr(traffic, name) for name in Traffic.FIELDS}


def checked_id(segment_id: int) -> int:
    if not 0 <= operator.index(segment_id) <= wire.MAX_ID:
        raise ConfigError(f"a segment's id is from 0 to {wire.MAX_ID}, not {segment_id}.")
    return operator.index(segment_id)


class Segment:
    """A range of offsets that peers can reach, with memory behind any parts of it."""

    def __init__(self, exporter: "Exporter", size: int) -> None:
        if not 0 < operator.index(size) <= wire.MAX_SIZE:
            raise ConfigError(f"a segment has from 1 to 2**62 bytes, not {size}.")
        self._exporter, self._lock = exporter, exporter._lock
        self._bindings: list[Binding] = []
        self._table = table_of([])
        self._record = Record(size, self._table.ctypes.data)
        self._pins = Pins()
        self._id: int | None = None
        self._key: bytes | None = None
        self._access = AccessList({})
        self._signals: tuple[SignalHandler, AccessList] | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.destroy()

    def __repr__(self) -> str:
        return f"<tiled.segments.Segment of {self.size} bytes, id {self._id}>"

    @property
    def size(self) -> int:
        return self._record.size

    @property
    def id(self) -> int | None:
        """None while it is not published."""
        return self._id

    @property
    def key(self) -> bytes | None:
        """What a peer needs to connect by id. None if it is not published, or is keyless."""
        return self._key

    @property
    def bound(self) -> list[tuple[int, int]]:
        """The offset and length of each part that has memory."""
        return [(each.start, len(each.memory)) for each in self._bindings]

    def _check_alive(self) -> None:
        if self not in self._exporter._segments:
            raise SegmentError("the segment was destroyed. Create a new one.")

    def _check_published(self) -> int:
        self._check_alive()
        if self._id is None:
            raise SegmentError("the segment is not published. Call publish first.")
        return self._id

    def _check_range(self, offset: int, length: int) -> tuple[int, int]:
        self._check_alive()
        ((offset, length),) = ranges.one(offset, length, self.size).tolist()
        return offset, offset + length

    def _set_bindings(self, bindings: list[Binding]) -> None:
        bindings = sorted((each for each in bindings if len(each.memory)), key=lambda b: b.start)
        table = table_of(bindings)
        self._record.table = table.ctypes.data  # one store, so a handler sees the old or the new
        self._pins.revoke()
        self._exporter._recall_loans()  # only then may the old memory go
        self._table, self._bindings = table, bindings

    def _bind(self, binding: Binding, offset: int, *, replace: bool) -> None:
        with self._lock:
            start, end = self._check_range(offset, len(binding.memory))
            if start == end:
                raise ConfigError("the memory is empty. Bind at least one byte.")
            if not replace and any(b.start < end and start < b.end for b in self._bindings):
                raise InUse(f"some of {start} to {end} has memory. Unbind that first, or rebind.")
            others = without(self._bindings, start, end)
            self._set_bindings([*others, binding._replace(start=start)])

    def bind(self, memory: Any, offset: int = 0) -> None:
        """Put a buffer, an array or POSIX shared memory behind a part that has none."""
        self._bind(binding_of(memory), offset, replace=False)

    def rebind(self, memory: Any, offset: int = 0) -> None:
        """As `bind`, in place of whatever is there. No request finds a gap."""
        self._bind(binding_of(memory), offset, replace=True)

    def unbind(self, offset: int = 0, length: int | None = None) -> None:
        """Take the memory from a part, by default up to the end. No request touches it again."""
        with self._lock:
            rest = max(0, self.size - offset)
            start, end = self._check_range(offset, rest if length is None else length)
            if start < end:
                self._set_bindings(without(self._bindings, start, end))

    def publish(
        self,
        segment_id: int,
        access: Mapping[str, str],
        *,
        key: bytes | None = None,
        keyless: bool = False,
    ) -> Self:
        """Let peers connect. `access` maps addresses and networks to "r", "w", "rw" or "".

        A peer also needs the key, which is random unless given, or a descriptor.
        """
        segment_id, access_list = checked_id(segment_id), AccessList(access)
        if keyless and key is not None:
            raise ConfigError("give key or keyless, not both.")
        key = secrets.token_bytes(wire.KEY_BYTES) if key is None else checked_key(key)
        with self._lock:
            self._check_alive()
            if self._id is not None:
                raise InUse(f"the segment is published as {self._id}. Use republish.")
            if segment_id in self._exporter._published:
                raise InUse(f"another segment has the id {segment_id}. Use another id.")
            self._id, self._access, self._key = segment_id, access_list, None if keyless else key
            self._exporter._published[segment_id] = self
        return self

    def republish(self, access: Mapping[str, str], *, key: bytes | None = None) -> None:
        """Change the rights, of connected peers too. A new key disconnects them all."""
        access_list = AccessList(access)
        with self._lock:
            self._check_published()
            if key is not None and checked_key(key) != self._key:
                self._key = key
                self._exporter._disconnect_all(self)
            self._access = access_list
            for connection in self._exporter._connections_of(self):
                rights = self._rights_of(connection.address, connection.limit)
                if rights != connection.grant.rights:
                    connection.grant.rights = rights
                    self._pins.revoke()

    def unpublish(self) -> None:
        """Disconnect every peer, and free the id. The memory stays bound."""
        with self._lock:
            if self._id is not None:
                del self._exporter._published[self._id]
                self._id = self._key = None
                self._exporter._disconnect_all(self)

    def destroy(self) -> None:
        """Unpublish it, and let go of its memory."""
        with self._lock:
            self.unpublish()
            self._set_bindings([])
            self._exporter._segments.discard(self)

    def descriptor(self, host: str, rights: str = "rw") -> str:
        """A secret text to connect with, for at most these rights. Peers reach us at `host`."""
        with self._lock:
            segment_id, bits = self._check_published(), bits_of(rights)
            channel = self._exporter.server._endpoint.channel
            port_of(channel).current_headers().get(address := (host, channel.ports[0]))
            if not bits:
                raise ConfigError("a descriptor needs rights: 'r', 'w' or 'rw'.")
            proof = proof_for(self._key, segment_id, bits) if self._key else bytes(wire.PROOF_BYTES)
            return str(Descriptor(address, segment_id, bits, proof))

    def on_signal(self, handler: SignalHandler | None, senders: Iterable[str] = ()) -> None:
        """Have `handler(payload, sender)` called for signals from these addresses and networks."""
        if handler is not None and not (callable(handler) and senders):
            raise ConfigError("on_signal takes a function and its senders, or None to stop.")
        self._signals = None if handler is None else (handler, AccessList.of_hosts(senders))

    def _rights_of(self, address: Address, limit: int) -> int:
        return self._access.rights_of(address[0]) & limit

    def peers(self) -> list[PeerInfo]:
        """Those that are connected."""
        with self._lock:
            return [
                PeerInfo(
                    each.address, wire.RIGHTS[each.grant.rights], counts_of(each.grant.traffic)
                )
                for each in self._exporter._connections_of(self)
            ]

    def stats(self) -> dict[str, int]:
        """Of all peers, past and present."""
        return counts_of(self._record.traffic)
