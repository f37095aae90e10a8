"""When the card's timestamps cannot be had. tests/vm/test_xdp.py has the cases where they can."""

import errno
import fcntl
import time
from contextlib import ExitStack
from dataclasses import replace

import pytest

from tests.support.rig import veth_rig
from tests.xdp.opened import link_of, opened
from tiled.providers.clock import CardClock
from tiled.providers.xdp import btf, device, timestamps
from tiled.providers.xdp.device import Device
from tiled.providers.xdp.drivers import DRIVERS
from tiled.providers.xdp.features import Features


@pytest.fixture
def monotonic_card(monkeypatch):
    clock = CardClock(time.monotonic_ns, timestamps.NANOSECOND_KHZ)
    monkeypatch.setattr(timestamps, "open_clock", lambda stack, device: clock)


def test_a_kernel_that_refuses_the_stamping_program_costs_only_the_stamps(
    monotonic_card, monkeypatch
):
    real = btf.function_id  # 1 is a type, and no function
    monkeypatch.setattr(btf, "function_id", lambda name: 1 if name == btf.TIMESTAMP else real(name))
    with veth_rig("xdp") as rig, opened(rig.host, link_of(rig.host, "eth0")) as (card, _):
        assert (card.mode, "receive timestamps" in card.offloads) == ("copy", False)
        assert "timestamps on eth0 are the host's, since the kernel says" in card.advice[0].text


def test_a_card_whose_stamps_cannot_be_used_gets_the_cure():
    card = Device("eth0", 2, "ice", clock=4000)
    assert [each.cure for each in timestamps.obstacles(card)] == ["hwstamp_ctl -i eth0 -r 1"]
    told = replace(card, stamps_all=True)
    assert [each.cure for each in timestamps.obstacles(told)] == ["chmod a+r /dev/ptp4000"]
    assert timestamps.open_clock(ExitStack(), told) is None
    assert not list(timestamps.obstacles(Device("eth0", 2, "igb")))


@pytest.mark.parametrize("code", [errno.EIO, errno.EPERM])
def test_a_driver_that_will_not_say_whether_it_stamps_is_still_served(monkeypatch, code):
    def ioctl(control, request, argument, real=fcntl.ioctl):
        if request == device.SIOCGHWTSTAMP:
            raise OSError(code, "PTP is not ready")
        return real(control, request, argument)

    monkeypatch.setattr(fcntl, "ioctl", ioctl)
    monkeypatch.setattr(
        device, "read_features", lambda index: Features(True, True, False, timestamps=True)
    )
    monkeypatch.setitem(DRIVERS, "veth", DRIVERS["veth"]._replace(has_clock=True))
    with veth_rig("xdp") as rig, opened(rig.host, link_of(rig.host, "eth0")) as (card, _):
        assert card.mode == "copy"


def test_a_clock_that_cannot_be_read_is_found_out_before_it_is_relied_on(monkeypatch):
    monkeypatch.setattr(timestamps, "obstacles", lambda device: ())
    monkeypatch.setattr(timestamps, "_clock_file", lambda device: "/dev/null")
    with ExitStack() as stack, pytest.raises(OSError):  # which costs only the stamps
        timestamps.open_clock(stack, Device("eth0", 2, "gve", clock=0))
