"""What only a distribution's kernel can say of the xdp provider."""

import re
import socket
import subprocess
import time

import pytest

from tests.support.rig import HOST, veth_rig
from tests.xdp.opened import PORT, link_of, opened, unicast_rules
from tests.xdp.test_timestamps import monotonic_card
from tiled.providers.base import Steering
from tiled.providers.xdp import program
from tiled.providers.xdp.device import KERNEL

__all__ = ["monotonic_card"]

pytestmark = pytest.mark.vm
KTIME_GET_NS = 5


def test_queues_beyond_the_first_few_register_only_their_own_chunks():
    """The kernel keeps a record for each queue and each chunk that it registered."""

    if subprocess.run(["modprobe", "xsk_diag"]).returncode and KERNEL < (6, 12):
        pytest.skip("this kernel cannot list AF_XDP sockets")

    def registered(queues):
        with veth_rig("xdp", queues=queues) as rig, opened(rig.host, link_of(rig.host, "eth0")):
            listed = rig.host.run("ss", "--xdp", "--all", "--extended", "--oneline").stdout
        sizes = dict(re.findall(r"eth0:q(\d+) .*?umem\(id:\d+,size:(\d+)", listed))
        assert len(sizes) == queues, listed
        return sum(map(int, sizes.values()))

    assert registered(64) - registered(4) == 60 * 256 * 2048


def arrivals(mtu, sizes):
    """For each datagram: the time before it was sent, its frame's, and the time after.

    A veth offers the kernel's function for timestamps, but has no clock and no stamps.
    """
    if KERNEL < (6, 3):
        pytest.skip("needs Linux 6.3")
    with veth_rig("xdp", mtu=mtu) as rig, rig.peer.socket() as peer:
        link = link_of(rig.host, "eth0")
        rig.peer.run("ping", "-c1", HOST[socket.AF_INET])
        with opened(rig.host, link) as (card, [tile]):
            assert "receive timestamps" in card.offloads, card.advice
            card.steer(Steering(unicast_rules(link)))
            for size in sizes:
                before = time.time_ns()
                peer.sendto(b"x" * size, (HOST[socket.AF_INET], PORT))
                assert tile.collect(1)[0][42:] == b"x" * size
                yield before, tile.times[-1], time.time_ns()


def test_a_frame_that_the_driver_has_no_time_for_is_left_for_the_hosts(monotonic_card):
    assert [stamp for _, stamp, _ in arrivals(1500, [18, 1472])] == [None, None]


@pytest.mark.parametrize(("mtu", "sizes"), [(1500, [18, 1472]), (9000, [18, 8972])])
def test_the_cards_time_becomes_wall_time(monotonic_card, monkeypatch, mtu, sizes):
    def read_the_kernels_clock(self):
        self.call(KTIME_GET_NS)
        self.push(program.SHORT_KEY, program.R0)

    monkeypatch.setattr(program._Program, "read_time", read_the_kernels_clock)
    for before, stamp, after in arrivals(mtu, sizes):
        assert before - 1_000_000 < stamp < after + 1_000_000
