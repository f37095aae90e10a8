"""A sender that passes its kernel a train of datagrams in each call, at a steady rate."""

import socket
import time

from tests.support.daemon import PORT
from tests.support.rig import HOST
from tiled.abi.mmsg import SOL_UDP, UDP_SEGMENT


class Trains:
    """From the rig's peer. They are cut apart before any receiver sees them, unless `merged`."""

    def __init__(self, stack, rig, size, merged=False):
        rig.peer.run("ethtool", "-K", rig.wire, "tx-udp-segmentation", "on" if merged else "off")
        rig.peer.run("ping", "-c1", HOST[socket.AF_INET])
        self._length = min(40, 64_000 // size)
        self._train = bytes(self._length * size)
        self._socket = stack.enter_context(rig.peer.socket())
        self._socket.setblocking(True)
        self._socket.setsockopt(SOL_UDP, UDP_SEGMENT, size)
        self._socket.connect((HOST[socket.AF_INET], PORT))

    def send(self, rate, seconds):
        """Returns how many datagrams it sent, and its calls' nanoseconds of CPU for each."""
        trains, spent, due = int(seconds * rate / self._length), 0, 0
        for _ in range(trains):
            while (now := time.monotonic()) < due:
                pass
            due = now + self._length / rate  # after a delay, it does not catch up in a rush
            began = time.thread_time_ns()
            self._socket.send(self._train)
            spent += time.thread_time_ns() - began
        return trains * self._length, spent / (trains * self._length)
