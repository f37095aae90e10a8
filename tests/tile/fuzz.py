"""Feeds the loop mutant frames or send rings, and prints its books.

Guard pages are the bounds checks, so a read outside a chunk or a control ends this process.
"""

import ctypes
import json
import os
import random
import struct
import sys

import numpy as np
from scapy.layers.inet import IP, UDP, IPOption_RR, IPOption_Timestamp
from scapy.layers.inet6 import IPv6, IPv6ExtHdrDestOpt, IPv6ExtHdrFragment, IPv6ExtHdrHopByHop
from scapy.layers.l2 import GRE, Dot1Q, Ether

from tests.support.bare_tile import bare_tile
from tests.tile.fuzz_layout import SEED_SIZE, Fuzzer
from tiled import jit
from tiled.abi import layout
from tiled.abi.formats import pack_address
from tiled.abi.frames import CHUNK_SLACK, SEND_CHECKSUM
from tiled.abi.layout import PAGE, Slot, TileStatus
from tiled.abi.routes import FAST
from tiled.abi.tile import NEVER, Sender, TileChannel, TxSockets
from tiled.client.address import HEADER
from tiled.config import PayloadField
from tiled.jit.layout import address_of
from tiled.shm import rings
from tiled.shm.mapping import Mapping

PORT, DEPTH, LONGEST = 9000, 64, 1472
libc = ctypes.CDLL(None)


def guard(address):
    assert libc.mprotect(ctypes.c_void_p(address), ctypes.c_size_t(PAGE), 0) == 0


def before_a_guard(size):
    """The mapping, and the address of `size` bytes that end where its guard page starts."""
    memory = Mapping((size // PAGE + 2) * PAGE)
    guard(end := memory.address + memory.size - PAGE)
    return memory, end - size


def seeds():
    four, six = IP(src="192.0.2.2", dst="192.0.2.1"), IPv6(src="2001:db8::2", dst="2001:db8::1")
    with_options = four.copy()
    with_options.options = [IPOption_RR(routers=["0.0.0.0"]), IPOption_Timestamp()]
    extended = six / IPv6ExtHdrHopByHop() / IPv6ExtHdrDestOpt() / IPv6ExtHdrFragment()
    tunnels = four / GRE() / four, four / GRE(key_present=1, key=5) / six
    for headers in four, four, six, with_options, extended, Dot1Q(vlan=7) / four, *tunnels:
        for port, checksum in (PORT, None), (PORT + 1, None), (PORT + 1, 0):
            udp = UDP(dport=port, chksum=checksum) / bytes(range(20))
            frame = bytes(Ether(src="02:00:00:00:00:02", dst="02:00:00:00:00:01") / headers / udp)
            yield frame.ljust(SEED_SIZE - 1, b"\0") + bytes([len(frame)])


def feed_frames(code, bare, count):
    slots = [
        np.frombuffer((Slot * DEPTH).from_address(producer.slots), np.uint16).reshape(DEPTH, -1)
        for producer in bare.wiring.producers()
    ]
    for batch in range(count // bare.tile.batch):
        code.receive_batch(address_of(bare.tile))
        for words in slots if batch % 16 == 0 else ():  # what a consumer would be told to read
            length, payload, frame_back = words[:, 12:15].T.astype(int)
            assert (payload + length <= PAGE).all() and (frame_back <= payload).all()


def feed_send_rings(code, bare, count, rng):
    size, tile = layout.SEND_RING_SIZE, bare.tile
    _control, ring = before_a_guard(rings.control_stride(size) - layout.TileControl.SIZE)
    no_socket = os.open(os.devnull, os.O_RDONLY)  # so that nothing leaves
    endpoint, head, status = TxSockets(PORT, no_socket, no_socket), ctypes.c_int64(), TileStatus()
    channel = TileChannel(max_datagram=LONGEST, tx_sockets=address_of(endpoint), tx_port_count=1)
    sender = Sender(head=address_of(head), ring=ring, size=size, status=address_of(status))
    sender.channel, tile.hot, tile.epoch_ends = address_of(channel), address_of(sender), NEVER
    hosts = "127.0.0.1", "::1", "192.0.2.2"
    usual = [HEADER.pack(pack_address(host), bytes(16), PORT + 1, 0, 0) for host in hosts]
    for _ in range(count // 10):
        flow = tile.flows[0]  # the first that a batch tries: make it one for the fast path
        ctypes.memmove(flow.key, usual[2], HEADER.size)
        flow.channel, flow.epoch, flow.path = sender.channel, tile.epoch, FAST
        flow.six, flow.submit_flags = rng.randrange(2), rng.choice([0, SEND_CHECKSUM])
        flow.room, flow.ip, flow.outer = LONGEST - 20 * flow.six, 14, 0
        flow.ident = address_of(tile.idents[0])
        flow.header_length = 42 + 20 * flow.six
        keys = rng.choice([usual, 9 * usual[2:]])  # many flows, or runs of one
        sender.tail = position = rng.choice(
            [size - 16 * rng.randrange(300), 16 * rng.getrandbits(58)]
        )
        for _ in range(10):
            odd = rng.choice([LONGEST + 1, 65535, 65536, -16, 2**63 - 1, rng.getrandbits(63)])
            length = rng.choice([0, LONGEST, rng.randrange(LONGEST), rng.randrange(100)])
            length = odd if rng.random() < 0.05 else length
            record = rng.choice([*keys, usual[2], rng.randbytes(40)]) + struct.pack("q", length)
            ctypes.memmove(ring + position % size, record, len(record))
            position += (48 + length % 70_000 + 15) & -16
        head.value = rng.choice(
            [position] * 5 + [position - 16, sender.tail + size, rng.getrandbits(64)]
        )
        for _ in range(12):
            code.send_batch(address_of(tile))


def main(what, count, slack):
    code = jit.load("tests.tile.fuzz_driver", queues="tests.tile.fuzz_queues")
    with bare_tile(code, stride=2 * PAGE, rx_chunks=64, slots=4 * DEPTH) as bare:
        bare.add_channel(PORT, DEPTH, copies=1, max_datagram=LONGEST)
        bare.add_channel(PORT + 1, DEPTH, shards=3, shard_by=PayloadField(12, 8))
        packed = b"".join(seeds())
        content = ctypes.create_string_buffer(packed)
        _sent, send_buffer = before_a_guard(42 + LONGEST + CHUNK_SLACK)
        fuzzer = Fuzzer(random=1, seeds=address_of(content), seed_count=len(packed) // SEED_SIZE)
        fuzzer.slack, fuzzer.send_buffer, fuzzer.chunks[:64] = (
            slack,
            send_buffer,
            bare.deal_chunks(),
        )
        bare.tile.queues = address_of(fuzzer)
        for chunk in bare.all_chunks():
            guard(chunk + PAGE)
        if what == "frames":
            feed_frames(code, bare, count)
        else:
            feed_send_rings(code, bare, count, random.Random(1))
        books = bare.counters
        audit = bare.runner.audit(bare.wiring.swapping_rings(), lambda: fuzzer.chunks[:64])
        report = {name: list(getattr(books, name)) for name in ("rx_packets", "tx_packets")}
        report["rx_dropped"] = dict(zip(layout.RX_DROPS, books.rx_dropped, strict=False))
        report["tx_dropped"] = dict(zip(layout.TX_DROPS, books.tx_dropped, strict=False))
        print(
            json.dumps(
                report | {"published": books.published, "accepted": books.accepted, "chunks": audit}
            )
        )


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), int(sys.argv[3]))
