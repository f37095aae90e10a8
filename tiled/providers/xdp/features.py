"""What a driver says of its own XDP, through the netdev family of generic netlink (Linux 6.3)."""

import struct
from typing import Final, NamedTuple

from tiled.host.netlink import HEADER, Netlink, attribute, attributes

# From linux/genetlink.h and linux/netdev.h.
NETLINK_GENERIC: Final = 16
GENL_HEAD: Final = struct.Struct("=BB2x")  # command, version
GENL_ID_CTRL, CTRL_CMD_GETFAMILY, CTRL_ATTR_FAMILY_ID, CTRL_ATTR_FAMILY_NAME = 16, 3, 1, 2
NETDEV_CMD_DEV_GET, DEV_IFINDEX = 1, 1
DEV_XDP_FEATURES, DEV_XDP_ZC_MAX_SEGS, DEV_XDP_RX_METADATA_FEATURES, DEV_XSK_FEATURES = 3, 4, 5, 6
XDP_ACT_REDIRECT, XDP_ACT_XSK_ZEROCOPY, XDP_ACT_RX_SG = 2, 8, 32
XDP_RX_METADATA_TIMESTAMP, XDP_RX_METADATA_VLAN_TAG, XSK_FLAGS_TX_CHECKSUM = 1, 4, 2


class Features(NamedTuple):
    redirects: bool
    multi_buffer: bool
    zero_copy: bool
    zero_copy_pieces: int = 1  # the most chunks that one frame may take
    zero_copy_checksums: bool = False
    timestamps: bool = False
    vlan_tags: bool = False  # a program can ask for the tag that the card stripped


def _ask(kernel: Netlink, family: int, command: int, question: bytes) -> dict[int, int]:
    (answer,) = kernel.request(family, GENL_HEAD.pack(command, 1) + question)
    found = attributes(answer[HEADER.size + GENL_HEAD.size :])
    return {kind: int.from_bytes(content, "little") for kind, content in found.items()}


def read_features(index: int) -> Features | None:
    """None if the kernel is too old to say."""
    with Netlink(NETLINK_GENERIC) as kernel:
        name = attribute(CTRL_ATTR_FAMILY_NAME, b"netdev\0")
        try:
            family = _ask(kernel, GENL_ID_CTRL, CTRL_CMD_GETFAMILY, name)[CTRL_ATTR_FAMILY_ID]
        except FileNotFoundError:
            return None
        device = attribute(DEV_IFINDEX, struct.pack("=I", index))
        found = _ask(kernel, family, NETDEV_CMD_DEV_GET, device)
    actions = found[DEV_XDP_FEATURES]
    return Features(
        redirects=bool(actions & XDP_ACT_REDIRECT),
        multi_buffer=bool(actions & XDP_ACT_RX_SG),
        zero_copy=bool(actions & XDP_ACT_XSK_ZEROCOPY),
        zero_copy_pieces=found.get(DEV_XDP_ZC_MAX_SEGS, 1),
        zero_copy_checksums=bool(found.get(DEV_XSK_FEATURES, 0) & XSK_FLAGS_TX_CHECKSUM),
        timestamps=bool(found.get(DEV_XDP_RX_METADATA_FEATURES, 0) & XDP_RX_METADATA_TIMESTAMP),
        vlan_tags=bool(found.get(DEV_XDP_RX_METADATA_FEATURES, 0) & XDP_RX_METADATA_VLAN_TAG),
    )
