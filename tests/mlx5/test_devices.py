"""Finding cards, in a made-up sysfs whose interfaces are real."""

import socket
import struct
from contextlib import contextmanager

import pytest

from tests.support.netns import Namespace
from tests.virtual_nic.describe import link, write_tree
from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.host import (
    links,
    numa_node,
    port_of,
    rdma_devices,
    rdma_netlink,
    resolve_interface,
    sysfs,
)
from tiled.host.netlink import Netlink
from tiled.providers.base import Link
from tiled.providers.mlx5.probe import probe

INTERFACES = "p0 p1 vf0 rep0 ib0 bare0 other0 lag0 lag1 two0 two1 bond0 idle0"


class Tree:
    def __init__(self, root):
        self.root = root

    def function(self, pci, interfaces, driver="mlx5_core", node=-1, parent=None):
        folder = f"bus/pci/devices/{pci}"
        files = {f"{folder}/numa_node": node, f"bus/pci/drivers/{driver}/uevent": ""}
        files |= {f"{folder}/net/{name}/dev_port": port for port, name in enumerate(interfaces)}
        write_tree(self.root, files)
        link(self.root / folder / "driver", f"../../drivers/{driver}")
        if parent:
            link(self.root / folder / "physfn", f"../{parent}")

    def card(self, name, pci, interfaces, layer="Ethernet", ports=1, uverbs=True, **function):
        self.function(pci, interfaces, **function)
        folder = f"class/infiniband/{name}"
        files = {f"{folder}/node_guid": "0c42:a103:0000:00ab", f"{folder}/fw_ver": "22.39.1002"}
        for port in range(1, ports + 1):
            files[f"{folder}/ports/{port}/link_layer"] = layer
            files[f"{folder}/ports/{port}/state"] = "4: ACTIVE"
        if uverbs:
            files[f"class/infiniband_verbs/uverbs-{name}/ibdev"] = name
        write_tree(self.root, files)
        link(self.root / folder / "device", f"../../../bus/pci/devices/{pci}")


@contextmanager
def many_cards(root):
    tree = Tree(root)
    tree.card("mlx5_0", "0000:3b:00.0", ["p0"], ports=2, node=1)
    representor = {"bus/pci/devices/0000:3b:00.0/net/rep0": "", "class/net/rep0": ""}
    write_tree(root, {f"{folder}/phys_port_name": "pf0vf0" for folder in representor})
    write_tree(root, {"class/infiniband/mlx5_0/ports/2/gid_attrs/ndevs/0": "rep0"})
    tree.card("mlx5_1", "0000:3b:00.1", ["p1"])
    tree.card("mlx5_2", "0000:3b:00.2", ["vf0"], parent="0000:3b:00.0")
    tree.card("mlx5_3", "0000:5e:00.0", ["ib0"], layer="InfiniBand")
    tree.card("mlx5_4", "0001:5e:00.0", ["bare0"], uverbs=False)
    tree.card("mlx5_10", "0000:61:00.0", ["in-a-container"])
    tree.card("mlx5_bond_0", "0000:86:00.0", ["lag0"])
    tree.function("0000:86:00.1", ["lag1"])
    tree.function("0000:87:00.0", ["idle0"])
    tree.card("mlx4_0", "0000:af:00.0", ["two0", "two1"], ports=2, driver="mlx4_core")
    tree.function("0000:d8:00.0", ["other0"], driver="ice", node=0)
    with Namespace() as host:
        host.ip(*(f"link add {name} type bridge" for name in INTERFACES.split()))
        yield host


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    root = tmp_path_factory.mktemp("sys")
    with many_cards(root) as host:
        yield root, host


@pytest.fixture(autouse=True)
def in_that_world(world, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", str(world[0]))
    monkeypatch.setattr(sysfs, "port_interfaces", dict)  # the machine's own cards stay out of it
    with world[1].entered():
        yield


@pytest.mark.parametrize(
    ("name", "interface"),
    [
        ("p0", "p0"),
        ("lo", "lo"),
        ("mlx5_0", "p0"),
        ("3b:00.0", "p0"),
        ("0000:3B:00.1", "p1"),
        ("mlx5_2", "vf0"),
        ("3b:00.2", "vf0"),
        ("rep0", "rep0"),
        ("d8:00.0", "other0"),
        ("bare0", "bare0"),  # another provider may still serve it
    ],
)
def test_every_kind_of_name_leads_to_the_interface(name, interface):
    assert resolve_interface(name) == interface


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("eth9", "no interface or RDMA device named 'eth9'.*p0.*mlx5_0"),
        ("../p0", "no interface or RDMA device"),
        ("01:00.0", "no device at the PCI address 01:00.0"),
        ("5e:00.0", "several PCI devices: 0000:5e:00.0, 0001:5e:00.0"),
        ("mlx4_0", "several interfaces: two0, two1"),
        ("mlx5_3", "InfiniBand port.*LINK_TYPE_P1=ETH"),
        ("ib0", "InfiniBand port"),
        ("mlx5_4", "modprobe ib_uverbs"),
        ("mlx5_10", "no interface in this network namespace"),
    ],
)
def test_each_way_of_failing_has_its_own_message(name, message):
    with pytest.raises(ResourceError, match=message):
        resolve_interface(name)


def test_devices_are_described():
    devices = {device.name: device for device in rdma_devices()}
    assert list(devices)[-2:] == ["mlx5_10", "mlx5_bond_0"]
    first = devices["mlx5_0"]
    assert (first.guid, first.pci, first.numa_node) == ("0c42a103000000ab", "0000:3b:00.0", 1)
    assert [(p.interface, p.represents) for p in first.ports] == [("p0", None), ("rep0", "pf0vf0")]
    assert devices["mlx5_2"].physical_function == "0000:3b:00.0"
    assert port_of("rep0")[1].number == 2
    assert [numa_node(name) for name in ("p0", "p1", "other0", "lo")] == [1, None, 0, None]


def probe_of(name, *members):
    indexes = tuple(map(socket.if_nametoindex, members))
    return probe(
        Link(name, socket.if_nametoindex(name), 1500, bytes(6), indexes), InterfaceConfig(name)
    )


def test_a_bond_needs_one_rdma_device_for_all_its_members():
    assert port_of("bond0", ["lag0", "lag1"])[0].name == "mlx5_bond_0"
    assert probe_of("bond0", "lag1", "lag0").max_frame >= 1518
    with pytest.raises(ResourceError, match=r"separate RDMA devices \(mlx5_0, mlx5_1\)"):
        probe_of("bond0", "p0", "p1")
    with pytest.raises(ResourceError, match="other0, a member of bond0, is no port of mlx5_0"):
        probe_of("bond0", "p0", "other0")


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("other0", "other0 has no RDMA device"),
        ("idle0", "modprobe mlx5_ib"),
        ("bare0", "modprobe ib_uverbs"),
        ("two0", "driver is mlx4_core"),
    ],
)
def test_the_probe_says_why_not(name, message):
    with pytest.raises(ResourceError, match=message):
        probe_of(name)


def test_an_interface_and_its_members_are_those_of_this_namespace():
    with Namespace() as host, host.entered():
        host.ip(
            "link add switch address 02:00:00:00:00:07 type bridge",
            "link add member master switch type veth peer name outsider",
        )
        switch, loopback = map(links.describe_interface, ("switch", "lo"))
        assert (switch.mac.hex(), switch.kind, switch.running) == ("020000000007", "bridge", False)
        assert (loopback.mac, loopback.kind, loopback.mtu) == (b"", "", 65536) and loopback.running
        assert links.describe_interface("member").master == switch.index
        with pytest.raises(ResourceError, match="cannot ask about the interface p0"):
            links.describe_interface("p0")


def test_rdma_netlink_answers_are_read():
    def message(kind, sequence, attributes):
        body = b"".join(
            struct.pack("=HH", 4 + len(value), name) + value + bytes(-len(value) % 4)
            for name, value in attributes.items()
        )
        return struct.pack("=IHHII", 16 + len(body), kind, 2, sequence, 0) + body

    def number(value):
        return struct.pack("=I", value)

    ours, kernel = socket.socketpair(type=socket.SOCK_SEQPACKET)
    with Netlink() as netlink, kernel:
        netlink.socket.close()
        netlink.socket = ours
        kernel.send(message(0x1401, 1, {1: number(4), 2: b"mlx5_0\0"}))
        kernel.send(message(3, 1, {}))
        ports = {3: number(1), 51: b"p0\0"}, {3: number(2)}, {3: number(3), 51: b"rep1\0"}
        kernel.send(b"".join(message(0x1405, 2, port) for port in ports) + message(3, 2, {}))
        assert rdma_netlink.ask(netlink) == {("mlx5_0", 1): "p0", ("mlx5_0", 3): "rep1"}
        assert kernel.recv(99)[4:8] == struct.pack("=HH", 0x1401, 0x301)
        assert kernel.recv(99)[16:] == struct.pack("=HHI", 8, 1, 4)
