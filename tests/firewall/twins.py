"""Two hosts alike in all but this: one has channels where the other has plain sockets."""

import socket
import subprocess
from contextlib import ExitStack, contextmanager, suppress

from tests.neighbour.network import listener
from tests.routing.traffic import family_of, mac_of
from tests.support.daemon import running
from tests.support.needs import need_tool
from tests.support.providers import rig_for
from tests.support.rig import HOST, PEER, veth_rig
from tiled.abi.protocol import Firewall
from tiled.client import control
from tiled.host.netfilter import NETLINK_NETFILTER, NFGENMSG
from tiled.host.netlink import Netlink

LOCAL_PORTS = (9000, 9001, 9002)  # the last takes a stream while the rules change
FENCE_PORT = 9500
CLIENT_PORTS = {7000: 9000, 7001: 9001}  # and where each sends to
SERVICE_PORTS = (7002, 7003)
GROUPS = {4: "239.1.1.1", 6: "ff05::1:3"}  # that the host has joined
PEER_GROUPS = {4: "239.2.2.2", 6: "ff05::2:2"}
PEERS = [
    *("192.0.2.2", "192.0.2.3", "192.0.2.130", "198.51.100.2"),
    *("2001:db8::2", "2001:db8::3", "2001:db8:f::2"),
]
NAT_TARGET = {4: "192.0.2.77", 6: "2001:db8::77"}  # the peer's
NAT_SOURCE = {4: "192.0.2.9", 6: "2001:db8:9::9"}  # the host's
CT_FLUSH = 1 << 8 | 2
CHANNELS = [
    {"name": "9000", "ports": 9000},
    {"name": "9001", "ports": 9001, "groups": list(GROUPS.values()), "unicast": True},
    {"name": "9002", "ports": 9002},
    {"name": "fence", "ports": FENCE_PORT, "fast_path": True},
]


def decisions(daemon, channel=None):
    """By channel, once the tiles act on the rules as they are now."""
    report = control.report(daemon.run_dir, Firewall(channel))
    return {each["name"]: each["decisions"] for each in report["channels"]}


class Sockets:
    """One for each IP version that it has, used as one end."""

    def __init__(self, *sockets):
        self._sockets = {each.family: each for each in sockets}
        for each in sockets:
            each.setblocking(False)

    def send(self, payload, to):
        with suppress(OSError):  # a rule, or NAT to where it has no route
            self._sockets[family_of(to[0])].sendto(payload, to)

    def take(self):
        for each in self._sockets.values():
            with suppress(BlockingIOError):
                while True:
                    payload, source = each.recvfrom(100)
                    yield payload, source[:2]


class ChannelEnd:
    def __init__(self, channel):
        self.channel = channel

    def send(self, payload, to):
        self.channel.sendto(payload, to)
        self.channel.flush(20)  # so that both hosts' limits see one order

    def take(self):
        with suppress(TimeoutError):
            while True:
                payload, source = self.channel.recvfrom(timeout=0)
                yield bytes(payload), (source[0], source[1])


class Twin:
    def __init__(self, stack, rig):
        self.rig, self._stack = rig, stack
        self._wire_up()
        with rig.host.entered():
            self._conntrack = stack.enter_context(Netlink(NETLINK_NETFILTER))
        self.host_ends = {}
        self.peer_ends = {
            (address, port): Sockets(self._bound(rig.peer, address, port))
            for address in (*PEERS, *NAT_TARGET.values())
            for port in (*CLIENT_PORTS, *SERVICE_PORTS)
        }
        for group in PEER_GROUPS.values():
            joined = stack.enter_context(listener(rig.peer, rig.wire, group, 7004))
            self.peer_ends[group, 7004] = Sockets(joined)

    def _wire_up(self):
        """No rule can break it, since nothing is left to resolve."""
        rig = self.rig
        ours, theirs = mac_of(rig.host, rig.interface), mac_of(rig.peer, rig.wire)
        for address in (
            each for each in (*PEERS, *NAT_TARGET.values()) if each not in PEER.values()
        ):
            rig.peer.ip(f"address add {address} dev {rig.wire}")
        rig.host.ip(
            *(f"address add {each} dev lo" for each in NAT_SOURCE.values()),
            *(
                f"neigh replace {each} lladdr {theirs} dev {rig.interface}"
                for each in (*PEERS, *NAT_TARGET.values())
            ),
            *(f"route add default via {each}" for each in PEER.values()),
            f"route add 224.0.0.0/4 dev {rig.interface}",
        )
        rig.peer.ip(
            *(
                f"neigh replace {each} lladdr {ours} dev {rig.wire}"
                for each in (*HOST.values(), NAT_SOURCE[4])
            ),
            *(f"route add default via {each}" for each in HOST.values()),
        )

    def _bound(self, where, address, port):
        made = self._stack.enter_context(where.socket(family_of(address)))
        if made.family == socket.AF_INET6:
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        made.bind((address, port))
        return made

    def use_sockets(self):
        host, interface = self.rig.host, self.rig.interface
        for port in 9000, 9002:
            self.host_ends[port] = Sockets(
                *(self._bound(host, each, port) for each in ("0.0.0.0", "::"))
            )
        six = listener(host, interface, GROUPS[6], 9001, bound_to="::")
        four = listener(host, interface, GROUPS[4], 9001, bound_to="0.0.0.0")
        self.host_ends[9001] = Sockets(*map(self._stack.enter_context, (four, six)))

    def use_channels(self):
        self.daemon = self._stack.enter_context(running(self.rig, CHANNELS))
        for port in LOCAL_PORTS:
            self.host_ends[port] = ChannelEnd(
                self._stack.enter_context(self.daemon.attach(str(port)))
            )
        self._fence = self._stack.enter_context(self.daemon.attach("fence"))
        self.fences = 0

    def fence(self):
        """Wait until the tile has seen all that the peer has sent."""
        self.peer_ends[PEERS[0], 7003].send(b"", (HOST[socket.AF_INET], FENCE_PORT))
        self._fence.recvfrom(timeout=20)
        self.fences += 1

    def start_loading(self, program, text):
        arguments = ["-f", "-"] if program == "nft" else ["--wait"]
        loader = self.rig.host.popen(
            need_tool(program), *arguments, stdin=subprocess.PIPE, text=True
        )
        with loader.stdin:
            loader.stdin.write(text.replace("IFACE", self.rig.interface))
        return loader

    def forget_flows(self):
        self._conntrack.request(CT_FLUSH, NFGENMSG.pack(0))


@contextmanager
def twins(provider):
    """The one with sockets, and the one with channels."""
    with ExitStack() as stack:
        plain = Twin(stack, stack.enter_context(veth_rig("socket")))
        plain.use_sockets()
        ours = Twin(stack, stack.enter_context(rig_for(provider)))
        ours.use_channels()
        yield plain, ours
