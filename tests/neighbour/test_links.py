"""An interface that loses its carrier, leaves, returns or changes."""

import pytest

from tests.neighbour.network import drain, shout
from tests.routing.mirrored import show
from tests.support.daemon import PORT, running
from tests.support.netns import Namespace
from tests.support.providers import PROVIDERS, rig_for
from tests.support.waiting import wait_until

GROUPS = ("233.252.0.1", {"group": "232.1.1.1", "source": "192.0.2.2"}, "ff05::db8:1")
NAMES = ("233.252.0.1", "232.1.1.1", "ff05::db8:1")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_readiness_the_log_and_a_metric_follow_the_carrier(provider):
    with rig_for(provider) as rig, running(rig, metrics=True) as daemon:

        def shows(code, value):
            line = f'tiled_carrier{{interface="{rig.interface}"}} {value}'
            return daemon.scrape("/readyz")[0] == code and line in daemon.scrape()[1]

        assert shows(200, 1.0)
        if provider == "mlx5":
            rig.host.ip(f"link set {rig.interface} carrier off")
        else:
            rig.peer.ip(f"link set {rig.wire} down")
        wait_until(lambda: shows(503, 0.0))
        assert "no carrier" in daemon.log and "no carrier" in daemon.command("status").stdout
        assert daemon.scrape("/healthz")[0] == 200
        if provider == "mlx5":
            rig.host.ip(f"link set {rig.interface} carrier on")
        else:
            rig.peer.ip(f"link set {rig.wire} up")
        wait_until(lambda: shows(200, 1.0))
        assert "the carrier is back" in daemon.log


def visit_another_namespace(rig):
    """It keeps its index, so the sockets believe that they are still members."""
    with Namespace() as elsewhere:
        rig.host.ip(f"link set {rig.interface} netns {elsewhere.path}")
        elsewhere.ip(f"link set {rig.interface} netns {rig.host.path}")
    rig.peer.ip(f"address flush dev {rig.wire} scope global")
    rig.bring_up()


def lose_ipv6(rig):
    rig.host.ip(f"link set {rig.interface} mtu 1000", f"address flush dev {rig.interface}")
    rig.peer.ip(f"address flush dev {rig.wire} scope global")
    rig.bring_up()


def flap(rig):
    rig.host.ip(f"link set {rig.interface} down", f"link set {rig.interface} up")


@pytest.mark.parametrize("provider", PROVIDERS)
def test_groups_are_joined_again_after_the_kernel_has_forgotten_them(provider):
    with rig_for(provider) as rig, running(rig, groups=GROUPS, ports=[PORT, 9001]) as daemon:
        with daemon.attach() as channel:
            can_move = provider != "mlx5"  # the virtual NIC needs its interface beside it
            for change in [visit_another_namespace] * can_move + [lose_ipv6, flap]:
                change(rig)

                def all_arrive_by_the_usual_path():
                    before = daemon.books().rx_packets[rig.path]
                    for group in NAMES:
                        for port in PORT, 9001:
                            shout(rig, [b"back"], group, port)
                    count = len(drain(channel))
                    return count == daemon.books().rx_packets[rig.path] - before == 6

                wait_until(lambda: all(name in str(show(rig.host, "maddress")) for name in NAMES))
                wait_until(all_arrive_by_the_usual_path, what=change.__name__)
