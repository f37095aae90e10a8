"""A mirror of a namespace, with its tables mapped a second time, as a worker maps them."""

import asyncio
import ctypes
import ipaddress
import json
import mmap
import threading
from contextlib import contextmanager
from typing import NamedTuple

from tests.support.waiting import wait_until
from tiled.abi.routes import PATHS, REASONS, Query, Route
from tiled.jit import load
from tiled.jit.layout import address_of
from tiled.routing.mirror import Mirror

GATEWAY_MACS = {
    f"{network}{host}": f"02:00:00:00:00:{host}"
    for network in ("192.0.2.", "2001:db8::")
    for host in (10, 11)
}


def words(text):
    address = ipaddress.ip_address(text)
    packed = address.packed.rjust(6, b"\xff").rjust(16, b"\0")
    return int.from_bytes(packed[:8], "little"), int.from_bytes(packed[8:], "little")


def text_of(high, low):
    packed = b"".join(word.to_bytes(8, "little", signed=True) for word in (high, low))
    address = ipaddress.IPv6Address(packed)
    return str(address.ipv4_mapped or address) if high or low else None


class Answer(NamedTuple):
    path: str
    reason: str
    interface: str | None
    gateway: str | None
    source: str | None
    mac: str
    mtu: int
    ttl: int


class Mirrored:
    def __init__(self, host, loop, **options):
        self.host, self._loop, self.host_changes = host, loop, 0
        self.code = load("tiled.routing.native.lookup")
        self.mirror = Mirror(self._count_change, **options)

    def map_tables(self):
        self._memory = mmap.mmap(self.mirror.tables_fd, 0)
        self.tables = ctypes.addressof(ctypes.c_char.from_buffer(self._memory))

    def _count_change(self):
        self.host_changes += 1

    def call(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(120)

    def catch_up(self):
        assert self.call(self.mirror.catch_up(timeout=100))

    def change(self, *lines):
        self.host.ip(*lines)
        self.catch_up()

    def generation(self):
        return self.code.generation(self.tables)

    def rebuilds(self):
        counts = self.mirror.statistics()["rebuilds"]
        return {cause: count for cause, count in counts.items() if count and cause != "start"}

    def route(self, destination, source=None, interface=None, tos=0, flow_hash=0):
        query, route = Query(tos=tos, flow_hash=flow_hash), Route()
        query.destination_high, query.destination_low = words(destination)
        if source:
            query.source_high, query.source_low = words(source)
        if interface:
            query.interface = self.mirror.link(interface).index
        self.code.resolve(self.tables, address_of(query), address_of(route))
        return route

    def distinct_answers(self, destination, count):
        """Ask as often as Python can."""
        query, route, seen = Query(*words(destination)), Route(), set()
        arguments = self.tables, address_of(query), address_of(route)
        for _ in range(count):
            self.code.resolve(*arguments)
            seen.add(bytes(route))
        return {self._describe(Route.from_buffer_copy(each)) for each in seen}

    def ask(self, *question, **named):
        return self._describe(self.route(*question, **named))

    def _describe(self, route):
        link = self.mirror.host.links.get(route.interface)
        return Answer(
            PATHS[route.path],
            REASONS[route.reason],
            link and link.name,
            text_of(route.gateway_high, route.gateway_low),
            text_of(route.source_high, route.source_low),
            bytes(route.macs)[:6].hex(":"),
            route.mtu,
            route.ttl,
        )

    def wait_for(self, destination, source=None, **expected):
        """Wait, with no nudge, until the answer has these fields."""

        def fields():
            answer = self.ask(destination, source)
            return {name: getattr(answer, name) for name in expected}

        wait_until(lambda: fields() == expected, what=lambda: f"{expected}, not {fields()}")


@contextmanager
def mirrored(host, prepare=lambda: None, **options):
    """`prepare` runs first in the thread that starts the mirror."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=lambda: (prepare(), loop.run_forever()))
    view = Mirrored(host, loop, **options)
    with host.entered():
        thread.start()
    try:
        view.call(view.mirror.start())
        view.map_tables()
        view.catch_up()
        yield view
        assert "error" not in view.rebuilds()
    finally:
        view.call(view.mirror.close())
        view.call(loop.shutdown_default_executor())
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        loop.close()


def show(host, *what):
    return json.loads(host.run("ip", "-json", *what).stdout or "[]")
