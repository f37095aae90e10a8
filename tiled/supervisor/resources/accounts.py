"""Makes what a consumer is given: its account, its desk, its doorbells and their descriptors."""

import fcntl
import os
import socket
import time
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from typing import Any

from tiled.abi import layout
from tiled.abi.layout import ConsumerStatus, Ring, TileStatus
from tiled.abi.protocol import Role
from tiled.shm import rings
from tiled.shm.mapping import Mapping
from tiled.shm.segment import ShmSegment
from tiled.supervisor.links import refuse_descriptors
from tiled.supervisor.resources.labels import AccountLabel
from tiled.supervisor.resources.memory import Memory
from tiled.supervisor.state.access import Peer
from tiled.supervisor.state.channel import Channel, Consumer
from tiled.supervisor.state.lanes import Lane


def sends(role: Role) -> bool:
    return role in ("consumer", "sender")


def control_size(channel: Channel, role: Role) -> int:
    return rings.control_size(len(channel.tiles) if sends(role) else 0, layout.SEND_RING_SIZE)


def identity_of(fd: int) -> tuple[int, int]:
    facts = os.fstat(fd)
    return facts.st_dev, facts.st_ino


def open_account(
    memory: Memory,
    channel: Channel,
    lanes: list[Lane],
    role: Role,
    name: str | None,
    peer: Peer,
    cursors: Sequence[int] = (),
    bound: dict[str, Any] | None = None,
) -> Consumer:
    """With no `cursors`, it starts with the next packet."""
    tiles = channel.tiles if sends(role) else []

    def fill(address: int) -> None:
        account = ConsumerStatus.at(address)
        account.tiles, account.rings = len(tiles), sum(len(lane.rings) for lane in lanes)
        account.has_cursor, account.max_datagram = (
            role == "consumer",
            channel.config.max_datagram or 0,
        )
        account.send_ring_size = layout.SEND_RING_SIZE if tiles else 0
        account.control_stride = rings.control_stride(account.send_ring_size)
        for index, tile in enumerate(tiles):
            mine = TileStatus.at(address + ConsumerStatus.SIZE, index)
            mine.first_sibling, mine.siblings = index - tile.number, tile.plan.settings.tiles
            mine.cursor.store(cursors[index] if cursors else -1)

    with ExitStack() as undo:
        desk = rings.make_control_block(control_size(channel, role))
        undo.callback(os.close, desk)
        label = AccountLabel(
            id=os.urandom(8).hex(),
            made=time.monotonic_ns(),
            channel=channel.config.name,
            lanes=tuple(lane.token for lane in lanes),
            tiles=tuple(tile.key for tile in tiles),
            role=role,
            name=name,
            uid=peer.uid,
            pid=peer.pid,
            groups=tuple(sorted(peer.groups)),
            desk=identity_of(desk),
            bound=bound,
        )
        mapped = Mapping(os.fstat(desk).st_size, desk, writable=False)
        account = memory.make(
            layout.ACCOUNT, ConsumerStatus.SIZE + len(tiles) * TileStatus.SIZE, label, fill
        )
        undo.pop_all()
    return Consumer(label, account, lanes, "attached", (desk, mapped))


def hand_out(consumer: Consumer, closing: ExitStack) -> list[int]:
    """Give it doorbells, and return its descriptors in the order of `Attached`."""

    def own(fd: int) -> int:
        closing.callback(os.close, fd)
        return fd

    def held(segment: ShmSegment) -> int:
        fd = own(segment.open())
        with suppress(BlockingIOError):  # another reader's lock will do as well
            fcntl.flock(fd, fcntl.LOCK_SH | fcntl.LOCK_NB)
        return fd

    assert consumer.desk is not None
    fds = [held(consumer.account), own(os.dup(consumer.desk[0]))]
    for _ in consumer.label.tiles:
        # Unlike an eventfd, a socket can be told not to block in each call, whatever the
        # consumer does to its own end.
        ours, theirs = socket.socketpair()
        refuse_descriptors(ours)
        consumer.doorbells.append(ours)
        fds.append(own(theirs.detach()))
    for lane in consumer.lanes:
        for tile, ring in lane.rings.items():
            fds.append(held(ring))
            if not Ring.at(ring.address).stride:
                fds.append(own(tile.pool.open()))
    return fds


def take_back(consumer: Consumer) -> None:
    """Close our ends, and so tell a consumer that is still there."""
    while consumer.doorbells:
        consumer.doorbells.pop().close()
    if consumer.desk:
        os.close(consumer.desk[0])
        consumer.desk[1].close()
        consumer.desk = None
    if consumer.link:
        consumer.link.shutdown(socket.SHUT_RD)  # ends the task that serves it
        consumer.link = None
