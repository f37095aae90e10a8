"""What a user is told when the card cannot be opened."""

import os
import sysconfig

import pytest

from tests.mlx5 import inside
from tests.mlx5.remote import remote
from tests.support.needs import need, need_tool
from tiled.errors import ResourceError
from tiled.providers.mlx5.selftest.ours import open_ours
from tiled.rdma.library import SYSTEM_FOLDERS, find_pyverbs


def refusal(bench, opener, *arguments, **named):
    with (
        pytest.raises(ResourceError) as caught,
        remote(bench.rig, opener, bench.link, *arguments, **named),
    ):
        pass
    assert bench.nic.counters()["queues"] == 0
    return str(caught.value)


def test_the_distributions_pyverbs_is_found_from_a_virtual_environment(bench):
    need(find_pyverbs().resolve().is_relative_to(SYSTEM_FOLDERS[0]), "Debian's python3-pyverbs")
    with remote(bench.rig, inside.open_with_pyverbs_from, bench.link, None) as ours:
        assert ours.do(inside.through) == "pyverbs"


def test_it_does_without_a_missing_or_foreign_pyverbs_and_says_why(bench, tmp_path):
    def told():
        with remote(bench.rig, inside.open_with_pyverbs_from, bench.link, [str(tmp_path)]) as ours:
            ours.send([bench.outgoing(1)], timeout=20)
            return ours.do(inside.through)

    assert told() == "direct calls, since pyverbs is not installed"
    (package := tmp_path / "pyverbs").mkdir()
    (package / "device.cpython-36m-x86_64-linux-gnu.so").touch()
    assert "built for another Python" in told()

    # As one from another release does, this needs a symbol that the host's library lacks.
    source = "extern int ibv_from_the_future; int *PyInit_device = &ibv_from_the_future;"
    module = package / f"device{sysconfig.get_config_var('EXT_SUFFIX')}"
    command = need_tool("cc"), "-shared", "-fPIC", "-xc", "-", "-o", module
    bench.rig.host.run(*command, input=source)
    assert "does not match this host's libibverbs" in told() and "ibv_from_the_future" in told()


def test_an_unknown_layout_of_pyverbs_is_not_used(bench):
    with remote(bench.rig, inside.open_with_another_pyverbs_layout, bench.link) as ours:
        assert "in an unknown way" in ours.do(inside.through)


def test_a_lack_of_privilege_or_of_lockable_memory_is_explained(bench):
    assert "CAP_NET_RAW" in refusal(bench, inside.open_without, "net_raw")
    told = refusal(bench, inside.open_without, "ipc_lock", 1 << 20)
    assert "pins 1.7 MiB" in told and "limit is 1.0 MiB" in told and "LimitMEMLOCK" in told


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
