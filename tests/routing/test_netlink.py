from pyroute2.netlink.rtnl import RTM_GETRULE
from pyroute2.netlink.rtnl.fibmsg import fibmsg

from tiled.host.netlink import Netlink
from tiled.routing.messages import encode


def test_one_fact_is_the_same_bytes_in_every_dump_so_that_caches_do_not_grow(host):
    with host.entered(), Netlink() as first, Netlink() as second:
        dumps = [each.dump(RTM_GETRULE, encode(fibmsg)) for each in (first, first, second)]
    assert dumps[0] and dumps[0] == dumps[1] == dumps[2]
