"""Runs a handler on a capture's packets, with the very code that a tile would run."""

import ctypes
import time
from typing import Final, cast

from tiled import jit
from tiled.abi import handlers as h
from tiled.abi.frames import Frame
from tiled.abi.handlers import HandlerTile, Hook
from tiled.abi.layout import AFTER_LOSS, CHUNK_SHIFT, PAGE, Ring, Send, Slot
from tiled.abi.session import HEADER_BYTES, Packet
from tiled.config.schema import MAX_DATAGRAM, MAX_SHARDS
from tiled.handlers.compiling import EXPORT, CompiledHandler
from tiled.jit.layout import address_of, round_up
from tiled.port import Channel, HandlerMemory, OfflinePort, Sent, port_of, received_address
from tiled.port.inputs import packets_at
from tiled.shm.mapping import Mapping

SLOTS: Final = 64  # the handler sees as many packets at once as in a tile
_CHUNK: Final = 2 * PAGE + (1 << 16)  # a capture's headers take at most a page
_CHUNKS_AT: Final = round_up(Ring.SIZE + SLOTS * Slot.SIZE, PAGE)
RING_SIZE: Final = _CHUNKS_AT + SLOTS * _CHUNK

Verdicts = list[tuple[str, int | None]]


class HandledReader:
    """Fills a ring with what the handler passes of another channel's packets."""

    def __init__(
        self,
        source: Channel,
        compiled: CompiledHandler,
        sent: Sent | None,
        verdicts: Verdicts | None,
        ring: Mapping,
    ) -> None:
        self.source, self._ring, self._sent, self._verdicts = source, ring, sent, verdicts
        shape, self._port = compiled.shape, cast(OfflinePort, port_of(source))
        self.memory = HandlerMemory(shape, Mapping(shape.size), Mapping(shape.table_bytes or 1))
        self._shared = HandlerTile.at(self.memory.segment.address + shape.tile_at(0))
        self._hook = hook = Hook(shared=address_of(self._shared))
        hook.state = self.memory.segment.address + shape.state_at(0)
        hook.table = self.memory.table_memory.address
        hook.max_datagram, hook.shards = MAX_DATAGRAM, MAX_SHARDS
        self._handle = getattr(jit.Library(compiled.code, {EXPORT: 6}), EXPORT)
        self._after_loss = 0

    def counts(self) -> dict[str, int]:
        return dict(zip(h.OUTCOMES[: h.NO_ROOM], self._shared.counts, strict=False))

    def _take_answer(self) -> None:
        if self._shared.send_head.load() and self._sent is not None:
            record = address_of(self._shared.ring)
            payload = ctypes.string_at(record + Send.SIZE, Send.at(record).length)
            self._sent.append((payload, received_address(ctypes.string_at(record, HEADER_BYTES))))
        self._shared.send_head.store(0)

    def _offer(self, packet: Packet, payload: int) -> None:
        ring, hook, headers = Ring.at(self._ring.address), self._hook, packet.frame_back
        number = ring.head.load() % SLOTS
        chunk = self._ring.address + _CHUNKS_AT + number * _CHUNK
        ctypes.memmove(chunk, payload - headers, headers + packet.length)
        frame, before = Frame(start=chunk, length=packet.length), list(self._shared.counts)
        shape = headers << 32 | packet.ip_back << 48 | packet.flags << 56
        self._handle(
            address_of(hook), address_of(frame), 1, shape, packet.interface, packet.timestamp
        )
        self._take_answer()
        self._after_loss |= packet.flags & AFTER_LOSS
        if self._verdicts is not None:
            counts = zip(h.OUTCOMES, before, self._shared.counts, strict=True)
            shard = hook.routes[0] - h.FIRST_SHARD
            outcome = next(name for name, was, now in counts if was != now)
            self._verdicts.append((outcome, shard if shard >= 0 else None))
        if hook.taken:
            return
        slot = Slot.at(self._ring.address + Ring.SIZE, number)
        slot.timestamp, slot.interface, slot.length = (
            packet.timestamp,
            packet.interface,
            packet.length,
        )
        slot.chunk, slot.payload = (chunk - self._ring.address) >> CHUNK_SHIFT, headers
        slot.frame_back, slot.ip_back = headers, packet.ip_back
        slot.flags, self._after_loss = packet.flags | self._after_loss, 0
        if hook.resized >= 0:
            slot.length = hook.resized
            ctypes.memmove(chunk + headers, address_of(hook.scratch) + h.RESIZED, hook.resized)
        ring.head.release(ring.head.load() + 1)

    @property
    def awaited(self) -> int | None:
        return None if self._port.unread() else self._port.reader.awaited

    def wait(self, seconds: float | None) -> bool:
        return bool(self._port.unread()) or self._port.reader.wait(seconds)

    def refill(self, deadline: float) -> bool:
        head = Ring.at(self._ring.address).head
        before = head.load()
        while head.load() == before and (batch := self.source.recv_batch(SLOTS, timeout=0)):
            packets, origin = packets_at(batch)
            for packet in (Packet.at(packets, index) for index in range(len(batch))):
                self._offer(packet, origin + packet.offset)
            if self.awaited is not None and time.monotonic() >= deadline:
                break  # what the handler drops may never stop coming
        return head.load() != before

    def close(self) -> None:
        self.source.close()
