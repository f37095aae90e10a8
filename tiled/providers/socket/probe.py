"""What a tile with only kernel sockets needs. It works anywhere."""

from tiled.config import InterfaceConfig
from tiled.providers.base import CHUNK_SLACK, Link, Needs
from tiled.shm.rings import odd_stride

LARGEST_FRAME = 9216  # a channel with larger datagrams gets copy rings


def needs_for(max_frame: int) -> Needs:
    max_frame = min(max_frame, LARGEST_FRAME)
    return Needs(odd_stride(max_frame + CHUNK_SLACK), max_frame, 0, 0, pins_memory=False)


def probe(link: Link, settings: InterfaceConfig) -> Needs:
    return needs_for(link.mtu + 14)


def upstream(link: Link) -> dict[str, int]:
    return {}  # the supervisor holds the sockets, and reads their drops
