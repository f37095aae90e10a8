"""A request for a channel, from when it is sent until its answer has become a `View`."""

import select
from collections.abc import Sequence
from contextlib import suppress

from tiled import protocol
from tiled.client import control
from tiled.client.view import View
from tiled.errors import ProtocolError, ResourceError, TiledError
from tiled.protocol import Attach, Attached, Bind


class Asking:
    def __init__(
        self,
        run_dir: control.RunDir,
        request: Attach | Bind,
        fds: Sequence[int] = (),
        patience: float = control.ANSWER_SECONDS,
    ) -> None:
        self.link, self.run_dir = control.connect(run_dir, patience)
        self._patience = patience
        try:
            control.send(self.link, request, fds, patience)
        except BaseException:
            self.link.close()
            raise

    def is_answered(self, seconds: float) -> bool:
        waiter = select.poll()
        with suppress(ValueError):  # another thread has closed the channel
            waiter.register(self.link, select.POLLIN)
        return bool(waiter.poll(1000 * seconds))

    def view(self) -> View:
        """Waits for the answer. A refusal is raised."""
        fds: list[int] = []
        try:
            reply, fds = control.answer(self.link, self._patience)
            if not isinstance(reply, Attached) or len(fds) < 2:
                raise ProtocolError(f"the daemon answered with {type(reply).__name__}")
            return View(self.link, reply, fds)
        except BaseException as error:
            self.link.close()
            if isinstance(error, OSError) and not isinstance(error, TiledError):
                raise ResourceError(
                    f"cannot take the daemon's descriptors and memory: {error}. "
                    "Check the limits on open files and address space (ulimit -n, ulimit -v)."
                ) from error
            raise
        finally:
            protocol.close_all(fds)
