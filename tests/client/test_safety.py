"""No use of the API crashes the interpreter, and Ctrl-C ends any wait."""

import copy
import gc
import os
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import tiled
from tests.client.talk import Talk, numbered
from tests.support.daemon import running
from tests.support.freezing import freeze
from tests.support.programs import program
from tests.support.waiting import wait_until


def test_a_view_kept_after_close_stays_readable_and_read_only(shared, talk):
    with shared.attach() as channel:
        talk.send(b"kept")
        batch = channel.recv_batch()
        view, frame, pool = batch.view(0), batch.frame(0), batch.pool
    del channel, batch
    gc.collect()
    assert view == frame[-4:] == b"kept" and pool[::4096].sum() > 0
    with pytest.raises(TypeError, match="read-only"):
        view[0] = 0
    for array in pool, np.asarray(view):
        with pytest.raises(ValueError, match="WRITEABLE"):
            array.flags.writeable = True


@pytest.mark.parametrize("ending", ["recvfrom", "recv_batch", "close"])
def test_a_stale_batch_refuses_its_packets_and_keeps_its_numbers(channel, talk, ending):
    talk.send(b"first", b"second")
    batch = channel.recv_batch(1)
    getattr(channel, ending)()
    uses = [batch.payloads, lambda: batch.records("u1"), lambda: batch.pool, lambda: batch.sources]
    uses += [lambda m=method: m(0) for method in (batch.view, batch.frame, batch.source)]
    for use in uses + [lambda: channel.reply(batch)] * (ending != "close"):
        with pytest.raises(tiled.StaleBatch):
            use()
    assert (len(batch), list(batch.lengths)) == (1, [5])


def test_a_closed_channel_refuses_everything(channel, talk):
    channel.fileno()
    talk.send(b"read", b"unread")
    batch = channel.recv_batch(1)
    channel.close()
    channel.close()
    uses = [channel.recvfrom, channel.recv_batch, channel.fileno, channel.flush]
    uses += [lambda: channel.sendto(b"x", talk.address), lambda: channel.reply(batch)]
    for use in *uses, lambda: channel.send_batch([b"x"], talk.address):
        with pytest.raises(tiled.ChannelClosed):
            use()
    assert (channel.closed, channel.lost, channel.name) == (True, 0, "test")


def test_neither_a_channel_nor_a_batch_can_be_copied(channel, talk):
    talk.send(b"x")
    for thing in channel, channel.recv_batch():
        with pytest.raises(TypeError, match="pickled"):
            copy.deepcopy(thing)


@pytest.mark.filterwarnings("ignore::ResourceWarning")
def test_channels_leave_no_descriptor_or_mapping_behind_even_if_never_closed(shared):
    def held():
        gc.collect()
        return len(os.listdir("/proc/self/fd")), Path("/proc/self/maps").read_text().count("tiled-")

    shared.attach().close()
    before = held()
    for closes in True, False:
        channel = shared.attach()
        channel.fileno()
        channel.recv_batch(timeout=0)
        assert held() > before
        closes and channel.close()
        del channel
        wait_until(lambda: held() <= before and not shared.consumers(), what=held)


def test_the_child_of_a_fork_cannot_use_or_harm_the_parents_channel(shared, talk):
    source = """
        import os, select, sys
        channel = tiled.attach("test")
        channel.fileno()
        print("ready")
        batch = channel.recv_batch(1)
        view = batch.view(0)
        if not os.fork():
            for use in channel.recvfrom, batch.payloads, lambda: channel.sendto(b"", ("::1", 9)):
                try:
                    use()
                except tiled.TiledError as error:
                    print(type(error).__name__)
            print(bytes(view))
            channel.close()
            tiled.attach("test").close()
            sys.exit()
        assert os.wait()[1] == 0
        print(batch.payloads(), channel.recvfrom()[0])
        select.select([channel], [], [])
        print(channel.recvfrom(timeout=0)[0], channel.outages)
    """
    with program(shared, source) as process:
        process.line()
        talk.send(b"one", b"two")
        said = [process.line() for _ in range(5)]
        assert said == ["ChannelClosed", "StaleBatch", "ChannelClosed", "b'one'", "[b'one'] b'two'"]
        talk.send(b"three")
        assert process.finish() == "b'three' 0"


def test_threads_share_a_channel_and_each_packet_goes_to_one(shared):
    def receive():
        try:
            while True:
                found.append(channel.recvfrom()[0])
        except tiled.ChannelClosed:
            return "closed"

    def send(packets):
        for packet in packets:
            channel.sendto(packet, ("127.0.0.1", channel.ports[0]))

    packets, found, interval = numbered(30_000), [], sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(6) as pool, shared.bind(depth=32768, max_datagram=8) as channel:
            readers = [pool.submit(receive) for _ in range(3)]
            list(pool.map(send, [packets[first::3] for first in range(3)]))
            wait_until(lambda: len(found) >= len(packets))
    finally:
        sys.setswitchinterval(interval)
    assert sorted(found) == sorted(packets)
    assert [reader.result() for reader in readers] == ["closed"] * 3


def test_threads_that_use_everything_while_another_closes(shared):
    def use(channel, number):
        to = "127.0.0.1", channel.ports[0]
        while True:
            try:
                channel.send_batch(numbered(20), to)
                batch = channel.recv_batch(number + 1, 0.01)
                batch.records("u8"), batch.sources, channel.lost, channel.fileno()
                channel.reply(batch)
                turns.append(number)
            except tiled.StaleBatch:
                continue

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        for _ in range(10):
            turns = []
            with ThreadPoolExecutor(4) as pool, shared.bind(depth=256) as channel:
                users = [pool.submit(use, channel, number) for number in range(4)]
                wait_until(lambda turns=turns: len(turns) > 100)
            assert [type(user.exception()) for user in users] == [tiled.ChannelClosed] * 4
    finally:
        sys.setswitchinterval(interval)


WAITS = """
import sys
consumer, observer = tiled.attach("test", reconnect=None), tiled.attach("test", observe=True)
paced = tiled.bind(send_rate=1, reconnect=None)
full = lambda: paced.send_batch([bytes(1000)] * 1000, ("127.0.0.1", 9))
nobody = lambda: tiled.attach("test", run_dir="/nonexistent", timeout=None)
waits = consumer.recvfrom, consumer.recv_batch, observer.recvfrom, nobody, full, paced.flush
for wait in *waits, consumer.recvfrom, paced.close:
    try:
        print("waiting")
        wait()
    except KeyboardInterrupt:
        print("interrupted")
        input()
"""


def test_ctrl_c_ends_every_wait(host):
    with running(host) as daemon, program(daemon, WAITS) as process:
        for number in range(8):
            if number == 6:  # the last two wait in an outage
                daemon.stop(signal.SIGKILL)
            assert process.line() == "waiting"
            wait_until(lambda: ") S " in Path(f"/proc/{process.pid}/stat").read_text())
            process.send_signal(signal.SIGINT)
            assert process.line() == "interrupted"
            process.tell()
        process.finish()


def test_a_time_out_holds_while_a_new_daemon_does_not_answer(host):
    with running(host) as daemon, Talk(daemon), daemon.attach() as channel:
        daemon.stop(signal.SIGKILL)
        freeze(daemon.start().process.pid)
        with ThreadPoolExecutor() as pool:
            try:
                for _ in range(3):
                    assert not pool.submit(channel.recv_batch, 1, 0.01).result(10)
            finally:
                daemon.process.send_signal(signal.SIGCONT)
        with Talk(daemon) as talk:
            channel.sendto(b"back", talk.address)
            channel.flush()
            assert talk.receive(1) == [b"back"]
