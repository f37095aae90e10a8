"""Serves the control socket. A connection carries one request; a consumer's then stays open."""

import asyncio
import logging
import math
import socket
from collections import Counter
from contextlib import closing
from typing import Any, Final, Protocol

from tiled.abi import protocol
from tiled.abi.protocol import Attach, Bind, Membership, Refused, Report
from tiled.errors import AccessDenied, InUse, ResourceError, TiledError
from tiled.shm.descriptor import Descriptor
from tiled.supervisor.links import PATIENCE_SECONDS, drive, ready, refuse_descriptors, reply
from tiled.supervisor.resources.limits import SPARE_FOR_REQUESTS
from tiled.supervisor.service import Service
from tiled.supervisor.serving import handlers, hosting, placing, showing, status
from tiled.supervisor.state import programs
from tiled.supervisor.state.access import Credentials
from tiled.supervisor.state.channels import names_an_interface
from tiled.supervisor.users import credentials_of
from tiled.words import counted

log = logging.getLogger("tiled")

SPARE_CONNECTIONS: Final = 64  # for each user, beyond its consumers
ACCEPTS_AT_ONCE: Final = 16


class Daemon(Protocol):
    service: Service

    async def status(self, audit: bool) -> dict[str, Any]: ...
    async def reload(self) -> dict[str, Any]: ...
    async def route(self, address: str, source: str | None) -> dict[str, Any]: ...
    async def follow_routes(self) -> object: ...


def _listen_at(abstract_name: str) -> socket.socket | None:
    with socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK) as listener:
        try:
            listener.bind(f"\0{abstract_name}")
        except OSError as error:
            log.warning("programs in a chroot cannot reach @%s: %s", abstract_name, error.strerror)
            return None
        listener.listen(1024)
        return listener.dup()


class ControlServer:
    def __init__(self, daemon: Daemon) -> None:
        self._daemon, self.refused = daemon, 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections: Counter[int] = Counter()
        self._accepting: list[asyncio.Task[None]] = []

    async def accept_from(
        self, listener: socket.socket | None, abstract_name: str | None = None
    ) -> None:
        """In place of any earlier ones. Programs in a chroot can still reach the abstract name."""
        while self._accepting:
            (task := self._accepting.pop()).cancel()
            await asyncio.wait([task])
        for each in filter(None, [listener, _listen_at(abstract_name) if abstract_name else None]):
            self._accepting.append(asyncio.create_task(self._accept(each)))

    async def hang_up(self) -> None:
        """Consumers keep their places, and wait for the next daemon."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _accept(self, listener: socket.socket) -> None:
        with listener:
            while True:
                await ready(listener)
                try:
                    for _ in range(ACCEPTS_AT_ONCE):
                        if Descriptor.held >= Descriptor.allowance + SPARE_FOR_REQUESTS:
                            await asyncio.sleep(0.01)  # it waits in the backlog
                            break
                        link = Descriptor(listener.accept()[0], beyond_allowance=math.inf)
                        self._tasks.add(task := asyncio.create_task(self._serve(link)))
                        task.add_done_callback(self._tasks.discard)
                except BlockingIOError:
                    pass
                except OSError as error:
                    log.error("cannot accept a control connection: %s", error)
                    await asyncio.sleep(0.1)

    async def _serve(self, held: Descriptor[socket.socket]) -> None:
        with closing(held):
            link, user = held.file, await credentials_of(held.file)
            self._connections[user.uid] += 1
            try:
                try:
                    await self._answer(link, user)
                except (TiledError, OSError) as error:
                    if not isinstance(error, TiledError):
                        if isinstance(error, ConnectionError | TimeoutError):
                            raise
                        error = ResourceError(f"the daemon could not do that: {error}")
                    self.refused += 1
                    log.debug("refused user %d, process %d: %s", user.uid, user.pid, error)
                    await reply(link, Refused.because(error))
            except (ConnectionError, TimeoutError):
                pass
            except Exception:
                log.exception("a request of user %d failed", user.uid)
            finally:
                self._connections[user.uid] -= 1

    async def _answer(self, link: socket.socket, user: Credentials) -> None:
        daemon, access = self._daemon, self._daemon.service.state.access
        limit = access.config.user_consumers + SPARE_CONNECTIONS
        if self._connections[user.uid] > limit and not user.is_admin:
            connections = counted(limit, "connection")
            raise InUse(f"user {user.uid} has {connections} to the daemon. Close some.")
        async with asyncio.timeout(PATIENCE_SECONDS):
            steps = protocol.receiving(link, protocol.MAX_REQUEST, protocol.MAX_REQUEST_FDS)
            body, fds = await drive(steps, link)
        refuse_descriptors(link)
        try:
            is_abstract = isinstance(link.getsockname(), bytes)
            kinds = protocol.SocketRequest if is_abstract else protocol.Request
            request = protocol.decode(body, kinds)
            if isinstance(request, protocol.Show):
                await showing.show(daemon.service, link, request, user, fds)
                return
            if (
                isinstance(request, Bind)
                and access.may_bind(user)
                and names_an_interface(request.keys)
            ):
                await daemon.follow_routes()
            if isinstance(request, Attach | Bind):
                await hosting.host(daemon.service, link, request, user, fds)
                return
        finally:
            protocol.close_all(fds)
        is_privileged = isinstance(request, protocol.Reload) or getattr(request, "audit", False)
        if is_privileged and not user.is_admin:
            raise AccessDenied("only root and the daemon's own user may do that. Use sudo.")
        if isinstance(request, protocol.Share):
            await handlers.share(daemon.service, link, request.channel, user)
            return
        if isinstance(request, protocol.Place):
            await placing.place(daemon.service, link, request, user)
            return
        if isinstance(request, protocol.Status):
            report = await daemon.status(request.audit)
        elif isinstance(request, Membership):
            access.check_bind(user)
            if names_an_interface({"groups": request.groups}):
                await daemon.follow_routes()
            report = await hosting.change_groups(daemon.service, request, user)
        elif isinstance(request, protocol.Find):
            found = programs.find(daemon.service.state, request)
            report = {"channel": found.config.name, "shards": found.config.shards} if found else {}
            if not request.port:
                report = {"ports": programs.configured_ports(daemon.service.state)}
        elif isinstance(request, protocol.Closed):
            await showing.sweep(daemon.service)
            report = {}
        elif isinstance(request, protocol.Firewall):
            report = await status.firewall(daemon.service, request.channel)
        elif isinstance(request, protocol.Reload):
            report = await daemon.reload()
        else:
            report = await daemon.route(request.address, request.source)
        await reply(link, Report(report))
