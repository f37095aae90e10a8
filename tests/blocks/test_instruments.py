"""SPEAD beside spead2, and VDIF beside baseband."""

import functools
import random
import socket
from itertools import chain

import numba
import numpy as np
import pytest
import scipy
import spead2
import spead2.recv
import spead2.send
from spead2.numba import intp_to_voidptr
from spead2.recv.numba import chunk_place_data

import tiled
from tests.blocks.instrument import spead_heap, spead_stop, vita49_packet
from tests.captures.files import channel_of, udp_frame, write_frames
from tests.client.talk import example
from tests.support.daemon import PORT, running
from tests.support.needs import size
from tests.support.netns import Namespace
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import PEER
from tests.support.waiting import wait_until
from tiled import formats

TIME, ANTENNA, VOLTAGES = 0x1600, 0x4101, 0x4300
SOURCES, STEP, ROWS = 4, 4096, 64
HOW = formats.spead(TIME, step=STEP, source=ANTENNA, sources=SOURCES)


def packets_of(source, ticks, payload, packet_size, *, repeats=True, is_plain=False):
    """What one spead2 sender puts on the wire. A plain one has descriptors in its first heap,
    and counts its heaps from 1.
    """
    items = spead2.send.ItemGroup(flavour=spead2.Flavour(4, 64, 48, 0))
    items.add_item(TIME, "time", "", (), format=[("u", 48)])
    items.add_item(VOLTAGES, "voltages", "", (payload,), dtype=np.uint8)
    items.add_item(ANTENNA, "antenna", "", (), format=[("u", 48)])
    chance = np.random.default_rng(source)
    heaps = [] if is_plain else [items.get_start(), items.get_heap(descriptors="all", data="none")]
    for tick in range(ticks):
        items["time"].value, items["antenna"].value = tick * STEP, source
        items["voltages"].value = chance.integers(1, 256, payload, np.uint8)
        heaps.append(items.get_heap(data="all"))
        heaps[-1].repeat_pointers = repeats
    heaps.append(items.get_end())
    return [
        list(
            spead2.send.PacketGenerator(
                heap, number if is_plain else 4 * number + source, packet_size
            )
        )
        for number, heap in enumerate(heaps, 1)
    ]


@functools.cache
def chunk_placer(payload, rows, sources):
    @numba.cfunc(numba.void(numba.types.CPointer(chunk_place_data), numba.uintp), nopython=True)
    def place(pointer, _):
        data = numba.carray(pointer, 1)[0]
        items = numba.carray(intp_to_voidptr(data.items), 3, dtype=np.int64)
        if items[0] >= 0 and items[1] >= 0 and items[2] == payload:
            data.chunk_id, data.heap_index = divmod(items[0] // STEP * sources + items[1], rows)
            data.heap_offset = data.heap_index * payload

    return place


def chunk_stream(
    payload, rows=ROWS, window=4, chunks=64, in_order=False, sources=SOURCES, heaps=64
):
    place = chunk_placer(payload, rows, sources)
    function = scipy.LowLevelCallable(place.ctypes, signature="void (void *, size_t)")
    items = [TIME, ANTENNA, spead2.HEAP_LENGTH_ID]
    rings = spead2.recv.ChunkRingbuffer(64), spead2.recv.ChunkRingbuffer(64)
    stream = spead2.recv.ChunkRingStream(
        spead2.ThreadPool(),
        spead2.recv.StreamConfig(
            max_heaps=4 if in_order else heaps,
            stop_on_stop_item=False,
            allow_out_of_order=not in_order,
        ),
        spead2.recv.ChunkStreamConfig(items=items, max_chunks=window, place=function),
        *rings,
    )
    for _ in range(chunks):
        present, data = np.zeros(rows, np.uint8), np.zeros((rows, payload), np.uint8)
        stream.add_free_chunk(spead2.recv.Chunk(present=present, data=data))
    return stream, place


def by_spead2(packets, payload):
    stream, _kept = chunk_stream(payload)
    stream.add_buffer_reader(b"".join(packets))
    return [
        (chunk.chunk_id, (chunk.data * chunk.present[:, None]).tobytes(), chunk.present.tolist())
        for chunk in stream.data_ringbuffer
    ]


def on_a_bad_wire(payload, packet_size):
    """Each packet with its source. Some are lost, and the rest are out of order."""
    chance, senders = random.Random(1), [packets_of(n, 160, payload, packet_size) for n in range(4)]
    turns = [
        [(source, packet) for source, heap in enumerate(heaps) for packet in heap]
        for heaps in zip(*senders, strict=True)
    ]
    data = [each for turn in turns[2:-1] for each in turn if chance.random() > 0.02]
    order = sorted(range(len(data)), key=lambda index: index + 30 * chance.random())
    return [*turns[0], *turns[1], *(data[index] for index in order), *turns[-1]]


@pytest.mark.parametrize("provider", PROVIDERS)
def test_the_example_gets_the_blocks_and_masks_that_spead2_gets(provider, tmp_path):
    wire = on_a_bad_wire(8192, 8972)
    with (
        rig_for(provider, mtu=9000) as rig,
        running(rig, groups=["239.2.0.0+3"], interface=rig.interface, depth=1024) as daemon,
        example(daemon, "spead_blocks.py", "test", tmp_path) as process,
        rig.peer.socket() as sender,
    ):
        process.line()
        here = socket.inet_aton(PEER[socket.AF_INET])
        sender.setsockopt(socket.IPPROTO_IP, socket.IP_MULTICAST_IF, here)
        for count, (source, packet) in enumerate(wire, 1):
            sender.sendto(packet, (f"239.2.0.{source}", PORT))
            if count % 32 == 0:
                wait_until(lambda count=count: daemon.books().published == count)
        assert "'skipped': 12" in process.finish()
        assert daemon.settled_books().rx_packets[rig.path] == len(wire)
    saved = [(int(path.stem), np.load(path)) for path in sorted(tmp_path.glob("*.npz"))]
    ours = [(index, each["data"].tobytes(), each["present"].tolist()) for index, each in saved]
    is_same = ours == by_spead2([packet for _, packet in wire], 8192)
    assert is_same and len(ours) == 10 and not all(ours[3][2] + ours[4][2])


def test_spead2s_own_udp_stream():
    items, heaps = spead2.send.ItemGroup(), np.random.default_rng(1).integers(0, 256, (24, 8192))
    items.add_item(TIME, "time", "", (), format=[("u", 40)])
    items.add_item(VOLTAGES, "voltages", "", (8192,), dtype=np.uint8)
    with Namespace() as host, running(host) as daemon, daemon.attach() as channel:
        with host.entered():
            stream = spead2.send.UdpStream(spead2.ThreadPool(), [("127.0.0.1", PORT)])
        for tick, heap in enumerate(heaps):
            items["time"].value, items["voltages"].value = tick, heap.astype(np.uint8)
            stream.send_heap(items.get_heap())
        stream.send_heap(items.get_end())
        blocks = tiled.assemble(channel, formats.spead(TIME), 8, 8192, timeout=None)
        assert np.array_equal(np.concatenate([block.data.copy() for block in blocks]), heaps)


def blocks_of(path, packets, how, rows, payload):
    with channel_of(path, packets) as channel:
        blocks = tiled.assemble(channel, how, rows, payload)
        return [(b.index, b.data.tobytes(), b.present.tolist()) for b in blocks], blocks.stats()


def test_heaps_of_many_packets_agree_with_spead2(tmp_path):
    wire = [packet for _, packet in on_a_bad_wire(5003, 1472)]
    doubled = [each for packet in wire[:-4] for each in [packet] * (1 + (packet[-1] < 30))]
    how = formats.spead(TIME, step=STEP, source=ANTENNA, sources=SOURCES, stops=0)
    ours, stats = blocks_of(tmp_path / "f", doubled + wire[-4:], how, ROWS, 5003)
    is_same = ours == by_spead2(wire, 5003)
    assert is_same and stats["missing"] > 20 and stats["duplicate"] > 100


@pytest.mark.parametrize("packet_size", [200, 1472, 9000])
def test_a_plain_sender_has_descriptors_among_its_data_and_ends_the_stream(tmp_path, packet_size):
    heaps = packets_of(0, 8, 3000, packet_size, repeats=False, is_plain=True)
    packets = [packet for heap in heaps for packet in heap]
    after = packets_of(0, 20, 3000, 9000)[12]
    ours, stats = blocks_of(
        tmp_path / "f", packets + after, formats.spead(TIME, step=STEP), 8, 3000
    )
    chance = np.random.default_rng(0)
    sent = b"".join(chance.integers(1, 256, 3000, np.uint8).tobytes() for _ in range(8))
    assert ours == [(0, sent, [True] * 8)] and not stats["misplaced"]


def test_senders_may_count_their_heaps_alike(tmp_path):
    senders = [chain(*packets_of(n, 2, 3000, 1472, repeats=False, is_plain=True)) for n in range(4)]
    turns = zip(*senders, strict=True)
    frames = [
        udp_frame(packet, source_port=1 + n) for turn in turns for n, packet in enumerate(turn)
    ]
    with tiled.open_pcap(write_frames(tmp_path / "f", enumerate(frames))) as channel:
        (data,) = [block.data.copy() for block in tiled.assemble(channel, HOW, 8, 3000)]
    for source in range(4):
        chance = np.random.default_rng(source)
        assert all(
            (row == chance.integers(1, 256, 3000, np.uint8)).all() for row in data[source::4]
        )


def test_the_interleaved_heaps_of_256_senders_all_arrive(tmp_path):
    frames = []
    for tick in range(0, 32, 4):  # each has four heaps under way
        heaps = [
            (source, spead_heap(1 + time, time, source, bytes([source]) * 256, pieces=2))
            for time in range(tick, tick + 4)
            for source in range(256)
        ]
        frames += [udp_frame(heap[part], sender=1 + n) for part in (0, 1) for n, heap in heaps]
    how = formats.spead(TIME, source=ANTENNA, sources=256)
    with tiled.open_pcap(write_frames(tmp_path / "f", enumerate(frames))) as channel:
        rows = np.concatenate([block.data.copy() for block in tiled.assemble(channel, how, 1024)])
    assert rows.shape == (32 * 256, 256) and (np.arange(32 * 256) % 256 == rows.T).all()


@pytest.mark.parametrize("sources", [1, 2])
def test_a_senders_stops_end_only_that_sender(tmp_path, sources):
    def heap(sender, tick):
        time = tick if sources == 2 else 2 * tick + sender - 1
        return sender, spead_heap(time, time, (sender - 1) % sources, bytes(64))[0]

    wire = [heap(sender, tick) for tick in range(8) for sender in (1, 2)]
    wire += [(1, spead_stop(100)), (1, spead_stop(101)), (3, spead_stop(100))]
    wire += [*(heap(2, tick) for tick in range(8, 16)), (2, spead_stop(100)), heap(2, 16)]
    frames = [udp_frame(packet, sender=sender) for sender, packet in wire]
    with tiled.open_pcap(write_frames(tmp_path / "f", enumerate(frames))) as channel:
        blocks = tiled.assemble(channel, formats.spead(TIME, source=ANTENNA, sources=sources), 8)
        assert sum(block.present.sum() for block in blocks) == 24
    assert blocks.stats()["missing"] == 0 or sources == 1


def test_heaps_larger_than_the_room_for_packets_in_doubt(tmp_path):
    heaps = [random.Random(number).randbytes(20 << 20) for number in range(2)]
    wire = [each for n, heap in enumerate(heaps) for each in spead_heap(n, n, 0, heap, pieces=512)]
    with channel_of(tmp_path / "f", wire) as channel:
        found = [block.data.tobytes() for block in tiled.assemble(channel, formats.spead(TIME), 1)]
    is_same = found == heaps
    assert is_same


def test_vdif_agrees_with_baseband(tmp_path):
    from baseband import data, vdif

    with vdif.open(data.SAMPLE_VDIF, "rb") as file:
        sets = [file.read_frameset() for _ in range(2)]
        file.seek(0)
        rate, frames = int(file.get_frame_rate().value), [file.read(5032) for _ in range(16)]
    frames[5] = frames[5][:3] + bytes([frames[5][3] | 0x80]) + frames[5][4:]
    invalid = frames[5][14]
    random.Random(1).shuffle(frames)
    vtp = [bytes(8) + frame for frame in frames]
    ours, stats = blocks_of(tmp_path / "f", vtp, formats.vdif(rate, 8, offset=8), 8, 5000)
    for (index, content, present), theirs in zip(ours, sets, strict=True):
        assert index == theirs.header0["seconds"] * rate + theirs.header0["frame_nr"]
        assert present == [theirs is sets[1] or thread != invalid for thread in range(8)]
        for frame in theirs.frames:
            row = frame["thread_id"]
            expected = frame.payload.words.tobytes() if present[row] else bytes(5000)
            assert content[5000 * row :][:5000] == expected
    assert stats["skipped"] == stats["missing"] == 1


@pytest.mark.parametrize(
    "how",
    [
        HOW,
        formats.spead(stops=0),
        formats.vdif(25, 4),
        formats.counter(0, 2),
        formats.vita49(1000, 4),
        formats.vita49(),
    ],
)
def test_fuzzed_packets_write_nothing_outside_the_buffers(how, tmp_path):
    chance, placed = random.Random(2), 0
    seeds = [
        each
        for n in range(4)
        for heap in packets_of(n, 30, 504, 300 * (n + 1))[:-1]
        for each in heap
    ]
    seeds += [
        np.array([9, n // 4, 67, n % 4 << 16, *[0] * 130], "<u4").tobytes() for n in range(100)
    ]
    seeds += [vita49_packet(n // 4, n // 4 * 10**9, bytes(504), n % 4) for n in range(100)]
    for round_ in range(size(10, 500)):
        packets = []
        for seed in seeds:
            packet = bytearray(seed[: chance.choice([None] * 9 + [chance.randrange(100)])])
            for _ in range(chance.choice([0, 0, 1, 3]) * bool(packet)):
                packet[chance.randrange(min(len(packet), 72))] = chance.choice([0, 1, 128, 255])
            packets.append(bytes(packet))
        memory = np.full((9, 8 * 504), 0xAA, np.uint8)
        with channel_of(tmp_path / "f", packets) as channel:
            blocks = tiled.assemble(
                channel, how, 8, 504 if round_ % 2 else None, buffers=list(memory[1::2])
            )
            placed += sum(block.present.sum() for block in blocks)
        assert (memory[::2] == 0xAA).all()
    assert placed
