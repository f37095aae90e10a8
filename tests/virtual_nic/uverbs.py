"""The kernel's side of one open device: rdma/ib_user_verbs.h and rdma/mlx5-abi.h."""

import ctypes
import errno
import mmap
import os
import struct
from dataclasses import dataclass, field
from struct import pack, unpack_from
from typing import NamedTuple

from tests.card import layout
from tests.card.layout import CompletionQueue, Match, Region, Target, WorkQueue
from tests.card.tables import Entry, enabled_part, is_within
from tests.virtual_nic import describe
from tests.virtual_nic.connection import CAP_NET_RAW, Events, Refused, require, shared_pages
from tests.virtual_nic.flows import parse_flow, rank_of
from tiled.jit.layout import address_of

EXTENDED = 0x80000000
COMMANDS = {
    0: "get_context",
    1: "query_device",
    2: "query_port",
    3: "alloc_pd",
    4: "destroy_plain",
    9: "reg_mr",
    13: "destroy_plain",
    17: "create_comp_channel",
    18: "create_cq",
    20: "destroy_queue",
    24: "create_qp",
    25: "query_qp",
    26: "modify_qp",
    27: "destroy_queue",
    50: "create_flow",
    51: "destroy_extended",
    52: "create_wq",
    53: "modify_wq",
    54: "destroy_extended",
    55: "create_table",
    56: "destroy_extended",
}
# The driver's own ioctl methods, by object and number. The shim sends them as command NATIVE.
NATIVE, OWN = 0x7FFF, 0x1000
METHODS = {
    (0, OWN): "query_eswitch_port",
    (9, OWN): "create_matched_flow",
    (OWN + 3, OWN): "create_matcher",
    (OWN + 3, OWN + 1): "destroy_matcher",
}
DROPS = 2  # the other flag passes a frame on to the kernel
HAS_VPORT, HAS_METADATA = 1, 1 << 4
# Where the driver's part starts, if the command is not extended.
CORE_SIZES = {"get_context": 0, "create_cq": 24, "create_qp": 48}
RAW_PACKET = 8
DEVX = 1
RESET, INIT, RTS, ERROR = 0, 1, 3, 6
QP_STATE, QP_PORT = 1, 1 << 5
TUNNEL_OFFLOADS, OWN_UNICAST, OWN_MULTICAST = 1 << 2, 1 << 6, 1 << 7


@dataclass(eq=False)
class Thing:
    """Whatever a handle names."""

    kind: str
    uses: list = field(default_factory=list)  # the things that cannot go before this one
    keeps: list = field(default_factory=list)  # the memory that its records point into
    user_handle: int = 0
    async_events: int = 0
    state: int = RESET
    region: Region | None = None
    completions: CompletionQueue | None = None
    channel: Events | None = None
    sends: WorkQueue | None = None
    receives: WorkQueue | None = None
    target: Target | None = None
    rule: Entry | None = None
    mask: bytes = b""
    rank: int = 0
    pinned: int = 0


@dataclass
class Answer:
    core: bytes = b""
    driver: bytes = b""
    fd: int | None = None  # goes to the program, whose number for it starts the answer


class Attribute(NamedTuple):
    """Of an ioctl."""

    place: int  # the address of its word
    word: int  # a handle, a small value, or the address of `data`
    data: bytes


def _attributes(listed):
    found = {}
    while listed:
        number, length, place, word = unpack_from("=IIQQ", listed)
        found[number - OWN], listed = (
            Attribute(place, word, listed[24:][:length]),
            listed[24 + length :],
        )
    return found


class Context:
    def __init__(self, model, connection):
        self.model, self.connection = model, connection
        self.number = model.new_number()
        self.things = {}
        self.events = Events(16)
        self.comp_channels = []
        self.disowned = False  # the device was removed
        fd, self.doorbells = shared_pages(describe.REGISTERS // 2)
        connection.give(fd)
        connection.give(model.clock_fd)
        os.close(fd)

    def close(self):
        for thing in self.things.values():
            if thing.region:
                thing.region.key = 0
        self.things.clear()
        if not self.disowned:
            for events in (self.events, *self.comp_channels):
                events.close()
        self.disowned = True

    def raise_event(self, kind, thing=None):
        os.write(self.events.fd, pack("=QII", thing.user_handle if thing else 1, kind, 0))
        if thing:
            thing.async_events += 1

    def serve(self):
        request = self.connection.next_command()
        number, in_words, out_words = unpack_from("=IHH", request)
        if number == NATIVE:
            return self.serve_method(METHODS.get((in_words, out_words)), request[8:])
        name = COMMANDS.get(number & ~EXTENDED)
        if number & EXTENDED:
            address, _, driver_words = unpack_from("=QHH", request, 8)
            body, split, room = request[24:], 8 * in_words, 8 * (out_words + driver_words)
        else:
            address = unpack_from("=Q", request, 8)[0] if out_words else 0
            body = request[16 if out_words else 8 :]
            split, room = CORE_SIZES.get(name, len(body)), 4 * out_words
        try:
            require(not self.disowned, errno.EIO)
            require(self.connection.may_write(), errno.EACCES)
            require(name, errno.EOPNOTSUPP)
            self.model.maybe_refuse(name)
            answer = getattr(self, name)(body[:split], body[split:]) or Answer()
        except Refused as refusal:
            return self.connection.answer(error=refusal.args[0])
        if number & EXTENDED:
            answer.core = answer.core.ljust(8 * out_words, b"\0")[: 8 * out_words]
        data = (answer.core + answer.driver).ljust(room, b"\0")[:room]
        self.connection.answer(0, address, data, answer.fd)

    def serve_method(self, name, listed):
        """A method returns an address in the program, and what to write there."""
        try:
            require(name, errno.EPROTONOSUPPORT)
            require(not self.disowned, errno.EIO)
            self.model.maybe_refuse(name)
            self.connection.answer(0, *getattr(self, name)(_attributes(listed)))
        except Refused as refusal:
            self.connection.answer(error=refusal.args[0])

    def add(self, thing):
        handle = self.model.new_number()
        self.things[handle] = thing
        return handle

    def find(self, handle, kind):
        require(handle in self.things and self.things[handle].kind == kind)
        return self.things[handle]

    def all(self, name):
        return [getattr(thing, name) for thing in self.things.values() if getattr(thing, name)]

    def map_for(self, thing, address, length):
        """The kernel pins whole pages, for rings and records as for regions."""
        size = -(-(address % mmap.PAGESIZE + length) // mmap.PAGESIZE) * mmap.PAGESIZE
        pinned = sum(each.pinned for each in self.things.values()) + thing.pinned
        require(self.connection.may_lock(pinned + size), errno.ENOMEM)
        thing.pinned += size
        thing.keeps.append(
            self.connection.map(address, length, self.model.profile.pins_for_writing)
        )
        return thing.keeps[-1].address

    def get_context(self, _, driver):
        require(not unpack_from("=I", driver, 8)[0] & DEVX, errno.EOPNOTSUPP)
        return Answer(pack("=II", 0, 4), describe.context(self.model), self.events.for_program)

    def query_device(self, *_):
        return Answer(*describe.device(self.model))

    def query_port(self, core, _):
        require(core[0] == 1)
        return Answer(describe.port(self.model))

    def alloc_pd(self, *_):
        handle = self.add(Thing("pd"))
        return Answer(pack("=I", handle), pack("=I", handle))

    def reg_mr(self, core, _):
        start, length, named_as, domain, access = unpack_from("=QQQII", core)
        require(length)
        thing = Thing("mr", [self.find(domain, "pd")])
        local = self.map_for(thing, start, length)
        regions = self.model.card.regions
        free = next((at for at in range(2, layout.MAX_REGIONS) if not regions[at].key), 0)
        require(free, errno.ENOMEM)
        key = 0x1800000 | free << 8 | self.model.new_number() & 0xFF
        regions[free] = Region(
            key=key,
            domain=domain,
            start=named_as,
            length=length,
            local=local,
            writable=access & 1,
            mode=layout.CONTIGUOUS,
        )
        thing.region = regions[free]
        return Answer(pack("=III", self.add(thing), key, key))

    def create_comp_channel(self, *_):
        self.comp_channels.append(Events(8))
        return Answer(bytes(4), fd=self.comp_channels[-1].for_program)

    def create_cq(self, core, driver):
        user_handle, most, _, channel_fd = unpack_from("=QIIi", core)
        buffer, record, entry_size, compresses, mini_format = unpack_from("=QQIBB", driver)
        require(not compresses or self.model.profile.compression, errno.EOPNOTSUPP)
        require(not compresses or mini_format in (1, 2, 4))
        count = most + 1
        require(count & most == 0 and count <= describe.MAX_ENTRIES and entry_size in (64, 128))
        thing = Thing("cq", user_handle=user_handle)
        if channel_fd >= 0:
            thing.channel = self.connection.which(channel_fd, self.comp_channels)
        thing.keeps.append(staged := (ctypes.c_char * (2 * 64 * count))())
        thing.completions = queue = CompletionQueue(
            number=self.model.new_number(),
            context=self.number,
            entries=self.map_for(thing, buffer, count * entry_size),
            count=count,
            entry_size=entry_size,
            record=self.map_for(thing, record, 8),
            arm_register=self.doorbells.address + 0x20,
            channel=thing.channel.fd if thing.channel else -1,
            user_handle=user_handle,
            staged=address_of(staged),
            mini_format=compresses and mini_format,
        )
        # A first arming writes zero here, which a polling model could not tell from none.
        ctypes.c_uint32.from_address(queue.record + 4).value = layout.NEVER_ARMED
        return Answer(pack("=II", self.add(thing), most), pack("=II", queue.number, 0))

    def work_queue(self, thing, domain, cq, ring, count, stride, record, user_index):
        require(count & count - 1 == 0 and 0 < count <= describe.MAX_REQUESTS)
        thing.uses += [self.find(domain, "pd"), self.find(cq, "cq")]
        return WorkQueue(
            number=self.model.new_number(),
            user_index=user_index,
            context=self.number,
            domain=domain,
            completions=address_of(thing.uses[-1].completions),
            ring=self.map_for(thing, ring, count * stride),
            count=count,
            stride=stride,
            record=self.map_for(thing, record, 4),
        )

    def aim(self, thing, queues, flags):
        require(self.model.profile.tunnels or not flags & TUNNEL_OFFLOADS, errno.EOPNOTSUPP)
        thing.keeps.append(table := (ctypes.c_int64 * len(queues))(*map(address_of, queues)))
        thing.target = Target(
            context=self.number,
            queues=address_of(table),
            count=len(queues),
            tunnels=flags & TUNNEL_OFFLOADS,
            own_unicast=flags & OWN_UNICAST,
            own_multicast=flags & OWN_MULTICAST,
        )

    def free_register(self):
        """Each send queue gets its own, as a second store could hide one from a polling model."""
        taken = {queue.register for queue in self.all("sends")}
        for index in range(1, describe.REGISTERS):
            page, which = divmod(index, 2)
            address = self.doorbells.address + page * mmap.PAGESIZE + 0x800 + 512 * which
            if address not in taken:
                ctypes.memset(address, 0, 512)
                return 4 * page + which, address
        raise Refused(errno.ENOMEM)

    def create_qp(self, core, driver):
        user_handle, domain, send_cq, receive_cq, _, *limits, kind = unpack_from("=Q4I5IxB", core)
        require(kind == RAW_PACKET, errno.EOPNOTSUPP)
        require(self.connection.is_capable(CAP_NET_RAW), errno.EPERM)
        thing, register, number = Thing("qp", user_handle=user_handle), 0, 0
        if len(core) > 48 and unpack_from("=I", core, 48)[0] & 1:
            thing.uses.append(self.find(domain, "pd"))
            self.make_hash_qp(thing, self.find(unpack_from("=I", core, 56)[0], "table"), driver)
        else:
            ring, record, sends, receives, shift, flags, index, _, send_ring = unpack_from(
                "=QQ6IQ", driver
            )
            if receives:
                shape = ring, receives, 1 << shift, record, index
                thing.receives = self.work_queue(thing, domain, receive_cq, *shape)
                self.aim(thing, [thing.receives], flags)
                number = thing.receives.number
            if sends:
                shape = send_ring, sends, 64, record + 4, index
                thing.sends = self.work_queue(thing, domain, send_cq, *shape)
                register, thing.sends.register = self.free_register()
                number = thing.sends.number
        core = pack("=8I", self.add(thing), number, *limits, 0)
        return Answer(core, pack("=I", register))

    def make_hash_qp(self, thing, table, driver):
        fields, function, key_length, key, _, flags = unpack_from("=QBB6x128sII", driver)
        require(function == 1, errno.EOPNOTSUPP)
        require(flags & TUNNEL_OFFLOADS or not fields & layout.HASH_INNER, errno.EOPNOTSUPP)
        require(key_length == 40 and (fields or len(table.uses) == 1))
        require(not (fields & 3 and fields & 12))
        require(not (fields & 0x30 and fields & 0xC0))
        thing.uses.append(table)
        self.aim(thing, [member.receives for member in table.uses], flags)
        thing.target.fields, thing.target.key[:] = fields, key[:40]

    def modify_qp(self, core, _):
        handle, mask = unpack_from("=II", core, 64)
        thing, state, port = self.find(handle, "qp"), core[96], core[104]
        require(mask & QP_STATE and (state in (RESET, ERROR) or state == thing.state + 1))
        require(state != INIT or (mask & QP_PORT and port == 1))
        thing.state = state
        for queue, from_state in (thing.receives, INIT), (thing.sends, RTS):
            if queue:
                working = layout.BROKEN if state == ERROR else layout.READY
                queue.state = working if state >= from_state else layout.OFF
                if state == RESET:
                    queue.consumed = queue.rung = 0

    def query_qp(self, core, _):
        thing = self.find(unpack_from("=I", core)[0], "qp")
        broken = any(q and q.state == layout.BROKEN for q in (thing.sends, thing.receives))
        return Answer(bytes(108) + bytes([ERROR if broken else thing.state] * 2))

    def create_wq(self, core, driver):
        user_handle, domain, cq, requests, segments = unpack_from("=8xQ4I", core)
        ring, record, count, shift, index = unpack_from("=QQIII", driver)
        thing = Thing("wq", user_handle=user_handle)
        thing.receives = self.work_queue(thing, domain, cq, ring, count, 1 << shift, record, index)
        is_striding, log_size, log_strides, shifts = unpack_from("=4I", driver, 32)
        if is_striding:
            require(self.model.profile.strides, errno.EOPNOTSUPP)
            require(6 <= log_size <= 13 and 9 <= log_strides <= 16 and shift >= 5)
            queue = thing.receives
            queue.strides, queue.stride_size = 1 << log_strides, 1 << log_size
            queue.shift = 2 * bool(shifts)
        return Answer(
            pack("=6I", 0, 24, self.add(thing), requests, segments, thing.receives.number)
        )

    def modify_wq(self, core, _):
        mask, handle, state = unpack_from("=III", core)
        require(mask & 1 and state <= layout.BROKEN)  # enum ib_wq_state has the same numbers
        queue = self.find(handle, "wq").receives
        queue.state = state
        if state == layout.OFF:
            queue.consumed = queue.strides_used = 0

    def create_table(self, core, _):
        (log_size,) = unpack_from("=I", core, 4)
        require(1 << log_size <= describe.MAX_TABLE)
        members = [self.find(handle, "wq") for handle in unpack_from(f"={1 << log_size}I", core, 8)]
        handle = self.add(Thing("table", members))
        return Answer(pack("=4I", 0, 16, handle, handle))

    def create_flow(self, core, _):
        require(self.connection.is_capable(CAP_NET_RAW), errno.EPERM)
        qp = self.find(unpack_from("=I", core, 4)[0], "qp")
        require(qp.target)
        try:
            rule, rank = parse_flow(core[8:], address_of(qp.target))
        except struct.error:
            raise Refused(errno.EINVAL) from None
        return Answer(pack("=II", 0, self.add(Thing("flow", [qp], rule=rule, rank=rank))))

    def create_matcher(self, attributes):
        handle, mask, priority, enable = (attributes[number] for number in range(4))
        require(len(mask.data) <= Match.SIZE)
        matcher = Thing("matcher", mask=enabled_part(mask.data, enable.word), rank=priority.word)
        return handle.place, pack("=Q", self.add(matcher))

    def destroy_matcher(self, attributes):
        self.destroy(attributes[0].word)
        return ()

    def create_matched_flow(self, attributes):
        require(self.connection.is_capable(CAP_NET_RAW), errno.EPERM)
        value, uses = (
            attributes[1].data.ljust(Match.SIZE, b"\0"),
            [self.find(attributes[4].word, "matcher")],
        )
        flags = attributes[9].word if 9 in attributes else 0
        require(is_within(value, uses[0].mask) and (2 in attributes) != bool(flags))
        uses += [] if flags else [self.find(attributes[2].word, "qp")]
        targets = tuple(address_of(qp.target) for qp in uses[1:])
        rule = Entry(value, uses[0].mask, targets, drops=flags == DROPS)
        flow = Thing("flow", uses, rule=rule, rank=rank_of(rule, uses[0].rank))
        return attributes[0].place, pack("=Q", self.add(flow))

    def query_eswitch_port(self, attributes):
        """struct mlx5_ib_uapi_query_port. In legacy mode the kernel says nothing."""
        metadata = self.model.own_metadata
        flags = HAS_VPORT | HAS_METADATA if metadata else 0
        return attributes[1].word, pack("=QH22xII", flags, 0xFFFF, metadata, 0xFFFF0000)

    def destroy(self, handle):
        """Return how many completion and asynchronous events the program has read of it."""
        require(handle in self.things)
        thing = self.things[handle]
        if thing.kind != "flow":
            require(not any(thing in other.uses for other in self.things.values()), errno.EBUSY)
        del self.things[handle]
        if thing.region:
            thing.region.key = 0
        wake_ups = 0
        if thing.channel:
            wake_ups = thing.completions.events - thing.channel.withdraw(thing.user_handle)
        if thing.async_events:
            thing.async_events -= self.events.withdraw(thing.user_handle)
        return wake_ups & 0xFFFFFFFF, thing.async_events

    def destroy_plain(self, core, _):
        self.destroy(unpack_from("=I", core)[0])

    def destroy_queue(self, core, _):
        (handle,) = unpack_from("=I", core)
        is_cq = handle in self.things and self.things[handle].completions
        wake_ups, events = self.destroy(handle)
        return Answer(pack("=II", wake_ups, events) if is_cq else pack("=I", events))

    def destroy_extended(self, core, _):
        return Answer(pack("=4I", 0, 16, self.destroy(unpack_from("=I", core, 4)[0])[1], 0))
