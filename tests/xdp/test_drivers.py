"""What is chosen for the drivers that no test can run. The figures are from their source."""

import re
from pathlib import Path

import pytest

from tests.support.rig import veth_rig
from tiled.config.schema import ChannelConfig, Config, InterfaceConfig
from tiled.errors import ResourceError
from tiled.providers.base import Link
from tiled.providers.xdp import device as devices
from tiled.providers.xdp import probe
from tiled.providers.xdp.device import Device, Queues
from tiled.providers.xdp.drivers import DRIVERS
from tiled.providers.xdp.features import Features
from tiled.providers.xdp.modes import modes_to_try
from tiled.providers.xdp.probe import needs_of
from tiled.shm import segment
from tiled.supervisor import plan

NATIVE = Features(redirects=True, multi_buffer=False, zero_copy=False)
ZERO_COPY = NATIVE._replace(zero_copy=True)
CHAINING = Features(True, True, True, zero_copy_pieces=8)


def card(driver, kernel, mtu=1500, reported=None, **facts):
    return Device("eth0", 2, driver, mtu, kernel=kernel, reported=reported, **facts)


def needs_for(device, **keys):
    return needs_of([device], InterfaceConfig("eth0", **keys))


@pytest.mark.parametrize(
    ("device", "mode", "stride", "max_frame"),
    [
        (card("ixgbe", (5, 10)), "zero-copy", 4096, 3840),
        (card("igc", (6, 1)), "zero-copy", 4096, 3840),
        (card("i40e", (6, 1)), "zero-copy", 2048, 1792),
        (card("i40e", (6, 1), 3000), "zero-copy", 4096, 3840),
        (card("ice", (6, 1), 9000), "generic", 4096, 3840),
        (card("ice", (6, 12), 9000, CHAINING), "zero-copy", 4096, 9018),
        (card("ice", (6, 8), 9000, CHAINING), "copy", 4096, 9018),
        (card("mlx5_core", (5, 10)), "copy", 2048, 1792),
        (card("mlx5_core", (6, 1)), "zero-copy", 2048, 1792),
        (card("bnxt_en", (6, 1), 9000), "copy", 4096, 3072),
        (card("bnxt_en", (6, 12), reported=NATIVE), "copy", 2048, 1792),
        (card("virtio_net", (6, 18), reported=ZERO_COPY, has_dma_api=False), "copy", 2048, 1792),
        (card("brand_new", (7, 3), reported=CHAINING), "copy", 2048, 1792),
        (card("brand_new", (6, 1), 9000), "copy", 4096, 1792),
    ],
)
def test_auto_takes_zero_copy_only_where_it_is_safe(device, mode, stride, max_frame):
    needs = needs_for(device)
    assert (needs.mode, needs.stride, needs.max_frame) == (mode, stride, max_frame)
    assert needs.keeps_pool_private == (mode == "zero-copy")


@pytest.mark.parametrize(
    "device",
    [
        card("hv_netvsc", (5, 10)),
        card("hv_netvsc", (6, 12), reported=NATIVE),
        card("ena", (5, 10), queues=Queues(2, 2, 8, True)),
        card("ixgbevf", (6, 1)),
        card("virtio_net", (6, 18), 9000, CHAINING),
        card("brand_new", (7, 3), reported=Features(False, False, False)),
    ],
)
def test_a_driver_that_would_take_the_program_and_lose_frames_is_never_asked(device):
    assert modes_to_try([device], InterfaceConfig("eth0")) == ["generic"]


@pytest.mark.parametrize(
    ("device", "said", "cure"),
    [
        (  # as AWS starts it
            card("ena", (6, 12), 9001, NATIVE, queues=Queues(4, 4, 4, True)),
            "generic mode",
            "ip link set eth0 mtu 3498 && ethtool -L eth0 combined 2",
        ),
        (  # as GCP does
            card("gve", (6, 12), 1460, ZERO_COPY, queues=Queues(4, 4, 4), has_lro=True),
            "half of its 4 queues",
            "ethtool -L eth0 rx 2 tx 2 && ethtool -K eth0 lro off",
        ),
        (
            card("gve", (7, 2), 1460, NATIVE, queues=Queues(2, 2, 4), has_hardware_gro=True),
            "while hardware GRO is on",
            "ethtool -K eth0 rx-gro-hw off",
        ),
        (card("gve", (6, 12), 1460, Features(False, False, False)), "GQI-QPL", None),
        (card("ena", (5, 10)), "drops what XDP redirects in this kernel (Linux 5.11", None),
        (card("igb", (6, 18), 3040, ZERO_COPY), "copy mode", "ip link set eth0 mtu 3030"),
        (card("igb", (6, 12), reported=NATIVE), "from Linux 6.18", None),
        (card("mlx5_core", (6, 1), 3500), "generic mode", "ip link set eth0 mtu 3498"),
        (card("brand_new", (7, 3), reported=ZERO_COPY), "selftest --xdp-mode zero-copy", None),
        (card("bnxt_en", (6, 1), 9000), "above 3026 bytes take the kernel path", None),
    ],
)
def test_a_slower_way_comes_with_its_cause_and_cure(device, said, cure):
    (advice,) = needs_for(device).advice
    assert (said in advice.text, advice.cure) == (True, cure), advice


@pytest.mark.parametrize(
    ("device", "mode", "said"),
    [
        (card("ena", (5, 10)), "copy", "ena drops what XDP redirects"),
        (card("i40e", (6, 1), 9000), "zero-copy", "ip link set eth0 mtu 3046"),
        (card("brand_new", (7, 3), 3500, CHAINING), "zero-copy", "ip link set eth0 mtu 3030"),
    ],
)
def test_a_named_mode_that_would_lose_frames_is_refused(device, mode, said):
    with pytest.raises(ResourceError, match=said):
        needs_for(device, xdp_mode=mode)


def test_a_named_zero_copy_leaves_the_pool_to_trusted_users_and_the_card_its_ring():
    needs = needs_for(card("ice", (6, 1), ring=2048), xdp_mode="zero-copy", rx_depth=512)
    assert not needs.keeps_pool_private
    assert needs.rx_chunks > 2048 + 512


def test_the_queues_that_virtio_adds_get_chunks_of_their_own_in_place_of_zero_copy():
    spare, full = (
        needs_for(card("virtio_net", (6, 18), reported=ZERO_COPY, queues=Queues(1, 1, most, True)))
        for most in (4096, 1)
    )
    assert (spare.mode, spare.rx_chunks) == (full.mode, full.rx_chunks)
    assert full.mode == "zero-copy"
    assert spare.queue_chunks and not full.queue_chunks and not full.advice
    assert spare.advice[0].cure == "ethtool -L eth0 combined 4096"


@pytest.mark.parametrize(
    ("device", "provider", "mode"),
    [
        (card("i40e", (6, 12), queues=Queues(64, 64, 64, True), ring=512), "xdp", "zero-copy"),
        (card("ice", (6, 12), queues=Queues(64, 64, 64, True), ring=2048), "xdp", "copy"),
        (card("mlx5_core", (6, 12), queues=Queues(128, 128, 128, True), ring=1024), "socket", None),
    ],
)
def test_auto_steps_down_until_the_pools_fit_the_pods_shared_memory(
    monkeypatch, device, provider, mode
):
    monkeypatch.setattr(probe, "devices_of", lambda link: [device])
    monkeypatch.setattr(plan, "_find_link", lambda mirror, name: Link(name, 2, 1500, bytes(6)))
    monkeypatch.setattr(segment, "space", lambda: (512 << 20, 512 << 20))
    monkeypatch.setattr(segment, "huge_page_folders", list)
    monkeypatch.setattr(plan.capabilities, "missing", lambda names: [])
    channels = (ChannelConfig("quotes", ports=(9000,), depth=4096),)
    config = Config(interface=(InterfaceConfig("eth0"),), channel=channels)
    (chosen,) = plan.make_plan(config, None, failed={"eth0": {"mlx5": "no."}}).interfaces
    assert (chosen.provider, chosen.needs.mode) == (provider, mode)
    told = " ".join(map(str, (*chosen.needs.advice, *chosen.advice(config.daemon))))
    assert ("/dev/shm" in told) == (mode != "zero-copy")


def test_features_are_read_as_ethtool_reads_them():
    with veth_rig("xdp") as rig, rig.host.socket() as control:
        for state in "on", "off":
            rig.host.run("ethtool", "-K", "eth0", "gro", state)
            assert devices._is_on(control, "eth0", b"rx-gro") == (state == "on")
        assert not devices._is_on(control, "eth0", b"rx-gro-hw")


def test_the_manual_has_a_row_for_each_driver():
    manual = (Path(__file__).parents[2] / "docs/xdp.md").read_text()
    rows = re.findall(r"^\| (`.*?) \|", manual, re.MULTILINE)
    assert DRIVERS.keys() - {"veth"} <= set(re.findall(r"`(\w+)`", " ".join(rows)))
