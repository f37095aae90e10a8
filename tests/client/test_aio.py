"""The asyncio transport, on both loops."""

import asyncio
import errno
import signal
import time

import pytest
import uvloop

import tiled
from tests.client.talk import Talk, numbered
from tests.support.daemon import running
from tests.support.waiting import wait_until


@pytest.fixture(params=[asyncio, uvloop], ids=["asyncio", "uvloop"])
def run(request):
    """Runs a coroutine function, and fails if any callback raised."""

    async def watched(scenario):
        failures = []
        asyncio.get_running_loop().set_exception_handler(lambda _, facts: failures.append(facts))
        await asyncio.wait_for(scenario(), 60)
        assert not failures

    return lambda scenario: request.param.run(watched(scenario))


class Recorder(asyncio.DatagramProtocol):
    def __init__(self):
        self.datagrams, self.errors, self.events = asyncio.Queue(), asyncio.Queue(), []
        self.lost = asyncio.get_running_loop().create_future()

    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, address):
        self.datagrams.put_nowait((data, address))

    def error_received(self, error):
        self.errors.put_nowait(error)

    def pause_writing(self):
        self.events.append(("pause", self.transport.get_write_buffer_size()))

    def resume_writing(self):
        self.events.append(("resume", self.transport.get_write_buffer_size()))

    def connection_lost(self, error):
        self.lost.set_result(error)

    async def take(self, count):
        return [(await self.datagrams.get())[0] for _ in range(count)]

    async def close(self):
        self.transport.close()
        assert self.transport.is_closing()
        assert await self.lost is None


def endpoint(daemon, protocol=Recorder, **options):
    return tiled.aio.create_datagram_endpoint(protocol, "test", run_dir=daemon.run_dir, **options)


def test_an_answer_leaves_from_where_the_question_came_to(run, shared, talk):
    @run
    async def _():
        transport, protocol = await endpoint(shared)
        assert isinstance(transport, asyncio.DatagramTransport) and protocol.transport is transport
        assert transport.get_extra_info("sockname") == ("0.0.0.0", 9000)
        assert transport.get_extra_info("socket", "none") == "none"
        for payload in b"question", b"":
            talk.send(payload, to=("127.0.0.7", 9001))
            data, address = await protocol.datagrams.get()
            transport.sendto(data.upper(), address)
            assert talk.socket.recvfrom(100) == (payload.upper(), ("127.0.0.7", 9001))
        await protocol.close()
        assert transport.get_extra_info("channel").closed


def test_paused_reading_stops_at_once_and_loses_nothing(run, shared, talk):
    class Pausing(Recorder):
        def datagram_received(self, data, address):
            super().datagram_received(data, address)
            if data == packets[9]:
                self.transport.pause_reading()

    packets = numbered(1000)

    @run
    async def _():
        transport, protocol = await endpoint(shared, Pausing)
        talk.send(*packets)
        assert await protocol.take(10) == packets[:10]
        await asyncio.sleep(0.02)
        assert protocol.datagrams.empty() and not transport.is_reading()
        transport.resume_reading()
        assert await protocol.take(990) == packets[10:]
        await protocol.close()


def test_writing_is_paused_and_close_sends_the_rest_while_the_loop_goes_on(run, shared, talk):
    packets = numbered(1000, size=1400)

    @run
    async def _():
        channel = shared.bind(send_rate=2500)
        transport, protocol = await tiled.aio.create_datagram_endpoint(Recorder, channel)
        transport.set_write_buffer_limits(100_000)
        assert transport.get_write_buffer_limits() == (25_000, 100_000)
        with pytest.raises(ValueError, match="must be"):
            transport.set_write_buffer_limits(1, 2)
        reused = bytearray(1400)
        for packet in packets:
            reused[:] = packet
            transport.sendto(reused, talk.address)
        transport.close()
        transport.sendto(b"too late", talk.address)
        await asyncio.sleep(0)
        assert transport.get_write_buffer_size() and not protocol.lost.done()
        assert await protocol.lost is None
        (first, above), (second, below) = protocol.events
        assert (first, second) == ("pause", "resume")
        assert 100_000 < above < 102_000 and below <= 25_000

    assert talk.receive(1000) == packets
    with shared.attach() as channel:
        assert talk.hears_nothing_else(channel)


def test_what_cannot_be_sent_goes_to_error_received(run, shared, talk):
    @run
    async def _():
        transport, protocol = await endpoint(shared)
        with pytest.raises(TypeError, match="bytes-like"):
            transport.sendto("text", talk.address)
        transport.sendto(bytes(70_000), talk.address)
        transport.sendto(b"x", ("not an address", 1))
        transport.sendto(b"x", ("192.0.2.99", 1))  # this host has only loopback
        large, bad, unroutable = [await protocol.errors.get() for _ in range(3)]
        assert isinstance(large, tiled.PayloadTooLarge) and isinstance(bad, tiled.BadAddress)
        assert (large.errno, unroutable.errno) == (errno.EMSGSIZE, errno.ENETUNREACH)
        transport.sendto(b"still working", talk.address)
        await protocol.close()

    assert talk.receive(1) == [b"still working"]


def test_remote_addr_is_the_only_peer(run, shared, talk):
    @run
    async def _():
        transport, protocol = await endpoint(shared, remote_addr=("localhost", talk.address[1]))
        assert transport.get_extra_info("peername") == talk.address
        with Talk(shared) as stranger:
            stranger.send(b"stranger")
            with pytest.raises(ValueError, match="must be None or"):
                transport.sendto(b"x", stranger.address)
        talk.send(b"peer")
        assert await protocol.take(1) == [b"peer"]
        transport.sendto(b"hello")
        await protocol.close()

    assert talk.receive(1) == [b"hello"]


def test_an_observer_reads_and_cannot_send(run, shared, talk):
    @run
    async def _():
        transport, protocol = await endpoint(shared, observe=True)
        talk.send(b"seen")
        assert await protocol.take(1) == [b"seen"]
        transport.sendto(b"x", talk.address)
        assert isinstance(await protocol.errors.get(), tiled.AccessDenied)
        transport.abort()
        assert await protocol.lost is None


def test_a_failed_start_leaves_no_consumer_and_a_closed_channel_is_reported(run, shared):
    @run
    async def _():
        with pytest.raises(tiled.UnknownChannel):
            await tiled.aio.create_datagram_endpoint(Recorder, "tset", run_dir=shared.run_dir)
        with pytest.raises(ZeroDivisionError) as kept:  # its traceback holds the channel
            await endpoint(shared, lambda: 1 / 0)
        wait_until(lambda: not shared.consumers(), what=kept)
        transport, protocol = await endpoint(shared)
        transport.get_extra_info("channel").close()
        assert isinstance(await protocol.lost, tiled.ChannelClosed)


def test_the_loop_goes_on_through_an_outage(run, host):
    @run
    async def _():
        with running(host) as daemon, Talk(daemon) as talk:
            transport, protocol = await endpoint(daemon)
            _, hasty = await endpoint(daemon, reconnect=0.1)
            daemon.stop(signal.SIGKILL)
            transport.sendto(b"sent in the outage", talk.address)
            assert isinstance(await hasty.lost, tiled.DaemonGone)

            began = time.thread_time()
            await asyncio.to_thread(daemon.start)
            assert time.thread_time() - began < 0.2  # the loop slept
            assert await asyncio.to_thread(talk.receive, 1) == [b"sent in the outage"]
            talk.send(b"afterwards")
            assert await protocol.take(1) == [b"afterwards"]
            assert transport.get_extra_info("channel").outages == 1
            await protocol.close()
