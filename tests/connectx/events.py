"""Event queues."""

import ctypes
import struct

from tests.connectx.objects import Thing

COMPLETION, QUEUE_ERROR, PORT_CHANGE, COMMAND = 0x00, 0x04, 0x09, 0x0A
ENTRY, INDEX_MASK = 64, 0xFFFFFF


class EventQueue(Thing):
    def __init__(self, device, request):
        context = request.eq_context_entry
        super().__init__(device.objects.find("uar", context.uar_page))
        self._count = 1 << context.log_eq_size
        shape = context.log_page_size, context.page_offset, ENTRY * self._count
        self._ring = device.memory.in_a_row(list(request.pas), *shape)
        self._interrupts, self._vector = device.interrupts, context.intr
        self.mask, self.page = request.event_bitmask[0], context.uar_page
        self._produced, self._is_armed = 0, False

    def post(self, kind, data, subtype=0):
        """The last byte holds the owner bit, and so goes last."""
        lap, slot = divmod(self._produced, self._count)
        entry = self._ring.start + ENTRY * slot
        ctypes.memmove(entry, struct.pack(">xBxB28x28s3x", kind, subtype, data), ENTRY - 1)
        ctypes.c_uint8.from_address(entry + ENTRY - 1).value = lap & 1
        self._produced += 1
        self._interrupt()

    def arm(self, consumed):
        self._is_armed = True
        if consumed != self._produced & INDEX_MASK:
            self._interrupt()

    def _interrupt(self):
        if self._is_armed:
            self._is_armed = False
            self._interrupts.fire(self._vector)
