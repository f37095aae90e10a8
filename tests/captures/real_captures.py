"""Checks open_pcap against tshark on other people's captures.

python -m tests.captures.real_captures FILE...

There are samples in the-tcpdump-group/tcpdump and seladb/PcapPlusPlus, on GitHub.
"""

import logging
import subprocess
import sys
from collections import Counter
from contextlib import suppress

import tiled
from tests.captures.files import tshark

QUOTING = {"icmp", "icmpv6", "tcp", "pim"}  # their messages may have a copy of a datagram
TUNNELS = {"vxlan", "geneve", "nsh"}  # that open_pcap opens, though they are UDP


class Remarks(logging.Handler):
    def __init__(self):
        super().__init__()
        self.said = []

    def emit(self, record):
        self.said.append(record.getMessage())


def by_tshark(path):
    """Each frame's datagram, outside of all but TUNNELS. None if its headers announce more."""
    fields = "frame.protocols", "udp.length", "udp.payload"
    found = []
    for layers, lengths, payloads in tshark(path, *fields, options=["-Y", "udp"]):
        outside, *inside = f"{layers}:".split(":udp:")
        depth = 0
        while depth < len(inside) and inside[depth].split(":")[0] in TUNNELS:
            outside, depth = f"{outside}:{inside[depth]}", depth + 1
        if depth < len(inside) and not QUOTING & {*outside.split(":")}:
            length, payload = ((each.split(",") + [""] * 9)[depth] for each in (lengths, payloads))
            data, size = bytes.fromhex(payload), int(length or 0) - 8
            found.append(data[:size] if 0 <= size <= len(data) else None)
    return found


def check(path, remarks):
    try:
        theirs = by_tshark(path)
    except subprocess.CalledProcessError:
        return "tshark refuses it"
    ours, remarks.said, copies = [], [], 0
    try:
        with tiled.open_pcap(path, direction="both") as channel:
            with suppress(EOFError):
                while True:
                    ours += channel.recv_batch().payloads()
            copies = channel.stats()["copies"]
    except tiled.BadCapture as error:
        remarks.said.append(str(error))
    whole = [each for each in theirs if each is not None]
    if ours == whole:
        return "agrees" if ours else "neither finds whole UDP"
    left = iter(whole)
    is_part = all(each in left for each in ours)
    if is_part and len(ours) + copies >= len(whole):
        return "agrees, but for copies"
    if is_part and remarks.said:
        return f"names what it passed over: {len(ours)} of {len(whole)}, {remarks.said}"
    return f"DIFFERS: {len(ours)} and {len(whole)} of {len(theirs)}, {remarks.said}"


def main(*paths):
    logging.getLogger("tiled").addHandler(remarks := Remarks())
    totals = Counter()
    for path in paths:
        found = check(path, remarks)
        if ":" in found:
            print(path, found, flush=True)
        totals[found.partition(":")[0]] += 1
    print(dict(totals))
    return "DIFFERS" in totals


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
