"""What `parse` finds in a frame."""

from tiled.jit.layout import I64, Layout

# Verdicts. The first two are datagrams to deliver.
SOUND, UNFINISHED, MALFORMED, BAD_CHECKSUM, FRAGMENT, BAD_SOURCE, BAD_TUNNEL = range(7)


class Parsed(Layout):
    ip: I64  # the address of the innermost IP header
    six: I64
    udp: I64
    length: I64  # of the payload
    vlan: I64  # 0 for none
    outer: I64  # the address of a tunnel's IPv4 header; 0 for none
    key: I64  # the tunnel's; -1 for none
