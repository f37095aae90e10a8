"""Blocks whose data the tile has placed, beside those that another consumer assembles itself."""

import ctypes
import os
import random
import signal
import socket
import struct
import threading
from contextlib import ExitStack, contextmanager, suppress

import pytest

import tiled
from tests.blocks.instrument import ANTENNA, TIME, spead_heap, vita49_packet
from tests.support.daemon import PORT, running
from tests.support.needs import size
from tests.support.providers import PROVIDERS, rig_for
from tests.support.rig import HOST
from tests.support.waiting import wait_until
from tiled import formats
from tiled.blocks import layout
from tiled.blocks.board import Offers
from tiled.blocks.layout import Board, Format
from tiled.jit.layout import address_of, offset_of

SOURCES, ROWS, WINDOW = 2, 16, 3


def vdif_frame(tick, source, data):
    second, frame = divmod(tick, 100)
    return struct.pack("<4I16x", second, frame, (32 + len(data)) // 8, source << 16) + data


KINDS = {
    "counter": (
        formats.counter(bytes=2, source=(2, 1), sources=SOURCES),
        lambda tick, source, data: [struct.pack(">HB", (65000 + tick) % 65536, source) + data],
    ),
    "spead": (
        formats.spead(TIME, source=ANTENNA, sources=SOURCES),
        lambda tick, source, data: spead_heap(1 + tick * SOURCES + source, tick, source, data),
    ),
    "spead in pieces": (
        formats.spead(TIME, source=ANTENNA, sources=SOURCES),
        lambda tick, source, data: spead_heap(
            1 + tick * SOURCES + source, tick, source, data * 3, 3
        ),
    ),
    "vdif": (formats.vdif(100, threads=SOURCES), lambda *row: [vdif_frame(*row)]),
    "vita49": (
        formats.vita49(1000, streams=SOURCES),
        lambda tick, source, data: [
            vita49_packet(tick, tick * 10**9, data, source, trailer=b"tail")
        ],
    ),
}


class Assembler:
    """On a thread of its own, until its channel closes. It scribbles on each block."""

    def __init__(self, stack, daemon, how, **options):
        self.channel = daemon.attach(copy=True)
        self.blocks = tiled.assemble(self.channel, how, ROWS, None, WINDOW, timeout=200, **options)
        self.found, self.error = [], None
        thread = threading.Thread(target=self._run)
        thread.start()
        stack.callback(thread.join)
        stack.callback(self.channel.close)
        stack.callback(wait_until, self._is_asleep)

    def _is_asleep(self):
        port = self.channel._port
        return self.error or (not port.unread() and port.has_sleepers)

    def _run(self):
        try:
            with suppress(tiled.ChannelClosed):
                for each in self.blocks:
                    parts = each.data, each.present, each.lengths, each.timestamps, each.headers
                    self.found.append((each.run, each.index, *(part.tobytes() for part in parts)))
                    each.data[:] = 0xEE
        except Exception as error:
            self.error = error

    def count(self, *keys):
        assert not self.error
        with suppress(RuntimeError):  # its thread has changed a dict
            stats = self.blocks.stats()
            return sum(stats[key] for key in keys)
        return -1


class Stream:
    def __init__(self, rig, daemon, kind, seed, readers):
        self._daemon, self._make, self._readers = daemon, KINDS[kind][1], readers
        self.chance, self.tick, self.width = random.Random(seed), 0, 1024
        self._socket, self.rows = rig.peer.socket(), []

    def send(self, ticks, trouble=0.0):
        chance, wire = self.chance, []
        for tick in range(self.tick, self.tick + ticks):
            for source in range(SOURCES):
                copies = chance.choice([0, 2]) if chance.random() < trouble else 1
                for _ in range(copies):  # a second one has other data
                    width = self.width - 256 * (chance.random() < trouble / 4)
                    self.rows.append(chance.randbytes(width))
                    for packet in self._make(tick, source, self.rows[-1]):
                        late = chance.choice([1, 10, 70]) if chance.random() < trouble else 0
                        wire.append((len(wire) + late, packet))
        self.tick += ticks
        before = self._daemon.books().received
        for _, packet in sorted(wire):
            self._socket.sendto(packet, (HOST[socket.AF_INET], PORT))
        wait_until(lambda: self._daemon.books().received >= before + len(wire))
        wait_until(lambda: not any(each.channel._port.unread() for each in self._readers))

    def until_in_tile(self, assembler):
        before = assembler.count("in_tile")
        wait_until(
            lambda: self.send(24) or assembler.count("in_tile") > max(before, 0), timeout=120
        )


@contextmanager
def contest(provider, kind, seed=1):
    with rig_for(provider) as rig, running(rig, depth=4096) as daemon, ExitStack() as stack:
        ours = Assembler(stack, daemon, KINDS[kind][0])
        plain = Assembler(stack, daemon, KINDS[kind][0], buffers=20 * WINDOW)
        stream = Stream(rig, daemon, kind, seed, [ours, plain])
        stream.until_in_tile(ours)
        yield daemon, stream, ours, plain
        stream.send(200)  # so that nothing is held in doubt
        assert ours.channel.lost == plain.channel.lost == plain.count("in_tile") == 0
    assert not ours.error and not plain.error and len(plain.found) > 20


def assert_same_blocks(ours, plain):
    for one, other in zip(ours.found, plain.found, strict=True):
        assert one[:2] == other[:2] and one == other


@pytest.mark.parametrize(
    ("provider", "kind"),
    [*((PROVIDERS[0], kind) for kind in KINDS), *((each, "spead") for each in PROVIDERS[1:])],
)
def test_under_loss_disorder_and_restarts_they_are_the_same(provider, kind):
    with contest(provider, kind) as (_, stream, ours, plain):
        before = ours.count("in_tile"), ours.count("placed")
        for _ in range(5):
            stream.send(80)
        assert ours.count("in_tile") - before[0] > 0.9 * (ours.count("placed") - before[1])
        for turn in range(size(24, 300)):
            stream.send(stream.chance.choice([3, 40, 100]), stream.chance.choice([0.01, 0.2]))
            if turn % 12 == 5:
                stream.tick = stream.chance.choice([0, stream.tick - 30, stream.tick + 200])
        stream.send(200)
        stream.width = 1280
        stream.send(50)
        stream.until_in_tile(ours)
    assert_same_blocks(ours, plain)


def test_so_they_are_through_kills_and_a_remade_channel():
    with contest(PROVIDERS[0], "spead in pieces") as (daemon, stream, ours, plain):
        for _ in range(3):
            killer = threading.Timer(0.003, os.kill, (daemon.worker_pid(), signal.SIGKILL))
            restarts = daemon.status()["interfaces"][0]["restarts"]
            killer.start()
            stream.send(100, 0.05)
            wait_until(lambda n=restarts: daemon.status()["interfaces"][0]["restarts"] > n, 90)
            stream.until_in_tile(ours)
        daemon.stop(signal.SIGKILL)
        daemon.start()
        stream.until_in_tile(ours)
        daemon.config["channel"][0]["depth"] = 8192
        daemon.write_config()
        daemon.command("reload")
        stream.until_in_tile(ours)
    assert_same_blocks(ours, plain)


def numbered(number):
    return struct.pack(">Q", number) + number.to_bytes(4) * 1000


@contextmanager
def one_consumer(host):
    """Its first lane copies, since no chunk holds its packets. It is between two blocks."""
    with running(host, max_datagram=60000, depth=256) as daemon, daemon.attach() as channel:
        blocks, sent = tiled.assemble(channel, formats.counter(), 8, timeout=60), []

        def send(count):
            with host.socket() as sender:
                for number in range(len(sent), len(sent) + count):
                    sent.append(numbered(number))
                    sender.sendto(sent[-1], ("127.0.0.1", PORT))
            wait_until(lambda: daemon.books().published == len(sent))
            return sent[-count:]

        def takes_a_block():
            wanted = [each[8:] for each in send(8)]
            assert [bytes(row) for row in next(blocks).data] == wanted
            return blocks.stats()["in_tile"]

        wait_until(takes_a_block, timeout=120)
        yield daemon, channel, send, takes_a_block


@pytest.mark.parametrize(
    "receive",
    [
        lambda channel: [channel.recv(timeout=20) for _ in range(20)],
        lambda channel: channel.recv_batch(timeout=20).payloads(),
        lambda channel: tiled.wait([channel]) and channel.recv_batch(timeout=20).payloads(),
    ],
    ids=["recv", "recv_batch", "wait"],
)
def test_whoever_receives_after_the_loop_gets_whole_packets(host, receive):
    with one_consumer(host) as (_, channel, send, _):
        sent = send(20)
        assert receive(channel) == sent and channel.lost == 0
        assert send(20) == receive(channel)


def test_an_observer_gets_whole_packets_and_placing_goes_on_after_it(host):
    with one_consumer(host) as (daemon, _, _, takes_a_block):
        before = takes_a_block()
        with daemon.attach(observe=True) as observer:
            for _ in range(3):
                assert takes_a_block() == before
                seen = observer.recv_batch(timeout=20).payloads()
                assert seen == [numbered(int.from_bytes(each[:8])) for each in seen]
        wait_until(lambda: takes_a_block() > before, timeout=120)


def test_a_consumer_that_scribbles_on_its_board_harms_nobody_else(monkeypatch):
    """Each board is described wrongly in a few words, and is then written all over."""
    chance, boards, library = random.Random(1), [], tiled.blocks.library.library()
    publish = library.publish_description
    words = [0, -1, 1, 7, 64, 65535, 1 << 20, 1 << 31, 1 << 62, -(1 << 63)]

    def publish_wrongly(address):
        first = offset_of(Board, "geometry") // 8
        last = (offset_of(Board, "format") + offset_of(Format, "threads")) // 8
        content = (ctypes.c_int64 * last).from_address(address)
        Board.at(address).geometry.kind = chance.choice([layout.SPEAD, *range(4)])
        for _ in range(chance.choice([0, 1, 1, 3])):
            content[chance.randrange(first, last)] = chance.choice(words)
        publish(address)

    monkeypatch.setattr(library, "publish_description", publish_wrongly)
    with contest_without_placing() as (daemon, stream, channel):
        worker = daemon.worker_pid()
        state, placer = channel.blocks._state, channel.blocks._placer
        for _ in range(size(40, 1000)):
            geometry = tiled.blocks.board._geometry(state, layout.SPEAD, 8)
            whole = geometry.buffers_at + geometry.buffers * geometry.stride
            memory = tiled.port.open_board(channel._port, whole)
            boards[:] = [Offers(state, memory, geometry, placer.shape)]
            daemon.status(audit=True)  # the tile has the board by now
            claims = (ctypes.c_int64 * 200).from_address(memory.address + Board.SIZE)
            claims[:] = chance.choices([0, 0, 0, *words], k=200)
            offers = (ctypes.c_int64 * 64).from_address(address_of(boards[0].board.offers))
            for index in range(stream.tick * SOURCES // ROWS, stream.tick * SOURCES // ROWS + 4):
                offers[index % 64] = (index + 1 << 8) + chance.choice([0, 1, 2, 200, 255])
            stream.send(16)
            assert tiled.port.close_board(channel._port)
            channel.recv_batch(timeout=0)
        assert daemon.worker_pid() == worker


@contextmanager
def contest_without_placing():
    """The neighbour must get each row as it was sent."""
    with rig_for(PROVIDERS[0]) as rig, running(rig, depth=4096) as daemon, ExitStack() as stack:
        how, channel = KINDS["spead"][0], stack.enter_context(daemon.attach(copy=True))
        neighbour = Assembler(stack, daemon, how, buffers=WINDOW + 2)
        channel.blocks = tiled.assemble(channel, how, ROWS, 1024, WINDOW)
        stream = Stream(rig, daemon, "spead", 5, [neighbour])
        yield daemon, stream, channel
        wait_until(lambda: len(neighbour.found) == stream.tick * SOURCES // ROWS)
    assert b"".join(each[2] for each in neighbour.found) == b"".join(stream.rows)
