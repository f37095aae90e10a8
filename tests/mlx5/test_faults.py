"""Each fault is named, counted and survived by the teardown."""

import pytest

from tests.mlx5 import inside
from tests.mlx5.bench import PATIENCE
from tests.support.waiting import wait_until
from tiled.abi.frames import FRAME_TOO_LONG, HARDWARE_TIME
from tiled.providers.base import CardFault
from tiled.providers.mlx5.layout import SYNDROMES

EVENTS = {
    "cq_error": "completion_queue_error",
    "qp_fatal": "queue_pair_fatal",
    "qp_request_error": "queue_pair_request_error",
    "qp_access_error": "queue_pair_access_error",
    "wq_fatal": "work_queue_fatal",
    "device_fatal": "device_fatal",
}


def test_the_syndromes_are_those_of_libmlx5s_header():
    with open("/usr/include/infiniband/mlx5dv.h") as header:
        lines = [line for line in header if line.strip().startswith("MLX5_CQE_SYNDROME_")]
    assert {int(line.split()[-1].rstrip(","), 16) for line in lines} == set(SYNDROMES)


def test_every_syndrome_is_named_and_counted(bench):
    for syndrome, name in {**SYNDROMES, 0x7F: "unknown_syndrome"}.items():
        with bench.ours(depth=64) as ours:
            bench.nic.fail_request(direction="sends", syndrome=syndrome)
            with pytest.raises(CardFault, match=f"a send failed with {name} .*{syndrome:#04x}"):
                ours.send([bench.outgoing(1)], timeout=PATIENCE)
            assert ours.events() == {name: 1}


def test_a_failed_receive_stops_the_tile_with_every_chunk_accounted_for(bench):
    with bench.ours(depth=64) as ours:
        bench.nic.fail_request(direction="receives", syndrome=4, within=40)
        bench.put_on_wire(bench.numbered(50))
        with pytest.raises(CardFault, match="a receive failed with local_protection_error"):
            ours.receive(50, PATIENCE)
        assert ours.events() == {"local_protection_error": 1}
        assert ours.do(inside.chunks_are_all_there)


def test_a_frame_too_long_for_its_chunk_costs_only_itself(bench):
    frames = bench.numbered(3)
    with bench.ours() as ours:
        bench.nic.fail_request(direction="receives", syndrome=1)
        bench.put_on_wire(frames)
        first, *rest = ours.receive(3, PATIENCE)
        assert first.flags == FRAME_TOO_LONG and [frame.data for frame in rest] == frames[1:]
        assert ours.events() == {"local_length_error": 1}
        assert ours.do(inside.chunks_are_all_there)


def test_every_fatal_event_is_named_and_counted(bench):
    for event, name in EVENTS.items():
        with bench.ours(depth=64) as ours:
            bench.nic.fatal_event(name=event)
            with pytest.raises(CardFault, match=name):
                ours.check()
            assert ours.events() == {name: 1}
        assert bench.nic.counters()["queues"] == 0


def test_a_completion_that_fits_no_request_is_a_fault(bench):
    with bench.ours(depth=64) as ours:
        ours.do(inside.poke, "received.consumed", 128)
        bench.put_on_wire(bench.numbered(1))
        with pytest.raises(CardFault, match="unexpected_completion on the receive queue"):
            ours.receive(1, PATIENCE)
    with bench.ours(depth=64) as ours:
        ours.post([bench.outgoing(1)])
        ours.do(inside.poke, "completed", 1)
        ours.do(inside.poke, "posted", 2)
        with pytest.raises(CardFault, match="unexpected_completion on the send queue"):
            ours.send([], timeout=PATIENCE)


def test_the_queues_outlive_a_lost_link(bench):
    with bench.ours() as ours:
        bench.nic.cable(plugged=False)
        ours.check()
        ours.send([bench.outgoing(1)], timeout=PATIENCE)
        assert ours.events() == {"port_down": 1}
        bench.nic.cable(plugged=True)
        ours.check()
        assert ours.events() == {"port_down": 1, "port_up": 1}
        ours.send([bench.outgoing(2)], timeout=PATIENCE)
        assert bench.take_from_wire(1) == [bench.outgoing(2)]


def test_a_removed_device_is_noticed_asleep_and_awake(bench):
    with bench.ours() as asleep, bench.ours(bench.rule(1, 1)) as awake:
        asleep.arm()
        bench.nic.remove()
        assert asleep.wait(PATIENCE)
        with pytest.raises(CardFault, match=r"channel closed.*device_removed"):
            asleep.receive(1, 0)
        with pytest.raises(CardFault, match="device_removed"):
            awake.check()
        assert asleep.events() == awake.events() == {"device_removed": 1}


def test_a_send_that_never_completes_is_a_fault(bench):
    with bench.ours() as ours:
        ours.do(inside.shorten_send_timeout)
        ours.send([bench.outgoing(1)], timeout=PATIENCE)
        ours.check()
        ours.check()
        bench.nic.behave(frozen=True)
        ours.post([bench.outgoing(2)])
        with pytest.raises(CardFault, match="send_timeout"):
            wait_until(ours.check)


def test_a_timestamp_from_another_clock_is_not_passed_on(bench):
    with bench.ours() as ours:
        bench.nic.step_clock(seconds=100)
        bench.put_on_wire(bench.numbered(1))
        assert not ours.receive(1, PATIENCE)[0].flags & HARDWARE_TIME
        assert ours.events() == {"implausible_timestamp": 1}
        ours.check()
        bench.put_on_wire(bench.numbered(1))
        assert ours.receive(1, PATIENCE)[0].flags & HARDWARE_TIME
