"""Breaks the card under a running daemon, and sees the fast path come back."""

import time

from tests.mlx5.bench import PORT, V4
from tests.support.rig import HOST
from tests.support.waiting import wait_until
from tiled import KERNEL_PATH
from tiled.providers.mlx5.layout import SYNDROMES


def _event(name):
    return lambda nic: nic.fatal_event(name=name)


def _syndrome(direction, code):
    return lambda nic: nic.fail_request(direction=direction, syndrome=code, within=3)


def _remove_and_restore(nic):
    nic.remove()
    time.sleep(0.3)  # long enough for a worker to start without the card
    nic.restore()


def _pull_the_cable(nic):
    nic.cable(plugged=False)
    nic.cable(plugged=True)


FAULTS = {  # the name that log and metric must give it, and how to cause it
    "receive protection": ("local_protection_error", _syndrome("receives", 4)),
    "receive flushed": ("request_flushed", _syndrome("receives", 5)),
    **{f"send {name}": (name, _syndrome("sends", code)) for code, name in SYNDROMES.items()},
    "completion queue": ("completion_queue_error", _event("cq_error")),
    "queue pair": ("queue_pair_fatal", _event("qp_fatal")),
    "queue pair request": ("queue_pair_request_error", _event("qp_request_error")),
    "queue pair access": ("queue_pair_access_error", _event("qp_access_error")),
    "work queue": ("work_queue_fatal", _event("wq_fatal")),
    "device": ("device_fatal", _event("device_fatal")),
    "removal": ("device_removed", _remove_and_restore),
    "cable": ("port_up", _pull_the_cable),
}


def counted(daemon, event):
    return sum(tile["events"][event] for tile in daemon.status()["tiles"])


class Echo:
    """One client, and a consumer that stays attached throughout."""

    def __init__(self, rig, channel, client):
        self.nic, self.channel, self.client, self.number = rig.nic, channel, client, 0
        client.settimeout(0.05)

    def paths(self):
        """Echo one datagram. Whether each direction took the fast path; None if it was lost."""
        self.number += 1
        payload, before = b"%d" % self.number, self.nic.counters()["sent"]
        self.client.sendto(payload, (HOST[V4], PORT))
        try:
            while batch := self.channel.recv_batch(1, timeout=0.05):
                if batch.payloads() == [payload]:
                    came_fast = not batch.flags[0] & KERNEL_PATH
                    self.channel.sendto(payload, batch.source(0), timeout=0.05)
                    while self.client.recv(99) != payload:
                        pass
                    return came_fast, self.nic.counters()["sent"] > before
        except TimeoutError:
            pass
        return None

    def is_fast(self):
        return self.paths() == (True, True)


def seconds_to_recover(daemon, echo, fault):
    """From the fault to the first echo, after it was counted, that is fast both ways."""
    event, cause = FAULTS[fault]
    wait_until(echo.is_fast, what="the fast path")
    before, worker = counted(daemon, event), daemon.worker_pid()
    began = time.monotonic()
    cause(echo.nic)

    def is_noticed():
        echo.paths()  # a request can fail only if there is one
        replaced = fault == "cable" or daemon.worker_pid() != worker
        return counted(daemon, event) > before and replaced

    wait_until(is_noticed, what=event)
    wait_until(echo.is_fast, what="the fast path again")
    return time.monotonic() - began
