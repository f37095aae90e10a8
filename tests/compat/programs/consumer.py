"""Uses each way to receive and send, through the channel "test" on port 9000."""

import asyncio
import select
import socket

import numpy as np

import tiled

HERE = "127.0.0.1", 9000


class Answering(asyncio.DatagramProtocol):
    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, address):
        self.transport.sendto(data.upper(), address)
        self.transport.close()


async def answer_once():
    await tiled.aio.create_datagram_endpoint(Answering, "test")
    peer.sendto(b"asyncio", HERE)
    assert await asyncio.to_thread(peer.recv, 100) == b"ASYNCIO"


def refusal(call, *arguments, **options):
    try:
        call(*arguments, **options)
    except tiled.TiledError as error:
        return error


peer = socket.socket(type=socket.SOCK_DGRAM)
peer.settimeout(20)
peer.bind(("127.0.0.1", 0))
with tiled.attach("test", name="me") as channel, tiled.attach("test", observe=True) as observer:
    peer.sendto(b"one", HERE)
    assert select.select([channel], [], [], 20)[0]
    data, address = channel.recvfrom()
    assert (data, address, address.local) == (b"one", peer.getsockname(), HERE)
    assert observer.recvfrom(timeout=20)[0] == b"one"
    channel.sendto(data, address)
    assert peer.recvfrom(100) == (b"one", HERE)

    with tiled.bind(depth=256) as bound, tiled.attach("test", send_only=True) as sender:
        sender.send_batch(np.arange(100).reshape(-1, 1), ("127.0.0.1", bound.ports[0]))
        for replies, end in (True, bound), (False, channel):
            numbers = []
            while len(numbers) < 100:
                batch = end.recv_batch(timeout=20)
                numbers += batch.records("i8").tolist() or [None] * 100
                if replies:
                    end.reply(batch)
            assert numbers == list(range(100))
        sender.sendto(b"nowhere", ("192.0.2.99", 9))
        sender.flush()
        assert (sender.send_drops, channel.lost) == ({"no_route": 1}, 0)

    assert isinstance(refusal(tiled.attach, "test", name="me"), tiled.InUse)
    assert isinstance(refusal(tiled.attach, "no such"), tiled.UnknownChannel)
    assert isinstance(refusal(tiled.bind, 9000), tiled.InUse)
    assert isinstance(refusal(tiled.bind, dept=64), tiled.ConfigError)
    groups = [f"239.1.1.{number}" for number in range(50)]
    assert isinstance(refusal(tiled.bind, "9100-9199", groups=groups), tiled.ConfigError)
asyncio.run(answer_once())
print("done")
