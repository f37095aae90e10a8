"""The loop around one handler, which the option `handler` names. See `tiled.abi.handlers.Hook`."""

from typing import Final

import msgspec

from tiled.abi import formats as f
from tiled.abi import handlers as h
from tiled.abi.frames import Frame
from tiled.abi.handlers import HandlerTile, Hook
from tiled.abi.layout import HARDWARE_TIME, IPV6, SEND_RING_SIZE, TO_MANY, Send
from tiled.handlers.loading import load
from tiled.handlers.native.packet import Fields
from tiled.handlers.native.translating import place_of, translate
from tiled.jit import compiled
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline
from tiled.jit.layout import address_of, offset_of
from tiled.ring.run import flags_of, frame_back_of, ip_back_of
from tiled.ring.sends import record_size
from tiled.wire.addresses import ends_of

SEND_PORTS: Final = offset_of(Send, "destination_port")  # and the two fields after it, as one word

_handler, compiled.other_sources, compiled.notes["checked"] = load(compiled.options["handler"])
_call = translate(_handler)
compiled.notes["shape"] = msgspec.to_builtins(_handler.shape)
compiled.notes["place"] = place_of(_handler.function)

_fields = raw.stack(Fields.SIZE)


@inline
def _write_answer(send: Send, fields: Fields, verdict: int, flags: int) -> None:
    ends = ends_of(fields.original, fields.ip, fields.six != 0, fields.interface)
    high, low, local_high, local_low, ports = ends
    if verdict == h.FORWARDED:
        high, low = fields.high, fields.low
        ports = fields.port | ports & 0xFFFF0000 | fields.scope << 32
    if verdict == h.FORWARDED or flags & TO_MANY:
        local_high = local_low = 0
    send.destination_high, send.destination_low = high, low
    send.source_high, send.source_low, send.length = local_high, local_low, fields.length
    raw.store64(address_of(send) + SEND_PORTS, ports)
    raw.copy(address_of(send) + Send.SIZE, fields.data, fields.length)


@export
def handle(hook: Hook, frames: int, count: int, shape: int, interface: int, now: int) -> int:
    shared, fields = HandlerTile.at(hook.shared), Fields.at(_fields())
    headers, ip_back, flags = frame_back_of(shape), ip_back_of(shape), flags_of(shape)
    state, table, longest, shards = hook.state, hook.table, hook.max_datagram, hook.shards
    scratch, head = address_of(hook.scratch) + h.RESIZED, shared.send_head.load()
    limit = shared.status.send_tail.load() + SEND_RING_SIZE
    index = dropped = replied = forwarded = failed = unsent = routed = 0
    hook.resized = -1
    while index < count:
        frame, route = Frame.at(frames, index), h.NO_RING
        payload, length = frame.start + headers, frame.length
        fields.data = fields.original = payload
        fields.length, fields.ip, fields.six = length, payload - ip_back, flags & IPV6
        fields.timestamp = frame.timestamp if flags & HARDWARE_TIME else now
        fields.interface, fields.scratch, fields.longest = interface, scratch, longest
        fields.shard = -1
        fields.may_differ = fields.has_destination = fields.has_grown = 0
        verdict = _call(fields, state, table)
        if verdict == h.PASSED:
            route = h.USUAL_SHARD if fields.shard == -1 else h.FIRST_SHARD + fields.shard % shards
            if fields.may_differ:
                raw.store16(payload - f.UDP + f.UDP_CHECKSUM, 0)
            if fields.has_grown or fields.length != length:
                raw.move(scratch, fields.data, fields.length)
                hook.resized, count = fields.length, index
        elif verdict == h.DROPPED:
            dropped += 1
        elif verdict < 0 or (verdict == h.FORWARDED and not fields.has_destination):
            failed += 1
        elif raw.unlikely(head + record_size(fields.length) > limit):
            unsent += 1
        else:
            send = Send.at(address_of(shared.ring) + (head & (SEND_RING_SIZE - 1)))
            _write_answer(send, fields, verdict, flags)
            head += record_size(fields.length)
            replied += verdict == h.REPLIED
            forwarded += verdict == h.FORWARDED
        hook.routes[index] = route
        index, routed = index + 1, routed | route
    shared.send_head.release(head)
    taken, counts = dropped + replied + forwarded + failed + unsent, shared.counts
    hook.taken, hook.failed, hook.unsent, hook.is_routed = taken, failed, unsent, routed
    counts[h.PASSED] += index - taken
    counts[h.DROPPED] += dropped
    counts[h.REPLIED] += replied
    counts[h.FORWARDED] += forwarded
    counts[h.FAILED] += failed
    counts[h.NO_ROOM] += unsent
    return index
