"""The control protocol: where the socket is, what is said on it, and how. See docs/protocol.md."""

import errno
import hashlib
import os
import select
import socket
import struct
import time
from collections.abc import Generator, Iterable, Sequence
from pathlib import Path
from typing import Annotated, Any, Final, Literal, NamedTuple, TypeVar

import msgspec

from tiled import errors
from tiled.abi.handlers import Shape

PROTOCOL_VERSION: Final = 2
SYSTEM_RUN_DIR: Final = Path("/run/tiled")
SOCKET_NAME: Final = "control"
FDS_AT_ONCE: Final = 200
MAX_REQUEST: Final = 1 << 20
MAX_REQUEST_FDS: Final = 4
_FRAME: Final = struct.Struct("<II")  # the length of the JSON, and how many descriptors follow it

Role = Literal["consumer", "observer", "sender", "capture"]
Result = TypeVar("Result")
# Yields whenever it cannot go on: False if the socket will say when it can, and True if not.
Steps = Generator[bool, None, Result]


class Message(msgspec.Struct, tag=str.lower, kw_only=True):
    version: int = PROTOCOL_VERSION


class GroupMembership(NamedTuple):
    group: str
    device: int
    only_sources: bool  # the socket hears those and no others; else all but those
    sources: tuple[str, ...]


class ProgramSocket(msgspec.Struct, frozen=True):
    """A UDP socket of a program under `tiled exec`, as the daemon found it when it was shown."""

    name: str  # of the program
    inode: int
    owner: int
    address: str  # a mapped IPv4 address is written as itself
    port: int
    is_configured: bool  # its port is a configured channel's, and so not its own in the kernel
    is_ipv6: bool
    v6only: bool
    peer: str | None
    peer_port: int
    device: int
    reuse_address: bool
    reuse_port: bool
    memberships: tuple[GroupMembership, ...]
    hears_other_groups: tuple[bool, bool]  # of IPv4 and of IPv6
    receive_buffer: int
    depth: int  # the least that its ring is to have
    max_datagram: int  # the most that its ring need hold, on a port of its own
    since: int  # when it came to its address, on the monotonic clock

    @property
    def is_wildcard(self) -> bool:
        return self.address in ("0.0.0.0", "::")

    def covers(self, address: str) -> bool:
        """Whether it is bound so as to get what is sent there."""
        if self.address == "::":
            return ":" in address or not self.v6only
        return ":" not in address if self.is_wildcard else address == self.address

    def may_overlap(self, address: str) -> bool:
        """With a socket that is bound there, and whose options are not known."""
        is_ipv4 = ":" not in self.address
        return self.covers(address) or address == "::" or (address == "0.0.0.0" and is_ipv4)


class Attach(Message):
    channel: str
    role: Role = "consumer"
    name: str | None = None
    shard: int | None = None
    resume: str | None = None  # `Attached.id` from before an outage; its control block comes
    copy: bool = False  # leave the rings that need no copy to another consumer


class Bind(Message):
    keys: dict[str, Any]
    resume: str | None = None


class Find(Message):
    """The report has the configured `channel` that a socket's place is in, and its `shards`.
    For port 0 it has all the configured `ports`."""

    port: int
    address: str | None = None  # None for every address of both families
    is_group: bool = False


class Show(Message):
    """Descriptors: a UDP socket. With `wants_ring`, the library's record and flag if it has them,
    and then its control block if it has one. The answer is `Attached` or a `Report`."""

    name: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]{0,64}\Z")]
    port: Annotated[int, msgspec.Meta(ge=0, le=0xFFFF)] = (
        0  # a configured one that it stands in for
    )
    wants_ring: bool = False
    depth: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)] = 1024
    max_datagram: Annotated[int, msgspec.Meta(ge=1, le=0xFFFF)] = 0xFFFF
    held_back: Annotated[str, msgspec.Meta(pattern=r"\A[ -~]{0,200}\Z")] | None = None  # and why
    since: int = 0  # when it came to its address, on the monotonic clock
    has_joined: bool = False  # any group, ever
    has_just_joined: bool = False


class Closed(Message):
    """A socket that was shown is closed. The report comes once its port is free."""


class Membership(Message):
    """For a channel from `Bind`. The report has its `keys` and `ports` as they are afterwards."""

    id: str  # of the attachment
    join: bool
    groups: Any  # as the key of that name


class Share(Message):
    """Asks for the state and the table of a channel's handler."""

    channel: str


class Place(Message):
    """Asks the tiles to put data on a new board of that size; with 0, to stop.

    The report's `done` says whether the board's descriptor follows; with 0, whether the holes
    in the packets that wait have been filled.
    """

    id: str  # of the attachment
    size: Annotated[int, msgspec.Meta(ge=0)]


class Status(Message):
    audit: bool = False


class Reload(Message):
    pass


class Route(Message):
    address: str
    source: str | None = None


class Firewall(Message):
    channel: str | None = None  # every one


class Attached(Message):
    """Descriptors: the status and control blocks, each tile's doorbell, each ring and its pool."""

    id: str  # of the attachment
    channel: str
    ports: list[int]
    address: str | None
    resumed: bool  # the rings and the blocks are those that it had
    handed_over: bool = False  # its rings have ended, and these go on from their last packets
    shards: int = 1
    keys: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET  # that bind the very same channel
    socket: dict[str, Any] | msgspec.UnsetType = msgspec.UNSET  # as the report for `Show`


class Shared(Message):
    """Descriptors: the handler's segment, to read, and its table."""

    shape: Shape
    generation: int
    follows: int | None  # the generation whose table this one is a copy of, for the first who asks


class Report(Message):
    body: dict[str, Any]


class Refused(Message):
    error: str  # the name of a class in tiled.errors
    message: str

    @classmethod
    def because(cls, error: errors.TiledError) -> "Refused":
        kind = next(kind for kind in type(error).__mro__ if kind.__module__ == errors.__name__)
        return cls(kind.__name__, str(error))

    def exception(self) -> errors.TiledError:
        kind = getattr(errors, self.error, None)
        known = isinstance(kind, type) and issubclass(kind, errors.TiledError)
        error: errors.TiledError = kind(self.message) if known else errors.TiledError(self.message)  # type: ignore[misc]
        return error


SocketRequest = Find | Show | Closed
Request = (
    Attach | Bind | SocketRequest | Membership | Share | Place | Status | Reload | Route | Firewall
)
Reply = Attached | Shared | Report | Refused


class _Versioned(msgspec.Struct):
    version: int


def private_run_dir() -> Path:
    """For a user who has no runtime directory."""
    return Path(os.environ.get("TMPDIR") or "/tmp", f"tiled-{os.geteuid()}")


def given_run_dir(given: str | os.PathLike[str] | None) -> Path | None:
    chosen = given or os.environ.get("TILED_RUN_DIR")
    return Path(os.path.abspath(chosen)) if chosen else None


def own_run_dir() -> Path:
    if os.geteuid() == 0:
        return SYSTEM_RUN_DIR
    runtime = os.environ.get("XDG_RUNTIME_DIR")
    return Path(runtime, "tiled") if runtime and os.access(runtime, os.W_OK) else private_run_dir()


def socket_path(folder_fd: int) -> str:
    """A socket's path may have only 107 bytes. This one is short however deep the folder is."""
    return f"/proc/self/fd/{folder_fd}/{SOCKET_NAME}"


def abstract_name(run_dir: Path) -> str:
    """Of the socket that serves each `SocketRequest` too, for programs that have called chroot."""
    return f"tiled-{hashlib.sha256(bytes(run_dir.resolve())).hexdigest()[:32]}"


def close_all(fds: Iterable[int]) -> None:
    for fd in fds:
        os.close(fd)


def decode(body: bytes, kind: Any) -> Any:
    try:
        version = msgspec.json.decode(body, type=_Versioned).version
        if version != PROTOCOL_VERSION:
            raise errors.VersionMismatch(
                f"one side speaks control protocol {version} and the other {PROTOCOL_VERSION}. "
                "Install the same version of tiled for the daemon and its clients."
            )
        return msgspec.json.decode(body, type=kind)
    except (msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        raise errors.ProtocolError(f"not a valid control message: {error}") from None


def sending(link: socket.socket, message: Message, fds: Sequence[int] = ()) -> Steps[None]:
    body = msgspec.json.encode(message)
    if len(body) > MAX_REQUEST and isinstance(message, Request):
        raise errors.ConfigError(
            f"the request has {len(body)} bytes, and the limit is {MAX_REQUEST}. "
            "Write groups and ports as ranges, and sources as wider networks."
        )
    pieces = [(_FRAME.pack(len(body), len(fds)) + body, fds[:0])]
    pieces += [(b"\0", fds[at : at + FDS_AT_ONCE]) for at in range(0, len(fds), FDS_AT_ONCE)]
    for data, some in pieces:
        rights = [(socket.SOL_SOCKET, socket.SCM_RIGHTS, struct.pack(f"{len(some)}i", *some))]
        rest = memoryview(data)
        while rest:
            try:
                flags = socket.MSG_DONTWAIT | socket.MSG_NOSIGNAL
                rest = rest[link.sendmsg([rest], rights if some else [], flags) :]
            except OSError as error:
                if error.errno not in (errno.EAGAIN, errno.ETOOMANYREFS):
                    raise
                yield error.errno == errno.ETOOMANYREFS  # too many descriptors are in flight


def _reading(link: socket.socket, length: int, fds: list[int], room: int = 0) -> Steps[bytes]:
    data = b""
    while len(data) < length:
        try:
            space = socket.CMSG_LEN(4 * room) if room else 0
            flags = socket.MSG_DONTWAIT | socket.MSG_CMSG_CLOEXEC
            piece, controls, _, _ = link.recvmsg(length - len(data), space, flags)
        except BlockingIOError:
            yield False
            continue
        for _, _, packed in controls:
            fds.extend(memoryview(packed).cast("i"))
        if not piece:
            raise ConnectionResetError("the other side closed the control connection")
        data += piece
    return data


def receiving(
    link: socket.socket, max_length: int = 1 << 28, max_fds: int = 1 << 20
) -> Steps[tuple[bytes, list[int]]]:
    """One message's JSON, and its descriptors for the caller to close."""
    fds: list[int] = []
    length, count = _FRAME.unpack((yield from _reading(link, _FRAME.size, fds)))
    if length > max_length or count > max_fds:
        raise errors.ProtocolError(f"a control message of {length} bytes and {count} descriptors")
    try:
        body = yield from _reading(link, length, fds)
        for at in range(0, count, FDS_AT_ONCE):
            yield from _reading(link, 1, fds, min(FDS_AT_ONCE, count - at))
        if len(fds) != count:
            raise errors.ResourceError(
                f"only {len(fds)} of {count} descriptors came. Raise the limit (ulimit -n)."
            )
    except BaseException:
        close_all(fds)
        raise
    return body, fds


def block_on(
    steps: Steps[Result], link: socket.socket, event: int, timeout: float | None
) -> Result:
    """Run `sending` (with POLLOUT) or `receiving` (with POLLIN) to its end."""
    deadline = None if timeout is None else time.monotonic() + timeout
    waiter = select.poll()
    waiter.register(link, event)
    try:
        while True:
            next(steps)
            left = None if deadline is None else max(0.0, deadline - time.monotonic())
            if not waiter.poll(left and 1000 * left):
                raise errors.Timeout(f"no answer on the control socket within {timeout:g} s")
    except StopIteration as done:
        result: Result = done.value
        return result
    finally:
        steps.close()
