"""The server's side of the handshake. It keeps nothing for an unproven address."""

import hashlib
import logging
import secrets
import time
from collections.abc import Callable
from typing import Final

from tiled.errors import InUse, TiledError
from tiled.jit.layout import address_of
from tiled.port import received_address
from tiled.rdma.paths import Choice, check_usable, path_to
from tiled.rpc import wire
from tiled.rpc.endpoint import Endpoint, compiled
from tiled.rpc.layout import MILLISECOND, Link, Reader
from tiled.rpc.pairing import SessionPair
from tiled.rpc.wire import Control

log = logging.getLogger("tiled.rpc")

COOKIE_SECONDS: Final = 30  # a cookie is good in its own period and in the next
INDEX_BITS: Final = 61  # the other half of the 62 is room to count in


class Handshakes:
    """Called under the endpoint's event lock."""

    def __init__(
        self,
        endpoint: Endpoint,
        max_sessions: int,
        window: int,
        credits: int,
        lease: int,
        rdma: Choice,
    ) -> None:
        if rdma:
            check_usable(rdma)
        self._endpoint, self._rdma = endpoint, rdma
        self._pairs: dict[int, SessionPair] = {}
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
            self._endpoint.port.put(answer, route)
        else:
            self._endpoint.engine.counters.malformed += 1

    def _answer(self, route: bytes, packet: bytes) -> bytes | None:
        hello = Control.parse(packet)

        def reply(step: int, value: int = 0, features: int = 0) -> bytes:
            return Control(hello.value, hello.nonce, step, wire.VERSION, value).to_client(features)

        if hello.detail != wire.VERSION:
            return reply(wire.REFUSED, wire.OTHER_VERSION)
        if len(packet) not in (wire.GREETING, wire.GREETING + wire.PAIR_ADDRESS):
            return None
        cookie, window, size, features = wire.TERMS.unpack_from(packet, wire.CONTROL)
        if not features & wire.PACKING:
            return reply(wire.REFUSED, wire.OTHER_VERSION)
        features &= wire.PACKING | wire.RDMA * bool(self._rdma)
        peer = packet[wire.GREETING :]
        if not window or size < wire.SMALLEST_PACKET or (peer and not features & wire.RDMA):
            return None
        who = route + packet[8 : wire.CONTROL]
        is_proven = cookie == (fresh := self._cookie(who, 0)) or cookie == self._cookie(who, 1)
        if not is_proven or (features & wire.RDMA and not peer):
            return reply(wire.CHALLENGE, 0, features) + fresh.to_bytes(8, "little")
        if who in self._welcomes:
            return self._welcomes[who]
        if len(self.sessions) >= self._max_sessions:
            return reply(wire.REFUSED, wire.SERVER_FULL)
        try:
            link = self._endpoint.new_link(route, self._credits)
        except InUse:
            return reply(wire.REFUSED, wire.SERVER_FULL)
        try:
            ours = self._pair(link, route, peer) if peer else b""
        except TiledError as error:
            log.warning("refused a session with RDMA: %s", error)
            self._endpoint.free_link(link.session)
            return reply(wire.REFUSED, wire.NO_RDMA)

        link.remote, link.lease = hello.value, self._lease
        link.window = min(window, self._window, wire.MAX_RDMA_WINDOW if peer else window)
        link.packet = min(size, self._endpoint.packet_size(route))
        first_index = secrets.randbits(INDEX_BITS) & -wire.MAX_WINDOW
        terms = wire.TERMS.pack(first_index, link.window, link.packet, self._lease // MILLISECOND)
        self.sessions[link.session] = who
        self._welcomes[who] = welcome = reply(wire.WELCOME, link.session, features) + terms + ours
        compiled.accept(self._endpoint.address, address_of(link), first_index)
        return welcome

    def _pair(self, link: Link, route: bytes, peer: bytes) -> bytes:
        host = received_address(route + bytes(8))[0]
        made = SessionPair(path_to(host, self._rdma), Reader())
        try:
            made.connect(peer, host)
        except TiledError:
            made.close()
            raise
        self._pairs[link.session], link.reader = made, address_of(made.reader)
        return made.pair.address

    def on_close(self, session: int) -> None:
        if made := self._pairs.pop(session, None):
            made.close()
        del self._welcomes[self.sessions.pop(session)]
        for callback in self.on_end:
            callback(session)
