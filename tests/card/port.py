"""The port: its limits, and the switch between the wire, the host and the queues."""

import time

from tests.card import layout
from tests.card.layout import Card
from tests.card.receive import FROM_HOST, FROM_WIRE, UNMATCHED, WAIT, steer
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, routine
from tiled.jit.layout import address_of
from tiled.jit.machine import syscall_number

SYS_READ, SYS_WRITE = syscall_number("read"), syscall_number("write")
SIOCGIFFLAGS, SIOCGIFMTU, IFF_UP = 0x8913, 0x8921, 1
MIN_FRAME = 60
BURST = 64
DRIFT = 25_000  # the card's crystal gains one part in so many
TAGGED_HEADER = 18
ioctl = raw.external("ioctl")


@export
def tick(card: Card) -> None:
    card.now = raw.clock_ns(time.CLOCK_MONOTONIC)
    age = card.now - card.clock_origin
    age += age // DRIFT
    card.cycles = age // 1_000_000 * card.clock_khz + age % 1_000_000 * card.clock_khz // 1_000_000
    raw.store64_once(card.clock_page, raw.swap64(card.cycles))


@export
def look_at_link(card: Card) -> None:
    request = address_of(card.link_request)
    if ioctl(card.link_socket, SIOCGIFMTU, request) & 0xFFFFFFFF == 0:
        card.max_frame = raw.load32(request + 16) + TAGGED_HEADER
    if ioctl(card.link_socket, SIOCGIFFLAGS, request) & 0xFFFFFFFF == 0:
        card.enabled = raw.load16(request + 16) & IFF_UP


@routine
def passes(card: Card, length: int) -> bool:
    if card.host >= 0 and (length > card.max_frame or not card.enabled):
        look_at_link(card)  # it may have changed a moment ago
    if length > card.max_frame:
        card.counters.oversize += 1
        return False
    return card.enabled != 0 and not card.unplugged


@routine
def to_host(card: Card, frame: int, length: int) -> None:
    card.counters.to_host += 1
    if card.host >= 0:
        raw.syscall(SYS_WRITE, card.host, frame, length)


@routine
def transmit(card: Card, frame: int, length: int, origin: int) -> None:
    """Frames to the port's own address turn round inside the card. Multicast goes both ways.

    On some cards the kernel switches that on only while the device is open twice.
    """
    if not passes(card, length):
        return
    if length < MIN_FRAME:
        raw.fill(frame + length, 0, MIN_FRAME - length)
        length = MIN_FRAME
    own = raw.load_be64(frame) >> 16 == raw.load_be64(address_of(card.mac)) >> 16
    if not own:
        raw.syscall(SYS_WRITE, card.wire, frame, length)
        card.counters.wire_out += 1
        card.counters.wire_out_bytes += length
    turns_round = card.turns_round != 0 and (own or raw.load8(frame) & 1 == 1)
    if turns_round and steer(card, frame, length, origin) == UNMATCHED and origin != FROM_HOST:
        to_host(card, frame, length)


@routine
def from_wire(card: Card) -> int:
    frame = address_of(card.incoming)
    for done in range(BURST):
        length, card.held = card.held, 0
        if not length:
            length = raw.syscall(SYS_READ, card.wire, frame, layout.MAX_FRAME)
        if length <= 0:
            return done
        tick(card)
        if passes(card, length):
            outcome = steer(card, frame, length, FROM_WIRE)
            if outcome == UNMATCHED:
                to_host(card, frame, length)
            elif outcome == WAIT:
                card.held = length
                return done
            card.counters.wire_in += 1
            card.counters.wire_in_bytes += length
    return BURST
