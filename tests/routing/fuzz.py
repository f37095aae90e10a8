"""Feeds damaged netlink messages to the compiled parser, and damaged tables to the look-up.

A program of its own, since what it looks for is a crash: each message lies against memory that
cannot be read. Run in a namespace with routes, as `fuzz.py SEED COUNT`.
"""

import ctypes
import mmap
import random
import socket
import sys
from collections import Counter

from pyroute2.netlink.rtnl import RTM_GETROUTE
from pyroute2.netlink.rtnl.rtmsg import rtmsg

from tests.routing.mirrored import words
from tiled.abi.routes import PATHS, REASONS, Query, Route
from tiled.host.netlink import Netlink
from tiled.jit import load
from tiled.jit.layout import address_of
from tiled.routing import layout
from tiled.routing.messages import encode
from tiled.routing.policy import STOCK_RULES
from tiled.routing.tables import Tables

ROOM = 4 * mmap.PAGESIZE
EDGES = (0, 1, 3, 4, 5, 8, 16, 24, 25, 32, 33, 128, 129, 255)


def fenced_memory():
    memory = mmap.mmap(-1, ROOM + 2 * mmap.PAGESIZE)
    start = ctypes.addressof(ctypes.c_char.from_buffer(memory)) + mmap.PAGESIZE
    for fence in (start - mmap.PAGESIZE, start + ROOM):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(fence), mmap.PAGESIZE, 0) == 0
    return memory, start


def damage(rng, samples):
    message = bytearray(rng.choice(samples))
    message[4], message[7] = rng.choice((24, 24, 25)), rng.choice((0, 1, 4, 8))
    for _ in range(rng.randrange(4)):
        at, how = rng.randrange(len(message)), rng.random()
        if how < 0.7:
            message[at] = rng.choice(EDGES) if how < 0.4 else rng.randrange(256)
        elif how < 0.85:
            del message[at + 1 :]
        else:
            message[at & ~3 :] = rng.choice(samples)[rng.randrange(28, 60, 4) :] or b"\0"
    if len(message) >= 4 and rng.random() < 0.95:
        message[:4] = len(message).to_bytes(4, "little")
    return bytes(message)


def start_again(tables):
    for family in (layout.IPV4, layout.IPV6):
        tables.start_loading(family)
        tables.put(layout.RULES, family, 0, STOCK_RULES)
    tables.put(layout.SETTINGS, 0, 0, bytes(layout.Settings()))


def main(seed, count):
    rng, tables, outcomes = random.Random(seed), Tables(route_bytes=1 << 20), Counter()
    resolve, route = load("tiled.routing.native.lookup").resolve, Route()
    with Netlink() as netlink:
        requests = (encode(rtmsg, family=family) for family in (socket.AF_INET, socket.AF_INET6))
        samples = [each for request in requests for each in netlink.dump(RTM_GETROUTE, request)]
    queries = [Query(*words(address)) for address in sys.argv[3:]]
    _memory, start = fenced_memory()
    editor = tables.editor

    def look_up():
        for family in (layout.IPV4, layout.IPV6):
            editor.families[family].state = rng.choice((layout.LIVE, layout.REPLAYING))
            tables.set_doubt(family, 0)
        resolve(tables.address, address_of(rng.choice(queries)), address_of(route))
        assert route.path in range(len(PATHS)) and route.reason in range(len(REASONS))

    for number in range(count):
        if number % 5000 == 0:
            for _ in range(1000 if number else 0):  # what a reader might meet in mid-change
                arena = rng.choice((layout.IPV4, layout.IPV6))
                first, end = layout.ARENAS[arena][0], editor.arenas[arena].top
                offsets = (rng.randrange(first, end, 16), rng.getrandbits(32))
                word = ctypes.c_uint32.from_address(tables.address + rng.randrange(first, end, 4))
                word.value = rng.choice(offsets)
                look_up()
            start_again(tables)
        look_up()
        message = damage(rng, samples)
        editor.buffer = start + ROOM - len(message) if number % 8 else start
        ctypes.memmove(editor.buffer, message, len(message))
        editor.position, editor.filled = 0, len(message)
        outcomes[tables.pump(-1, dumping=False, datagrams=0)] += 1
    print(dict(outcomes))


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]))
