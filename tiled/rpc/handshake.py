"""The server's side of the handshake. It keeps nothing for an unproven address."""

import hashlib
import secrets
import time
from collections.abc import Callable
from typing import Final

from tiled.errors import InUse
from tiled.jit.layout import address_of
from tiled.rpc import wire
from tiled.rpc.endpoint import Endpoint, compiled
from tiled.rpc.layout import MILLISECOND
from tiled.rpc.wire import Control

COOKIE_SECONDS: Final = 30  # a cookie is good in its own period and in the next
INDEX_BITS: Final = 61  # the other half of the 62 is room to count in


class Handshakes:
    """Called under the endpoint's event lock."""

    def __init__(
        self, endpoint: Endpoint, max_sessions: int, window: int, credits: int, lease: int
    ) -> None:
        self._endpoint = endpoint
        self._max_sessions, self._window = max_sessions, window
        self._credits, self._lease = credits, lease
        self._secret = secrets.token_bytes(32)
        self._welcomes: dict[bytes, bytes] = {}  # a repeated HELLO gets the same session
        self.sessions: dict[int, bytes] = {}  # who each one is
        self.on_end: list[Callable[[int], None]] = []

    def _cookie(self, who: bytes, periods_ago: int) -> int:
        period = int(time.monotonic() // COOKIE_SECONDS) - periods_ago
        digest = hashlib.blake2s(b"%d %b" % (period, who), key=self._secret, digest_size=8)
        return int.from_bytes(digest.digest(), "little")

    def on_hello(self, route: bytes, packet: bytes) -> None:
        if answer := self._answer(route, packet):
            self._endpoint.connection.calls.send_one(answer, route)
        else:
            self._endpoint.engine.counters.malformed += 1

    def _answer(self, route: bytes, packet: bytes) -> bytes | None:
        hello = Control.parse(packet)

        def reply(step: int, value: int = 0) -> bytes:
            return Control(hello.value, hello.nonce, step, wire.VERSION, value).to_client()

        if hello.detail != wire.VERSION:
            return reply(wire.REFUSED, wire.OTHER_VERSION)
        if len(packet) != wire.GREETING:
            return None
        cookie, window, size, _ = wire.TERMS.unpack_from(packet, wire.CONTROL)
        if not window or size < wire.SMALLEST_PACKET:
            return None
        who = route + packet[8 : wire.CONTROL]
        if cookie != (fresh := self._cookie(who, 0)) and cookie != self._cookie(who, 1):
            return reply(wire.CHALLENGE) + fresh.to_bytes(8, "little")
        if who in self._welcomes:
            return self._welcomes[who]
        if len(self.sessions) >= self._max_sessions:
            return reply(wire.REFUSED, wire.SERVER_FULL)
        try:
            link = self._endpoint.new_link(route, self._credits)
        except InUse:
            return reply(wire.REFUSED, wire.SERVER_FULL)

        link.remote, link.lease = hello.value, self._lease
        link.window = min(window, self._window)
        link.packet = min(size, self._endpoint.packet_size(route))
        first_index = secrets.randbits(INDEX_BITS) & -wire.MAX_WINDOW
        terms = wire.TERMS.pack(first_index, link.window, link.packet, self._lease // MILLISECOND)
        self.sessions[link.session] = who
        self._welcomes[who] = welcome = reply(wire.WELCOME, link.session) + terms
        compiled.accept(self._endpoint.address, address_of(link), first_index)
        return welcome

    def on_close(self, session: int) -> None:
        del self._welcomes[self.sessions.pop(session)]
        for callback in self.on_end:
            callback(session)
