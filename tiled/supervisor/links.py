"""The control protocol's framing, on the supervisor's event loop."""

import asyncio
import socket
from collections.abc import Sequence
from contextlib import suppress
from typing import Final

from tiled.abi.protocol import Message, Result, Steps, sending

SO_PASSRIGHTS: Final = 83
PATIENCE_SECONDS: Final = 5.0  # for a request to come, or a reply to be taken


async def ready(link: socket.socket | int, *, to_write: bool = False) -> None:
    loop, fd = asyncio.get_running_loop(), link if isinstance(link, int) else link.fileno()
    event = asyncio.Event()
    (loop.add_writer if to_write else loop.add_reader)(fd, event.set)
    try:
        await event.wait()
    finally:
        (loop.remove_writer if to_write else loop.remove_reader)(fd)


async def drive(steps: Steps[Result], link: socket.socket, *, to_write: bool = False) -> Result:
    """Run `protocol.sending` or `protocol.receiving` to its end."""
    try:
        while True:
            try:
                is_congested = next(steps)
            except StopIteration as done:
                result: Result = done.value
                return result
            await (asyncio.sleep(0.005) if is_congested else ready(link, to_write=to_write))
    finally:
        steps.close()


async def reply(link: socket.socket, message: Message, fds: Sequence[int] = ()) -> None:
    async with asyncio.timeout(PATIENCE_SECONDS):
        await drive(sending(link, message, fds), link, to_write=True)


def refuse_descriptors(link: socket.socket) -> None:
    """Closing a descriptor that a stranger chose can block. Linux 6.16 lets us decline them."""
    with suppress(OSError):
        link.setsockopt(socket.SOL_SOCKET, SO_PASSRIGHTS, 0)
