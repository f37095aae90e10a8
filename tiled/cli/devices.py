"""tiled devices"""

import socket
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Final

import msgspec

from tiled.cli.options import Json, print_json
from tiled.config import InterfaceConfig
from tiled.errors import ResourceError
from tiled.host import Device, numa_node, rdma_devices
from tiled.providers.mlx5.device import open_port
from tiled.providers.mlx5.probe import is_mlx5, link_named
from tiled.rdma.paths import addresses_of
from tiled.supervisor.plan import choose_provider

Row = dict[str, Any]
NOT_MLX5: Final = "it is not an mlx5 device."


def _capabilities(device: Device) -> Row:
    """Only the opened device can tell them."""
    try:
        if not is_mlx5(device) or not device.ports:
            return {"capabilities": None, "trouble": NOT_MLX5}
        if device.uverbs is None:
            raise ResourceError("the ib_uverbs module is not loaded. Run `modprobe ib_uverbs`.")
        with open_port(device.ports[0]) as port:
            return {"capabilities": msgspec.to_builtins(port.capabilities), "trouble": None}
    except ResourceError as error:
        return {"capabilities": None, "trouble": str(error)}


def _device(device: Device) -> Row:
    representors = [port.interface for port in device.ports if port.represents]
    row = {**msgspec.to_builtins(device), "representors": representors, **_capabilities(device)}
    for port, described in zip(device.ports, row["ports"], strict=True):
        described["addresses"] = addresses_of(port)
    return row


def _interfaces() -> Iterator[Row]:
    """The choice is the one for a daemon with every privilege, whoever asks."""
    for _, name in socket.if_nameindex():
        with suppress(ResourceError):  # it has just gone
            link = link_named(name)
            provider, _, passed_over = choose_provider(InterfaceConfig(name), link, {}, False)
            yield {
                "name": name,
                "mtu": link.mtu,
                "numa_node": numa_node(name),
                "provider": provider,
                "passed_over": passed_over,
            }


def _abilities(device: Row) -> str:
    if device["trouble"] == NOT_MLX5:
        return "RDMA for calls and segments. The mlx5 provider needs a ConnectX."
    if (has := device["capabilities"]) is None:
        return f"not known: {device['trouble']}"
    offers = {
        "checksums": has["checksums"],
        f"timestamps at {has['clock_khz'] / 1000:g} MHz": has["clock_khz"],
        "steering and spreading inside GRE": has["gre"],
        "compressed completions": has["compression"] or has["wide_compression"],
        "striding queues": has["strides"],
        "multi-packet sends": has["multi_packet"],
        f"spreading over {has['max_table']} queues": has["max_table"],
        f"{has['max_depth']} requests a queue": True,
    }
    return ", ".join(text for text, present in offers.items() if present)


def _describe(device: Row) -> Iterator[tuple[str, object]]:
    parent = device["physical_function"]
    yield "GUID", device["guid"]
    yield "PCI", f"{device['pci'] or 'none'}{f', a virtual function of {parent}' if parent else ''}"
    kind = device["model"] or device["driver"] or "a device in software"
    yield "firmware", f"{device['firmware'] or 'none'} ({kind})"
    yield "NUMA node", "none" if device["numa_node"] is None else device["numa_node"]
    yield "offers", _abilities(device)
    for port in device["ports"]:
        facts = port["interface"] or "no interface", port["link_layer"], port["state"], port["rate"]
        behind = f", the representor of {port['represents']}" if port["represents"] else ""
        yield f"port {port['number']}", ", ".join(filter(None, facts)) + behind
        if port["addresses"]:
            yield "addresses", ", ".join(port["addresses"])


def main(*, json: Json = False) -> None:
    """List the RDMA devices, and the provider that "auto" would pick for each interface."""
    devices, interfaces = list(map(_device, rdma_devices())), list(_interfaces())
    if json:
        print_json({"devices": devices, "interfaces": interfaces})
        return
    for device in devices:
        print(device["name"])
        for label, value in _describe(device):
            print(f"  {label:<10} {value}")
        print()
    if not devices:
        print("There is no RDMA device. For a ConnectX, run `modprobe mlx5_ib`.\n")
    with_rdma = {port["interface"] for device in devices for port in device["ports"]}
    print(f"{'interface':<16} {'MTU':>5}  auto picks")
    for each in interfaces:
        why = each["passed_over"].get("mlx5") if each["name"] in with_rdma else None
        note = f" (not mlx5: {why})" if why else ""
        note += ", if its queues pass a check at start" * (each["provider"] == "mlx5")
        print(f"{each['name']:<16} {each['mtu']:>5}  {each['provider']}{note}")
