"""Waiting for several channels at once, with no thread."""

import time
from array import array
from collections.abc import Iterable, Sequence
from typing import Final

from tiled.client.channel import Channel, port_of
from tiled.client.connection import deadline_after
from tiled.client.port import Port
from tiled.config.schema import MAX_TILES

LOOK_SECONDS: Final = 0.05  # between looks for an outage, while it spins


def sleep_on(ports: Sequence[Port], deadline: float, since: float, minimum: int = 1) -> bool:
    """Wait a while for one to have that many packets. False once the deadline has passed."""
    left = deadline - time.monotonic()
    longest = max(0.0, min(1.0, left, *[port.longest_sleep(since) for port in ports]))
    if not ports:
        time.sleep(longest)
        return left > 0
    sessions = array("q", [word for port in ports for word in (port.address, 0)])
    fds = array("q", bytes(8 * (1 + MAX_TILES) * len(ports)))
    places = (
        sessions.buffer_info()[0],
        len(ports),
        minimum,
        int(longest * 1e9),
        fds.buffer_info()[0],
    )
    if ports[0].calls.poll_doorbells(*places):
        is_down = [port.connection.notice_outage() for port in ports]
        if not any(is_down):  # the daemon closes doorbells first
            time.sleep(0.001)
    return left > 0


def wait(
    channels: Iterable[Channel], timeout: float | None = None, spin: float = 0.0
) -> list[Channel]:
    """Those on which a receive would not wait, as soon as there is one; none on time-out.

    It looks for `spin` seconds before it sleeps, and releases no batch.
    """
    ports = {channel: port_of(channel) for channel in channels}
    if not ports:
        raise ValueError("give at least one channel to wait for")
    deadline, since = deadline_after(timeout), time.monotonic()
    spin_until, in_time, next_look = min(deadline_after(spin), deadline), True, since
    while True:
        if (
            ready := [channel for channel, port in ports.items() if port.is_ready()]
        ) or not in_time:
            return ready
        if (now := time.monotonic()) >= spin_until:
            in_time = sleep_on([*ports.values()], deadline, since)
        elif now >= next_look:  # for an outage
            next_look = now + LOOK_SECONDS
            sleep_on([*ports.values()], now, since)
