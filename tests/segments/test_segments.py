"""What users do with segments."""

import gc
import os
import random
import secrets
import threading
import weakref
from multiprocessing.shared_memory import SharedMemory

import numpy as np
import posix_ipc
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import array_shapes, basic_indices

import tiled
from tests.rpc.places import address_of
from tests.support.waiting import wait_until
from tiled import AccessDenied, ConfigError, InUse
from tiled.segments import (
    Disconnected,
    Exporter,
    Importer,
    NotMappable,
    OutOfRange,
    SegmentError,
    UnknownSegment,
)

US = {"127.0.0.1": "rw"}


@pytest.fixture
def shared():
    memory = SharedMemory(create=True, size=3 * 4096)
    yield memory
    memory.close()
    memory.unlink()


def test_items_are_swapped_to_and_from_the_segments_order(share):
    _, remote = share(memory := bytearray(16))
    remote.put(0, [0x0102030405060708], ">u8")
    remote.put(8, np.array([0x0A0B0C0D], "<u4"), ">u4")
    remote.put(12, 0x0E0F, "<u2")
    remote.put(14, [-1, 2], "i1")
    assert memory.hex() == "01020304050607080a0b0c0d0f0eff02"
    assert remote.get(0, 2, ">u2").tolist() == [0x0102, 0x0304]
    assert remote.get(1, 1, "<u4").tolist() == [0x05040302]
    assert remote.get(0, 1, ">u8").dtype.isnative
    with pytest.raises(OverflowError):
        remote.put(0, [256], "u1")


def test_slices_read_and_write_as_numpys_do(share):
    _, remote = share(memory := np.zeros(2000, ">i4"))

    @given(st.data(), array_shapes(min_dims=0, max_dims=4, min_side=0, max_side=6))
    def check(data, shape):
        index = data.draw(basic_indices(shape, allow_newaxis=True))
        memory[:] = expected = np.arange(2000)
        local, there = (
            expected[3:][: np.prod(shape, dtype=int)].reshape(shape),
            remote.array(">i4", shape, 12),
        )
        np.testing.assert_array_equal(there[index], local[index].astype("i4"), strict=True)
        there[index] = local[index] = -local[index]
        assert (memory == expected).all()

    check()
    assert np.asarray(remote.array(">i4")).tolist() == memory.tolist()


def test_what_is_larger_than_a_message_is_done_whole_or_not_at_all(share):
    size, data = 40 << 20, random.Random(1).randbytes(36 << 20)
    segment, remote = share(memory := np.zeros(size, np.uint8))
    remote.put(5, data)
    remote.get_into(5, out := bytearray(len(data)))
    assert out == data and remote.get(5, len(data)) == data
    columns = remote.array("u1", (100_000, 400))
    columns[:, 7] = 9
    assert (memory[7 : 100_000 * 400 : 400] == 9).all() and (columns[::-1, 7] == 9).all()

    before, out = memory.copy(), bytearray(len(data))
    segment.unbind(35 << 20, 1)
    with pytest.raises(OutOfRange, match="no memory behind"):
        remote.put(0, data)
    with pytest.raises(OutOfRange):
        remote.get_into(0, out)
    assert (memory == before).all() and out == bytes(len(data))


def test_parts_are_bound_unbound_and_let_go(share):
    segment, remote = share(1 << 40)
    left, right = np.full(4, 1, np.uint8), bytearray(b"\2\2\2\2")
    segment.bind(left, 1 << 39)
    segment.bind(right, (1 << 39) + 4)
    segment.bind(b"fixed", (1 << 39) + 8)
    remote.put((1 << 39) + 3, b"ab")
    assert (bytes(left), right) == (b"\1\1\1a", b"b\2\2\2")
    with pytest.raises(AccessDenied, match="read-only"):
        remote.put((1 << 39) + 7, b"xy")
    with pytest.raises(InUse, match="rebind"):
        segment.bind(b"x", (1 << 39) + 7)
    with pytest.raises(BufferError):
        right.clear()
    segment.unbind((1 << 39) + 9, 2)
    assert [(at - (1 << 39), n) for at, n in segment.bound] == [(0, 4), (4, 4), (8, 1), (11, 2)]
    assert remote.getv([((1 << 39) + 6, 3), ((1 << 39) + 11, 2)]) == [b"\2\2f", b"ed"]

    gone = weakref.ref(left)
    del left
    segment.destroy()
    gc.collect()
    right.clear()
    assert gone() is None
    with pytest.raises(Disconnected):
        remote.get(0, 1)


def test_rights_need_the_address_and_the_key(daemon, far, exporter, importer):
    key, access = secrets.token_bytes(16), {"127.0.0.0/8": "r", "127.0.0.1": "rw", "127.0.0.3": ""}
    segment = exporter.create(memory := bytearray(8)).publish(7, access, key=key)
    exporter.create(4).publish(8, {"127.0.0.2": "w"}, keyless=True)
    assert importer.segments() == [(7, 8, "rw", True)]
    for wrong in None, secrets.token_bytes(16):
        with pytest.raises(AccessDenied):
            importer.connect(7, wrong)
    for hidden in 8, 9:
        with pytest.raises(UnknownSegment):
            importer.connect(hidden)

    with daemon.bind(address="127.0.0.2") as second, Importer(second, address_of(far)) as reader:
        assert reader.segments() == [(7, 8, "r", True), (8, 4, "w", False)]
        assert reader.connect(8).rights == "w"
        with pytest.raises(AccessDenied):
            reader.connect(7, key).put(0, b"x")
    with daemon.bind(address="127.0.0.3") as third, pytest.raises(UnknownSegment):
        tiled.segments.connect(third, segment.descriptor("127.0.0.1"))

    remote = importer.connect(7, key)
    segment.republish({"127.0.0.1": "r"})
    with pytest.raises(AccessDenied):
        remote.put(0, b"x")
    assert remote.get(0, 8) == memory == bytes(8)
    segment.republish(US, key=secrets.token_bytes(16))
    with pytest.raises(Disconnected):
        remote.get(0, 1)
    assert exporter.stats()["refused_connects"] == 5


@pytest.mark.parametrize("host", ["127.0.0.1", "::1"])
def test_a_descriptor_gives_its_rights_and_no_more(host, near, exporter):
    segment = exporter.create(bytearray(b"text")).publish(1, {host: "rw"})
    descriptor = segment.descriptor(host, "r")
    with tiled.segments.connect(near, descriptor) as remote:
        segment.republish({host: "rw"})
        assert remote.get(0, 4) == b"text"
        with pytest.raises(AccessDenied):
            remote.put(0, b"x")
    with pytest.raises(AccessDenied):
        tiled.segments.connect(near, descriptor.replace("/r/", "/rw/"))
    wait_until(lambda: exporter.server.stats()["sessions"] == 0)


def test_a_barrier_raises_and_holds_back_what_was_ordered_after(share):
    segment, remote = share(memory := bytearray(100))
    segment.unbind(50, 10)
    segment.on_signal(lambda *_: memory.__setitem__(2, 1), ["127.0.0.1"])
    with pytest.raises(OutOfRange), remote.barrier() as barrier:
        remote.put(0, b"a")
        remote.put(55, b"b")
        barrier.order()
        remote.put(1, b"c")
        remote.signal()
    assert memory == b"a" + bytes(99)
    with remote.barrier():
        remote.put(0, b"z")
        assert remote.get(0, 1) == b"z"


def test_puts_in_a_barrier_do_not_wait_and_its_end_does(near, far):
    with tiled.rpc.Server(far) as server, Exporter(server) as exporter:
        server.start()
        segment = exporter.create(memory := bytearray(5000)).publish(1, US)
        remote = Importer(near, address_of(far)).connect(1, segment.key)
        server.shutdown()
        with remote.barrier() as barrier:
            for offset in range(1000):
                remote.put(offset, b"x")
            barrier.order()
            remote.put(0, b"y" * 3)
            assert memory == bytes(5000)
            server.start()
        assert memory == b"yyy" + b"x" * 997 + bytes(4000)

        with pytest.raises(tiled.rpc.PeerDead), remote.barrier():
            server.shutdown()
            remote.put(0, b"never")
            server.close()
        assert memory[:3] == b"yyy"


def test_signals_come_in_order_from_listed_senders(near, share):
    (segment, remote), got = share(bytearray(1), "r"), []
    for senders in None, ["127.0.0.2"]:
        segment.on_signal(senders and print, senders)
        with pytest.raises(AccessDenied, match="no signals"):
            remote.signal(b"x")
    segment.on_signal(lambda *signal: got.append(signal), ["127.0.0.0/24"])

    def send(name):
        with remote.barrier():
            for number in range(100):
                remote.signal(bytes([name, number]))

    threads = [threading.Thread(target=send, args=[name]) for name in range(2)]
    for action in threading.Thread.start, threading.Thread.join:
        for thread in threads:
            action(thread)
    for name in range(2):
        assert [payload[1] for payload, _ in got if payload[0] == name] == list(range(100))
    assert {sender for _, sender in got} == {address_of(near)}
    segment.on_signal(lambda *_: 1 / 0, "127.0.0.1")
    with pytest.raises(tiled.rpc.RemoteError, match="ZeroDivisionError"):
        remote.signal()


def test_shared_memory_can_be_mapped_on_the_same_host(share, shared):
    segment, remote = share(20_000)
    segment.bind(shared, 1000)
    segment.bind(bytearray(1000))
    segment.unbind(1000, 5000)
    mapped = remote.map(6100, 10)
    mapped[:2] = 65, 66
    remote.put(6102, b"C")
    assert bytes(shared.buf[5100:5103]) == remote.get(6100, 3) == bytes(mapped[:3]) == b"ABC"
    for place in (0, 10), (5999, 2), (6000, 8000):
        with pytest.raises(NotMappable, match="shared memory"):
            remote.map(*place)
    assert not share("/" + shared.name, "r")[1].map().flags.writeable
    with pytest.raises(AccessDenied):
        share(shared, "w")[1].map()


def test_other_memory_under_the_same_name_is_not_mapped(share):
    first = posix_ipc.SharedMemory(None, posix_ipc.O_CREX, size=100)
    _, remote = share(first)
    first.unlink()
    second = posix_ipc.SharedMemory(first.name, posix_ipc.O_CREX, size=100)
    try:
        with pytest.raises(NotMappable, match="other memory"):
            remote.map()
    finally:
        second.unlink()
        os.close(first.fd), os.close(second.fd)


def test_peers_and_statistics(near, exporter, importer, share):
    segment, remote = share(bytearray(100))
    reader = importer.connect(segment.id, segment.key, rights="r")
    remote.put(0, b"12345")
    remote.getv([(0, 3), (9, 4)])
    with pytest.raises(AccessDenied):
        reader.put(0, b"x")
    done = {"gets": 1, "puts": 1, "bytes_read": 7, "bytes_written": 5, "signals": 0}
    assert remote.stats() == done and segment.stats() == done | {"refused": 1}
    assert segment.peers() == [
        (address_of(near), "rw", done | {"refused": 0}),
        (address_of(near), "r", dict.fromkeys(done, 0) | {"refused": 1}),
    ]
    reader.close()
    assert len(segment.peers()) == 1
    importer.close()
    wait_until(lambda: not segment.peers())
    assert exporter.stats()["connections"] == 0 and exporter.segments() == {0: segment}


def test_mistakes_are_named(near, far, exporter, share):
    (segment, remote), spare, gone = share(memory := bytearray(8)), *map(exporter.create, (8, 8))
    gone.destroy()
    for kind, text, mistake in [
        (OutOfRange, "outside", lambda: remote.get(-1, 1)),
        (OutOfRange, "outside", lambda: remote.get(0, -1)),
        (OutOfRange, "outside", lambda: remote.put(4, b"12345")),
        (OutOfRange, "outside", lambda: remote.putv([(0, b"1"), (2**70, b"2")])),
        (OutOfRange, "outside", lambda: remote.getv([(2**63 - 1, 2**63 - 1)])),
        (OutOfRange, "outside", lambda: remote.array("u4", 3)),
        (OutOfRange, "axis", lambda: remote.array("u4")[2]),
        (OutOfRange, "outside", lambda: spare.bind(bytes(9))),
        (TypeError, "integer", lambda: remote.getv([(0.5, 1)])),
        (TypeError, "getv", lambda: remote.array("u1")[[1, 2]]),
        (TypeError, "fixed size", lambda: remote.get(0, 1, object)),
        (TypeError, "written", lambda: remote.get_into(0, b"x")),
        (TypeError, "buffer or an array", lambda: exporter.create([1])),
        (ValueError, "contiguous", lambda: spare.bind(np.zeros(8, "u1")[::2])),
        (ValueError, "Python objects", lambda: spare.bind(np.zeros(1, object))),
        (ValueError, "Python objects", lambda: spare.bind(memoryview(np.zeros(1, object)))),
        (tiled.ResourceError, "shared memory", lambda: spare.bind("../../etc/passwd")),
        (tiled.PayloadTooLarge, "256", lambda: remote.signal(bytes(257))),
        (ConfigError, "from 1 to", lambda: exporter.create(0)),
        (ConfigError, "rights are", lambda: spare.publish(1, {"127.0.0.1": "x"})),
        (ConfigError, "address or a network", lambda: spare.publish(1, {"localhost": "r"})),
        (ConfigError, "16 random bytes", lambda: spare.publish(1, US, key=b"secret")),
        (ConfigError, "descriptor", lambda: tiled.segments.connect(near, "127.0.0.1:9")),
        (InUse, "another segment", lambda: spare.publish(segment.id, US)),
        (InUse, "republish", lambda: segment.publish(5, US)),
        (InUse, "already has a handler", lambda: Exporter(exporter.server)),
        (SegmentError, "not published", lambda: spare.republish(US)),
        (SegmentError, "destroyed", lambda: gone.bind(b"x")),
    ]:
        with pytest.raises(kind, match=text):
            mistake()
    assert memory == bytes(8)
