"""Which shard of its channel a datagram belongs to, by `shard_by`."""

from tiled.abi import formats as f
from tiled.abi.tile import BY_FIELD, BY_PORT, TileChannel
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import inline
from tiled.wire.addresses import flow_hash, pick, source_of


@inline
def shard_of(
    channel: TileChannel, position: int, ip: int, six: bool, payload: int, length: int
) -> int:
    if channel.shard_by == BY_PORT:
        return position % channel.shards
    if channel.shard_by == BY_FIELD:
        if length < channel.field_offset + channel.field_bytes:
            return 0
        word = raw.load64(payload + channel.field_offset)
        unused = 64 - 8 * channel.field_bytes
        word = raw.swap64(word) if channel.field_is_big else word << unused
        value = raw.shift_right(word, unused + channel.field_shift)
        if channel.shards & (channel.shards - 1) == 0:
            return value & (channel.shards - 1)
        # The field is unsigned, and `%` is not.
        return (raw.shift_right(value, 1) % channel.shards * 2 + (value & 1)) % channel.shards
    high, low = source_of(ip, six)
    return pick(flow_hash(high, low, raw.load32(payload - f.UDP)), channel.shards)
