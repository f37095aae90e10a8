"""One handler that does whatever a packet's first byte asks, and a model of it."""

import struct

import numba
import numpy as np

import tiled
from tiled.jit import intrinsics as raw

PASS, DROP, ECHO, FORWARD, GROW, SHRINK, SHARD, BEYOND, RAISE, STAMP, IF_WANTED = range(11)
BEFORE, PAST_ARRAY, PAST_TABLE, DIVIDE, NOWHERE, TOO_LONG, REGROW, GROW_AND_PASS = range(11, 19)
KINDS = 19
HANG, CRASH, TO_TABLE, WHO = range(100, 104)
ELSEWHERE = ("192.0.2.2", 9500)

STATE = np.dtype([("seen", "u8"), ("by_kind", "u4", 256)])
TABLE = np.dtype([("wanted", "?", 256), ("to", tiled.ENDPOINT)])


@numba.njit(cache=True)
def argument(packet):
    return packet.read(np.uint8, 1)


def faults(packet, table, kind):
    if kind == BEYOND:
        return packet.read(np.uint32, packet.length - 3)
    if kind == BEFORE:
        packet.write(np.uint8, -1 - argument(packet), 0)
    if kind == PAST_ARRAY:
        return packet.payload[packet.length + argument(packet)]
    if kind == PAST_TABLE:
        table.wanted[256 + argument(packet)] = True
    if kind == DIVIDE:
        return 1 // (kind - DIVIDE)
    if kind == TOO_LONG:
        packet.resize(65508)
    if kind == RAISE:
        raise ValueError("as asked")
    return 0


@tiled.handler(state=STATE, table=TABLE)
def edge(packet, state, table):
    state.seen += 1
    kind = packet.payload[0]
    state.by_kind[kind] += 1
    faults(packet, table, kind)
    while kind == HANG:
        state.seen += 1
    if kind == CRASH:
        raw.store8(8, 0)  # as only a bug in a compiler could
    if kind in (SHRINK, REGROW):
        packet.resize(min(argument(packet), packet.length))
    if kind in (GROW, REGROW, GROW_AND_PASS):
        packet.resize(packet.length + 300)
        packet.write_be(np.uint16, packet.length - 2, 0xABCD)
    if kind == SHARD:
        packet.shard = argument(packet)
    if kind == STAMP:
        packet.write(np.float32, 2, 1.5)
        packet.payload[1] = 7
    if kind == WHO:
        packet.resize(26)
        packet.write(np.int64, 0, packet.source.high)
        packet.write(np.int64, 8, packet.source.low)
        packet.write(np.uint16, 16, packet.destination.port)
        packet.write(np.int64, 18, packet.timestamp)
    if kind == FORWARD:
        packet.destination = ELSEWHERE
    if kind == TO_TABLE:
        packet.destination = table.to
    if kind in (FORWARD, NOWHERE, TO_TABLE):
        return tiled.FORWARD
    if kind in (ECHO, GROW, REGROW, WHO):
        return tiled.REPLY
    if kind == DROP or (kind == IF_WANTED and not table.wanted[argument(packet)]):
        return tiled.DROP
    return tiled.PASS


def model(data, wanted):
    """The verdict, and the payload that goes on."""
    kind = data[0] if data else None
    needed = {SHRINK: 2, REGROW: 2, SHARD: 2, IF_WANTED: 2, STAMP: 6}.get(kind, 1)
    faulty = BEYOND, BEFORE, PAST_ARRAY, PAST_TABLE, DIVIDE, TOO_LONG, RAISE, NOWHERE
    if len(data) < needed or kind in faulty:
        return "error", None
    if kind == DROP or (kind == IF_WANTED and data[1] not in wanted):
        return "drop", None
    if kind in (SHRINK, REGROW):
        data = data[: data[1]]
    if kind in (GROW, REGROW, GROW_AND_PASS):
        data += bytes(298) + b"\xab\xcd"
    if kind == STAMP:
        data = bytes([kind, 7]) + struct.pack("=f", 1.5) + data[6:]
    verdicts = {ECHO: "reply", GROW: "reply", REGROW: "reply", FORWARD: "forward"}
    return verdicts.get(kind, "pass"), data
