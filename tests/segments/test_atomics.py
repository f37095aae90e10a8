"""Atomics, and what is said where there is no RDMA. tests/vm/test_rdma.py has the rest."""

import socket
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import tiled
from tests.rpc.places import address_of
from tiled.rdma import library, paths


def check_atomics(remotes, words):
    with ThreadPoolExecutor(len(remotes)) as pool:
        seen = pool.map(lambda each: [each.fetch_add(8, 1) for _ in range(50)], remotes)
        assert sorted(np.concatenate(list(seen))) == list(range(50 * len(remotes)))
    remote = remotes[0]
    assert remote.fetch_add(0, -1) == 0 and remote.compare_and_swap(0, 0, 5) == 2**64 - 1
    assert remote.compare_and_swap(0, -1, 7) == 2**64 - 1
    with pytest.raises(tiled.segments.OutOfRange, match="multiple of 8"):
        remote.fetch_add(4, 1)
    with pytest.raises(OverflowError):
        remote.fetch_add(0, 2**64)
    assert words.tolist() == [7, 50 * len(remotes)]


def test_atomics(share, importer):
    segment, remote = share(words := np.zeros(2, np.uint64))
    assert remote.transport == "udp"
    check_atomics([remote, remote, importer.connect(segment.id, segment.key)], words)


def write_port(root, layer, gids, **others):
    files = {"link_layer": layer, "state": "4: ACTIVE", **others}
    for index, (gid, kind) in enumerate(gids):
        files |= {f"gids/{index}": gid.hex(":", 2), f"gid_attrs/types/{index}": kind}
    for name, text in files.items():
        (path := root / "class/infiniband/card0/ports/1" / name).parent.mkdir(0o755, True, True)
        path.write_text(text)


@pytest.fixture
def sysfs(tmp_path, monkeypatch):
    monkeypatch.setenv("SYSFS_PATH", str(tmp_path))
    monkeypatch.setattr(paths, "pyverbs", lambda: None)
    return tmp_path


def test_rdma_is_never_left_out_in_silence(near, far, sysfs, monkeypatch):
    makers = (
        lambda rdma: tiled.segments.Exporter(far, rdma=rdma),
        lambda rdma: tiled.segments.Importer(near, address_of(far), rdma=rdma),
        lambda rdma: tiled.rpc.Server(far, rdma=rdma),
        lambda rdma: tiled.rpc.Client(near, address_of(far), rdma=rdma),
    )

    def refused(rdma, text, some=makers):
        for make in some:
            with pytest.raises(tiled.ResourceError, match=text):
                make(rdma)

    refused(True, "has no RDMA device.*rdma link add")
    write_port(sysfs, "Ethernet", [], state="1: DOWN")
    refused("mlx5_9", "no RDMA device 'mlx5_9'. This host has card0")
    refused(True, "no port of card0 is active")
    write_port(sysfs, "Ethernet", [])
    refused(True, "leaves from 127.0.0.1, which is no address of card0", makers[1::2])
    monkeypatch.setattr(paths, "pyverbs", library.find_pyverbs)
    monkeypatch.setattr(library, "_candidates", list)
    refused(True, "pyverbs is not installed. Install")


def test_the_route_chooses_the_gid_and_the_mtu(host, sysfs):
    host.ip("link add v0 up mtu 4200 type veth peer v1", "link set v1 up")
    host.ip("address add 192.0.2.1/24 dev v0", "address add 2001:db8::1/64 dev v0")
    host.ip("route add 192.0.2.7 dev v0 mtu 1400")
    four, six = paths.gid_of("192.0.2.1"), socket.inet_pton(socket.AF_INET6, "2001:db8::1")
    write_port(sysfs, "Ethernet", [(four, "IB/RoCE v1"), (four, "RoCE v2"), (six, "RoCE v2")])
    with host.entered():
        found = [paths.path_to(each, True) for each in ("192.0.2.2", "2001:db8::2", "192.0.2.7")]
        assert [(each.gid_index, each.mtu) for each in found] == [(1, 4108), (2, 4108), (1, 1308)]

        gid = bytes(range(16))
        pkeys = {"pkeys/0": "0xffff", "pkeys/1": "0x0005"}
        write_port(sysfs, "InfiniBand", [(six, ""), (gid, "")], **pkeys)
        (interface := sysfs / "class/net/v0").mkdir(parents=True)
        (interface / "pkey").write_text("0x8005")
        (interface / "address").write_text((bytes(4) + gid).hex(":"))
        assert paths.path_to("192.0.2.2", "card0") == ("card0", 1, False, gid, 1, 1, 4096)
