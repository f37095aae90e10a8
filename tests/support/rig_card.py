"""Two hosts in the lab's guest, with a real driver's card and its cable between them."""

import json
import os
import subprocess
import termios
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

import pytest

from tests.card.profiles import LAB_PROFILES
from tests.support.netns import Namespace
from tests.support.rig import HOST, Rig
from tests.support.waiting import wait_until
from tests.vm.cards import CARDS, macs_of
from tiled.providers.xdp.device import describe

PLUGGED_IN = tuple(os.environ.get("TILED_TEST_CARDS", "").split())
MODELS = tuple(card for card in PLUGGED_IN if card in LAB_PROFILES)
MONITOR = "/dev/ttyS1"  # QEMU's
MLX5_DRIVER = Path("/sys/bus/pci/drivers/mlx5_core")


class Model:
    """Each method of `tests.connectx.orders.Orders` is one here too, with keyword arguments."""

    def __init__(self, card):
        def port():
            names = Path("/sys/class/virtio-ports").glob("*/name")
            return next(
                (each.parent.name for each in names if each.read_text().strip() == card), None
            )

        subprocess.run(["modprobe", "--all", "virtio_console", "mlx5_ib"], check=True)
        self.profile, self._port = LAB_PROFILES[card], f"/dev/{wait_until(port)}"

    def __getattr__(self, name):
        if name.startswith("_"):
            raise AttributeError(name)

        def order(**arguments):
            with open(self._port, "r+b", buffering=0) as port:
                port.write(json.dumps([name, arguments]).encode() + b"\n")
                with open(port.fileno(), "rb", closefd=False) as answers:
                    return json.loads(answers.readline())

        return order


def _name_of(mac):
    links = json.loads(subprocess.check_output(["ip", "-j", "link"]))
    return next((link["ifname"] for link in links if link["address"] == mac), None)


def _lend(mac, host, name):
    own = wait_until(lambda: _name_of(mac), 60, f"the interface {mac}")
    subprocess.run(["ip", "link", "set", own, "netns", host.path, "name", name], check=True)


@contextmanager
def _lent(mac, host, name):
    _lend(mac, host, name)
    try:
        yield
    finally:
        spare = "card" + mac[-5:].replace(":", "")
        host.ip(f"address flush dev {name}", f"link set {name} down")
        host.ip(f"link set {name} netns 1 name {spare}")


@dataclass
class CardRig(Rig):
    card: str = ""
    nic: Model | None = None  # for a ConnectX

    def cable(self, plugged):
        if self.nic:
            return self.nic.cable(plugged=plugged)
        with open(os.open(MONITOR, os.O_RDWR | os.O_NOCTTY), "wb", buffering=0) as monitor:
            modes = termios.tcgetattr(monitor)
            modes[3] &= ~termios.ECHO  # or QEMU would be told its own answers
            termios.tcsetattr(monitor, termios.TCSANOW, modes)
            monitor.write(f"set_link {self.card} {'on' if plugged else 'off'}\n".encode())

    @contextmanager
    def unbound(self):
        """A ConnectX has no driver meanwhile. Then its interface is set up as it was."""
        about = self.host.run("ethtool", "-i", self.interface).stdout
        function = about.partition("bus-info: ")[2].split()[0]
        (MLX5_DRIVER / "unbind").write_text(function)
        try:
            yield
        finally:
            (MLX5_DRIVER / "bind").write_text(function)
            self._set_up_again()

    def _set_up_again(self):
        _lend(macs_of(self.card)[0], self.host, self.interface)
        self.peer.ip(f"address flush dev {self.wire} scope global")
        self.bring_up()

    def reset_firmware(self):
        """Returns once the driver has recovered. Some kernels make the interface anew for that."""
        self.nic.reset_firmware()
        mac = macs_of(self.card)[0]
        wait_until(
            lambda: self.nic.objects().get("sq", 0) > 1 or _name_of(mac), 300, "the recovery"
        )
        if _name_of(mac):
            self._set_up_again()


def _prepare(card, host, tiles):
    index = json.loads(host.run("ip", "-j", "link", "show", "eth0").stdout)[0]["ifindex"]
    with host.entered():
        if describe(index).queues.receive < tiles:
            pytest.skip(f"{card} has too few queues")
    if card == "igb":  # QEMU's model makes IP fragments of what it should make datagrams
        host.run("ethtool", "-K", "eth0", "tx-udp-segmentation", "off")
        if tiles > 1:  # it spreads UDP by address alone, unless told
            host.run("ethtool", "-N", "eth0", "rx-flow-hash", "udp4", "sdfn")
    if card == "vmxnet3":  # XDP leaves LRO off, and QEMU's model then takes no jumbo frame
        for state in "off", "on":
            host.run("ethtool", "-K", "eth0", "lro", state)


@contextmanager
def card_rig(card, *, mtu=1500, host=None, **settings):
    """At its end, neither the kernel nor a model may have had a complaint."""
    subprocess.run(["modprobe", "--all", CARDS[card].driver, CARDS[card].peer_driver], check=True)
    (ours, theirs), nic = macs_of(card), Model(card) if card in MODELS else None
    settings = {"provider": "xdp", **settings}
    with nullcontext(host) if host else Namespace() as host, Namespace() as peer:
        with _lent(theirs, peer, "wire0"), _lent(ours, host, "eth0"):
            _prepare(card, host, settings.get("tiles", 1) * (settings["provider"] == "xdp"))
            rig = CardRig(host, peer, "eth0", "wire0", settings, card=card, nic=nic).bring_up(mtu)
            for address in (
                HOST.values() if nic else ()
            ):  # or packets overtake those that wait for ARP
                peer.run("ping", "-c1", "-w20", address)
            yield rig
    said = subprocess.check_output(["dmesg", "--read-clear"], text=True)
    assert "WARNING:" not in said and "BUG:" not in said, said
    assert not (objections := nic and nic.objections()), objections
