"""How a mode lays frames out in chunks, how many chunks it needs, and what the kernel adds."""

import math
import mmap
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Final, NamedTuple

from tiled.abi.formats import ETHERNET, VLAN_TAG
from tiled.abi.frames import CHUNK_SLACK, MAX_BATCH
from tiled.config.schema import InterfaceConfig
from tiled.providers.xdp.device import Device
from tiled.providers.xdp.drivers import UNKNOWN
from tiled.providers.xdp.layout import (
    FRAMING,
    HEADROOM,
    LARGE_CHUNK,
    METADATA_ROOM,
    SMALL_CHUNK,
    Descriptor,
)
from tiled.providers.xdp.modes import Mode, zero_copy_mtu

# The first kernels that have:
MULTI_BUFFER: Final = (6, 6)
SEND_METADATA: Final = (6, 11)  # in its final form

MOST_PIECES: Final = 4  # of one frame
# The kernel keeps a record for each queue and each chunk that the queue could be given. So only
# the first few queues may be given any chunk of the pool; the others have buffers of their own.
SHARING_QUEUES: Final = 4
CHUNK_RECORD: Final = 128  # struct xdp_buff_xsk, at its largest
PAGE_RECORD: Final = 24  # the page's pointer, its kernel mapping and its DMA address
MAPS: Final = 3 << 20
SOCKET: Final = 32 << 10


class Framing(NamedTuple):
    max_frame: int  # the longest on the fast path
    multi_buffer: bool  # a frame may take several chunks
    checksums: bool  # the card, or whoever is behind it, finishes the UDP checksum

    def send_buffer(self, stride: int) -> int:
        """How many chunks hold one frame to send."""
        return math.ceil((METADATA_ROOM + self.max_frame + CHUNK_SLACK) / stride)


def _fits_a_chunk(device: Device, mode: Mode, stride: int) -> bool:
    if mode == "zero-copy":
        return device.mtu <= zero_copy_mtu(device, stride)
    return device.mtu + FRAMING <= stride - HEADROOM


def stride_for(devices: Sequence[Device], mode: Mode) -> int:
    fits = all(_fits_a_chunk(device, mode, SMALL_CHUNK) for device in devices)
    return SMALL_CHUNK if fits else LARGE_CHUNK


def _longest_unsplit(device: Device, mode: Mode) -> int:
    """Before Linux 6.6 a socket drops a frame that the driver spread over several buffers."""
    if device.kernel >= MULTI_BUFFER or mode != "copy":
        return LARGE_CHUNK
    return SMALL_CHUNK - HEADROOM if device.known is UNKNOWN else 3 << 10


def framing_for(devices: Sequence[Device], mode: Mode, stride: int) -> Framing:
    kernel, mtu = devices[0].kernel, max(device.mtu for device in devices)
    fits = all(_fits_a_chunk(device, mode, stride) for device in devices)
    multi_buffer = not fits and kernel >= MULTI_BUFFER
    if multi_buffer:
        longest = min(mtu + ETHERNET + VLAN_TAG, MOST_PIECES * LARGE_CHUNK - HEADROOM)
    else:
        longest = min(stride - HEADROOM, *(_longest_unsplit(device, mode) for device in devices))
    if mode == "zero-copy":  # with metadata, pieces must be unaligned, which a card may refuse
        sums = not multi_buffer and all(device.features.zero_copy_checksums for device in devices)
    else:
        sums = all(device.known.sums_copied_frames for device in devices)
    return Framing(longest, multi_buffer, sums and kernel >= SEND_METADATA)


def once_attached(device: Device, mode: Mode) -> Device:
    """As it is likely to be with our program on it."""
    queues, added = device.queues, os.sysconf("SC_NPROCESSORS_CONF")
    grows = device.known.adds_queues and mode != "generic" and not device.program
    if not grows or queues.receive + added > queues.most:
        return device
    more = replace(queues, receive=queues.receive + added, send=queues.send + added)
    return replace(device, queues=more, added_queues=added)


def mode_of_queue(device: Device, queue: int, mode: Mode) -> Mode:
    """A queue that goes with the program must not have zero copy. The kernel releases a socket
    after the program, virtnet_xsk_pool_disable then refuses the queue, and the driver's next use
    of the freed pool panics the host."""
    is_added = queue >= device.queues.receive - device.added_queues
    return "copy" if mode == "zero-copy" and is_added else mode


def shares_the_pool(device: Device, queue: int, mode: Mode, tiles: int) -> bool:
    return queue < max(SHARING_QUEUES, tiles) and mode_of_queue(device, queue, mode) == mode


def chunks_for_a_queue(device: Device, mode: Mode, settings: InterfaceConfig) -> int:
    """In zero copy the card keeps a ring's worth, however many frames wait for a stalled tile."""
    return settings.rx_depth + (device.ring + MAX_BATCH if mode == "zero-copy" else 0)


class Chunks(NamedTuple):
    """Of one tile."""

    shared: int  # for the queues that share the pool
    private: int  # for the others


def _sharing(devices: Sequence[Device], mode: Mode, tiles: int, tile: int) -> list[bool]:
    """For each of a tile's queues."""
    return [
        shares_the_pool(device, queue, mode, tiles)
        for device in devices
        for queue in range(tile, device.queues.receive, tiles)
    ]


def chunks_for(attached: Sequence[Device], mode: Mode, settings: InterfaceConfig) -> Chunks:
    """For the tile that needs the most."""
    each = max(chunks_for_a_queue(device, mode, settings) for device in attached)
    sharing = [_sharing(attached, mode, settings.tiles, tile) for tile in range(settings.tiles)]
    most = [max(flags.count(kind) for flags in sharing) for kind in (True, False)]
    return Chunks(each * most[0], each * most[1])


def kernel_memory(
    attached: Sequence[Device], mode: Mode, stride: int, settings: InterfaceConfig
) -> tuple[int, int]:
    """The bytes for a whole interface: a fixed part, and one for each chunk of a tile's pool."""
    tiles, chunks = settings.tiles, chunks_for(attached, mode, settings)
    sharing = sum(sum(_sharing(attached, mode, tiles, tile)) for tile in range(tiles))
    queues = sum(device.queues.receive for device in attached)
    pinning = math.ceil(PAGE_RECORD * stride / mmap.PAGESIZE)
    rings = (Descriptor.SIZE + 8) * (settings.rx_depth + settings.tx_depth)
    private = settings.tiles * chunks.private * (CHUNK_RECORD + pinning)
    per_chunk = sharing * CHUNK_RECORD + settings.tiles * pinning
    return MAPS + queues * (SOCKET + rings) + private, per_chunk
