"""The model of a ConnectX refuses what firmware must, so that a test under it can fail."""

import ctypes

import pytest

from tests.card.profiles import LAB_PROFILES
from tests.connectx.device import Device
from tests.connectx.ifc import Headers
from tests.connectx.objects import BAD_OPCODE, BAD_PARAMETER, BAD_RESOURCE, BAD_STATE
from tests.support.rig_card import MODELS, card_rig
from tests.vm.debian import MLX5_HEADERS
from tiled.providers.base import CardFault, Rule
from tiled.providers.mlx5.layout import DataSegment
from tiled.providers.mlx5.probe import link_named
from tiled.providers.mlx5.selftest.frames import Datagram, packed
from tiled.providers.mlx5.selftest.ours import open_ours

pytestmark = pytest.mark.parametrize("card", MODELS)


def test_commands_that_break_the_firmwares_rules_are_refused(card):
    headers = Headers(MLX5_HEADERS)
    device = Device(headers, LAB_PROFILES[card], bytes(6), -1)

    def status_of(name, **fields):
        request = headers.new(f"{name}_in", opcode=headers.constants[f"MLX5_CMD_OP_{name.upper()}"])
        return device.firmware.execute(bytes(request.set(**fields)), 64)[0]

    assert status_of("create_tis", ctx={"transport_domain": 1}) == BAD_RESOURCE
    assert (
        status_of("alloc_transport_domain")
        == status_of("create_tis", ctx={"transport_domain": 1})
        == 0
    )
    assert status_of("dealloc_transport_domain", transport_domain=1) == BAD_STATE
    assert status_of("create_flow_table", flow_table_context={"level": 3, "log_size": 2}) == 0
    backwards = {"level": 4, "table_miss_action": 1, "table_miss_id": 1}
    assert status_of("create_flow_table", flow_table_context=backwards) == BAD_PARAMETER
    assert status_of("create_flow_group", table_id=1, end_flow_index=4) == BAD_PARAMETER
    assert status_of("create_dct") == BAD_OPCODE
    assert status_of("teardown_hca") == 0
    assert len(device.objections) == 6 and "left these in the card" in device.objections[-1]


def test_a_key_without_the_right_to_write_fails_a_receive_and_flushes_the_rest(card):
    with card_rig(card) as rig, rig.host.entered():
        link = link_named("eth0")
        with open_ours(link, depth=64) as ours, open_ours(link, depth=64) as other:
            ours.steer([Rule(packed("198.18.0.2"), 9, 9, link.mac)])
            request = DataSegment.at(ours.queues[0].receive_ring)
            request.address, request.lkey = ours._ring.address, ours.card.pins.pin("", ours._ring)
            other.send([bytes(Datagram(link.mac, "198.18.0.1", "198.18.0.2", 9))], timeout=20)
            with pytest.raises(CardFault, match="local_protection_error"):
                ours.receive(1, 20)
            assert ctypes.string_at(ours._ring.address, 64) == bytes(64)
            assert rig.nic.counters()["errors"] >= 64
        assert rig.nic.objections() == ["1 requests failed, with syndrome 4"]
