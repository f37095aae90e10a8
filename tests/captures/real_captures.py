"""Checks tiled against tshark on other people's captures: see docs/testing.md.

python -m tests.captures.real_captures FILE...
"""

import logging
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import tiled
from tests.captures.files import tshark

PLAIN = {"frame", "eth", "ethertype", "vlan", "ieee8021ad", "sll", "null", "raw", "ip", "ipv6"}
QUOTING = {"icmp", "icmpv6", "tcp", "pim"}  # their messages may have a copy of a datagram


def check_udp(path):
    """A frame is well-formed if tshark finds all of the payload that its headers announce."""
    fields = "udp.length", "udp.payload", "frame.protocols", "frame.cap_len", "frame.len"
    options = ["-Y", "udp", "-E", "occurrence=f"]
    with suppress(subprocess.CalledProcessError):
        rows = tshark(path, *fields, options=options)
        rows = [row for row in rows if not QUOTING & {*row[2].partition(":udp")[0].split(":")}]
        if not rows:
            return "no UDP"
        if any(int(row[0] or 0) - 8 != len(row[1]) // 2 or row[3] != row[4] for row in rows):
            return "ill-formed"
        ours = []
        with suppress(EOFError, tiled.BadCapture), tiled.open_pcap(path) as channel:
            while True:
                ours += channel.recv_batch().payloads()
        if ours == [bytes.fromhex(row[1]) for row in rows]:
            return "agrees"
        layers = {name for row in rows for name in row[2].partition(":udp")[0].split(":")}
        return f"DIFFERS: {len(ours)} of {len(rows)}, under {sorted(layers - PLAIN)}"
    return "ill-formed"


def main(*paths):
    logging.disable()
    totals = Counter()
    for path in paths:
        found = check_udp(path)
        if found.startswith("DIFFERS"):
            print(path, found)
        totals[found.partition(":")[0]] += 1
    print(dict(totals))
    return "DIFFERS" in totals


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
