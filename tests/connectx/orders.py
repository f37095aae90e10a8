"""What a test can ask of the card, or do to it."""

import math

from tests.card.layout import PHYSICAL, Counters

QUEUES = {"sends": "sq", "receives": "rq"}


class Orders:
    def __init__(self, device):
        self._device, self._card = device, device.card

    def counters(self):
        return {name: getattr(self._card.counters, name) for name in Counters.FIELDS}

    def objects(self):
        return self._device.objects.census()

    def objections(self):
        """All that the card has found wrong since it was last asked."""
        found, self._device.objections = self._device.objections, []
        return found

    def behave(self, patience_ms=0):
        """How long the wire pauses for a receive queue that is empty."""
        self._card.patience_ns = 1_000_000 * patience_ms

    def break_promises(self, broken=True):
        """Stop hashing and handling checksums, and go on claiming to."""
        self._card.ignores_hash, self._card.checksums = broken, not broken

    def cable(self, plugged):
        self._card.unplugged = not plugged
        self._device.firmware.port.report_link()

    def reset_firmware(self):
        """The driver learns of it at its next look at the card's health."""
        self._device.reset()

    def fail_request(self, direction, syndrome):
        """The next request fails, in each of a program's queues that "sends" or "receives"."""
        keys = [each.region for each in self._device.objects.all("mkey")]
        kernels = {0, *(key.domain for key in keys if key.mode == PHYSICAL)}
        for queue in self._device.records(QUEUES[direction]):
            if queue.domain not in kernels:
                queue.inject, queue.inject_after = syndrome, 0

    def refuse(self, command, status):
        """Fail each such command with this status from now on; 0 ends it."""
        self._device.refusals[command] = status
        if not status:
            del self._device.refusals[command]

    def limit_flow_entries(self, more=None):
        """The flow tables are full after so many more entries. None gives them room again."""
        now = len(self._device.objects.all("flow_entry"))
        self._device.flow_room = math.inf if more is None else now + more

    def change_capabilities(self, **changes):
        """From the driver's next start on."""
        self._device.changed_capabilities = changes
