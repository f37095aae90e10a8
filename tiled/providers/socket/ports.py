"""Opens the sockets that reserve a port and carry its kernel path."""

import ctypes
import errno
import socket
import struct
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import ip_address
from typing import Final, NamedTuple

from msgspec import Struct

from tiled.abi.mmsg import (
    IP_PKTINFO,
    IP_RECVERR,
    IPV6_RECVERR,
    SO_MEMINFO,
    SO_RXQ_OVFL,
    SOL_UDP,
    UDP_GRO,
    MemoryInfo,
)
from tiled.config import ChannelConfig
from tiled.errors import InUse, ResourceError

IP_MULTICAST_ALL, IPV6_MULTICAST_ALL = 49, 29
IP_MTU_DISCOVER, IP_PMTUDISC_DONT, IP_PMTUDISC_WANT = 10, 0, 1
MCAST_JOIN_GROUP, MCAST_LEAVE_GROUP, MCAST_JOIN_SOURCE_GROUP = 42, 45, 46
SO_SNDBUFFORCE, SO_RCVBUFFORCE, SO_BINDTOIFINDEX = 32, 33, 62
SO_ATTACH_REUSEPORT_CBPF: Final = 51
# Classic BPF, from linux/filter.h.
BPF_LOAD, BPF_LOAD_AT_X, BPF_LDX_IMMEDIATE, BPF_LDX_HEADER_LENGTH = 0x20, 0x40, 0x01, 0xB1
BPF_MULTIPLY, BPF_XOR_X, BPF_SHIFT_RIGHT, BPF_MODULO = 0x24, 0xAC, 0x74, 0x94
BPF_TO_X, BPF_RETURN = 0x07, 0x16
NETWORK_HEADER: Final = (1 << 32) - 0x100000  # SKF_NET_OFF
GOLDEN_RATIO: Final = 0x9E3779B1
RECEIVE_BUFFER: Final = 16 << 20
MOST_QUEUED: Final = 2 * RECEIVE_BUFFER // 512  # the kernel charges a datagram more than that
SEND_BUFFER: Final = 4 << 20
WILDCARDS: Final = ("0.0.0.0", "::")


class Place(Struct, frozen=True, array_like=True):
    """What a socket is bound to."""

    address: str
    port: int
    device: int = 0  # an interface's index
    is_group: bool = False
    source: str | None = None

    @property
    def family(self) -> socket.AddressFamily:
        return socket.AF_INET6 if ":" in self.address else socket.AF_INET

    def __str__(self) -> str:
        where = "" if self.address in WILDCARDS else f" of {self.address}"
        return f"UDP port {self.port}{where}"


def has_ipv6() -> bool:
    try:
        socket.socket(socket.AF_INET6, socket.SOCK_DGRAM).close()
    except OSError as error:
        return error.errno != errno.EAFNOSUPPORT
    return True


def _explain(place: Place, error: OSError) -> OSError:
    if error.errno == errno.EADDRINUSE:
        sharing = "Have it set SO_REUSEADDR, so that both get the group. Else stop"
        return InUse(
            f"{place} is in use by another program. `ss -ulpn sport = {place.port}` names it. "
            f"{sharing if place.is_group else 'Stop'} that program, or choose another port."
        )
    cure = {
        errno.EACCES: "Use a port above 1023, or give the daemon CAP_NET_BIND_SERVICE.",
        errno.EADDRNOTAVAIL: "This host has no such address (see `ip address`): correct 'address'.",
        errno.ENODEV: "The host has no route to the group: set the channel's 'interface'.",
        errno.EINVAL: "An address or group of link scope needs the channel's 'interface'.",
        errno.EMFILE: "Raise LimitNOFILE in the systemd unit (ulimit -n in a shell).",
    }.get(error.errno or 0, "Run `tiled doctor`.")
    return ResourceError(f"cannot open {place}: {error.strerror}. {cure}")


def _bound(place: Place, *, shared: bool) -> socket.socket:
    made = socket.socket(place.family, socket.SOCK_DGRAM)
    try:
        if place.family == socket.AF_INET6:
            made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 1)
        if place.device:
            made.setsockopt(socket.SOL_SOCKET, SO_BINDTOIFINDEX, place.device)
        if shared:
            prepare(made, place)
            set_sharing(made, address=True, port=True)
        made.bind((place.address, place.port))
        if shared and place.is_group:
            _join(made, place)
    except OSError:
        made.close()
        raise
    return made


def _is_broadcast(place: Place) -> bool:
    """The kernel lets only a socket with SO_BROADCAST connect to one. Nothing is sent."""
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        refusal = probe.connect_ex((place.address, place.port))
    return refusal == errno.EACCES or place.address == "255.255.255.255"


def prepare(made: socket.socket, place: Place) -> None:
    """Set the options that a place calls for, on a new socket or on an earlier daemon's."""
    made.setsockopt(socket.SOL_SOCKET, SO_RXQ_OVFL, 1)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
    for forced, capped, size in (
        (SO_RCVBUFFORCE, socket.SO_RCVBUF, RECEIVE_BUFFER),
        (SO_SNDBUFFORCE, socket.SO_SNDBUF, SEND_BUFFER),
    ):
        try:
            made.setsockopt(socket.SOL_SOCKET, forced, size)
        except PermissionError:
            made.setsockopt(socket.SOL_SOCKET, capped, size)
    if place.family == socket.AF_INET:
        made.setsockopt(socket.IPPROTO_IP, IP_MULTICAST_ALL, 0)
        made.setsockopt(socket.IPPROTO_IP, IP_RECVERR, 1)
        made.setsockopt(socket.IPPROTO_IP, socket.IP_RECVTOS, 1)
        # It costs a twelfth of the call, and a socket on one address knows where packets came to.
        needs_destination = place.address in WILDCARDS or _is_broadcast(place)
        made.setsockopt(socket.IPPROTO_IP, IP_PKTINFO, needs_destination)
    else:
        made.setsockopt(socket.IPPROTO_IPV6, IPV6_MULTICAST_ALL, 0)
        made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVPKTINFO, 1)
        made.setsockopt(socket.IPPROTO_IPV6, IPV6_RECVERR, 1)
        made.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_RECVTCLASS, 1)


def set_sharing(made: socket.socket, *, address: bool, port: bool) -> None:
    """The kernel heeds both flags at each later bind, and SO_REUSEPORT for each datagram too."""
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, address)
    made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEPORT, port)


def spread_over_first(made: socket.socket, count: int) -> None:
    """Deal flows only to the first `count` sockets of its SO_REUSEPORT group, which are ours.

    Another program of our user can join the group, and would get a share by the kernel's own hash.
    """
    six = made.family == socket.AF_INET6
    steps = [
        (BPF_LDX_IMMEDIATE, 40) if six else (BPF_LDX_HEADER_LENGTH, NETWORK_HEADER),
        (BPF_LOAD_AT_X, NETWORK_HEADER),  # both ports
        (BPF_MULTIPLY, GOLDEN_RATIO),
        (BPF_TO_X, 0),
        (BPF_LOAD, NETWORK_HEADER + (20 if six else 12)),  # the source's last four bytes
        (BPF_XOR_X, 0),
        (BPF_MULTIPLY, GOLDEN_RATIO),
        (BPF_SHIFT_RIGHT, 16),
        (BPF_MODULO, count),
        (BPF_RETURN, 0),
    ]
    code = ctypes.create_string_buffer(b"".join(struct.pack("=H2xI", *step) for step in steps))
    program = struct.pack("HP", len(steps), ctypes.addressof(code))  # struct sock_fprog
    made.setsockopt(socket.SOL_SOCKET, SO_ATTACH_REUSEPORT_CBPF, program)


def _membership(made: socket.socket, option: int, device: int, *hosts: str) -> None:
    six = made.family == socket.AF_INET6
    request = struct.pack("=I4x", device)  # struct group_req, or group_source_req
    for host in hosts:
        start = struct.pack("=H6x" if six else "=H2x", made.family)
        request += (start + socket.inet_pton(made.family, host)).ljust(128, b"\0")
    made.setsockopt(socket.IPPROTO_IPV6 if six else socket.IPPROTO_IP, option, request)


def _join(made: socket.socket, place: Place) -> None:
    """One socket holds one membership, so no limit on groups or sources per socket applies."""
    if place.source:
        _membership(made, MCAST_JOIN_SOURCE_GROUP, place.device, place.address, place.source)
    else:
        _membership(made, MCAST_JOIN_GROUP, place.device, place.address)


def rejoin(members: Sequence[tuple[socket.socket, Place]]) -> None:
    """Of one group, which their link has forgotten. All leave first, or one would undo another."""
    for made, place in members:
        with suppress(OSError):
            _membership(made, MCAST_LEAVE_GROUP, place.device, place.address)
    for made, place in members:
        _join(made, place)


def check_free(place: Place) -> None:
    """Our sockets share their port with each other, and would with another program of our user."""
    try:
        _bound(place, shared=False).close()
    except OSError as error:
        raise _explain(place, error) from error


def free_port() -> int:
    six = has_ipv6()
    with socket.socket(socket.AF_INET6 if six else socket.AF_INET, socket.SOCK_DGRAM) as probe:
        if six:
            probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
        probe.bind(("", 0))
        return int(probe.getsockname()[1])


def open_socket(place: Place) -> socket.socket:
    try:
        return _bound(place, shared=True)
    except OSError as error:
        raise _explain(place, error) from error


def same_address(made: socket.socket, address: str, port: int) -> bool:
    host, bound_port = made.getsockname()[:2]
    return (ip_address(host.partition("%")[0]), bound_port) == (ip_address(address), port)


class Options(NamedTuple):
    """Those of a socket that follow its channel and its interface. -1 is the kernel's TTL."""

    ttl: int
    multicast_ttl: int
    tos: int
    multicast_loop: bool
    merges: bool


def options_of(channel: ChannelConfig, merges: bool) -> Options:
    ttls = channel.ttl or -1, channel.multicast_ttl or channel.ttl or -1
    return Options(*ttls, channel.dscp << 2, channel.multicast_loop, merges)


def set_options(made: socket.socket, options: Options) -> None:
    if made.family == socket.AF_INET:
        level, ttls = socket.IPPROTO_IP, (socket.IP_TTL, socket.IP_MULTICAST_TTL)
        names = *ttls, socket.IP_TOS, socket.IP_MULTICAST_LOOP
    else:
        level, ttls = socket.IPPROTO_IPV6, (socket.IPV6_UNICAST_HOPS, socket.IPV6_MULTICAST_HOPS)
        names = *ttls, socket.IPV6_TCLASS, socket.IPV6_MULTICAST_LOOP
    for name, value in zip(names, options, strict=False):
        made.setsockopt(level, name, value)
    made.setsockopt(SOL_UDP, UDP_GRO, options.merges)


def is_merging(made: socket.socket) -> bool:
    with suppress(OSError):  # Linux tells since 5.13
        return bool(made.getsockopt(SOL_UDP, UDP_GRO))
    return False


def set_mtu_discovery(made: socket.socket, discovers: bool) -> None:
    """A socket reads ip_no_pmtu_disc only as it is made."""
    if made.family == socket.AF_INET:
        how = IP_PMTUDISC_WANT if discovers else IP_PMTUDISC_DONT
        made.setsockopt(socket.IPPROTO_IP, IP_MTU_DISCOVER, how)


def stop_receiving(made: socket.socket) -> None:
    """From now on the kernel gives the port's datagrams to another socket, or refuses them."""
    host, port = made.getsockname()[:2]
    with suppress(OSError):  # only the socket itself could send from there
        made.connect(({"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port))


def discard_queued(made: socket.socket) -> int:
    """Empty a socket. Returns how many datagrams it held."""
    count = 0
    for _ in range(MOST_QUEUED):
        try:
            made.recv(1, socket.MSG_DONTWAIT)
        except BlockingIOError:
            break
        except OSError:  # an ICMP error, which is reported once
            continue
        count += 1
    return count


def drops_of(made: socket.socket) -> int:
    """A 32-bit count, which wraps."""
    info = made.getsockopt(socket.SOL_SOCKET, SO_MEMINFO, MemoryInfo.SIZE)
    return MemoryInfo.from_buffer_copy(info).drops
