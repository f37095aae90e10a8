"""The receive loop in memory, beside the same loop in C. Both work on one pool and its rings."""

import ctypes
import ipaddress
import os
import random
import statistics
import time
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from itertools import cycle

from scapy.layers.inet import IP, UDP
from scapy.layers.l2 import Dot1Q, Ether

from benchmarks.harness import build_c, compare, interleave, two_cpus
from benchmarks.loop_layout import MemoryQueue
from tests.support.bare_tile import bare_tile
from tiled import jit
from tiled.abi.frames import CHECKSUM_GOOD, CHUNK_SLACK
from tiled.config.schema import Group
from tiled.jit.layout import address_of, offset_of
from tiled.routing import layout as routing
from tiled.routing.tables import Tables
from tiled.shm.rings import odd_stride

PORT, BATCH, RX_DEPTH, SMALL_RING = 9000, 64, 256, 256
LARGE_POOL = 1 << 30  # its headers alone are more than a core's share of the cache
ROUND_SECONDS = 0.03
VLAN = 5
UNIT = "ns a packet"


def driver():
    return jit.load("benchmarks.loop_driver", queues="benchmarks.loop_queues")


@contextmanager
def fed_tile(
    size,
    *,
    depth=SMALL_RING,
    cached=True,
    consumers=1,
    checked_by_card=True,
    idle_channels=0,
    batch=BATCH,
    senders=("192.0.2.2",),
    sources=None,
):
    stride = odd_stride(max(size, 1472) + 42 + CHUNK_SLACK)
    depth = depth if cached else 1 << (LARGE_POOL // stride).bit_length() - 1
    geometry = {"stride": stride, "rx_chunks": RX_DEPTH, "slots": depth + 64 * idle_channels}
    with bare_tile(driver(), batch=batch, **geometry) as bare:
        keys = {"copies": consumers - 1, "max_datagram": max(size, 1472), "sources": sources}
        bare.add_channel(PORT, depth, **keys)
        for number in range(idle_channels):
            bare.add_channel(PORT + 1 + number, 64)
        ethernet = Ether(src="02:00:00:00:00:02", dst="02:00:00:00:00:01")
        udp = UDP(dport=PORT) / os.urandom(size)
        frames = [bytes(ethernet / IP(src=each, dst="192.0.2.1") / udp) for each in senders]
        for chunk, frame in zip(bare.all_chunks(), cycle(frames)):
            ctypes.memmove(chunk, frame, len(frame))
        chunks = (ctypes.c_int64 * RX_DEPTH)(*bare.deal_chunks())
        bare.queue = MemoryQueue(chunks=address_of(chunks), mask=RX_DEPTH - 1, length=len(frame))
        bare.queue.flags, bare.tile.queues = CHECKSUM_GOOD * checked_by_card, address_of(bare.queue)
        yield bare


def ours(bare, export="receive_batches"):
    def run(batches):
        before = bare.counters.published
        getattr(driver(), export)(address_of(bare.tile), batches)
        return bare.counters.published - before

    return run


def theirs(bare, size):
    library, word = ctypes.CDLL(str(build_c("loop_peer.c", "-shared"))), ctypes.c_int64
    library.peer_open.restype = library.peer_run.restype = word
    queue = ctypes.byref(bare.queue, offset_of(MemoryQueue, "chunks"))
    peer = word(library.peer_open(queue, PORT, word(max(size, 1472))))
    for producer in bare.wiring.producers():
        ring = producer.slots, producer.mask + 1, producer.base, producer.stride
        library.peer_add_ring(peer, PORT, *map(word, ring))
    return lambda batches: library.peer_run(peer, word(batches))


def per_packet(run, batches):
    began = time.thread_time_ns()
    assert run(batches) == batches * BATCH, "a packet was not published"
    return (time.thread_time_ns() - began) / (batches * BATCH)


def contest(rounds, **sides):
    batches = int(ROUND_SECONDS * 1e9 / BATCH / per_packet(next(iter(sides.values())), 2000))
    return interleave(
        {name: partial(per_packet, run, batches) for name, run in sides.items()}, rounds
    )


def beside_c(title, rounds, size=64, **case):
    with fed_tile(size, **case) as bare:
        samples = contest(rounds, ours=ours(bare), theirs=theirs(bare, size))
    name = f"loop in memory, {size} bytes, {title}"
    return compare(name, "the same loop in C", *samples.values(), unit=UNIT, at_most=1.0)


def with_sources(rounds):
    """Each packet comes from one of the networks, picked at random."""
    chance = random.Random(1)
    senders = [
        str(ipaddress.IPv4Address(chance.randrange(1 << 24, 127 << 24))) for _ in range(1000)
    ]
    lengths = (chance.choice([16, 20, 24, 32]) for _ in senders)
    pairs = zip(senders, lengths, strict=True)
    sources = tuple(str(ipaddress.ip_network(pair, strict=False)) for pair in pairs)
    case = {"senders": chance.sample(senders, len(senders)), "depth": 1024}
    with fed_tile(64, sources=sources, **case) as filtered, fed_tile(64, **case) as plain:
        samples = contest(rounds, filtered=ours(filtered), plain=ours(plain))
    added = [one - other for one, other in zip(*samples.values(), strict=True)]
    notes = {"without them": statistics.median(samples["plain"])}
    name = "loop in memory, added by 1,000 sources"
    return compare(name, "3 ns", added, [3] * rounds, unit=UNIT, at_most=1, notes=notes)


@contextmanager
def mixed_tile(kind, cached):
    """Its frames are dealt at random. The pool is the same size for every kind."""
    channels, shards = 16 if kind == "16 channels" else 1, 4 if kind == "4 shards" else 1
    slots, stride = 1024 if cached else 1 << 19, odd_stride(1472 + 42 + CHUNK_SLACK)
    groups = [f"239.1.1.{number}" for number in range(64)] if "groups" in kind else []
    ethernet = Ether(
        src="02:00:00:00:00:02", dst="01:00:5e:01:01:01" if groups else "02:00:00:00:00:01"
    )
    heads = [
        (ethernet / Dot1Q(vlan=VLAN) if groups else ethernet)
        / IP(src="192.0.2.2", dst=host)
        / UDP(sport=1024 + flow, dport=PORT + number)
        for host in groups or ["192.0.2.1"]
        for number in range(channels)
        for flow in range(64 if shards > 1 else 1)
    ]
    frames = [bytes(head / bytes(64)) for head in heads]
    with (
        bare_tile(driver(), stride=stride, rx_chunks=RX_DEPTH, slots=slots) as bare,
        ExitStack() as stack,
    ):
        for number in range(channels):
            joined = tuple(map(Group, groups))
            bare.add_channel(
                PORT + number, slots // channels // shards, shards=shards, groups=joined
            )
        chance = random.Random(1)
        for chunk in bare.all_chunks():
            ctypes.memmove(chunk, chance.choice(frames), len(frames[0]))
        chunks = (ctypes.c_int64 * RX_DEPTH)(*bare.deal_chunks())
        queue = MemoryQueue(chunks=address_of(chunks), mask=RX_DEPTH - 1, length=len(frames[0]))
        queue.flags, bare.tile.queues = CHECKSUM_GOOD, address_of(queue)
        if groups:
            tables = stack.enter_context(closing(Tables()))
            tables.put(routing.VLAN, bare.tile.interface, VLAN, (2).to_bytes(8, "little"))
            bare.tile.tables = tables.address
        yield bare


def interleaved(kind, cached, rounds):
    with mixed_tile(kind, cached) as mixed, mixed_tile("one flow", cached) as plain:
        samples = contest(rounds, mixed=ours(mixed), plain=ours(plain))
    name = f"loop in memory, interleaved: {kind}" + ", pool beyond the cache" * (not cached)
    return compare(name, "one flow", *samples.values(), unit=UNIT)


def run(quick):
    rounds = 7 if quick else 21
    driver()
    os.sched_setaffinity(0, {two_cpus()[0]})
    for size in [64] if quick else [64, 512, 1472, 8972]:
        yield beside_c("in cache", rounds, size)
        if not quick:
            yield beside_c("pool beyond the cache", rounds, size, cached=False)
            yield beside_c("verifying checksums", rounds, size, checked_by_card=False)
    for consumers in [2] if quick else [2, 8]:
        for size in [64] if quick else [64, 1472]:
            yield beside_c(f"{consumers} consumers", rounds, size, consumers=consumers)
    for cached in (True,) if quick else (True, False):
        for kind in "16 channels", "4 shards", "64 groups on a VLAN":
            yield interleaved(kind, cached, rounds)
    yield with_sources(rounds)
    with fed_tile(64, idle_channels=999) as many, fed_tile(64) as one:
        samples = contest(rounds, many=ours(many, "take_turns"), one=ours(one, "take_turns"))
    yield compare(
        "loop in memory, 1,000 channels", "1 channel", *samples.values(), unit=UNIT, at_most=1.2
    )
