"""The card's state, and its BAR: the initialization segment, then UAR pages with doorbells."""

import ctypes
import math
import os
import struct
import time

from tests.card.layout import Card, Counters
from tests.card.tables import addresses
from tests.connectx import command_queue, events, pci
from tests.connectx.firmware import Firmware
from tests.connectx.memory import GuestMemory
from tests.connectx.objects import INTERNAL_ERROR, Objects, Refused
from tests.connectx.vfio_user import Interrupts
from tiled import jit
from tiled.jit.layout import address_of

COMMAND_REVISION = 5
QUEUE_HIGH, QUEUE_LOW, COMMAND_DOORBELL, TIMER, HEALTH_COUNTER = 0x10, 0x14, 0x18, 0x1000, 0x1010
INTERFACE_STATE, DISABLED = QUEUE_LOW + 2, 1  # the low three bits of that byte
PAGE, FIRST_UAR = 4096, 16
CQ_ARM, EQ_ARM, SEND_REGISTERS, REGISTER_HALF = 0x20, 0x40, 0x800, 0x100
BLOCK, SEGMENT = 64, 16
FLAGS, WANTS_COMPLETION = 11, 0x08  # a byte of a request, and a bit in it


class Device:
    size = pci.BAR_SIZE

    def __init__(self, headers, profile, mac, wire):
        self.headers, self.profile, self.mac = headers, profile, mac
        self.engine, self._clock = jit.load("tests.connectx.engine"), ctypes.c_int64()
        self.card = Card(
            wire=wire,
            host=-1,
            inline_header=profile.inline_header,
            catches_first_fragment=profile.catches_first_fragment,
            checksums=profile.checksums,
            multi_packet=profile.multi_packet,
            reports_sums=True,
            clock_khz=profile.clock_khz,
            clock_page=address_of(self._clock),
        )
        self.card.mac[:6] = mac
        self.memory, self.interrupts = GuestMemory(self.card), Interrupts(pci.VECTORS)
        self._woken, self.completion_channel = os.pipe2(os.O_NONBLOCK)
        self.objections = []
        # What tests have ordered. It outlives a reset.
        self.refusals, self.changed_capabilities, self.flow_room = {}, {}, math.inf
        self.objects = Objects()
        self.reset()

    def reset(self):
        """Everything that the driver made is gone, and so are the counters."""
        for key in self.objects.all("mkey"):
            key.region.key = 0
        self.objects, self._copies = Objects(), {}
        self.card.root, self.card.counters = 0, Counters()
        self.card.clock_origin = time.monotonic_ns()
        self.firmware, self._has_changed = Firmware(self), True
        self._segment = bytearray(FIRST_UAR * PAGE)
        major, minor, patch = self.profile.firmware
        struct.pack_into(">HHHH", self._segment, 0, minor, major, COMMAND_REVISION, patch)
        self._segment[QUEUE_LOW + 3] = command_queue.LOG_ENTRIES << 4 | command_queue.LOG_STRIDE
        self._segment[INTERFACE_STATE] = DISABLED  # until a driver says where its commands are

    def object_to(self, text):
        self.objections.append(text)

    def maybe_refuse(self, command):
        if command in self.refusals:
            raise Refused(self.refusals[command] or INTERNAL_ERROR, None)

    def listeners(self, event):
        return [queue for queue in self.objects.all("eq") if queue.mask >> event & 1]

    def raise_event(self, kind, data, subtype=0):
        for queue in self.listeners(kind):
            queue.post(kind, data, subtype)

    def records(self, *kinds):
        return [thing.queue for thing in self.objects.all(*kinds)]

    def serve(self):
        """Give the queues a turn. Return whether anything moved."""
        card = self.card
        if self._has_changed:
            self._has_changed = False
            self.firmware.steering.tell_engine()
            self._lists = [
                addresses(self.records(*each)) for each in (["sq", "qp"], ["rq"], ["cq"])
            ]
            card.send_queues, card.receive_queues, card.completion_queues = map(
                address_of, self._lists
            )
        wake_ups, moved = card.counters.wake_ups, self.engine.serve(address_of(card))
        if card.counters.wake_ups != wake_ups:
            for (number,) in struct.iter_unpack("=Q", os.read(self._woken, 1 << 16)):
                queue = self.objects.find("cq", number).events
                queue.post(events.COMPLETION, struct.pack(">24xI", number))
        if card.counters.bad_requests:
            count, card.counters.bad_requests = card.counters.bad_requests, 0
            self.object_to(f"{count} requests failed, with syndrome {card.counters.last_syndrome}")
        if card.alarm:
            card.alarm = 0
            self._report_overruns()
        return moved

    def _report_overruns(self):
        for thing in self.objects.all("cq"):
            if thing.queue.overrun and not hasattr(thing, "is_reported"):
                thing.is_reported = True
                self.object_to(f"completion queue {thing.number} overran")
                self.raise_event(events.QUEUE_ERROR, struct.pack(">I7xB", thing.number, 1))

    def read(self, offset, count):
        if offset == TIMER or offset == TIMER + 4:
            self.engine.tick(address_of(self.card))
            struct.pack_into(">Q", self._segment, TIMER, self.card.cycles)
        struct.pack_into(">I", self._segment, HEALTH_COUNTER, int(time.monotonic() * 10) & 0xFFFFFF)
        return bytes(self._segment[offset : offset + count]).ljust(count, b"\0")

    def write(self, offset, data):
        page, register = divmod(offset, PAGE)
        if offset == QUEUE_HIGH:
            self._segment[offset : offset + 4] = data
        elif offset == QUEUE_LOW:
            self._segment[offset : offset + 3] = data[:3]  # the last byte is the card's own
        elif self._segment[INTERFACE_STATE] & 7:
            pass  # the driver has not yet noticed the reset
        elif offset == COMMAND_DOORBELL:
            (queue,) = struct.unpack_from(">Q", self._segment, QUEUE_HIGH)
            self.serve()  # what was rung before a queue is destroyed still goes
            command_queue.run(self, queue & -PAGE, int.from_bytes(data))
            self._has_changed = True
        elif page < FIRST_UAR:
            pass
        elif register == CQ_ARM:
            if queue := self._owned("cq", int.from_bytes(data[5:]), page):
                queue.doorbell.raw = data
        elif register == EQ_ARM:
            if queue := self._owned("eq", data[0], page):
                queue.arm(int.from_bytes(data[1:]))
        elif register >= SEND_REGISTERS:
            self._write_to_send(page, offset, data)

    def _owned(self, kind, number, page):
        """A doorbell counts only on its queue's own page."""
        if (thing := self.objects.get(kind, number)) and thing.page != page:
            return self.object_to(f"the doorbell of {kind} {number} was rung on another's page")
        return thing

    def _write_to_send(self, page, offset, data):
        """The first 8 bytes are the doorbell. BlueFlame goes on with the rest of the request."""
        half, at = divmod(offset, REGISTER_HALF)
        if at == 0:
            self._copies[half] = bytearray()
        if (copy := self._copies.get(half)) is None or at != len(copy):
            self._copies.pop(half, None)
            if (text := "BlueFlame was not written in rising order") not in self.objections:
                self.object_to(text)
            return
        copy += data
        number = int.from_bytes(copy[4:7])
        if not (
            thing := self._owned("sq" if self.objects.get("sq", number) else "qp", number, page)
        ):
            return
        if at == 0:
            thing.doorbell[:8] = data
        elif len(copy) == -(-SEGMENT * (copy[7] & 0x3F) // BLOCK) * BLOCK:
            self._compare_with_ring(thing.queue, self._copies.pop(half))

    def _compare_with_ring(self, queue, copy):
        """The kernel's test of write combining asks for a completion in the copy alone."""
        index, size = int.from_bytes(copy[1:3]), SEGMENT * (copy[7] & 0x3F)
        slots = ((index + block) % queue.count for block in range(len(copy) // BLOCK))
        request = b"".join(ctypes.string_at(queue.ring + BLOCK * slot, BLOCK) for slot in slots)
        self.card.counters.blueflame += 1
        if copy[FLAGS] & ~request[FLAGS] & WANTS_COMPLETION:
            copy[FLAGS] ^= WANTS_COMPLETION
            self.serve()
            self.engine.complete_late(address_of(self.card), address_of(queue), index)
        if copy[:size] != request[:size]:
            self.object_to(f"BlueFlame wrote {copy.hex()}, but the ring has {request.hex()}")
