"""Decides which groups have other listeners, from whom the fast path would take their packets."""

from collections import Counter

from tiled.host.proc import Joined, Memberships
from tiled.routing.host import Host
from tiled.supervisor.state.steering import group_mac

Shared = dict[tuple[int, bytes], str]  # who else listens, by link and group

A_SOCKET = "another program on this host has joined it"
A_DEVICE = "a container, an upper device or a packet socket listens to its MAC address"


def _lower_users(host: Host, macs: Joined, index: int, mac: bytes) -> int:
    link = host.links[index]
    if link.kind in ("macvlan", "ipvlan"):  # whose lower device may be in another namespace
        return 1
    lower = [each.index for each in host.links.values() if each.master == index]
    return sum((each, mac) in macs for each in [link.parent, *lower * (link.kind != "bridge")])


def shared_groups(host: Host, found: Memberships, ours: Joined) -> Shared:
    """A MAC address has a user for each of its link's groups, and one for each upper device.

    A link that passes the address on to lower devices counts those as users too.
    """
    explained = Counter((link, group_mac(group)) for link, group in found.groups)
    own_macs = {(link, group_mac(group)) for link, group in ours if link in host.links}
    explained.update((host.links[link].parent, mac) for link, mac in own_macs)
    explained.update({key: _lower_users(host, found.macs, *key) for key in own_macs})
    shared = {}
    for (link, group), sockets in ours.items():
        if found.groups.get((link, group), 0) > sockets:
            shared[link, group] = A_SOCKET
        elif found.macs.get((link, group_mac(group)), 0) > explained[link, group_mac(group)]:
            shared[link, group] = A_DEVICE
    return shared
