"""Sending through a daemon, and watching the wire."""

import socket
import struct
import threading
import time
from contextlib import contextmanager
from dataclasses import dataclass

from pyroute2.netlink import NLM_F_CREATE, NLM_F_REPLACE
from pyroute2.netlink.rtnl import RTM_NEWNEIGH, RTM_NEWROUTE
from pyroute2.netlink.rtnl.ndmsg import ndmsg
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from tests.routing.mirrored import show
from tests.support.daemon import PORT
from tests.support.waiting import wait_until
from tiled.abi.protocol import Route
from tiled.client import control
from tiled.host.netlink import Netlink
from tiled.routing.layout import RT_TABLE_MAIN, RTN_UNICAST
from tiled.routing.messages import encode
from tiled.routing.neighbours import NUD_PERMANENT

ETH_P_ALL, SO_TIMESTAMPNS = 3, 35
FAR = "198.51.100.7"


def family_of(address):
    return socket.AF_INET6 if ":" in address else socket.AF_INET


def mac_of(host, interface):
    return show(host, "link", "show", interface)[0]["address"]


def ask(daemon, address, source=None):
    """As `tiled route` does, once the mirror has caught up."""

    def answer():
        found = control.report(daemon.run_dir, Route(address, source))
        return found["reason"] != "mirror_behind" and found

    return wait_until(answer, timeout=60, what="the mirror")


@contextmanager
def tapped(host, interface):
    """A packet socket on that interface."""
    with host.socket(socket.AF_PACKET, socket.SOCK_RAW) as wire:
        wire.setsockopt(socket.SOL_SOCKET, SO_TIMESTAMPNS, 1)
        wire.bind((interface, ETH_P_ALL))
        yield wire


def frame_with(wire, payload):
    """The next that comes in. An ICMP error that goes out may quote the payload too."""
    while True:
        frame, (_, _, direction, *_) = wire.recvfrom(65536)
        if payload in frame and direction != socket.PACKET_OUTGOING:
            return frame


def received(channel, count):
    return [channel.recvfrom(timeout=20)[0] for _ in range(count)]


def echo_once(client, to, channel, payload=b"ping", timeout=20):
    """The client sends, the consumer answers. Returns where the answer came from."""
    client.sendto(payload, to)
    while (datagram := channel.recvfrom(timeout=timeout))[0] != payload:
        pass
    channel.sendto(payload, datagram[1])
    client.settimeout(timeout)
    while (answer := client.recvfrom(65536))[0] != payload:
        pass
    return answer[1][0]


def reach_fast_path(daemon, client, to, channel, timeout=20):
    """Wait until a request and its answer both take the fast path."""

    def both_fast():
        before = daemon.books()
        try:
            assert echo_once(client, to, channel, b"%d" % time.monotonic_ns(), 2) == to[0]
        except TimeoutError:
            return False
        after = daemon.settled_books()
        ways = after.rx_packets - before.rx_packets, after.tx_packets - before.tx_packets
        return ways == ({"fast": 1}, {"fast": 1})

    wait_until(both_fast, timeout, what=daemon.books)


def exchange_fast(daemon, client, to, channel, count=50, timeout=20):
    """That many requests and answers, every one on the fast path."""
    reach_fast_path(daemon, client, to, channel, timeout)

    def all_fast():  # a late event from setting up may still put the mirror behind for a moment
        before = daemon.settled_books()
        for number in range(count):
            assert echo_once(client, to, channel, b"%d." % number * number) == to[0]
        after = daemon.settled_books()
        assert after.rx_packets - before.rx_packets == {"fast": count}
        assert set(after.kernel_path_reasons - before.kernel_path_reasons) <= {"mirror_behind"}
        return after.tx_packets - before.tx_packets == {"fast": count}

    wait_until(all_fast, timeout, what=daemon.books)


def way_mac(number):
    return b"\x02\x01" + number.to_bytes(4)


@dataclass
class Changes:
    made: list  # when each way was asked of the kernel, in ns
    frames: list  # (when it reached the wire, its destination MAC)
    sent: int

    def delays(self):
        """For each change, the ns until the new way was used and the old one no longer."""
        first = {mac: when for when, mac in reversed(self.frames)}
        last = {mac: when for when, mac in self.frames}
        return [
            max(first[way_mac(way)], last[way_mac(way - 1)]) - self.made[way]
            for way in range(1, len(self.made))
        ]

    def strays(self):
        """Frames that left by a way that had never been right."""
        since = {way_mac(way): when for way, when in enumerate(self.made)}
        return [(when, mac) for when, mac in self.frames if when < since.get(mac, when + 1)]


def change_ways_under_traffic(rig, daemon, channel, routes):
    """Send to FAR while its gateway and that gateway's MAC change by turns, and `routes` other
    routes, which lie all around it and lead elsewhere, are added and removed."""
    centre = int.from_bytes(socket.inet_aton(FAR))
    others = (socket.inet_ntoa((centre ^ number).to_bytes(4)) for number in range(1, routes + 1))
    additions = [f"route add {other} via 192.0.2.12" for other in others]
    churn = daemon.file.with_name("churn")
    churn.write_text("\n".join(additions + [line.replace("add", "del") for line in additions]))
    rig.host.ip(f"neigh replace 192.0.2.12 lladdr 02:00:00:00:00:12 dev {rig.interface}")
    link = show(rig.host, "link", "show", rig.interface)[0]["ifindex"]
    changes, done = Changes([], [], 0), threading.Event()

    def change(netlink):
        way = len(changes.made)
        gateway, how = f"192.0.2.{10 + (way + 1) // 2 % 2}", NLM_F_CREATE | NLM_F_REPLACE
        entry = {"NDA_DST": gateway, "NDA_LLADDR": way_mac(way).hex(":")}
        neighbour = encode(ndmsg, entry, family=socket.AF_INET, ifindex=link, state=NUD_PERMANENT)
        fields = {"family": socket.AF_INET, "table": RT_TABLE_MAIN, "type": RTN_UNICAST}
        default = encode(rtmsg, {"RTA_GATEWAY": gateway}, **fields)
        changes.made.append(time.time_ns())
        netlink.request(RTM_NEWNEIGH, neighbour, how)
        netlink.request(RTM_NEWROUTE, default, how)  # every other time, it is the same

    def send():
        while not done.wait(0.0005):
            channel.sendto(b"onward", (FAR, PORT))
            changes.sent += 1

    def read_frame(wire):
        frame, control, _, _ = wire.recvmsg(2048, 64)
        seconds, nanoseconds = struct.unpack("qq", control[0][2])
        # Over veth, datagrams that the kernel path sent in one call arrive as one frame.
        changes.frames += [(seconds * 10**9 + nanoseconds, frame[:6])] * frame.count(b"onward")

    def watch_new_way(wire):
        count, deadline = 0, time.monotonic() + 20
        while count < 40:
            assert time.monotonic() < deadline, "the new way is not used"
            read_frame(wire)
            count += bool(changes.frames) and changes.frames[-1][1] == way_mac(
                len(changes.made) - 1
            )

    with rig.host.entered():
        netlink = Netlink()
    sender = threading.Thread(target=send)
    with netlink, tapped(rig.peer, rig.wire) as wire:
        change(netlink)
        wait_until(lambda: ask(daemon, FAR)["mac"] == way_mac(0).hex(":"))
        sender.start()
        try:
            watch_new_way(wire)
            with rig.host.popen("ip", "-batch", churn) as churner:
                while churner.poll() is None or len(changes.made) < 5:
                    change(netlink)
                    watch_new_way(wire)
            assert churner.returncode == 0
        finally:
            done.set()
            sender.join()
        while len(changes.frames) < changes.sent:
            read_frame(wire)
    return changes
