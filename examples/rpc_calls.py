"""A server with a Python and a compiled handler, and the three ways to call it.

Both ends are in this program, on a private daemon. Between two hosts only the address differs.
"""

import asyncio

import numba
import numpy as np

import tiled

SHOUT, SUM, DIVIDE = 1, 2, 3


def serve(channel: tiled.Channel) -> tiled.rpc.Server:
    server = tiled.rpc.Server(channel)

    @server.handler(SHOUT)
    def shout(request: bytes) -> bytes:
        return request.upper()

    @server.handler(SUM)
    @numba.njit
    def add_up(request, response):
        response[:8].view(np.int64)[0] = request.view(np.int64).sum()
        return 8

    @server.handler(DIVIDE)
    def divide(request: bytes) -> bytes:
        return b"%d" % (100 // int(request))

    return server.start()


async def shout_together(client: tiled.rpc.Client) -> list[bytes]:
    return await asyncio.gather(client.call_async(SHOUT, b"a"), client.call_async(SHOUT, b"b"))


with tiled.embedded() as daemon:
    channel = daemon.bind()
    address = "127.0.0.1", channel.ports[0]
    with serve(channel), tiled.rpc.Client(daemon.bind(), address) as client:
        print(client.call(SHOUT, b"hello"))
        print(int.from_bytes(client.call(SUM, np.arange(1_000_000)), "little"))  # 8 MB, in pieces
        print(client.call_many(DIVIDE, [b"1", b"2", b"4"]))
        print(asyncio.run(shout_together(client)))
        try:
            client.call(DIVIDE, b"0")
        except tiled.rpc.RemoteError as error:
            print(error.name)
