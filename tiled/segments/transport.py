"""How a connection reaches the bytes of its segment: `udp` and `rdma` are the two ways."""

from typing import Any, Protocol

from tiled.rpc.client import Client
from tiled.rpc.jobs import Calls
from tiled.segments import wire
from tiled.segments.errors import Disconnected, error_of
from tiled.segments.memory import Bytes
from tiled.segments.ranges import Ranges


class Control:
    """The calls of one connection. Either transport has these."""

    def __init__(self, client: Client, name: str, ticket: bytes, timeout: float | None) -> None:
        self.client, self.name, self.ticket, self.timeout = client, name, ticket, timeout
        self.is_closed = False

    def check_open(self) -> None:
        if self.is_closed:
            raise Disconnected(f"{self.name}: the connection is closed. Connect again.")

    def calls(self, request_type: int, requests: list[bytes]) -> Calls:
        self.check_open()
        return Calls(self.client._endpoint, request_type, requests)

    def error_of(self, calls: Calls) -> Exception | None:
        return error_of(self.client, self.name, calls)

    def run(self, calls: Calls) -> list[bytes]:
        self.client._run(calls, self.timeout)
        if error := self.error_of(calls):
            raise error
        return calls.results

    def request(self, some: Ranges, after: Any = b"") -> bytes:
        return b"".join((wire.ACCESS.pack(self.ticket, len(some)), some.tobytes(), after))

    def check(self, portions: list[Ranges], right: int) -> None:
        requests = [self.request(some, wire.CHECK_FOR.pack(right)) for some in portions]
        self.run(self.calls(wire.CHECK, requests))


class Flight(Protocol):
    """The puts and signals of one barrier. After a failure no further one starts."""

    def write(self, wanted: Ranges, data: Bytes) -> None: ...
    def signal(self, calls: Calls) -> None: ...
    def order(self) -> None: ...

    def wait(self) -> None:
        """Until all have landed. Raises the first failure."""

    def abandon(self) -> None: ...


class Transport(Protocol):
    name: str

    def read(self, wanted: Ranges, out: Bytes | None) -> bytes:
        """Into `out`, or else as the result."""

    def write(self, wanted: Ranges, data: Bytes) -> None: ...

    def atomic(self, word: Ranges, kind: int, operand: int, expected: int) -> int:
        """`kind` is FETCH_ADD or COMPARE_SWAP. Returns what the word held."""

    def flight(self) -> Flight: ...
    def close(self) -> None: ...
