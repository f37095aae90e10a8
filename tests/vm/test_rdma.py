"""Segments and large calls on the kernel's Soft-RoCE."""

import ctypes
import gc
import math
import mmap
import os
import random
import signal
import sys
from itertools import pairwise

import numpy as np
import pytest

import tiled
from tests.segments.test_atomics import check_atomics
from tests.segments.test_model import Model
from tests.support.freezing import freeze
from tests.support.needs import size
from tests.support.programs import program
from tests.support.waiting import wait_until
from tests.vm.soft_roce import DEVICE, HERE, pinned, soft_roce
from tiled.providers.xdp.device import KERNEL
from tiled.rdma import reliable, verbs
from tiled.segments import Disconnected, Exporter, Importer, OutOfRange, connect
from tiled.worker.sandbox import VIOLATION_STATUS

pytestmark = pytest.mark.vm
NOISE = random.Random(1).randbytes(5 << 20)


@pytest.fixture(scope="module")
def daemon():
    if not os.environ.get("TILED_VM"):
        pytest.skip("run by scripts/test-vm")
    with soft_roce() as started:
        yield started


@pytest.fixture
def near(daemon):
    with daemon.bind() as channel:
        yield channel
    gc.collect()  # connections that a test dropped
    assert pinned() == 0


@pytest.fixture
def far(daemon):
    with daemon.bind() as channel:
        yield channel


@pytest.fixture
def exporter(near, far):
    with Exporter(far, rdma=True) as made:
        yield made


def at(channel):
    return HERE, channel.ports[0]


def published(exporter, memory):
    return exporter.create(memory).publish(1, {HERE: "rw"})


@pytest.mark.parametrize("rdma", [DEVICE, False])
def test_a_segment_agrees_with_a_byte_array(near, far, exporter, rdma):
    with Importer(near, at(far), rdma=rdma, peer_timeout=60) as importer:
        model = Model(0, exporter, importer)
        assert model.remote.transport == ("rdma" if rdma else "udp")
        model.run(size(250, 1000))
        assert (model.segment.stats()["gets"] == 0) == bool(rdma)


def test_atomics_and_more_than_the_ring_holds(near, exporter):
    segment = published(exporter, len(NOISE) + 16)
    segment.bind(words := np.zeros(2, np.uint64))
    segment.bind(memory := bytearray(len(NOISE)), 16)
    with (
        connect(near, segment.descriptor(HERE), rdma=True) as one,
        connect(near, segment.descriptor(HERE), rdma=True) as other,
    ):
        check_atomics([one, one, other], words)
        one.put(16, NOISE)
        assert memory == NOISE == other.get(16, len(NOISE))


def test_nothing_lands_behind_a_failed_put(near, exporter):
    segment, signals = published(exporter, memory := bytearray(16)), []
    segment.on_signal(lambda *_: signals.append(bytes(memory)), [HERE])
    with connect(near, segment.descriptor(HERE), rdma=True) as remote:
        remote.put(0, b"a")
        segment.unbind(8)
        with pytest.raises(OutOfRange), remote.barrier() as barrier:
            remote.put(1, b"b")
            remote.signal()
            remote.put(8, b"c")
            barrier.order()
            remote.put(2, b"d")
            remote.signal()
    assert [memory] == signals == [b"ab" + bytes(14)]


CHANGES = {
    "republish": (lambda segment: segment.republish({HERE: "r"}), tiled.AccessDenied),
    "new-key": (lambda segment: segment.republish({HERE: "rw"}, key=bytes(16)), Disconnected),
    "unbind": (lambda segment: segment.unbind(), OutOfRange),
    "unpublish": (lambda segment: segment.unpublish(), Disconnected),
    "destroy": (lambda segment: segment.destroy(), Disconnected),
}


def write_with(remote, part):
    """As a peer would that ignores what it is told: straight to the card."""
    transport = remote._transport
    transport._ring[:8] = 0xEE
    local = transport._start, 8, transport._region.lkey
    transport._pair.post(reliable.WRITE, local, part.key, part.address)
    (status,) = transport._pair.completions(0, math.inf)
    return status


@pytest.mark.parametrize("name", CHANGES)
def test_a_revoked_key_touches_nothing(near, exporter, name):
    (change, error), segment = CHANGES[name], published(exporter, memory := np.zeros(8, np.uint8))
    with (
        connect(near, segment.descriptor(HERE), rdma=True) as rude,
        connect(near, segment.descriptor(HERE), rdma=True) as polite,
    ):
        part = rude._transport._keys.part_at(0)
        assert write_with(rude, part) == reliable.SUCCESS and memory.all()
        memory[:] = 0
        change(segment)
        assert write_with(rude, part) != reliable.SUCCESS
        with pytest.raises(error):
            polite.put(0, b"late")
    assert not memory.any()


def test_a_reader_can_write_neither_with_its_key_nor_with_a_writers(near, exporter):
    segment = published(exporter, memory := np.zeros(8, np.uint8))
    with connect(near, segment.descriptor(HERE), rdma=True) as writer:
        for is_own in True, False:
            with connect(near, segment.descriptor(HERE, "r"), rdma=True) as reader:
                part = (reader if is_own else writer)._transport._keys.part_at(0)
                assert write_with(reader, part) == reliable.REMOTE_ACCESS_ERROR
    assert not memory.any()


EXPORTER = f"""
segment = tiled.segments.Exporter(tiled.bind(), rdma=True).create(bytearray(1 << 20))
print(segment.publish(1, {{"{HERE}": "rw"}}).descriptor("{HERE}"))
input()
"""


def test_a_stopped_exporter_serves_on_and_a_dead_one_is_named(daemon, near):
    with program(daemon, EXPORTER) as process:
        with connect(near, process.line(), rdma=True, peer_timeout=5) as remote:
            freeze(process.pid)
            remote.put(0, NOISE[: 1 << 20])
            assert remote.get(0, 1 << 20) == NOISE[: 1 << 20]
            process.kill()
            process.wait()
            with pytest.raises(tiled.rpc.PeerDead):
                remote.get(0, 1)
            assert not pinned()


def test_a_dead_importer_leaves_nothing_pinned(daemon, far):
    with (
        tiled.rpc.Server(far, session_timeout=3) as server,
        Exporter(server.start(), rdma=True) as exporter,
    ):
        descriptor = published(exporter, bytearray(1 << 20)).descriptor(HERE)
        source = f"kept = tiled.segments.connect(tiled.bind(), {descriptor!r}, rdma=True)"
        with program(daemon, source + "\nprint('in')\ninput()") as process:
            assert process.line() == "in" and pinned() >= 1024
        wait_until(lambda: not pinned())


def test_a_peer_without_rdma_is_named(near, far):
    with Exporter(far) as exporter:
        with pytest.raises(tiled.ResourceError, match="exporter takes no RDMA"):
            connect(near, published(exporter, bytearray(8)).descriptor(HERE), rdma=True)
        with tiled.rpc.Client(near, at(far), rdma=True) as client:
            with pytest.raises(tiled.ResourceError, match="Give its Server rdma=True"):
                client.connect()


def test_large_calls_are_read_if_both_ends_asked(near, far):
    requests = [NOISE[:length] for length in (0, 100, 5000, 70_000, 3 << 20)] * 3
    with tiled.rpc.Server(far, rdma=True) as server:
        server.handler(1)(lambda request: request[::-1])
        server.start()
        for rdma, reads in (False, 0), (True, 9):
            with tiled.rpc.Client(near, at(far), rdma=rdma, packet_size=1400) as client:
                assert client.call_many(1, requests) == [each[::-1] for each in requests]
                assert client.stats()["rdma_reads"] == server.stats()["rdma_reads"] == reads
                wait_until(lambda: not pinned())


def test_a_call_that_is_given_up_pins_nothing_and_the_client_goes_on(daemon, near):
    source = """
    server = tiled.rpc.Server(channel := tiled.bind(), rdma=True)
    server.handler(1)(lambda request: b"%d" % len(request))
    server.start()
    print(channel.ports[0])
    input()
    """
    with program(daemon, source) as process:
        with tiled.rpc.Client(near, (HERE, int(process.line())), rdma=True) as client:
            client.connect()
            freeze(process.pid)
            with pytest.raises(tiled.Timeout):
                client.call(1, NOISE, timeout=0.2)
            assert not pinned()
            process.send_signal(signal.SIGCONT)
            answers = [client.call_many(1, [NOISE], return_exceptions=True)[0] for _ in range(2)]
            assert answers[1] == b"%d" % len(NOISE)
            assert answers[0] == answers[1] or isinstance(answers[0], tiled.rpc.ReadFailed)
            wait_until(lambda: not pinned(process.pid))


def test_each_call_has_addresses_of_its_own_though_its_buffer_is_the_same(near, far, monkeypatch):
    prototype, ranges = ctypes.CFUNCTYPE(*[ctypes.c_int64] * 6), []
    real = prototype(verbs.address_of_function("ibv_reg_mr_iova"))

    @prototype
    def register(domain, start, length, address, access):
        if access == verbs.ACCESS_REMOTE_READ:
            ranges.append(range(address, address + length))
        return real(domain, start, length, address, access)

    spy = {"ibv_reg_mr_iova": ctypes.cast(register, ctypes.c_void_p).value}
    look_up = verbs.address_of_function
    monkeypatch.setattr(verbs, "address_of_function", lambda name: spy.get(name) or look_up(name))
    with tiled.rpc.Server(far, rdma=True) as server:
        server.handler(1)(lambda request: request[-9:])
        server.start()
        with tiled.rpc.Client(near, at(far), rdma=True) as client:
            assert [client.call(1, NOISE) for _ in range(3)] == 3 * [NOISE[-9:]]
    ranges.sort(key=lambda each: each.start)
    assert len(ranges) == 3 and all(one.stop <= other.start for one, other in pairwise(ranges))


def test_a_read_only_mapping_is_served_or_the_cure_is_named(near, exporter, tmp_path):
    (path := tmp_path / "table").write_bytes(NOISE[:8192])
    for mode in "r+b", "rb":
        with open(path, mode) as file:
            memory = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        segment = published(exporter, memory)
        if mode == "rb" and KERNEL < (6, 2):
            with pytest.raises(tiled.TiledError, match="Open the file for writing too"):
                connect(near, segment.descriptor(HERE), rdma=True)
        else:
            with connect(near, segment.descriptor(HERE), rdma=True) as remote:
                assert bytes(remote.get(4000, 200)) == NOISE[4000:4200]
        segment.destroy()


@pytest.mark.parametrize("end", [0, 1], ids=["importer", "exporter"])
def test_atomics_are_refused_if_a_device_has_none(near, exporter, monkeypatch, end):
    real, made = reliable.Domain.__init__, []

    def make(domain, device):
        real(domain, device)
        domain.lacks = verbs.ACCESS_REMOTE_ATOMIC * (len(made) == end)
        made.append(domain)

    monkeypatch.setattr(reliable.Domain, "__init__", make)
    with connect(near, published(exporter, bytearray(8)).descriptor(HERE), rdma=True) as remote:
        assert bytes(remote.get(0, 8)) == bytes(8)
        with pytest.raises(tiled.ResourceError, match="has no atomics"):
            remote.fetch_add(0, 1)


LIMITED = f"""
import resource
from tiled.host import capabilities
from tiled.segments import Exporter, connect
capabilities.change(capabilities.Sets(0, 0, 0))
server = tiled.rpc.Server(channel := tiled.bind(), rdma=True).start()
segment = Exporter(server, rdma=True).create(bytearray(8 << 20)).publish(1, {{"{HERE}": "rw"}})
server.handler(1)(lambda request: bytes(8 << 20))
client = tiled.rpc.Client(near := tiled.bind(), ("{HERE}", channel.ports[0]), rdma=True)
for limit, action in (
    (4 << 20, lambda: connect(near, segment.descriptor("{HERE}"), rdma=True)),
    (4 << 20, lambda: client.call(1, bytes(8 << 20))),
    (4 << 20, lambda: client.call(1)),
    (1 << 20, lambda: connect(near, segment.descriptor("{HERE}"), rdma=True)),
):
    resource.setrlimit(resource.RLIMIT_MEMLOCK, (limit, limit))
    try:
        action()
    except tiled.ResourceError as error:
        print(error)
"""


def test_too_low_a_locked_memory_limit_is_named_at_either_end(daemon):
    with program(daemon, LIMITED) as process:
        said = process.finish().splitlines()
    starts = "segment 1 of", "this process could not", HERE, "cannot pin 2097152"
    for line, start in zip(said, starts, strict=True):
        assert line.startswith(start) and "ulimit -l" in line


def test_devices_and_doctor_describe_it(daemon):
    described = daemon.host.run(sys.executable, "-m", "tiled", "devices").stdout
    assert "None" not in described and "a device in software" in described and HERE in described
    examined = daemon.host.run(sys.executable, "-m", "tiled", "doctor", check=False).stdout
    assert "None" not in examined and f"port 1 of {DEVICE}" in examined


SANDBOXED = f"""
import os
from tiled.rdma import paths, reliable, verbs
from tiled.worker.sandbox import close_sandbox
path, memory = paths.path_to("{HERE}", True), bytearray(4096)
domain = reliable.Domain(path.device)
pair = reliable.QueuePair(domain, path, 4, 0)
close_sandbox(("net_raw", "ipc_lock"), {{calls}})
domain.context.query_port(1), domain.context.query_device_ex()
domain.register(ctypes.addressof(ctypes.c_char.from_buffer(memory)), 4096, 0).close()
pair.connect(pair.address)
pair.close()
print("admitted")
os._exit(0)
"""


@pytest.mark.parametrize(
    ("calls", "said"), [(("ioctl",), "admitted\n"), ((), "")], ids=["mlx5", "socket"]
)
def test_the_sandbox_admits_the_kernels_verbs_for_mlx5_alone(daemon, calls, said):
    source = SANDBOXED.format(calls=calls)
    with program(daemon, source, imports="import ctypes") as process:
        assert process.stdout.read() == said
        assert process.wait() == (0 if said else VIOLATION_STATUS)
