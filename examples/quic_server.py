"""An aioquic server on a channel. A client writes a number on a stream, and gets that many bytes.

python examples/quic_server.py CHANNEL CERTIFICATE KEY
"""

import asyncio
import random
import sys
from contextlib import suppress

from aioquic.asyncio.server import QuicServer
from aioquic.quic.configuration import QuicConfiguration

import tiled

LARGEST = 100_000_000


async def answer(reader, writer):
    request = await reader.readline()
    size = min(int(request), LARGEST) if request.strip().isdigit() else 0
    writer.write(random.Random(size).randbytes(size))
    writer.write_eof()


async def main(channel, certificate, key):
    configuration = QuicConfiguration(is_client=False, alpn_protocols=["bytes"])
    configuration.load_cert_chain(certificate, key)
    async with asyncio.TaskGroup() as tasks:

        def server():
            return QuicServer(
                configuration=configuration,
                stream_handler=lambda reader, writer: tasks.create_task(answer(reader, writer)),
            )

        # On a socket this would be loop.create_datagram_endpoint(server, local_addr=...).
        # From 1.10, aioquic tries to set options on a socket, and does without if that fails.
        transport, _ = await tiled.aio.create_datagram_endpoint(server, channel, closed_socket=True)
        print("serving on port", transport.get_extra_info("sockname")[1], flush=True)
        try:
            await asyncio.Future()
        finally:
            transport.close()


with suppress(KeyboardInterrupt):
    asyncio.run(main(*sys.argv[1:]))
