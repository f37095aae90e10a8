"""Functions for `Remote.do`, and openers for `remote`. They run beside the card."""

import ctypes
import resource
import struct

from tiled.host import capabilities
from tiled.jit.layout import address_of
from tiled.providers.mlx5 import card
from tiled.providers.mlx5.layout import DataSegment
from tiled.providers.mlx5.selftest.ours import open_ours

ELSEWHERE = ctypes.create_string_buffer(1 << 20)  # memory that the card knows nothing of


def _field(ours, path):
    *parents, name = path.split(".")
    record = ours.queues[0]
    for parent in parents:
        record = getattr(record, parent)
    return record, name


def peek(ours, path):
    return getattr(*_field(ours, path))


def poke(ours, path, value):
    setattr(*_field(ours, path), value)


def point_elsewhere(ours, path):
    poke(ours, path, address_of(ELSEWHERE) + 4096 & -4096)


def spoil_request(ours, offset, bits):
    """Flip bits in a byte of the send ring."""
    ctypes.c_uint8.from_address(ours.queues[0].send_ring + offset).value ^= bits


def spoil_receive(ours, field, bits):
    request = DataSegment.at(ours.queues[0].receive_ring)
    setattr(request, field, getattr(request, field) ^ bits)


def age(ours, count):
    """Our half of the model's `skip`."""
    for queues in ours.queues:
        queues.received.consumed += count
        queues.sent.consumed += count
        queues.posted += count
        queues.flushed += count
        queues.completed += count
        queues.position += count
        queues.settled += count


def chunks_are_all_there(ours):
    for tile, pool in enumerate(ours.pools):
        everyone = [*ours.card.chunks_held(tile), pool.spare]
        given = pool.memory.rx_chunks
        if sorted(everyone) != [*given, given[-1] + given.step]:
            return False
    return True


def mode(ours):
    return ours.card.mode


def offloads(ours):
    return ours.card.offloads


def add_a_rule_outside_its_mask(witness):
    witness.add_flow(struct.pack("=IH4s4s2x", 0x41, 16, b"\1\1", b"\xff"))


def abandoned(ours, received):
    return card.abandoned_frames(ours.pools[0].memory.tx_area, received)


def shorten_send_timeout(_):
    card.SEND_TIMEOUT = 0.0


def give_up(_, name):
    kept = capabilities.current().permitted & ~capabilities.mask([name])
    capabilities.change(capabilities.Sets(kept, kept, 0))


def open_without(link, name, memory_limit=None):
    if memory_limit:
        resource.setrlimit(resource.RLIMIT_MEMLOCK, (memory_limit, memory_limit))
    give_up(None, name)
    return open_ours(link)
