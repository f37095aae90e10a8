"""All the sockets of one tile, over that tile's pool."""

import ctypes
import errno
import mmap
import resource
import time
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from typing import Final, NamedTuple, TypeVar

from tiled.abi.frames import BORROWED, CHECKSUM_MAY_BE_UNFINISHED
from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.jit.layout import address_of, round_up
from tiled.providers.base import Needs, TileMemory, TileQueues
from tiled.providers.xdp.device import Device
from tiled.providers.xdp.geometry import Framing, mode_of_queue, shares_the_pool
from tiled.providers.xdp.layout import (
    JOINED_FRAMES,
    LEDGER_SHIFT,
    METADATA_ROOM,
    SENDER_SLOTS,
    Queues,
    SendMetadata,
    Socket,
)
from tiled.providers.xdp.modes import Mode
from tiled.providers.xdp.sockets import (
    COPY,
    TX_METADATA_LEN,
    UNALIGNED_CHUNKS,
    USE_SG,
    ZEROCOPY,
    XdpSocket,
)
from tiled.shm.mapping import Mapping, mib

FEWEST_CHUNKS: Final = 64  # that are worth a queue's while
RELEASE_SECONDS: Final = 3.0
RETRY_SECONDS: Final = 0.005

Result = TypeVar("Result")


def _once_released(attempt: Callable[[], Result], *busy: int) -> Result:
    """Retry while the error is one of `busy`.

    The kernel frees a dead worker's queues and pinned pages a moment after it has gone.
    """
    deadline = time.monotonic() + RELEASE_SECONDS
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


class Setup(NamedTuple):
    """What the tiles of one interface have in common."""

    devices: Sequence[Device]
    needs: Needs
    settings: InterfaceConfig
    mode: Mode
    framing: Framing


def _pages(start: int, end: int) -> range:
    """A socket registers whole pages."""
    return range(start & -mmap.PAGESIZE, round_up(end, mmap.PAGESIZE))


class TileSockets:
    """Tile n takes queue n of each device, which it also sends on, and every `tiles`th after.

    The provider's part of the pool has the buffers of the queues that do not share the pool, then
    those for sending. The sockets that share register everything from there on.
    """

    def __init__(self, stack: ExitStack, number: int, memory: TileMemory, setup: Setup) -> None:
        self._stack, self._number, self._memory, self._setup = stack, number, memory, setup
        devices, needs, tiles = setup.devices, setup.needs, setup.settings.tiles
        self.places = [Place(device, number) for device in devices] + [
            Place(device, queue)
            for device in devices
            for queue in range(number + tiles, device.queues.receive, tiles)
        ]
        self._records = (Socket * len(self.places))()
        self.ledger = (ctypes.c_uint8 * (memory.size >> LEDGER_SHIFT))()
        for chunk in memory.rx_chunks:
            self.ledger[(chunk - memory.pool) >> LEDGER_SHIFT] = 1
        self.record = Queues(
            pool=memory.pool,
            chunk_mask=-needs.stride,
            events=memory.events,
            sockets=address_of(self._records),
            socket_count=len(self.places),
            sender_count=len(devices),
            ledger=address_of(self.ledger) if setup.mode == "zero-copy" else 0,
        )
        self._make_buffers()
        self.sockets: list[XdpSocket] = []
        self._open_sockets()
        self.send_through([device.index for device in devices])
        fds = [xsk.record.fd for xsk in self.sockets]
        self.queues = TileQueues(address_of(self.record), fds, setup.framing.max_frame)

    def _make_buffers(self) -> None:
        record, needs, framing = self.record, self._setup.needs, self._setup.framing
        record.state.offloads_checksum = framing.checksums
        record.max_frame = framing.max_frame
        record.buffer_size = framing.send_buffer(needs.stride) * needs.stride
        record.send_area = self._memory.tx_area + needs.queue_chunks * needs.stride
        self._send_chunks = needs.tx_chunks - needs.queue_chunks
        record.spare_count = count = self._send_chunks * needs.stride // record.buffer_size
        first = record.send_area + METADATA_ROOM * framing.checksums
        frames = range(first, first + count * record.buffer_size, record.buffer_size)
        self._spare = (ctypes.c_int64 * count)(*reversed(frames))
        record.spare = address_of(self._spare)
        if framing.multi_buffer:
            self._joined = Mapping(JOINED_FRAMES * record.buffer_size)
            self._pieces_out = (ctypes.c_uint8 * count)()
            record.joined, record.pieces_out = self._joined.address, address_of(self._pieces_out)
            record.piece = needs.stride - SendMetadata.SIZE * framing.checksums

    def _open_sockets(self) -> None:
        """Pools that were sized for fewer queues are shared out among all that there are now."""
        memory, needs, tiles = self._memory, self._setup.needs, self._setup.settings.tiles
        mode = self._setup.mode
        apart = [place for place in self.places if not shares_the_pool(*place, mode, tiles)]
        each = needs.queue_chunks // max(len(apart), 1)
        sharing = [place for place in self.places if place not in apart or each < FEWEST_CHUNKS]
        if any(mode_of_queue(*place, mode) != mode for place in sharing):
            raise OSError(errno.ENOBUFS, "the pool has no chunks for the queues that XDP added")
        whole = _pages(self.record.send_area, memory.pool + memory.size)
        for place in self.places:
            if place in sharing:
                chunks = memory.rx_chunks[sharing.index(place) :: len(sharing)]
                self._open(place, chunks, whole, shares=True)
            else:
                start = memory.tx_area + apart.index(place) * each * needs.stride
                own = range(start, start + each * needs.stride, needs.stride)
                self._open(place, own, _pages(own.start, own.stop), shares=False)

    def _open(self, place: Place, chunks: Sequence[int], pages: range, *, shares: bool) -> None:
        (device, queue), framing = place, self._setup.framing
        owner = self.sockets[0] if self.sockets and shares else None
        record = self._records[len(self.sockets)]
        record.base, record.is_plain = pages.start, shares and not framing.multi_buffer
        record.zero_copy = mode_of_queue(*place, self._setup.mode) == "zero-copy"
        record.frame_flags = CHECKSUM_MAY_BE_UNFINISHED * device.known.unfinished_checksums
        record.frame_flags |= 0 if shares else BORROWED
        record.always_asks = record.zero_copy and framing.checksums and device.known.sums_by_session
        xsk = XdpSocket(self._stack, record)
        if not owner:
            self._pin(xsk, len(pages), f"tile {self._number} on {device.name}")
        sends = queue == self._number
        waiting = self._setup.settings.rx_depth if record.zero_copy else len(chunks)
        xsk.make_rings(chunks, waiting, self._send_chunks * sends)
        flags = (ZEROCOPY if record.zero_copy else COPY) | USE_SG * framing.multi_buffer
        try:
            _once_released(lambda: xsk.bind(device.index, queue, flags, owner), errno.EBUSY)
        except OSError as error:
            if error.errno != errno.EBUSY:
                raise
            raise ResourceError(
                f"queue {queue} of {device.name} has another program's AF_XDP socket. "
                'Stop that program (`ss --xdp -ap` lists it), or set provider = "socket".'
            ) from error
        if sends:
            xsk.add_sender(device.index, queue, self._send_chunks)
        self.sockets.append(xsk)

    def _pin(self, xsk: XdpSocket, size: int, whose: str) -> None:
        framing, limit = self._setup.framing, resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
        # An aligned piece must leave room for metadata, so a frame in a row would not do.
        flags = framing.checksums * (TX_METADATA_LEN | UNALIGNED_CHUNKS * framing.multi_buffer)
        worth_waiting = [errno.ENOBUFS] if self._memory.size <= limit else []
        try:
            _once_released(
                lambda: xsk.register(size, self._setup.needs.stride, flags), *worth_waiting
            )
        except OSError as error:
            if error.errno != errno.ENOBUFS:
                raise
            raise ResourceError(
                f"cannot pin the pool of {whose}: it needs {mib(self._memory.size)}, and the "
                f"locked-memory limit is {mib(limit)} for all of this user's pools. "
                "Set LimitMEMLOCK=infinity in the systemd unit (`ulimit -l unlimited` in a "
                "shell), or lower a channel's depth."
            ) from error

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
        sharing = (xsk for xsk in self.sockets if not xsk.record.frame_flags & BORROWED)
        return [chunk for xsk in sharing for chunk in xsk.chunks_in_rings(self._setup.needs.stride)]
