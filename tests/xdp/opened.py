"""The provider on a test host's interface, with Python in the place of the loop."""

import ctypes
import json
import mmap
import socket
from collections import deque
from contextlib import contextmanager

from tests.support.rig import HOST
from tests.support.waiting import wait_until
from tiled import jit
from tiled.abi.frames import HARDWARE_TIME, MAX_BATCH, SEND_HASH_SHIFT, Frame
from tiled.config.schema import InterfaceConfig
from tiled.jit.layout import address_of, round_up
from tiled.providers.base import Link, Rule, TileMemory
from tiled.providers.xdp import bpf
from tiled.providers.xdp.assembler import Assembler, Register
from tiled.providers.xdp.card import open_card
from tiled.providers.xdp.layout import Events
from tiled.providers.xdp.probe import probe
from tiled.routing.host import packed

PORT = 9000
SLOT_CHUNKS = 32
ETH_P_ALL = 3
PACKET_IGNORE_OUTGOING = 263, 23


def details(host, name):
    return json.loads(host.run("ip", "-j", "-d", "link", "show", name).stdout)[0]


def link_of(host, name, members=()):
    found = details(host, name)
    mac = bytes.fromhex(found["address"].replace(":", ""))
    indexes = tuple(details(host, member)["ifindex"] for member in members)
    return Link(name, found["ifindex"], found["mtu"], mac, indexes)


def unicast_rules(link, first=PORT, last=PORT):
    return tuple(Rule(packed(address), first, last, link.mac) for address in HOST.values())


def tap(host, name):
    """A socket that sends whole frames, and receives those that reach this host's kernel."""
    made = host.socket(socket.AF_PACKET, socket.SOCK_RAW)
    made.setsockopt(*PACKET_IGNORE_OUTGOING, 1)
    made.bind((name, ETH_P_ALL))
    return made


@contextmanager
def fixed_verdict(rig, verdict, native=True):
    """Another program on the rig's interface, named "firewall". Yields its id."""
    code = Assembler()
    code.do(Register.R0, "=", verdict)
    code.exit()
    with open(bpf.load_program(code.finish(), bpf.F_XDP_HAS_FRAGS, "firewall"), "rb", 0) as program:
        index = link_of(rig.host, rig.interface).index
        with rig.host.entered():
            link = bpf.attach(program.fileno(), index, native=native)
        with open(link, "rb", 0):
            yield details(rig.host, rig.interface)["xdp"]["prog"]["id"]


class Tile:
    """Swaps each received chunk for another, as publishing does."""

    def __init__(self, needs):
        count = needs.tx_chunks + needs.rx_chunks + SLOT_CHUNKS
        self.pool = mmap.mmap(-1, round_up(4096 + count * needs.stride, mmap.PAGESIZE))
        base = address_of(ctypes.c_char.from_buffer(self.pool))
        chunks = [base + 4096 + number * needs.stride for number in range(count)]
        self.chunks = chunks[needs.tx_chunks :]
        self.in_slots = deque(self.chunks[needs.rx_chunks :])
        self.events = Events()
        given = self.chunks[: needs.rx_chunks]
        self.memory = TileMemory(base, len(self.pool), given, chunks[0], address_of(self.events))
        self.frames = (Frame * MAX_BATCH)()
        self.code = jit.load("tests.xdp.driver")
        self.flags, self.times = set(), []
        self.queues = None

    def call(self, name, *arguments):
        return getattr(self.code, name)(self.queues.address, *arguments)

    def receive(self, limit=64):
        count = self.call("receive", address_of(self.frames), limit)
        found = []
        for frame in self.frames[:count]:
            found.append(ctypes.string_at(frame.start, frame.length))
            self.flags.add(frame.flags)
            self.times.append(frame.timestamp if frame.flags & HARDWARE_TIME else None)
            if frame.chunk:
                self.in_slots.append(frame.chunk)
                frame.chunk = self.in_slots.popleft()
        if count:
            self.call("refill", address_of(self.frames), count)
        return found

    def collect(self, count, limit=64):
        found = []
        wait_until(
            lambda: found.extend(self.receive(limit)) or len(found) >= count, what=lambda: found
        )
        return found

    def submit(self, frame, flow=0):
        """False if the queue is full."""
        place = Frame(length=len(frame), flags=flow << SEND_HASH_SHIFT)
        if not self.call("reserve", address_of(place), 1):
            return False
        ctypes.memmove(place.start, frame, len(frame))
        self.call("submit", address_of(place), 1)
        return True

    def flush(self):
        self.call("flush")
        wait_until(lambda: self.call("complete") == 0, what="every send to complete")


@contextmanager
def opened(host, link, **keys):
    """Yield the card and its tiles. On leaving, every chunk must be with the card or in a slot."""
    settings = InterfaceConfig(link.name, **{"rx_depth": 256, "tx_depth": 128, **keys})
    with host.entered():
        needs = probe(link, settings)
        tiles = [Tile(needs) for _ in range(settings.tiles)]
        with open_card(link, settings, needs, [tile.memory for tile in tiles]) as card:
            for tile, queues in zip(tiles, card.tiles, strict=True):
                tile.queues = queues
            yield card, tiles
            for number, tile in enumerate(tiles):
                assert sorted([*card.chunks_held(number), *tile.in_slots]) == tile.chunks
