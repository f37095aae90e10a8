import pytest

from tests.routing.mirrored import GATEWAY_MACS, mirrored
from tests.support.rig import veth_rig


@pytest.fixture
def rig():
    """Two hosts. The first has a default route for each family, and knows its gateways."""
    with veth_rig("xdp") as rig:
        rig.host.ip(
            *(f"neigh add {name} lladdr {mac} dev eth0" for name, mac in GATEWAY_MACS.items()),
            "route add default via 192.0.2.10",
            "route add default via 2001:db8::10",
        )
        yield rig


@pytest.fixture
def view(rig):
    with mirrored(rig.host) as view:
        yield view
