"""What sysfs says of the RDMA devices. Like libibverbs, this honours SYSFS_PATH."""

import os
import re
from pathlib import Path
from typing import Final

from msgspec import Struct

from tiled.host.rdma_netlink import port_interfaces

ETHERNET: Final = "Ethernet"
_REPRESENTOR: Final = re.compile(r"(c\d+)?pf\d+((vf|sf)\d+)?")  # as phys_port_name spells one


class Port(Struct, frozen=True):
    device: str
    number: int
    link_layer: str
    state: str
    rate: str
    interface: str | None
    represents: str | None  # for a representor, the function behind it, such as "pf0vf1"


class Device(Struct, frozen=True):
    name: str
    guid: str
    pci: str | None
    driver: str | None
    model: str
    board: str
    firmware: str
    numa_node: int | None
    uverbs: str | None  # its name in /dev/infiniband; None without the ib_uverbs module
    physical_function: str | None  # for a virtual function, its parent's PCI address
    ports: tuple[Port, ...]


def root() -> Path:
    return Path(os.environ.get("SYSFS_PATH") or "/sys")


def read(path: Path) -> str:
    """An attribute, or "" if the device lacks it or has just gone."""
    try:
        return path.read_text(errors="replace").strip()
    except OSError:
        return ""


def children(folder: Path) -> list[Path]:
    """In the order that people count: mlx5_2 before mlx5_10."""
    try:
        return sorted(folder.iterdir(), key=lambda path: (len(path.name), path.name))
    except OSError:
        return []


def node_in(function: Path) -> int | None:
    text = read(function / "numa_node")
    return int(text) if text.isdecimal() else None  # -1 says that the firmware names none


def port_folder(port: Port) -> Path:
    return root() / "class/infiniband" / port.device / "ports" / str(port.number)


def _target(link: Path) -> str | None:
    return link.resolve().name if link.is_symlink() else None


def _represents(interface: Path) -> str | None:
    name = read(interface / "phys_port_name")
    return name if _REPRESENTOR.fullmatch(name) else None


def _interface_of(port: Path, function: Path) -> str | None:
    for interface in children(function / "net"):
        if not _represents(interface) and read(interface / "dev_port") == str(int(port.name) - 1):
            return interface.name
    return read(port / "gid_attrs/ndevs/0") or None


def _port(device: Path, port: Path, known: dict[tuple[str, int], str]) -> Port:
    number = int(port.name)
    interface = known.get((device.name, number)) or _interface_of(port, device / "device")
    return Port(
        device=device.name,
        number=number,
        link_layer=read(port / "link_layer"),
        state=read(port / "state").rpartition(" ")[2].lower(),  # "4: ACTIVE"
        rate=read(port / "rate").partition(" (")[0],
        interface=interface,
        represents=_represents(root() / "class/net" / interface) if interface else None,
    )


def rdma_devices() -> list[Device]:
    folders = children(root() / "class/infiniband")
    known = port_interfaces() if folders else {}
    uverbs = {
        read(node / "ibdev"): node.name for node in children(root() / "class/infiniband_verbs")
    }
    return [
        Device(
            name=folder.name,
            guid=read(folder / "node_guid").replace(":", "").zfill(16),
            pci=_target(folder / "device"),
            driver=_target(folder / "device/driver"),
            model=read(folder / "hca_type"),
            board=read(folder / "board_id"),
            firmware=read(folder / "fw_ver"),
            numa_node=node_in(folder / "device"),
            uverbs=uverbs.get(folder.name),
            physical_function=_target(folder / "device/physfn"),
            ports=tuple(_port(folder, port, known) for port in children(folder / "ports")),
        )
        for folder in folders
    ]
