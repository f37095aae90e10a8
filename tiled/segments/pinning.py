"""The exporter's side of RDMA: a segment's memory is pinned while a peer has keys to it."""

from typing import Any, Final

from tiled.rdma import verbs
from tiled.rdma.paths import Path
from tiled.rdma.reliable import Domain, QueuePair
from tiled.segments import wire
from tiled.segments.memory import Binding

_WRITING: Final = verbs.ACCESS_LOCAL_WRITE | verbs.ACCESS_REMOTE_WRITE
_ACCESS: Final = {
    0: 0,
    wire.READ: verbs.ACCESS_REMOTE_READ,
    wire.WRITE: _WRITING,
    wire.READ | wire.WRITE: verbs.ACCESS_REMOTE_READ | _WRITING | verbs.ACCESS_REMOTE_ATOMIC,
}


class _Window:
    """A segment as one set of rights sees it, in a protection domain of its own.

    So a key is of no use through another connection, and none is given out twice in one domain.
    """

    def __init__(self, device: str, rights: int, bindings: list[Binding]) -> None:
        self.domain, self.users, self.table = Domain(device), 0, bytearray()
        self._regions: list[Any] = []
        try:
            for each in bindings:
                address, is_writable, key = each.memory.ctypes.data, each.memory.flags.writeable, 0
                if access := _ACCESS[rights if is_writable else rights & wire.READ]:
                    self._regions.append(self.domain.register(address, len(each.memory), access))
                    key = self._regions[-1].rkey
                self.table += wire.KEYED.pack(each.start, each.end, address, key, is_writable)
        except BaseException:
            self.domain.close()
            raise

    def revoke(self) -> None:
        while self._regions:
            self._regions.pop().close()


class Pins:
    """Of one segment. Called under the exporter's lock."""

    def __init__(self) -> None:
        self._windows: dict[tuple[str, int], _Window] = {}
        self._pairs: dict[bytes, tuple[QueuePair, _Window]] = {}  # by ticket

    def pair(
        self,
        ticket: bytes,
        rights: int,
        bindings: list[Binding],
        path: Path,
        peer: bytes,
        host: str,
    ) -> bytes:
        """Give the connection a new queue pair. Returns the answer, with its keys."""
        if not (window := self._windows.get((path.device, rights))):
            window = self._windows[path.device, rights] = _Window(path.device, rights, bindings)
        window.users += 1
        self.release(ticket)
        try:
            pair = QueuePair(window.domain, path, 1, _ACCESS[wire.READ | wire.WRITE])
        except BaseException:
            self._leave(window)
            raise
        self._pairs[ticket] = pair, window
        try:
            pair.connect(peer, host)
        except BaseException:
            self.release(ticket)
            raise
        return wire.PAIRED.pack(rights, pair.address) + window.table

    def _leave(self, window: _Window) -> None:
        window.users -= 1
        if not window.users:
            self._windows = {key: each for key, each in self._windows.items() if each is not window}
            window.revoke()
            window.domain.close()

    def release(self, ticket: bytes) -> None:
        if ticket in self._pairs:
            pair, window = self._pairs.pop(ticket)
            pair.close()
            self._leave(window)

    def revoke(self) -> None:
        """Void every key. Queue pairs stay, so that their peers are told at once."""
        while self._windows:
            self._windows.popitem()[1].revoke()
