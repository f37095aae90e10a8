"""A request for a channel, from when it is sent until its answer is whole."""

import math
import select
import socket
import time
from collections.abc import Generator, Sequence
from contextlib import suppress
from typing import Final, NamedTuple

from tiled.abi import protocol
from tiled.abi.protocol import Attach, Attached, Bind
from tiled.client import control
from tiled.client.view import Descriptors, View
from tiled.errors import NoDaemon, ProtocolError, ResourceError, TiledError, Timeout

RETRY_SECONDS: Final = 0.02
SLOW_SECONDS: Final = 1.0  # a daemon always gets this long to answer


class Answer(NamedTuple):
    reply: Attached
    descriptors: Descriptors
    view: View | None  # None if the consumer is resumed, and keeps the memory that it has


def _exchange(
    link: socket.socket, message: Attach | Bind, sent_fds: Sequence[int]
) -> Generator[int, None, Answer]:
    """Yields POLLOUT while it cannot send, and False while it waits for the answer."""
    fds: list[int] = []
    try:
        for _ in control.sending(link, message, sent_fds):
            yield select.POLLOUT
        reply, fds = yield from control.receiving(link)
        if not isinstance(reply, Attached) or len(fds) < 2:
            raise ProtocolError(f"the daemon gave an unexpected answer: {type(reply).__name__}")
        descriptors = Descriptors(link, fds)
        return Answer(reply, descriptors, None if reply.resumed else View(descriptors, reply, fds))
    except BaseException as error:
        link.close()
        if isinstance(error, OSError) and not isinstance(error, TiledError):
            raise ResourceError(
                f"cannot take the daemon's descriptors and memory: {error}. "
                "Check the limits on open files and address space (ulimit -n, ulimit -v)."
            ) from error
        raise
    finally:
        protocol.close_all(fds)


class Request:
    """Only `wait` blocks."""

    def __init__(
        self, run_dir: control.RunDir, message: Attach | Bind, fds: Sequence[int] = ()
    ) -> None:
        self.began = time.monotonic()
        self.link, self.run_dir = control.connect(run_dir)
        self._event, self._steps = select.POLLOUT, _exchange(self.link, message, fds)

    def poll(self) -> Answer | None:
        """The answer, once it is whole. A refusal is raised."""
        try:
            self._event = next(self._steps) or select.POLLIN
        except StopIteration as done:
            answer: Answer = done.value
            return answer
        return None

    def wait(self, seconds: float) -> None:
        """Until `poll` can get further."""
        waiter = select.poll()
        with suppress(ValueError):  # another thread has closed the link
            waiter.register(self.link, self._event)
            waiter.poll(1000 * max(0.0, min(seconds, SLOW_SECONDS)))


def _answer(request: Request, patience: float) -> Answer:
    try:
        while not (answer := request.poll()):
            if (left := request.began + patience - time.monotonic()) <= 0:
                raise control.no_answer(patience)
            request.wait(left)
    except BaseException:
        request.link.close()
        raise
    return answer


def first_answer(
    run_dir: control.RunDir, message: Attach | Bind, timeout: float | None
) -> tuple[Answer, control.RunDir]:
    """Wait up to `timeout` for a daemon. Returns its answer, and where it was found."""
    seconds = math.inf if timeout is None else timeout
    deadline = time.monotonic() + seconds
    patience = max(seconds, SLOW_SECONDS) if seconds else control.ANSWER_SECONDS
    while True:
        try:
            request = Request(run_dir, message)
            return _answer(request, patience), request.run_dir
        except (NoDaemon, Timeout):
            if time.monotonic() >= deadline:
                raise
        time.sleep(RETRY_SECONDS)
