"""The model's process: `python -m tests.virtual_nic.server FOLDER PROFILE SEED`.

It reads orders from standard input, one JSON list to a line, and answers each on standard output.
An order names a method of `Orders`. It ends with its input.
"""

import ctypes
import fcntl
import itertools
import json
import os
import random
import select
import signal
import socket
import struct
import subprocess
import sys
import time
from pathlib import Path

from tests.card import layout
from tests.card.layout import Card, Counters, Watch
from tests.card.profiles import PROFILES
from tests.card.tables import FlowTable, addresses
from tests.virtual_nic import describe
from tests.virtual_nic.connection import Connection, Refused, libc, shared_pages
from tests.virtual_nic.flows import merged
from tests.virtual_nic.uverbs import Context
from tiled import jit
from tiled.jit.layout import address_of

TUNSETIFF, TUNSETCARRIER, TAP_WITHOUT_INFO = 0x400454CA, 0x400454E2, 0x1002
SIOCGIFHWADDR = 0x8927
PR_SET_TIMERSLACK = 29
TAP_QUEUE = 16384
TICK_NS = 50_000_000

# enum ib_event_type, and the kind of queue that each is about.
PORT_UP, PORT_DOWN = 9, 10
FATAL_EVENTS = {
    "cq_error": (0, "completions"),
    "qp_fatal": (1, "sends"),
    "qp_request_error": (2, "sends"),
    "qp_access_error": (3, "sends"),
    "device_fatal": (8, None),
    "wq_fatal": (19, "receives"),
}


def make_tap(name):
    fd = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    fcntl.ioctl(fd, TUNSETIFF, struct.pack("16sH22x", name.encode(), TAP_WITHOUT_INFO))
    # The ioctl for this is refused in a user namespace, and netlink is not.
    subprocess.run(["ip", "link", "set", name, "txqueuelen", str(TAP_QUEUE)], check=True)
    return fd


class Model:
    interface = "mlx0"

    def __init__(self, folder, profile, seed):
        self.folder, self.profile = folder, profile
        self.random = random.Random(seed)
        self.new_number = itertools.count(0x1021).__next__
        self.engine = jit.load("tests.virtual_nic.engine")
        self.contexts = {}
        self.refusals = {}
        self.files, self.table, self.own_metadata = {}, FlowTable(), 0
        self.present, self.port_is_up, self.mac = True, False, b""
        self.link_socket = socket.socket(socket.AF_INET, socket.SOCK_DGRAM)
        self.clock_fd, self.clock = shared_pages(1)
        self.poller = select.epoll()
        self.card = card = Card(
            host=make_tap(self.interface),
            wire=make_tap("wire0"),
            link_socket=self.link_socket.fileno(),
            inline_header=profile.inline_header,
            catches_first_fragment=profile.catches_first_fragment,
            checksums=profile.checksums,
            multi_packet=profile.multi_packet,
            clock_khz=profile.clock_khz,
            clock_page=self.clock.address,
            clock_origin=time.monotonic_ns() - self.random.randrange(1 << 50),
            random=seed,
            patience_ns=500_000_000,
        )
        card.link_request[: len(self.interface)] = self.interface.encode()
        for index, fd in enumerate((self.poller.fileno(), card.host, card.wire)):
            card.watches[index] = Watch(fd=fd, events=select.POLLIN)
        self.listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        self.listener.bind(str(folder / "uverbs"))
        (folder / "uverbs").chmod(0o666)  # as the real node is
        self.listener.listen()
        self.tell_engine()
        self.look_around()
        describe.add_to_sysfs(self)

    def things(self, name):
        """Each context's things that have a record called `name`."""
        return [
            (context, thing)
            for context in self.contexts.values()
            for thing in context.things.values()
            if getattr(thing, name)
        ]

    def records(self, name):
        return [getattr(thing, name) for _, thing in self.things(name)]

    def tell_engine(self):
        card = self.card
        self.lists = [
            addresses(self.records(name)) for name in ("sends", "receives", "completions")
        ]
        card.send_queues, card.receive_queues, card.completion_queues = map(address_of, self.lists)
        self.table.fill(merged(thing for _, thing in self.things("rule")))
        card.root = address_of(self.table.record) if self.table.record.count else 0
        card.turns_round = len(self.contexts) > 1 or not self.profile.spares_loopback

    def maybe_refuse(self, command):
        if command in self.refusals:
            raise Refused(self.refusals[command])

    def live_contexts(self):
        return [context for context in self.contexts.values() if not context.disowned]

    def look_around(self):
        """Follow the host's interface, and keep sysfs and the programs informed."""
        card = self.card
        self.engine.look_at_link(address_of(card))
        self.mac = fcntl.ioctl(self.link_socket, SIOCGIFHWADDR, bytes(card.link_request))[18:24]
        card.mac[:6] = self.mac
        if self.port_is_up != bool(card.enabled and not card.unplugged):
            self.port_is_up = not self.port_is_up
            for context in self.live_contexts():
                context.raise_event(PORT_UP if self.port_is_up else PORT_DOWN)
        if card.alarm:
            card.alarm = 0
            for context, thing in self.things("completions"):
                if thing.completions.overrun and not thing.async_events:
                    context.raise_event(FATAL_EVENTS["cq_error"][0], thing)
        if self.present and self.files != (files := describe.changing_files(self)):
            describe.write_tree(self.folder / "sys", files)
            self.files = files

    def accept(self):
        connection, _ = self.listener.accept()
        try:
            if not self.present:
                raise ConnectionRefusedError
            self.contexts[connection.fileno()] = Context(self, Connection(connection))
            self.poller.register(connection, select.EPOLLIN)
        except OSError:
            connection.close()

    def serve_program(self, fd):
        try:
            self.contexts[fd].serve()
        except OSError:  # it has gone, and the kernel destroys all that it made
            context = self.contexts.pop(fd)
            self.poller.unregister(fd)
            context.close()
            context.connection.socket.close()

    def run(self):
        self.poller.register(self.listener, select.EPOLLIN)
        self.poller.register(sys.stdin, select.EPOLLIN)
        print(json.dumps("ready"), flush=True)
        while True:
            self.engine.serve(address_of(self.card), TICK_NS)
            self.look_around()
            ready, deadline = self.poller.poll(0), time.monotonic() + 0.005
            changed = bool(ready)
            while ready:
                for fd, _ in ready:
                    if fd in self.contexts:
                        self.serve_program(fd)
                    elif fd == self.listener.fileno():
                        self.accept()
                    elif line := sys.stdin.readline():
                        name, arguments = json.loads(line)
                        result = getattr(Orders(self), name)(**arguments)
                        self.look_around()
                        print(json.dumps(result), flush=True)
                    else:
                        return
                # Commands come in runs. With many rules, telling the engine after each is slow.
                many = self.table.record.count > 64 and time.monotonic() < deadline
                ready = self.poller.poll(0.001) if many else []
            if changed:
                self.tell_engine()


class Orders:
    """What a test can do to the card. Choices that an order leaves open come from the seed."""

    def __init__(self, model):
        self.model, self.card = model, model.card

    def counters(self):
        counts = {name: getattr(self.card.counters, name) for name in Counters.FIELDS}
        things = {name: len(self.model.things(name)) for name in ("rule", "sends", "receives")}
        return {
            **counts,
            "contexts": len(self.model.contexts),
            "rules": things["rule"],
            "regions": len(self.model.things("region")),
            "queues": things["sends"] + things["receives"],
        }

    def behave(self, late_us=0, merge=False, patience_ms=500, frozen=False, ends_sessions=False):
        """Hold back sends and completions, merge send completions, or drop without pausing."""
        self.card.late_ns, self.card.merges = 1000 * late_us, merge
        self.card.ends_sessions = ends_sessions
        self.card.patience_ns, self.card.frozen = 1_000_000 * patience_ms, frozen

    def take_short_index(self):
        self.card.takes_short_index = True

    def scramble_fillers(self):
        self.card.scrambles_fillers = True

    def enter_switchdev(self, own, source):
        """The e-switch names this port by `own`, and says that frames come from `source`."""
        self.model.own_metadata, self.card.source_metadata = own << 16, source << 16

    def break_promises(self):
        """Stop hashing and handling checksums, and go on claiming to."""
        self.card.ignores_hash, self.card.checksums = True, False

    def fail_request(self, direction, syndrome, within=1):
        """One of the next `within` requests of each queue that "sends" or "receives" fails."""
        for queue in self.model.records(direction):
            queue.inject, queue.inject_after = syndrome, self.model.random.randrange(within)

    def fatal_event(self, name):
        """The queue just stops, so only the event can tell the program."""
        number, kind = FATAL_EVENTS[name]
        if kind:
            context, thing = self.model.random.choice(self.model.things(kind))
            context.raise_event(number, thing)
            stopped = [getattr(thing, kind)]
        else:
            for context in self.model.live_contexts():
                context.raise_event(number)
            stopped = self.model.records("sends") + self.model.records("receives")
        for record in stopped:
            if kind == "completions":
                record.overrun = 1
            else:
                record.state = layout.OFF

    def cable(self, plugged):
        self.card.unplugged = not plugged
        fcntl.ioctl(self.card.host, TUNSETCARRIER, struct.pack("i", plugged))

    def remove(self):
        """Take the RDMA device away, and leave the interface: as `rmmod mlx5_ib` does."""
        describe.remove_from_sysfs(self.model)
        self.model.present = False
        self.fatal_event("device_fatal")
        for context in self.model.live_contexts():
            context.close()

    def restore(self):
        self.model.present, self.model.files = True, {}
        describe.add_to_sysfs(self.model)

    def step_clock(self, seconds):
        self.card.clock_origin -= seconds * 1_000_000_000

    def refuse(self, command, error):
        """Fail each such command with this errno from now on; 0 ends it."""
        self.model.refusals[command] = error
        if not error:
            del self.model.refusals[command]

    def skip(self, count):
        """Age idle queues by `count` requests, a multiple of twice their size."""

        def advance(record, bits):
            word = ctypes.c_uint32.__ctype_be__.from_address(record)
            word.value = word.value + count & (1 << bits) - 1

        for queue in self.model.records("sends") + self.model.records("receives"):
            queue.consumed += count
            queue.rung += count
            advance(queue.record, 16)
        for queue in self.model.records("completions"):
            queue.produced += count
            queue.published += count
            advance(queue.record, 24)


def main():
    folder, profile, seed = sys.argv[1:]
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the program under test gets to end first
    os.umask(0o022)
    libc.prctl(PR_SET_TIMERSLACK, 5000, 0, 0, 0)
    try:
        model = Model(Path(folder), PROFILES[profile], int(seed))
    except OSError as error:
        print(json.dumps(str(error)))
    else:
        model.run()


if __name__ == "__main__":
    main()
