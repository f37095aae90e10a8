"""Which RDMA port, GID and MTU reach an IP address: those of the kernel's route to it."""

import ipaddress
import socket
from collections.abc import Iterator
from typing import Final, NamedTuple

from tiled.errors import ConfigError, ResourceError
from tiled.host import sysfs
from tiled.host.sysfs import Port
from tiled.rdma.library import pyverbs

Choice = bool | str  # a user's `rdma`: any device, or this one

ROCE_HEADERS: Final = 92  # at most: IPv6, UDP, the transport's headers and its CRC
LARGEST_MTU: Final = 4096
_IP_MTU, _IPV6_MTU = 14, 24
_FULL_MEMBER: Final = 0x8000


class Path(NamedTuple):
    device: str
    port: int
    is_roce: bool
    gid: bytes
    gid_index: int
    pkey_index: int
    mtu: int  # the most payload that the route takes; the ports may take less


def gid_of(host: str) -> bytes:
    address = ipaddress.ip_address(host.partition("%")[0])
    return address.packed if address.version == 6 else bytes(10) + b"\xff\xff" + address.packed


def gids(port: Port) -> Iterator[tuple[int, bytes]]:
    """Those that a connection can use: on Ethernet, RoCE v2's."""
    folder = sysfs.port_folder(port)
    for entry in sysfs.children(folder / "gids"):
        gid = bytes.fromhex(sysfs.read(entry).replace(":", ""))
        if any(gid[8:]) and (
            port.link_layer != sysfs.ETHERNET
            or sysfs.read(folder / "gid_attrs/types" / entry.name) == "RoCE v2"
        ):
            yield int(entry.name), gid


def addresses_of(port: Port) -> list[str]:
    """Its GIDs, as people write them. On Ethernet they are IP addresses."""
    found = (ipaddress.IPv6Address(gid) for _, gid in gids(port))
    return [str(address.ipv4_mapped or address) for address in found]


def active_ports(choice: Choice) -> list[Port]:
    if not isinstance(choice, bool | str):
        raise ConfigError(f"rdma is True, False or a device's name, not {choice!r:.40}.")
    if not (devices := sysfs.rdma_devices()):
        raise ResourceError(
            "this host has no RDMA device. For a ConnectX run `modprobe -a mlx5_ib ib_uverbs`; "
            "for Soft-RoCE, `rdma link add rxe0 type rxe netdev INTERFACE`. Or leave rdma out."
        )
    if not (chosen := [each for each in devices if choice in (True, each.name)]):
        names = ", ".join(each.name for each in devices)
        raise ResourceError(f"there is no RDMA device {choice!r}. This host has {names}.")
    if not (ports := [port for each in chosen for port in each.ports if port.state == "active"]):
        names = ", ".join(each.name for each in chosen)
        raise ResourceError(f"no port of {names} is active. `tiled devices` shows their states.")
    return ports


def check_usable(choice: Choice) -> list[Port]:
    try:
        pyverbs()
    except ResourceError as error:
        raise ResourceError(
            f"rdma needs pyverbs, and {error}. Install the distribution's python3-pyverbs, and use "
            "the Python that it was built for. Or leave rdma out."
        ) from None
    return active_ports(choice)


def _route_to(host: str) -> tuple[str, int]:
    """The source address and the MTU. Connecting a UDP socket sends nothing."""
    is_six = ":" in host
    try:
        with socket.socket(socket.AF_INET6 if is_six else socket.AF_INET, socket.SOCK_DGRAM) as ask:
            ask.connect(socket.getaddrinfo(host, 9, flags=socket.AI_NUMERICHOST)[0][4])
            option = (socket.IPPROTO_IPV6, _IPV6_MTU) if is_six else (socket.IPPROTO_IP, _IP_MTU)
            return ask.getsockname()[0], ask.getsockopt(*option)
    except OSError as error:
        raise ResourceError(f"no route to {host} for RDMA: {error.strerror}. Add one.") from None


def _ipoib_of(source: str) -> tuple[bytes, int]:
    """The GID and partition of the interface that has this address, if that is IPoIB."""
    from pyroute2 import IPRoute  # slow to import

    with IPRoute() as kernel:
        indexes = [each["index"] for each in kernel.get_addr(address=source.partition("%")[0])]
    for index in indexes:
        folder = sysfs.root() / "class/net" / socket.if_indextoname(index)
        if pkey := sysfs.read(folder / "pkey"):
            address = bytes.fromhex(sysfs.read(folder / "address").replace(":", ""))
            return address[-16:], int(pkey, 16)
    return b"", 0


def _infiniband_path(port: Port, source: str) -> Path | None:
    gid, pkey = _ipoib_of(source)
    index = next((index for index, each in gids(port) if each == gid), None)
    for entry in sysfs.children(sysfs.port_folder(port) / "pkeys") if index is not None else ():
        if int(sysfs.read(entry), 16) | _FULL_MEMBER == pkey | _FULL_MEMBER:
            return Path(
                port.device, port.number, False, gid, index or 0, int(entry.name), LARGEST_MTU
            )
    return None


def path_to(host: str, choice: Choice) -> Path:
    ports = check_usable(choice)
    source, mtu = _route_to(host)
    for port in ports:
        if port.link_layer != sysfs.ETHERNET:
            if path := _infiniband_path(port, source):
                return path
            continue
        for index, gid in gids(port):
            if gid == gid_of(source):
                return Path(port.device, port.number, True, gid, index, 0, mtu - ROCE_HEADERS)
    names = ", ".join(sorted({port.device for port in ports}))
    raise ResourceError(
        f"the route to {host} leaves from {source}, which is no address of {names}. Use an address "
        "that an RDMA port reaches: `tiled devices` lists each port's own."
    )
