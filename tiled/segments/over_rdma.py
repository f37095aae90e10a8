"""Gets and puts as one-sided reads and writes, on a reliable connection.

Bytes pass through a pinned ring, so the user's memory is never pinned and an abandoned request
touches none of it. Any change at the exporter voids all keys. The first request with an old one
fails, and the card runs none behind it; they are then checked against new keys, and posted again.
"""

import threading
from collections import deque
from contextlib import ExitStack
from typing import Final, NamedTuple

import numpy as np

from tiled.errors import ProtocolError, ResourceError, TiledError
from tiled.port import deadline_after
from tiled.rdma import reliable, verbs
from tiled.rdma.paths import Path
from tiled.rpc.errors import PeerDead
from tiled.rpc.jobs import Calls
from tiled.segments import wire
from tiled.segments.errors import SegmentError, refusal
from tiled.segments.keys import Keys
from tiled.segments.memory import Bytes
from tiled.segments.ranges import Ranges
from tiled.segments.transport import Control

RING: Final = 2 << 20
PIECE: Final = 512 << 10  # one is copied while another travels
DEPTH: Final = 256
MOST_RENEWALS: Final = 64  # in a row, with no request done between them


class RdmaFlight:
    """Requests that fail together: those of a barrier, or of one get or put."""

    def __init__(self, transport: "RdmaTransport") -> None:
        self._transport = transport
        self.error: Exception | None = None
        self.is_abandoned = self.is_fenced = False

    @property
    def is_wanted(self) -> bool:
        return not (self.error or self.is_abandoned)

    def write(self, wanted: Ranges, data: Bytes) -> None:
        self._transport.start(Operation(self, reliable.WRITE, wire.WRITE, wanted), data)

    def signal(self, calls: Calls) -> None:
        """A completion says that its put has landed, so the handler will see them all."""
        self._transport.drain()
        try:
            if self.is_wanted:
                self._transport.control.run(calls)
        except TiledError as error:
            self.error = error

    def order(self) -> None:
        self.is_fenced = True

    def wait(self) -> None:
        self._transport.drain()
        if self.error:
            raise self.error

    def abandon(self) -> None:
        self.is_abandoned = True


class Operation(NamedTuple):
    flight: RdmaFlight
    opcode: int
    rights: int
    wanted: Ranges
    operands: tuple[int, ...] = ()


class Piece(NamedTuple):
    operation: Operation
    offset: int
    length: int
    position: int  # in the ring, counted without wrapping
    out: Bytes | None

    def split(self, length: int) -> "tuple[Piece, Piece]":
        operation, offset, whole, position, out = self
        first, rest = (None, None) if out is None else (out[:length], out[length:])
        return (
            Piece(operation, offset, length, position, first),
            Piece(operation, offset + length, whole - length, position + length, rest),
        )


class RdmaTransport:
    name = "rdma"

    def __init__(self, control: Control, path: Path) -> None:
        self.control, self._path, self._lock = control, path, threading.RLock()
        self._waiting, self._posted = deque[Piece](), deque[Piece]()
        self._ring, self._head, self._renewals = np.zeros(RING, np.uint8), 0, 0
        self._pair: reliable.QueuePair | None = None
        self._connected = ExitStack()  # so the ring is pinned only while there is a peer
        self._keys, self._start = Keys(0, b""), self._ring.ctypes.data
        with ExitStack() as stack:
            self._domain = reliable.Domain(path.device)
            stack.callback(self._domain.close)
            stack.callback(self._disconnect)
            try:
                self._renew()
            except ProtocolError:
                raise ResourceError(
                    f"{control.name}: its exporter has no RDMA. Give its Exporter rdma=True, or "
                    "leave rdma out here."
                ) from None
            self._release = stack.pop_all().close

    def _disconnect(self) -> None:
        self._pair = None
        self._connected.close()

    def _renew(self) -> None:
        """A new queue pair, and today's keys. Nothing may be posted."""
        self._disconnect()
        control = self.control
        with ExitStack() as stack:
            self._region = self._domain.register(self._start, RING, verbs.ACCESS_LOCAL_WRITE)
            stack.callback(self._region.close)
            pair = reliable.QueuePair(self._domain, self._path, DEPTH, 0)
            stack.callback(pair.close)
            (answer,) = control.run(control.calls(wire.LOCATE, [control.ticket + pair.address]))
            table = answer[wire.PAIRED.size :]
            if len(answer) < wire.PAIRED.size or len(table) % wire.KEYED.size:
                raise ProtocolError(f"{control.name}: its keys were not understood.")
            rights, peer = wire.PAIRED.unpack_from(answer)
            pair.connect(peer)
            self._connected = stack.pop_all()
        self._pair, self._keys = pair, Keys(rights, table)
        self._lacks_atomics = (pair.flags | pair.peer_flags) & reliable.LACKS_ATOMICS

    def _check(self, operation: Operation) -> None:
        if operation.flight.is_wanted and (
            status := self._keys.refusal(operation.wanted, operation.rights)
        ):
            operation.flight.error = refusal(self.control.name, status)

    def _recover(self, status: int) -> None:
        self._disconnect()
        self._waiting.extendleft(reversed(self._posted))
        self._posted.clear()
        operations = {id(piece.operation): piece.operation for piece in self._waiting}.values()
        try:
            self._renew()  # which raises if the exporter has gone, or has disconnected us
            self._renewals += 1
            if status == reliable.RETRIES_EXCEEDED:
                raise PeerDead(
                    f"{self.control.name} answers calls, but not over RDMA. Check that the path "
                    "passes RoCE (UDP port 4791). A pending put may have landed in part."
                )
            if status != reliable.REMOTE_ACCESS_ERROR or self._renewals > MOST_RENEWALS:
                raise SegmentError(
                    f"{self.control.name}: an RDMA request failed with status {status}. If the "
                    "exporter changes its bindings without pause, have it pause."
                )
        except BaseException as error:
            self._waiting.clear()
            self._renewals = 0
            for flight in (operation.flight for operation in operations):
                flight.error = flight.error or (
                    error if isinstance(error, TiledError) else SegmentError("it was interrupted.")
                )
            if not isinstance(error, TiledError):
                raise
        for operation in operations:
            self._check(operation)

    def _post(self) -> None:
        while self._waiting and len(self._posted) < DEPTH:
            piece = self._waiting.popleft()
            flight, opcode, _, _, operands = piece.operation
            if not flight.is_wanted:
                continue
            part = self._keys.part_at(piece.offset)
            if piece.offset + piece.length > part.end:
                piece, rest = piece.split(part.end - piece.offset)
                self._waiting.appendleft(rest)
            local = self._start + piece.position % RING, piece.length, self._region.lkey
            remote = part.key, part.address + piece.offset - part.start
            assert self._pair
            self._pair.post(opcode, local, *remote, operands, flight.is_fenced)
            flight.is_fenced = False
            self._posted.append(piece)

    def _complete_some(self) -> None:
        self._post()
        if not (self._pair and self._posted):
            return
        control = self.control
        found = self._pair.completions(control.client._spin / 1e9, deadline_after(control.timeout))
        if not found:
            raise control.client._late(control.timeout)
        for status in found:
            if status != reliable.SUCCESS:
                self._recover(status)
                return
            piece, self._renewals = self._posted.popleft(), 0
            if piece.out is not None and piece.operation.flight.is_wanted:
                start = piece.position % RING
                piece.out[:] = self._ring[start : start + piece.length]

    def _take_room(self, length: int) -> int:
        position = self._head + -self._head % 8
        if position % RING + length > RING:
            position += -position % RING
        while (oldest := self._posted or self._waiting) and (
            position + length - oldest[0].position > RING or len(self._waiting) > DEPTH
        ):
            self._complete_some()
        self._head = position + length
        return position

    def drain(self) -> None:
        with self._lock:
            while self._posted or self._waiting:
                self._complete_some()

    def start(self, operation: Operation, data: Bytes) -> None:
        """`data` is copied at once for a write. For the others it is filled by `drain`."""
        flight, is_write = operation.flight, operation.opcode == reliable.WRITE
        with self._lock:
            self.control.check_open()
            try:
                if not len(data):  # a card checks no key for that
                    self.control.check([operation.wanted[:0]], operation.rights)
                elif not self._pair or self._keys.refusal(operation.wanted, operation.rights):
                    self.drain()  # our keys may be out of date
                    self._renew()
                    self._check(operation)
            except TiledError as error:
                flight.error = flight.error or error
            done = 0
            for start, whole in operation.wanted.tolist():
                for offset in range(start, start + whole, PIECE):
                    length = min(PIECE, start + whole - offset)
                    position, part = self._take_room(length), data[done : done + length]
                    if not flight.is_wanted:
                        return
                    if is_write:
                        self._ring[position % RING : position % RING + length] = part
                    out = None if is_write else part
                    self._waiting.append(Piece(operation, offset, length, position, out))
                    self._post()
                    done += length

    def _run(self, opcode: int, rights: int, wanted: Ranges, data: Bytes, *operands: int) -> None:
        flight = RdmaFlight(self)
        try:
            self.start(Operation(flight, opcode, rights, wanted, operands), data)
            flight.wait()
        finally:
            flight.abandon()

    def read(self, wanted: Ranges, out: Bytes | None) -> bytes:
        target = np.empty(wanted[:, 1].sum(), np.uint8) if out is None else out
        self._run(reliable.READ, wire.READ, wanted, target)
        return target.tobytes() if out is None else b""

    def write(self, wanted: Ranges, data: Bytes) -> None:
        self._run(reliable.WRITE, wire.WRITE, wanted, data)

    def atomic(self, word: Ranges, kind: int, operand: int, expected: int) -> int:
        if self._lacks_atomics:
            raise ResourceError(
                f"{self.control.name}: the RDMA device at one end has no atomics (`ibv_devinfo -v` "
                "says ATOMIC_NONE). Connect without rdma for them."
            )
        before, rights = np.zeros(8, np.uint8), wire.READ | wire.WRITE
        if kind == wire.FETCH_ADD:
            self._run(reliable.FETCH_AND_ADD, rights, word, before, operand)
        else:
            self._run(reliable.COMPARE_AND_SWAP, rights, word, before, expected, operand)
        return int(before.view(np.uint64)[0])

    def flight(self) -> RdmaFlight:
        return RdmaFlight(self)

    def close(self) -> None:
        with self._lock:
            self._release()
            for piece in *self._posted, *self._waiting:
                piece.operation.flight.error = refusal(self.control.name, wire.NOT_CONNECTED)
            self._posted.clear()
            self._waiting.clear()
