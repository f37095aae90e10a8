"""From what a user calls a card to its interface, and from an interface to its RDMA port."""

import re
import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Final

from tiled.errors import ResourceError
from tiled.host.links import real_name
from tiled.host.sysfs import ETHERNET, Device, Port, children, node_in, rdma_devices, root

_PCI_ADDRESS: Final = re.compile(r"([0-9a-f]{4,8}:)?[0-9a-f]{2}:[0-9a-f]{2}\.[0-7]")


def _interfaces() -> list[str]:
    """From the kernel, as /sys/class/net may show another network namespace."""
    return [name for _, name in socket.if_nameindex()]


def _functions() -> list[Path]:
    return children(root() / "bus/pci/devices")


def _interfaces_of(function: Path) -> list[str]:
    folders = function / "net", *function.glob("virtio*/net")
    return [path.name for folder in folders for path in children(folder)]


def function_of(interface: str) -> Path | None:
    """The folder of the PCI function that has this interface."""
    return next((each for each in _functions() if interface in _interfaces_of(each)), None)


def _require_ethernet(device: Device, port: Port) -> None:
    if port.link_layer != ETHERNET:
        raise ResourceError(
            f"port {port.number} of {device.name} is an {port.link_layer} port, and tiled needs "
            f"Ethernet. If the card has both, run `mstconfig -d {device.pci} set "
            f"LINK_TYPE_P{port.number}=ETH` and restart the host."
        )


def _require_uverbs(device: Device) -> None:
    if device.uverbs is None:
        raise ResourceError(
            f"{device.name} has no uverbs device, so no program can open it: the ib_uverbs "
            "module is not loaded. Run `modprobe ib_uverbs`."
        )


def _only(name: str, interfaces: Sequence[str]) -> str:
    here = [interface for interface in interfaces if interface in _interfaces()]
    if len(here) > 1:
        raise ResourceError(f"{name} has several interfaces: {', '.join(here)}. Name one of them.")
    if not here:
        raise ResourceError(
            f"{name} has no interface in this network namespace. Move its interface here, "
            "or bind it to its kernel driver; `tiled devices` lists the cards."
        )
    return here[0]


def _interface_of_device(name: str, device: Device) -> str:
    own = [port for port in device.ports if not port.represents]
    if own and not any(port.link_layer == ETHERNET for port in own):
        _require_ethernet(device, own[0])
    _require_uverbs(device)
    return _only(name, [p.interface for p in own if p.interface and p.link_layer == ETHERNET])


def _interface_at(address: str, devices: Sequence[Device]) -> str:
    wanted = address.lower()
    matches = [f for f in _functions() if wanted in (f.name, f.name.partition(":")[2])]
    if not matches:
        raise ResourceError(
            f"there is no device at the PCI address {address}. `tiled devices` lists the cards."
        )
    if len(matches) > 1:
        raise ResourceError(
            f"{address} matches several PCI devices: {', '.join(f.name for f in matches)}. "
            "Give the long address."
        )
    for device in devices:
        if device.pci == matches[0].name:
            return _interface_of_device(address, device)
    return _only(address, _interfaces_of(matches[0]))


def resolve_interface(name: str) -> str:
    """The interface that a name, an alternative name, an RDMA device or a PCI address means."""
    devices = rdma_devices()
    if name in _interfaces():
        for device in devices:
            for port in device.ports:
                if port.interface == name:
                    _require_ethernet(device, port)
        return name
    for device in devices:
        if device.name == name:
            return _interface_of_device(name, device)
    if _PCI_ADDRESS.fullmatch(name.lower()):
        return _interface_at(name, devices)
    if (real := real_name(name)) and real != name:
        return resolve_interface(real)
    known = ", ".join([*_interfaces(), *(device.name for device in devices)])
    raise ResourceError(
        f"there is no interface or RDMA device named {name!r}. This host has: {known}."
    )


def numa_node(interface: str) -> int | None:
    """The NUMA node of the interface's card, where the host names one."""
    function = function_of(interface)
    return node_in(function) if function else None


def _require_hardware_bond(
    bond: str, members: Sequence[str], found: list[tuple[Device, Port]]
) -> None:
    """The card bonds its ports itself, and then shows one RDMA device for all of them."""
    cure = "Bond the two ports of one card, in active-backup, balance-xor or 802.3ad mode."
    names = sorted({device.name for device, _ in found})
    if len(names) > 1:
        raise ResourceError(
            f"the members of {bond} have separate RDMA devices ({', '.join(names)}), so the card "
            f"has not taken over the bond. {cure}"
        )
    card = (found[0][0].pci or "").rpartition(".")[0]
    for member in members:
        function = function_of(member)
        if function is None or function.name.rpartition(".")[0] != card:
            raise ResourceError(f"{member}, a member of {bond}, is no port of {names[0]}. {cure}")


def port_of(interface: str, members: Sequence[str] = ()) -> tuple[Device, Port]:
    """The RDMA port that can be opened for an interface, or for a bond of `members`."""
    found = [
        (device, port)
        for device in rdma_devices()
        for port in device.ports
        if port.interface in (interface, *members)
    ]
    if not found:
        function = function_of(interface)
        if function and (function / "driver").resolve().name == "mlx5_core":
            raise ResourceError(
                f"{interface} is an mlx5 card but has no RDMA device. Run `modprobe mlx5_ib`; "
                "if it is a member of a bond, name the bond."
            )
        raise ResourceError(f"{interface} has no RDMA device. `tiled devices` lists the cards.")
    if members:
        _require_hardware_bond(interface, members, found)
    device, port = found[0]
    _require_ethernet(device, port)
    _require_uverbs(device)
    return device, port
