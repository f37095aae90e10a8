"""A MoldUDP64 re-request server on loopback, as Nasdaq's specification describes one."""

import socket
import struct
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.feeds.exchanges import mold

LARGEST = 1400  # bytes in an answer


@dataclass
class Server:
    messages: list  # from number 1 on
    session: int = 1
    requests: list = field(default_factory=list)  # of (time, first, count)
    address: tuple = ()

    def answer(self, first, count):
        """One packet, with as many of the messages as fit."""
        chosen, size = [], 20
        for message in self.messages[first - 1 : first - 1 + count]:
            if (size := size + 2 + len(message)) > LARGEST:
                break
            chosen.append(message)
        return mold(first, chosen, self.session)


@contextmanager
def serving(messages, change=lambda answer, *_: [answer], session=1):
    """`change(answer, first, count)` gives the packets that are sent in place of the answer."""
    server = Server(messages, session)

    def serve():
        while (got := sock.recvfrom(100))[0]:
            name, first, count = struct.unpack(">10sQH", got[0])
            server.requests.append((time.monotonic(), first, count))
            if name == b"SESSION%03d" % session:
                for packet in change(server.answer(first, count), first, count):
                    sock.sendto(packet, got[1])

    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as sock:
        sock.bind(("127.0.0.1", 0))
        server.address = sock.getsockname()
        (thread := threading.Thread(target=serve)).start()
        try:
            yield server
        finally:
            while thread.is_alive():
                sock.sendto(b"", server.address)
                thread.join(0.1)
