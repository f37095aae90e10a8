"""What a user is told when the card cannot be opened."""

import errno
import os

import pytest

from tests.mlx5 import inside
from tests.mlx5.remote import remote
from tests.support.daemon import prepared, running
from tests.support.needs import need
from tests.support.rig_mlx5 import mlx5_rig
from tiled.errors import ResourceError
from tiled.providers.mlx5.selftest.ours import open_ours


def refusal(bench, opener, *arguments, **named):
    with (
        pytest.raises(ResourceError) as caught,
        remote(bench.rig, opener, bench.link, *arguments, **named),
    ):
        pass
    assert bench.nic.counters()["queues"] == 0
    return str(caught.value)


def test_a_lack_of_privilege_or_of_lockable_memory_is_explained(bench):
    assert "CAP_NET_RAW" in refusal(bench, inside.open_without, "net_raw")
    told = refusal(bench, inside.open_without, "ipc_lock", 1 << 20)
    assert "pins 1.8 MiB" in told and "limit is 1.0 MiB" in told and "LimitMEMLOCK" in told


def test_a_device_that_libibverbs_cannot_see_is_explained(bench):
    need(not os.path.exists("/dev/infiniband"), "a host with no RDMA device")
    assert "/dev/infiniband" in refusal(bench, open_ours, environment={"LD_PRELOAD": ""})


def test_the_deepest_queues_can_be_made_though_max_qp_wr_is_lower(bench):
    with bench.ours(depth=32768) as ours:
        ours.send([bench.outgoing(1)], timeout=20)


def test_queues_that_the_card_cannot_make_are_explained(bench):
    assert "takes 32768 requests. Lower rx_depth" in refusal(bench, open_ours, depth=1 << 16)
    told = refusal(bench, open_ours, environment={"MLX5_RWQ_SIGNATURE": "1"})
    assert "Unset MLX5_RWQ_SIGNATURE" in told


MISBEHAVIOURS = {
    "lost or changed": lambda nic: nic.break_promises(),
    "make the queues of mlx5_0: Input/output": lambda nic: nic.refuse(
        command="create_wq", error=errno.EIO
    ),
    "add a flow rule": lambda nic: nic.refuse(command="create_matcher", error=errno.EOPNOTSUPP),
    "switchdev mode": lambda nic: nic.enter_switchdev(own=1, source=1),
}


@pytest.mark.parametrize("reason", MISBEHAVIOURS)
def test_auto_passes_over_a_card_that_fails_its_check_and_says_why(reason):
    with mlx5_rig(provider="auto") as rig:
        MISBEHAVIOURS[reason](rig.nic)
        with running(rig) as daemon:
            (interface,) = daemon.status()["interfaces"]
            assert interface["provider"] == "xdp" and reason in daemon.log
            assert "not using mlx5: the card did not pass the check" in daemon.log
            assert rig.nic.counters()["contexts"] == 0


def test_auto_does_not_trust_a_card_that_it_cannot_try():
    with mlx5_rig(provider="auto") as rig:
        rig.host.ip("link set mlx0 down")
        with running(rig) as daemon:
            assert "it has no link" in daemon.log


def test_a_named_card_that_refuses_a_command_does_not_start():
    with mlx5_rig() as rig, prepared(rig) as daemon:
        rig.nic.refuse(command="create_wq", error=errno.EIO)
        daemon.launch()
        assert daemon.process.wait(120) == 1
        assert "cannot make the queues of mlx5_0: Input/output error" in daemon.log
