"""The queue pair of a session with RDMA. The engine does the reads; this sets it up."""

import ctypes
from contextlib import ExitStack

from tiled.errors import TiledError
from tiled.jit.layout import address_of
from tiled.rdma import verbs
from tiled.rdma.paths import Path
from tiled.rdma.reliable import NUMBERS_REGIONS, Domain, QueuePair
from tiled.rpc import layout, wire
from tiled.rpc.endpoint import Endpoint, compiled


class SessionPair:
    def __init__(self, path: Path, reader: layout.Reader) -> None:
        self.reader = reader
        with ExitStack() as stack:
            domain = Domain(path.device)
            stack.callback(domain.close)
            self.pair = QueuePair(domain, path, wire.MAX_RDMA_WINDOW, verbs.ACCESS_REMOTE_READ)
            stack.callback(self.pair.close)
            context, reader.domain, reader.pair, reader.completions = self.pair.structs()
            self.close = stack.pop_all().close
        reader.register = verbs.address_of_function("ibv_reg_mr_iova")
        reader.deregister = verbs.address_of_function("ibv_dereg_mr")
        reader.post_send, reader.poll_cq = (
            verbs.operation_at(context, name) for name in ("post_send", "poll_cq")
        )
        ctypes.memmove(address_of(reader.address), self.pair.address, wire.PAIR_ADDRESS)

    def connect(self, peer: bytes, host: str | None = None) -> None:
        self.pair.connect(peer, host)
        self.reader.numbers_regions = self.pair.peer_flags & NUMBERS_REGIONS


class ClientPairing:
    """Each of a client's sessions gets a new queue pair. Called under the event lock."""

    def __init__(self, endpoint: Endpoint, link: layout.Link, path: Path) -> None:
        self._address, self._link, self._path = endpoint.address, link, path
        self._reader, self._session = layout.Reader(), link.session
        self._made: SessionPair | None = None
        self._nonce: int | None = None
        self.error: TiledError | None = None
        link.reader = address_of(self._reader)

    def step(self, nonce: int, peer: bytes) -> None:
        """After a CHALLENGE, and then after a WELCOME with the `peer`'s address."""
        if self._link.state != layout.CONNECTING or self._link.nonce != nonce:
            return
        try:
            if nonce != self._nonce:
                self.close()
                self._made, self._nonce = SessionPair(self._path, self._reader), nonce
                stage = layout.MADE
            elif peer and self._made and self._reader.stage == layout.MADE:
                self._made.connect(peer)
                stage = layout.CONNECTED
            else:
                return  # a duplicate
        except TiledError as error:
            self.error, stage = error, layout.UNMADE
        compiled.greet_again(self._address, self._session, nonce, stage)

    def close(self) -> None:
        if self._made:
            self._made.close()
            self._made = None
