"""`Importer` and `connect`: finding another host's segments."""

import weakref
from typing import Any, NamedTuple, Self

from tiled.errors import ConfigError, ProtocolError
from tiled.port import Channel, Place, deadline_after
from tiled.rdma.paths import path_to
from tiled.rpc.client import Client
from tiled.rpc.jobs import Calls
from tiled.segments import wire
from tiled.segments.errors import error_of
from tiled.segments.remote import RemoteSegment
from tiled.segments.rights import Descriptor, bits_of, checked_key, proof_for
from tiled.segments.segment import checked_id


class Listed(NamedTuple):
    id: int
    size: int
    rights: str
    needs_key: bool


class Importer:
    """A session with one exporter. `timeout` bounds each wait, and `options` are a `Client`'s."""

    def __init__(
        self,
        channel: Channel,
        address: Place,
        *,
        timeout: float | None = None,
        rdma: bool | str = False,
        **options: Any,
    ) -> None:
        deadline_after(timeout)
        self._remotes = weakref.WeakSet[RemoteSegment]()
        self._path = path_to(address[0], rdma) if rdma else None
        self.client, self._timeout = Client(channel, address, **options), timeout

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _ask(self, what: str, request_type: int, request: bytes) -> bytes:
        calls = Calls(self.client._endpoint, request_type, [request])
        self.client._run(calls, self._timeout)
        if error := error_of(self.client, f"{what} of {self.client._name}", calls):
            raise error
        answer: bytes = calls.results[0]
        return answer

    def segments(self) -> list[Listed]:
        """Those that are published to this address."""
        answer = self._ask("the segments", wire.LIST, wire.LIST_REQUEST.pack(wire.VERSION))
        if len(answer) % wire.LISTED.size:
            raise ProtocolError(f"the list of segments of {self.client._name} was not understood.")
        return [
            Listed(segment_id, size, wire.RIGHTS[rights & (wire.READ | wire.WRITE)], bool(keyed))
            for segment_id, rights, keyed, size in wire.LISTED.iter_unpack(answer)
        ]

    def _connect(self, segment_id: int, rights: int, proof: bytes) -> RemoteSegment:
        request = wire.CONNECT_REQUEST.pack(wire.VERSION, segment_id, rights, proof)
        answer = self._ask(f"segment {segment_id}", wire.CONNECT, request)
        remote = RemoteSegment(self.client, segment_id, answer, self._timeout, self._path)
        self._remotes.add(remote)
        return remote

    def connect(
        self, segment_id: int, key: bytes | None = None, *, rights: str = "rw"
    ) -> RemoteSegment:
        """With those of `rights` that the access list gives this address."""
        segment_id, bits = checked_id(segment_id), bits_of(rights)
        if not bits:
            raise ConfigError("a connection needs rights: 'r', 'w' or 'rw'.")
        proof = b"" if key is None else proof_for(checked_key(key), segment_id, bits)
        return self._connect(segment_id, bits, proof)

    def close(self) -> None:
        """End the session, and with it every connection."""
        self.client.close()
        for remote in list(self._remotes) if self._path else ():  # they have memory pinned
            remote.close()


def connect(channel: Channel, descriptor: str, **options: Any) -> RemoteSegment:
    """Connect with a `Segment.descriptor`, in a session of its own. `options` as `Importer`."""
    address, segment_id, rights, proof = Descriptor.parse(descriptor)
    importer = Importer(channel, address, **options)
    try:
        remote = importer._connect(segment_id, rights, proof)
    except BaseException:
        importer.close()
        raise
    remote._owns_client = True
    return remote
