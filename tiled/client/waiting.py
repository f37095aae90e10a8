"""Waiting for several channels at once, with no thread."""

import select
import time
from collections.abc import Iterable, Sequence

from tiled.client.channel import Channel, port_of
from tiled.client.connection import deadline_after
from tiled.client.port import LONGEST_WAIT, Port


def sleep_on(ports: Sequence[Port], deadline: float, since: float, minimum: int = 1) -> bool:
    """Wait a while for one to have that many packets. False once the deadline has passed."""
    waiter, left = select.poll(), deadline - time.monotonic()
    longest = min(LONGEST_WAIT, left, *(port.arm(waiter, since, minimum) for port in ports))
    events = dict(waiter.poll(1000 * max(longest, 0.0)))
    for port in ports:
        port.disarm(events)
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
            next_look = now + LONGEST_WAIT / 20
            sleep_on([*ports.values()], now, since)
