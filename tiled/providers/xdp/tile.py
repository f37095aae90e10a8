"""All the sockets of one tile, over that tile's pool."""

import ctypes
import errno
import resource
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Final, NamedTuple, TypeVar

from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.jit.layout import address_of
from tiled.providers.base import CHECKSUM_MAY_BE_UNFINISHED, Needs, TileMemory, TileQueues
from tiled.providers.xdp.device import Device
from tiled.providers.xdp.layout import LEDGER_SHIFT, SENDER_SLOTS, Queues, Socket
from tiled.providers.xdp.sockets import XdpSocket
from tiled.shm.mapping import mib

UNFINISHED_CHECKSUM_DRIVERS: Final = ("veth", "virtio_net")
RELEASE_SECONDS: Final = 3.0
RETRY_SECONDS: Final = 0.005

Result = TypeVar("Result")


def once_released(
    attempt: Callable[[], Result], *busy: int, seconds: float = RELEASE_SECONDS
) -> Result:
    """Retry while the error is one of `busy`.

    The kernel frees a dead worker's queues, link and pinned pages a moment after it has gone.
    """
    deadline = time.monotonic() + seconds
    while True:
        try:
            return attempt()
        except OSError as error:
            if error.errno not in busy or time.monotonic() > deadline:
                raise
        time.sleep(RETRY_SECONDS)


class Place(NamedTuple):
    """Where a socket is bound."""

    device: Device
    queue: int


class TileSockets:
    """Tile n takes queue n of each device, which it also sends on, and every `tiles`th after."""

    def __init__(
        self,
        stack: ExitStack,
        number: int,
        devices: Sequence[Device],
        memory: TileMemory,
        needs: Needs,
        settings: InterfaceConfig,
        bind_flags: int,
    ) -> None:
        self._memory, self._needs = memory, needs
        self.places = [Place(device, number) for device in devices] + [
            Place(device, queue)
            for device in devices
            for queue in range(number + settings.tiles, device.queues.receive, settings.tiles)
        ]
        self._records = (Socket * len(self.places))()
        self.sockets: list[XdpSocket] = []
        for index, place in enumerate(self.places):
            self._open(
                stack, place, memory.rx_chunks[index :: len(self.places)], bind_flags, number
            )

        send_chunks = [memory.tx_area + index * needs.stride for index in range(needs.tx_chunks)]
        self._spare = (ctypes.c_int64 * needs.tx_chunks)(*reversed(send_chunks))
        self.ledger = (ctypes.c_uint8 * (memory.size >> LEDGER_SHIFT))()
        for chunk in memory.rx_chunks:
            self.ledger[(chunk - memory.pool) >> LEDGER_SHIFT] = 1
        self.record = Queues(
            pool=memory.pool,
            chunk_mask=-needs.stride,
            events=memory.events,
            sockets=address_of(self._records),
            socket_count=len(self.sockets),
            sender_count=len(devices),
            ledger=address_of(self.ledger) if self.zero_copy else 0,
            spare=address_of(self._spare),
            spare_count=needs.tx_chunks,
            send_chunks=needs.tx_chunks,
        )
        self.send_through([device.index for device in devices])
        self.queues = TileQueues(address_of(self.record), [xsk.record.fd for xsk in self.sockets])

    def _open(
        self, stack: ExitStack, place: Place, chunks: Sequence[int], flags: int, tile: int
    ) -> None:
        device, queue = place
        owner = self.sockets[0] if self.sockets else None
        xsk = XdpSocket(stack, self._records[len(self.sockets)], self._memory.pool)
        if not owner:
            self._pin_pool(xsk, f"tile {tile} on {device.name}")
        xsk.make_rings(chunks, self._needs.tx_chunks if queue == tile else 0)
        try:
            once_released(lambda: xsk.bind(device.index, queue, flags, owner), errno.EBUSY)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            raise ResourceError(
                f"queue {queue} of {device.name} has another program's AF_XDP socket. "
                'Stop that program (`ss --xdp -ap` lists it), or set provider = "socket".'
            ) from error
        if queue == tile:
            xsk.add_sender(device.index, queue, self._needs.tx_chunks)
        if device.driver in UNFINISHED_CHECKSUM_DRIVERS:
            xsk.record.frame_flags = CHECKSUM_MAY_BE_UNFINISHED
        self.sockets.append(xsk)

    def _pin_pool(self, xsk: XdpSocket, whose: str) -> None:
        size, limit = self._memory.size, resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        worth_waiting = [errno.ENOBUFS] if size <= limit else []
        try:
            once_released(lambda: xsk.register_pool(size, self._needs.stride), *worth_waiting)
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            raise ResourceError(
                f"cannot pin the pool of {whose}: it needs {mib(size)}, and the "
                f"locked-memory limit is {mib(limit)} for all of this user's pools. "
                "Set LimitMEMLOCK=infinity in the systemd unit (`ulimit -l unlimited` in a "
                "shell), or lower a channel's depth."
            ) from error

    @property
    def zero_copy(self) -> bool:
        return any(xsk.record.zero_copy for xsk in self.sockets)

    def send_through(self, devices: Collection[int]) -> None:
        """Spread flows over these devices. With none, the tile goes on as it did."""
        senders = [
            address_of(self._records[index])
            for index in range(self.record.sender_count)
            if self.places[index].device.index in devices
        ]
        for slot in range(SENDER_SLOTS if senders else 0):
            self.record.senders[slot].store(senders[slot % len(senders)])

    def chunks_held(self) -> list[int]:
        if self.record.ledger:
            pool = self._memory.pool
            return [pool + (at << LEDGER_SHIFT) for at, held in enumerate(self.ledger) if held]
        return [chunk for xsk in self.sockets for chunk in xsk.chunks_in_rings(self._needs.stride)]
