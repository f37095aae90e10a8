"""Shows a channel's packets to its handler, and publishes those that it passes.

The handler's code writes its answers into a send ring, which the tile serves as any consumer's.
"""

from tiled.abi import counters as c
from tiled.abi import formats as f
from tiled.abi import handlers as h
from tiled.abi.counters import Counters
from tiled.abi.frames import Frame
from tiled.abi.handlers import HandlerTile, Hook
from tiled.abi.layout import IPV6
from tiled.abi.tile import Binding, Sender, Tile, TileChannel
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline, routine
from tiled.jit.layout import address_of
from tiled.ring.run import Run, flags_of, frame_back_of, ip_back_of, part_of, shape_of
from tiled.tile.fairness import make_hot
from tiled.tile.shards import shard_of
from tiled.tile.sockets import publish_to
from tiled.wire.build import write_headers_like

_frame = raw.stack(Frame.SIZE)


@inline
def _payload_and_ip(run: Run, frame: Frame) -> tuple[int, int]:
    payload = frame.start + frame_back_of(run.shape)
    return payload, payload - ip_back_of(run.shape)


@inline
def _shard(binding: Binding, run: Run, index: int, route: int) -> int:
    """-1 for none."""
    channel, frame = TileChannel.at(binding.channel), Frame.at(run.frames, index)
    if route != h.USUAL_SHARD:
        return route - h.FIRST_SHARD
    if channel.shards == 1:
        return 0
    payload, ip = _payload_and_ip(run, frame)
    six = flags_of(run.shape) & IPV6 != 0
    return shard_of(channel, binding.position, ip, six, payload, frame.length)


@routine
def _publish_routed(tile: Tile, binding: Binding, run: Run, routes: int) -> None:
    """Neighbours for one shard go together."""
    channel, first, shard = TileChannel.at(binding.channel), 0, -1
    for index in range(run.size + 1):
        own = _shard(binding, run, index, raw.load8(routes + index)) if index < run.size else -1
        if own != shard:
            if shard >= 0:
                publish_to(tile, channel, shard, part_of(run, first, index - first))
            first, shard = index, own


@routine
def _publish_resized(tile: Tile, binding: Binding, run: Run, index: int, hook: Hook) -> None:
    old, new, flags = Frame.at(run.frames, index), Frame.at(_frame()), flags_of(run.shape)
    (was, old_ip), payload = _payload_and_ip(run, old), address_of(hook.scratch) + h.RESIZED
    ip = write_headers_like(payload, hook.resized, flags & IPV6 != 0, old.start, old_ip, was)
    new.chunk, new.start, new.length = 0, ip - f.ETHERNET, hook.resized
    new.timestamp, shape = old.timestamp, shape_of(payload - new.start, payload - ip, flags)
    single = Run(address_of(new), 1, shape, run.interface, run.now)
    _publish_routed(tile, binding, single, address_of(hook.routes) + index)


@inline
def _count_taken(tile: Tile, hook: Hook) -> None:
    counters, sender = Counters.at(tile.counters), Sender.at(hook.sender)
    counters.handled += hook.taken - hook.failed - hook.unsent
    counters.rx_dropped[c.RX_HANDLER_ERROR] += hook.failed
    counters.rx_dropped[c.RX_HANDLER_BACKLOG] += hook.unsent
    if HandlerTile.at(hook.shared).send_head.load() != sender.tail:
        make_hot(tile, sender)


@routine
def handle_run(tile: Tile, binding: Binding, run: Run) -> None:
    channel, counters = TileChannel.at(binding.channel), Counters.at(tile.counters)
    hook = Hook.at(channel.hook)
    if raw.unlikely(hook.code == 0):
        HandlerTile.at(hook.shared).counts[h.SWITCHED_OFF] += run.size
        counters.rx_dropped[c.RX_HANDLER_OFF] += run.size
        return
    hook.max_datagram, hook.shards = channel.max_datagram, channel.shards
    while run.size:
        counters.in_handler.store(hook.number)  # if it never returns, the supervisor sees whose
        seen = raw.call_pointer(
            hook.code, channel.hook, run.frames, run.size, run.shape, run.interface, run.now
        )
        counters.in_handler.store(0)
        if hook.taken:
            _count_taken(tile, hook)
        in_place = part_of(run, 0, seen - (hook.resized >= 0))
        if hook.taken < in_place.size:
            if hook.is_routed or channel.shards > 1:
                _publish_routed(tile, binding, in_place, address_of(hook.routes))
            else:
                publish_to(tile, channel, 0, in_place)
        if raw.unlikely(hook.resized >= 0):
            _publish_resized(tile, binding, run, seen - 1, hook)
        run = part_of(run, seen, run.size - seen)
