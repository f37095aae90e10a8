"""Two hosts with the virtual NIC between them."""

import os
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from tests.support.needs import need, need_tool
from tests.support.netns import Namespace
from tests.support.rig import HOST, Rig
from tests.virtual_nic.launch import VirtualNic, virtual_nic

PROFILES = ("older", "newer")  # tests/card/profiles.py also has "bare", with no offloads
USUAL_PROFILE = os.environ.get("TILED_TEST_PROFILE", "newer")  # for tests that any provider passes
USUAL_TUNE = os.environ.get("TILED_TEST_TUNE", "latency")


@dataclass
class Mlx5Rig(Rig):
    nic: VirtualNic = None  # for faults and the card's own counters


@contextmanager
def mlx5_rig(*, profile="newer", mtu=1500, seed=1, **settings):
    need_tool("cc")
    need_tool("ibv_devinfo")
    need(Path("/dev/net/tun").exists(), "/dev/net/tun")
    with Namespace() as host, Namespace() as peer, ExitStack() as stack:
        with host.entered():
            nic = stack.enter_context(virtual_nic(profile, seed))
        host.ip(f"link set wire0 netns {peer.path}")
        settings = {"provider": "mlx5", **settings}
        environment = dict(nic.environment)
        rig = Mlx5Rig(host, peer, "mlx0", "wire0", settings, environment, nic).bring_up(mtu)
        # Unlike a veth's, this card's ARP answer comes late, and the peer's kernel lets new
        # packets overtake those that waited for it.
        for address in HOST.values():
            peer.run("ping", "-c1", address)
        yield rig
