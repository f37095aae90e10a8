"""Starts the model for one of the lab's cards, and tells QEMU how to reach it."""

import json
import socket
import subprocess
import sys
from pathlib import Path

SO_SNDBUFFORCE = 32
PATIENCE_MS = 300_000  # QEMU's, for an answer: the model may have to compile, on a busy machine
CABLE_BYTES = 64 << 20  # it holds what the far end is too slow to take


class Model:
    """QEMU must inherit `fds`. `arguments` leave a cable, `NAME_peer_cable`, for the far card."""

    def __init__(self, stack, folder, name, mac, headers, number):
        path = str(folder / name)
        cable, orders = socket.socketpair(type=socket.SOCK_DGRAM), socket.socketpair()
        for end in cable:
            end.setsockopt(socket.SOL_SOCKET, SO_SNDBUFFORCE, CABLE_BYTES)
            end.setblocking(False)
        with socket.create_server(path, family=socket.AF_UNIX) as bus, cable[0], orders[0]:
            own = [each.fileno() for each in (bus, cable[0], orders[0])]
            command = sys.executable, "-m", "tests.connectx", name, mac, headers, *map(str, own)
            self._process = subprocess.Popen(command, cwd=Path(__file__).parents[2], pass_fds=own)
        stack.callback(self._process.wait)
        stack.callback(self._process.kill)
        self.fds = [stack.enter_context(pair[1]).fileno() for pair in (cable, orders)]
        card = {"driver": "vfio-user-pci", "bus": f"{name}_port", "x-msg-timeout": PATIENCE_MS}
        self.arguments = [
            *("-device", f"pcie-root-port,id={name}_port,chassis={number}"),
            *("-device", json.dumps(card | {"socket": {"type": "unix", "path": path}})),
            *("-netdev", f"dgram,id={name}_peer_cable,local.type=fd,local.str={self.fds[0]}"),
            *("-chardev", f"socket,id={name}_orders,fd={self.fds[1]}"),
            *("-device", f"virtserialport,chardev={name}_orders,name={name}"),
        ]

    def finish(self):
        """Once QEMU has ended. Returns 1 if the card objected to what no test asked about."""
        return self._process.wait(60)
