"""What stands around the daemon's host: routers, containers, and plain sockets beside it."""

import socket
import struct
from contextlib import contextmanager, suppress
from socket import AF_INET, AF_INET6

from tests.routing.traffic import family_of
from tests.support.needs import need_tool
from tests.support.netns import Namespace
from tests.support.rig import PEER
from tests.support.waiting import wait_until

FAR = {AF_INET: "198.51.100.2", AF_INET6: "2001:db8:f::2"}
NARROW = 1280
MCAST_JOIN_GROUP = 42


@contextmanager
def behind_a_narrow_hop(rig):
    """The peer becomes a router, with a narrow link to the host that this yields."""
    with Namespace() as far:
        rig.peer.ip(
            f"link add hop mtu {NARROW} up type veth peer name far0 mtu {NARROW} netns {far.path}",
            "address add 198.51.100.1/24 dev hop",
            "address add 2001:db8:f::1/64 dev hop nodad",
        )
        far.ip(
            "link set far0 up",
            f"address add {FAR[AF_INET]}/24 dev far0",
            f"address add {FAR[AF_INET6]}/64 dev far0 nodad",
            "route add default via 198.51.100.1",
        )
        for name in "ipv4/ip_forward", "ipv6/conf/all/forwarding":
            rig.peer.sysctl(f"net/{name}", 1)
        rig.host.ip(*(f"route add default via {gateway}" for gateway in PEER.values()))
        wait_until(lambda: "fe80" in rig.peer.ip("address show dev hop"))
        yield far


@contextmanager
def container(rig, number=9):
    """On a macvlan over the served interface, which it calls by the same name."""
    with Namespace() as box:
        name = rig.interface
        rig.host.ip(f"link add box link {name} netns {box.path} type macvlan mode bridge")
        box.ip(
            f"link set box name {name} up",
            f"address add 192.0.2.{number}/24 dev {name}",
            f"address add 2001:db8::{number}/64 dev {name} nodad",
        )
        wait_until(lambda: "fe80" in box.ip(f"address show dev {name}"))
        yield box


def listener(host, interface, group, port, *, bound_to=None, joins=True):
    """As an ordinary multicast receiver makes it."""
    family = family_of(group)
    made = host.socket(family)
    try:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.bind((group if bound_to is None else bound_to, port))
        if joins:
            with host.entered():
                index = socket.if_nametoindex(interface)
            start = struct.pack("=I4xH" + ("2x" if family == AF_INET else "6x"), index, family)
            level = socket.IPPROTO_IP if family == AF_INET else socket.IPPROTO_IPV6
            request = (start + socket.inet_pton(family, group)).ljust(136, b"\0")
            made.setsockopt(level, MCAST_JOIN_GROUP, request)
    except OSError:
        made.close()
        raise
    return made


def shout(rig, payloads, to, port):
    """From the peer, to a group or a broadcast address."""
    with rig.peer.socket(family_of(to)) as sender:
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        sender.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, rig.wire.encode())
        for payload in payloads:
            sender.sendto(payload, (to, port))


def drain(end, quiet=0.2):
    """The payloads that a socket or a channel gets, until it falls quiet."""
    found = []
    if is_plain := isinstance(end, socket.socket):
        end.settimeout(quiet)
    with suppress(TimeoutError, BlockingIOError):
        while True:
            found.append(end.recv(65536) if is_plain else end.recvfrom(timeout=quiet)[0])
    return found


def expect(end, count):
    """Waits for that many payloads, however slow the host is. Any beyond them come too."""
    end.settimeout(20)
    return [end.recv(65536) for _ in range(count)] + drain(end, 0.05)


def nft(host, rules):
    host.run(need_tool("nft"), "-f", "-", input=rules)


def chain(hook, rules, kind="filter"):
    return f"table inet t {{ chain {hook} {{ type {kind} hook {hook} priority 0; {rules}; }}; }}\n"


def advice_of(daemon):
    return " ".join(each["text"] for each in daemon.status()["interfaces"][0]["advice"])
