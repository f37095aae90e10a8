"""A user's numba functions."""

import errno
import gc
import math
import signal
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor, wait

import numpy as np
import pytest
from numba import TypingError, njit

import tiled
from tests.client.talk import Talk, is_readable, numbered
from tests.support.daemon import running
from tests.support.programs import program
from tests.support.waiting import wait_until
from tiled.supervisor.resources.run_dir import clean


@njit(nogil=True)
def echo(channel, spin):
    while True:
        channel.reply(channel.recv_batch(spin=spin))


@njit(nogil=True)
def numbers_of(channel, wanted, timeout):
    found = [0] * 0
    while len(found) < wanted:
        batch = channel.recv_batch(min(7, wanted - len(found)), timeout)
        if not len(batch):
            break
        for index in range(len(batch)):
            found.append(batch.read(index, np.int64))
    return found


@njit(nogil=True)
def send_rows(channel, rows, to, lengths, timeout):
    return channel.send_batch(rows, to, timeout, lengths)


def test_it_sees_all_that_python_sees(channel, talk6):
    @njit
    def describe(channel):
        batch = channel.recv_batch(timeout=10)
        numbers = batch.read(0, np.uint16, 1), batch.read_be(0, np.int16, 1)
        facts = len(batch), batch.length(0), batch.flags(0), channel.lost, channel.outages
        more = batch.read_be(0, np.float32, 3), batch.timestamp(0), channel.max_datagram
        return numbers, facts, more, batch.payload(0), batch.frame(0), batch.source(0)

    payload = b"\x00\xff\x01" + np.array(1.5, ">f4").tobytes()
    with talk6.daemon.attach() as witness:
        talk6.send(payload, b"")
        seen = witness.recv_batch()
        numbers, facts, more, view, frame, source = describe(channel)
        assert numbers == (0x01FF, -255)
        assert facts == (2, 7, tiled.KERNEL_PATH, 0, 0)
        assert more == (1.5, seen.timestamps[0], channel.max_datagram)
        assert (bytes(view), bytes(frame)) == (payload, bytes(seen.frame(0)))
    assert not view.flags.writeable
    assert (source.address, source.address.local) == (talk6.address, talk6.to)


def test_every_way_to_send(channel, talk):
    @njit
    def answer(channel, greeting, to):
        batch = channel.recv_batch(timeout=10)
        rows = np.arange(8).astype(np.uint8).reshape(2, 4)
        sent = channel.reply(batch) + channel.reply(batch, rows, lengths=np.array([1, 0]))
        sent += channel.sendto(batch.payload(1)[1:], batch.source(1))
        sent += channel.sendto(np.full(500, 7, np.uint16), to)  # nothing else keeps this array
        return sent + channel.sendto(greeting, to) + channel.send_batch(rows, to)

    talk.send(b"one", b"two")
    assert answer(channel, b"hello", tiled.compiled.peer(channel, talk.address)) == 9
    rest = [b"wo", b"\7\0" * 500, b"hello", b"\0\1\2\3", b"\4\5\6\7"]
    assert talk.receive(9) == [b"one", b"two", b"\0", b"", *rest]


def test_mistakes_raise_and_send_nothing(channel, talk):
    @njit
    def misread(channel, index, offset, again):
        batch = channel.recv_batch(1, 10.0)
        if again:
            channel.recv_batch(1, 0.0)
        return batch.read(index, np.uint32, offset)

    mistakes = (IndexError, 1, 0, 0), (IndexError, -1, 0, 0), (tiled.StaleBatch, 0, 0, 1)
    for error, *arguments in *mistakes, (tiled.ShortPacket, 0, 1, 0), (tiled.ShortPacket, 0, -1, 0):
        talk.send(b"four")
        with pytest.raises(error):
            misread(channel, *arguments)

    to, rows = tiled.compiled.peer(channel, talk.address), np.zeros((2, 70_000), np.uint8)
    with pytest.raises(tiled.PayloadTooLarge, match="69999 bytes") as raised:
        send_rows(channel, rows, to, np.array([1, 69_999]), 1.0)
    assert raised.value.errno == errno.EMSGSIZE
    for lengths, timeout in ([1, -1], 1.0), ([1, 70_001], 1.0), ([1], 1.0), ([1, 1], math.nan):
        with pytest.raises(ValueError, match="must"):
            send_rows(channel, rows, to, np.array(lengths), timeout)
    with pytest.raises(TypingError, match=r"tiled\.compiled\.peer"):
        send_rows(channel, rows, (1, 2), None, 1.0)
    with pytest.raises(tiled.BadAddress):
        tiled.compiled.peer(channel, ("example", 1))
    assert talk.hears_nothing_else(channel)


def test_an_error_can_be_caught_in_compiled_code(shared):
    @njit
    def is_open(channel):
        try:
            channel.recv_batch(1, 0)
        except Exception:
            return False
        return True

    with shared.attach() as channel:
        assert is_open(channel)
    assert not is_open(channel)


def test_a_full_send_ring_waits_or_gives_the_count(shared, talk):
    rows, lengths = np.zeros((600, 1400), np.uint8), np.full(600, 1400)
    with shared.bind(send_rate=2000) as paced:
        to = tiled.compiled.peer(paced, talk.address)
        taken = send_rows(paced, rows, to, lengths, 0.0)
        assert 0 < taken < 600
        assert send_rows(paced, rows[taken:], to, lengths[taken:], math.inf) == 600 - taken
    assert talk.receive(600) == [bytes(1400)] * 600


def test_fileno_follows_what_compiled_code_reads(channel, talk):
    assert not is_readable(channel)
    talk.send(*numbered(10))
    assert numbers_of(channel, 4, 0.0) == [0, 1, 2, 3] and is_readable(channel, 10)
    assert numbers_of(channel, 100, 0.0) == [4, 5, 6, 7, 8, 9] and not is_readable(channel)


@pytest.mark.parametrize("spin", [0.0, math.inf])
def test_close_from_another_thread_ends_it(shared, talk, spin):
    with ThreadPoolExecutor() as pool, shared.attach() as channel:
        echoing = pool.submit(echo, channel, spin)
        talk.send(b"ping")
        assert talk.receive(1) == [b"ping"]
        channel.close()
        assert isinstance(echoing.exception(20), tiled.ChannelClosed)


def test_python_and_compiled_threads_share_a_channel(shared):
    @njit(nogil=True)
    def send_each(channel, rows, to):
        for row in rows:
            channel.sendto(row, to)

    @njit(nogil=True)
    def count_all(channel, total, is_over):
        while not is_over[0]:
            total[0] += len(channel.recv_batch(1, 0.01, 0.001))

    def count_in_python():
        while not is_over[0]:
            totals[1] += len(channel.recv_batch(1, 0.01))

    rows, totals, is_over = np.arange(60_000).reshape(-1, 1), np.zeros(2, int), np.ones(1, bool)
    with shared.bind(depth=65536, max_datagram=8) as channel, ThreadPoolExecutor() as pool:
        myself = "127.0.0.1", channel.ports[0]
        to, witness = tiled.compiled.peer(channel, myself), shared.attach(channel.name)
        send_each(channel, rows[:0], to)  # compiled now, so that the threads overlap
        count_all(channel, totals, is_over)
        is_over[0] = False
        jobs = [pool.submit(count_in_python), pool.submit(count_all, channel, totals, is_over)]
        jobs += [pool.submit(send_each, channel, part, to) for part in np.split(rows[20_000:], 2)]
        try:
            for row in rows[:20_000]:
                channel.sendto(row, myself)
            wait_until(lambda: totals.sum() >= len(rows), what=lambda: totals)
        finally:
            is_over[0] = True
        assert [job.result() for job in jobs] == [None] * 4 and totals.sum() == len(rows)
        with witness:
            assert (np.sort(witness.recv_batch(1 << 20).records("i8")) == rows[:, 0]).all()


def test_compiled_code_keeps_out_while_another_thread_has_the_session(channel, talk):
    """Threads overlap too seldom on a busy machine for the test above to prove this."""
    to, session = tiled.compiled.peer(channel, talk.address), channel._session
    rows, lengths = np.zeros((1, 1), np.uint8), np.ones(1, np.int64)
    talk.send(*numbered(2))
    assert numbers_of(channel, 1, 0.0) == [0] and send_rows(channel, rows, to, lengths, 0.0) == 1
    mine = session.tickets.load()
    with ThreadPoolExecutor() as pool:
        session.tickets.store(mine + 1)
        try:
            jobs = [pool.submit(numbers_of, channel, 1, 0.0)]
            jobs += [pool.submit(send_rows, channel, rows, to, lengths, 0.0)]
            wait_until(lambda: session.tickets.load() == mine + 3, 10)
            assert not wait(jobs, 0.05).done
        finally:
            session.serving.store(mine + 1)
    assert [job.result() for job in jobs] == [[1], 1]


@pytest.mark.parametrize("offset", [sys.maxsize, np.uint64(2**64 - 1), 65536, -1])
def test_scatter_refuses_an_offset_that_python_refuses(channel, talk, offset):
    talk.send(bytes(64))
    with pytest.raises(ValueError, match="offset from 0 to 65535"):
        scatter_one(channel, np.zeros((1, 8), np.uint8), offset)


def test_a_huge_unsigned_limit_is_the_largest_batch(channel, talk):
    talk.send(*numbered(3))
    count = njit(lambda channel, limit: len(channel.recv_batch(limit, 10.0)))
    assert count(channel, np.uint64(2**63 + 1)) == 3


@njit
def scatter_one(channel, out, offset):
    channel.recv_batch(1, 10.0).scatter(out, np.zeros(1, np.int64), offset)


def test_an_array_that_outlives_its_channel_reads_zeros(shared, talk):
    first = njit(lambda channel: channel.recv_batch(1, 10.0).payload(0))
    with shared.attach() as channel:
        talk.send(b"kept")
        kept = first(channel)
        assert bytes(kept) == b"kept"
    assert bytes(kept) == bytes(4)


@pytest.mark.parametrize("spin", [0.0, math.inf])
def test_it_outlasts_a_restart_but_not_a_daemon_that_stays_away(host, spin):
    with running(host) as daemon, Talk(daemon) as talk, ThreadPoolExecutor() as pool:
        with daemon.attach(reconnect=None) as patient, daemon.attach(reconnect=0.1) as hasty:
            echoing, giving_up = (pool.submit(echo, each, spin) for each in (patient, hasty))
            daemon.stop(signal.SIGKILL)
            assert isinstance(giving_up.exception(20), tiled.DaemonGone)
            daemon.start()
            talk.send(b"again")
            assert talk.receive(1) == [b"again"] and patient.outages == 1
        assert isinstance(echoing.exception(20), tiled.ChannelClosed)


def test_outages_do_not_pile_up_the_memory_of_earlier_daemons(host):
    with running(host) as daemon, Talk(daemon) as talk, daemon.attach() as channel:
        numbers_of(channel, 1, 0.0)
        pools = []
        for _ in range(3):
            pools.append(weakref.ref(channel.recv_batch(timeout=0).pool))
            daemon.stop(signal.SIGKILL)
            clean(daemon.run_dir)
            daemon.start()
            assert talk.hears_nothing_else(channel)
        gc.collect()
        assert [pool() is None for pool in pools] == [True, True, False]


INTERRUPTED = """
import numpy as np
from numba import njit

@njit(nogil={nogil})
def forever(channel, to, how):
    channel.sendto(np.zeros(1, np.uint8), to)
    while True:
        if how == 0:
            channel.recv_batch()
        elif how == 1:
            channel.recv_batch(spin=np.inf)
        else:
            channel.recv_batch(timeout=0)

with tiled.attach("test") as channel:
    for how in range(3):
        try:
            forever(channel, tiled.compiled.peer(channel, {address}), how)
        except KeyboardInterrupt:
            print("interrupted")
"""


@pytest.mark.parametrize("nogil", [False, True])
def test_ctrl_c_ends_sleeping_spinning_and_polling(shared, talk, nogil):
    with program(shared, INTERRUPTED.format(nogil=nogil, address=talk.address)) as process:
        talk.socket.settimeout(120)
        for _ in range(3):
            talk.receive(1)
            process.send_signal(signal.SIGINT)
            assert process.line() == "interrupted"
        process.finish()


CACHED = """
import tiled
from tiled.supervisor.resources.run_dir import clean
from numba import int64, njit
from numba.experimental import jitclass

@njit(int64(tiled.compiled.channel_type), cache=True)
def poll(channel):
    return len(channel.recv_batch(1, 0.0))

@jitclass([("channel", tiled.compiled.channel_type)])
class Keeper:
    def __init__(self, channel):
        self.channel = channel

    def largest(self):
        return self.channel.max_datagram

keeper = Keeper(tiled.bind(max_datagram=9))
print(poll(tiled.attach("test")), len(poll.stats.cache_hits), keeper.largest())
"""


def test_it_can_be_cached_and_a_jitclass_keeps_its_channel_alive(shared, tmp_path):
    (file := tmp_path / "cached.py").write_text(CACHED)
    for hits in 0, 1:
        assert (
            shared.host.run(sys.executable, file, env=shared.environment).stdout == f"0 {hits} 9\n"
        )
