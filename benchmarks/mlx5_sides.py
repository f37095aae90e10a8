"""The two sides of the mlx5 benchmark. They run in a process that sees the virtual NIC."""

import ctypes
import itertools
import os
import signal
import statistics
from contextlib import ExitStack, contextmanager
from functools import partial

from tiled import jit
from tiled.abi.counters import Counters
from tiled.abi.frames import SEND_CHECKSUM
from tiled.abi.layout import CHUNK_SHIFT, PAGE, SEND_ALIGN, Ring, Send, Slot, TileStatus
from tiled.abi.routes import FAST
from tiled.abi.tile import NEVER, Binding, RingProducer, Sender, Tile, TileChannel
from tiled.config import InterfaceConfig
from tiled.jit.layout import address_of, round_up
from tiled.providers.base import Rule, Steering, TileMemory
from tiled.providers.mlx5.card import open_card
from tiled.providers.mlx5.layout import Queues
from tiled.providers.mlx5.probe import probe
from tiled.providers.mlx5.selftest.frames import Datagram, packed
from tiled.providers.mlx5.selftest.ours import open_ours
from tiled.shm.mapping import Mapping

DEPTH, BATCH, HEADERS, LAPS = 1024, 64, 42, 31
SENDS = DEPTH // 2  # in one round: frames sent inline take more than one place in the queue
SOURCE, TARGET = "198.18.0.1", "198.18.0.2"
OUR_PORT, PEER_PORT, FILLER_PORT = 9000, 9001, 9

Replay = ctypes.c_int64 * 8  # struct replay


def checked(nanoseconds):
    assert nanoseconds > 0, "a packet was lost"
    return nanoseconds


class OurSide:
    """A tile with one channel, one ring that overwrites, and one sender of one flow."""

    port = OUR_PORT

    def __init__(self, stack, library, link, template, records):
        settings = InterfaceConfig(link.name, rx_depth=DEPTH, tx_depth=DEPTH)
        self.needs = needs = probe(link, settings)
        self.code = jit.load("benchmarks.mlx5_loop", queues="tiled.providers.mlx5.native.queues")
        size = round_up(PAGE + (2 * DEPTH + needs.tx_chunks + 1) * needs.stride, PAGE)
        self.memory = state, ring = Mapping(Tile.SIZE), Mapping(1 << 20)
        library.huge_pages.restype = ctypes.c_void_p
        pool = library.huge_pages(ctypes.c_size_t(size))
        chunks = range(pool + PAGE, pool + size, needs.stride)
        self.counters, self.spare = Counters(), ctypes.c_int64(chunks[2 * DEPTH + needs.tx_chunks])
        given = chunks[:DEPTH], chunks[2 * DEPTH], address_of(self.counters.events)
        self.card = stack.enter_context(
            open_card(link, settings, needs, [TileMemory(pool, size, *given)])
        )
        self.card.steer(Steering((Rule(packed(TARGET), OUR_PORT, OUR_PORT, link.mac),)))

        self.tile = tile = Tile.at(state.address)
        tile.counters, tile.queues = address_of(self.counters), self.card.tiles[0].address
        tile.batch, tile.interface = BATCH, link.index
        tile.max_frame, tile.epoch, tile.epoch_ends = needs.max_frame, 1, NEVER
        self.queues = Queues.at(tile.queues)
        self.channel = TileChannel(max_datagram=link.mtu, shards=1)
        self._add_ring(pool, ring.address, chunks[DEPTH : 2 * DEPTH])
        self._add_sender(template, records)

    def _add_ring(self, pool, ring, chunks):
        tile, slots = self.tile, ring + Ring.SIZE
        for index, chunk in enumerate(chunks):
            Slot.at(slots, index).chunk = chunk - pool >> CHUNK_SHIFT
        self.producer = RingProducer(
            limit=NEVER, after_loss=NEVER, mask=DEPTH - 1, slots=slots, base=pool, ring=ring
        )
        self.binding = Binding(channel=address_of(self.channel), port=OUR_PORT)
        self.channel.producers[0] = address_of(self.producer)
        tile.wildcards[2 * OUR_PORT] = address_of(self.binding)

    def _add_sender(self, template, records):
        self.head, self.status = ctypes.c_int64(len(records)), TileStatus()
        self.sender = Sender(head=address_of(self.head), ring=address_of(records), is_hot=1)
        self.sender.size = 1 << len(records).bit_length()
        self.sender.status, self.sender.channel = (
            address_of(self.status),
            address_of(self.channel),
        )
        self.tile.hot, flow = address_of(self.sender), self.tile.flows[0]
        ctypes.memmove(flow.key, records, ctypes.sizeof(flow.key))
        flow.channel, flow.epoch, flow.path = address_of(self.channel), 1, FAST
        flow.room, flow.header_length, flow.ip = self.channel.max_datagram, HEADERS, 14
        flow.ident = address_of(self.tile.idents[0])
        flow.submit_flags, flow.template[:HEADERS] = SEND_CHECKSUM, template

    def receive_to_ring(self):
        before = self.counters.published
        elapsed = self.code.receive_to_ring(address_of(self.tile))
        assert self.counters.published - before == DEPTH and not any(self.counters.events)
        return elapsed

    def receive_only(self):
        before = self.queues.received.consumed
        elapsed = self.code.receive_only(address_of(self.tile), address_of(self.spare), DEPTH)
        assert self.queues.received.consumed - before == DEPTH
        return elapsed

    def ring_to_send(self, _length):
        self.sender.tail, before = 0, self.counters.accepted
        elapsed = self.code.ring_to_send(address_of(self.tile))
        assert self.counters.accepted - before == SENDS and not any(self.counters.tx_dropped)
        return elapsed

    def send_only(self, length):
        return self.code.send_only(address_of(self.tile), length, SENDS)

    def complete_sends(self):
        return self.code.complete_sends(address_of(self.tile))

    def replay(self):
        queues = self.queues
        where = (
            queues.received.entries,
            queues.sent.entries,
            queues.send_ring,
            queues.sq_doorbell_record,
        )
        return Replay(*where, DEPTH, queues.posted, queues.sent.consumed, queues.send_mask + 1)


class PeerSide:
    def __init__(self, library, stride, template, records, extended):
        self._library, self._records, self.port = library, records, PEER_PORT + extended
        self._peer = self._call("peer_open", DEPTH, stride, self.port, template, extended)

    def _call(self, name, *arguments):
        function = self._library[name]
        function.restype = ctypes.c_int64
        return function(*(ctypes.c_int64(a) if isinstance(a, int) else a for a in arguments))

    def receive_to_ring(self):
        return self._call("receive_to_ring", self._peer)

    def receive_only(self):
        return self._call("receive_only", self._peer)

    def ring_to_send(self, _length):
        return self._call("ring_to_send", self._peer, self._records, SENDS)

    def send_only(self, length):
        return self._call("send_only", self._peer, length, SENDS)

    def complete_sends(self):
        return self._call("complete_sends", self._peer, SENDS)

    def replay(self):
        self._call("peer_replay", self._peer, replay := Replay())
        return replay


class Contest:
    """The model first carries frames through both sides' queues, and is then stopped."""

    def __init__(self, stack, link, library, model, size):
        self._link, self._size, self._library = link, size, ctypes.CDLL(library)
        filler = stack.enter_context(open_ours(link, depth=4 * DEPTH))
        filler.steer([Rule(packed(TARGET), FILLER_PORT, FILLER_PORT, link.mac)])
        template = self._frame(FILLER_PORT)[:HEADERS]
        record = bytes(Send(destination_low=1, destination_port=FILLER_PORT, length=size))
        content = SENDS * record.ljust(round_up(Send.SIZE + size, SEND_ALIGN), b"x")
        self._ring = Mapping(round_up(len(content) + 256, PAGE))
        records = (ctypes.c_char * len(content)).from_address(self._ring.address)
        records.raw = content
        ours = OurSide(stack, self._library, link, template, records)
        ours.sender.key = ours.card.pins.pin("", self._ring)
        peer = partial(PeerSide, self._library, ours.needs.stride, template, records)
        self._sides = {"ours": ours, "classic": peer(False), "extended": peer(True)}

        for lap, side in itertools.product(range(4), self._sides.values()):
            ours.card.check()
            filler.send(DEPTH * [self._frame(side.port)], timeout=20)
            filler.send([self._frame(side.port)[:14].ljust(60)], timeout=20)  # the rest are done
            checked(side.receive_to_ring() if lap else side.receive_only())
            side.ring_to_send(size)  # it may meet a completion, which only a timing must not
            sent = [frame.data[HEADERS:] for frame in filler.receive(SENDS, 20)]
            assert sent == SENDS * [size * b"x"]
            filler.send([self._frame(side.port)[:14].ljust(60)], timeout=20)
            side.complete_sends()
        os.kill(model, signal.SIGSTOP)
        stack.callback(os.kill, model, signal.SIGCONT)
        self._replays = {name: side.replay() for name, side in self._sides.items()}

    def _frame(self, port):
        return bytes(Datagram(self._link.mac, SOURCE, TARGET, port, payload=bytes(self._size)))

    def receive(self, name, work):
        """Nanoseconds for each packet, in the median lap."""
        laps = []
        for _ in range(LAPS):
            self._library.replay_receives(ctypes.byref(self._replays[name]))
            laps.append(checked(getattr(self._sides[name], work)()))
        return statistics.median(laps) / DEPTH

    def send(self, name, work):
        side, laps = self._sides[name], []
        for _ in range(LAPS):
            posting = checked(getattr(side, work)(HEADERS + self._size))
            assert self._library.replay_sends(ctypes.byref(self._replays[name])) == SENDS
            laps.append(posting + checked(side.complete_sends()))
        return statistics.median(laps) / SENDS


@contextmanager
def open_contest(link, library, model, size):
    with ExitStack() as stack:
        yield Contest(stack, link, library, model, size)
