"""A segment across a bad network agrees with a local byte array, through random operations."""

import random

import numpy as np
import pytest

import tiled
from tests.rpc.places import across_a_bad_network
from tests.support.needs import size
from tests.support.providers import PROVIDERS
from tiled.segments import Disconnected, OutOfRange

SIZE = 60_000
ITEMS = [order + kind for order in "<>" for kind in ("u1", "i2", "u4", "i8")]


class Model:
    def __init__(self, seed, exporter, importer):
        self.chance, self.importer = random.Random(seed), importer
        self.bytes, self.is_bound = bytearray(SIZE), np.ones(SIZE, bool)
        self.rights, self.signals, self.outcomes = "rw", [], set()
        self.segment = exporter.create(bytearray(SIZE)).publish(1, {"192.0.2.0/24": "rw"})
        self.segment.on_signal(lambda payload, _: self.signals.append(payload), ["192.0.2.2"])
        self.remote = importer.connect(1, self.segment.key)

    def a_range(self):
        length = self.chance.randrange(self.chance.choice((10, 2000, 20_000)))
        return self.chance.randrange(SIZE - length + 1), length

    def attempt(self, right, ranges, action):
        """Whether it was allowed, which must be as the model says."""
        is_bound = self.is_bound.tobytes()
        if right not in self.rights:
            error = tiled.AccessDenied
        elif any(0 in is_bound[at : at + length] for at, length in ranges):
            error = OutOfRange
        else:
            self.result = action()
            self.outcomes.add((right, None))
            return True
        with pytest.raises(error):
            action()
        self.outcomes.add((right, error))
        return False

    def get(self):
        at, length = self.a_range()
        if self.attempt("r", [(at, length)], lambda: self.remote.get(at, length)):
            assert self.result == self.bytes[at : at + length]

    def put(self):
        at, length = self.a_range()
        data = self.chance.randbytes(length)
        if self.attempt("w", [(at, length)], lambda: self.remote.put(at, data)):
            self.bytes[at : at + length] = data

    def getv(self):
        ranges = [self.a_range() for _ in range(self.chance.randrange(4))]
        if self.attempt("r", ranges, lambda: self.remote.getv(ranges)):
            assert self.result == [self.bytes[at : at + length] for at, length in ranges]

    def putv(self):
        ranges = [self.a_range() for _ in range(self.chance.randrange(4))]
        parts = [(at, self.chance.randbytes(length)) for at, length in ranges]
        if self.attempt("w", ranges, lambda: self.remote.putv(parts)):
            for at, data in parts:
                self.bytes[at : at + len(data)] = data

    def items(self):
        (at, length), kind = self.a_range(), self.chance.choice(ITEMS)
        count = length // int(kind[2])
        local, ranges = np.frombuffer(self.bytes, kind, count, at), [(at, count * int(kind[2]))]
        values = [self.chance.randrange(128) for _ in range(count)]
        if self.attempt("r", ranges, lambda: self.remote.get(at, count, kind)):
            assert self.result.tolist() == local.tolist()
        if self.attempt("w", ranges, lambda: self.remote.put(at, values, kind)):
            local[:] = values

    def slices(self):
        index = tuple(
            slice(*self.chance.sample(range(extent), 2), self.chance.choice((1, 3, -2)))
            for extent in (150, 100)
        )
        local = np.frombuffer(self.bytes, ">u4").reshape(150, 100)
        remote, value = self.remote.array(">u4", (150, 100)), self.chance.getrandbits(32)
        ranges = [(at, 4) for at in np.arange(0, SIZE, 4).reshape(150, 100)[index].flat]
        if self.attempt("r", ranges, lambda: remote[index]):
            assert self.result.tolist() == local[index].tolist()
        if self.attempt("w", ranges, lambda: remote.__setitem__(index, value)):
            local[index] = value

    def atomics(self):
        at, amount = 8 * self.chance.randrange(SIZE // 8), self.chance.getrandbits(64)
        held = int.from_bytes(self.bytes[at : at + 8], "little")
        expected = held ^ self.chance.getrandbits(1)
        action, after = self.chance.choice(
            [
                (lambda: self.remote.fetch_add(at, amount), (held + amount) % 2**64),
                (
                    lambda: self.remote.compare_and_swap(at, expected, amount),
                    amount if expected == held else held,
                ),
            ]
        )
        is_sound = any(
            each.start <= at <= each.end - 8
            and (each.memory.ctypes.data + at - each.start) % 8 == 0
            for each in self.segment._bindings
        )
        if self.rights == "rw" and is_sound:
            assert action() == held
            self.bytes[at : at + 8] = after.to_bytes(8, "little")
        else:
            with pytest.raises(OutOfRange if self.rights == "rw" else tiled.AccessDenied):
                action()

    def barrier(self):
        """Puts that overlap, kept in order; and signals between them."""
        self.heal()
        sent, self.signals[:] = [], []
        with self.remote.barrier() as barrier:
            at = self.chance.randrange(SIZE - 9000)
            for _ in range(4):
                for start in at, at + 4500:
                    data = self.chance.randbytes(self.chance.choice((8, 4500)))
                    self.remote.put(start, data)
                    self.bytes[start : start + len(data)] = data
                barrier.order()
            for number in range(3):
                sent.append(b"%d" % number)
                self.remote.signal(sent[-1])
        assert self.signals == sent
        assert self.remote.get(at, 9000) == self.bytes[at : at + 9000]

    def unbind(self):
        at, length = self.a_range()
        self.segment.unbind(at, length)
        self.is_bound[at : at + length] = False

    def rebind(self, at=None, length=None):
        if at is None:
            at, length = self.a_range()
        if length:
            self.bytes[at : at + length] = data = self.chance.randbytes(length)
            self.segment.rebind(bytearray(data), at)
            self.is_bound[at : at + length] = True

    def republish(self, rights=None):
        self.rights = rights or self.chance.choice(("r", "w", "rw", ""))
        self.segment.republish({"192.0.2.0/24": "rw", "192.0.2.2": self.rights})

    def heal(self):
        self.republish("rw")
        edges = np.flatnonzero(np.diff(self.is_bound, prepend=True, append=True))
        for start, end in edges.reshape(-1, 2):
            self.rebind(start, end - start)

    def reconnect(self):
        self.segment.unpublish()
        with pytest.raises(Disconnected):
            self.remote.put(0, b"late")
        self.segment.publish(1, {"192.0.2.2": "rw"})
        self.remote, self.rights = self.importer.connect(1, self.segment.key), "rw"

    def run(self, steps):
        uses = [self.get, self.put, self.getv, self.putv, self.items, self.slices, self.atomics]
        changes = [self.unbind, self.rebind, self.republish] * 2
        for _ in range(steps):
            self.chance.choice([*uses * 4, *changes, self.barrier, self.heal, self.reconnect])()
        self.heal()
        assert self.remote.get(0, SIZE) == self.bytes
        assert len(self.outcomes) == 6  # each right was used, denied, and out of range


@pytest.mark.parametrize("provider", PROVIDERS)
def test_a_segment_agrees_with_a_byte_array(provider):
    seed = PROVIDERS.index(provider)
    with (
        across_a_bad_network(provider, seed) as (serving, calling, address),
        serving.attach() as far,
        calling.attach() as near,
        tiled.segments.Exporter(far) as exporter,
        tiled.segments.Importer(near, address, peer_timeout=60) as importer,
    ):
        Model(seed, exporter, importer).run(size(250, 1000))
