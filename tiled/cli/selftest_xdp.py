"""tiled selftest --peer: a private daemon serves the interface, while the host pings a peer."""

import os
import select
import socket
import struct
import time
from collections.abc import Iterator
from contextlib import ExitStack
from typing import Final

from tiled.abi import formats as f
from tiled.client.embedded import embedded
from tiled.config.schema import XdpMode
from tiled.errors import BadAddress, ResourceError
from tiled.providers.base import Advice, Link, Outcome
from tiled.providers.xdp.device import devices_of

PINGS: Final = 5
ANSWER_SECONDS: Final = 1.0
LINK_SECONDS: Final = 20.0  # a driver may reset the card, and negotiate its link again
SMALL: Final = 56
CLOSED_PORT: Final = 33434  # traceroute's
ICMP: Final = struct.Struct("!BBHHH")  # type, code, checksum, identifier, sequence
ECHO, ECHO_REPLY, UNREACHABLE = {False: 8, True: 128}, {False: 0, True: 129}, {False: 3, True: 1}
PORT_UNREACHABLE: Final = {False: 3, True: 4}  # these four by whether it is IPv6


class _Peer:
    """Asked by ICMP, through the kernel."""

    def __init__(self, stack: ExitStack, link: Link, address: str) -> None:
        try:
            found = socket.getaddrinfo(address, 0, flags=socket.AI_NUMERICHOST)[0]
        except (socket.gaierror, UnicodeError):
            raise BadAddress(f"the peer {address!r} is not an IP address.") from None
        self.family, self._to = found[0], found[4]
        self._six = self.family == socket.AF_INET6
        self.largest = link.mtu - (f.IPV6 if self._six else f.IPV4) - ICMP.size
        protocol = socket.IPPROTO_ICMPV6 if self._six else socket.IPPROTO_ICMP
        try:
            self._socket = stack.enter_context(
                socket.socket(self.family, socket.SOCK_RAW, protocol)
            )
        except PermissionError:
            raise ResourceError("the self-test needs CAP_NET_RAW, as the daemon does.") from None
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(link.name))
        self._sequence = 0

    def _messages(self) -> Iterator[bytes]:
        deadline = time.monotonic() + ANSWER_SECONDS
        while select.select([self._socket], [], [], max(deadline - time.monotonic(), 0))[0]:
            packet = self._socket.recv(1 << 16)
            yield packet if self._six else packet[4 * (packet[0] & 0xF) :]

    def ping(self, size: int) -> bool:
        self._sequence += 1
        names, payload = (os.getpid() & 0xFFFF, self._sequence), os.urandom(size)
        unsummed = ICMP.pack(ECHO[self._six], 0, 0, *names) + payload + bytes(size % 2)
        checksum = -int.from_bytes(unsummed) % 0xFFFF  # the kernel does IPv6's own
        request = ICMP.pack(ECHO[self._six], 0, checksum, *names) + payload
        try:
            self._socket.sendto(request, self._to)
        except OSError:  # no route while the link is down
            time.sleep(ANSWER_SECONDS)
            return False
        reply = ECHO_REPLY[self._six]
        return any(each[0] == reply and each[4:] == request[4:] for each in self._messages())

    def refuses(self, port: int) -> bool:
        """Whether it says that a datagram from this port found nobody, and so was sound."""
        ports, kind = struct.pack("!HH", port, CLOSED_PORT), UNREACHABLE[self._six]
        head, udp = bytes([kind, PORT_UNREACHABLE[self._six]]), f.IPV6 if self._six else f.IPV4
        found = ((each[:2], each[ICMP.size + udp :][:4]) for each in self._messages())
        return (head, ports) in found

    def check(self, when: str) -> Outcome:
        began = time.monotonic()
        while not self.ping(SMALL):
            if time.monotonic() - began > LINK_SECONDS:
                return Outcome(when, "FAILED", f"no ping was answered for {LINK_SECONDS:g} s")
        waited = time.monotonic() - began
        small, full = (sum(self.ping(size) for _ in range(PINGS)) for size in (SMALL, self.largest))
        detail = f"of {PINGS} pings each, {small} small and {full} full-size were answered"
        detail += f", after {waited:.0f} s without" if waited > ANSWER_SECONDS else ""
        return Outcome(when, "ok" if small == full == PINGS else "FAILED", detail)


class XdpSelfTest:
    def __init__(self, stack: ExitStack, link: Link, address: str, mode: XdpMode) -> None:
        self._address, self._peer = address, _Peer(stack, link, address)
        self._before = self._peer.check("before")
        if self._before.result != "ok":
            raise ResourceError(
                f"{address} will not do as the peer: even without tiled, {self._before.detail}. "
                f"Name a host behind {link.name} that answers pings at an MTU of {link.mtu}."
            )
        interface = {"name": link.name, "provider": "xdp", "xdp_mode": mode}
        self._daemon = stack.enter_context(embedded({"interface": [interface]}))
        self._name, served = link.name, self._daemon.status()["interfaces"][0]
        self.facts = {
            "driver": ", ".join(dict.fromkeys(device.driver for device in devices_of(link))),
            "interface": f"{link.name}, MTU {link.mtu}",
            "mode": served["mode"],
            "offloads": ", ".join(served["offloads"]) or "none",
            "advice": " ".join(str(Advice(**each)) for each in served["advice"]) or "none",
        }

    def _sent_fast(self) -> int:
        return sum(tile["tx_packets"]["fast"] for tile in self._daemon.status()["tiles"])

    def _path(self, check: str, size: int) -> Outcome:
        """The first datagram may wait for the route, and a peer limits its ICMP errors."""
        with self._daemon.bind(interface=self._name) as channel:
            for _ in range(PINGS):
                before = self._sent_fast()
                channel.sendto(bytes(size), (self._address, CLOSED_PORT))
                arrived = self._peer.refuses(channel.getsockname()[1])
                path = "fast" if self._sent_fast() > before else "kernel"
                if arrived and path == "fast":
                    break
        sent = f"a datagram of {size} bytes took the {path} path"
        if arrived:
            return Outcome(check, "ok", f"{sent}, and reached the peer")
        with socket.socket(self._peer.family, socket.SOCK_DGRAM) as plain:
            plain.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, os.fsencode(self._name))
            time.sleep(ANSWER_SECONDS)
            plain.sendto(bytes(size), (self._address, CLOSED_PORT))
            if self._peer.refuses(plain.getsockname()[1]):
                return Outcome(check, "FAILED", f"{sent}, and was lost. A socket's arrived")
        return Outcome(check, "skipped", f"{sent}; the peer does not say whether it arrived")

    def run(self) -> Iterator[Outcome]:
        yield self._before
        yield self._peer.check("attached")
        yield self._path("small", SMALL)
        yield self._path("full-size", self._peer.largest)
        self._daemon.close()
        yield self._peer.check("after")
