"""Two hosts in the lab's guest, with a real driver's card and its cable between them."""

import json
import os
import subprocess
import termios
from contextlib import contextmanager
from dataclasses import dataclass

import pytest

from tests.support.netns import Namespace
from tests.support.rig import Rig
from tests.vm.cards import CARDS, PEER_DRIVER, macs_of
from tiled.providers.xdp.device import describe

PLUGGED_IN = tuple(os.environ.get("TILED_TEST_CARDS", "").split())
MONITOR = "/dev/ttyS1"  # QEMU's


@dataclass
class CardRig(Rig):
    card: str = ""

    def cable(self, plugged):
        with open(os.open(MONITOR, os.O_RDWR | os.O_NOCTTY), "wb", buffering=0) as monitor:
            modes = termios.tcgetattr(monitor)
            modes[3] &= ~termios.ECHO  # or QEMU would be told its own answers
            termios.tcsetattr(monitor, termios.TCSANOW, modes)
            monitor.write(f"set_link {self.card} {'on' if plugged else 'off'}\n".encode())


@contextmanager
def _lent(mac, host, name):
    links = json.loads(subprocess.check_output(["ip", "-j", "link"]))
    (own,) = (link["ifname"] for link in links if link["address"] == mac)
    subprocess.run(["ip", "link", "set", own, "netns", host.path, "name", name], check=True)
    try:
        yield
    finally:
        host.ip(f"link set {name} down", f"link set {name} netns 1 name {own}")


@contextmanager
def card_rig(card, *, mtu=1500, **settings):
    subprocess.run(["modprobe", "--all", CARDS[card].driver, PEER_DRIVER], check=True)
    ours, theirs = macs_of(card)
    with Namespace() as host, Namespace() as peer:
        with _lent(ours, host, "eth0"), _lent(theirs, peer, "wire0"):
            index = json.loads(host.run("ip", "-j", "link", "show", "eth0").stdout)[0]["ifindex"]
            with host.entered():
                if describe(index).queues.receive < settings.get("tiles", 1):
                    pytest.skip(f"{card} has too few queues")
            if card == "igb":  # QEMU's model makes IP fragments of what it should make datagrams
                host.run("ethtool", "-K", "eth0", "tx-udp-segmentation", "off")
                if settings.get("tiles", 1) > 1:  # it spreads UDP by address alone, unless told
                    host.run("ethtool", "-N", "eth0", "rx-flow-hash", "udp4", "sdfn")
            if card == "vmxnet3":  # XDP leaves LRO off, and QEMU's model then takes no jumbo frame
                for state in "off", "on":
                    host.run("ethtool", "-K", "eth0", "lro", state)
            settings = {"provider": "xdp", **settings}
            yield CardRig(host, peer, "eth0", "wire0", settings, card=card).bring_up(mtu)
