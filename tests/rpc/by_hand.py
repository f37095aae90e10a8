"""The protocol over a plain socket, written from docs/wire.md. It uses nothing of tiled.rpc."""

import struct
from typing import NamedTuple

HELLO, CHALLENGE, WELCOME, REFUSED, PING, PONG, RESET, CLOSE = range(1, 9)
OFFER, PULL, PIECE, DONE, FAILED = range(9, 14)


def header(request_type, length, session, index, packet_type):
    number = request_type + length * 2**8 + session * 2**32 + index * 2**64 + packet_type * 2**126
    return number.to_bytes(16, "little")


def step(code, detail=0, value=0):
    return bytes([code]) + detail.to_bytes(3, "little") + value.to_bytes(4, "little")


def hello(cookie=bytes(8), *, session=77, nonce=5, version=1, window=8, size=224, features=1):
    terms = cookie + struct.pack("<HHI", window, size, features)
    return header(0, 0, 0, nonce, 1) + step(HELLO, version, session) + terms


class Seen(NamedTuple):
    request_type: int
    length: int
    session: int
    index: int
    packet_type: int
    rest: bytes

    @classmethod
    def of(cls, packet):
        number = int.from_bytes(packet[:16], "little")
        fields = (0, 8), (8, 24), (32, 32), (64, 62), (126, 2)
        return cls(*(number // 2**start % 2**bits for start, bits in fields), packet[16:])

    @property
    def step(self):
        return self.rest[0] if self.packet_type % 2 else 0

    @property
    def detail(self):
        return int.from_bytes(self.rest[1:4], "little")


class HandClient:
    """Its session has the number 77, a window of 8, and pieces of 200 bytes."""

    def __init__(self, sock, address):
        self.sock, self.send = sock, sock.send
        sock.connect(address)

    def connect(self, **terms):
        self.send(hello(**terms))
        self.cookie = self.sock.recv(100)[24:]
        self.send(hello(self.cookie, **terms))
        self.welcome = self.sock.recv(100)
        self.session, self.first = struct.unpack_from("<IQ", self.welcome, 20)
        return self

    def index(self, turn=1, slot=0):
        return self.first + 1024 * turn + slot

    def small(self, index, body, request_type=1):
        return header(request_type, len(body), self.session, index, 0) + body

    def control(self, index, length, word, request_type=1):
        return header(request_type, length, self.session, index, 1) + word

    def expect(self, code):
        """The next packet with this step. The server may repeat a PULL or an OFFER meanwhile."""
        while (seen := Seen.of(packet := self.sock.recv(2000))).step != code:
            assert seen.step in (PULL, OFFER), seen
        return packet

    def ping(self, floor=None):
        """Returns once the server has seen all before it, and has answered none of that."""
        floor = self.first if floor is None else floor
        self.send(self.control(floor, 0, step(PING, 0, 77), 0))
        return self.expect(PONG)


class HandServer:
    """Its session has the number 0x0A0B0C0D, and pieces of 200 bytes."""

    SESSION, FIRST = 0x0A0B0C0D, 0x1122334455667800

    def __init__(self, sock):
        self.sock = sock
        sock.bind(("127.0.0.1", 0))
        self.address = sock.getsockname()

    def expect(self, code):
        """The next packet with this step: a client repeats itself whenever it likes."""
        while True:
            packet, self.peer = self.sock.recvfrom(2000)
            if Seen.of(packet).step == code:
                return packet

    def send(self, request_type, length, index, packet_type, rest):
        packet = header(request_type, length, self.theirs, index, packet_type) + rest
        self.sock.sendto(packet, self.peer)

    def hear_hello(self):
        self.hello = self.expect(HELLO)
        self.nonce, self.theirs = (
            Seen.of(self.hello).index,
            int.from_bytes(self.hello[20:24], "little"),
        )

    def welcome(self, window=1, size=224, features=1):
        terms = struct.pack("<QHHI", self.FIRST, window, size, 60_000)
        self.send(features, 0, self.nonce, 3, step(WELCOME, 1, self.SESSION) + terms)

    def accept(self, **terms):
        self.hear_hello()
        self.send(0, 0, self.nonce, 3, step(CHALLENGE, 1) + b"a cookie")
        while self.expect(HELLO)[24:32] != b"a cookie":
            pass
        self.welcome(**terms)
