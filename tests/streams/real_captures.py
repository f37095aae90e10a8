"""Checks tiled against tshark on other people's captures: see docs/testing.md.

python -m tests.streams.real_captures udp FILE...
python -m tests.streams.real_captures MOLDUDP64|IEX_TP|MDP3 FILE...
"""

import logging
import random
import struct
import subprocess
import sys
import tempfile
from collections import Counter, defaultdict
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import tiled
from tests.streams.captures import channel_of, tshark
from tests.streams.exchanges import drain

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


def messages_of(name, payload):
    """Its session, its first number, how many it takes, and its messages."""
    if name == "MOLDUDP64":
        session, number, count = struct.unpack_from(">10sQH", payload)
    elif name == "IEX_TP":
        session, count, number = struct.unpack_from("<8xI2xH8xq", payload)
    else:
        session, number, count = 0, *struct.unpack_from("<I", payload), 1
    at, messages = getattr(tiled.formats, name).header, []
    while at < len(payload):
        length = int.from_bytes(payload[at : at + 2], "big" if name == "MOLDUDP64" else "little")
        end = at + length + 2 * (name != "MDP3")
        messages.append(payload[at + 2 : end])
        at = end
    return session, number, count % 0xFFFF, messages


def check_feed(name, payloads, folder):
    """Deals one port's packets onto two lines, each of which loses a twentieth."""
    chance, lines, expected, gaps, following = random.Random(1), ([], []), [], [], None
    numbers = [messages_of(name, payload)[1] for payload in payloads]
    if any(1 < after < before for before, after in pairwise(numbers)):
        return Counter(["spliced out of order"])
    for index, payload in enumerate(payloads):
        having = [line for line in lines if chance.random() > 0.05 or len(payloads) < 100]
        for line in having:
            line.append((10 * index + 300 * (line is lines[1]), payload))
        _, number, count, messages = messages_of(name, payload)
        if index and number < numbers[index - 1]:  # the sender starts again
            following = 1
        if having and number >= (following or number):
            if number > (following or number):
                gaps.append((following, number - following))
            expected += [(number + n * (name != "MDP3"), each) for n, each in enumerate(messages)]
            following = number + count
    with channel_of(folder / "a", lines[0]) as a, channel_of(folder / "b", lines[1]) as b:
        feed = tiled.feed([a, b], getattr(tiled.formats, name))
        found = [row[1:] for row in drain(feed)]
    if found == expected and feed.gaps == gaps:
        return Counter(
            streams=1, messages=len(found), gaps=len(gaps), resets=feed.stats()["resets"]
        )
    return Counter([f"DIFFERS: {len(found)} of {len(expected)} messages, {feed.stats()}"])


def main(name, *paths):
    logging.disable()
    totals = Counter()
    for path in paths:
        if name == "udp":
            found = Counter([check_udp(path)])
        else:
            ports, found = defaultdict(list), Counter()
            for port, payload in tshark(path, "udp.dstport", "udp.payload", may_be_cut=True):
                ports[port] += [bytes.fromhex(payload)] * bool(port)
            with tempfile.TemporaryDirectory() as folder:
                for payloads in ports.values():
                    found += check_feed(name, payloads, Path(folder))
        for key in found:
            if key.startswith("DIFFERS"):
                print(path, key)
            totals[key.partition(":")[0]] += found[key]
    print(dict(totals))
    return "DIFFERS" in totals


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
