"""One worker process, from the supervisor's side. Nothing here waits for it unless awaited."""

import asyncio
import ctypes
import logging
import os
import signal
import socket
import subprocess
from collections import deque
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any, Final

from tiled import libc
from tiled.abi import protocol
from tiled.abi.protocol import Message, Refused
from tiled.children import command_for
from tiled.errors import ResourceError, TiledError
from tiled.providers.base import TALLY_STRIDE, Advice
from tiled.shm.descriptor import AnyDescriptor
from tiled.shm.mapping import Mapping
from tiled.supervisor.links import drive, ready
from tiled.worker import commands

STOP_SECONDS: Final = 5.0


class WorkerGone(Exception):
    """It ended before it answered."""

    def __init__(self, worker: "WorkerProcess") -> None:
        self.worker = worker


class WorkerProcess:
    def __init__(
        self,
        provider: str,
        advise: Callable[[list[Advice]], None],
        note_redirecting: Callable[[list[int]], None],
    ) -> None:
        self._advise, self._note_redirecting = advise, note_redirecting
        self._link, theirs = socket.socketpair()
        with theirs:
            level = logging.getLogger("tiled").getEffectiveLevel()
            arguments = str(theirs.fileno()), provider, str(level)
            self._process = subprocess.Popen(
                command_for("tiled.worker.main", *arguments),
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the supervisor, which stops it in order
            )
        self.pid = self._process.pid
        self.error: TiledError | None = None  # what it reported as it ended
        self.losses: dict[str, int] = {}
        self._tally: Mapping | None = None
        self.progress = 0  # commands taken, and answers given
        self._has_ended = False
        self._queue: asyncio.Queue[tuple[Message, list[AnyDescriptor]]] = asyncio.Queue()
        self._waiting: deque[asyncio.Future[Any]] = deque()
        self.ended = asyncio.create_task(self._live(libc.pidfd_open(self.pid)))
        self.hello = self._expect()

    def _expect(self) -> "asyncio.Future[Any]":
        """The worker answers in order. The result is None if it ends first."""
        answer = asyncio.get_running_loop().create_future()
        if self._has_ended:
            answer.set_result(None)
        else:
            self._waiting.append(answer)
        return answer

    @property
    def owes_answer(self) -> bool:
        return bool(self._waiting)

    def send(self, command: Message, descriptors: Iterable[AnyDescriptor] = ()) -> None:
        """The descriptors stay open until it has left, whatever their owners do meanwhile."""
        if not self._has_ended:
            self._queue.put_nowait((command, [each.share() for each in descriptors]))

    async def ask(self, command: commands.Open | commands.Sync) -> Any:
        self.send(command)
        if (answer := await self._expect()) is None:
            raise WorkerGone(self)
        return answer

    def steered(self) -> int:
        """How many frames went to its queues, if its provider can tell. This outlives it."""
        if not self._tally:
            return 0
        words = (ctypes.c_int64 * (self._tally.size // 8)).from_address(self._tally.address)
        return sum(words[:: TALLY_STRIDE // 8])

    def kill(self) -> None:
        self._process.kill()

    async def stop(self) -> None:
        self.send(commands.Stop())
        if not (await asyncio.wait([self.ended], timeout=STOP_SECONDS))[0]:
            self.kill()
            await asyncio.wait([self.ended])

    @property
    def was_killed(self) -> bool:
        return self._process.returncode == -signal.SIGKILL

    @property
    def has_crashed(self) -> bool:
        return -(self._process.returncode or 0) in (signal.SIGSEGV, signal.SIGILL, signal.SIGFPE)

    @property
    def is_stopped(self) -> bool:
        """By a signal or a debugger."""
        with suppress(OSError):
            return Path(f"/proc/{self.pid}/stat").read_text().rpartition(")")[2].split()[0] in "Tt"
        return False

    def cause_of_death(self) -> str:
        status = self._process.returncode
        if self.error:
            return str(self.error)
        return (
            f"it got {signal.Signals(-status).name}"
            if -32 < status < 0
            else f"its status was {status}"
        )

    async def _write(self) -> None:
        while True:
            command, descriptors = await self._queue.get()
            try:
                steps = protocol.sending(
                    self._link, command, [each.fileno() for each in descriptors]
                )
                await drive(steps, self._link, to_write=True)
                self.progress += 1
            except ConnectionError:
                return
            except OSError as error:  # with a command missing, it would be wrong from now on
                self.error = ResourceError(f"cannot send it a command: {error}")
                self.kill()
            finally:
                for each in descriptors:
                    each.close()

    async def _read(self) -> None:
        while True:
            body, fds = await drive(protocol.receiving(self._link), self._link)
            match protocol.decode(body, commands.Reply):
                case Refused() as refusal:
                    self.error = refusal.exception()
                case commands.Tally(size=size):
                    with open(fds[0], "rb", buffering=0) as file:
                        self._tally = Mapping(size, file.fileno(), writable=False)
                case commands.Upstream(losses=losses):
                    self.losses = losses
                case commands.Advised(advice=advice):
                    self._advise(advice)
                case commands.Redirecting(ports=ports):
                    self._note_redirecting(ports)
                case answer:
                    self.progress += 1
                    if not (waiter := self._waiting.popleft()).done():
                        waiter.set_result(answer)

    async def _live(self, process: int) -> None:
        writer = asyncio.create_task(self._write())
        try:
            try:
                await self._read()
            except TiledError as error:
                self.error = error
                self.kill()
            except ConnectionError:
                pass
            await ready(process)  # by then its queues are destroyed, and the card has let go
        finally:
            self.kill()
            self._process.wait()
            os.close(process)
            writer.cancel()
            await asyncio.wait([writer])
            self._link.close()
            self._has_ended = True
            while not self._queue.empty():
                for each in self._queue.get_nowait()[1]:
                    each.close()
            while self._waiting:
                if not (waiter := self._waiting.popleft()).done():
                    waiter.set_result(None)
