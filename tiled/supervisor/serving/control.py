"""Serves the control socket. A connection carries one request; a consumer's then stays open."""

import asyncio
import logging
import os
import socket
from collections import Counter
from contextlib import ExitStack, suppress
from typing import Any, Final, Protocol

from tiled.abi import protocol
from tiled.abi.protocol import Attach, Attached, Bind, Message, Refused, Report
from tiled.errors import (
    AccessDenied,
    ChannelClosed,
    InUse,
    ProtocolError,
    ResourceError,
    TiledError,
)
from tiled.supervisor.binding import bind
from tiled.supervisor.consumers import Consumers, has_hung_up
from tiled.supervisor.links import drive, ready, refuse_descriptors
from tiled.supervisor.state.access import Peer
from tiled.supervisor.state.channel import Channel, Consumer

log = logging.getLogger("tiled")

PATIENCE_SECONDS: Final = 5.0  # for a request to come, or a reply to be taken
DRAIN_SECONDS: Final = 1.0  # for the sends of a consumer that has left
SPARE_CONNECTIONS: Final = 64  # for each user, beyond its consumers
ACCEPTS_AT_ONCE: Final = 16


class Daemon(Protocol):
    consumers: Consumers

    async def status(self, audit: bool) -> dict[str, Any]: ...
    async def reload(self) -> dict[str, Any]: ...
    async def route(self, address: str, source: str | None) -> dict[str, Any]: ...
    async def follow_routes(self) -> object: ...


class Control:
    def __init__(self, daemon: Daemon, folder_fd: int) -> None:
        self._daemon, self._folder_fd = daemon, folder_fd
        self.refused = 0
        self._tasks: set[asyncio.Task[None]] = set()
        self._connections: Counter[int] = Counter()
        self._listener = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._unlink()
        self._listener.bind(protocol.socket_path(folder_fd))
        os.chmod(protocol.SOCKET_NAME, 0o666, dir_fd=folder_fd)  # each request is checked instead
        self._listener.listen(1024)
        self._accepting = asyncio.create_task(self._accept())

    def _unlink(self) -> None:
        with suppress(FileNotFoundError):
            os.unlink(protocol.SOCKET_NAME, dir_fd=self._folder_fd)

    async def stop_listening(self) -> None:
        self._accepting.cancel()
        await asyncio.wait([self._accepting])
        self._unlink()
        self._listener.close()

    async def hang_up(self) -> None:
        """Consumers keep their accounts, and wait for the next daemon."""
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _accept(self) -> None:
        while True:
            await ready(self._listener)
            try:
                for _ in range(ACCEPTS_AT_ONCE):
                    task = asyncio.create_task(self._serve(self._listener.accept()[0]))
                    self._tasks.add(task)
                    task.add_done_callback(self._tasks.discard)
            except BlockingIOError:
                pass
            except OSError as error:
                log.error("cannot accept a control connection: %s", error)
                await asyncio.sleep(0.1)

    async def _serve(self, link: socket.socket) -> None:
        with link:
            peer = Peer.of(link)
            self._connections[peer.uid] += 1
            try:
                try:
                    await self._answer(link, peer)
                except (TiledError, OSError) as error:
                    if isinstance(error, ConnectionError | TimeoutError):
                        raise
                    if not isinstance(error, TiledError):
                        error = ResourceError(f"the daemon could not do that: {error}")
                    self.refused += 1
                    log.debug("refused user %d, process %d: %s", peer.uid, peer.pid, error)
                    await self._reply(link, Refused.because(error))
            except (ConnectionError, TimeoutError):
                pass
            except Exception:
                log.exception("a request of user %d failed", peer.uid)
            finally:
                self._connections[peer.uid] -= 1

    @staticmethod
    async def _reply(link: socket.socket, reply: Message, fds: list[int] | None = None) -> None:
        async with asyncio.timeout(PATIENCE_SECONDS):
            await drive(protocol.sending(link, reply, fds or []), link, to_write=True)

    async def _answer(self, link: socket.socket, peer: Peer) -> None:
        daemon = self._daemon
        limit = daemon.consumers.access.config.user_consumers + SPARE_CONNECTIONS
        if self._connections[peer.uid] > limit and not peer.is_admin:
            raise InUse(f"user {peer.uid} has {limit} connections to the daemon. Close some.")
        async with asyncio.timeout(PATIENCE_SECONDS):
            body, fds = await drive(protocol.receiving(link, protocol.MAX_REQUEST, 1), link)
        refuse_descriptors(link)
        try:
            request = protocol.decode(body, protocol.Request)
            if isinstance(request, Attach | Bind):
                admitted = await self._admit(request, peer, fds)
        finally:
            protocol.close_all(fds)
        if isinstance(request, Attach | Bind):
            await self._host(link, *admitted)
            return
        if (
            isinstance(request, protocol.Reload) or getattr(request, "audit", False)
        ) and not peer.is_admin:
            raise AccessDenied("only root and the daemon's own user may do that. Use sudo.")
        if isinstance(request, protocol.Status):
            report = await daemon.status(request.audit)
        elif isinstance(request, protocol.Reload):
            report = await daemon.reload()
        else:
            report = await daemon.route(request.address, request.source)
        await self._reply(link, Report(report))

    async def _admit(
        self, request: Attach | Bind, peer: Peer, fds: list[int]
    ) -> tuple[Channel, Consumer, bool]:
        consumers = self._daemon.consumers
        if request.resume is not None:
            if not fds:
                raise ProtocolError("a request to resume must bring its desk")
            if resumed := consumers.resume(request.resume, peer, fds[0]):
                return *resumed, True
        # One that has just been killed may still hold the name, the lane or the port.
        for channel, consumer in consumers:
            in_the_way = isinstance(request, Bind) or channel.config.name == request.channel
            if in_the_way and consumer.state == "attached" and has_hung_up(consumer):
                await self._see_off(channel, consumer)
        if isinstance(request, Attach):
            channel = consumers.find(request.channel, peer)
            return channel, consumers.attach(channel, request, peer), False

        consumers.access.check_bind(peer, ())
        if request.keys.get("interface"):
            await self._daemon.follow_routes()
        await consumers.channels.synced()  # so that workers have closed the ports that are free
        channel, keys = bind(consumers, request.keys, peer)
        try:
            attach = Attach(channel.config.name, shard=0)
            return channel, consumers.attach(channel, attach, peer, keys), False
        except BaseException:
            consumers.channels.commit([], [channel])
            raise

    async def _host(
        self, link: socket.socket, channel: Channel, consumer: Consumer, resumed: bool
    ) -> None:
        """Hand over the descriptors once the tiles are ready, and stay until it leaves."""
        consumers, config = self._daemon.consumers, channel.config
        try:
            with ExitStack() as closing:
                fds = consumers.connect(channel, consumer, closing)
                consumer.link = link
                await consumers.channels.synced()
                if consumer.state != "attached":
                    raise ChannelClosed(f"a reload has just changed {config.name!r}. Try again.")
                reply = Attached(
                    consumer.label.id, config.name, list(config.ports), config.address, resumed
                )
                await self._reply(link, reply, fds)
            await ready(link)  # it has nothing more to say, so anything at all is goodbye
        except Exception:
            consumers.release(channel, consumer)
            raise
        await self._see_off(channel, consumer)
        await consumers.channels.synced()

    async def _see_off(self, channel: Channel, consumer: Consumer) -> None:
        with suppress(TimeoutError):
            async with asyncio.timeout(DRAIN_SECONDS):
                while consumer.state == "attached" and consumer.has_unsent():
                    await asyncio.sleep(0.005)
        self._daemon.consumers.release(channel, consumer)
