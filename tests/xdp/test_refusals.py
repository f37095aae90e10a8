"""What the provider says when it cannot serve an interface."""

import sys

import pytest

from tests.support.needs import need_tool
from tests.support.rig import veth_rig
from tests.xdp.opened import details, fixed_verdict, link_of, opened
from tiled.config.schema import InterfaceConfig
from tiled.errors import ResourceError
from tiled.providers.xdp.probe import probe
from tiled.providers.xdp.program import XDP_PASS

OPEN_AND_STEER = """
import sys
from contextlib import nullcontext
from types import SimpleNamespace
from tests.xdp.opened import opened, unicast_rules
from tiled.errors import ResourceError
from tiled.providers.base import Link, Steering
link = Link("eth0", int(sys.argv[1]), 1500, bytes(6))
try:
    with opened(SimpleNamespace(entered=nullcontext), link, rx_depth=1024) as (card, _):
        card.steer(Steering(unicast_rules(link)))
        print(card.mode)
except ResourceError as error:
    print(error)
"""


@pytest.fixture
def rig():
    with veth_rig("xdp", queues=2) as made:
        yield made


def refusal(rig, name="eth0", **keys):
    with pytest.raises(ResourceError) as caught, opened(rig.host, link_of(rig.host, name), **keys):
        pass
    return str(caught.value)


def limited(rig, capabilities, locked_bytes=8 << 20):
    """What a process with only these says, once it has tried to open the card."""
    kept = "".join(f",+{name}" for name in capabilities.split())
    command = [need_tool("prlimit"), f"--memlock={locked_bytes}", need_tool("setpriv")]
    command += [f"--bounding-set=-all{kept}", sys.executable, "-c", OPEN_AND_STEER]
    return rig.host.run(*command, str(link_of(rig.host, "eth0").index)).stdout.strip()


@pytest.mark.parametrize("native", [True, False])
def test_another_program_is_named_and_left_in_place(rig, native):
    with fixed_verdict(rig, XDP_PASS, native) as identifier:
        assert f"XDP program 'firewall' (id {identifier})" in refusal(rig)
        assert details(rig.host, "eth0")["xdp"]["prog"]["id"] == identifier


def test_a_second_daemon_on_the_interface_is_refused(rig):
    with opened(rig.host, link_of(rig.host, "eth0")):
        assert "Another tiled daemon serves the interface" in refusal(rig, xdp_mode="generic")


def test_more_tiles_than_queues_gets_a_command_that_cures_it(rig):
    assert "at most 2: set tiles = 2" in refusal(rig, tiles=3)
    rig.peer.run("ethtool", "-L", "wire0", "tx", "1")
    rig.host.run("ethtool", "-L", "eth0", "rx", "1")
    rig.host.run(*refusal(rig, tiles=2).split("`")[1].split())
    with opened(rig.host, link_of(rig.host, "eth0"), tiles=2) as (card, _):
        assert len(card.tiles) == 2


def test_a_forced_mode_never_falls_back(rig):
    said = refusal(rig, xdp_mode="zero-copy")
    assert "driver of eth0 refuses zero-copy mode: veth has no zero copy" in said
    assert "xdp" not in details(rig.host, "eth0")
    rig.host.ip("link add bridge0 type bridge")
    said = refusal(rig, "bridge0", xdp_mode="copy")
    assert "driver of bridge0 refuses copy mode: bridge has no native XDP" in said


def test_only_ethernet_is_served(rig):
    assert "lo is not Ethernet" in refusal(rig, "lo")


def test_the_capabilities_that_it_names_are_enough_and_each_is_needed(rig):
    link = link_of(rig.host, "eth0")
    with rig.host.entered():
        named = probe(link, InterfaceConfig("eth0")).setup_capabilities
    assert limited(rig, " ".join(named)) == "copy"
    for lacking in named:
        said = limited(rig, " ".join(name for name in named if name != lacking))
        assert f"has taken away CAP_{lacking.upper()}." in said
        assert "root" not in said


def test_root_of_a_user_namespace_is_told_of_that(rig):
    inside = 'ip link add eth0 index 9 type veth && exec "$@"'
    command = need_tool("unshare"), "--user", "--map-root-user", "--net", "sh", "-c", inside, "sh"
    said = rig.host.run(*command, sys.executable, "-c", OPEN_AND_STEER, "9").stdout
    assert "tiled runs in a user namespace" in said
    assert "root" not in said


def test_a_low_locked_memory_limit_gets_its_cure(rig):
    said = limited(rig, "net_raw net_admin bpf", locked_bytes=1 << 20)
    assert "it needs 4.3 MiB, and the locked-memory limit is 1.0 MiB" in said
    assert "`ulimit -l unlimited`" in said
