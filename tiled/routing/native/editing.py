"""Compiled: applies the kernel's route messages to the tries, as the kernel applied the change.

Where a message could mean two things, the family becomes UNSURE and the mirror dumps it again.
"""

import time
from errno import EBADMSG, EINTR
from socket import MSG_DONTWAIT, MSG_TRUNC
from typing import Final

from tiled.abi.routes import MIRROR_BEHIND, MIRROR_FULL
from tiled.jit import intrinsics as raw
from tiled.jit.compiled import export, inline, routine
from tiled.jit.layout import U16, U32, Layout, address_of, offset_of
from tiled.jit.machine import syscall_number
from tiled.routing.layout import (
    BUFFER_BYTES,
    FIB_INFO_BUCKETS,
    FULL,
    INTERRUPTED,
    IPV4,
    IPV6,
    LOADING,
    MAX_BORDERS,
    MAX_CHAIN,
    MAX_HOPS,
    MORE,
    OTHER_MESSAGE,
    OVERSHADOWS,
    REPLAYED,
    REPLAYING,
    SIBLING,
    STRIDE,
    UNKNOWN_HOPS,
    UNMODELLED,
    UNSURE,
    Editor,
    Entry,
    FibInfo,
    Header,
    Hop,
    Message,
    Node,
)
from tiled.routing.native.hints import note_translated
from tiled.routing.native.lookup import resolve
from tiled.routing.native.parsing import IGNORED, MALFORMED, parse_route
from tiled.routing.native.reading import at, digit
from tiled.routing.native.trie import drop_fib_info, hold_fib_info, make_node, prune
from tiled.routing.native.writing import advance, allocate, put_record, release, set_doubt

__all__ = ["depends_on", "note_translated", "pump", "put_record", "resolve", "set_doubt"]

RTM_NEWROUTE, RTM_DELROUTE = 24, 25
NLM_F_DUMP_INTR, NLM_F_REPLACE, NLM_F_EXCL, NLM_F_APPEND = 0x10, 0x100, 0x200, 0x800
SYS_RECVFROM: Final = syscall_number("recvfrom")
RECEIVE_FLAGS: Final = int(MSG_DONTWAIT | MSG_TRUNC)
NODE_ENTRIES: Final = offset_of(Node, "entries")
NANOSECONDS_PER_TICK: Final = 10_000_000
EXPIRY_MARGIN: Final = 3  # in its last tick, a route looks as if it never expires
RENEWAL_TICKS: Final = 500  # how often to look whether an expired route was renewed
APPLIED: Final = 0  # or else UNSURE or FULL


class NetlinkHeader(Layout):  # struct nlmsghdr
    size: U32
    type: U16
    flags: U16
    sequence: U32
    port: U32


@inline
def rank(length: int, bits: int, tos: int, metric: int) -> int:
    """Entries are listed by rank. Those of equal rank are a *group*."""
    return (128 - length) << 44 | bits << 40 | (255 - tos) << 32 | metric


@inline
def bits_of(message: Message) -> int:
    spare = STRIDE - (message.length & (STRIDE - 1))
    return digit(message.high, message.low, message.length & -STRIDE) >> spare << spare


@inline
def same_route(tables: int, family: int, fib_info: int, other_fib_info: int) -> bool:
    """IPv4 tells the routes of a group apart by all that they say, and IPv6 by their hop."""
    if family == IPV4 or fib_info == other_fib_info:
        return fib_info == other_fib_info
    one, other = FibInfo.at(at(tables, fib_info)), FibInfo.at(at(tables, other_fib_info))
    if one.nexthop or other.nexthop:
        return one.nexthop == other.nexthop
    if (one.flags | other.flags) & (UNMODELLED | OVERSHADOWS):
        return False
    hop, twin = Hop.at(address_of(one) + FibInfo.SIZE), Hop.at(address_of(other) + FibInfo.SIZE)
    return hop.link == twin.link and hop.high == twin.high and hop.low == twin.low


@routine
def survey(editor: Editor, node: int, fib_info: int) -> tuple[int, int, int, int, int]:
    """The message's group: the slots of its start, its end and the same route (or 0), its size,
    and how many of it are siblings. A slot is the address of an entry's offset."""
    message = editor.message
    wanted = rank(message.length, bits_of(message), message.tos, message.metric)
    first = slot = node + NODE_ENTRIES
    same = size = siblings = 0
    for _ in range(2 * MAX_CHAIN):
        entry = Entry.at(at(editor.tables, raw.load32(slot)))
        found = rank(entry.length, entry.bits, entry.tos, entry.metric)
        if raw.load32(slot) == 0 or found > wanted:
            break
        if found < wanted:
            first = address_of(entry)
        else:
            size += 1
            siblings += entry.flags & SIBLING
            if same == 0 and same_route(editor.tables, message.family, fib_info, entry.fib_info):
                same = slot
        slot = address_of(entry)
    return first, slot, same, size, siblings


@routine
def unlink(editor: Editor, slot: int) -> None:
    family, offset = editor.message.family, raw.load32(slot)
    entry = Entry.at(at(editor.tables, offset))
    raw.store32(slot, entry.next)
    drop_fib_info(editor, family, entry.fib_info)
    release(editor, family, offset, Entry.SIZE)
    editor.families[family].routes -= 1


@inline
def link(editor: Editor, slot: int, fib_info: int, flags: int) -> int:
    message = editor.message
    offset = allocate(editor, message.family, Entry.SIZE)
    if offset == 0:
        return FULL
    entry = Entry.at(at(editor.tables, offset))
    entry.next, entry.fib_info, entry.metric, entry.flags = (
        raw.load32(slot),
        fib_info,
        message.metric,
        flags,
    )
    entry.length, entry.bits, entry.tos = message.length, bits_of(message), message.tos
    FibInfo.at(at(editor.tables, fib_info)).users += 1
    raw.store32(slot, offset)
    editor.families[message.family].routes += 1
    return APPLIED


@routine
def add(editor: Editor, node: int, fib_info: int, how: int) -> int:
    message = editor.message
    state = editor.families[message.family].state
    first, end, same, size, siblings = survey(editor, node, fib_info)
    flags = SIBLING if message.family == IPV6 and message.multipath else 0
    if state == REPLAYING and size > 1:
        return UNSURE  # the dump may be ahead of this event, and order matters in a group
    if how & NLM_F_REPLACE and size:
        if message.family == IPV6 and size > 1 and siblings < size:
            return UNSURE  # the kernel picks its victim by a flag that it does not show
        if state == REPLAYING and not same:
            flags |= REPLAYED
        for _ in range(size if message.family == IPV6 else 1):
            unlink(editor, first)
        return link(editor, first, fib_info, flags)
    if same:
        Entry.at(at(editor.tables, raw.load32(same))).flags |= flags
        return APPLIED
    if size and (state == REPLAYING or (how & NLM_F_EXCL and message.family == IPV4)):
        return UNSURE
    in_front = message.family == IPV4 and not how & NLM_F_APPEND
    return link(editor, first if in_front else end, fib_info, flags)


@routine
def dump_may_have_skipped(editor: Editor) -> bool:
    """A dump resumes by counting routes: IPv4 those with one key, and IPv6 all of a table. So a
    removal while it pauses can make it pass over a route that never changed."""
    message = editor.message
    family = editor.families[message.family]
    if message.family == IPV6 or family.border_count > MAX_BORDERS:
        return family.border_count > 0
    for index in range(family.border_count):
        if family.borders[index] == raw.shift_right(message.high, 32):
            return True
    return False


@routine
def remove(editor: Editor, node: int, fib_info: int) -> int:
    _, _, same, size, _ = survey(editor, node, fib_info)
    if editor.families[editor.message.family].state == REPLAYING:
        replayed = same and Entry.at(at(editor.tables, raw.load32(same))).flags & REPLAYED
        if size > 1 or replayed or dump_may_have_skipped(editor):
            return UNSURE
    elif not same:
        return UNSURE
    if same:
        unlink(editor, same)
    return APPLIED


@routine
def apply(editor: Editor, adding: bool, how: int) -> int:
    message = editor.message
    family, fib_info = editor.families[message.family], message.fib_info
    pieces = 1
    if message.family == IPV6:
        if fib_info.flags & (UNMODELLED | OVERSHADOWS) and family.state != LOADING:
            return UNSURE  # we keep too little of these to know their group
        pieces = max(fib_info.hops, 1)
        fib_info.hops = min(fib_info.hops, 1)
    if message.expires and adding:
        ticks = message.expires + EXPIRY_MARGIN if message.expires > 0 else RENEWAL_TICKS
        expiry = raw.clock_ns(time.CLOCK_MONOTONIC) + ticks * NANOSECONDS_PER_TICK
        family.expiry = min(family.expiry, expiry) if family.expiry else expiry

    node = make_node(editor, message)
    if node == 0:
        return FULL
    for piece in range(pieces):
        if piece:
            raw.copy(address_of(message.hops), address_of(message.hops[piece]), Hop.SIZE)
            how &= ~NLM_F_REPLACE
        shared = hold_fib_info(editor, message.family, fib_info)
        if shared == 0:
            return FULL
        outcome = add(editor, node, shared, how) if adding else remove(editor, node, shared)
        drop_fib_info(editor, message.family, shared)
        if outcome != APPLIED:
            return outcome
    if not adding:
        prune(editor, message)
    return APPLIED


@routine
def take_route(editor: Editor, header: NetlinkHeader, dumping: int) -> bool:
    """False if the message is malformed."""
    message, start = editor.message, address_of(header)
    parsed = parse_route(message, start + NetlinkHeader.SIZE, start + header.size)
    if parsed in (MALFORMED, IGNORED):
        return parsed == IGNORED
    family = editor.families[message.family]
    if family.state >= UNSURE or (family.state == LOADING) != (dumping != 0):
        return True
    if dumping and editor.position + header.size >= editor.filled:
        if family.border_count < MAX_BORDERS:
            family.borders[family.border_count] = raw.shift_right(message.high, 32)
        family.border_count += 1
    advance(editor.tables)
    outcome = apply(editor, header.type == RTM_NEWROUTE, NLM_F_APPEND if dumping else header.flags)
    if outcome != APPLIED:
        family.state = outcome
        reason = MIRROR_FULL if outcome == FULL else MIRROR_BEHIND
        Header.at(editor.tables).doubt[message.family] = reason
    advance(editor.tables)
    return True


@export
def pump(editor: Editor, fd: int, dumping: int, datagrams: int) -> int:
    """Apply the route messages in the buffer, and in up to that many more datagrams from `fd`.

    With OTHER_MESSAGE, the caller handles the one at `editor.position` and steps over it.
    """
    while True:
        while editor.position < editor.filled:
            header = NetlinkHeader.at(editor.buffer + editor.position)
            left = editor.filled - editor.position
            if left < NetlinkHeader.SIZE or not NetlinkHeader.SIZE <= header.size <= left:
                return -EBADMSG
            if header.flags & NLM_F_DUMP_INTR:
                return INTERRUPTED
            if header.type != RTM_NEWROUTE and header.type != RTM_DELROUTE:
                return OTHER_MESSAGE
            if not take_route(editor, header, dumping):
                return -EBADMSG
            editor.position += (header.size + 3) & -4
        if datagrams == 0:
            return MORE
        datagrams -= 1
        size = raw.syscall(SYS_RECVFROM, fd, editor.buffer, BUFFER_BYTES, RECEIVE_FLAGS)
        if size > BUFFER_BYTES:
            return -EBADMSG
        if size < 0 and size != -EINTR:
            return size
        editor.position, editor.filled = 0, max(size, 0)


@export
def depends_on(editor: Editor, family: int, interface: int, dead_only: int, nexthop: int) -> bool:
    """Whether any route has a hop on this interface, or uses this next-hop object (-1: any)."""
    for bucket in range(FIB_INFO_BUCKETS):
        offset = editor.families[family].fib_infos[bucket]
        for _ in range(MAX_CHAIN):
            if offset == 0:
                break
            fib_info = FibInfo.at(at(editor.tables, offset))
            if fib_info.flags & UNKNOWN_HOPS or (
                fib_info.nexthop and nexthop in (fib_info.nexthop, -1)
            ):
                return True
            for index in range(min(fib_info.hops, MAX_HOPS) if interface else 0):
                hop = Hop.at(address_of(fib_info) + FibInfo.SIZE, index)
                if hop.link == interface and hop.dead >= dead_only:
                    return True
            offset = fib_info.next
    return False
