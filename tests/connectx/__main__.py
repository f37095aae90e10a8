"""The model's process: `python -m tests.connectx PROFILE MAC HEADERS BUS WIRE ORDERS`.

HEADERS is a kernel's include/linux/mlx5. The rest are descriptors of sockets that lead to
QEMU. An order is a JSON list on a line of its own, and names a method of `Orders`. The process ends
when QEMU does.
"""

import json
import select
import socket
import sys
from contextlib import suppress

from tests.card.profiles import LAB_PROFILES
from tests.connectx import pci, vfio_user
from tests.connectx.device import Device
from tests.connectx.ifc import Headers
from tests.connectx.orders import Orders

MESSAGES_IN_A_TURN = 64
HELD_FRAME_MS = 1


def serve(device, bus, orders):
    regions = {vfio_user.CONFIG: pci.ConfigSpace(device.profile.part), vfio_user.BAR0: device}
    server = vfio_user.Server(bus, regions, device.memory, device.interrupts, device.reset)
    waiter, only_bus, unread, is_busy = select.poll(), select.poll(), b"", False
    only_bus.register(bus, select.POLLIN)
    waiter.register(bus, select.POLLIN)
    waiter.register(orders, select.POLLIN)
    while True:
        waiter.register(device.card.wire, 0 if device.card.held else select.POLLIN)
        ready = dict(waiter.poll(0 if is_busy else HELD_FRAME_MS if device.card.held else None))
        for _ in range(MESSAGES_IN_A_TURN):
            if not only_bus.poll(0):
                break
            server.serve_one()
        is_busy = device.serve()
        if orders.fileno() in ready:
            *lines, unread = (unread + vfio_user.receive_some(orders)).split(b"\n")
            for name, arguments in map(json.loads, lines):
                answer = getattr(Orders(device), name)(**arguments)
                orders.sendall(json.dumps(answer).encode() + b"\n")


def main():
    profile, mac, headers, bus, wire, orders = sys.argv[1:]
    mac = bytes.fromhex(mac.replace(":", ""))
    device = Device(Headers(headers), LAB_PROFILES[profile], mac, int(wire))
    with suppress(ConnectionError):
        serve(device, socket.socket(fileno=int(bus)).accept()[0], socket.socket(fileno=int(orders)))
    for objection in device.objections:
        print(f"test-vm: the {profile} objects: {objection}", file=sys.stderr)
    sys.exit(bool(device.objections))


main()
