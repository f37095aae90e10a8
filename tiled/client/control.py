"""Finding the daemon, and asking it one thing."""

import os
import select
import socket
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from tiled.abi import protocol
from tiled.abi.protocol import Message, Refused, Report, Steps
from tiled.errors import AccessDenied, ConfigError, NoDaemon, ProtocolError, ResourceError, Timeout

RunDir = str | os.PathLike[str] | None
ANSWER_SECONDS: Final = 30.0


def _candidates(run_dir: RunDir) -> list[Path]:
    if given := protocol.given_run_dir(run_dir):
        return [given]
    return list(dict.fromkeys([protocol.own_run_dir(), protocol.SYSTEM_RUN_DIR]))


def _connect_in(folder: Path) -> socket.socket:
    descriptor = os.open(folder, os.O_PATH | os.O_DIRECTORY)
    link = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM)
    try:
        if folder == protocol.private_run_dir() and os.fstat(descriptor).st_uid != os.geteuid():
            raise FileNotFoundError  # anyone can make a folder of that name
        plain = os.fsencode(folder / protocol.SOCKET_NAME)
        link.setblocking(False)  # a Unix socket connects at once, or fails
        link.connect(plain if len(plain) < 108 else protocol.socket_path(descriptor))
    except BaseException:
        link.close()
        raise
    finally:
        os.close(descriptor)
    return link


def connect(run_dir: RunDir) -> tuple[socket.socket, Path]:
    folders = _candidates(run_dir)
    for folder in folders:
        try:
            return _connect_in(folder), folder
        except PermissionError:
            raise AccessDenied(
                f"user {os.geteuid()} may not enter {folder}. Let that user search the folder and "
                "those above it (chmod o+x)."
            ) from None
        except (FileNotFoundError, NotADirectoryError, ConnectionError, BlockingIOError):
            continue
        except OSError as error:
            raise ResourceError(
                f"cannot reach a daemon in {folder}: {error.strerror}. "
                "Check that path, and the limit on open files (ulimit -n)."
            ) from None
    raise NoDaemon(
        f"no tiled daemon is running in {' or '.join(map(str, folders))}. Start one (`tiled run`, "
        "or `systemctl start tiled`), or set TILED_RUN_DIR to its run_dir."
    )


def sending(link: socket.socket, request: Message, fds: Sequence[int]) -> Steps[None]:
    try:
        with suppress(ConnectionError):  # it may have said why before it hung up
            yield from protocol.sending(link, request, fds)
    except UnicodeError as error:
        raise ConfigError(f"a name is not valid text: {error}") from None


def receiving(link: socket.socket) -> Steps[tuple[Message, list[int]]]:
    """The reply, and its descriptors for the caller to close. A refusal is raised."""
    try:
        body, received = yield from protocol.receiving(link)
    except ConnectionError:
        raise NoDaemon("the daemon hung up: it is stopping. Try again when it is back.") from None
    try:
        reply: Message = protocol.decode(body, protocol.Reply)
        if isinstance(reply, Refused):
            raise reply.exception()
    except BaseException:
        protocol.close_all(received)
        raise
    return reply, received


def no_answer(patience: float) -> Timeout:
    return Timeout(f"the daemon gave no answer within {patience:g} s. See its log.")


def ask(
    link: socket.socket, request: Message, fds: Sequence[int] = (), patience: float = ANSWER_SECONDS
) -> tuple[Message, list[int]]:
    deadline = time.monotonic() + patience
    try:
        protocol.block_on(sending(link, request, fds), link, select.POLLOUT, patience)
        return protocol.block_on(receiving(link), link, select.POLLIN, patience)
    except Timeout:
        if time.monotonic() < deadline:  # the daemon's own refusal
            raise
        raise no_answer(patience) from None


def report(run_dir: RunDir, request: Message, patience: float = ANSWER_SECONDS) -> dict[str, Any]:
    with connect(run_dir)[0] as link:
        reply, fds = ask(link, request, patience=patience)
    protocol.close_all(fds)
    if not isinstance(reply, Report):
        raise ProtocolError(f"the daemon gave an unexpected answer: {type(reply).__name__}")
    return reply.body
