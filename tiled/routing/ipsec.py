"""IPsec policies. We model none, so the traffic that one selects is the kernel's, both ways."""

import contextlib
import errno
import socket
import struct
from typing import Final

from msgspec import Struct

from tiled.host.netlink import HEADER, Netlink, attributes
from tiled.routing.host import number

NETLINK_XFRM: Final = 6
# From linux/xfrm.h.
XFRM_MSG_GETPOLICY, XFRM_MSG_GETDEFAULT = 0x15, 0x28
XFRMNLGRP_EXPIRE, XFRMNLGRP_POLICY = 2, 4
XFRM_POLICY_OUT: Final = 1  # 0 is inbound, and those above are for forwarding or for one socket
XFRM_POLICY_ALLOW, XFRM_USERPOLICY_BLOCK = 0, 1
XFRMA_TMPL, XFRMA_IF_ID = 5, 31
# struct xfrm_userpolicy_info: destination, source, family, their lengths, protocol; way, action.
POLICY: Final = struct.Struct("16s16s8xHBBB115xBB6x")
ADDRESS_BYTES: Final = {socket.AF_INET: 4, socket.AF_INET6: 16}


class Policy(Struct, frozen=True):
    outbound: bool
    destination: bytes
    destination_length: int
    source: bytes
    source_length: int
    protocol: int  # 0: any

    def guards(self, address: bytes, protocol: int) -> bool:
        """Whether the kernel might refuse a packet to this address of ours that came in clear."""
        if self.outbound or len(address) != len(self.destination):
            return False
        spare = 8 * len(address) - self.destination_length
        covered = (number(address) ^ number(self.destination)) >> spare == 0
        return covered and self.protocol in (0, protocol)


def parse_policy(message: bytes) -> Policy | None:
    """None if it leaves our packets as they are."""
    fields = POLICY.unpack_from(message, HEADER.size)
    destination, source, family, destination_length, source_length, protocol, way, action = fields
    kinds = attributes(message[HEADER.size + POLICY.size :])
    bypass = action == XFRM_POLICY_ALLOW and XFRMA_TMPL not in kinds
    if bypass or XFRMA_IF_ID in kinds or way > XFRM_POLICY_OUT or family not in ADDRESS_BYTES:
        return None
    size = ADDRESS_BYTES[family]
    outbound = way == XFRM_POLICY_OUT
    return Policy(
        outbound, destination[:size], destination_length, source[:size], source_length, protocol
    )


def watch_policies() -> Netlink | None:
    """A socket that is readable after a change; None if the kernel has no IPsec.

    Raises PermissionError without CAP_NET_ADMIN.
    """
    try:
        events = Netlink(NETLINK_XFRM)
    except OSError as error:
        if error.errno == errno.EPROTONOSUPPORT:
            return None
        raise
    with contextlib.ExitStack() as stack:
        stack.enter_context(events)
        events.subscribe(XFRMNLGRP_POLICY, XFRMNLGRP_EXPIRE)
        stack.pop_all()
    return events


def read_policies() -> tuple[Policy, ...]:
    with Netlink(NETLINK_XFRM) as netlink:
        found = [parse_policy(message) for message in netlink.dump(XFRM_MSG_GETPOLICY, b"")]
        try:
            (defaults,) = netlink.request(XFRM_MSG_GETDEFAULT, bytes(4))
            inbound, _, outbound = defaults[HEADER.size : HEADER.size + 3]
        except OSError as error:
            if error.errno != errno.EINVAL:  # before Linux 5.16 there is no default to set
                raise
            inbound = outbound = 0
    for is_outbound, default in ((False, inbound), (True, outbound)):
        if default == XFRM_USERPOLICY_BLOCK:
            found += [Policy(is_outbound, bytes(n), 0, bytes(n), 0, 0) for n in (4, 16)]
    return tuple(policy for policy in found if policy)
