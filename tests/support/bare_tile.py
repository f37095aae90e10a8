"""A real tile in this process, with no daemon and no thread, for benchmarks and fuzzing."""

import tempfile
from contextlib import ExitStack, contextmanager
from itertools import count
from pathlib import Path

from tiled.abi import layout
from tiled.abi.counters import Counters
from tiled.abi.handlers import HandlerTile
from tiled.config import ChannelConfig, InterfaceConfig
from tiled.handlers.compiling import EXPORT
from tiled.jit.arena import Arena, map_arena
from tiled.providers.base import TileQueues
from tiled.providers.socket.ports import Place
from tiled.shm import rings
from tiled.shm.mapping import Mapping
from tiled.shm.segment import Store
from tiled.worker import commands
from tiled.worker.hooks import Hooks
from tiled.worker.pool import Pool
from tiled.worker.runner import Runner
from tiled.worker.wiring import Wiring


class BareTile:
    """`code` is a compiled module with the loop's exports. `slots` is the sum of all depths."""

    def __init__(self, stack, code, *, stride, rx_chunks, slots, batch=64, tx_chunks=0):
        self._stack, self._numbers = stack, count(1)
        self._counts = count()
        self._store = Store(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        self.pool = pool = Pool(stride, tx_chunks, rx_chunks, batch, slots)
        self._spare = pool.spare_for_rings()
        fds = [self._segment(layout.POOL, pool.size), self._segment(layout.COUNTERS, Counters.SIZE)]
        self.runner = runner = Runner(code, InterfaceConfig("memory", batch=batch), pool, fds)
        self.wiring, self.tile, self.counters = Wiring(runner), runner.tile, runner.counters

    def _segment(self, kind, size, fill=lambda address: None):
        with self._store.create(kind, size, b"") as segment:
            fill(segment.address)
        file = self._stack.enter_context(segment.open(writable=True))
        segment.remove()
        return file.fileno()

    def add_channel(self, port, depth, *, copies=0, max_datagram=1472, **keys):
        """With a ring that swaps for each shard, and `copies` more. All of them overwrite."""
        config = ChannelConfig("bare", (port,), depth=depth, max_datagram=max_datagram, **keys)
        number = next(self._numbers)
        for shard in range(config.shards):
            chunks, self._spare = self._spare[:depth], self._spare[depth:]
            self._add_lane(
                number,
                shard,
                rings.ring_size(depth),
                lambda at, c=chunks: rings.fill_swap_ring(at, c),
            )
            own = rings.copy_stride(max_datagram)
            for _ in range(copies):
                size = rings.ring_size(depth, own)
                self._add_lane(
                    number, shard, size, lambda at, own=own: rings.fill_copy_ring(at, depth, own)
                )
        groups = [(Place(each.group, port, 0, True), next(self._counts)) for each in config.groups]
        self.wiring.set_channel(
            commands.SetChannel(number, config, 0, [[]], [[]], [], groups=groups), 0, {}, None
        )
        return number

    def add_handler(self, channel, compiled):
        """Returns its `HandlerTile`."""
        arena, shape = Arena(), compiled.shape
        order = commands.SetHandler(channel, "", shape, 0, arena.add(compiled.code, EXPORT), 1)
        memory = Mapping(shape.size), Mapping(shape.table_bytes or 1)
        self.hooks = Hooks(self.runner, self.wiring)
        self.hooks.set(order, 0, map_arena(arena.fd), *memory)
        return HandlerTile.at(memory[0].address + shape.tile_at(0))

    def _add_lane(self, channel, shard, size, fill):
        order = commands.AddLane(next(self._numbers), channel, shard)
        self.wiring.add_lane(order, self._segment(layout.RING, size, fill))

    def deal_chunks(self):
        """The addresses of those that are the card's."""
        chunks = self.runner.deal_chunks(self.wiring.swapping_rings()).rx_chunks
        self.runner.connect(TileQueues(0, ()), 1, self.pool.stride - 128)
        return chunks

    def all_chunks(self):
        return range(self.runner.chunk(0), self.runner.chunk(self.pool.chunks), self.pool.stride)


@contextmanager
def bare_tile(code, **geometry):
    with ExitStack() as stack:
        yield BareTile(stack, code, **geometry)
