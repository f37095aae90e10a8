"""`Exporter`: a host's segments, and the requests about them that are not for their bytes."""

import hmac
import operator
import secrets
import struct
from dataclasses import dataclass
from typing import Any, Final, Self

import numpy as np

from tiled import jit
from tiled.errors import ChannelClosed, TiledError
from tiled.jit.layout import address_of
from tiled.port import Address, Channel
from tiled.rdma.paths import check_usable, path_to
from tiled.rpc.endpoint import Memory, compiled
from tiled.rpc.errors import Refusal
from tiled.rpc.layout import Handler
from tiled.rpc.server import Server
from tiled.segments import memory as bound
from tiled.segments import wire
from tiled.segments.layout import MAX_CONNECTIONS, Exports, Grant, Traffic
from tiled.segments.rights import proof_for
from tiled.segments.segment import Segment

CONNECTIONS_PER_SESSION: Final = 4096


@dataclass(eq=False)
class PeerConnection:
    ticket: bytes
    session: int
    address: Address
    segment: Segment
    limit: int  # the rights of the proof that it showed
    grant: Grant
    last_signal: int = 0


class Exporter:
    """Serves segments: on a channel, in a thread of its own, or as part of a `Server` of yours."""

    def __init__(self, where: Channel | Server, /, *, rdma: bool | str = False) -> None:
        if rdma:
            check_usable(rdma)
        self._rdma = rdma
        library = jit.load("tiled.segments.native.access")
        self._owns_server = not isinstance(where, Server)
        self.server = server = where if isinstance(where, Server) else Server(where)
        self._lock = server._endpoint.event_lock  # which is held when a session ends
        self._is_closed = False
        self._segments: set[Segment] = set()
        self._published: dict[int, Segment] = {}
        self._by_session: dict[int, dict[bytes, PeerConnection]] = {}
        self._grants, self._free_numbers = Memory(MAX_CONNECTIONS * Grant.SIZE), list[int]()
        self._numbers_used = 0
        self._exports = Exports(self._grants.address)
        self._refused_connects = 0

        for request_type in range(wire.LIST, wire.PUT + 1):
            server._check_free(request_type)
        for request_type, name in (wire.GET, "get"), (wire.PUT, "put"), (wire.CHECK, "check"):
            handler = Handler(native=library.address(name), context=address_of(self._exports))
            server._install(request_type, handler, self)
        server.handler(wire.LIST)(self._list)
        server.handler(wire.CONNECT)(self._connect)
        server.handler(wire.DISCONNECT)(self._disconnect)
        server.handler(wire.LOCATE)(self._locate)
        server.handler(wire.SIGNAL)(self._signal)
        server._handshakes.on_end.append(self._end_session)
        if self._owns_server:
            server.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def create(self, size_or_memory: Any, /) -> Segment:
        """A segment of this many bytes with nothing bound, or one that is all this memory."""
        is_size = isinstance(size_or_memory, int | np.integer)
        binding = None if is_size else bound.binding_of(size_or_memory)
        size = len(binding.memory) if binding else operator.index(size_or_memory)
        with self._lock:
            if self._is_closed:
                raise ChannelClosed("the exporter is closed. Make a new one.")
            self._segments.add(segment := Segment(self, size))
            if binding:
                segment._bind(binding, 0, replace=False)
        return segment

    def segments(self) -> dict[int, Segment]:
        """Those that are published, by id."""
        return dict(self._published)

    def stats(self) -> dict[str, int]:
        """Its connections, and the requests that it refused before it knew their segment."""
        with self._lock:
            return {
                "segments": len(self._published),
                "connections": self._numbers_used - len(self._free_numbers),
                "refused_connects": self._refused_connects,
                "not_connected": self._exports.not_connected,
                "malformed": self._exports.malformed,
            }

    def close(self) -> None:
        """Destroy its segments, and close the server if it is its own."""
        with self._lock:
            self._is_closed = True
            for segment in list(self._segments):
                segment.destroy()
        if self._owns_server:
            self.server.close()

    def _recall_loans(self) -> None:
        compiled.recall_loans(self.server._endpoint.address)

    def _connections_of(self, segment: Segment) -> list[PeerConnection]:
        sessions = self._by_session.values()
        return [each for some in sessions for each in some.values() if each.segment is segment]

    def _drop(self, connection: PeerConnection) -> None:
        connection.grant.session = 0
        connection.segment._pins.release(connection.ticket)
        self._by_session[connection.session].pop(connection.ticket)
        self._free_numbers.append(wire.TICKET.unpack(connection.ticket)[0])

    def _disconnect_all(self, segment: Segment) -> None:
        for connection in self._connections_of(segment):
            self._drop(connection)

    def _end_session(self, session: int) -> None:
        with self._lock:
            for connection in list(self._by_session.get(session, {}).values()):
                self._drop(connection)
            self._by_session.pop(session, None)

    def _unpack(self, shape: struct.Struct, request: bytes, most_after: int = 0) -> tuple[Any, ...]:
        if not 0 <= len(request) - shape.size <= most_after:
            self._exports.malformed += 1
            raise Refusal(wire.MALFORMED)
        return shape.unpack_from(request)

    @staticmethod
    def _check_version(request: bytes) -> None:
        if len(request) >= 4 and int.from_bytes(request[:4], "little") != wire.VERSION:
            raise Refusal(wire.OTHER_VERSION)

    def _find(self, ticket: bytes) -> PeerConnection:
        session = self.server._endpoint.engine.invocation.session
        if connection := self._by_session.get(session, {}).get(ticket):
            return connection
        self._exports.not_connected += 1
        raise Refusal(wire.NOT_CONNECTED)

    @staticmethod
    def _refuse(connection: PeerConnection, status: int, text: str = "") -> Refusal:
        connection.grant.traffic.refused += 1
        connection.segment._record.traffic.refused += 1
        return Refusal(status, text)

    def _list(self, request: bytes) -> bytes:
        self._check_version(request)
        self._unpack(wire.LIST_REQUEST, request)
        caller = self.server.caller
        with self._lock:
            return b"".join(
                wire.LISTED.pack(segment_id, rights, segment.key is not None, segment.size)
                for segment_id, segment in sorted(self._published.items())
                if (rights := segment._rights_of(caller, wire.READ | wire.WRITE))
            )

    def _connect(self, request: bytes) -> bytes:
        self._check_version(request)
        _, segment_id, limit, proof = self._unpack(wire.CONNECT_REQUEST, request)
        limit &= wire.READ | wire.WRITE
        with self._lock:  # a session that ends from here on waits to drop this connection
            caller, session = self.server.caller, self.server._endpoint.engine.invocation.session
            segment, status = self._published.get(segment_id), 0
            if not segment or not segment._rights_of(caller, wire.READ | wire.WRITE):
                status = wire.NO_SEGMENT
            elif not segment._rights_of(caller, limit) or (
                segment.key
                and not hmac.compare_digest(proof, proof_for(segment.key, segment_id, limit))
            ):
                status = wire.DENIED
            elif len(self._by_session.get(session, ())) >= CONNECTIONS_PER_SESSION or (
                self._numbers_used == MAX_CONNECTIONS and not self._free_numbers
            ):
                status = wire.TOO_MANY
            if status or not segment:
                self._refused_connects += 1
                raise Refusal(status)
            connection = self._admit(session, caller, segment, limit)
            return wire.CONNECTED.pack(connection.ticket, connection.grant.rights, segment.size)

    def _admit(self, session: int, caller: Address, segment: Segment, limit: int) -> PeerConnection:
        number = self._free_numbers.pop() if self._free_numbers else self._numbers_used
        self._numbers_used = max(self._numbers_used, number + 1)
        ticket = number.to_bytes(4, "little") + secrets.token_bytes(wire.TICKET.size - 4)
        grant = Grant.at(self._grants.address, number)
        _, grant.secret_low, grant.secret_high = wire.TICKET.unpack(ticket)
        grant.rights, grant.record = segment._rights_of(caller, limit), address_of(segment._record)
        grant.traffic, grant.session = Traffic(), session
        connection = PeerConnection(ticket, session, caller, segment, limit, grant)
        self._by_session.setdefault(session, {})[ticket] = connection
        return connection

    def _disconnect(self, request: bytes) -> None:
        with self._lock:
            self._drop(self._find(request))

    def _pair(self, ticket: bytes, peer: bytes) -> bytes:
        with self._lock:
            connection = self._find(ticket)
            if not self._rdma:
                raise self._refuse(connection, wire.NO_RDMA)
            segment, host, rights = (
                connection.segment,
                connection.address[0],
                connection.grant.rights,
            )
            try:
                path = path_to(host, self._rdma)
                return segment._pins.pair(ticket, rights, segment._bindings, path, peer, host)
            except TiledError as error:
                raise self._refuse(connection, wire.RDMA_FAILED, str(error)) from None

    def _locate(self, request: bytes) -> bytes:
        if len(request) == wire.PAIR_REQUEST.size:
            return self._pair(*wire.PAIR_REQUEST.unpack(request))
        ticket, offset, length = self._unpack(wire.LOCATE_REQUEST, request)
        with self._lock:
            connection = self._find(ticket)
            if not (rights := connection.grant.rights) & wire.READ:
                raise self._refuse(connection, wire.DENIED)
            for each in connection.segment._bindings:
                if each.shared and each.start <= offset < offset + length <= each.end:
                    name, device, inode, start = each.shared
                    rights = rights if each.memory.flags.writeable else wire.READ
                    place = device, inode, start + offset - each.start
                    return wire.LOCATED.pack(bound.boot_id(), *place, rights) + name
            raise self._refuse(connection, wire.NOT_SHARED)

    def _signal(self, request: bytes) -> None:
        ticket, sequence = self._unpack(wire.SIGNAL_REQUEST, request, wire.MAX_SIGNAL)
        with self._lock:
            connection = self._find(ticket)
            signals = connection.segment._signals
            if not (connection.grant.rights and signals):
                raise self._refuse(connection, wire.NO_SIGNALS)
            if not signals[1].rights_of(connection.address[0]):
                raise self._refuse(connection, wire.NO_SIGNALS)
            if sequence <= connection.last_signal:  # its sender gave it up, and sent a later one
                raise self._refuse(connection, wire.MALFORMED)
            connection.last_signal = sequence
            connection.grant.traffic.signals += 1
            connection.segment._record.traffic.signals += 1
        signals[0](request[wire.SIGNAL_REQUEST.size :], connection.address)
