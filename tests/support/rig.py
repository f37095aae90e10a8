"""Two hosts and a cable: the daemon's, and its peer's."""

import json
import socket
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.support.needs import need_tool
from tests.support.netns import Namespace
from tests.support.waiting import wait_until

HOST = {socket.AF_INET: "192.0.2.1", socket.AF_INET6: "2001:db8::1"}
PEER = {socket.AF_INET: "192.0.2.2", socket.AF_INET6: "2001:db8::2"}


def show_vlan_tags(host):
    """Else a veth receives by the kernel path wherever XDP cannot ask for a stripped tag."""
    for link in json.loads(host.run("ip", "-json", "link", "show", "type", "veth").stdout):
        if link:
            host.run(need_tool("ethtool"), "-K", link["ifname"], "rxvlan", "off")


@dataclass
class Rig:
    host: Namespace
    peer: Namespace
    interface: str  # on the host
    wire: str  # the cable's other end, on the peer
    settings: dict  # the keys of the daemon's [[interface]], other than its name
    environment: dict = field(default_factory=dict)  # what the daemon needs to see the card

    @property
    def path(self):
        """The path that ordinary packets take."""
        return "kernel" if self.settings["provider"] == "socket" else "fast"

    def bring_up(self, mtu=1500):
        ends = (self.host, self.interface, HOST), (self.peer, self.wire, PEER)
        for host, name, addresses in ends:
            host.ip(
                f"link set {name} mtu {mtu} up",
                f"address add {addresses[socket.AF_INET]}/24 dev {name}",
                f"address add {addresses[socket.AF_INET6]}/64 dev {name} nodad",
            )
        show_vlan_tags(self.host)
        for host, name, _ in ends:  # the kernel notices a carrier up to a second late
            wait_until(lambda h=host, n=name: "fe80" in h.ip(f"address show dev {n}"), what=name)
        return self


@contextmanager
def veth_rig(provider, *, queues=1, mtu=1500, **settings):
    with Namespace() as host, Namespace() as peer:
        counts = f"numrxqueues {queues} numtxqueues {queues}"
        host.ip(f"link add eth0 {counts} type veth peer name wire0 {counts} netns {peer.path}")
        yield Rig(host, peer, "eth0", "wire0", {"provider": provider, **settings}).bring_up(mtu)
