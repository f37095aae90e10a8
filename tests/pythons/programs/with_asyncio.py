"""An asyncio echo, asked by an ordinary socket."""

import asyncio
import socket
import sys

import tiled


class Echo(asyncio.DatagramProtocol):
    def connection_made(self, transport):
        self.transport = transport

    def datagram_received(self, data, address):
        self.transport.sendto(data, address)


async def main():
    channel = tiled.bind(address="127.0.0.1")
    transport, _ = await tiled.aio.create_datagram_endpoint(Echo, channel)
    with socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK) as peer:
        peer.connect(("127.0.0.1", channel.ports[0]))
        for size in 1, 2, 1000:
            peer.send(b"x" * size)
            assert await asyncio.get_running_loop().sock_recv(peer, 2000) == b"x" * size
    transport.close()


asyncio.run(asyncio.wait_for(main(), 60))
assert "numba" not in sys.modules
