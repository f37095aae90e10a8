"""Finds RDMA devices, their ports and their interfaces, without opening any."""

from tiled.host.names import numa_node, port_of, resolve_interface
from tiled.host.sysfs import Device, Port, rdma_devices

__all__ = ["Device", "Port", "numa_node", "port_of", "rdma_devices", "resolve_interface"]
