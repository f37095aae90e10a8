"""Relays unicast datagrams to a multicast group, with no consumer at all.

[[channel]]
name = "relay"
ports = 9000
sources = ["192.0.2.0/24"]
interface = "eth0"
multicast_ttl = 4
handler = "/etc/tiled/handler_relay.py:relay"
"""

import tiled

GROUP = ("239.1.2.3", 9001)


@tiled.handler
def relay(packet):
    packet.destination = GROUP
    return tiled.FORWARD
